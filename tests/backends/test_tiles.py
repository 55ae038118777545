"""How a GPU stores its maps: the order of rows in tiles, which decides the padding, and the memory that they take."""

import functools
import math
import operator
import weakref
from types import SimpleNamespace

import pytest
import torch

import oracle
import spconv_gs as sg
from hardware import pretending
from helpers import DEVICE, assert_close, cloud, make_layer, sparse
from kernel_maps.geometry import Geometry
from kernel_maps.table import ROW_ALIGNMENT, Table
from spconv_gs import backends
from spconv_gs.backends import vendors
from spconv_gs.backends.base import Problem
from spconv_gs.backends.gpu_maps import sorting, tiles
from spconv_gs.backends.gpu_maps.hashed_sites import HashedSites
from spconv_gs.backends.gpu_maps.merge_sort import merged
from spconv_gs.backends.gpu_maps.pairs import pairs_of
from spconv_gs.backends.gpu_maps.running_sums import accumulate
from spconv_gs.backends.gpu_maps.sort_order import key_groups
from spconv_gs.backends.gpu_maps.static_maps import StaticMaps


@pytest.mark.parametrize("size", [(1,), (28,), (1, 3), (2, 2, 2), (3, 3, 3), (2, 2, 7), (5, 5, 5), (3, 3, 3, 3)])
def test_the_key_fits_and_only_the_centre_may_be_left_out(size):
    offsets, bits = math.prod(size), tiles.MASK_BITS.value
    bundle = tiles.bundle_size(offsets)
    groups, every = key_groups(size, bundle, bits), 2 ** math.ceil(offsets / bundle) - 1
    assert len(groups) <= bits and all(groups)
    assert every ^ functools.reduce(operator.or_, groups) in (0, 1 << offsets // 2 // bundle)


@pytest.mark.parametrize("axes", [(0, 1, 2), (2, 1, 0)])
def test_tiles_on_thinly_sampled_walls_hold_little_padding(axes):
    """Without the sides in the key, they multiply over 2.5 times the useful rows."""
    u, v = torch.rand(2, 3, 1500, generator=torch.Generator().manual_seed(0)) * 48
    walls = [torch.stack([u[n], v[n], 60 + 0.2 * u[n]]).roll(n, 0) for n in range(3)]
    points = torch.cat(walls, 1)[list(axes)].T.to(DEVICE)
    grid = sg.voxelize(points, points, 1.0)[0]._grid
    triton = backends.resolve("triton", DEVICE, torch.float16)
    table = grid.convolved(Geometry.of("submanifold", 3, 3), triton)[0].gather(False).table
    used = tiles.tiles_of(table)[0].entries.view(27, -1, ROW_ALIGNMENT) >= 0
    assert used.any(2).sum() * ROW_ALIGNMENT / used.sum() < 2.35


def schedule_of(table, rows):
    """For the tiles of so many rows, in their turn: their numbers, and which offsets their masks and entries name."""
    (entries, _, schedule, _), first = tiles.tiles_of(table)
    count = table.pitch // rows
    turns = schedule[6 * first + (rows == 128) * 4 * count :][: 2 * count].view(count, 2).long()
    used = entries[first * 128 * table.offsets :][: table.offsets * table.pitch].view(-1, count, rows).ge(0).any(2)
    masks = (used.long() << torch.arange(table.offsets, device=DEVICE)[:, None]).sum(0)
    assert torch.equal(turns[:, 0].sort().values, torch.arange(count, device=DEVICE))
    assert torch.equal(turns[:, 1], masks[turns[:, 0]])
    return turns[:, 0], used.sum(0)[turns[:, 0]]


@pytest.mark.parametrize("rows", [64, 128])
def test_the_heaviest_tiles_go_first(rows):
    weights = schedule_of(sorted_table(cloud(900, (36, 36)))[0], rows)[1]
    assert bool((weights.diff() <= 0).all()) and weights[0] > weights[-1]


@pytest.mark.parametrize(("axes", "size", "stride"), [(3, 2, 2), (1, 2, 3), (1, 5, 5)])
def test_rows_with_one_source_are_grouped_by_offset(axes, size, stride):
    fine = HashedSites.index(cloud(4500, (round(8000 ** (1 / axes)),) * axes), None, None)
    geometry = Geometry.of("regular", axes, size, stride)
    table = fine.generate(geometry, None).search(fine, geometry, False)
    entries, (arranged, order, _, _) = table.stored()[0].clone(), tiles.tiles_of(table)[0]
    groups = torch.where((entries >= 0).any(0), entries.argmax(0), 7)
    windows = torch.arange(table.pitch, device=DEVICE) // 4096
    assert torch.equal(order.long(), (8 * windows + groups).argsort(stable=True))
    assert torch.equal(arranged.view_as(entries), entries[:, order])
    assert schedule_of(table, 64)[1].sum() <= table.pitch // 64 + 2 * 7


@pytest.mark.parametrize(
    ("size", "dilation"), [((3, 3, 3), 1), ((5, 3), 2), ((3, 1), 1), ((1, 3), 1), ((2, 3), 1)], ids=str
)
def test_a_graph_that_searches_half_a_window_gets_the_whole_table(size, dilation):
    coords, geometry = (
        cloud(200, (14, 12, 3)[: len(size)]),
        Geometry.of("submanifold", len(size), size, dilation=dilation),
    )
    maps, sites = StaticMaps([384, 256], DEVICE), HashedSites.index(coords, None, None)
    maps.describe_rows(0, 200)
    # The second pass searches both levels at once.
    for _ in range(2):
        maps.start()
        maps.index(0, torch.nn.functional.pad(coords, (0, 0, 0, 184)), 1, None, False)
        for level, eager in enumerate([sites, sites.generate(Geometry.of("regular", len(size), 2, 2), None)]):
            got = maps.tables(level, level, geometry, False, True, False).gather(False).table.entries
            assert torch.equal(got[:, : eager.rows], eager.search(eager, geometry, True).entries[:, : eager.rows])
            assert bool((got[:, eager.rows :] == -1).all())


def sorted_table(coords):
    sites = HashedSites.index(coords, None, None)
    table = sites.search(sites, Geometry.of("submanifold", 2, 3), True)
    unsorted, entries = weakref.ref(table.batch.unsorted), table.stored()[0].clone()
    tiles.tiles_of(table)
    return table, unsorted, entries


def test_a_sorted_table_keeps_one_copy_of_its_entries_and_can_restore_the_other():
    sorted_table(cloud(9, (15, 15)))  # A kernel's first launch may hold on to its arguments.
    table, unsorted, entries = sorted_table(cloud(300, (15, 15)))
    assert unsorted() is None and not torch.equal(table.stored()[0], entries)
    sources, targets, counts = pairs_of(table)
    for line, count, its_sources, its_targets in zip(entries, counts, sources, targets, strict=True):
        assert torch.equal(its_targets[:count].long(), (line >= 0).nonzero()[:, 0])
        assert torch.equal(its_sources[:count], line[line >= 0])
    assert torch.equal(table.entries, entries)


def test_entries_whose_address_was_handed_out_outlast_the_sort():
    sites = HashedSites.index(cloud(40, (9, 9)), None, None)
    table = sites.search(sites, Geometry.of("submanifold", 2, 3), True)
    unsorted, address = weakref.ref(table.batch.unsorted), tiles.address_of_entries(table)
    tiles.tiles_of(table)
    assert table.batch.unsorted is None and unsorted().data_ptr() == address


@pytest.mark.parametrize(("rows", "spacing", "slots"), [(400, 1, 2048), (200, 4, 4096), (300, 4, 8192)])
def test_a_hash_table_is_small_on_a_surface_and_grows_for_scattered_voxels(rows, spacing, slots):
    """Each of the scattered ones reaches eight sites, which nearly fill the first table, or overflow it."""
    coords = cloud(rows, (20, 20, 1), batch=1)
    coords[:, 1:] = coords[:, 1:] * spacing + 1
    found = HashedSites.index(coords, None, None).generate(Geometry.of("regular", 3, 3, 2, 1), None)
    assert sorted(map(tuple, found.coords.tolist())) == sorted(oracle.sites(coords, oracle.cube(3, 2, 1)))
    assert len(found.pyramid.levels._keys) == slots


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16][: 1 + (DEVICE.type == "cuda")], ids=str)
def test_a_light_table_between_levels_is_sorted_at_its_second_use(dtype):
    layer, x = make_layer("Conv", 16, 16, oracle.cube(3, 2, ndim=2), dtype), sparse(cloud(400, (30, 30)), 16, dtype)
    results, is_sorted = [], []
    with sg.use_backend("triton"):
        for _ in range(2):
            results.append(layer(x).features)
            table = x._grid.convolved(layer._geometry, backends.choose(DEVICE, x.dtype))[0].gather(False).table
            is_sorted.append(tiles.tiles_of in table.views)
    assert is_sorted == [False, True]
    # NumPy's products, which the interpreter uses, round a row according to its place.
    assert_close(*results, 0 if DEVICE.type == "cuda" else 2e-7)


@pytest.mark.parametrize(
    ("dtype", "offsets", "channels", "rows", "by_rows", "always"),
    [
        (torch.float16, 9, 16, 100, [None, True], True),
        (torch.float16, 8, 256, 10**6, [False, False], False),
        (torch.float16, 8, 264, 100, [None, True], True),
        (torch.float16, 1, 512, 10**6, [False, False], False),
        (torch.float16, 27, 64, 137_000, [True, True], True),
        (torch.float16, 27, 64, 136_000, [None, True], True),
        (torch.float32, 8, 64, 460_000, [True, True], False),
        (torch.float32, 8, 64, 459_000, [False, False], False),
        (torch.float32, 1, 512, 10**6, [False, False], False),
    ],
)
def test_when_a_table_is_sorted(monkeypatch, dtype, offsets, channels, rows, by_rows, always):
    def answers(rule, sources=rows + 1):
        table = Table(SimpleNamespace(shape=(offsets, rows), is_cuda=True), rows, (offsets,))
        return [rule.sorts(table, sources) for _ in range(2)]

    problem = Problem.uniform(DEVICE, dtype, offsets, 1, channels, channels)
    rule = sorting.SortRule.of(problem, by_rows=True)
    monkeypatch.setattr(sorting, "is_capturing", lambda: False)
    assert answers(rule) == by_rows and answers(rule, sources=rows) == by_rows[1:] * 2
    assert answers(sorting.SortRule.of(problem, by_rows=False)) == [always] * 2
    monkeypatch.setattr(sorting, "is_capturing", lambda: True)
    assert answers(rule) == by_rows[:1] * 2


@pytest.mark.parametrize(
    ("rows", "size", "layers"),
    [
        (150, 29, [(4, torch.float16), (16, torch.float32), (16, torch.float16)]),
        (600, 3, [(16, torch.float16), (264, torch.float16)]),
    ],
    ids=["tiles", "shares"],
)
def test_layers_with_other_launches_take_the_same_table(rows, size, layers):
    """Each leaves its arguments on the table."""
    coords = cloud(rows, (rows // 2,))
    grid, hopper = sparse(coords, 1), vendors.Target(vendors.HOPPER, "sm_90", 4)
    with pretending(hopper if DEVICE.type == "cpu" else vendors.target_of(DEVICE)._replace(processors=4)):
        for channels, dtype in layers:
            layer = make_layer("SubMConv", channels, 32, oracle.cube(size, ndim=1), dtype)
            x, results = sparse(coords, channels, dtype), []
            for name, given in (("triton", grid.with_features(x.features)), ("reference", x)):
                with sg.use_backend(name):
                    y = layer(given).features
                results.append([y, *torch.autograd.grad(y.sum(), layer.weight)])
            for got, want in zip(*results, strict=True):
                assert_close(got, want, 2e-3)


@pytest.mark.parametrize("count", [64, 128, 320, 1088, *[3 * 2**20 + 64] * (DEVICE.type == "cuda")])
def test_merging_runs_is_a_stable_sort(count):
    keys = torch.tensor([0, 1, 2, 77, 2**31 - 2], dtype=torch.int32)[torch.randint(5, (count,))].to(DEVICE)
    runs, order = keys.view(-1, 64).sort(stable=True)
    rows = order + torch.arange(0, count, 64, device=DEVICE)[:, None]
    got, want = merged(runs.flatten(), rows.flatten().int(), 64, count), keys.sort(stable=True)
    assert torch.equal(got[0], want.values) and torch.equal(got[1].long(), want.indices)


@pytest.mark.parametrize("length", [1, 1024, 2500])
def test_running_sums_carry_over_from_block_to_block(length):
    counts = torch.randint(257, (3, length), dtype=torch.int32, device=DEVICE)
    assert torch.equal(accumulate(counts.clone()).long(), counts.cumsum(1))
