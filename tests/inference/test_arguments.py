"""Batches as people pass them: subclasses of dict, dataclasses, and entries that the model only hands on."""

import collections
import copy
import dataclasses
import types

import numpy as np
import pytest
import torch

import spconv_gs as sg
from helpers import DEVICE, cloud
from networks import scene, settled
from optimizing import Small, assert_same, check, is_traced, native
from spconv_gs.inference.runner import MOST_TRACES


class Dotted(dict):
    __getattr__, __setattr__ = dict.get, dict.__setitem__

    def __getstate__(self):
        """Before Python 3.11, `copy` would look for it among the entries."""


class Mirrored(dict):
    """Holds each entry as an attribute too, and looks into lists."""

    gain = 2

    def __init__(self, **entries):
        for key, value in entries.items():
            self[key] = value

    def __setitem__(self, key, value):
        value = type(value)(each for each in value) if isinstance(value, list) else value
        super().__setitem__(key, value)
        vars(self)[key] = value


@dataclasses.dataclass
class Batch:
    x: object
    names: object
    number: object
    calibration: object
    mode: object


def entries_of(batch):
    return batch if isinstance(batch, dict) else vars(batch)


def optimized(forward, trains=False):
    net = settled(type("Model", (Small,), {"forward": forward})())
    return net.requires_grad_(trains), sg.optimize(copy.deepcopy(net), inplace=True)


def traces(model):
    return sg.report(model).count("convolutions")


def hands_on(self, batch):
    given = entries_of(batch)
    given["out"] = self.features(given["x"]) * (2 if given["mode"] == "twice" else 1)
    return Mirrored(**given), copy.copy(batch), batch


KINDS = [dict, Dotted, Mirrored, Batch, types.SimpleNamespace, collections.OrderedDict]


@pytest.mark.parametrize("kind", [*KINDS, lambda **entries: collections.defaultdict(list, entries)])
@pytest.mark.parametrize("trains", [False, True])
def test_only_the_entries_that_are_used_make_a_new_trace(kind, trains):
    net, fast = optimized(hands_on, trains)
    for number, mode in enumerate(["once", "twice", "once", "twice"]):
        others = {"names": [f"frame {number}"], "number": number, "calibration": np.full(number, None), "mode": mode}
        batch = kind(x=(x := scene("native", 30 + number)), **others)
        mirrored, twin, same = fast(batch)
        assert same is batch and twin is not batch and type(twin) is type(batch) and type(mirrored) is Mirrored
        for each in (vars(mirrored), mirrored, entries_of(twin), entries_of(batch)):
            assert_same(each["out"], net.features(x) * (1 + number % 2))
            assert each["out"].requires_grad == trains and each["calibration"] is others["calibration"]
            assert (each["names"], each["number"], each["x"]) == (others["names"], number, x)
        assert getattr(twin, "default_factory", None) is getattr(batch, "default_factory", None)
    assert is_traced(fast) and traces(fast) == 2


@pytest.mark.parametrize(
    "use",
    [
        lambda name: len("".join([name])),
        lambda name: int(name),
        lambda name: name.count("1"),
        lambda name: {"1": 5}.get(name, 7),
    ],
)
def test_any_use_of_an_entry_counts(use):
    net, fast = optimized(lambda self, batch: self.features(batch.x) * use(batch.name))
    for name in ("1", "11", "1"):
        assert_same(fast(batch := types.SimpleNamespace(x=scene("native", 30), name=name)), net(batch))
    assert is_traced(fast) and traces(fast) == 2


def on_a_grid(self, features, coords, shape):
    y = self.down(sg.SparseTensor(features, coords, shape))
    return self.features(y), y.shape, shape


def over_shapes(forward, kind, count):
    net, fast = optimized(forward)
    net.down = fast.down = sg.nn.Conv2d(4, 4, 2, stride=2).to(DEVICE)
    x = native(cloud(40, (8, 8)))
    for size in range(8, 8 + count):
        shape = kind([size, 20 - size % 2 * 11])
        with torch.no_grad():
            got, want = (each(x.features, x.coords, shape) for each in (fast, net))
        assert_same(got[:2], want[:2])
        assert np.array_equal(got[2], shape) and type(got[2]) is type(shape)
    return fast


@pytest.mark.parametrize("kind", [list, tuple, np.array])
def test_integers_that_keep_changing_come_to_share_a_trace(kind):
    fast = over_shapes(on_a_grid, kind, MOST_TRACES + 4)
    assert is_traced(fast) and traces(fast) == 1


def test_an_array_that_is_computed_with_stays_a_constant():
    fast = over_shapes(lambda self, *given: (*on_a_grid(self, *given[:2], given[2] + 1)[:2], given[2]), np.array, 18)
    assert f"more than {MOST_TRACES} kinds of arguments" in sg.report(fast)


def test_a_branch_on_such_an_integer_is_followed():
    net, fast = optimized(lambda self, x, step: self.features(x) * (step if step % 2 else -1))
    for step in range(MOST_TRACES + 6):
        check(net, fast, scene("native", 30), step)
    assert is_traced(fast) and traces(fast) == 2


def test_entries_that_are_told_apart_by_identity_count():
    net, fast = optimized(lambda self, batch: self.features(batch.x) * (2 if batch.flag is True else 3), trains=True)
    for flag in (True, False, None):
        assert_same(fast(batch := types.SimpleNamespace(x=scene("native", 30), flag=flag)), net(batch))


@pytest.mark.parametrize("trains", [False, True])
@pytest.mark.parametrize("step", [1, -1])
def test_entries_that_are_only_listed_keep_their_identity(trains, step):
    def forward(self, x, entries):
        first, second = entries.values()
        return self.features(x) * (1 + (first is second))

    (net, fast), names = optimized(forward, trains), ["frame"]
    for entries in [{"a": names, "b": names}, {"a": names, "b": names[:]}][::step] * 2:
        assert_same(fast(x := scene("native", 30), entries), net(x, entries))
    assert is_traced(fast) and traces(fast) == 2


def test_a_returned_slice_holds_each_calls_sizes():
    _, fast = optimized(lambda self, x: slice(1, len(self.features(x))))
    for x in (scene("native", rows) for rows in (40, 30, 35)):
        assert fast(x) == slice(1, len(x.features))
    assert is_traced(fast) and traces(fast) == 1


def test_the_class_of_an_argument_is_followed(monkeypatch):
    net, fast = optimized(lambda self, batch: self.features(batch.x) * batch.gain)
    for gain in (2, 3):
        monkeypatch.setattr(Mirrored, "gain", gain)
        assert_same(fast(batch := Mirrored(x=scene("native", 30))), net(batch))


def test_a_frozen_model_passes_gradients_to_what_a_batch_holds():
    net, fast = optimized(lambda self, batch: self.features(batch.x))
    (x := scene("native", 30)).features.requires_grad_()
    assert fast(Dotted(x=x)).requires_grad
    with pytest.raises(RuntimeError, match="gives no gradients"):
        sg.optimize(net)(Dotted(x=x))


def test_whether_an_argument_needs_gradients_counts():
    net, fast = optimized(lambda self, x, gain: self.features(x) * (2 if gain.requires_grad else 3), trains=True)
    for needs in (False, True):
        given = scene("native", 30), torch.ones(1, requires_grad=needs)
        assert_same(fast(*given), net(*given))


def test_the_keys_of_a_dict_count_once_they_are_listed():
    net, fast = optimized(lambda self, batch: self.features(batch["x"]) * len(batch))
    for others in ({}, {"a": 1}, {"a": 2}):
        check(net, fast, {"x": scene("native", 30), **others})
    assert is_traced(fast) and traces(fast) == 2


def test_row_indices_keep_their_mark():
    net, fast = optimized(lambda self, x, rows: (self.features(x)[rows], rows[:5]))
    for count in (30, 40):
        features = scene("native", count).features
        x, rows = sg.voxelize(features[:, :2] * 3, features, 1.0)
        assert sg.indices.rows_of(check(net, fast, x, rows)[1]) == len(x.features)
    assert is_traced(fast) and traces(fast) == 1


def test_arguments_of_another_kind_get_another_trace():
    net, fast = optimized(lambda self, x, a, b: self.features(x).sum() * 0 + torch.as_tensor(a).sum() * b)
    x, array = scene("native", 30), np.ones(2)
    for a, b in [(array, 1), (array * 2, 1), ([1, 2], 1), ([1, 2, 3], 1), (1, 1), (1, 2)]:
        assert_same(fast(x, a, b), net(x, a, b))
    assert is_traced(fast) and traces(fast) == 6


def test_zeros_of_either_sign_are_told_apart():
    net, fast = optimized(lambda self, x, zero: self.features(x) * float(np.copysign(1, zero)))
    for zero in (0.0, -0.0, np.float32(0.0), np.float32(-0.0)):
        assert_same(fast(x := scene("native", 30), zero), net(x, zero))


@pytest.mark.parametrize("product", [lambda rows: np.float32(0.7) * rows, lambda rows: rows * np.float32(0.7)])
def test_a_narrow_numpy_number_keeps_its_precision_beside_a_size(product):
    net, fast = optimized(lambda self, x: (y := self.features(x))[: int(product(len(y)))], trains=True)
    for rows in (90, 170, 180):
        assert_same(fast(x := native(cloud(rows, (20, 20), 1))), net(x))


class Name(str):
    pass


class Pair(collections.namedtuple("Pair", "first second")):
    pass


def tagged(thing, gain):
    thing.gain = gain
    return thing


def both(extra, argument, seen=lambda result, model, given: result):
    """What `extra` gives in three calls that train, where no first result is checked. `argument` gets their number."""
    found = []
    for model in optimized(lambda self, x, given: (y := self.features(x), extra(self, y, given)), trains=True):
        model.options = {"gain": 1}
        calls = [(scene("native", 30 + number), argument(model, number)) for number in range(3)]
        found.append(repr([seen(model(x, given)[1], model, given) for x, given in calls]))
    return found


def counts_in(self, y, given):
    given["gain"] += 1
    return self.options["gain"]


@pytest.mark.parametrize(
    ("extra", "argument"),
    [
        (lambda self, y, given: given.gain, lambda _, number: tagged(Name("a"), number)),
        (lambda self, y, given: given.gain, lambda _, number: tagged(Pair(1, 2), number)),
        (lambda self, y, given: hasattr(given, "gain"), lambda _, n: tagged(Pair(1, 2), 1) if n else Pair(1, 2)),
        (
            lambda self, y, given: given.is_leaf,
            lambda _, n: torch.ones(1, requires_grad=True).to(torch.float, copy=n > 0),
        ),
        (lambda self, y, given: isinstance(given, torch.nn.Parameter), lambda *_: torch.nn.Parameter(torch.ones(1))),
        (lambda self, y, given: given is self.options, lambda model, number: model.options if number else {}),
        (counts_in, lambda model, _: model.options),
        (lambda self, y, given: given.popitem(), lambda *_: {"a": 1, "b": 2}),
    ],
)
def test_a_stand_in_is_not_told_from_the_argument(extra, argument):
    want, got = both(extra, argument)
    assert got == want


@pytest.mark.parametrize(
    ("extra", "seen"),
    [
        (lambda self, y, given: [[y]] * 2, lambda result, *_: result[0] is result[1]),
        (lambda self, y, given: self.options, lambda result, model, _: result is model.options),
        (lambda self, y, given: given["list"], lambda result, _, given: result is given["list"]),
        (lambda self, y, given: y.shape, lambda result, *_: result.numel()),
        (lambda self, y, given: tagged(Pair(y, y), 3), lambda result, *_: result.gain),
        (lambda self, y, given: {y: 1}, lambda result, *_: list(map(len, result))),
        (lambda self, y, given: given.update({len(y): 1}), lambda _, __, given: list(map(type, given))),
        (lambda self, y, given: given.update(list=given.pop("list")), lambda _, __, given: list(given)),
    ],
)
def test_results_keep_their_identity_type_and_order(extra, seen):
    want, got = both(extra, lambda *_: {"list": [1], "other": 2}, seen)
    assert got == want
