"""Sums that are long or large, and maps that are nearly empty."""

import time

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode

import spconv_gs as sg
import spconv_gs.compat.pytorch as spconv
from helpers import DEVICE, TOLERANCE, assert_close, cloud, sparse
from kernel_maps import map_tables
from kernel_maps.geometry import Geometry
from kernel_maps.map_tables import MapTables
from kernel_maps.sorted_sites import SortedSites
from kernel_maps.table import SegmentTable
from spconv_gs import backends
from spconv_gs.autograd.pool import MaxPool, SumPool
from spconv_gs.backends.gpu_maps.hashed_sites import HashedSites

on_a_cpu = pytest.mark.parametrize("name", ["cpu", "reference"])


def line(rows):
    return torch.nn.functional.pad(torch.arange(rows)[:, None], (1, 0))


@on_a_cpu
@pytest.mark.parametrize("groups", [1, 2])
def test_the_weight_gradient_of_a_million_pairs(name, groups):
    layer = sg.nn.SubMConv1d(2, 2, 1, groups=groups)
    with sg.use_backend(name):
        layer(sg.SparseTensor(torch.full((10**6, 2), 0.1), line(10**6))).features.sum().backward()
    assert_close(layer.weight.grad, torch.full_like(layer.weight, 1e5), 3e-5)


def test_the_sum_of_many_duplicates():
    x = sg.SparseTensor(torch.full((300_000, 1), 0.1), torch.zeros(300_000, 2).int(), 2).to(DEVICE)
    for total in (x.dense()[0, :, :1], sg.nn.SumPool1d(2)(x).features, (x + x.prune(x.features[:, 0] < 0)).features):
        assert total.item() == pytest.approx(3e4, 1e-6)


def large_duplicates(dtype):
    coords = torch.tensor([[0, 0], [0, 0], [0, 1], [0, 4], [0, 4], [0, 4], [0, 8]], device=DEVICE)
    features = torch.tensor([4e4, 4e4, 0.5, -6e4, -6e4, -3e4, 0.01], device=DEVICE)[:, None].expand(-1, 8)
    return sg.SparseTensor(features.half().to(dtype).requires_grad_(), coords)


@pytest.mark.parametrize(
    ("kind", "options"),
    [("Conv1d", {}), ("Conv1d", {"bias": False}), ("Conv1d", {"groups": 8}), ("ConvTranspose1d", {})],
    ids=str,
)
def test_fp16_duplicates_whose_sum_overflows(engine, kind, options):
    def run(dtype):
        x = large_duplicates(dtype)
        y = layer.to(dtype)(x).features
        return y, torch.autograd.grad(y, layer.weight, torch.full_like(y, 2**-4))[0]

    layer = getattr(sg.nn, kind)(8, 8, 2, 2, **options).to(DEVICE)
    torch.nn.init.uniform_(layer.weight, 0.01, 0.03)
    found = run(torch.float16)
    with sg.use_backend("reference"):
        for got, want in zip(found, run(torch.float64), strict=True):
            torch.testing.assert_close(got.double(), want, rtol=2e-3, atol=1e-4)


@pytest.mark.filterwarnings("ignore:overflow encountered")
def test_fp16_duplicates_in_gradients_means_and_blends(backend):
    x, layer = large_duplicates(torch.float16), sg.nn.SubMConv1d(8, 8, 3, bias=False).to(DEVICE).half()
    torch.nn.init.constant_(layer.weight, 1 / 64)
    (gradient,) = torch.autograd.grad(layer(x).features, x.features, x.features.detach())
    assert gradient[:3, 0].tolist() == [5000, 5000, 10_000]
    assert sg.nn.AvgPool1d(2)(x).features[0, 0] == 4e4
    assert sg.devoxelize(x, torch.ones(1, 1, device=DEVICE), 1.0, mode="trilinear")[0, 0] == 4e4


def test_a_nan_among_fp16_duplicates_stays_in_its_window():
    x = large_duplicates(torch.float16)
    x = x.with_features(x.features.detach().index_fill(0, torch.tensor([3], device=DEVICE), torch.nan))
    layer = spconv.SparseConv1d(8, 8, 2, 2, groups=8, bias=False).to(DEVICE).half()
    torch.nn.init.constant_(layer.weight, 0.125)
    y = layer(spconv.SparseConvTensor(x.features, x.coords, [10], 1)).features[:, 0]
    assert y[0] == 10_000 and y.isnan().tolist() == [False, True, False]


def test_a_large_dilation_takes_no_longer():
    def seconds(dilation):
        x, layer = sg.SparseTensor(torch.ones(rows, 1), line(rows)), sg.nn.SubMConv1d(1, 1, 3, dilation=dilation)
        torch.nn.init.ones_(layer.weight)
        start = time.thread_time()
        assert (layer(x).features - layer.bias).round().sum() == 3 * rows - 2 * dilation
        return time.thread_time() - start

    rows = 100_000
    assert seconds(1) * 10 + 0.5 > seconds(rows // 2)


class Largest(TorchDispatchMode):
    """Notes the most bytes that any new tensor has, and which operations ran."""

    def __init__(self):
        super().__init__()
        self.nbytes, self.names = 0, set()

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        result = func(*args, **(kwargs or {}))
        self.nbytes = max(self.nbytes, result.nbytes if isinstance(result, torch.Tensor) else 0)
        self.names.add(func.overloadpacket.__name__)
        return result


@pytest.mark.parametrize("kind", ["Avg", "Max"])
@pytest.mark.parametrize(("size", "stride"), [(16, 16), (32, 16)])
def test_large_pools_take_memory_in_proportion_to_their_pairs(backend, kind, size, stride):
    def run(dtype):
        x = sg.SparseTensor(features.to(dtype).requires_grad_(), coords)
        y = sg.nn.Unpool2d(size, stride)(getattr(sg.nn, f"{kind}Pool2d")(size, stride)(x)).features
        return y, torch.autograd.grad(y, x.features, x.features.detach())[0]

    coords, features = cloud(700, (200, 200), 1, duplicates=20), torch.randn(720, 2, device=DEVICE)
    with Largest() as largest:
        found = run(torch.float32)
    assert largest.nbytes < 160 * len(coords) * (size // stride) ** 2
    with sg.use_backend("reference"):
        for got, want in zip(found, run(torch.float64), strict=True):
            assert_close(got, want, TOLERANCE[torch.float32])


@pytest.mark.skipif(DEVICE.type == "npu", reason="it has no hash tables")
@pytest.mark.parametrize(
    "window", [((5, 4), (3, 4), (2, 0), 1), (4, (6, 5), 1, (4, 3)), ((3, 5), (2, 3), 0, (2, 1), 0, True)], ids=str
)
@pytest.mark.parametrize("duplicates", [0, 9])
def test_listed_windows_are_the_same_map_and_give_the_same_bits(monkeypatch, window, duplicates):
    monkeypatch.setattr(map_tables, "_MOSTLY_EMPTY", 1)
    coords, geometry = cloud(60, (14, 14), shift=-6, duplicates=duplicates), Geometry.of("regular", 2, *window)
    listed, dense = (
        MapTables.generate(kind.index(coords, None, None), geometry, None) for kind in (HashedSites, SortedSites)
    )
    for reverse in (False, True):
        with Largest() as seen:
            table = listed.windows(reverse).table
        assert duplicates or not seen.names & {"nonzero", "_local_scalar_dense", "repeat_interleave"}
        assert type(table) is SegmentTable and torch.equal(table.entries, dense.gather(reverse).table.entries)

    (ahead := MapTables(listed.inputs, listed.outputs, geometry)).build_like(listed)
    assert len(ahead._segments) == 2 and listed.windows(True).table is table

    def results(tables):
        triton, x = backends.resolve("triton", DEVICE, torch.float32), features.clone().requires_grad_()
        pools = [SumPool(triton, tables, False, True), MaxPool(triton, tables, False), MaxPool(triton, tables, True)]
        return [each for y in (pool(x) for pool in pools) for each in (y, *torch.autograd.grad(y, x, y.detach() / 3))]

    features = torch.randn(len(coords), 3, device=DEVICE).mul(2).round() / 3  # It has ties.
    assert all(map(torch.equal, results(listed), results(dense)))


@on_a_cpu
def test_a_duplicate_row_needs_no_table(name):
    x, layer = sparse(cloud(300, (40, 40, 40), duplicates=1).cpu(), 1), sg.nn.SubMConv3d(1, 1, 7)
    with sg.use_backend(name), Largest() as largest:
        layer(x).features.sum().backward()
    assert largest.nbytes < 7**3 * 300


@pytest.mark.parametrize("wrap", [lambda norm: norm, torch.nn.Sequential, lambda _: spconv.SparseBatchNorm(2)])
def test_compat_batch_norms_far_from_zero(wrap):
    x = spconv.SparseConvTensor(5.4e6 + 30 * torch.randn(10_000, 2), line(10_000), [10_000], 1)
    y = spconv.SparseSequential(wrap(torch.nn.BatchNorm1d(2)))(x).features
    assert y.std().item() == pytest.approx(1, 1e-2)
