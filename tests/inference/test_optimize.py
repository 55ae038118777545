"""`optimize` against the eager reference. On a CPU, the Triton back end runs all of it but the graph itself."""

import copy
import gc
import io

import numpy as np
import pytest
import torch
from torch import nn

import spconv_gs as sg
import spconv_gs.compat.pytorch as spconv
from helpers import DEVICE, assert_close, cloud, needs_gpu, skip_if_slow_on_a_cpu
from networks import SHAPE, U_NETS, CompatUNet, NativeUNet, scene, settled
from optimizing import TOLERANCE, Body, assert_same, check, native, parts, replays
from spconv_gs.backends.jit.launch import Launcher
from spconv_gs.inference import graphs
from spconv_gs.inference.padded import PaddedPass
from spconv_gs.inference.runner import Runner


@pytest.mark.parametrize("api", U_NETS)
def test_clouds_of_every_kind_share_one_trace(backend, api):
    skip_if_slow_on_a_cpu((backend, api) == ("triton", "compat"))
    net = settled(U_NETS[api]())
    fast = sg.optimize(net)
    for x in [
        scene(api, 90),
        scene(api, 70, (33, 15)),
        scene(api, 60, duplicates=9),
        scene(api, 0),
        scene(api, 1),
        scene(api, 100),
    ]:
        check(net, fast, x)
    report = fast.report()
    folded = {"native": "7 convolutions; folded in: 4 norms or scales, 2 residuals, 4 activations"}.get(
        api, "7 convolutions; folded in: 3 norms or scales, 3 residuals, 3 activations"
    )
    assert report.count("convolutions") == 1 and folded in report
    assert "eagerly" not in report
    if backend in ("triton", "cutlass"):
        assert "in 4 calls, after 2 captures" in report and "2 calls ran without the graph: fewer" in report
    else:
        assert f"no graph: it runs on the {backend} back end" in report


@pytest.mark.parametrize("window", [(2, 2, 0), (3, 2, 1)], ids=["halving", "general"])
def test_a_cloud_may_outgrow_any_level(triton, window):
    net = settled(nn.Sequential(sg.nn.Conv2d(4, 16, 2, 2), sg.nn.Conv2d(16, 16, *window), sg.nn.SubMConv2d(16, 16, 3)))
    fast, packed = sg.optimize(net), cloud(256, (16, 16), 1, shift=-8)
    spread = [packed * torch.tensor([1, step, step], device=DEVICE, dtype=torch.int32) for step in (2, 8)]
    # Level 1 overflows, then level 2, then the input; the last fits again.
    for coords, captures in zip([packed, *spread, cloud(500, (40, 40), 1), packed], (1, 2, 3, 4, 4), strict=True):
        check(net, fast, native(coords))
        assert f"after {captures} captures" in fast.report()
    assert "without the graph" not in fast.report()


def test_a_level_may_outgrow_its_hash_table(triton):
    skip_if_slow_on_a_cpu(True)
    net = settled(nn.Sequential(sg.nn.Conv2d(4, 4, 4, padding=2), sg.nn.SubMConv2d(4, 4, 3)))
    fast, packed = sg.optimize(net), cloud(256, (16, 16), 1)
    for coords in (packed, packed * 4):
        check(net, fast, native(coords))
    assert "in 2 calls, after 2 captures" in fast.report()


@pytest.mark.parametrize("shape", [None, 2**30 + 20])
def test_coordinates_may_outgrow_int32(triton, shape):
    net = settled(sg.nn.ConvTranspose1d(4, 4, 2, 2))
    fast = sg.optimize(net)
    for shift in (0, 2**30):
        check(net, fast, native(cloud(9, (20,), shift=shift), shape=shape))
    assert "1 calls ran without the graph: coordinates beyond int32" in fast.report()


def test_a_small_cloud_gets_a_graph_of_its_own(triton, monkeypatch):
    monkeypatch.setattr(graphs, "_ALWAYS_FILLED", 128)
    fast = sg.optimize(settled(Body(lambda x, y: y)))
    for rows in (400, 300, 40, 390, 50):
        fast(scene("native", rows))
    assert "in 5 calls, after 2 captures" in fast.report()


def test_a_first_cloud_of_one_voxel_leaves_no_trace(triton):
    net = settled(Body(lambda x, y: y.features - y.features[:1]))
    fast = sg.optimize(net)
    for rows in (1, 0, 1, 30):
        check(net, fast, scene("native", rows))
    assert "3 calls ran its own code eagerly: fewer than 2 voxels" in fast.report() and replays(fast) == [1]


def test_the_pass_that_is_captured_launches_no_kernel_that_the_first_did_not(triton, monkeypatch):
    """Nothing may upload a constant inside a capture."""
    passes, launch, start = [], Launcher.__call__, PaddedPass.__init__

    def noted(launcher, *arguments):
        (passes or [set()])[-1].add(launcher)
        launch(launcher, *arguments)

    fast, x = sg.optimize(settled(Body(lambda x, y: y))), scene("native", 40)
    monkeypatch.setattr(Runner, "_check", lambda *_: None)
    monkeypatch.setattr(PaddedPass, "__init__", lambda *a: passes.append(set()) or start(*a))
    monkeypatch.setattr(Launcher, "__call__", noted)
    for _ in range(2):
        fast(x)
    assert len(passes) == 2 and set() < passes[1] <= passes[0]


def test_every_window_runs_on_padded_rows(triton):
    layers = [
        sg.nn.Conv2d(4, 6, 3, stride=2, padding=1, floor=True),
        sg.nn.SubMConv2d(6, 6, 3, groups=6),
        sg.nn.MaxPool2d(3, 2, 1),
        sg.nn.Unpool2d(3, 2, 1),
        sg.nn.AvgPool2d(2),
        sg.nn.ConvTranspose2d(6, 5, 3, stride=2, padding=1),
        sg.nn.LayerNorm(5),
    ]
    net = settled(nn.Sequential(*layers))
    fast = sg.optimize(net)
    for x in (scene("native", 40, (21, 19)), scene("native", 30, (23, 18)), native(cloud(30, (20, 20), shift=-13))):
        check(net, fast, x)
    assert "eagerly" not in fast.report() and sum(replays(fast)) == 3


def test_padding_stays_out_of_reductions(triton):
    def tail(x, y):
        gate = sg.nn.GlobalAvgPool()(y).sigmoid()
        gated = sg.broadcast(gate, x).features * x.features
        low = y.features - 9
        pools = [pool()(y.with_features(low)) for pool in (sg.nn.GlobalMaxPool, sg.nn.GlobalSumPool)]
        centred = gated - gated.mean(0, keepdim=True)
        return centred, gated.mean(), low.sum(0), low.amax(0), low.max(0)[1], (-low).min(), pools

    net = settled(Body(tail))
    fast = sg.optimize(net)
    poisoned = scene("native", 100)
    fast(poisoned.with_features(poisoned.features * torch.nan))
    for rows in (80, 20):
        check(net, fast, scene("native", rows))
    check(net, fast, native(cloud(30, SHAPE, 1), batch_size=3))
    assert "eagerly" not in fast.report() and sum(replays(fast)) == 4


@pytest.mark.parametrize(
    ("tail", "named"),
    [
        (lambda x, y: y.features.softmax(0), "softmax"),
        (lambda x, y: y.features.flip(0) + y.features, "flip"),
        (lambda x, y: y.features.var(0), "var"),
        (lambda x, y: y.features.T @ y.features, "T"),
        (lambda x, y: y.features[1:], "getitem"),
        (lambda x, y: (y.features / y.features.shape[0], x.features.shape[0]), "div|truediv"),
        (lambda x, y: torch.cat([x.features, y.features]), "cat"),
        (lambda x, y: y.dense(), "dense"),
        (lambda x, y: sg.nn.MaxPool2d(2)(x.prune(x.features[:, 0] > x.features[:, 1])), "getitem"),
    ],
)
def test_what_mixes_rows_runs_after_the_graph(triton, tail, named):
    net = settled(Body(tail))
    fast = sg.optimize(net)
    for rows in (60, 40):
        check(net, fast, scene("native", rows))
    late = [line for line in fast.report().splitlines() if "runs eagerly" in line and __file__ in line]
    assert any(f"`{name}`" in line for line in late for name in named.split("|")) and replays(fast) == [2]


class Encoder(nn.Module):
    """Builds its tensors from their parts, as detectors do."""

    def __init__(self):
        super().__init__()
        self.down = spconv.SparseConv2d(4, 16, 3, 2, 1, indice_key="down")
        self.subm = spconv.SubMConv2d(16, 16, 3)

    @torch.no_grad()
    def forward(self, features, coords, batch_size):
        x = self.down(spconv.SparseConvTensor(features, coords.int(), SHAPE, batch_size))
        y = self.subm(spconv.SparseConvTensor(x.features, x.indices, x.spatial_shape, batch_size))
        return {"down": x, "out": y, "stride": 2}


def test_a_model_may_build_its_own_sparse_tensors(triton):
    net = settled(Encoder())
    fast, up = sg.optimize(net), spconv.SparseInverseConv2d(16, 4, 3, indice_key="down").to(DEVICE)
    for rows in (40, 30):
        args = torch.randn(rows, 4, device=DEVICE), cloud(rows, SHAPE).long(), 2
        got = check(net, fast, *args)
        assert_close(up(got["down"]).features, up(net(*args)["down"]).features, TOLERANCE)
    assert "in 2 calls" in fast.report() and "eagerly" not in fast.report()


@pytest.mark.parametrize("api", U_NETS)
def test_a_result_keeps_its_parent_grid(api):
    net = settled(U_NETS[api]())
    x, layers = net.stem(scene(api, 80)), list(net.deep)
    middle = sg.optimize(nn.Sequential(*layers[1:4]))
    with torch.no_grad():
        assert_close(layers[5](layers[4](middle(layers[0](x)))).features, net.deep(x).features, TOLERANCE)
    assert "eagerly" not in middle.report()


def test_results_and_the_original_stay_as_they_were(triton):
    net = settled(Body(lambda x, y: y)).train()
    state, fast, x = copy.deepcopy(net.state_dict()), sg.optimize(net), scene("native", 50)
    with torch.inference_mode():
        first = fast(x)
    kept = copy.deepcopy(parts(first))
    fast(scene("native", 60))
    assert torch.equal(first.features, kept[0]) and torch.equal(first.coords, kept[1])
    assert net.training and not fast.train().model.training and all(p.requires_grad for p in net.parameters())
    assert "forward" not in vars(net) and all(torch.equal(state[key], value) for key, value in net.state_dict().items())
    net.down.weight.data.neg_()
    assert torch.equal(fast(x).features, kept[0])


def test_loading_converting_and_copying_take_effect():
    net, other, x = settled(NativeUNet()), settled(NativeUNet()), scene("native", 50)
    fast = sg.optimize(net)
    fast(x)
    third = settled(NativeUNet())
    fast.load_state_dict(sg.optimize(third).state_dict())
    check(third, fast, x)
    fast.model.load_state_dict(other.state_dict())
    check(other, fast, x)
    torch.save(fast, stored := io.BytesIO())
    stored.seek(0)
    check(other, torch.load(stored, weights_only=False), x)
    check(other.double(), fast.double(), x.to(torch.float64), tolerance=1e-12)


def test_autocast():
    net, x = settled(CompatUNet()), scene("compat", 80)
    fast = sg.optimize(net)
    with torch.autocast(DEVICE.type, torch.bfloat16):
        check(net, fast, x, tolerance=0.03)
    check(net, fast, x)
    assert fast.report().count("3 norms") == 2


def test_bad_input_raises_its_own_error_and_does_no_harm(triton):
    net = settled(Body(lambda x, y: y))
    fast = sg.optimize(net)
    check(net, fast, scene("native", 50))
    for column, value, message in [
        (1, 10**9, "outside shape"),
        (2, -4, "outside shape"),
        (0, -1, "cannot be negative"),
    ]:
        x = scene("native", 50)
        x._grid.coords[7, column] = value  # As on a GPU, where construction does not look at the values.
        with pytest.raises(ValueError, match=message):
            fast(x)
    with pytest.raises(ValueError, match="takes 4 channels but the features have 5"):
        fast(native(cloud(9, SHAPE), 5))
    with pytest.raises(ValueError, match="does not fit a grid of shape"):
        fast(scene("native", 9, (1, 30)))
    with pytest.raises(RuntimeError, match="gives no gradients"):
        fast(sg.SparseTensor(torch.ones(9, 4, device=DEVICE, requires_grad=True), cloud(9, SHAPE)))
    with pytest.raises(TypeError, match=r"takes a torch\.nn\.Module"):
        sg.optimize(len)
    check(net, fast, scene("native", 40))
    assert "in 2 calls, after 1 captures" in fast.report() and "eagerly" not in fast.report()


def test_real_scans_of_different_sizes(data):
    net = settled(sg.models.MinkUNet(4, 20, "14A"))
    fast = sg.optimize(net)
    for name, size in [("nuscenes", 0.05), ("kitti", 0.05), ("aerial", 0.5), ("nuscenes", 0.06)]:
        points = torch.from_numpy(np.load(data / f"scans/{name}.npz")["xyz"])[: None if DEVICE.type == "cuda" else 2000]
        check(net, fast, sg.voxelize(points.to(DEVICE), torch.randn(len(points), 4, device=DEVICE), size)[0])
    assert "eagerly" not in fast.report()


@needs_gpu
@pytest.mark.parametrize("api", U_NETS)
def test_a_thousand_calls_hold_memory_flat_and_repeat_their_bits(api):
    fast, scenes = sg.optimize(settled(U_NETS[api]())), [scene(api, 3000 - 37 * n, (70, 70)) for n in range(10)]
    firsts, held = [fast(x).features for x in scenes], set()
    gc.collect()
    gc.disable()
    try:
        for call in range(1000):
            assert torch.equal(fast(scenes[call % 10]).features, firsts[call % 10])
            held.add((torch.cuda.memory_allocated(), torch.cuda.memory_reserved()))
    finally:
        gc.enable()
    assert len(held) == 1 and "a CUDA graph in 1010 calls, after 1 captures" in fast.report()


LAYOUTS = {
    "as made": lambda tensor: tensor,
    "by columns": lambda tensor: tensor.T.contiguous().T,
    "unaligned": lambda tensor: torch.cat([tensor.new_zeros(1), tensor.flatten()])[1:].view_as(tensor),
    "copied lazily": torch._lazy_clone,
}


def test_a_graph_takes_its_inputs_however_they_lie(triton):
    net = settled(Body(lambda x, y: y.features))
    fast = sg.optimize(net)
    for rows, lay in enumerate(LAYOUTS.values(), 30):
        x = scene("native", rows)
        with torch.no_grad(), sg.use_backend("reference"):
            want = net(x)
        assert_same(fast(sg.SparseTensor(lay(x.features), lay(x.coords), shape=x.shape)), want)
    assert replays(fast) == [len(LAYOUTS)]
