"""A U-Net's maps start before its call is matched, and a wrong guess changes nothing."""

from unittest import mock

import pytest
import torch
from torch import nn

import spconv_gs as sg
import spconv_gs.compat.minkowski as ME
import spconv_gs.compat.pytorch as spconv
from helpers import DEVICE, cloud
from networks import settled
from optimizing import assert_same, check, replays
from spconv_gs.inference.arguments import Signature
from spconv_gs.inference.replay import Replay

pytestmark = pytest.mark.usefixtures("triton")


class Halving(nn.Module):
    def __init__(self, layers=None):
        super().__init__()
        self.layers = layers or spconv.SparseSequential(
            spconv.SubMConv2d(4, 4, (1, 3)), spconv.SparseConv2d(4, 4, 2, 2)
        )
        self.gain = 1

    def forward(self, x, other=None):
        return self.layers(x if other is None else other).features * self.gain


def tensors(rows, shape):
    return torch.randn(rows, 4, device=DEVICE), cloud(rows, shape, seed=rows)


def of_spconv(rows, shape=(8, 8)):
    return spconv.SparseConvTensor(*tensors(rows, shape), shape, 2)


@pytest.fixture
def events():
    """Each match of arguments, and each start of maps, in turn."""
    seen, bind, launch = [], Signature.bind, Replay._launch_ahead
    with (
        mock.patch.object(Signature, "bind", lambda *given: seen.append("match") or bind(*given)),
        mock.patch.object(Replay, "_launch_ahead", lambda *given: seen.append("maps") or launch(*given)),
    ):
        yield seen


def warmed(make=of_spconv, layers=None):
    fast = sg.optimize(net := settled(Halving(layers)))
    for rows in (30, 31):
        fast(make(rows))
    return net, fast


@pytest.mark.parametrize(
    ("make", "layers"),
    [
        (of_spconv, lambda: None),
        (
            lambda rows: sg.SparseTensor(*tensors(rows, (8, 8)), shape=(8, 8)),
            lambda: nn.Sequential(sg.nn.SubMConv2d(4, 4, (1, 3)), sg.nn.Conv2d(4, 4, 2, 2)),
        ),
        (
            lambda rows: ME.SparseTensor(*tensors(rows, (8, 8))),
            lambda: nn.Sequential(*(ME.MinkowskiConvolution(4, 4, 2, stride, dimension=2) for stride in (1, 2))),
        ),
    ],
    ids=["spconv", "native", "minkowski"],
)
@torch.no_grad()
def test_the_maps_start_once_and_before_the_match(events, make, layers):
    (net, fast), x = warmed(make, layers()), make(32)
    events.clear()
    assert_same(fast(x), net(x))
    assert events == ["maps", "match"]


def test_sizes_that_were_equal_may_differ(events):
    net, fast = warmed()
    for expected in (["maps", "match", "maps"], ["maps", "match"]):
        events.clear()
        check(net, fast, of_spconv(32, (6, 12)))
        assert events == expected


def test_a_start_that_its_call_did_not_use_is_forgotten():
    (net, fast), x = warmed(), of_spconv(32)
    check(net, fast, x, of_spconv(33))
    x.indices[:, 1] = 7 - x.indices[:, 1]
    check(net, fast, x)
    assert replays(fast) == [3, 1]


def test_a_changed_model_and_a_larger_cloud():
    net, fast = warmed()
    check(net, fast, of_spconv(200, (16, 16)))
    net.gain = fast.model.gain = 2
    check(net, fast, of_spconv(32))


@pytest.mark.parametrize(
    ("name", "value", "message"),
    [("spatial_shape", [4, 4], "outside"), ("spatial_shape", [8], "shape"), ("features", None, "features|NoneType")],
)
def test_a_bad_tensor_gets_the_models_own_error(name, value, message):
    (net, fast), x = warmed(), of_spconv(32)
    setattr(x, name, value)
    with pytest.raises(Exception, match=message) as own:
        net(x)
    with pytest.raises(own.type, match=message):
        fast(x)
    check(net, fast, of_spconv(33))
