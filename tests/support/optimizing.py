"""What the tests of `optimize` share."""

import copy
import re

import pytest
import torch
from torch import nn

import spconv_gs as sg
import spconv_gs.compat.pytorch as spconv
from helpers import DEVICE, assert_close
from networks import NativeBlock, settled

TOLERANCE = 2e-5


def parts(result):
    """Every tensor and number of a result."""
    if isinstance(result, dict):
        return parts([*result.keys(), *result.values()])
    if isinstance(result, list | tuple):
        return [part for each in result for part in parts(each)]
    if isinstance(result, sg.SparseTensor):
        return [result.features, result.coords, result.shape, result.batch_size]
    if isinstance(result, spconv.SparseConvTensor):
        return [result.features, result.indices, result.spatial_shape, result.batch_size]
    return [result]


def assert_same(got, want, tolerance=TOLERANCE):
    assert type(got) is type(want)
    for mine, right in zip(parts(got), parts(want), strict=True):
        if type(mine) is type(right) is float:
            assert mine == pytest.approx(right, rel=tolerance, abs=tolerance)
        elif not isinstance(right, torch.Tensor):
            assert type(mine) is type(right) and mine == right
        elif right.is_floating_point():
            assert mine.dtype == right.dtype
            assert_close(mine, right, tolerance)
        else:
            assert torch.equal(mine, right)


def check(net, fast, *args, tolerance=TOLERANCE):
    """The result, and what the call leaves of its arguments, against the reference back end."""
    theirs = copy.deepcopy(args)
    with torch.no_grad():
        with sg.use_backend("reference"):
            want = net(*theirs)
        got = fast(*args)
    assert_same(got, want, tolerance)
    assert_same(args, theirs, tolerance)
    return got


def replays(model):
    """How many calls each of its graphs has served."""
    return [int(calls) for calls in re.findall(r"ran as .* in (\d+) calls", sg.report(model))]


def is_traced(model):
    """Whether no call has run the model's own code, and no capture has failed."""
    return "convolutions" in (report := sg.report(model)) and not re.search("own code|capture failed", report)


def native(coords, channels=4, **bounds):
    return sg.SparseTensor(torch.randn(len(coords), channels, device=DEVICE), coords.to(DEVICE), **bounds)


class Body(nn.Module):
    """Two levels, and then whatever a test does with them."""

    def __init__(self, tail):
        super().__init__()
        self.first, self.down, self.tail = sg.nn.SubMConv2d(4, 16, 3), sg.nn.Conv2d(16, 16, 2, stride=2), tail

    def forward(self, x):
        x = self.first(x)
        return self.tail(x, self.down(x))


class Small(nn.Module):
    """A test's subclass does something around `features`."""

    def __init__(self):
        super().__init__()
        self.stem, self.block = sg.nn.SubMConv2d(4, 16, 3), NativeBlock(16)

    def features(self, x):
        return self.block(self.stem(x)).features

    def forward(self, x):
        return self.features(x)


def pair(forward, **attributes):
    net = settled(type("Model", (Small,), {"forward": forward})())
    vars(net).update(attributes)
    return net, sg.optimize(copy.deepcopy(net), inplace=True)
