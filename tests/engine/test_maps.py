"""Kernel maps against SciPy, and the hashed builder against the sorted one."""

import subprocess
import sys

import numpy as np
import pytest
import torch
from hypothesis import given, settings

import kernel_maps
import oracle
import spconv_gs as sg
from helpers import DEVICE, TOLERANCE, assert_close, cases, cloud, make_layer, sparse
from kernel_maps.geometry import Geometry
from kernel_maps.map_tables import MapTables
from kernel_maps.sorted_sites import SortedSites
from oracle import cube
from spconv_gs import backends
from spconv_gs.backends.cpu.sites import NativeSites
from spconv_gs.backends.gpu_maps.hashed_sites import HashedSites
from spconv_gs.backends.gpu_maps.levels import Levels
from spconv_gs.backends.jit.launch import Launcher


def pairs_of(kernel_map):
    """(output, input) for each offset, in the map's own order."""
    pairs = (kernel_map.pairs(k) for k in range(kernel_map.num_offsets))
    return [list(zip(out_rows.tolist(), in_rows.tolist(), strict=True)) for in_rows, out_rows in pairs]


@pytest.mark.parametrize("transposed", [False, True])
@settings(max_examples=80)
@given(case=cases())
def test_resampling_pairs(transposed, case):
    coords, window, shape = case
    found = kernel_maps.build(coords, *window, transposed=transposed, shape=shape)
    out = found.out_coords
    assert out.dtype == coords.dtype and out.device == coords.device
    assert sorted(map(tuple, out.tolist())) == sorted(oracle.sites(coords, window, transposed, shape))
    if not len(out):
        assert not any(pairs_of(found))
        return
    fine_coarse = oracle.pairs(out, coords, window) if transposed else oracle.pairs(coords, out, window)
    want = [sorted(pair if transposed else pair[::-1] for pair in pairs) for pairs in fine_coarse]
    assert pairs_of(found) == want
    assert pairs_of(found.inverse()) == [sorted(pair[::-1] for pair in pairs) for pairs in want]
    assert torch.equal(found.inverse().out_coords, coords)
    first_reached = [
        min((row, k) for k, pairs in enumerate(want) for o, row in pairs if o == site)
        for site in range(min(len(out), 20))
    ]
    assert first_reached == sorted(first_reached)


@settings(max_examples=80)
@given(case=cases())
def test_submanifold_pairs(case):
    coords, window = case.coords, case.window.centred()
    found = kernel_maps.build(coords, window.size, dilation=window.dilation, submanifold=True)
    first = oracle.first_rows(coords).tolist()
    want = [sorted((o, row) for row, o in pairs if first[row] == row) for pairs in oracle.pairs(coords, coords, window)]
    want[window.taps.index(tuple((k - 1) // 2 for k in window.size))] = [(row, row) for row in range(len(coords))]
    assert pairs_of(found) == want
    assert torch.equal(found.out_coords, coords)


def test_to_scipy_holds_each_offset_plus_one():
    coords = torch.tensor([[0, 0, 0], [0, 0, 1], [0, 1, 1], [1, 0, 0]], device=DEVICE)
    matrix = kernel_maps.build(coords, 3, submanifold=True).to_scipy()
    assert np.array_equal(matrix.toarray(), [[5, 6, 9, 0], [4, 5, 8, 0], [1, 2, 5, 0], [0, 0, 0, 5]])
    assert np.array_equal(kernel_maps.build(coords, 2, 2).to_scipy().toarray(), [[1, 2, 4, 0], [0, 0, 0, 1]])
    assert kernel_maps.build(coords[:0], 2, 2).to_scipy().shape == (0, 0)


def assert_builders_agree(coords, geometry, shape=None, builder=HashedSites):
    built = [
        MapTables.generate(kind.index(coords, shape, None), geometry, geometry.output_shape(shape))
        for kind in (SortedSites, builder)
    ]
    assert torch.equal(built[0].outputs.coords, built[1].outputs.coords)
    for reverse in (False, True):
        want, got = (tables.gather(reverse).table for tables in built)
        assert torch.equal(got.counts(torch.int64), want.counts(torch.int64))
        assert torch.equal(*(torch.cat(list(map(torch.stack, table.pairs)), 1) for table in (got, want)))
        assert torch.equal(got.entries, want.entries)


@pytest.mark.parametrize("kind", ["regular", "transposed"])
@settings(max_examples=10)
@given(case=cases())
def test_builders_agree_on_any_geometry(kind, case):
    assert_builders_agree(case.coords, Geometry.of(kind, len(case.window.size), *case.window), case.shape)


@pytest.mark.parametrize("window", [("submanifold", 2, 3), ("regular", 2, 3, 2, 1), ("transposed", 2, 2, 2)], ids=str)
def test_builders_agree_on_a_crowded_table(window):
    rows, side = (340_000, 700) if DEVICE.type == "cuda" else (2400, 60)
    assert_builders_agree(cloud(rows, (side, side), shift=-30, duplicates=300), Geometry.of(*window))


@pytest.mark.parametrize("kind", ["submanifold", "regular", "transposed"])
@settings(max_examples=150)
@given(case=cases())
def test_the_cpu_builder_agrees_on_any_geometry(kind, case):
    window = case.window.centred() if kind == "submanifold" else case.window
    assert_builders_agree(case.coords.cpu(), Geometry.of(kind, len(window.size), *window), case.shape, NativeSites)


@pytest.mark.parametrize("kind", ["submanifold", "regular", "transposed"])
@pytest.mark.parametrize(("size", "dilation"), [((3, 5), 1), ((1, 71), 1), ((2, 5), (1, 23))], ids=str)
@pytest.mark.parametrize("duplicates", [0, 50])
def test_the_cpu_builder_agrees_on_long_lines(kind, size, dilation, duplicates):
    geometry = Geometry.of(kind, 2, size, 1 if kind == "submanifold" else 3, dilation=dilation)
    assert_builders_agree(cloud(3000, (20, 301), shift=-9, duplicates=duplicates).cpu(), geometry, None, NativeSites)


@pytest.mark.parametrize("far", [0, 2**28], ids=["keys_and_rows_in_64_bits", "in_128_bits"])
@pytest.mark.parametrize("ordered", [False, True])
def test_the_cpu_builder_agrees_across_tasks(far, ordered):
    coords = cloud(20_000, (150, 200)).cpu()
    coords[::3, 1:] += far
    coords = coords.unique(dim=0) if ordered else coords
    for geometry in (Geometry.of("submanifold", 2, 3), Geometry.of("regular", 2, 3, 2, 1)):
        assert_builders_agree(coords, geometry, None, NativeSites)


def u_net_maps(builder, coords, shape, depth=3):
    """Every table of a U-Net, and each level's coordinates."""
    axes, found = coords.shape[1] - 1, []
    sites = builder.index(coords, shape, None)
    for _ in range(depth):
        same = MapTables.generate(sites, Geometry.of("submanifold", axes, 3), shape)
        shape = (down := Geometry.of("regular", axes, 2, 2)).output_shape(shape)
        halved = MapTables.generate(sites, down, shape)
        sites = halved.outputs
        found += [tables.gather(reverse).table.entries for tables in (same, halved) for reverse in (False, True)]
        found.append(sites.coords)
    return found


@pytest.mark.parametrize(
    ("coords", "shape"),
    [
        (cloud(700, (43, 37)), (43, 37)),
        (cloud(300, (9, 9, 9), shift=-5, duplicates=20).long(), None),
        (cloud(3, (1,), batch=3, shift=14), (15,)),
        (cloud(0), None),
    ],
    ids=["odd shape", "negative with duplicates", "dropped by the stride", "empty"],
)
def test_predicted_maps_equal_those_built_one_by_one(coords, shape):
    want = u_net_maps(SortedSites, coords, shape)
    # The first two teach the prediction; the last two need more, and less, than it predicts.
    for depth in (2, 2, 2, 3, 1):
        got = u_net_maps(HashedSites, coords, shape, depth)
        assert all(torch.equal(*pair) for pair in zip(got, want[: len(got)], strict=True))


def test_a_predicted_u_net_takes_one_read_back_and_few_launches(monkeypatch):
    net, x = sg.models.MinkUNet(4, 2, "14"), sparse(cloud(150, (40, 40, 9)), 4)
    names, launch, read = [], Launcher.__call__, Levels.read

    def record(self, *arguments):
        if not self.function.fn.__module__.endswith(("conv_kernels", "norm_kernels")):
            names.append(self.function.fn.__name__)
            launch(self, *arguments)

    monkeypatch.setattr(Launcher, "__call__", record)
    monkeypatch.setattr(Levels, "read", lambda levels: names.append("read") or read(levels))
    with sg.use_backend("triton"), torch.no_grad():
        for _ in range(3):
            names.clear()
            net.to(DEVICE).eval()(sg.SparseTensor(x.features, x.coords))
    # The passes of a sort grow with the rows.
    assert names.count("read") == 1 and len(names) - names.count("_merge_runs") <= 16, names


def test_a_predicted_network_gives_the_same_bits():
    kinds = ["SubMConv", "Conv", "SubMConv", "Conv", "SubMConv", "InverseConv", "InverseConv", "SubMConv"]
    layers = (make_layer(kind, 16, 16, cube(3 if kind == "SubMConv" else 2, 2, ndim=2)) for kind in kinds)
    net, x, results = torch.nn.Sequential(*layers), sparse(cloud(200, (24, 24)), 16), []
    with sg.use_backend("triton"):
        for _ in range(3):
            y = net(sg.SparseTensor(x.features, x.coords)).features
            results.append([y, *torch.autograd.grad(y, [x.features, *net.parameters()], y.detach())])
    assert all(torch.equal(*pair) for pair in zip(results[0], results[2], strict=True))


def test_maps_are_built_once_and_reused_on_the_way_up(backend, monkeypatch):
    calls = []
    builder = backends.choose(DEVICE, torch.float32).sites
    for name in ("search", "generate"):
        method = getattr(builder, name)
        monkeypatch.setattr(
            builder, name, lambda *a, name=name, method=method, **k: calls.append(name) or method(*a, **k)
        )
    kinds = ["SubMConv", "SubMConv", "Conv", "SubMConv", "InverseConv", "SubMConv"]
    net = torch.nn.Sequential(*(make_layer(k, 4, 4, cube(3 if k == "SubMConv" else 2, 2, ndim=1)) for k in kinds))
    x = sparse(cloud(30, (30,)), 4)
    for _ in range(2):
        net(x).features.sum().backward()
        # One table for each level, and one each way between them.
        assert sorted(calls) == ["generate", *["search"] * 4]


FAR_APART = {
    "4096^3, batch 64": [[0, 0, 5, 5], [0, 256, 5, 6], [63, 4095, 4095, 4095], [63, 4095, 4095, 4094], [32, 0, 5, 5]],
    "2048^3": [[0, 7, 7, 7], [4, 7, 7, 7], [4, 2047, 2047, 2047], [0, 0, 0, 0]],
    "20 km strip at 5 cm in UTM": [
        [0, 16_000_000, 199_600_000, -2000],
        [0, 16_020_000, 200_000_000, 170_000],
        [0, 16_020_000, 199_999_999, 170_000],
    ],
    "int32's ends": [[0, 2**31 - 1, 0, 0], [0, -(2**31), 0, 0], [0, 2**31 - 2, 0, 1]],
    "beyond int32": [[0, 2**50, -(2**45), 3], [0, 2**50 + 1, -(2**45), 3], [0, 2**50 + 2**32, -(2**45), 3]],
}


@pytest.mark.parametrize("name", FAR_APART)
def test_large_grids_keep_voxels_apart(backend, name):
    sites = FAR_APART[name]
    coords = torch.tensor(sites, device=DEVICE)
    x = sg.SparseTensor(torch.eye(len(sites), device=DEVICE), coords if name == "beyond int32" else coords.int())
    layer = make_layer("SubMConv", len(sites), len(sites), cube(3), bias=False)
    layer.weight.data = torch.eye(len(sites), device=DEVICE)[:, None, None, None].repeat(1, 3, 3, 3, 1)
    near = [[a[0] == b[0] and max(abs(p - q) for p, q in zip(a, b, strict=True)) <= 1 for b in sites] for a in sites]
    assert layer(x).features.bool().tolist() == near
    halved = make_layer("Conv", len(sites), 4, cube(2, 2))(x).coords.tolist()
    assert list(map(tuple, halved)) == list(dict.fromkeys((b, *(v // 2 for v in rest)) for b, *rest in sites))
    doubled = make_layer("ConvTranspose", len(sites), 4, cube(2, 2))(x).coords[::8].tolist()
    assert doubled == [[b, *(v * 2 for v in rest)] for b, *rest in sites]


@pytest.mark.parametrize("backend", ["auto", "triton"])
def test_a_real_scan_matches_the_reference(data, backend):
    points = torch.from_numpy(np.load(data / "scans/kitti.npz")["xyz"])[
        : 500 if (DEVICE.type, backend) == ("cpu", "triton") else None
    ]
    x, _ = sg.voxelize(points.to(DEVICE), torch.randn(len(points), 16, device=DEVICE), 0.05)
    layer, results = make_layer("SubMConv", 16, 16, cube(3)), []
    for name in (backend, "reference"):
        with sg.use_backend(name):
            results.append(layer(sg.SparseTensor(x.features, x.coords)).features)
    assert_close(*results, TOLERANCE[torch.float32])


def test_kernel_maps_stands_alone():
    code = "import sys, kernel_maps; sys.exit(any(name in sys.modules for name in ('spconv_gs', 'scipy')))"
    assert subprocess.run([sys.executable, "-c", code], check=False).returncode == 0


def test_a_floored_layer_keeps_its_own_shape_when_a_halving_is_predicted():
    coords = torch.tensor([[0, 4], [0, 1]], device=DEVICE)
    halve, floored = (sg.nn.Conv1d(4, 4, *window, floor=True).to(DEVICE) for window in ((2, 2), (3, 2, 1)))
    with sg.use_backend("triton"):
        for layer, sites in [(halve, [0])] * 2 + [(floored, [2, 0])] * 3:
            assert layer(sparse(coords, 4, shape=5)).coords[:, 1].tolist() == sites


def test_maps_built_ahead_leave_nothing_to_build(backend, monkeypatch):
    kinds = ["SubMConv", "Conv", "SubMConv", "InverseConv"]
    net = torch.nn.Sequential(*(make_layer(k, 16, 16, cube(3 if k == "SubMConv" else 2, 2, ndim=2)) for k in kinds))
    earlier, x = (sparse(cloud(rows, (20, 20), seed=rows), 16) for rows in (50, 60))
    net(earlier).features.sum().backward()
    want = net(sg.SparseTensor(x.features, x.coords)).features
    if DEVICE.type == "cuda":
        torch.cuda.synchronize()
    with torch.cuda.stream(torch.cuda.Stream() if DEVICE.type == "cuda" else None):
        assert sg.build_maps(x, like=earlier) is x
    for builder in (SortedSites, NativeSites, HashedSites):
        for name in ("index", "search", "generate"):
            monkeypatch.setattr(builder, name, None)
    monkeypatch.setattr("spconv_gs.backends.gpu_maps.tiles.TableBatch.tiles", None)
    monkeypatch.setattr("spconv_gs.backends.gpu_maps.pairs._compact", None)
    got = net(x).features
    got.sum().backward()
    assert torch.equal(got, want)
