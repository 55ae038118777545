"""Whatever a model's code does, `optimize` follows it, runs it eagerly, or raises."""

import copy
import functools
import logging
import random
import threading
import time
import types
import weakref

import numpy as np
import pytest
import torch
from torch import nn
from torch.nn.utils import prune

import spconv_gs as sg
import spconv_gs.compat.pytorch as spconv
from helpers import DEVICE
from networks import CompatUNet, scene, settled
from optimizing import Small, assert_same, check, is_traced
from spconv_gs.inference import fusion

GAIN = 1.0


def in_place(net):
    return sg.optimize(copy.deepcopy(net), inplace=True)


def model(forward, **attributes):
    net = type("Model", (Small,), {"forward": forward})()
    for name, value in attributes.items():
        setattr(net, name, value)
    return settled(net)


def clouds(api="native"):
    return [scene(api, rows) for rows in (50, 40, 45)]


class Closing(Small):
    def __init__(self, make):
        super().__init__()
        self.bn, self.gains = nn.BatchNorm1d(16), [2.0]
        vars(self)["act"] = make(self)

    def forward(self, x):
        return self.act(self.features(x))


def holding_an_attribute(net):
    def act(y):
        return act.bn(y)

    act.bn = net.bn
    return act


def through(get):
    return functools.partial(lambda get, y: get()(y), get)


@pytest.mark.parametrize(
    "make",
    [
        lambda net: lambda y: net.bn(y),
        lambda net: lambda y, bn=net.bn: bn(y),
        lambda net: lambda y, *, bn=net.bn: bn(y),
        lambda net: lambda y, gains=net.gains: y * gains[0],
        lambda net: torch.no_grad()(lambda y: net.bn(y)),
        holding_an_attribute,
        lambda net: through(weakref.ref(net.bn)),
        lambda net: types.MethodType(lambda _, y: net.bn(y), net.stem),
        lambda net: net.bn.weight.mul,
    ],
)
def test_a_closure_follows_its_model_into_the_copy(make):
    net, x = settled(Closing(make)), scene("native", 50)
    want, fast = net(x).detach(), sg.optimize(net.train())
    net.bn.weight.data.mul_(2), net.gains.insert(0, 5.0)
    before = copy.deepcopy(net.state_dict())
    assert_same(fast(x), want)
    assert_same(dict(net.state_dict()), dict(before), 0)
    assert is_traced(fast)


@pytest.mark.parametrize(
    "make",
    [
        lambda net: weakref.proxy(net.bn),
        lambda net: through(functools.cache(lambda: net.bn)),
        lambda net: type("Local", (), {"__call__": lambda _, y: net.bn(y)})(),
    ],
)
def test_a_copy_that_would_use_the_original_is_refused(make):
    with pytest.raises(ValueError, match=r"would still use .* of the original"):
        sg.optimize(Closing(make))


def test_a_local_class_may_be_built_from_the_originals_parts():
    inner = settled(Small())

    class Wrapper(nn.Sequential):
        def __init__(self):
            super().__init__(inner)

    check(inner, sg.optimize(Wrapper()), scene("native", 50))


class Tunable(Small):
    factor = 1.0

    def __init__(self):
        super().__init__()
        self.gain, self.options, self.helper = 1, {"gains": [1.0]}, types.SimpleNamespace(gain=np.ones(1))

    def forward(self, x):
        return self.features(x) * (self.gain * GAIN * self.factor * self.options["gains"][-1] * self.helper.gain[0])


EDITS = {
    "parameters": lambda net: [parameter.data.mul_(1.5) for parameter in net.parameters()],
    "statistics": lambda net: net.block.second_norm.running_mean.add_(1),
    "a new parameter": lambda net: setattr(net.stem, "bias", nn.Parameter(net.stem.bias + 1)),
    "new data": lambda net: setattr(net.stem.weight, "data", -net.stem.weight.data),
    "a new layer": lambda net: setattr(net.block, "second_norm", nn.Identity()),
    "eps": lambda net: setattr(net.block.second_norm, "eps", 1.0),
    "an attribute": lambda net: setattr(net, "gain", 2),
    "one that hides the class's": lambda net: setattr(net, "factor", 2),
    "a list": lambda net: net.options["gains"].append(3.0),
    "an array": lambda net: net.helper.gain.fill(3),
    "a hook": lambda net: net.stem.register_forward_hook(lambda _, args, y: y.with_features(y.features * 2)),
    "a forward": lambda net: setattr(net.block.second, "forward", lambda x: x),
    "pruning": lambda net: prune.l1_unstructured(net.stem, "weight", 0.5),
}


@pytest.mark.parametrize("edit", EDITS)
@pytest.mark.parametrize("inplace", [False, True])
def test_an_edit_is_followed(edit, inplace):
    net, x = settled(Tunable()), scene("native", 50)
    fast = sg.optimize(copy.deepcopy(net), inplace=inplace)
    before = check(net, fast, x)
    for each in (net, fast if inplace else fast.model):
        EDITS[edit](each)
    assert not torch.allclose(check(net, fast, x), before, atol=1e-3)
    assert is_traced(fast) or edit == "pruning"


def test_no_layer_reads_a_weight_that_was_freed(triton):
    """The maps have started by the time that the host looks."""
    net, x = sg.optimize(Small().to(DEVICE).eval().requires_grad_(False), inplace=True), scene("native", 30)
    want, weight = net(x), net.stem.weight
    assert_same(net(x), want)
    held, storage = weight.clone(), weight.untyped_storage()
    storage.resize_(0)
    torch.cuda.empty_cache()
    with pytest.raises(RuntimeError, match="has no memory"):
        net(x)
    storage.resize_(held.nbytes)
    weight.copy_(held)
    assert_same(net(x), want)


def test_a_global_and_a_class_attribute_are_followed(monkeypatch):
    net, x = settled(Tunable()), scene("native", 50)
    fast = sg.optimize(net)
    first = check(net, fast, x)
    monkeypatch.setitem(globals(), "GAIN", 2.0)
    assert_same(fast(x), first * 2)
    monkeypatch.setattr(Tunable, "factor", 3.0)
    assert_same(fast(x), first * 6)
    with nn.modules.module.register_module_forward_hook(lambda m, args, y: -y if type(m) is nn.BatchNorm1d else y):
        assert not torch.allclose(check(net, fast, x), first * 6)


def test_the_copy_loads_the_state_of_the_original():
    net, other, x = settled(Small()), settled(Small()), scene("native", 50)
    fast = sg.optimize(net)
    fast(x)
    assert not any(fast.load_state_dict(other.state_dict(), strict=False))
    check(other, fast, x)


def test_a_pruned_layer_and_a_held_activation_can_be_copied():
    net, x = settled(Small()), scene("native", 50)
    prune.l1_unstructured(net.stem, "weight", 0.5)
    net.latest = net(x)
    check(net, sg.optimize(net), x)


def test_each_call_gets_constants_of_its_own():
    net = model(lambda self, x: (self.features(x), torch.ones(4)[:2], torch.from_numpy(np.ones(2)), [1], np.ones(2)))
    fast, x = sg.optimize(net), scene("native", 50)
    _, view, wrapped, listed, array = fast(x)
    view.zero_(), wrapped.zero_(), listed.clear(), array.fill(0)
    assert [list(each) for each in fast(x)[1:]] == [[1, 1], [1, 1], [1], [1, 1]] and is_traced(fast)


class Reading(CompatUNet):
    def forward(self, x):
        y = self.up(x) if "down" in x.indice_dict else x
        y = self.stem(y)
        y.batch_size, y.note = 3, x.note
        return y.features * x.weights.sum(), y


def test_a_tensor_brings_its_attributes_and_keys_and_takes_new_ones():
    net, down = Reading(), spconv.SparseConv2d(4, 4, 3, 2, indice_key="down").to(DEVICE).requires_grad_(False)
    net.up = spconv.SparseInverseConv2d(4, 4, 3, indice_key="down")
    fast = sg.optimize(settled(net))
    for number, x in enumerate([*clouds("compat"), *map(down, clouds("compat"))]):
        x.weights, x.note = torch.rand(3, device=DEVICE), number % 2
        assert check(net, fast, x)[1].note == number % 2
    assert is_traced(fast)


def assigns(self, x):
    x.batch_size = 3
    return self.stem(x)


def test_an_assignment_to_an_argument_reaches_the_caller():
    net = settled(type("Model", (CompatUNet,), {"forward": assigns})())
    fast = sg.optimize(net)
    for x in clouds("compat"):
        assert check(net, fast, x).batch_size == x.batch_size == 3


@pytest.mark.parametrize(
    "factor",
    [
        lambda y, odd: len(y.split(25)),
        lambda y, odd: len(y[: 1 + odd, : 2 - odd].tolist()),
        lambda y, odd: torch.broadcast_tensors(some := y[: 2 - odd], y[:2])[0].sum() + some.sum(),
        lambda y, odd: y.sum_to_size(len(y) * (1 - odd) + odd, y.shape[1]).square().sum(),
        lambda y, odd: (part := y.clone()[: 1 + odd, :2]).contiguous().add_(1).sum() + part.sum(),
    ],
    ids=["unused results", "nested lists", "an operand among the results", "an operand as the result", "contiguous"],
)
def test_the_form_of_a_result_may_change(factor):
    net = model(lambda self, x: self.features(x) * factor(x.features, len(x.features) % 2))
    fast = in_place(net)
    for rows in (50, 51):
        check(net, fast, scene("native", rows))
    assert is_traced(fast)


def remembers(self, x):
    y = self.features(x).sum(0)
    self.state.previous, previous = y, self.state.previous
    return y + previous


def counts(self, x):
    self.calls += 1
    return self.features(x) * self.calls


def appends(self, x):
    self.seen.append(x.features.sum())
    return self.features(x) * sum(self.seen)


def accumulates(self, x):
    return self.features(x) * self.total.add_(0.5)


def edits_its_input(self, x):
    x.features.mul_(2)
    return self.features(x)


def iterates(self, x):
    return self.features(x) * next(self.gains)


def goes_through_numpy(self, x):
    return self.features(x) * float(x.features.cpu().numpy().max())


def catches(self, x):
    try:
        return self.features(x)[45]
    except IndexError:
        return self.features(x)[0]


def repeats_rows(self, x):
    return torch.stack([self.features(x)[row] for row in range(0, len(x.features), 5)])


@pytest.mark.parametrize(
    ("forward", "attributes", "cause"),
    [
        (remembers, lambda: {"state": types.SimpleNamespace(previous=0)}, "it changes 'previous'"),
        (counts, lambda: {"calls": 0}, "it changes 'calls'"),
        (appends, lambda: {"seen": []}, "it changes a list"),
        (accumulates, lambda: {"total": torch.ones(1, device=DEVICE)}, "it changes one of its own tensors in place"),
        (edits_its_input, dict, "it changes an argument in place"),
        (iterates, lambda: {"gains": iter(range(1, 99))}, "it holds a range_iterator"),
        (goes_through_numpy, dict, "it uses a tensor's `numpy`"),
        (catches, dict, "IndexError"),
        (repeats_rows, dict, "it takes a size or a value that varies for a constant"),
    ],
)
def test_what_a_trace_cannot_repeat_runs_eagerly_around_its_optimized_parts(forward, attributes, cause, caplog):
    net = model(forward, **attributes())
    fast = in_place(net)
    with caplog.at_level(logging.WARNING, "spconv_gs"):
        for rows in (50, 40, 45, 42, 41, 43):
            check(net, fast, scene("native", rows))
    (warning,) = caplog.messages
    assert cause in warning and f"{__file__}:" in warning and cause in sg.report(fast)
    assert "block: 2 convolutions; folded in: 2 norms" in sg.report(fast) or forward is catches


@pytest.mark.parametrize("draw", [random.random, np.random.rand, lambda: torch.rand(()), time.perf_counter])
def test_chance_and_time_are_not_frozen(draw):
    net, x = model(lambda self, x: self.features(x).sum() * 0 + torch.as_tensor(draw() % 1)), scene("native", 50)
    fast = sg.optimize(net)
    assert len({float(fast(x)) for _ in range(4)}) == 4


def converts(self, x):
    try:
        gain = int(x.features.sum())
    except RuntimeError:
        gain = 100
    return self.features(x) * gain


@pytest.mark.parametrize(
    "forward",
    [
        converts,
        lambda self, x: self.features(x) * isinstance(x.features.shape[0], int),
        lambda self, x: self.features(x) * (2 if type(x.features.shape[0]) is int else 3),
        lambda self, x: self.features(x) * (2 if x.features.sum() > 0 else -1),
        lambda self, x: self.features(x) / len(x.features),
        lambda self, x: self.features(x) * (x.features.shape[0] % 2 or 5),
        lambda self, x: self.features(x) * x.features.max().item(),
        lambda self, x: self.features(x) * float(f"{x.features.shape[0]}.5"),
        lambda self, x: self.features(x) * np.sqrt(x.features.shape[0]),
        lambda self, x: self.features(x) * {50: 1, 40: 2}.get(x.features.shape[0], 3),
        lambda self, x: self.features(x) * (2 if x.features[49:, 0].squeeze().dim() else 3),
        lambda self, x: self.features(x) * (2 if (v := (x.features[45:].mean()).item()) != v else 3),
        lambda self, x: self.features(x) * (2 if len(x.features) == 40 + 0j else 3),
        lambda self, x: self.features(x) * isinstance(2 ** (len(x.features) - 45), int),
        lambda self, x: (self.features(x), x.features.shape, x.features.size(0) > 42),
    ],
)
def test_sizes_and_values_act_as_the_numbers_that_they_are(forward):
    net = model(forward)
    fast = sg.optimize(net)
    for x in clouds() * 2:
        check(net, fast, x)


def test_arguments_keep_their_identity():
    net = model(lambda self, x, y: (self.features(x) * (2 if x is y else 3), y))
    fast, (x, y, _) = sg.optimize(net), clouds()
    for other in (x, y, x, copy.copy(x)):
        assert check(net, fast, x, other)[1] is other
    assert is_traced(fast)


def test_a_trace_that_gives_another_first_result_is_not_used(monkeypatch, caplog):
    absorb = fusion._absorb

    def forgetful(step, following, trains):
        kind, step.activation = absorb(step, following, trains), None
        return kind

    monkeypatch.setattr(fusion, "_absorb", forgetful)
    net = settled(Small())
    fast = sg.optimize(net)
    for x in clouds():
        check(net, fast, x)
    assert "its trace gave another result than its own code" in caplog.text


def test_two_threads_may_make_first_calls_at_once():
    net, xs, results, barrier = settled(Small()), clouds(), {}, threading.Barrier(3)
    shared = sg.optimize(net)

    def call(number, fast):
        barrier.wait()
        results[number] = fast(xs[number])

    threads = [threading.Thread(target=call, args=each) for each in enumerate([shared, shared, sg.optimize(net)])]
    for act in (threading.Thread.start, threading.Thread.join):
        list(map(act, threads))
    assert_same([results[number] for number in range(3)], [net(x).detach() for x in xs])
    assert is_traced(shared) and torch.backends.cudnn.enabled and not torch.compiler.is_compiling()


def test_an_attribute_of_a_plain_tensor_is_seen():
    net = model(lambda self, x, gain: self.features(x) * gain * getattr(gain, "scale", 1))
    fast, x, gain = in_place(net), scene("native", 30), torch.ones(1, device=DEVICE)
    first = fast(x, gain)
    gain.scale = 3
    assert_same(fast(x, gain), first * 3)


def test_a_branch_on_a_frozen_weight_is_followed():
    fast = in_place(model(lambda self, x: self.features(x) * (2 if self.stem.weight.requires_grad else 1)))
    first = fast(x := scene("native", 30))
    fast.stem.requires_grad_(False)
    assert_same(fast(x), first / 2)
    assert is_traced(fast)
