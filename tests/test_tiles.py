"""The order of rows in a GPU's tiles, which decides how much padding is multiplied."""

import functools
import math
import operator

import pytest
import torch

import spconv_gs as sg
from helpers import DEVICE
from kernel_maps.geometry import Geometry
from kernel_maps.table import ROW_ALIGNMENT
from spconv_gs import backends
from spconv_gs.backends.triton import tiles
from spconv_gs.backends.triton.sort_order import key_groups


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
    triton = backends.load("triton", None, DEVICE, torch.float16)
    table = grid.convolved(Geometry.of("submanifold", 3, 3), triton)[0].gather(False).table
    used = tiles.tiles_of(table)[0].entries.view(27, -1, ROW_ALIGNMENT) >= 0
    assert used.any(2).sum() * ROW_ALIGNMENT / used.sum() < 2.35
