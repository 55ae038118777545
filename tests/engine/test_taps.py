"""Kernels that are not boxes, against the dense convolution whose other taps are zero."""

import io
import itertools

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch.utils.flop_counter import FlopCounterMode

import kernel_maps
import oracle
import spconv_gs as sg
from helpers import DEVICE, KINDS, TOLERANCE, assert_close, cases, cloud, make_layer, sparse
from kernel_maps.geometry import Geometry
from spconv_gs.custom_ops.cache import decode, encode
from spconv_gs.functional.conv import conv
from spconv_gs.functional.pool import pool

CROSS = [(0, 1), (1, 0), (1, 1), (1, 2), (2, 1)]


def check(kind, coords, window, taps, shape=None, groups=1, channels=(4, 6)):
    layer = make_layer(kind, *channels, window, taps=taps, groups=groups, bias=False)
    taps, x = layer.taps, sparse(coords, channels[0], shape=shape)
    if kind == "InverseConv":
        x = make_layer("Conv", channels[0], channels[0], window)(x)
        x = x.with_features(torch.randn_like(x.features).requires_grad_())
    y, leaves = layer(x), [x.features, layer.weight]
    features, weight = exact = [leaf.detach().cpu().double().requires_grad_() for leaf in leaves]
    weight = oracle.boxed(weight, window, taps)
    if kind in ("SubMConv", "InverseConv"):
        assert torch.equal(y.coords, coords)
    else:
        sites = oracle.sites(coords, window, kind == "ConvTranspose", shape, taps)
        assert sorted(map(tuple, y.coords.tolist())) == sorted(sites)
    if kind == "SubMConv":
        want = oracle.submanifold(coords, features, weight, window, groups)
    else:
        want = oracle.conv(x.coords, features, weight, window, y.coords, groups, transposed=kind != "Conv")
    upstream = torch.randn_like(y.features)
    got = y.features, *torch.autograd.grad(y.features, leaves, upstream)
    for mine, right in zip(got, (want, *torch.autograd.grad(want, exact, upstream.cpu().double())), strict=True):
        # So few voxels give single products, whose own bound in split fp32 is three times a layer's.
        assert_close(mine, right, TOLERANCE[torch.float32] * (3 if DEVICE.type == "cuda" and len(coords) < 4 else 1))


@pytest.mark.parametrize("name", ["reference", "cpu"] if DEVICE.type == "cpu" else ["triton"])
@settings(max_examples=40)
@given(cases(), st.sampled_from(KINDS), st.randoms(), st.sampled_from([1, 2]))
def test_any_taps_of_any_window(name, case, kind, random, groups):
    taps = random.sample(case.window.taps, random.randint(1, len(case.window.taps)))
    if random.random() < 0.5:  # Lines and planes through the centre, which are searched one by one.
        away = [sum(at != (k - 1) // 2 for at, k in zip(tap, case.window.size, strict=True)) for tap in taps]
        taps = [tap for tap, axes in zip(taps, away, strict=True) if axes <= max(min(away), 1)]
    with sg.use_backend(name):
        check(kind, case.coords, case.window, taps, case.shape, groups)


@pytest.mark.parametrize(("kind", "duplicates"), [("SubMConv", 0), ("SubMConv", 4), *((kind, 4) for kind in KINDS[1:])])
def test_a_cross_on_every_back_end(backend, kind, duplicates):
    check(kind, cloud(20, (7, 6), shift=-3, duplicates=duplicates), oracle.cube(3, 2, 1, ndim=2), "cross")


def test_a_depthwise_cross_in_four_axes():
    check("SubMConv", cloud(90, (4, 4, 3, 3)), oracle.cube(3, ndim=4), "cross", groups=4, channels=(4, 4))


def test_an_empty_cloud(backend):
    for kind in KINDS[:3]:
        layer = make_layer(kind, 2, 3, oracle.cube(3, ndim=2), taps="cross")
        (y := layer(sparse(cloud(0, (3, 3)), 2))).features.sum().backward()
        assert y.features.shape == (0, 3) and not layer.weight.grad.any()


def test_generated_sites_come_in_order_of_row_and_tap():
    layer = sg.nn.ConvTranspose1d(1, 1, 3, taps=[[2], [0]]).to(DEVICE)
    y = layer(sparse(torch.tensor([[0, 5], [0, 3]], device=DEVICE), 1))
    assert y.coords[:, 1].tolist() == [7, 5, 3]


def test_only_the_taps_are_multiplied():
    x = sparse(cloud(18, (3, 3)), 2)
    layer = sg.nn.SubMConv2d(2, 3, 3, taps="cross", bias=False).to(DEVICE)
    with FlopCounterMode(display=False) as counter:
        layer(x)
    assert layer.taps == CROSS and layer.weight.shape == (3, 5, 2) and "taps='cross'" in repr(layer)
    assert counter.get_total_flops() == 2 * 2 * 3 * 2 * (9 + 4 * 6)


def test_a_map_lists_the_chosen_offsets():
    whole, cross = (kernel_maps.build(cloud(30, (6, 6)), 3, submanifold=True, taps=taps) for taps in (None, "cross"))
    assert cross.num_offsets == 5
    for k, offset in enumerate((1, 3, 4, 5, 7)):
        assert all(map(torch.equal, cross.pairs(k), whole.pairs(offset)))


def test_a_pool_over_a_cross():
    x = sparse(cloud(30, (6, 6)), 1)
    y = pool(x, Geometry.of("submanifold", 2, 3, taps="cross"), "sum")
    weight = oracle.boxed(torch.ones(1, 5, 1), window := oracle.cube(3, ndim=2), CROSS)
    assert_close(y.features, oracle.submanifold(x.coords, x.features.cpu(), weight, window), 1e-6)


def test_layers_and_their_results_are_stored():
    down, up = (make_layer(kind, 2, 2, oracle.cube(3, 2, 1, ndim=2), taps=CROSS[::-1]) for kind in KINDS[1::2])
    torch.save((up, y := down(sparse(cloud(20, (7, 6)), 2)).detach()), file := io.BytesIO())
    again, stored = torch.load(io.BytesIO(file.getvalue()), weights_only=False)
    assert again.taps == CROSS[::-1] and torch.equal(again(stored).features, up(y).features)


def test_the_encoding_is_permanent():
    geometry = Geometry.of("regular", 1, 3, 2, 1, floor=True, taps=[[2], [0]])
    assert encode(geometry) == [1, 3, 2, 2, 0, 3, 2, 1, 1, 0] and decode(tuple(encode(geometry))) == geometry
    for taps in [(2, 3, 0), (2, 1, 1), (0,), (9, 0), (-1,)]:
        with pytest.raises(ValueError, match="damaged"):
            decode((1, 2, *taps, 3, 2, 1, 1, 0))


@pytest.mark.parametrize(
    ("size", "taps", "message"),
    [
        (2, "cross", "must be odd"),
        (3, "star", "'cross' or positions"),
        (3, [(-1, 0)], "outside kernel_size.*first corner"),
        (3, [(0, 0), (0, 0)], "none twice"),
        (3, [], "at least one"),
        (3, [(0, 0, 0)], "each of 2 axes"),
        (3, [0, 1], r"\[taps, 2\] positions"),
    ],
)
def test_bad_taps_are_refused(size, taps, message):
    with pytest.raises((TypeError, ValueError), match=message):
        sg.nn.SubMConv2d(2, 2, size, taps=taps)


def test_a_box_takes_a_flat_weight_and_a_cross_takes_no_box():
    x, weight = sparse(cloud(9, (3, 3)), 2), torch.randn(2, 3, 3, 2, device=DEVICE)
    box = Geometry.of("submanifold", 2, 3)
    assert torch.equal(*(conv(x.features, x._grid, form, None, box, 1)[0] for form in (weight, weight.flatten(1, 2))))
    with pytest.raises(ValueError, match=r"with kernel \(5,\)"):
        conv(x.features, x._grid, weight, None, Geometry.of("submanifold", 2, 3, taps="cross"), 1)


def test_minkowskis_cross_is_reordered():
    layer, theirs = sg.nn.SubMConv2d(1, 1, (5, 3), taps="cross", bias=False), torch.arange(7.0).view(7, 1, 1)
    layer.load_state_dict(sg.convert.from_minkowski({"kernel": theirs}, layer))
    offsets = {int(k): (x - 2, y - 1) for k, (x, y) in zip(layer.weight.flatten().tolist(), layer.taps, strict=True)}
    assert [offsets[k] for k in range(7)] == [(0, 0), (1, 0), (2, 0), (-2, 0), (-1, 0), (0, 1), (0, -1)]
    other = sg.nn.SubMConv2d(1, 1, 3, taps=list(itertools.product(range(3), range(3)))[:5], bias=False)
    with pytest.raises(ValueError, match="has no order for"):
        sg.convert.from_minkowski({"kernel": theirs[:5]}, other)
