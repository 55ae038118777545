"""An inverse layer on a sum leads to the same voxels, whatever the order of the terms."""

import gc
import itertools
import pickle
import weakref

import pytest
import torch

import spconv_gs as sg
import spconv_gs.compat.pytorch as spconv
from helpers import DEVICE, assert_close

POOL = sg.nn.SumPool1d(2)


def line(*sites, **bounds):
    coords = torch.tensor([(0, site) for site in sites], device=DEVICE)
    return sg.SparseTensor(coords[:, 1:] + 1.0, coords, **bounds)


def unpooled(x):
    y = sg.nn.Unpool1d(2)(x)
    return y.coords[:, 1].tolist(), y.features[:, 0].tolist()


@pytest.mark.parametrize(
    ("clouds", "sites", "values"),
    [
        ([(5, 0, 1), (5,)], [5, 0, 1], [12, 3, 3]),
        ([(5, 0), (4, 1, 7)], [0, 1, 4, 5, 7], [3, 3, 11, 11, 8]),
        ([(0, 4), (1, 5)], [0, 1, 4, 5], [3, 3, 11, 11]),
        ([(0, 4, 2), (0, 2, 4)], [0, 2, 4], [2, 6, 10]),
        ([(4, 0, 4), (4, 0)], [4, 0, 4], [15, 2, 15]),
        ([(0,), (4,), (4, 0)], [4, 0], [10, 2]),
    ],
    ids=["one holds the other", "neither does", "equal coarse voxels", "another order", "duplicates", "three"],
)
def test_an_inverse_restores_the_inputs_of_every_term(clouds, sites, values):
    for first, *others in itertools.permutations([POOL(line(*cloud)) for cloud in clouds]):
        total = sum(others, first)
        assert unpooled(total) == unpooled(pickle.loads(pickle.dumps(total))) == (sites, values)


def test_an_inverse_shares_the_maps_and_ancestry_of_a_whole_parent():
    x = POOL(line(0, 2, 3, 10))
    total = POOL(x.prune(x.coords[:, 1] == 5)) + POOL(x)
    assert sg.nn.Unpool1d(2)(total)._grid.shares_level(x._grid)
    assert unpooled(sg.nn.Unpool1d(2)(total))[0] == [0, 2, 3, 10]


@pytest.mark.parametrize("chosen", [False, True], ids=["generated", "chosen"])
def test_a_skip_and_a_transposed_layer(chosen):
    skip = POOL(line(0, 1, 5))
    up = sg.nn.ConvTranspose1d(1, 1, 2, 2).to(DEVICE)(POOL(skip), skip.coords if chosen else None)
    assert unpooled(skip + up) == unpooled(up + skip) and unpooled(up + skip)[0] == [0, 1, 5]
    if chosen:
        block = sg.nn.FusedBlock(torch.nn.Identity(), sg.nn.BatchNorm(1)).to(DEVICE)
        assert unpooled(sg.cat([up, skip]))[0] == unpooled(block(up, skip))[0] == [0, 1, 5]


def test_each_window_leads_back_to_its_own_input():
    a, b = POOL(line(0, 4)), sg.nn.SumPool1d(3, 2, 1)(line(2, 6))
    for total in (a + b, b + a):
        assert unpooled(total)[0] == [0, 4] and sg.nn.Unpool1d(3, 2, 1)(total).coords[:, 1].tolist() == [2, 6]


def test_a_sum_on_the_same_voxels_has_the_wider_bounds():
    a, b = line(0, 1, shape=4), line(0, 1, shape=9, batch_size=3)
    assert {(total.shape, total.batch_size) for total in (a + b, b + a)} == {((9,), 3)}


def test_a_running_sum_lets_its_terms_go():
    first = line(0)
    total, watched = POOL(first), weakref.ref(first._grid.coords)
    del first
    for site in range(1, 12):
        total = total + POOL(line(site))
    gc.collect()
    assert watched() is None and unpooled(total)[0] == list(range(12))


def test_compat_unions():
    down, up = spconv.SparseConv1d(1, 1, 2, 2, indice_key="a"), spconv.SparseInverseConv1d(1, 1, 2, "a")
    a, b = (down.to(DEVICE)(spconv.SparseConvTensor(x.features, x.coords, [8], 1)) for x in (line(5, 0), line(4, 7)))
    got, want = up.to(DEVICE)(a + b), up(b + a)
    assert got.indices[:, 1].tolist() == [0, 4, 5, 7] and torch.equal(got.features, want.features)


def test_a_compat_sum_on_the_same_voxels_keeps_the_first_keys_as_spconv_does():
    down = spconv.SparseMaxPool1d(2, indice_key="a")
    a, b = (down(spconv.SparseConvTensor(x.features, x.coords, [8], 1)) for x in (line(0, 4), line(1, 5)))
    assert (a + b).indice_dict["a"].indices[:, 1].tolist() == [0, 4]


class BothWays(torch.nn.Module):
    def forward(self, x):
        a, b = POOL(x), POOL(x.prune(x.coords[:, 1] > 3))
        return sg.nn.Unpool1d(2)(b + a)


def test_a_traced_model_agrees():
    x, net = line(5, 0, 1, 7, batch_size=1), BothWays()
    got, want = torch.export.export(net, (x,), strict=False).module()(x), net(x)
    assert torch.equal(got.coords, x.coords)
    assert_close(got.features, want.features, 1e-6)
