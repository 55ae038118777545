"""torch.compile, torch.export and the operators beneath them."""

import copy
import gc
import os
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from torch import nn
from torch.utils import _pytree

import spconv_gs as sg
import spconv_gs.compat.pytorch as spconv
from helpers import DEVICE, WHOLE_GRAPHS, assert_close, cloud, skip_if_slow_on_a_cpu
from kernel_maps.geometry import Geometry
from networks import SHAPE, U_NETS, scene, settled
from spconv_gs.custom_ops import cache

OPS = torch.ops.spconv_gs
OLD_TORCH = torch.__version__ < "2.11"


@pytest.fixture(autouse=True)
def fresh_compiler():
    torch.compiler.reset()
    # Later, `fullgraph` implies these.
    settings = ["capture_dynamic_output_shape_ops", "capture_scalar_outputs"] * OLD_TORCH
    with torch._dynamo.config.patch(dict.fromkeys(settings, True)):
        yield


def compiled(net, backend="aot_eager"):
    """Raises at a graph break, and if any call after the first would compile again."""
    if not WHOLE_GRAPHS:
        return torch.compile(net, dynamic=True, backend=backend)
    run, stances = torch.compile(net, fullgraph=True, dynamic=True, backend=backend), ["default"]

    def call(*arguments):
        with torch.compiler.set_stance(stances.pop() if stances else "fail_on_recompile"):
            return run(*arguments)

    return call


def assert_same_step(net, twin, run, x):
    """The output and all gradients of `run`, which compiles `twin`, against those of `net`."""
    results = []
    for module, call in ((net, net), (twin, run)):
        y = call(x)
        y = y if isinstance(y, torch.Tensor) else y.features
        gradients = torch.autograd.grad(y.square().sum(), list(module.parameters()))
        results.append((y, torch.cat([gradient.flatten() for gradient in gradients])))
    for got, want in zip(*results, strict=True):
        assert_close(got, want, 2e-4)


@pytest.mark.parametrize("api", U_NETS)
@pytest.mark.parametrize("backend", ["aot_eager", "inductor"])
def test_training_compiles_once_for_all_clouds(api, backend):
    skip_if_slow_on_a_cpu((api, backend) == ("compat", "inductor"))
    net = settled(U_NETS[api]()).train()
    twin = copy.deepcopy(net)
    run = compiled(twin, backend)
    for rows, shape in ((150, SHAPE), (90, (30, 11)), (301, (25, 40))):
        assert_same_step(net, twin, run, scene(api, rows, shape))
    for got, want in zip(twin.buffers(), net.buffers(), strict=True):
        assert_close(got, want, 1e-5)


def test_minkunet_compiles_whole_under_autocast():
    net = settled(sg.models.MinkUNet(4, 5, "14"))
    run = compiled(net, "eager")
    for rows in (60, 100):
        x = scene("native", rows, (40, 41, 42))
        with torch.no_grad(), torch.autocast(DEVICE.type, torch.bfloat16):
            got, want = run(x), net(x)
        assert got.dtype == torch.bfloat16 and torch.equal(got.coords, x.coords)
        assert_close(got.features, want.features, 2e-2)


class EveryLayer(nn.Module):
    def __init__(self):
        super().__init__()
        self.first, self.norm = sg.nn.SubMConv2d(4, 8, 3, groups=2), sg.nn.GroupNorm(2, 8)
        self.pools = nn.Sequential(sg.nn.MaxPool2d(2), sg.nn.AvgPool2d(3, 2, 1), sg.nn.Unpool2d(3, 2, 1))
        self.grow, self.onto = sg.nn.ConvTranspose2d(8, 8, 3, padding=1), sg.nn.Conv2d(8, 8, 3, padding=1)
        self.peaks, self.means = sg.nn.GlobalMaxPool(), sg.nn.GlobalAvgPool()

    def forward(self, x):
        x = self.pools(self.norm(self.first(x)))
        x = x.prune(x.coords[:, 1] % 3 > 0) + self.grow(x)
        x = sg.cat([x, self.onto(x, x.coords), sg.broadcast(self.peaks(x) + self.means(x), x)])
        return x.dense()


def test_every_kind_of_layer_compiles():
    net = EveryLayer().to(DEVICE)
    run = compiled(net)
    for rows, duplicates in ((80, 0), (55, 9)):
        x = scene("native", rows, duplicates=duplicates)
        # An old torch cannot reshape by a count of samples that depends on the data, as the group norm does.
        assert_same_step(net, net, run, sg.SparseTensor(x.features, x.coords, x.shape, 2) if OLD_TORCH else x)


def test_a_compiled_result_can_be_inverted():
    down, up = sg.nn.Conv2d(4, 4, 2, stride=2).to(DEVICE), sg.nn.InverseConv2d(4, 4, 2, stride=2).to(DEVICE)
    x = scene("native", 70)
    want = up(down(x)).features
    for got in (up(compiled(down)(x)), compiled(up)(down(x))):
        assert torch.equal(got.coords, x.coords)
        assert_close(got.features, want, 1e-6)


class EditsIndices(nn.Module):
    def __init__(self):
        super().__init__()
        self.first, self.second = (spconv.SubMConv2d(4, 4, 3, indice_key="a") for _ in range(2))

    def forward(self, features, indices):
        x = self.first(spconv.SparseConvTensor(features, indices.clone(), [50, 50], 2))
        x.indices[:, 1:] *= 2
        return self.second(x).features


@pytest.mark.parametrize("tool", ["compile", "export"])
def test_indices_edited_inside_a_graph_never_meet_a_stale_map(tool):
    net, x = EditsIndices().to(DEVICE), scene("compat", 200)
    run = (
        compiled(net) if tool == "compile" else torch.export.export(net, (x.features, x.indices), strict=False).module()
    )
    assert_close(run(x.features, x.indices), net(x.features, x.indices), 1e-6)


@pytest.mark.skipif(not WHOLE_GRAPHS, reason="the layers run eagerly")
def test_a_compiled_model_refuses_bad_clouds_with_the_cause():
    run = compiled(settled(U_NETS["native"]()))
    features = torch.randn(3, 4, device=DEVICE)
    with pytest.raises(ValueError, match="at least 2 voxels at every level, but one has 1"):
        run(sg.SparseTensor(features, torch.tensor([[0, 0, 0], [0, 0, 1], [0, 1, 1]], device=DEVICE)))
    run = compiled(settled(U_NETS["native"]()))
    with pytest.raises(ValueError, match=r"outside shape \(9, 8\)"):
        run(sg.SparseTensor(features, torch.tensor([[0, 0, 0], [0, 0, 8], [0, 5, 5]], device=DEVICE), (9, 8)))


def test_compiled_calls_leave_no_maps_behind():
    run = compiled(settled(U_NETS["native"]()))
    run(scene("native", 50))
    gc.collect()
    held = len(cache._levels)
    for rows in range(51, 56):
        run(scene("native", rows)).features.sum().backward()
    assert len(cache._levels) == held


@pytest.mark.parametrize("api", U_NETS)
def test_an_exported_program_runs_on_another_cloud_in_a_new_process(api, tmp_path):
    net, rows = settled(U_NETS[api]()), torch.export.Dim("rows", min=2)
    program = torch.export.export(net, (scene(api, 120),), dynamic_shapes=([{0: rows}, {0: rows}],), strict=False)
    torch.export.save(program, tmp_path / "net.pt2")
    x = scene(api, 333)
    torch.save(x, tmp_path / "x.pt")
    code = (
        "import torch, spconv_gs; run = torch.export.load('net.pt2').module();"
        "torch.save(run(torch.load('x.pt')).features, 'y.pt')"
    )
    # Torch would otherwise fall back on unrestricted unpickling.
    restricted = os.environ | {"TORCH_FORCE_WEIGHTS_ONLY_LOAD": "1"}
    subprocess.run([sys.executable, "-c", code], cwd=tmp_path, env=restricted, check=True)
    assert_close(torch.load(tmp_path / "y.pt"), net(x).features, 1e-5)


def test_an_exported_program_has_second_derivatives_and_refuses_tangents():
    net, x = nn.Sequential(sg.nn.MaxPool2d(3, 2, 1), sg.nn.GlobalMaxPool()), scene("native", 30)
    x, results = sg.SparseTensor(x.features, x.coords, batch_size=3), []
    exported = torch.export.export(net, (x,), strict=False).module()
    for run in (exported, net):
        features = x.features.clone().requires_grad_()
        (first,) = torch.autograd.grad(run(x.with_features(features)).pow(3).sum(), features, create_graph=True)
        results.append(torch.autograd.grad(first.square().sum(), features)[0])
    assert_close(*results, 1e-6)
    # The program of an older torch meets that torch's own refusal first.
    refusal = "no forward-mode gradients: use the eager model" if WHOLE_GRAPHS else "functorch|no forward-mode"
    with pytest.raises(RuntimeError, match=refusal):
        torch.func.jvp(lambda features: exported(x.with_features(features)), (x.features,), (x.features,))


def test_other_threads_stay_eager_during_a_trace():
    lone, found = scene("native", 1), []

    class Net(nn.Module):
        def forward(self, values):
            with ThreadPoolExecutor(1) as threads:
                found.append(threads.submit(sg.nn.MaxPool2d(1), lone).result().features)
            return values + 1

    torch.export.export(Net(), (torch.ones(1),), strict=False)
    assert torch.equal(found[0], lone.features)


def test_the_stored_form_of_a_geometry():
    geometry = Geometry.of("transposed", 2, (3, 4), (2, 5), (1, 0), (6, 7), (1, 2))
    assert cache.encode(geometry) == [2, 0, 3, 4, 2, 5, 1, 0, 6, 7, 1, 2]
    assert cache.decode(tuple(cache.encode(geometry))) == geometry


@pytest.mark.parametrize("api", U_NETS)
def test_mapping_over_a_tensor_can_be_inverted(api):
    net = settled(U_NETS[api]())
    x = net.deep[0](net.stem(scene(api, 50)))
    y = _pytree.tree_map(lambda leaf: leaf * 2 if leaf.is_floating_point() else leaf, x)
    assert len(net.deep[-1](y).features) == 50 and torch.equal(y.features, x.features * 2)


def operator_cases():
    window = cache.encode(Geometry.of("regular", 2, 3, 2, 1))
    fine = cloud(30, (9, 8))
    coarse = OPS.generate(fine, window, None, torch.float32)

    def rows(like, channels=4):
        return torch.randn(len(like), channels, device=DEVICE, requires_grad=True)

    weight, bias = (torch.randn(size, device=DEVICE, requires_grad=True) for size in ((6, 3, 3, 4), 6))
    return {
        "grid": (fine, [9, 8], 2, False),
        "generate": (fine, window, [9, 8], torch.float32),
        "select": (fine, fine[:, 1] > 3),
        "count_samples": (fine,),
        "union": (fine, coarse),
        "same_rows": (rows(fine), fine, fine.flip(0), "cat"),
        "lookup": (fine, coarse, 2),
        "generate_by_taps": (fine, cache.encode(Geometry.of("transposed", 2, 3, taps="cross")), None, torch.float32),
        "dense": (rows(fine), fine, 2, [9, 8]),
        "conv": (rows(fine), weight, bias, fine, coarse, window, 1, False, False),
        "wgrad": (rows(fine), rows(coarse, 6), weight.detach(), fine, coarse, window, 1, False, False),
        "sum_pool": (rows(fine), fine, coarse, window, False, "mean"),
        "max_pool": (rows(fine), fine, coarse, window, False),
        "max_pool_gradient": (rows(coarse), rows(fine).detach(), fine, coarse, window, False),
        "enclose": ([fine, coarse],),
        "max_pool_tangent": (rows(fine), rows(fine).detach(), fine, coarse, window, True),
        "reduce_samples": (rows(fine), fine, 2, "max"),
        "spread": (rows(range(2)), fine, 2),
    }


def test_every_operator_passes_opcheck():
    for name, arguments in operator_cases().items():
        assert set(torch.library.opcheck(getattr(OPS, name).default, arguments).values()) == {"SUCCESS"}, name
