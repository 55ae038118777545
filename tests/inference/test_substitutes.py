"""`unique` over rows and indexing by a list take other ways in an optimized model, and give torch's results."""

import itertools

import pytest
import torch

import spconv_gs as sg
from helpers import DEVICE
from networks import scene
from optimizing import Body, assert_same, check, is_traced
from spconv_gs.inference import substitutes
from trained import assert_trained_alike, features_on, pair

_PICKS = torch.tensor([3, 0, 1, 3, 2, 0, 0])
ROWS = {
    "signed": [[1, -4, 2], [-1, 7, 2], [1, -4, -2], [0, 0, 0]],
    "all equal": [[5, 5]] * 4,
    "one column": [[3], [-3], [0], [9]],
    "a wide box": [[0, 2**31 - 1], [0, -(2**31)], [1, 0], [-1, 0]],
    "more cells than keys": [[2**31 - 1] * 3, [-(2**31)] * 3, [0, 1, 2], [0, 1, -2]],
    "many columns": [[(row * column) % 3 for column in range(70)] for row in range(4)],
}


@pytest.mark.parametrize("dtype", [torch.int32, torch.int64])
@pytest.mark.parametrize("name", ROWS)
def test_unique_rows_are_torchs(name, dtype):
    rows = torch.tensor(ROWS[name], dtype=dtype)[_PICKS]
    for given in (rows, rows[:1], rows[:0], rows.T.contiguous().T, rows[::2]):
        for flags in itertools.product([False, True], repeat=3):
            options = dict(zip(("sorted", "return_inverse", "return_counts"), flags, strict=True), dim=0)
            got, want = substitutes.unique(given, **options), torch.unique(given, **options)
            assert_same(got, want)
            assert [(each.dtype, each.stride()) for each in got] == [(each.dtype, each.stride()) for each in want]


@pytest.mark.parametrize("low", [-(2**63), 2**63 - 9])
def test_unique_rows_at_the_ends_of_int64(low):
    rows = torch.tensor([[low + 8, 1], [low, 2], [low + 8, 1], [low, -2]])
    assert substitutes.unique(rows, dim=0).tolist() == [[low, -2], [low, 2], [low + 8, 1]]


def assigned(x, y):
    coords = y.coords.clone()
    coords[:, [2, 1]] = y.coords[:, 1:] * 2
    return coords


TAILS = {
    "function": lambda x, y: torch.unique(x.coords // 2, dim=0, return_inverse=True),
    "method": lambda x, y: (x.coords.long() // 2).unique(False, False, True, -2),
    "keyword": lambda x, y: torch.unique(input=x.coords // 2, dim=0),
    "columns": lambda x, y: torch.unique(x.coords // 2, dim=1),
    "elements": lambda x, y: torch.unique(x.coords),
    "floats": lambda x, y: torch.unique(x.coords // 2 / 3, dim=0),
    "three axes": lambda x, y: torch.unique(x.coords[:, None] // 2, dim=0),
    "lists": lambda x, y: (y.coords[:, [0, -1]], y.features[[1]], y.features[[0, 1], [3, 2]], y.coords[..., None, [1]]),
    "other lists": lambda x, y: (y.coords[:, [True, False, True]], y.coords[:, []], y.coords[:, [[0], [1]]]),
    "a size in a list": lambda x, y: y.features[[0, y.features.shape[0] - 1]],
    "assignment": assigned,
}


@pytest.mark.parametrize("name", TAILS)
def test_a_model_keeps_its_results(triton, name):
    net = Body(TAILS[name]).to(DEVICE).eval()
    fast = sg.optimize(net)
    for rows in (30, 25):
        check(net, fast, scene("native", rows))
    assert is_traced(fast)


def test_gradients_flow_through_a_list(triton):
    net, fast = pair(Body(lambda x, y: y.features[:, [5, 2, 5]]))
    for rows in (30, 25):
        assert_trained_alike(net, fast, features_on(scene("native", rows)))
    assert is_traced(fast)


@pytest.mark.parametrize(
    ("tail", "spared"),
    [
        (lambda x, y: y.coords.cpu().unique(dim=0), "aten::unique_dim"),
        (lambda x, y: y.coords[:, [0, 2]], "aten::lift_fresh"),
    ],
    ids=["unique", "list"],
)
def test_a_later_call_spares_torchs_slow_way(triton, tail, spared):
    net = Body(tail).to(DEVICE).eval()
    fast, x = sg.optimize(net), scene("native", 30)
    fast(x)

    def operators(model):
        with torch.no_grad(), torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]) as profile:
            model(x)
        return {event.name for event in profile.events()}

    assert spared in operators(net) - operators(fast)
