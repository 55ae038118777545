"""Depthwise and targeted convolution, pools, norms and row-wise layers."""

import pytest
import torch
import torch.nn.functional as F
from hypothesis import given, settings

import oracle
import spconv_gs as sg
from helpers import (
    DEVICE,
    KINDS,
    TOLERANCE,
    assert_close,
    cases,
    check_layer,
    cloud,
    make_layer,
    skip_if_slow_on_a_cpu,
    sparse,
)
from oracle import cube


def exact(tensor):
    return tensor.detach().cpu().double().requires_grad_()


def assert_same_function(got, leaves, want, exact_leaves, tolerance=TOLERANCE[torch.float32]):
    assert_close(got, want, tolerance, "the output")
    upstream = torch.randn_like(got)
    wanted = torch.autograd.grad(want, exact_leaves, upstream.cpu().double())
    for gradient, right in zip(torch.autograd.grad(got, leaves, upstream), wanted, strict=True):
        assert_close(gradient, right, tolerance, "a gradient")


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize(("channels", "dtype"), [(5, torch.float32), (96, torch.float16)], ids=str)
def test_depthwise(backend, kind, channels, dtype):
    check_layer(kind, cloud(50, (8, 7), duplicates=5), cube(3, 2, ndim=2), (channels,) * 2, dtype, groups=channels)


def test_depthwise_seven_cubed(backend):
    check_layer("SubMConv", cloud(40), cube(7), (16, 16), torch.bfloat16, groups=16)


def test_nine_cubed(backend):
    skip_if_slow_on_a_cpu(backend == "triton")
    check_layer("SubMConv", cloud(12, (9, 9, 9)), cube(9), (16, 16), torch.float16)


@pytest.mark.parametrize("kind", ["Conv", "ConvTranspose"])
@pytest.mark.parametrize("as_tensor", [False, True])
def test_convolution_onto_chosen_coordinates(engine, kind, as_tensor):
    window = cube(3, 2, 1, ndim=2)
    x, layer = sparse(cloud(50, (8, 7), duplicates=5), 5), make_layer(kind, 5, 7, window, bias=False)
    chosen = cloud(60, (9, 9), batch=3 if as_tensor else 2, shift=-2, duplicates=5, seed=1)
    y = layer(x, sparse(chosen, 1) if as_tensor else chosen)
    assert torch.equal(y.coords, chosen)
    leaves = [exact(x.features), exact(layer.weight)]
    want = oracle.conv(x.coords, *leaves, window, chosen, transposed=kind != "Conv")
    assert_same_function(y.features, [x.features, layer.weight], want, leaves)


def test_floored_outputs_do_not_grow_the_set(engine):
    window = cube(3, 2, 1, ndim=2)
    x, layer = sparse(cloud(40, (9, 9), shift=-4), 5), make_layer("Conv", 5, 7, window, bias=False, floor=True)
    y = layer(x)
    assert list(map(tuple, y.coords.tolist())) == list(
        dict.fromkeys((b, i // 2, j // 2) for b, i, j in x.coords.tolist())
    )
    leaves = [exact(x.features), exact(layer.weight)]
    assert_same_function(
        y.features, [x.features, layer.weight], oracle.conv(x.coords, *leaves, window, y.coords), leaves
    )
    up = make_layer("InverseConv", 7, 5, window, bias=False)
    want = oracle.conv(y.coords, exact(y.features), exact(up.weight), window, x.coords, transposed=True)
    assert_close(up(y).features, want, TOLERANCE[torch.float32])


def taps(coords, features, window, out_coords, transposed=False):
    """[outputs, channels, offsets]: each window's sites, with duplicates summed, and which of them are occupied."""
    offsets, channels = len(window.taps), features.shape[1] + 1
    picks = torch.eye(offsets, dtype=torch.float64).repeat(channels, 1).view(-1, *window.size, 1)
    values = oracle.conv(coords, F.pad(features, (0, 1), value=1), picks, window, out_coords, channels, transposed)
    values = values.view(len(out_coords), channels, offsets)
    return values[:, :-1], values[:, -1:] > 0


@pytest.mark.parametrize("kind", ["Max", "Avg", "Sum"])
@settings(max_examples=6)
@given(case=cases())
def test_pools(backend, kind, case):
    coords, window, shape = case
    x = sparse(coords, 3, shape=shape)
    y = getattr(sg.nn, f"{kind}Pool{len(window.size)}d")(*window[:3], dilation=window.dilation)(x)
    assert sorted(map(tuple, y.coords.tolist())) == sorted(oracle.sites(coords, window, shape=shape))
    features = exact(x.features)
    values, occupied = taps(coords, features, window, y.coords)
    want = values.masked_fill(~occupied, -torch.inf).amax(2) if kind == "Max" else values.sum(2)
    assert_same_function(y.features, [x.features], want / (occupied.sum(2) if kind == "Avg" else 1), [features])


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16, torch.float32], ids=str)
def test_max_pool_of_negative_values_ties_and_nans(backend, dtype):
    features = torch.tensor([[-3], [-2], [5], [5], [torch.nan], [1], [-torch.inf]], dtype=dtype, device=DEVICE)
    x = sg.SparseTensor(features.requires_grad_(), F.pad(torch.arange(7, device=DEVICE)[:, None], (1, 0)))
    y = sg.nn.MaxPool1d(2)(x).features
    assert y[:, 0].nan_to_num(9, neginf=-9).tolist() == [-2, 5, 9, -9]
    y.backward(torch.ones_like(y))
    assert features.grad[:, 0].tolist() == [0, 1, 1, 0, 1, 0, 1]


def test_avg_pool_of_large_halves_stays_finite(backend):
    x = sg.SparseTensor(torch.full((2, 1), 6e4, device=DEVICE).half(), torch.tensor([[0, 0], [0, 1]], device=DEVICE))
    assert sg.nn.AvgPool1d(2)(x).features.item() == 6e4


@pytest.mark.parametrize("window", [cube(2, 2, ndim=2), cube(3, 2, 1, ndim=2)], ids=str)
def test_unpool(backend, window):
    x = sparse(cloud(40, (8, 7), duplicates=4), 3)
    coarse = sparse(sg.nn.AvgPool2d(*window[:3])(x).coords, 3)
    y = sg.nn.Unpool2d(*window)(sg.nn.AvgPool2d(*window[:3])(x).with_features(coarse.features))
    assert torch.equal(y.coords, x.coords)
    features = exact(coarse.features)
    values, occupied = taps(coarse.coords, features, window, x.coords, transposed=True)
    assert_same_function(y.features, [coarse.features], values.sum(2) / occupied.sum(2), [features])


def by_sample(x, features, function):
    samples = x.coords[:, 0].cpu()
    return [(samples == sample, function(features[samples == sample])) for sample in samples.unique()]


@pytest.mark.parametrize(("kind", "reduce"), [("Max", torch.amax), ("Avg", torch.mean), ("Sum", torch.sum)])
def test_global_pools(backend, kind, reduce):
    x = sparse(cloud(700, (30, 30)), 3, batch_size=3)
    x.features.data -= 9
    features = exact(x.features)
    want = torch.stack([*(row for _, row in by_sample(x, features, lambda rows: reduce(rows, 0))), torch.zeros(3)])
    assert_same_function(getattr(sg.nn, f"Global{kind}Pool")()(x), [x.features], want, [features])


def test_broadcast(backend):
    x, values = sparse(cloud(700, (30, 30)), 1), torch.randn(2, 3, device=DEVICE, requires_grad=True)
    leaf = exact(values)
    assert_same_function(sg.broadcast(values, x).features, [values], leaf[x.coords[:, 0].cpu()], [leaf])
    with pytest.raises(ValueError, match=r"\[2 samples, channels\], got shape \(1, 3\)"):
        sg.broadcast(values[:1], x)


@pytest.mark.parametrize("groups", [1, 2, 6])
def test_group_and_instance_norm(backend, groups):
    x = sparse(cloud(600, (30, 30)), 6, batch_size=3)
    layer = (sg.nn.InstanceNorm(6, affine=True) if groups == 6 else sg.nn.GroupNorm(groups, 6)).to(DEVICE)
    for parameter in layer.parameters():
        torch.nn.init.normal_(parameter)
    features, *parameters = leaves = [exact(leaf) for leaf in (x.features, *layer.parameters())]
    want = torch.zeros_like(features)
    for rows, normed in by_sample(x, features, lambda rows: F.group_norm(rows.T[None], groups, *parameters)[0].T):
        want[rows] = normed
    assert_same_function(layer(x).features, [x.features, *layer.parameters()], want, leaves)


ROW_WISE = {"Linear": (4, 3), "LayerNorm": (4,), "Dropout": (0.5,), "LeakyReLU": (0.3,)}
ROW_WISE |= dict.fromkeys(["ReLU", "ELU", "GELU", "SiLU", "Sigmoid", "Tanh"], ())


@pytest.mark.parametrize("name", ROW_WISE)
def test_row_wise_layers_match_torch(name):
    x, results = sparse(cloud(20), 4), []
    for module, given_input in ((sg.nn, x), (torch.nn, x.features)):
        torch.manual_seed(1)
        results.append(getattr(module, name)(*ROW_WISE[name]).to(DEVICE)(given_input))
    assert torch.equal(results[0].features, results[1]) and torch.equal(results[0].coords, x.coords)


def test_batch_norm_holds_a_plain_one():
    x, layer = sparse(cloud(20), 4), sg.nn.BatchNorm(4, momentum=1.0).to(DEVICE)
    assert torch.equal(layer(x).features, F.batch_norm(x.features, None, None, layer.bn.weight, layer.bn.bias, True))
    assert_close(layer.bn.running_mean, x.features.mean(0), 1e-5)
    assert type(torch.nn.SyncBatchNorm.convert_sync_batchnorm(layer).bn) is torch.nn.SyncBatchNorm


@pytest.mark.parametrize(
    "layer",
    [
        sg.nn.MaxPool3d(2),
        sg.nn.AvgPool3d(2),
        sg.nn.GroupNorm(2, 4),
        sg.nn.BatchNorm(4),
        sg.nn.SubMConv3d(4, 4, 3, groups=4),
    ],
    ids=lambda layer: type(layer).__name__,
)
def test_empty_input(backend, layer):
    x = sparse(cloud(0), 4, batch_size=2)
    pooled = sg.nn.GlobalMaxPool()(layer.to(DEVICE)(x))
    assert pooled.tolist() == [[0] * 4] * 2
    pooled.sum().backward()
    assert x.features.grad.shape == (0, 4) and not any(parameter.grad.any() for parameter in layer.parameters())
    assert all(buffer.isfinite().all() for buffer in layer.buffers())
