"""Plain functions that need a varying value as a constant, in a model that is captured all the same."""

import sys

import pytest
import torch

import spconv_gs as sg
from helpers import DEVICE, assert_close
from networks import scene
from optimizing import assert_same, check, is_traced, pair, replays

# The fourth call records what the later ones use.
SIZES = (50, 40, 45, 42, 41, 44)
THIS = sys.modules[__name__]


def ramp(count):
    return torch.tensor([1.0 + row % 3 for row in range(count)], device=DEVICE)[:, None]


slope = ramp


@torch.no_grad()
def decorated(features):
    return ramp(len(features))


def with_its_count(features, factor):
    rows = [row * factor for row in features]
    return torch.stack(rows), len(rows)


def itself_or_more(features):
    return features if int(features.shape[0]) % 2 == 0 else features + 1


def widened_if_odd(features):
    return features.double() if int(features.shape[0]) % 2 else features * 2


def appended(features, seen):
    seen.append(int(features.shape[0]))


def through_layers(features, coords):
    return THIS.layers.features(sg.SparseTensor(features, coords)) * int(features.shape[0])


def before(function):
    return lambda self, x: self.features(x.with_features(function(x.features))) + x.features.sum()


@pytest.mark.parametrize(
    "function",
    [
        lambda features: features * ramp(len(features)),
        lambda features: features * slope(count=len(features)),
        lambda features: features * THIS.ramp(len(features)),
        lambda features: features * decorated(features),
        lambda features: torch.div(*with_its_count(features, 30)),
        lambda features: itself_or_more(features),
    ],
)
def test_it_becomes_one_step(function, caplog):
    (net, fast), original = pair(before(function)), ramp
    for rows in SIZES:
        check(net, fast, scene("native", rows))
    assert is_traced(fast) and sg.report(fast).count("convolutions") == 1 and not caplog.messages
    assert ramp is slope is original


def test_the_layers_stay_in_one_graph(triton):
    net, fast = pair(before(lambda features: features * decorated(features)))
    for rows in SIZES[:5]:
        check(net, fast, scene("native", rows))
    assert replays(fast) == [2]


def test_gradients_pass_through_it_and_statistics_move_once():
    net, fast = pair(lambda self, x: torch.div(*with_its_count(self.features(x), 30)))
    for rows in SIZES:
        x = scene("native", rows)
        for each in (net, fast):
            each.train()(x).sin().sum().backward()
    assert_close(fast.stem.weight.grad, net.stem.weight.grad, 2e-4)
    assert_same(list(fast.buffers()), list(net.buffers()), 2e-4)
    assert is_traced(fast)


def test_another_dtype_is_noticed():
    net, fast = pair(lambda self, x: (y := widened_if_odd(self.features(x))).new_ones((), dtype=y.dtype) * y.sum())
    for rows in (50, 40, 44, 42, 46, 41, 43, 48):
        check(net, fast, scene("native", rows))
    assert is_traced(fast) and sg.report(fast).count("convolutions") == 2


def test_one_that_takes_a_container_is_left_to_the_models_own_code():
    net, fast = pair(lambda self, x: appended(x.features, seen := []) or self.features(x) * seen[0])
    for rows in SIZES:
        check(net, fast, scene("native", rows))
    assert "varies for a constant" in sg.report(fast)


def test_so_is_one_that_reads_weights(monkeypatch):
    net, fast = pair(lambda self, x: through_layers(x.features, x.coords))
    monkeypatch.setattr(THIS, "layers", net.train(), raising=False)
    counted = int((norm := net.block.second_norm).num_batches_tracked)
    for rows in SIZES:
        fast(scene("native", rows))
    assert norm.num_batches_tracked == counted + len(SIZES) and "varies for a constant" in sg.report(fast)
