"""FusedBlock against the same layers run one by one in float64."""

import contextlib
import copy

import numpy as np
import pytest
import torch
from torch import nn

import spconv_gs as sg
import spconv_gs.compat.pytorch as spconv
from helpers import DEVICE, TOLERANCE, WHOLE_GRAPHS, assert_close, cloud, skip_if_slow_on_a_cpu, sparse
from networks import settled
from spconv_gs.autograd.norm import NormStep
from spconv_gs.backends.base import NormProblem, Running
from spconv_gs.backends.jit import launch
from spconv_gs.backends.triton.norm import TritonNorm

ACTIVATIONS = [sg.nn.ReLU(), nn.LeakyReLU(0.2), sg.nn.GELU(), nn.SiLU(), nn.Tanh(), None]


@pytest.fixture(autouse=True)
def on_triton():
    with sg.use_backend("triton"):
        yield


def block_of(channels, activation, **options):
    return settled(sg.nn.FusedBlock(nn.Identity(), sg.nn.BatchNorm(channels, **options), *filter(None, [activation])))


def unfused(block, features, residual):
    y = block[1].bn(features) + (0 if residual is None else residual)
    if len(block) == 2:
        return y
    plain = next(kind for kind in type(block[2]).__mro__ if kind.__module__.startswith("torch"))
    return plain.forward(block[2], y)


def check_block(block, rows, dtype=torch.float32, with_residual=True, mean=0.0, slack=4):
    exact, channels = copy.deepcopy(block).double(), block[1].bn.num_features
    for _ in range(2):
        x = sparse(cloud(rows, (rows,)), channels, dtype)
        x.features.data += mean
        residual = x.with_features(torch.randn_like(x.features).requires_grad_()) if with_residual else None
        leaves = [x.features, *([residual.features] if with_residual else [])]
        wide = [leaf.detach().double().requires_grad_() for leaf in leaves]
        got, want = block(x, residual).features, unfused(exact, wide[0], wide[1] if with_residual else None)
        assert got.dtype == dtype
        assert_close(got, want, slack * TOLERANCE[dtype], "the output")
        upstream = torch.randn_like(got)
        found = torch.autograd.grad(got, [*leaves, *block.parameters()], upstream)
        wanted = torch.autograd.grad(want, [*wide, *exact.parameters()], upstream.double())
        for gradient, right in zip(found, wanted, strict=True):
            assert_close(gradient, right, slack * TOLERANCE[dtype], "a gradient")
    for buffer, right in zip(block.buffers(), exact.buffers(), strict=True):
        assert_close(buffer, right, slack * TOLERANCE[torch.float32], "a running statistic")


@pytest.mark.parametrize("activation", ACTIVATIONS, ids=lambda module: type(module).__name__)
@pytest.mark.parametrize("with_residual", [False, True])
@pytest.mark.parametrize("training", [False, True])
def test_outputs_gradients_and_statistics(activation, with_residual, training):
    check_block(block_of(19, activation).train(training), 150, with_residual=with_residual)


@pytest.mark.parametrize(("rows", "channels"), [(5, 1), (2500, 96), (700, 256)])
@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16], ids=str)
def test_half_precision_with_wide_parameters(rows, channels, dtype):
    skip_if_slow_on_a_cpu(rows > 5 and dtype is torch.bfloat16)
    check_block(block_of(channels, nn.ReLU()).train(), rows * (100 if DEVICE.type == "cuda" else 1), dtype)


def norm_of(channels, counted=False):
    terms = (*[torch.float32] * 4, torch.int64)
    return TritonNorm(NormProblem(DEVICE, channels, None, torch.float16, terms, True, counted))


@pytest.mark.parametrize(("mean", "momentum"), [(3.0, 0.1), (2000.0, 0.1), (3.0, None)])
def test_a_norm_takes_a_convolutions_column_sums_unless_they_cancel(mean, momentum):
    rows, bn = 600, nn.BatchNorm1d(6, momentum=momentum).to(DEVICE)
    x, exact = (torch.randn(rows, 6, device=DEVICE) + mean).half(), copy.deepcopy(bn).double()
    sums = torch.stack([x.float(), x.float().square()], 1).view(300, 2, 2, 6).sum(1)
    padded, want = torch.cat([x, torch.full_like(x[:40], torch.nan)]), exact(x.double())
    if mean == 3 and momentum:  # The statistics must not come from the rows.
        padded[0] = torch.nan
    running, counted = Running(*bn.buffers(), momentum), torch.tensor(rows, device=DEVICE)
    got = norm_of(6, True).forward(padded, bn.weight, bn.bias, None, running, bn.eps, counted, sums)[0]
    assert_close(got[1:rows], want[1:], TOLERANCE[torch.float16])
    for buffer, right in zip(bn.buffers(), exact.buffers(), strict=True):
        assert_close(buffer, right, 1e-5)


@pytest.mark.parametrize(("first", "width", "copies"), [(0, 40, False), (8, 32, False), (0, 28, True), (4, 32, True)])
def test_the_gradient_of_a_part_of_a_join_is_read_where_it_lies(monkeypatch, first, width, copies):
    x, joined = (torch.randn(300, channels, device=DEVICE).half() for channels in (24, width))
    part, terms, copied = joined[:, first : first + 24], torch.rand(4, 24, device=DEVICE), []
    monkeypatch.setattr(launch, "aligned", lambda tensor, align=launch.aligned: copied.append(1) or align(tensor))
    got, want = (norm_of(24).backward([each, x, *terms, None, None], 0.1, True, False) for each in (part, part.clone()))
    assert all(map(torch.equal, got, want)) and bool(copied) == copies


@pytest.mark.parametrize("options", [{"momentum": None}, {"affine": False}, {"track_running_stats": False}], ids=str)
@pytest.mark.parametrize("training", [False, True])
def test_batch_norm_options(options, training):
    block = sg.nn.FusedBlock(nn.Identity(), sg.nn.BatchNorm(8, **options), nn.ReLU())
    check_block(block.to(DEVICE).train(training), 100)


def test_a_large_mean_does_not_swamp_the_variance():
    check_block(block_of(8, None).train(), 3000, mean=1000.0, slack=100)


def test_buffers_at_odd_addresses_are_updated():
    block = block_of(8, None).train()
    block[1].bn.running_mean = torch.zeros(9, device=DEVICE)[1:]
    check_block(block, 100)


def test_the_state_dict_is_that_of_a_sequential():
    layers = [sg.nn.SubMConv3d(4, 8, 3), sg.nn.BatchNorm(8), sg.nn.ReLU()]
    assert list(sg.nn.FusedBlock(*layers).state_dict()) == list(nn.Sequential(*layers).state_dict())


@pytest.mark.parametrize("compiled", [False, True])
def test_subclasses_and_sequences_of_layers_get_what_they_take(compiled):
    class Doubled(sg.nn.BatchNorm):
        def forward(self, x):
            return super().forward(x) + super().forward(x)

    class Negated(sg.nn.ReLU):
        def forward(self, x):
            return x.with_features(-super().forward(x).features)

    x = sparse(cloud(30), 8)
    normed = nn.functional.batch_norm(x.features, None, None, training=True)
    for norm, activation, want in [
        (Doubled(8), Negated(), -(2 * normed).relu()),
        (nn.Sequential(sg.nn.BatchNorm(8)), nn.Sequential(nn.Tanh(), nn.ReLU()), normed.tanh().relu()),
    ]:
        block = sg.nn.FusedBlock(nn.Identity(), norm, activation).to(DEVICE)
        block = torch.compile(block, fullgraph=WHOLE_GRAPHS, backend="eager") if compiled else block
        assert_close(block(x).features, want, 1e-6)


def test_hooks_and_other_norms_run_as_themselves():
    x, block, seen = sparse(cloud(30), 8), block_of(8, nn.ReLU()), []
    assert isinstance(block(x).features.grad_fn, NormStep._backward_cls)
    want = block(x).features
    block[1].bn.register_forward_hook(lambda *_: seen.append(1))
    assert_close(block(x).features, want, 1e-6)
    assert seen == [1]
    assert_close(nn.SyncBatchNorm.convert_sync_batchnorm(block).eval()(x).features, want, 1e-6)


@pytest.mark.parametrize("child", ["0", "1", "1.bn", "2"])
@pytest.mark.parametrize("how", ["on the module", "on its class", "hook for all"])
def test_a_replaced_forward_is_called(child, how, monkeypatch):
    block = sg.nn.FusedBlock(sg.nn.SubMConv3d(4, 4, 1, bias=False), sg.nn.BatchNorm(4), nn.ReLU()).to(DEVICE)
    x, module, seen = sparse(cloud(9), 4), block.get_submodule(child), []
    own = type(module).forward

    def forward(module, x):
        seen.append(module)
        return own(module, x)

    with contextlib.ExitStack() as stack:
        if how == "hook for all":
            stack.enter_context(nn.modules.module.register_module_forward_hook(lambda each, *_: seen.append(each)))
        elif how == "on its class":
            monkeypatch.setattr(type(module), "forward", forward)
        else:
            monkeypatch.setattr(module, "forward", forward.__get__(module))
        block(x)
    monkeypatch.undo()
    assert isinstance(block(x).features.grad_fn, NormStep._backward_cls) and seen.count(module) == 1


@pytest.mark.parametrize("activation", [nn.ReLU(), nn.SiLU()], ids=str)
@pytest.mark.parametrize("training", [False, True])
def test_second_derivatives(activation, training):
    block, x, results = block_of(6, activation).train(training), sparse(cloud(40), 6), []
    for run in (lambda: block(x, x).features, lambda: unfused(block, x.features, x.features)):
        (gradient,) = torch.autograd.grad(run().square().sum(), x.features, create_graph=True)
        results.append(torch.autograd.grad(gradient.square().sum(), [x.features, *block.parameters()]))
    for got, want in zip(*results, strict=True):
        assert_close(got, want, 1e-4)


@pytest.mark.parametrize("dtype", [None, torch.float16], ids=str)
def test_convolutions_join_the_step(dtype):
    def normed(layer):
        return sg.nn.FusedBlock(layer, sg.nn.BatchNorm(len(layer.weight)), sg.nn.ReLU())

    layers = [
        sg.nn.Conv2d(5, 16, 2, 2, bias=False),
        sg.nn.SubMConv2d(16, 16, 3, bias=False),
        sg.nn.InverseConv2d(16, 6, 2, 2, bias=False),
        sg.nn.Linear(6, 9, bias=False),
    ]
    fused, x = settled(nn.ModuleList(map(normed, layers))).train(), sparse(cloud(90, (14, 14), duplicates=4), 5)
    plain, results = copy.deepcopy(fused), []
    for block in plain:
        for child in block:
            child.register_forward_hook(lambda *_: None)
    for net in (fused, plain):
        down, middle, up, head = net
        with torch.autocast(DEVICE.type, torch.float16, enabled=bool(dtype)):
            y = down(x)
            out = head(up(middle(y, y))).features
        # An NPU keeps torch's own Linear.
        assert net is plain or (out.grad_fn.step.call is None) == (DEVICE.type == "npu")
        leaves, loss = [x.features, *net.parameters()], out.square().sum()
        (first,) = torch.autograd.grad(loss, x.features, create_graph=True)
        second = [] if dtype else torch.autograd.grad(first.square().sum(), leaves, retain_graph=True)
        kept = torch.autograd.grad(loss, leaves, retain_graph=True)
        last = torch.autograd.grad(loss, leaves)
        assert all(map(torch.equal, kept, last))
        results.append([out, first, *second, *last, *middle.buffers()])
    for got, want in zip(*results, strict=True):
        assert_close(got, want, 0.05 if dtype else 1e-4)


def check_against_the_reference(coords, training):
    block = settled(sg.nn.FusedBlock(sg.nn.SubMConv3d(16, 16, 3, bias=False), sg.nn.BatchNorm(16), nn.SiLU()))
    features, results = sparse(coords, 16).features, []
    for name in ("triton", "reference"):
        twin, x = copy.deepcopy(block).train(training), sg.SparseTensor(features, coords)
        with sg.use_backend(name):
            y = twin(x, x).features
        results.append([y, *torch.autograd.grad(y.square().sum(), [features, *twin.parameters()]), *twin.buffers()])
    for got, want in zip(*results, strict=True):
        assert_close(got, want, 1e-4)


@pytest.mark.parametrize(("name", "size", "few"), [("kitti", 0.05, 700), ("aerial", 0.5, 400)])
def test_real_scans(data, name, size, few):
    points = torch.from_numpy(np.load(data / f"scans/{name}.npz")["xyz"])[: None if DEVICE.type == "cuda" else few]
    check_against_the_reference(sg.voxelize(points, points, size)[0].coords.to(DEVICE), training=True)


@pytest.mark.parametrize(("rows", "training"), [(0, True), (0, False), (1, False)])
def test_no_voxels_and_one(rows, training):
    check_against_the_reference(cloud(rows), training)


def test_it_takes_spconv_layers_and_tensors():
    layers = [spconv.SubMConv3d(8, 8, 3), nn.BatchNorm1d(8), nn.ReLU()]
    x = spconv.SparseConvTensor(torch.randn(40, 8, device=DEVICE), cloud(40), [7, 6, 5], 2)
    got, want = (settled(spconv.SparseSequential(*parts)) for parts in ([sg.nn.FusedBlock(*layers)], layers))
    assert_close(got(x).features, want(x).features, 1e-6)


def test_bad_blocks_and_residuals_are_refused():
    with pytest.raises(ValueError, match="a layer, a norm and perhaps an activation, got 1"):
        sg.nn.FusedBlock(nn.Identity())
    block, x = block_of(8, None), sparse(cloud(30), 8)
    with pytest.raises(ValueError, match="a residual needs the same voxels, but"):
        block(x, sparse(cloud(30, seed=1), 8))
    with pytest.raises(ValueError, match="the residual has 1 channels and the layer 8"):
        block(x, x.with_features(x.features[:, :1]))
    with pytest.raises(ValueError, match="takes 8 channels but the features have 4"):
        block(sparse(cloud(30), 4))
