"""fp32 on the matrix units: which switch gives which precision, and how accurate each is."""

import contextlib

import pytest
import torch

import spconv_gs as sg
from compile_ahead import recording, target_named
from hardware import pretending
from helpers import DEVICE, assert_close, cloud, has_hopper, make_layer, needs_gpu
from oracle import cube
from spconv_gs.backends import vendors
from spconv_gs.compat import constants

ON_GPU = DEVICE.type == "cuda"
pytestmark = pytest.mark.skipif(torch.version.hip is not None, reason="AMD has only some of these precisions")
BOUNDS = {"bf16x3": 1e-5, "bf16x6": 1e-6}


@contextlib.contextmanager
def switched(convolutions=True, products=False, spconv=False):
    torch.backends.cudnn.allow_tf32, torch.backends.cuda.matmul.allow_tf32 = convolutions, products
    constants.SPCONV_ALLOW_TF32 = spconv
    try:
        yield
    finally:
        torch.backends.cudnn.allow_tf32, torch.backends.cuda.matmul.allow_tf32 = True, False
        constants.SPCONV_ALLOW_TF32 = False


@pytest.fixture
def hopper():
    """The interpreter splits only as a GPU."""
    with (
        contextlib.nullcontext() if ON_GPU else pretending(target_named("sm_90")._replace(processors=1)),
        sg.use_backend("triton"),
    ):
        yield


@pytest.fixture(params=[("triton", "bf16x3"), ("triton", "bf16x6"), *[("cutlass", "bf16x3")] * has_hopper], ids=str)
def bound(request, hopper):
    backend, precision = request.param
    with sg.use_backend(backend), switched(convolutions=precision == "bf16x3"):
        yield BOUNDS[precision]


def passes(layer, coords, features, upstream):
    features = features.detach().requires_grad_()
    y = layer.to(features.dtype)(sg.SparseTensor(features, coords)).features
    return y, *torch.autograd.grad(y, [features, layer.weight], upstream)


def operands(rows, inputs, outputs, size=3, ndim=1, groups=1):
    """Most cells are occupied, so that sums have their full length."""
    coords = cloud(rows, (round((1.1 * rows) ** (1 / ndim) + 0.5),) * ndim, batch=1)
    layer = make_layer("SubMConv", inputs, outputs, cube(size, ndim=ndim), bias=False, groups=groups)
    return layer, coords, torch.randn(rows, inputs, device=DEVICE), torch.randn(rows, outputs, device=DEVICE)


def check(layer, coords, features, upstream, bound):
    got = passes(layer, coords, features, upstream)
    with sg.use_backend("reference"):
        want = passes(layer, coords, features.double(), upstream.double())
    for name, *pair in zip(("output", "input gradient", "weight gradient"), got, want, strict=True):
        assert_close(*pair, bound, f"the {name}")
    return got, want


@pytest.mark.parametrize(
    ("switches", "conv", "wgrad"),
    [
        ({}, "bf16x3", "bf16x3"),
        ({"convolutions": False}, "bf16x6", "bf16x6"),
        ({"products": True}, "tf32", "bf16x3"),
        ({"spconv": True}, "tf32", "bf16x3"),
        ({"convolutions": False, "products": True, "spconv": True}, "bf16x6", "bf16x6"),
    ],
    ids=str,
)
def test_the_switches(hopper, switches, conv, wgrad):
    with recording() as launches:
        passes(*operands(9, 16, 16))
        launches.clear()
        with switched(**switches):
            passes(*operands(9, 16, 16))
    found = {(launch.name, dict(launch.constants).get("PRECISION")) for launch in launches}
    assert {pair for pair in found if pair[1]} == {("fused_conv", conv), ("_partial_sums", wgrad)}


@pytest.mark.parametrize(
    ("vendor", "given"),
    [
        (vendors.AMPERE, ["tf32", "bf16x3", "bf16x6"]),
        (vendors.CDNA, ["bf16x3", "bf16x3", "ieee"]),
        (vendors.ASCEND, ["ieee"] * 3),
    ],
)
def test_no_vendor_is_less_accurate_than_asked(vendor, given):
    assert list(map(vendor.precision_for, ["tf32", "bf16x3", "bf16x6"])) == given


@pytest.mark.parametrize(
    ("inputs", "outputs", "size", "groups"),
    [(4, 19, 3, 1), (4, 16, 29, 1), (64, 64, 3, 1), (96, 88, 3, 1), (80, 24, 3, 2)],
)
def test_every_pass_is_within_the_bound(bound, inputs, outputs, size, groups):
    check(*operands(60, inputs, outputs, size, groups=groups), bound)


def test_tf32_gradients_take_the_weight_in_the_right_order(hopper):
    with switched(products=True):
        check(*operands(70, 80, 48, groups=2), 2e-3)


@needs_gpu
@pytest.mark.parametrize("inputs", [8, 16, 32, 48, 64, 80, 96, 128, 192])
@pytest.mark.parametrize("outputs", [32, 48, 128])
def test_every_tile_is_within_the_bound(bound, inputs, outputs):
    check(*operands(700, inputs, outputs), bound)


@pytest.mark.parametrize("scale", [1e-25, 1e25])
def test_the_bound_holds_at_any_scale(bound, scale):
    layer, coords, features, upstream = operands(40, 16, 16)
    check(layer, coords, features * scale, upstream / scale, bound)


def test_small_rows_beside_large_ones_are_as_accurate(bound):
    layer, coords, features, upstream = operands(60, 16, 16)
    coords[::2, 0] = 1
    features[::2] *= 1e12
    upstream[::2] *= 1e12
    got, want = check(layer, coords, features, upstream, bound)
    for result, right in zip(got[:2], want, strict=False):
        assert_close(result[1::2], right[1::2], bound)


@pytest.mark.filterwarnings("ignore::RuntimeWarning")
@pytest.mark.parametrize("inputs", [4, 16])
def test_infinities_and_nans_are_those_of_fp32(bound, inputs):
    layer, coords, features, upstream = operands(60, inputs, 16)
    # The largest is finite, but rounds to an infinite bfloat16.
    values = torch.tensor([torch.inf, -torch.inf, torch.nan, torch.finfo(torch.float32).max], device=DEVICE)
    features[range(4), range(4)] = values
    upstream[range(4, 7), range(3)] = values[:3]
    upstream /= 100
    with torch.no_grad():
        layer.weight[:8] = layer.weight[:8].bfloat16()  # Their second part is zero, which no infinity may meet.
    with sg.use_backend("reference"):
        want = passes(layer, coords, features, upstream)
    for result, right in zip(passes(layer, coords, features, upstream), want, strict=True):
        assert right.isinf().any() and right.isnan().any() and right.isfinite().any()
        assert torch.equal(result.isfinite(), right.isfinite())
        assert torch.equal(result[right.isinf()], right[right.isinf()])


@needs_gpu
@pytest.mark.parametrize("positive", [False, True])
@pytest.mark.parametrize(
    ("rows", "inputs", "outputs", "size"),
    [(3000, 256, 256, 3), (1000, 512, 32, 5), (1_200_000, 32, 32, 3), (300_000, 128, 128, 1)],
)
def test_long_sums_stay_within_the_bound_and_repeat(bound, positive, rows, inputs, outputs, size):
    layer, coords, features, upstream = operands(rows, inputs, outputs, size, ndim=3)
    if positive:
        for tensor in (layer.weight.data, features, upstream):
            tensor.abs_()
    first = passes(layer, coords, features, upstream)
    assert all(map(torch.equal, first, check(layer, coords, features, upstream, bound)[0]))


@needs_gpu
@pytest.mark.parametrize("channels", [16, 128])
def test_a_weight_gradient_over_a_million_equal_pairs(hopper, channels):
    layer, coords, features, upstream = operands(1_500_000, channels, channels)
    check(layer, coords, features.fill_(0.1), upstream.fill_(1), 1e-5)
