"""What the shared suite's small clouds do not reach in the CUTLASS back end: every tile, split tiles, and races."""

from itertools import pairwise

import pytest
import torch

import spconv_gs as sg
from clouds import library
from helpers import DEVICE, TOLERANCE, assert_close, cloud, has_cutlass, has_hopper, make_layer, sparse
from oracle import cube
from spconv_gs import backends
from spconv_gs.backends.base import Activation, Epilogue, Pass, Plan, Problem, Shortcut
from spconv_gs.backends.cutlass import shapes
from spconv_gs.backends.reference import Reference
from spconv_gs.backends.selfcheck import probes, verdicts
from spconv_gs.backends.triton.norm import TritonNorm
from spconv_gs.benchmarks import backends as benchmark_backends

pytestmark = pytest.mark.skipif(not has_cutlass, reason="needs an NVIDIA GPU and the extra `cutlass`")
needs_hopper = pytest.mark.skipif(not has_hopper, reason="needs Hopper")
each_dataflow = pytest.mark.parametrize("dataflow", [pytest.param("fused", marks=needs_hopper), "per_offset"])
HALF = torch.float16
DTYPES = [HALF, torch.bfloat16, torch.float32]


def step(net, x):
    y = net(x).features
    upstream = torch.randn(y.shape, device=DEVICE, generator=torch.Generator(DEVICE).manual_seed(1)).to(y.dtype)
    return y.detach(), *torch.autograd.grad(y, [x.features, *net.parameters()], upstream)


def check_against_reference(layer, x, dataflow="fused"):
    """Row by row, as one wrong row in a large cloud would vanish in the norm of them all."""
    with sg.use_backend("cutlass", dataflow):
        found = step(layer, x)
    with sg.use_backend("reference"):
        wanted = step(layer, x)
    for got, want in zip(found, wanted, strict=True):
        got, want = (each.float().reshape(len(each), -1) for each in (got, want))
        scale = want.norm(dim=1).clamp(min=want.norm(dim=1).mean())
        assert ((got - want).norm(dim=1) / scale).max() < 4 * TOLERANCE[x.dtype]


def flat_cloud(rows):
    """A third of the neighbours exist, so tiles differ widely in their offsets."""
    side = int((1.5 * rows) ** 0.5) + 2
    return cloud(rows, (side, side))


# Between them they use each tile in each direction, whole and in part.
CHANNELS = [(24, 64), (96, 88), (128, 104), (192, 160), (256, 232), (328, 512)]


@needs_hopper
def test_the_channels_here_cover_every_tile():
    problems = [Problem.uniform(DEVICE, HALF, 9, 1, *channels) for channels in CHANNELS]
    for each in (problems, [problem.seen_by(Pass.INPUT_GRADIENT) for problem in problems]):
        assert {shapes.conv_shapes(problem)[0] for problem in each} == set(shapes.CONV)
    assert set(map(shapes.wgrad_shape, problems)) == set(shapes.WGRAD)


@needs_hopper
@pytest.mark.parametrize("rows", [100, 3000, 40_000])
@pytest.mark.parametrize("channels", CHANNELS, ids=str)
@pytest.mark.parametrize("dtype", DTYPES, ids=str)
def test_every_tile(channels, rows, dtype):
    layer = make_layer("SubMConv", *channels, cube(3, ndim=2), dtype, bias=False)
    check_against_reference(layer, sparse(flat_cloud(rows), channels[0], dtype))


@each_dataflow
@pytest.mark.parametrize(
    ("rows", "kind", "window", "channels", "groups"),
    [
        (1_200_000, "SubMConv", cube(3, ndim=2), (8, 64), 1),
        (20_000, "SubMConv", cube(7, ndim=2), (136, 128), 1),
        (300, "SubMConv", cube(7, ndim=2), (136, 128), 1),
        (20_000, "Conv", cube(2, 2, ndim=2), (200, 128), 1),
        (20_000, "ConvTranspose", cube(2, 2, ndim=2), (256, 384), 1),
        (5000, "SubMConv", cube(3, ndim=2), (216, 408), 3),
        (500, "SubMConv", cube(1, ndim=2)._replace(size=(1, 3)), (1200, 1200), 150),
    ],
    ids=["many_tiles", "bundles", "split_bundles", "unsorted", "transposed", "groups", "more_groups_than_processors"],
)
@pytest.mark.parametrize("dtype", [HALF, torch.float32], ids=str)
def test_large_layers(dataflow, rows, kind, window, channels, groups, dtype):
    layer = make_layer(kind, *channels, window, dtype, groups=groups, bias=False)
    check_against_reference(layer, sparse(flat_cloud(rows), channels[0], dtype), dataflow)


@needs_hopper
@pytest.mark.parametrize(
    "activation", [None, *(Activation(name, 0.2) for name in ("relu", "leaky_relu", "gelu", "silu"))], ids=str
)
@pytest.mark.parametrize(
    ("rows", "groups", "out_channels"), [(700, 1, 256), (30_000, 1, 232), (30_000, 1, 96), (700, 2, 40)]
)
@pytest.mark.parametrize("dtype", DTYPES, ids=str)
def test_every_epilogue(activation, rows, groups, out_channels, dtype):
    x = sparse(flat_cloud(rows), groups * 72, dtype)
    layer = make_layer("SubMConv", groups * 72, groups * out_channels, cube(3, ndim=2), dtype, groups=groups)
    backend = backends.resolve("cutlass:fused", DEVICE, dtype)
    problem = Problem.uniform(
        DEVICE, dtype, 9, groups, 72, out_channels, "bf16x3" if dtype is torch.float32 else "ieee"
    )
    table = x._grid.convolved(layer._geometry, backend)[0].gather(False).table
    scale, bias = torch.randn(2, groups * out_channels, device=DEVICE)
    residual = torch.randn(rows, groups * out_channels, device=DEVICE).to(dtype)
    residual[5, 3] = torch.nan
    for terms in [
        (scale, bias, residual),
        (scale.to(dtype), bias.double(), None),
        (None, bias.to(dtype), None),
        (None, None, residual),
    ]:
        operands = (x.features.detach(), layer.weight.detach(), table, False, Epilogue(*terms, activation))
        got, want = (Plan(each, problem).conv(*operands) for each in (backend, Reference()))
        assert torch.equal(got.isnan(), want.isnan())
        assert_close(got.nan_to_num(), want.nan_to_num(), TOLERANCE[dtype])


@needs_hopper
@pytest.mark.parametrize("rows", [100, 3000, 40_000])
@pytest.mark.parametrize("channels", CHANNELS, ids=str)
@pytest.mark.parametrize("dtype", DTYPES[:2], ids=str)
def test_a_shortcut_inside_the_convolution(channels, rows, dtype):
    """Either scale may be zero, or far below the other."""
    (inputs, outputs), backend = channels, backends.resolve("cutlass:fused", DEVICE, dtype)
    x, layer = sparse(flat_cloud(rows), inputs, dtype), make_layer("SubMConv", *channels, cube(3, ndim=2), dtype)
    operands = (
        x.features.detach(),
        layer.weight.detach(),
        x._grid.convolved(layer._geometry, backend)[0].gather(False)[0],
    )
    plan, reference = (Plan(each, Problem.uniform(DEVICE, dtype, 9, 1, *channels)) for each in (backend, Reference()))
    scale, bias, other_scale, other_bias = torch.randn(4, outputs, device=DEVICE)
    scale[:4], other_scale[:4] = torch.tensor([[0, 1, 0, 1e-30], [1, 0, 0, -3]])
    for width, terms, mirrored in [
        (8, (), False),
        (104, (None, other_bias.to(dtype)), True),
        (352, (other_scale, other_bias), False),
    ]:
        features, weight = (
            torch.randn(rows, width).to(DEVICE, dtype),
            torch.randn(outputs, width).to(DEVICE, dtype) / width**0.5,
        )
        features[5, 3] = torch.nan
        epilogue = Epilogue(scale, bias, None, Activation("relu"), shortcut=Shortcut(features, weight, *terms))
        assert plan.kernels[Pass.FORWARD].takes_shortcut(epilogue)
        residual = Epilogue(*terms).apply(features.float() @ weight.float().T)
        got = plan.conv(*operands, mirrored, epilogue).float()
        want = reference.conv(*operands, mirrored, epilogue._replace(residual=residual, shortcut=None)).float()
        assert torch.equal(got.isnan(), want.isnan())
        assert ((got - want).abs() / (1 + want.abs())).nan_to_num().max() < 8 * torch.finfo(dtype).eps


@needs_hopper
@pytest.mark.parametrize("channels", [24, 104])
def test_a_nan_stays_in_its_window_and_its_group(channels):
    coords = flat_cloud(3000)
    x, layer = (
        sparse(coords, 2 * channels, HALF),
        make_layer("SubMConv", 2 * channels, 32, cube(3, ndim=2), HALF, groups=2),
    )
    x.features.data[0, channels] = layer.weight.data[16, 0, 0, 0] = torch.nan
    with sg.use_backend("cutlass"):
        y = layer(x).features
    near = (coords[:, 0] == coords[0, 0]) & ((coords - coords[0]).abs().amax(1) <= 1)
    assert y[:, :16].isfinite().all() and torch.equal(y[:, 17:].isnan().any(1), near)


def chain(dtype=HALF):
    """Each kernel starts before the last has ended, and reuses its scratch memory."""
    pairs = pairwise([128, 256, 256, 96, 192, 128])
    return torch.nn.Sequential(*(make_layer("SubMConv", i, o, cube(3, ndim=2), dtype) for i, o in pairs))


@each_dataflow
@pytest.mark.parametrize(("rows", "dtype"), [(2000, HALF), (50_000, HALF), (20_000, torch.float32)], ids=str)
def test_a_hundred_repeats_are_bitwise_equal(dataflow, rows, dtype):
    net, x, busy = chain(dtype), sparse(flat_cloud(rows), 128, dtype), torch.cuda.Stream()
    load = torch.randn(2048, 2048, device=DEVICE)
    with sg.use_backend("cutlass", dataflow):
        first = step(net, x)
        for repeat in range(100):
            # Other work takes processors away at times, and every tenth repeat builds its maps afresh.
            with torch.cuda.stream(busy):
                for _ in range(repeat % 3):
                    load.sin()
            again = step(net, x if repeat % 10 else sg.SparseTensor(x.features, x.coords))
            assert all(map(torch.equal, first, again)), f"repeat {repeat}"


@each_dataflow
@torch.no_grad()
def test_graphs_replay_side_by_side(dataflow):
    net, inputs = chain(), [sparse(flat_cloud(rows), 128, HALF) for rows in (2000, 2500)]
    graphs, streams, outputs = [torch.cuda.CUDAGraph() for _ in inputs], [torch.cuda.Stream() for _ in inputs], []
    with sg.use_backend("cutlass", dataflow):
        for graph, x in zip(graphs, inputs, strict=True):
            net(x)
            with torch.cuda.graph(graph):
                outputs.append(net(x).features)
        for _ in range(10):
            wanted = [net(x.with_features(x.features.normal_())).features for x in inputs]
            torch.cuda.synchronize()
            for graph, stream in zip(graphs, streams, strict=True):
                with torch.cuda.stream(stream):
                    graph.replay()
            torch.cuda.synchronize()
            assert all(map(torch.equal, outputs, wanted))


@needs_hopper
@torch.no_grad()
@pytest.mark.parametrize("dtype", [HALF, torch.float32], ids=str)
def test_an_optimized_model_in_a_graph(dtype):
    net = torch.nn.Sequential(chain(), sg.nn.BatchNorm(128), sg.nn.ReLU()).to(DEVICE, dtype).eval()
    fast = sg.optimize(net)
    for rows in (5000, 4100, 5300):
        x = sparse(flat_cloud(rows), 128, dtype)
        with sg.use_backend("reference"):
            want = net(x).features
        assert_close(fast(x).features, want, 4 * TOLERANCE[dtype])
    assert "ran as a CUDA graph in 3 calls" in fast.report()


@needs_hopper
@pytest.mark.parametrize(("channels", "kernels"), [(32, set()), (256, {"hopper_conv", "hopper_wgrad"})])
def test_the_automatic_choice_follows_the_channels(channels, kernels):
    layer, x = (
        make_layer("SubMConv", channels, channels, cube(3, ndim=2), HALF),
        sparse(flat_cloud(500), channels, HALF),
    )
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CUDA]) as profile:
        step(layer, x)
        torch.cuda.synchronize()
    names = " ".join(event.name for event in profile.events())
    assert {name for name in ("hopper_conv", "hopper_wgrad") if name in names} == kernels
    assert ("fused_conv" in names) == (not kernels)


def test_gs_gemm_chooses_cutlass():
    assert backends.for_gemm(DEVICE, torch.float32).name == "cutlass"


@needs_hopper
def test_the_benchmark_of_the_back_ends(capsys):
    library("laspy")
    benchmark_backends.main(["--channels", "256", "--levels", "2"])
    times = capsys.readouterr().out.splitlines()[-1].replace("/", "").split()[2:]
    assert len(times) == 6 and all(float(time) > 0 for time in times)


@needs_hopper
@pytest.mark.parametrize("dtype", DTYPES[:2], ids=str)
@pytest.mark.parametrize("rows", [300, 40_000])
@pytest.mark.parametrize(("channels", "groups"), [(64, 1), (72, 2), (128, 1), (192, 1), (256, 1), (328, 1)])
def test_a_fused_block_takes_its_statistics_from_the_convolution(monkeypatch, channels, groups, rows, dtype):
    layer = make_layer("SubMConv", 80 * groups, channels * groups, cube(3), dtype, groups=groups, bias=False)
    block = sg.nn.FusedBlock(layer, sg.nn.BatchNorm(channels * groups, momentum=1.0).to(DEVICE))
    x, given, forward = sparse(cloud(rows, (rows // 100, 12, 12)), 80 * groups, dtype), [], TritonNorm.forward
    x.features.data.relu_()
    monkeypatch.setattr(TritonNorm, "forward", lambda *operands: given.append(len(operands)) or forward(*operands))
    with sg.use_backend("cutlass"):
        first, second = block(x).features, block(x).features
        variance, mean = torch.var_mean(layer(x).features.double(), 0)
    assert given == [9, 9] and torch.equal(first, second)
    assert ((block[1].bn.running_mean - mean).abs() < TOLERANCE[dtype] * variance.sqrt()).all()
    assert ((block[1].bn.running_var - variance).abs() < TOLERANCE[dtype] * variance).all()


@needs_hopper
@pytest.mark.parametrize(("dtype", "precision"), [(HALF, "ieee"), (torch.float32, "bf16x3")], ids=str)
@pytest.mark.parametrize("family", probes.FAMILIES)
def test_the_default_passes_the_self_check_that_another_triton_brings(monkeypatch, tmp_path, family, dtype, precision):
    monkeypatch.setattr(verdicts, "cache_folder", lambda: tmp_path)
    backend = (backends.for_gemm if family == "gs_gemm" else backends.choose)(DEVICE, dtype)
    assert verdicts.fault_of(family, probes.Probe(backend, DEVICE, dtype, precision)) is None
