"""Lookups, unions and coarsening, against dictionaries of sites and dense tensors."""

import collections
from fractions import Fraction

import pytest
import torch

import spconv_gs as sg
from helpers import DEVICE, assert_close, cloud, sparse
from spconv_gs.voxelization import corner_rows


def sites(coords, factor=(1, 1)):
    return [(n, x // factor[0], y // factor[1]) for n, x, y in coords.tolist()]


def first_rows(coords):
    return {site: row for row, site in reversed(list(enumerate(sites(coords))))}


def doubles(rows, channels=2, shape=None, **options):
    return sparse(cloud(rows, (6, 5), **options), channels, torch.float64, shape=shape)


def has_right_gradients(function, *tensors):
    def on_features(*features):
        return function(*map(sg.SparseTensor.with_features, tensors, features)).features

    leaves = [x.features for x in tensors]
    return torch.autograd.gradcheck(on_features, leaves, fast_mode=True, check_forward_ad=True)


@pytest.mark.parametrize("factor", [(1, 1), (2, 3)])
def test_lookup_isin_and_take(backend, factor):
    x = sparse(cloud(25, (6, 5), shift=-3, duplicates=5), 2)
    queries = sparse(cloud(60, (12, 9), batch=3, shift=-6, duplicates=9, seed=1).long(), 1)
    want = [first_rows(x.coords).get(site, -1) for site in sites(queries.coords, factor)]
    assert min(want) == -1 and len(set(want)) > 3
    assert sg.lookup(x, queries, factor).tolist() == want
    assert sg.isin(queries.coords, x, factor).tolist() == [row >= 0 for row in want]
    y = sg.take(x, queries, factor)
    assert y._grid is queries._grid
    assert y.features.tolist() == [x.features[row].tolist() if row >= 0 else [0, 0] for row in want]


def test_take_has_right_gradients_and_keeps_a_nan_to_its_voxel():
    x, queries = doubles(25, duplicates=5), cloud(40, (12, 9), batch=3, duplicates=9, seed=1)
    assert has_right_gradients(lambda x: sg.take(x, queries, 2), x)
    y = sg.take(x.with_features(x.features * torch.nan), queries)
    assert torch.equal(y.features[:, 0].isnan(), sg.isin(queries, x)) and y.batch_size == 3


def test_corners(backend):
    x, corners = sparse(cloud(25, (6, 5), shift=-3, duplicates=5), 1), cloud(20, (7, 6), shift=-4, seed=1)
    rows = first_rows(x.coords)
    want = [[rows.get((n, a + i, b + j), -1) for n, a, b in corners.tolist()] for i in (0, 1) for j in (0, 1)]
    assert corner_rows(x._grid, corners).tolist() == want


def test_empty_tensors(backend):
    nothing, x = sparse(cloud(0, (6, 5)), 2), sparse(cloud(9, (6, 5)), 2)
    assert sg.lookup(nothing, x).tolist() == [-1] * 9 and sg.lookup(x, nothing).shape == (0,)
    assert sg.take(nothing, x).features.tolist() == [[0, 0]] * 9
    assert [len(sg.coarsen(nothing, 4, reduce)) for reduce in ("mean", "max", "first")] == [0] * 3
    assert torch.equal(sg.cat([nothing, x], union=True).features[:, 2:], x.features)
    sg.take(x, nothing).features.sum().backward()
    assert not x.features.grad.any()


REDUCTIONS = {
    "mean": lambda rows: rows.mean(0),
    "sum": lambda rows: rows.sum(0),
    "max": lambda rows: rows.amax(0),
    "min": lambda rows: rows.amin(0),
    "first": lambda rows: rows[0],
}


@pytest.mark.parametrize("factor", [(1, 1), (4, 6), (64, 128), (97, 101)], ids=str)
@pytest.mark.parametrize("reduce", REDUCTIONS)
def test_coarsen(factor, reduce):
    x, groups = doubles(40, shift=-3, duplicates=6), collections.defaultdict(list)
    for row, site in enumerate(sites(x.coords, factor)):
        groups[site].append(row)
    y = sg.coarsen(x, factor, reduce)
    want = torch.stack([REDUCTIONS[reduce](x.features[rows]) for rows in groups.values()])
    assert sites(y.coords) == list(groups) and y.stride == factor
    upstream = torch.randn_like(want)
    for got, right in [
        (y.features, want),
        [torch.autograd.grad(f, x.features, upstream)[0] for f in (y.features, want)],
    ]:
        assert_close(got, right, 1e-12)


def test_coarsening_keeps_the_edge_of_a_bounded_grid_and_shares_a_networks_levels(backend):
    x = sparse(cloud(70, (7, 5)), 1, shape=(7, 5))
    y = sg.coarsen(x.with_features(torch.ones(70, 1, dtype=torch.uint8, device=DEVICE) * 100), 4, "sum")
    assert y.shape == (2, 2) and y.features.sum() == 7000
    x, halve = sparse(x.coords, 1), sg.nn.MaxPool2d(2)
    assert sg.coarsen(x, 4)._grid.level is halve(halve(x))._grid.level


def test_strides():
    x, down, up = sparse(cloud(20, (6, 5)), 1), sg.nn.AvgPool2d((2, 3)), sg.nn.ConvTranspose2d(1, 1, 2, 2).to(DEVICE)
    y = down(x)
    assert (x.stride, y.stride, y[:3].stride, down(x, onto=y.coords).stride) == ((1, 1), (2, 3), (2, 3), (2, 3))
    assert up(y).stride == (1, Fraction(3, 2)) and sg.nn.Unpool2d((2, 3))(y).stride == (1, 1)
    assert sg.take(y, y.coords[:2]).stride == (2, 3)
    assert sg.isin(x, y, y.stride).all()
    with pytest.raises(
        ValueError, match="a lookup needs voxels of one size, but strides have made them 1 x 1 and 2 x 3"
    ):
        sg.isin(y, x)
    with pytest.raises(ValueError, match=r"differ by the factor \(2, 2\)"):
        sg.lookup(y, x, 2)


@pytest.mark.parametrize("duplicates", [0, 2])
def test_a_union_is_the_dense_join(duplicates):
    tensors = [doubles(15, channels, (6, 5), duplicates=duplicates, seed=channels) for channels in (1, 2, 3)]
    y = sg.cat(tensors, union=True)
    assert_close(y.dense(), torch.cat([x.dense() for x in tensors], 1), 1e-15)
    assert sites(y.coords) == list(dict.fromkeys(site for x in tensors for site in sites(x.coords)))
    assert len({x._grid for x in sg.union(tensors)}) == 1
    assert has_right_gradients(lambda *tensors: sg.cat(tensors, union=True), *tensors)


def test_cat_products_and_residuals_match_rows_in_any_order(backend):
    x, order = sparse(cloud(20, (6, 5), shift=-2), 2), torch.randperm(20, device=DEVICE)
    y = sg.SparseTensor(2 * x.features[order], x.coords[order])
    joined = sg.cat([x, y])
    assert torch.equal(joined.coords, x.coords) and torch.equal(
        joined.features, torch.cat([x.features, 2 * x.features], 1)
    )
    assert torch.equal((x * y).features, 2 * x.features**2)
    assert torch.equal(torch.autograd.grad(joined.features.sum(), x.features)[0], torch.full_like(x.features, 3))
    with pytest.raises(ValueError, match=r"cat without union=True needs the same voxels.*\(20 and 20 rows\)"):
        sg.cat([x, sparse(cloud(20, (6, 5), seed=1), 2)])


def test_a_residual_in_another_order_and_a_wider_shape():
    x, order = sparse(cloud(20, (6, 5)), 2, shape=6), torch.randperm(20, device=DEVICE)
    residual = sg.SparseTensor(x.features[order], x.coords[order], 9)
    y = sg.nn.FusedBlock(torch.nn.Identity(), torch.nn.Identity())(x, residual)
    assert torch.equal(y.coords, x.coords) and torch.equal(y.features, 2 * x.features) and y.shape == (9, 9)


def test_bad_arguments():
    x = sparse(cloud(9, (6, 5)), 1)
    with pytest.raises(TypeError, match="coords must be integers"):
        sg.lookup(x, x.coords.float())
    with pytest.raises(ValueError, match="equal numbers of axes, got 2 and 3"):
        sg.lookup(x, cloud(3))
    with pytest.raises(TypeError, match="isin, as its second argument, takes a SparseTensor"):
        sg.isin(x, x.coords)
    with pytest.raises(TypeError, match="factor must be an integer"):
        sg.coarsen(x, Fraction(1, 2))
    with pytest.raises(ValueError, match="reduce must be one of"):
        sg.coarsen(x, 2, "median")
    with pytest.raises(TypeError, match="takes a list of SparseTensors"):
        sg.cat(x)
