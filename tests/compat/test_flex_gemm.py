"""The FlexGEMM skin, against dense convolution and torch's `grid_sample`."""

import copy
from fractions import Fraction

import pytest
import torch
from torch import nn
from torch.nn import functional

import spconv_gs as sg
from helpers import DEVICE, TOLERANCE, assert_close, cloud
from spconv_gs.compat.flex_gemm import adapters, ops
from spconv_gs.inference.adapters import CONVOLUTIONS

SHAPE = torch.Size([2, 3, 7, 6, 5])
subm, strided, sample = ops.spconv.sparse_submanifold_conv3d, ops.spconv.sparse_conv3d, ops.grid_sample.grid_sample_3d


def leaf(*shape, dtype=torch.float64):
    return torch.randn(shape, dtype=dtype, device=DEVICE, requires_grad=True)


def dense(feats, coords):
    return feats.new_zeros(2, 7, 6, 5, feats.shape[1]).index_put(coords.long().unbind(1), feats).movedim(-1, 1)


def dense_conv(feats, coords, weight, bias, at, *window):
    result = functional.conv3d(dense(feats, coords).double(), weight.movedim(-1, 1).double(), bias.double(), *window)
    return result.movedim(1, -1)[at.long().unbind(1)]


def assert_same(got, want, leaves, tolerance=1e-12):
    upstream = torch.randn_like(got)
    gradients = [torch.autograd.grad(y, leaves, upstream.to(y.dtype)) for y in (got, want)]
    for pair in [(got, want), *zip(*gradients, strict=True)]:
        assert_close(*pair, tolerance)


def test_a_submanifold_convolution(backend):
    coords, leaves = cloud(60), [leaf(*shape, dtype=torch.float32) for shape in [(60, 3), (4, 3, 1, 3, 3), (4,)]]
    feats, weight, bias = leaves
    got, _ = subm(feats, coords, SHAPE, weight, bias, None, (2, 1, 1))
    want = dense_conv(feats, coords, weight, bias, coords, 1, (2, 0, 1), (2, 1, 1))
    assert_same(got, want, leaves, TOLERANCE[torch.float32])


def test_a_strided_convolution_has_ascending_or_given_outputs(monkeypatch):
    coords, leaves = cloud(20), [leaf(20, 3), leaf(4, 3, 2, 3, 3), leaf(4)]
    (feats, weight, bias), window = leaves, ((2, 2, 1), (1, 0, 1), (1, 1, 1))
    got, outputs, cache = strided(feats, coords, SHAPE, weight, bias, None, None, *window)
    reached = functional.conv3d(dense(feats.new_ones(20, 1), coords), feats.new_ones(1, 1, 3, 2, 3), None, *window)
    assert outputs.dtype == torch.int32 and outputs.tolist() == (reached[:, 0] > 0.5).nonzero().tolist()
    assert_same(got, dense_conv(feats, coords, weight, bias, outputs, *window), leaves)
    chosen = cloud(30, (4, 3, 5), seed=1)
    got, outputs, _ = strided(feats, coords, SHAPE, weight, bias, cache, chosen, *window)
    assert outputs is chosen
    assert_same(got, dense_conv(feats, coords, weight, bias, chosen, *window), leaves)
    monkeypatch.setattr(ops.spconv, "SERIALIZATION_MODE", ops.spconv.SerializationMode.HILBERT)
    with pytest.raises(ValueError, match="BXYZ alone"):
        strided(feats, coords, SHAPE, weight)


@torch.no_grad()
def test_a_cache_keeps_its_map_and_is_never_stale():
    coords, feats, weight, bias = cloud(60), leaf(60, 3), leaf(4, 3, 3, 3, 3), leaf(4)

    def check(coords, cache):
        got, cache = subm(feats, coords, SHAPE, weight, bias, cache)
        assert_close(got, dense_conv(feats, coords, weight, bias, coords, 1, 1), 1e-12)
        return cache

    grid = (cache := check(coords, None)).inputs.kept
    assert check(coords, cache) is cache and cache.inputs.kept is grid
    coords[:, 1] = 6 - coords[:, 1]
    check(coords, cache)
    check(cloud(60, seed=1), cache)
    check(coords, copy.deepcopy(cache))


def test_a_call_with_a_cache_runs_no_more_of_torch_than_a_native_layer():
    def operators(call):
        call()
        with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]) as profile:
            call()
        return [event.name for event in profile.events() if event.name.startswith("aten::")]

    coords, feats, layer = cloud(60), leaf(60, 3, dtype=torch.float32), sg.nn.SubMConv3d(3, 4, 3).to(DEVICE)
    x, (_, cache) = sg.SparseTensor(feats, coords), subm(feats, coords, SHAPE, layer.weight, layer.bias)
    native = operators(lambda: layer(x))
    assert native and operators(lambda: subm(feats, coords, SHAPE, layer.weight, layer.bias, cache)) == native


def test_errors_name_the_cause():
    coords, feats, weight = cloud(60), leaf(60, 3), leaf(4, 3, 3, 3, 3)
    _, cache = subm(feats, coords, SHAPE, weight)
    for arguments, message in [
        ((feats, coords, SHAPE, weight, None, cache, 2), r"made by .*dilation=\(1, 1, 1\), and .*dilation=\(2, 2, 2\)"),
        ((feats, coords, SHAPE[2:], weight), r"shape must be \[samples, channels, W, H, D\], got \[7, 6, 5\]"),
        ((feats, coords, (2, 3, 6, 6, 5), weight), r"outside shape \(6, 6, 5\)"),
        ((feats, coords[:, 1:], SHAPE, weight), r"coords must be a tensor \[rows, 4\]"),
        ((feats, coords, SHAPE, weight[:, :2]), r"odd sizes, got \(2, 3, 3\)"),
        ((feats, coords, SHAPE, weight[0]), r"weight must be \[out, Kw, Kh, Kd, in\]"),
        ((feats[1:], coords, SHAPE, weight), "59 rows but coords have 60"),
    ]:
        with pytest.raises(ValueError, match=message):
            subm(*arguments)
    with pytest.raises(KeyError, match="does not provide a neighbor cache's 'neighbor_map'"):
        cache["neighbor_map"]
    with pytest.raises(ValueError, match="algorithm must be one of explicit_gemm"):
        ops.spconv.set_algorithm("fastest")


def test_trilinear_sampling_weighs_the_occupied_corners(backend):
    coords, feats = cloud(90), leaf(90, 3)
    points = (leaf(2, 200, 3).sigmoid() * 10 - 1.5).detach().requires_grad_()
    unit = (points.detach() / points.new_tensor(SHAPE[2:]) * 2 - 1).flip(-1)[:, :, None, None]
    sums, weights = (
        functional.grid_sample(dense(values, coords), unit, align_corners=False).flatten(2).mT
        for values in (feats, feats.new_ones(90, 1))
    )
    got = sample(feats, coords, SHAPE, points)
    assert 50 < (weights == 0).sum() < 350
    assert torch.autograd.grad(got.sum(), points, allow_unused=True, retain_graph=True) == (None,)
    assert_same(got, sums / weights.clamp(min=1e-12), [feats], 1e-10)


@pytest.mark.parametrize("mode", ["nearest", "trilinear"])
def test_sampling_at_the_edges(mode):
    coords = torch.tensor([[0, 0, 0, 0], [1, 6, 5, 4], [0, 3, 3, 3]], dtype=torch.int32, device=DEVICE)
    feats = torch.tensor([[1.0], [2], [torch.nan]], device=DEVICE).half()
    points = [
        [-0.4, 0.9, 0],
        [-0.9, 0, 0],
        [6.9, 5, 4],
        [7.2, 5, 4],
        [1e30, 0, 0],
        [0, -torch.inf, 0],
        [torch.nan, 0, 0],
    ]
    points = torch.tensor(points, device=DEVICE).expand(3, -1, -1)
    got, nearest = sample(feats, coords, SHAPE, points, mode), mode == "nearest"
    assert got.dtype == torch.float16
    assert got[..., 0].tolist() == [[1, nearest, 0, 0, 0, 0, 0], [0, 0, 2, 2 * (not nearest), 0, 0, 0], [0] * 7]
    assert not sample(feats[:0], coords[:0], SHAPE, points, mode).any()
    assert sample(feats, coords, SHAPE, points[:, :0], mode).shape == (3, 0, 1)


class Layer(nn.Module):
    def __init__(self):
        super().__init__()
        self.weight, self.bias = nn.Parameter(torch.randn(8, 3, 3, 3, 8) / 8), nn.Parameter(torch.randn(8))

    def forward(self, feats, coords, shape, cache):
        ops.spconv.set_algorithm("implicit_gemm")
        return subm(feats, coords, shape, self.weight, self.bias, cache)


class Network(nn.Module):
    def __init__(self):
        super().__init__()
        self.first, self.second, self.down = Layer(), Layer(), Layer()

    def forward(self, feats, coords, points):
        shape = torch.Size([2, 8, *(coords[:, 1:].amax(0) + 1).tolist()])
        y, cache = self.first(feats, coords, shape, None)
        y, cache = self.second(functional.silu(y), coords, shape, cache)
        coarse, outputs, _ = strided(y + feats, coords, shape, self.down.weight, self.down.bias, stride=2, padding=1)
        return torch.cat([coarse, sample(y, coords, shape, points)[0]]), outputs, cache


def batch(rows):
    coords = cloud(rows, (7, rows // 10, 5))
    return torch.randn(rows, 8, device=DEVICE), coords, torch.rand(2, rows, 3, device=DEVICE) * 5


@pytest.mark.parametrize(("trains", "dtype"), [(False, torch.float32), (True, torch.float32), (True, torch.bfloat16)])
def test_optimize_records_a_network_once(trains, dtype):
    net = Network().to(DEVICE)
    fast = sg.optimize(copy.deepcopy(net), inplace=True)
    for given in map(batch, (60, 83)):
        with torch.set_grad_enabled(trains), torch.autocast(DEVICE.type, torch.bfloat16, dtype == torch.bfloat16):
            got, want = fast(*given), net(*given)
        pairs = [(got[0], want[0])]
        if trains:
            ends = (got[0], fast), (want[0], net)
            pairs += zip(*(torch.autograd.grad(y.square().sum(), [*m.parameters()]) for y, m in ends), strict=True)
        assert torch.equal(got[1], want[1]) and got[0].dtype == dtype
        for pair in pairs:
            assert_close(*pair, 1e-5 if dtype == torch.float32 else 0.03)
    assert sg.report(fast).count("3 convolutions") == 1 and "own code" not in sg.report(fast)


class Carrier:
    """As TRELLIS.2's tensor, whose copies share one dict of caches."""

    def __init__(self, feats, coords, caches):
        self.feats, self.coords, self.caches, self.scale = feats, coords, caches, (Fraction(1, 2),)

    def register_spatial_cache(self, cache):
        self.caches[str(self.scale)] = cache


def test_optimize_follows_a_tensor_that_carries_its_caches():
    class Block(Layer):
        def forward(self, x):
            feats, cache = super().forward(x.feats, x.coords, (2, 8, 7, 9, 5), x.caches.get(str(x.scale)))
            x.register_spatial_cache(cache)
            return Carrier(feats, x.coords, x.caches)

    net = nn.Sequential(Block(), Block()).to(DEVICE)
    fast = sg.optimize(copy.deepcopy(net), inplace=True)
    for feats, coords, _ in map(batch, (60, 83)):
        x = Carrier(feats.requires_grad_(), coords, {})
        got, want = net(y := fast(x)), net(net(Carrier(feats, coords, {})))
        assert y.caches is x.caches and len(x.caches) == 1 and y.coords is coords
        assert_same(got.feats, want.feats, [feats], 1e-5)
    assert sg.report(fast).count("2 convolutions") == 1 and "own code" not in sg.report(fast)


def test_the_launchers_option_finds_the_module_around_the_layers(monkeypatch, capsys):
    monkeypatch.setattr(ops.spconv, "on_call", None)
    adapters.optimize_backbones()
    net = Network().to(DEVICE)
    try:
        net(*(given := batch(60)))
        net(*given)
    finally:
        CONVOLUTIONS[:] = [kind for kind in CONVOLUTIONS if kind not in (Layer, Network)]
    assert capsys.readouterr().err == "spconv_gs: optimizing Network in place\n" and "3 convolutions" in sg.report(net)
