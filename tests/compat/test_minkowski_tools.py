"""The MinkowskiEngine drop-in under `optimize` and torch's tools."""

import copy
import io
import pickle

import pytest
import torch
from torch import nn
from torch.nn.utils import prune

import spconv_gs as sg
import spconv_gs.compat.minkowski as ME
from helpers import DEVICE, assert_close, cloud, skip_if_slow_on_a_cpu
from optimizing import is_traced, replays
from processes import finish

Mode = ME.SparseTensorQuantizationMode


class Encoder(nn.Sequential):
    def __init__(self):
        down = ME.MinkowskiConvolution(16, 16, 2, 2, dimension=1)
        stem = ME.MinkowskiConvolution(4, 16, 3, bias=True, dimension=1)
        super().__init__(
            stem, ME.MinkowskiBatchNorm(16), ME.MinkowskiReLU(inplace=True), down, ME.MinkowskiBatchNorm(16)
        )


class UNet(ME.MinkowskiNetwork):
    def __init__(self):
        super().__init__(1)
        self.encoder, self.up = Encoder(), ME.MinkowskiConvolutionTranspose(16, 12, 2, 2, dimension=1)
        self.head = ME.MinkowskiConvolution(16, 5, 1, bias=True, dimension=1)

    def forward(self, x):
        return self.head(ME.cat(self.up(self.encoder(x)), x))


def tensor(rows, seed=0, duplicates=0):
    features = torch.randn(rows + duplicates, 4, generator=torch.Generator().manual_seed(seed)).to(DEVICE)
    return ME.SparseTensor(features, cloud(rows, (40,), shift=-9, seed=seed, duplicates=duplicates))


def assert_same(got, want):
    assert got.coordinate_key == want.coordinate_key and torch.equal(got.C, want.C)
    assert_close(got.F, want.F, 2e-5)


@torch.no_grad()
def test_optimize_replays_one_graph(backend):
    fast = sg.optimize(net := UNet().to(DEVICE).eval())
    for rows in (40, 33, 37):
        y = fast(x := tensor(rows, rows))
        assert_same(y, net(tensor(rows, rows)))
        assert y.coordinate_manager is x.coordinate_manager
    assert is_traced(fast) and "3 convolutions; folded in: 2 norms" in sg.report(fast)
    assert replays(fast) == [3] * (backend in ("triton", "cutlass"))


@torch.no_grad()
def test_optimized_parts_share_the_manager_with_eager_ones():
    net = UNet().to(DEVICE).eval()
    decoder = nn.Sequential(net.up, ME.MinkowskiConvolution(12, 2, 3, dimension=1)).to(DEVICE).eval()
    fast_encoder, fast_decoder = sg.optimize(net.encoder), sg.optimize(decoder)
    for rows in (40, 33):
        want, x = decoder(net.encoder(tensor(rows, rows))), tensor(rows, rows)
        assert_same(fast_decoder(coarse := fast_encoder(x)), want)
        assert torch.equal(x.coordinate_manager.get_coordinates(2), coarse.C)
        assert_same(decoder(fast_encoder(x)), want)
    assert is_traced(fast_encoder) and is_traced(fast_decoder)


class FromPoints(nn.Module):
    def __init__(self, as_field):
        super().__init__()
        self.body, self.pool, self.as_field = UNet(), ME.MinkowskiGlobalAvgPooling(), as_field
        self.scale = ME.MinkowskiBroadcastMultiplication()

    def forward(self, features, coords):
        given = (ME.TensorField if self.as_field else ME.SparseTensor)(features, coords)
        y = self.body(given.sparse() if self.as_field else given)
        return self.scale(y, self.pool(y)).slice(given)


@pytest.mark.parametrize("as_field", [False, True])
@torch.no_grad()
def test_optimize_follows_a_model_that_makes_its_own_tensor(as_field):
    fast = sg.optimize(net := FromPoints(as_field).to(DEVICE).eval())
    for duplicates, samples in ((0, [0, 1]), (5, [0, 1]), (2, [0, 1, 2]), (2, [0, 2, 3]), (0, [1, 2])):
        coords = cloud(30, (40,), len(samples), duplicates=duplicates, seed=duplicates)
        coords[:, 0] = coords.new_tensor(samples)[coords[:, 0]]
        features = torch.randn(len(coords), 4, device=DEVICE)
        assert_same(fast(features, coords), net(features, coords))
        assert samples != [0, 1] or is_traced(fast)


def test_optimize_trains_alike(backend):
    skip_if_slow_on_a_cpu(backend == "triton")
    net = UNet().to(DEVICE)
    fast = sg.optimize(copy.deepcopy(net), inplace=True)
    for model in (net, fast):
        for rows in (40, 33, 37):
            model(tensor(rows, rows)).F.square().sum().backward()
    assert is_traced(fast)
    gradients = (torch.cat([each.grad.flatten() for each in model.parameters()]) for model in (fast, net))
    assert_close(*gradients, 2e-4)


def test_autocast_computes_narrow_and_keeps_gradients_wide():
    net = UNet().to(DEVICE)
    with torch.autocast(DEVICE.type, torch.bfloat16):
        y = net(tensor(40))
    y.F.sum().backward()
    assert y.dtype == torch.bfloat16 and net.up.kernel.grad.dtype == torch.float32
    assert_close(y.F, net(tensor(40)).F, 0.03)


@pytest.mark.parametrize("copied", [copy.deepcopy, lambda parts: pickle.loads(pickle.dumps(parts))])
def test_copies_of_a_model_and_its_tensors_still_meet(copied):
    net, x = UNet().to(DEVICE).eval().requires_grad_(False), tensor(40, duplicates=4)
    twin, fine, coarse = copied((net, x, net.encoder(x)))
    assert_same(twin.head(ME.cat(twin.up(coarse), fine)), net(x))
    assert torch.equal(fine.inverse_mapping, x.inverse_mapping)


def test_stored_tensors_need_no_unsafe_loading_and_layers_name_no_file():
    field = ME.TensorField(torch.randn(9, 2, device=DEVICE), cloud(9) / 1, quantization_mode=Mode.MAX_POOL)
    torch.save([field, x := field.sparse(2)], file := io.BytesIO())
    file.seek(0)
    loaded_field, loaded = torch.load(file, weights_only=True)
    assert_same(loaded.slice(loaded_field), x.slice(field))
    assert loaded_field.quantization_mode is Mode.MAX_POOL
    assert b"compat.minkowski" not in pickle.dumps([UNet().up, ME.MinkowskiGlobalMaxPooling(), ME.MinkowskiReLU()])


def test_a_state_dict_has_the_real_keys_and_shapes():
    file = io.BytesIO()
    torch.save(UNet().state_dict(), file)
    file.seek(0)
    shapes = {name: tuple(value.shape) for name, value in torch.load(file).items()}
    assert shapes.items() >= {"encoder.0.bias": (1, 16), "encoder.1.bn.running_var": (16,)}.items()
    assert shapes.items() >= {"up.kernel": (2, 16, 12), "head.kernel": (16, 5)}.items()


def test_a_pruned_kernel_counts():
    layer, x = ME.MinkowskiConvolution(4, 2, 3, dimension=1).to(DEVICE), tensor(40)
    mask = torch.zeros_like(layer.kernel).index_fill_(0, torch.tensor([1], device=DEVICE), 1)
    assert_close(prune.custom_from_mask(layer, "kernel", mask)(x).F, x.F @ layer.kernel_orig[1], 1e-5)


def test_converting_to_sync_batch_norm_keeps_the_state():
    net = UNet().to(DEVICE)
    net(tensor(40))
    synced = ME.MinkowskiSyncBatchNorm.convert_sync_batchnorm(copy.deepcopy(net.eval()))
    assert isinstance(synced.encoder[1], ME.MinkowskiSyncBatchNorm) and isinstance(
        synced.encoder[1].bn, nn.SyncBatchNorm
    )
    assert_same(synced(tensor(40)), net(tensor(40)))


PROGRAM = """
import sys, torch
import MinkowskiEngine as ME
import MinkowskiEngine.MinkowskiFunctional as MEF
import MinkowskiEngine.MinkowskiOps as me
from MinkowskiEngine.MinkowskiPooling import MinkowskiAvgPooling
from MinkowskiEngine.modules.resnet_block import BasicBlock
from MinkowskiEngineBackend._C import RegionType
from MinkowskiOps import to_sparse

torch.distributed.init_process_group("gloo", f"file://{sys.argv[1]}", rank=0, world_size=1)
net = BasicBlock(4, 4, dimension=2)
net.unused = ME.MinkowskiLinear(1, 1)
parallel = torch.nn.parallel.DistributedDataParallel(net, find_unused_parameters=True)
for _ in range(3):
    net.zero_grad()
    MEF.relu(parallel(to_sparse(torch.randn(2, 4, 5, 5)))).F.sum().backward()
assert net.conv1.kernel.grad.any() and me.cat is ME.cat and isinstance(ME.MinkowskiNetwork, type)
"""


def test_a_program_runs_unchanged_under_ddp(tmp_path):
    (script := tmp_path / "train.py").write_text(PROGRAM)
    launcher = "-m", "spconv_gs.compat", "--install", "MinkowskiEngine", "--optimize"
    printed = finish(*launcher, script, tmp_path / "store", log=tmp_path / "log")
    assert printed.splitlines() == ["spconv_gs: optimizing BasicBlock in place"]
