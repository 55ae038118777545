"""Random clouds, and the comparison of a layer with the oracle."""

import math
import os
from typing import NamedTuple

import pytest
import torch
from hypothesis import strategies as st

import oracle
import spconv_gs as sg
from spconv_gs import backends
from spconv_gs.backends import registry
from spconv_gs.backends.cutlass import toolchain

_HAS_NPU = hasattr(torch, "npu") and torch.npu.is_available()
DEVICE = torch.device("cuda:0" if torch.cuda.is_available() else "npu:0" if _HAS_NPU else "cpu")
needs_gpu = pytest.mark.skipif(DEVICE.type != "cuda", reason="needs a GPU")
needs_torchscript = pytest.mark.skipif(not hasattr(torch.jit, "trace"), reason="this torch has no TorchScript")
has_cutlass = DEVICE.type == "cuda" and torch.version.hip is None and toolchain.is_wanted()
has_hopper = has_cutlass and registry.offers("cutlass", "fused", DEVICE)
# An older Dynamo breaks the graph at a sparse tensor.
WHOLE_GRAPHS = torch.__version__ >= "2.7"
EVERYTHING = bool(os.environ.get("SPCONV_GS_TEST_EVERYTHING"))
# Relative error in norm: one rounding of the result, twice over for the interpreter, which truncates to bfloat16.
TOLERANCE = {torch.float64: 1e-12, torch.float32: 3e-6, torch.float16: 6e-4, torch.bfloat16: 8e-3}
UNSPLIT_TOLERANCE = dict(TOLERANCE)
if DEVICE.type == "cuda":
    TOLERANCE[torch.float32] = 1e-5  # There, layers split it by default.
KINDS = ["SubMConv", "Conv", "ConvTranspose", "InverseConv"]


def skip_if_slow_on_a_cpu(slow):
    """For a costly case whose code others reach too."""
    if slow and DEVICE.type == "cpu" and not EVERYTHING:
        pytest.skip("on a CPU it needs SPCONV_GS_TEST_EVERYTHING=1")


def cloud(rows, extent=(7, 6, 5), batch=2, shift=0, duplicates=0, seed=0):
    """Distinct voxels in random order, and then `duplicates` more rows shuffled in among them."""
    generator = torch.Generator().manual_seed(seed)
    cells = torch.randperm(batch * math.prod(extent), generator=generator)[:rows]
    if duplicates:
        cells = torch.cat(
            [cells, cells[torch.randint(min(len(cells), duplicates), (duplicates,), generator=generator)]]
        )
        cells = cells[torch.randperm(len(cells), generator=generator)]
    coords = torch.stack(torch.unravel_index(cells, (batch, *extent)), 1)
    coords[:, 1:] += shift
    return coords.int().to(DEVICE)


def sparse(coords, channels, dtype=torch.float32, **bounds):
    features = torch.randn(len(coords), channels).to(coords.device, dtype).requires_grad_()
    return sg.SparseTensor(features, coords, **bounds)


def make_layer(kind, in_channels, out_channels, window, dtype=torch.float32, **options):
    window = window.centred() if kind == "SubMConv" else window
    layer = getattr(sg.nn, f"{kind}{len(window.size)}d")
    arguments = dict(stride=window.stride, padding=window.padding, dilation=window.dilation, **options)
    return layer(in_channels, out_channels, window.size, **arguments).to(DEVICE, dtype)


def assert_close(got, want, tolerance, what=""):
    assert got.shape == want.shape, what
    got, want = got.detach().cpu().double(), want.detach().cpu().double()
    assert (got - want).norm() <= tolerance * want.norm(), f"{what} is off by {(got - want).norm() / want.norm():.3g}"


def check_layer(kind, coords, window, channels=(5, 7), dtype=None, shape=None, groups=1, bias=True):
    """Sites, outputs and every gradient of one layer."""
    # Only in half precision are all of the fused dataflow's kernels CUTLASS's own.
    dtype = dtype or (torch.float16 if backends.requested() == "cutlass" else torch.float32)
    layer = make_layer(kind, *channels, window, dtype, groups=groups, bias=bias)
    x = sparse(coords, channels[0], dtype, shape=shape)
    if kind == "InverseConv":
        x = make_layer("Conv", channels[0], channels[0], window, dtype)(x)
        x = x.with_features(torch.randn_like(x.features).requires_grad_())
    y = layer(x)

    leaves = [x.features, *layer.parameters()]
    features, weight, *biases = exact = [leaf.detach().cpu().double().requires_grad_() for leaf in leaves]
    if kind in ("SubMConv", "InverseConv"):
        assert torch.equal(y.coords, coords) and y.shape == shape
    else:
        transposed = kind == "ConvTranspose"
        assert sorted(map(tuple, y.coords.tolist())) == sorted(oracle.sites(coords, window, transposed, shape))
        assert y.shape == (shape and oracle.output_shape(shape, window, transposed))
    if kind == "SubMConv":
        want = oracle.submanifold(coords, features, weight, window, groups)
    else:
        want = oracle.conv(x.coords, features, weight, window, y.coords, groups, transposed=kind != "Conv")
    want = want + sum(biases)

    assert y.dtype == dtype and y.device == DEVICE
    assert_close(y.features, want, TOLERANCE[dtype], "the output")
    upstream = torch.randn_like(y.features)
    got = torch.autograd.grad(y.features, leaves, upstream)
    wanted = torch.autograd.grad(want, exact, upstream.cpu().double())
    for name, gradient, right in zip(("features", "weight", "bias"), got, wanted, strict=False):
        assert_close(gradient, right, TOLERANCE[dtype], f"the gradient of the {name}")


class Case(NamedTuple):
    coords: torch.Tensor
    window: oracle.Window
    shape: tuple | None


@st.composite
def cases(draw):
    """Any geometry in 1 to 4 dimensions, on a cloud that is bounded or lies anywhere."""
    ndim = draw(st.integers(1, 4))

    def axes(low, high):
        return tuple(draw(st.integers(low, high)) for _ in range(ndim))

    window = oracle.Window(axes(1, (7, 5, 3, 2)[ndim - 1]), axes(1, 3), axes(0, 2), axes(1, 3 if ndim < 4 else 2))
    extent = axes(2, (40, 12, 7, 4)[ndim - 1])
    fits = all(min(oracle.output_shape(extent, window, transposed)) > 0 for transposed in (False, True))
    bounded = fits and draw(st.booleans())
    coords = cloud(
        rows=draw(st.integers(1, 40)),
        extent=extent,
        batch=draw(st.integers(1, 3)),
        shift=0 if bounded else torch.tensor(axes(-9, 9)),
        duplicates=draw(st.sampled_from([0, 0, 6])),
        seed=draw(st.integers(0, 999)),
    )
    return Case(coords.to(draw(st.sampled_from([torch.int32, torch.int64]))), window, extent if bounded else None)
