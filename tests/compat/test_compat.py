"""The spconv skin: the faults that it must not have, and the ways into it."""

import copy
import gc
import pickle
import subprocess
import sys
import weakref
from importlib import import_module
from unittest import mock

import numpy as np
import pytest
import torch
from torch import nn
from torch.utils.checkpoint import checkpoint
from torch.utils.data import DataLoader

import oracle
import spconv_gs as sg
import spconv_gs.compat.pytorch as spconv
from helpers import DEVICE, TOLERANCE, assert_close, cloud, needs_torchscript
from oracle import cube
from spconv_gs.compat import __main__ as launcher
from spconv_gs.compat.pytorch.functional import sparse_add
from spconv_gs.compat.pytorch.utils import PointToVoxel

SHAPE = [7, 6, 5]


def tensor(indices=None, channels=4, shape=SHAPE, batch_size=2):
    indices = cloud(60) if indices is None else torch.as_tensor(indices, device=DEVICE)
    features = torch.randn(len(indices), channels, device=DEVICE, requires_grad=True)
    return spconv.SparseConvTensor(features, indices, shape, batch_size)


def subm(size=3, key="key", **options):
    return spconv.SubMConv3d(4, 4, size, bias=False, indice_key=key, **options).to(DEVICE)


def assert_right(layer, x):
    weight, features = layer.weight.detach().cpu().double(), x.features.detach().cpu().double()
    want = oracle.submanifold(x.indices, features, weight, cube(layer.kernel_size[0]), layer.groups)
    y = layer(x)
    assert torch.equal(y.indices, x.indices)
    assert_close(y.features, want, TOLERANCE[torch.float32])
    return y


def u_net():
    down = spconv.SparseConv3d(4, 6, 2, 2, indice_key="down")
    up = spconv.SparseInverseConv3d(6, 4, 2, "down")
    return spconv.SparseSequential(subm(), down, nn.BatchNorm1d(6), nn.ReLU(), up, nn.Linear(4, 3)).to(DEVICE)


def test_any_layout_of_indices_and_features(backend):
    indices = (torch.rand(2, *SHAPE, device=DEVICE) < 0.2).nonzero()
    wide, net = torch.randn(len(indices), 8, device=DEVICE), u_net()
    want = net(spconv.SparseConvTensor(wide[:, ::2].contiguous(), indices.int().contiguous(), SHAPE, 2)).features
    for shape in (np.array(SHAPE), torch.tensor(SHAPE), list(torch.tensor(SHAPE))):
        assert torch.equal(
            net(spconv.SparseConvTensor(wide[:, ::2], indices.T.contiguous().T, shape, 2)).features, want
        )


@pytest.mark.parametrize(
    ("side", "indices"), [(4096, [[0, 0, 5, 5], [0, 256, 5, 6]]), (2048, [[0, 7, 7, 7], [4, 7, 7, 7]])]
)
def test_far_voxels_stay_apart(backend, side, indices):
    x, layer = tensor(indices, shape=[side] * 3, batch_size=5), subm()
    assert_close(
        layer(x).features,
        x.features @ layer.weight[:, 1, 1, 1].T,
        1e-6 if DEVICE.type == "cpu" else TOLERANCE[torch.float32],
    )
    assert len(spconv.SparseMaxPool3d(2)(x).indices) == 2


@pytest.mark.parametrize("mode", [torch.enable_grad, torch.inference_mode])
def test_a_reused_key_never_gives_a_stale_map(backend, mode):
    with mode():
        layer = subm()
        x = assert_right(layer, tensor())
        order = torch.randperm(60, device=DEVICE)
        assert_right(
            layer, spconv.SparseConvTensor(x.features[order], x.indices[order], SHAPE, 2, indice_dict=x.indice_dict)
        )
        sharer = x.replace_feature(x.features)
        x.indices[:, 1] = 6 - x.indices[:, 1]
        assert_right(layer, sharer)
        x.indices = cloud(60, seed=1)
        assert_right(layer, x)
        assert_right(layer, sparse_add(x, tensor(cloud(30, seed=2))))


def test_an_inverse_layer_follows_reordered_and_selected_rows(backend):
    x, net = tensor(), u_net()
    coarse = net[1](x)
    keep = torch.randperm(len(coarse.features), device=DEVICE)[5:]
    masked = coarse.replace_feature(torch.zeros_like(coarse.features).index_copy(0, keep, coarse.features[keep]))
    original = x.indices.clone()
    x.indices.zero_()
    y = net[4](coarse.select_by_index(keep))
    assert torch.equal(y.indices, original) and y.spatial_shape == SHAPE
    assert_close(y.features, net[4](masked).features, 1e-6)


def test_a_tensor_rebuilt_from_its_parts_keeps_its_maps():
    y = subm(key=None)(tensor())
    rebuilt = spconv.SparseConvTensor(
        y.features, y.indices, y.spatial_shape, y.batch_size, y.grid, y.voxel_num, y.indice_dict
    )
    assert rebuilt._native()._grid is y._native()._grid


@pytest.mark.parametrize(
    "indices", [torch.zeros(0, 4, dtype=torch.int32), [[0, 6, 0, 0], [1, 0, 0, 4]]], ids=["none", "dropped"]
)
def test_no_voxels_give_empty_output_and_zero_gradients(backend, indices):
    x = tensor(indices)
    net = spconv.SparseSequential(spconv.SparseConv3d(4, 6, 2, 2), nn.BatchNorm1d(6), nn.Linear(6, 3)).to(DEVICE)
    y = net(x)
    assert y.features.shape == (0, 3) and y.dense().shape == (2, 3, 3, 3, 2)
    y.features.sum().backward()
    assert not any(leaf.grad.any() for leaf in (x.features, *net.parameters()))


def test_errors_name_the_cause_and_the_values(backend):
    x, net = tensor(), u_net()
    up = net[4]
    for layer, given, message in [
        (subm(), tensor([[0, 7, 0, 0]]), r"\(7, 0, 0\), outside shape \(7, 6, 5\)"),
        (subm(), tensor([[2, 0, 0, 0]]), "sample 2, outside batch_size 2"),
        (subm(), x.replace_feature(x.features[:50]), "50 rows but coords have 60"),
        (subm(1), x.replace_feature(x.features[:50]), "50 rows but coords have 60"),
        (subm(1), tensor(channels=3), "takes 4 channels but the features have 3"),
        (spconv.SparseConv3d(4, 4, 6).to(DEVICE), x, r"kernel_size=\(6, 6, 6\).*shape \(7, 6, 5\)"),
        (up, tensor(channels=6), "indice_key 'down': no layer before it has that key"),
        (up, subm(key="down")(x), "indice_key 'down': that key belongs to a submanifold layer"),
        (up, spconv.SparseMaxPool3d(3, indice_key="down")(x), r"indice_key 'down'.*\(2, 2, 2\).*\(3, 3, 3\)"),
        (up, spconv.SparseMaxPool3d(2)(net[1](x)), r"indice_key 'down'.*\(3, 3, 2\).*has \(1, 1, 1\)"),
    ]:
        with pytest.raises(ValueError, match=message):
            layer(given)
    with pytest.raises(TypeError, match=r"integers.*torch\.float32"):
        tensor(cloud(3).float())


@pytest.mark.parametrize("rows", [0, 128, 150])
@pytest.mark.parametrize("channels", [(16, 19), (5, 40)], ids=str)
def test_a_layer_of_size_1_reads_no_indices(engine, channels, rows):
    layer = spconv.SubMConv3d(*channels, 1).to(DEVICE)
    features = torch.randn(rows, channels[0], device=DEVICE, requires_grad=True)
    x = spconv.SparseConvTensor(features, torch.zeros(rows, 4, dtype=torch.int32, device=DEVICE), [2, 2, 2], 1)
    with mock.patch.object(nn.functional, "linear", wraps=nn.functional.linear) as linear:
        got = layer(x).features
    assert linear.called == engine.startswith("reference")
    want = features.double() @ layer.weight.double().reshape(channels[0], -1) + layer.bias
    gradient, leaves = torch.randn_like(got), [features, *layer.parameters()]
    for pair in zip(*([y, *torch.autograd.grad(y, leaves, gradient.to(y))] for y in (got, want)), strict=True):
        assert_close(*pair, TOLERANCE[torch.float32])


def test_adding_other_voxels_gives_the_union():
    a, b = tensor(), tensor(cloud(60, seed=1))
    want = a.dense() + b.dense()
    for total in (a + b, sparse_add(a, b), spconv.AddTable()([a, b])):
        assert torch.equal(total.dense(), want)
    alias = a
    a += b
    assert torch.equal(alias.dense(), want)
    assert torch.equal((a + a.features).features, 2 * a.features)


def test_tables():
    x = tensor()
    branches = spconv.ConcatTable().add(spconv.Identity()).add(spconv.SparseReLU())
    y = spconv.SparseSequential(branches, spconv.JoinTable(), spconv.ToDense())(x)
    assert torch.equal(y, torch.cat([x.dense(), x.dense().relu()], 1))
    assert torch.equal(spconv.SparseConvTensor.from_dense(x.dense(False)).dense(), x.dense())


def test_a_stride_on_a_submanifold_layer_warns():
    with pytest.warns(UserWarning, match=r"stride \[2, 2, 2\] is ignored"):
        layer = subm(stride=2)
    assert_right(layer, tensor())


def test_what_spconv_refuses_works(backend):
    assert_right(subm(groups=2), tensor())
    x, net = tensor(), u_net().eval()
    want = net(x).features
    with torch.autocast(DEVICE.type, torch.bfloat16):
        got = net(x).features
    assert got.dtype == torch.bfloat16
    assert_close(got, want, 0.03)
    assert_close(*(torch.autograd.grad(y.sum(), net[4].weight)[0] for y in (got, want)), 0.03)


def test_half_sums_stay_finite(backend):
    x = spconv.SparseConvTensor(
        torch.tensor([[4e4], [4e4], [-4e4]], device=DEVICE).half(),
        torch.tensor([[0, 0], [0, 1], [0, 2]], device=DEVICE),
        [3],
        1,
    )
    layer = spconv.SubMConv1d(1, 1, 3, bias=False).to(DEVICE).half()
    nn.init.ones_(layer.weight)
    assert layer(x).features[1].item() == 4e4


def test_max_pool_stops_at_zero_and_gives_each_tie_the_gradient(backend):
    features = torch.tensor([[-3.0], [-2], [5], [5], [0], [-1]], device=DEVICE, requires_grad=True)
    x = spconv.SparseConvTensor(features, nn.functional.pad(torch.arange(6, device=DEVICE)[:, None], (1, 0)), [6], 1)
    y = spconv.SparseMaxPool1d(2)(x).features
    y.sum().backward()
    assert y[:, 0].tolist() == [0, 5, 0] and features.grad[:, 0].tolist() == [0, 0, 1, 1, 1, 0]


def test_average_pools_divide_by_the_occupied_sites():
    x = tensor([[0, 0, 0, 0], [0, 0, 1, 1], [1, 2, 2, 2]])
    want = torch.stack([x.features[:2].mean(0), x.features[2]])
    for got in (spconv.SparseAvgPool3d(2)(x).features, spconv.SparseGlobalAvgPool()(x)):
        assert_close(got, want, 1e-6)
        assert torch.autograd.grad(got.sum(), x.features)[0][:, 0].tolist() == [0.5, 0.5, 1]


@pytest.mark.parametrize("clone", [copy.deepcopy, lambda thing: pickle.loads(pickle.dumps(thing))])
@torch.no_grad()
def test_layers_and_tensors_can_be_copied(clone):
    net = u_net()
    coarse = net[1](tensor())
    assert torch.equal(clone(net)[4](clone(coarse)).features, net[4](coarse).features)


def test_gradient_checkpointing():
    x, net = tensor(), u_net()
    results = [net(x), checkpoint(net, x, use_reentrant=False)]
    assert_close(*(torch.autograd.grad(y.features.square().sum(), x.features)[0] for y in results), 1e-6)


@needs_torchscript
@pytest.mark.filterwarnings("ignore::DeprecationWarning", "ignore::FutureWarning", "ignore::torch.jit.TracerWarning")
def test_tracing_is_refused():
    x, net = tensor(), u_net().requires_grad_(False)
    with pytest.raises(RuntimeError, match=r"torch\.jit\.trace cannot record"):
        torch.jit.trace(lambda f, i: net(spconv.SparseConvTensor(f, i, SHAPE, 2)).features, (x.features, x.indices))


def test_thousands_of_clouds_leave_nothing_behind():
    net = spconv.SparseSequential(*list(u_net())[1:])
    kept, watched = [cloud(12, seed=seed) for seed in range(20)], []
    gc.disable()
    try:
        for turn in range(2000):
            x = tensor(kept[turn % 20][turn % 3 :])
            y = net.eval()(x)
            watched += [weakref.ref(x._native()._grid.coords), weakref.ref(y.features)]
        del x, y
        assert not any(reference() is not None for reference in watched)
    finally:
        gc.enable()


class Voxelised(torch.utils.data.Dataset):
    def __init__(self):
        self.voxeliser = PointToVoxel([1, 1, 1], [0, 0, 0, 4, 4, 4], 3, 10, 2)

    def __len__(self):
        return 2

    def __getitem__(self, index):
        voxels, indices, _ = self.voxeliser(torch.tensor([[index + 0.5, 2, 3]]))
        return spconv.SparseConvTensor(voxels[:, 0], nn.functional.pad(indices, (1, 0)), [4, 4, 4], 1)


@pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")
def test_voxelisers_and_tensors_pass_through_workers():
    loader = DataLoader(pickle.loads(pickle.dumps(Voxelised())), batch_size=None, num_workers=1)
    assert [x.indices.tolist() for x in loader] == [[[0, 3, 2, 0]], [[0, 3, 2, 1]]]


SCRIPT = """
import multiprocessing, subprocess, sys
import spconv.pytorch as spconv
from spconv.pytorch.conv import SubMConv3d
from cumm import tensorview
import neighbour

def where():
    assert SubMConv3d is spconv.SubMConv3d
    return SubMConv3d.__module__

if __name__ == "__main__":
    with multiprocessing.get_context("spawn").Pool(1) as pool:
        print(where(), pool.apply(where), sys.argv[1:], flush=True)
    subprocess.run([sys.executable, "-c", "import spconv.utils; print(spconv.__version__, spconv.utils.__name__);"
                    "print(spconv.pytorch.SubMConv1d.forward.__code__.co_filename.endswith('backbones.py'))"])
"""


def test_the_launcher_reaches_spawned_workers_and_subprocesses(tmp_path):
    (tmp_path / "train.py").write_text(SCRIPT)
    (tmp_path / "neighbour.py").touch()
    command = [sys.executable, "-m", "spconv_gs.compat", "--optimize", tmp_path / "train.py", "--", "-m", "3", "-h"]
    result = subprocess.run(command, capture_output=True, text=True, timeout=200)
    assert result.stdout.splitlines() == [
        "spconv_gs.compat.spconv.pytorch.conv spconv_gs.compat.spconv.pytorch.conv ['--', '-m', '3', '-h']",
        "2.3.8 spconv_gs.compat.spconv.utils",
        "True",
    ], result.stderr


def test_the_launcher_runs_a_module_and_names_a_missing_script(monkeypatch, capsys):
    ran = []
    monkeypatch.setattr(launcher, "install", lambda: None)
    monkeypatch.setattr(launcher.runpy, "run_module", lambda name, **_: ran.append((name, sys.argv)))
    monkeypatch.setattr(sys, "argv", ["compat", "-m", "tools.train", "-h", "-m", "x"])
    launcher.main()
    assert ran == [("tools.train", ["tools.train", "-h", "-m", "x"])]
    for arguments, message in (["absent.py"], "no such script: absent.py"), (["-m"], "name a script"):
        sys.argv = ["compat", *arguments]
        with pytest.raises(SystemExit):
            launcher.main()
        assert message in capsys.readouterr().err


def test_both_names_of_a_module_lead_to_one():
    for name in ("constants", "core", "utils", "pytorch", "pytorch.conv", "pytorch.windowed"):
        assert import_module(f"spconv_gs.compat.{name}") is import_module(f"spconv_gs.compat.spconv.{name}")
    layers = spconv.SubMConv1d(1, 1, 1), spconv.SparseMaxPool1d(2), sg.nn.SubMConv1d(1, 1, 1)
    assert list(map(spconv.modules.is_sparse_conv, layers)) == [True, False, False]


def test_install_needs_neither_spconv_nor_cumm_and_comes_first():
    code = """
import site, sys, types, numpy, spconv_gs.compat as compat
sys.modules["spconv"] = types.ModuleType("spconv")
try:
    compat.install()
except RuntimeError as error:
    print("already imported" in str(error))
del sys.modules["spconv"]
sys.path[:] = [entry for entry in sys.path if not (compat.aliasing.Path(entry) / "cumm").exists()]
compat.install()
import spconv, cumm.tensorview as tv
voxeliser = spconv.utils.Point2VoxelCPU3d([1, 1, 1], [0, 0, 0, 4, 4, 4], 3, 9, 2)
print(spconv is compat.spconv, voxeliser.point_to_voxel(tv.from_numpy(numpy.float32([[1, 2, 3]])))[1].numpy().tolist())
"""
    result = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True)
    assert result.stdout.splitlines() == ["True", "True [[3, 2, 1]]"], result.stderr


def test_a_missing_attribute_raises_on_a_tensor_and_not_on_its_class():
    """Lightning reads every attribute of a batch's class."""
    assert all(hasattr(spconv.SparseConvTensor, name) for name in vars(spconv.SparseConvTensor))
    x = spconv.SparseConvTensor(torch.ones(1, 1), torch.zeros(1, 2, dtype=torch.int32), [1], 1)
    with pytest.raises(AttributeError, match=r"does not provide SparseConvTensor\.q_scale"):
        x.q_scale()
