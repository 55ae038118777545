"""Norms and global pools on values far from zero, on many rows, and on far-apart samples."""

import copy

import pytest
import torch
from torch import nn

import spconv_gs as sg
from helpers import DEVICE, WHOLE_GRAPHS, assert_close


def rows_of(features, samples=0):
    coords = torch.zeros(len(features), 2, dtype=torch.int32, device=DEVICE)
    coords[:, 0], coords[:, 1] = torch.as_tensor(samples), torch.arange(len(features))
    return sg.SparseTensor(features, coords)


def northings(rows):
    return (5.4e6 + 30 * torch.randn(rows, 4, dtype=torch.float64)).float().to(DEVICE)


def hooked(norm):
    norm.bn.register_forward_hook(lambda *_: None)
    return norm


NORMS = {
    "BatchNorm": lambda: sg.nn.BatchNorm(4, momentum=None),
    "hooked": lambda: hooked(sg.nn.BatchNorm(4)),
    "untracked": lambda: sg.nn.BatchNorm(4, affine=False, track_running_stats=False).eval(),
    "FusedBlock": lambda: sg.nn.FusedBlock(nn.Identity(), sg.nn.BatchNorm(4)),
    "torch's in a block": lambda: sg.nn.FusedBlock(nn.Identity(), nn.BatchNorm1d(4)),
    "InstanceNorm": lambda: sg.nn.InstanceNorm(4, affine=True),
    "GroupNorm": lambda: sg.nn.GroupNorm(2, 4),
}


def check_against_float64(norm, features, tolerance, run=None):
    # It follows the features, so that every term of the gradient counts.
    results, upstream = [], torch.rand_like(features) + (features > features.median(0).values)
    for layer, dtype in ((copy.deepcopy(norm).double(), torch.float64), (norm if run is None else run, torch.float32)):
        leaf = features.to(dtype, copy=True).requires_grad_()
        y = layer(rows_of(leaf)).features
        results.append([y, *torch.autograd.grad(y, [leaf, *layer.parameters()], upstream.to(dtype)), *layer.buffers()])
    for want, got in zip(*results, strict=True):
        assert_close(got, want, tolerance)
    return results[1][0]


@pytest.mark.parametrize("name", NORMS)
@pytest.mark.parametrize("rows", [300, 10_000])
def test_map_coordinates_as_features(name, rows):
    # The mean is rounded to half a metre, a sixtieth of the spread. Torch's GPU kernel is off by two such steps.
    y = check_against_float64(NORMS[name]().to(DEVICE), northings(rows), 0.1)
    assert abs(y.std(correction=0) - 1) < 2e-3 and y.mean().abs() < 0.05


def test_a_compiled_norm_on_map_coordinates():
    torch.compiler.reset()
    norm = sg.nn.BatchNorm(4).to(DEVICE)
    compiled = torch.compile(norm, fullgraph=WHOLE_GRAPHS, backend="aot_eager")
    y = check_against_float64(norm, northings(10_000), 0.1, compiled)
    assert abs(y.std() - 1) < 2e-3


@pytest.mark.parametrize("name", ["BatchNorm", "InstanceNorm"])
def test_many_equal_terms(name):
    features = (torch.rand(200_000, 4, device=DEVICE) < 0.3) * 0.1
    check_against_float64(NORMS[name]().to(DEVICE), features, 2e-5)


def test_second_derivatives_far_from_zero():
    norm, features = sg.nn.BatchNorm(2).to(DEVICE).double(), torch.randn(5, 2, dtype=torch.float64, device=DEVICE) + 99

    def normed(features):
        return norm(rows_of(features)).features

    assert torch.autograd.gradcheck(normed, features.requires_grad_()) and torch.autograd.gradgradcheck(
        normed, features
    )


def test_a_mean_over_a_million_rows():
    x = rows_of(torch.full((10**6, 1), 0.1, device=DEVICE))
    value = torch.ones(1, 1, device=DEVICE, requires_grad=True)
    sg.broadcast(value, x).features.backward(x.features)
    assert sg.nn.GlobalAvgPool()(x).item() == pytest.approx(0.1, 2e-7) == value.grad.item() / 10**6


def test_empty_samples_cost_a_norm_nothing():
    features = torch.randn(5, 4, device=DEVICE, requires_grad=True)
    coords = torch.tensor([[1, 0], [0, 0], [1, 1], [0, 1], [1, 2]], device=DEVICE)
    norm, results = sg.nn.InstanceNorm(4), []
    for last in (1, 10**15):
        y = norm(sg.SparseTensor(features, coords * coords.new_tensor([last, 1]))).features
        results.append(torch.cat([y, *torch.autograd.grad(y.pow(3).sum(), features)]))
    assert torch.equal(*results)


@pytest.mark.parametrize("pool", [sg.nn.GlobalMaxPool(), sg.nn.GlobalAvgPool(), sg.nn.GlobalSumPool()], ids=str)
def test_empty_samples_cost_a_global_pool_only_their_rows(pool):
    x = rows_of(torch.tensor([[-1.0], [2]], device=DEVICE), [7, 10**6])
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU], profile_memory=True) as profile:
        y = pool(x)
    usage = "self_cpu_memory_usage" if DEVICE.type == "cpu" else "self_device_memory_usage"
    assert sum(max(getattr(event, usage), 0) for event in profile.events()) < 1.5 * y.nbytes
    assert y.nonzero()[:, 0].tolist() == [7, 10**6] and y[[7, -1], 0].tolist() == [-1, 2]
