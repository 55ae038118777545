"""Convolutions against the dense oracle."""

import pytest
import torch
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
from kernel_maps.geometry import Geometry
from oracle import cube
from spconv_gs.functional.conv import conv

USUAL = {"SubMConv": cube(3), "Conv": cube(2, 2), "ConvTranspose": cube(2, 2), "InverseConv": cube(2, 2)}
each_kind = pytest.mark.parametrize("kind", KINDS)


@each_kind
@settings(max_examples=10)
@given(case=cases())
def test_any_geometry(engine, kind, case):
    skip_if_slow_on_a_cpu(engine == "triton:per_offset" and kind in ("ConvTranspose", "InverseConv"))
    check_layer(kind, case.coords, case.window, shape=case.shape)


@each_kind
@settings(max_examples=120)
@given(case=cases())
def test_any_geometry_in_float64(kind, case):
    check_layer(kind, case.coords, case.window, dtype=torch.float64, shape=case.shape)


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16, torch.float32], ids=str)
@pytest.mark.parametrize("channels", [(3, 19), (4, 32), (19, 4), (96, 96)], ids=str)
def test_channels_and_dtypes(engine, channels, dtype):
    check_layer("SubMConv", cloud(150), cube(1)._replace(size=(3, 1, 3)), channels, dtype)


@pytest.mark.parametrize("channels", [(1024, 72), (72, 1024), (1, 1)], ids=str)
def test_extreme_widths(engine, channels):
    check_layer("Conv", cloud(12, (9,)), cube(2, 2, ndim=1), channels, torch.float16)


@pytest.mark.parametrize("channels", [(4, 32), (16, 16)], ids=str)
def test_more_offsets_than_a_mask_has_bits(engine, channels):
    check_layer("SubMConv", cloud(60, (9, 9)), cube(7, ndim=2), channels, torch.float16)


@pytest.mark.parametrize(("in_channels", "dtype"), [(4, torch.float16), (7, torch.float32)], ids=str)
def test_five_cubed_stem(backend, in_channels, dtype):
    check_layer("SubMConv", cloud(60), cube(5), (in_channels, 16), dtype)


@pytest.mark.parametrize(("kind", "window"), [("SubMConv", cube(3, ndim=2)), ("Conv", cube(3, 2, 1, ndim=2))])
def test_many_tiles(engine, kind, window):
    check_layer(kind, cloud(1300, (45, 40)), window, (16, 24), torch.float16, bias=False)


@each_kind
@pytest.mark.parametrize(("channels", "groups"), [((32, 48), 2), ((3, 6), 3)], ids=str)
def test_groups(engine, kind, channels, groups):
    check_layer(kind, cloud(30, (25,)), cube(3, 2, ndim=1), channels, groups=groups)


@each_kind
@pytest.mark.parametrize("size", [2, 3])
def test_duplicates(engine, kind, size):
    check_layer(kind, cloud(40, (7, 6), duplicates=25), cube(size, 2, 1, ndim=2), (16, 16))


@each_kind
def test_one_voxel(engine, kind):
    check_layer(kind, cloud(1), USUAL[kind])


@each_kind
def test_empty_input_gives_empty_output_and_zero_gradients(engine, kind):
    x, layer = sparse(cloud(0), 5), make_layer(kind, 5, 7, USUAL[kind])
    y = layer(make_layer("Conv", 5, 5, USUAL[kind])(x) if kind == "InverseConv" else x)
    assert y.features.shape == (0, 7) and y.coords.shape == (0, 4)
    y.features.sum().backward()
    assert x.features.grad.shape == (0, 5)
    assert all(torch.equal(parameter.grad, torch.zeros_like(parameter)) for parameter in layer.parameters())


def test_rows_dropped_on_the_way_down_get_only_the_bias(engine):
    x = sparse(torch.tensor([[0, 4, 4, 4], [1, 0, 4, 1]], device=DEVICE), 5, shape=(5, 5, 5))
    down, up = make_layer("Conv", 5, 6, cube(2, 2)), make_layer("InverseConv", 6, 7, cube(2, 2))
    coarse = down(x)
    assert len(coarse.coords) == 0 and coarse.batch_size == 2
    y = up(coarse)
    assert torch.equal(y.features, up.bias.expand(2, 7))
    y.features.sum().backward()
    assert not x.features.grad.any() and not up.weight.grad.any() and not down.weight.grad.any()


@pytest.mark.parametrize("channels", [3, 16])
@pytest.mark.parametrize("poison", [torch.nan, torch.inf])
@pytest.mark.parametrize("row", [0, 79])
def test_a_nan_stays_in_its_window(engine, channels, poison, row):
    coords = cloud(80, (12, 12))
    x, layer = sparse(coords, channels), make_layer("SubMConv", channels, 16, cube(3, ndim=2))
    x.features.data[row, 1] = poison
    y = layer(x).features
    near = (coords[:, 0] == coords[row, 0]) & ((coords - coords[row]).abs().amax(1) <= 1)
    assert torch.equal(~y.isfinite().all(1), near)
    upstream = torch.ones_like(y)
    upstream[row, 2] = poison
    y.backward(upstream)
    assert torch.equal(~x.features.grad.isfinite().all(1), near)
    clean = layer.weight.grad.isfinite()
    assert clean[3:, ..., 2:].all() and not clean[2, 1, 1].any()


def test_sums_are_kept_in_fp32(engine):
    coords = torch.tensor([[0, position] for position in range(5)], device=DEVICE)
    features = torch.tensor([4e4, 4e4, -4e4, -4e4, 4e4], device=DEVICE).half()[:, None]
    layer = sg.nn.SubMConv1d(1, 1, 5, bias=False).to(DEVICE).half()
    torch.nn.init.ones_(layer.weight)
    assert layer(sg.SparseTensor(features, coords)).features[2].item() == 4e4


def test_any_memory_layout(engine):
    coords, layer = cloud(50, (7, 6)), make_layer("SubMConv", 16, 16, cube(3, ndim=2))
    wide = torch.randn(50, 35, device=DEVICE)
    want = layer(sg.SparseTensor(wide[:, 1:33:2].contiguous(), coords)).features
    misaligned = torch.cat([wide.new_zeros(1), wide[:, 1:33:2].flatten()])[1:].view(50, 16)
    layer.weight.data = layer.weight.data.transpose(0, -1).contiguous().transpose(0, -1)
    layer.bias.data = torch.cat([wide.new_zeros(1), layer.bias.data])[1:]
    for features in (wide[:, 1:33:2], misaligned):
        assert torch.equal(layer(sg.SparseTensor(features, coords.long().T.contiguous().T)).features, want)


@pytest.mark.parametrize(
    ("dtype", "bias"), [(torch.float16, False), (torch.float16, True), (torch.float32, True)], ids=str
)
def test_a_weight_that_lies_offsets_first(engine, dtype, bias):
    """As MinkowskiEngine's and spconv 1.x's do. Kernels read it in place."""
    x, geometry = sparse(cloud(50, (7, 6)), 72, dtype), Geometry.of("submanifold", 2, (1, 3))
    weight = torch.randn(3, 72, 80).to(DEVICE, dtype).permute(2, 0, 1)
    term = torch.randn(80).to(DEVICE, dtype) if bias else None
    got, want = (conv(x.features, x._grid, each, term, geometry, 1)[0] for each in (weight, weight.contiguous()))
    assert_close(got, want, TOLERANCE[dtype])


@pytest.mark.parametrize("channels", [5, 16])
def test_the_output_may_be_edited_in_place(engine, channels):
    x = sparse(cloud(30, (25,)), 5)
    y = make_layer("SubMConv", 5, channels, cube(3, ndim=1))(x).features
    (want,) = torch.autograd.grad(y.relu().sum(), x.features, retain_graph=True)
    assert torch.equal(torch.autograd.grad(y.relu_().sum(), x.features)[0], want)


def test_output_padding_widens_the_shape(backend):
    layer = sg.nn.ConvTranspose2d(3, 4, 3, stride=2, padding=1, output_padding=1, bias=False).to(DEVICE)
    x = sparse(cloud(14, (4, 5)), 3, shape=(4, 5))
    weight = layer.weight.movedim(-1, 0).double()
    want = torch.nn.functional.conv_transpose2d(x.dense().double(), weight, None, 2, 1, 1)
    assert_close(layer(x).dense(), want, TOLERANCE[torch.float32])


@pytest.mark.parametrize("kind", ["SubMConv", "Conv"])
def test_second_derivatives(engine, kind):
    window, x = cube(3, 2, ndim=1), sparse(cloud(20, (20,), duplicates=4), 5)
    layer = make_layer(kind, 5, 7, window, bias=False)
    y = layer(x)
    exact = [leaf.detach().cpu().double().requires_grad_() for leaf in (x.features, layer.weight)]
    want = (
        oracle.conv(x.coords, *exact, window, y.coords)
        if kind == "Conv"
        else oracle.submanifold(x.coords, *exact, window)
    )

    def curvature(out, leaves):
        slopes = torch.autograd.grad(out.square().sum(), leaves, create_graph=True)
        return torch.autograd.grad(sum(slope.square().sum() for slope in slopes), leaves)

    for got, right in zip(curvature(y.features, [x.features, layer.weight]), curvature(want, exact), strict=True):
        # It is a chain of four products, and a GPU splits each.
        assert_close(got, right, TOLERANCE[torch.float32] * (2 if DEVICE.type == "cuda" else 1))


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16], ids=str)
def test_autocast_is_alike_in_train_and_eval(engine, dtype):
    window = cube(3, ndim=2)
    x, layer = sparse(cloud(50, (7, 6)), 5), make_layer("SubMConv", 5, 16, window)
    with torch.autocast(DEVICE.type, dtype):
        trained = layer(x).features
        trained.backward(torch.ones_like(trained))
        with torch.no_grad():
            assert torch.equal(layer.eval()(x).features, trained)
    assert trained.dtype == dtype and layer.weight.grad.dtype == x.features.grad.dtype == torch.float32
    weight = layer.weight.detach().to(dtype).cpu().double().requires_grad_()
    want = oracle.submanifold(x.coords, x.features.detach().to(dtype).cpu().double(), weight, window)
    assert_close(trained, want + layer.bias.cpu(), TOLERANCE[dtype])
    # The weight gradient goes from fp32 sums to the fp32 parameter without rounding.
    assert_close(layer.weight.grad, torch.autograd.grad(want.sum(), weight)[0], TOLERANCE[torch.float32])


def test_results_are_bitwise_repeatable(engine):
    rows, extent = (60_000, (300, 300)) if DEVICE.type == "cuda" else (200, (14, 14))
    x = sparse(cloud(rows, extent, duplicates=rows // 5), 16)
    kinds = [("SubMConv", cube(3, ndim=2)), ("Conv", cube(2, 2, ndim=2)), ("InverseConv", cube(2, 2, ndim=2))]
    net = torch.nn.Sequential(*(make_layer(kind, 16, 16, window) for kind, window in kinds))

    def run():
        y = net(sg.SparseTensor(x.features, x.coords)).features
        return y, *torch.autograd.grad(y.square().sum(), [x.features, *net.parameters()])

    assert all(map(torch.equal, run(), run()))
