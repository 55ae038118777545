"""A pool whose window exceeds the engine's limit, as pools over parts of that window."""

import itertools
from collections.abc import Iterator

import torch
from torch import Tensor

from kernel_maps.geometry import MAX_OFFSETS, Geometry
from kernel_maps.segments import accumulator_dtype
from spconv_gs.compat.minkowski.coordinates import Voxels
from spconv_gs.compat.minkowski.kernels import Window, common_unit, products, quotients, taps_before
from spconv_gs.functional.pool import Reduction, pool
from spconv_gs.grid import Grid
from spconv_gs.tensor import SparseTensor


def large_pool(features: Tensor, fine: Voxels, coarse: Voxels, window: Window, reduction: Reduction) -> Tensor:
    wide = features.to(accumulator_dtype(features.dtype))
    values, counts = [], []
    for grid, geometry in _parts(fine, coarse, window):
        x, ones = SparseTensor(wide, _grid=grid), SparseTensor(wide.new_ones(wide.shape[0], 1), _grid=grid)
        values.append(pool(x, geometry, "max" if reduction == "max" else "sum", onto=coarse.grid).features)
        counts.append(pool(ones, geometry, "sum", onto=coarse.grid).features)
    parts, sizes = torch.stack(values), torch.stack(counts)
    if reduction == "max":
        return parts.where(sizes > 0, -torch.inf).max(0).values.where(sizes.any(0), 0).to(features.dtype)
    return (parts.sum(0) / (sizes.sum(0).clamp(min=1) if reduction == "mean" else 1)).to(features.dtype)


def large_unpool(features: Tensor, fine: Voxels, coarse: Voxels, window: Window) -> Tensor:
    x = SparseTensor(features, _grid=coarse.grid)
    parts = [pool(x, geometry, "sum", inverse=True, onto=grid) for grid, geometry in _parts(fine, coarse, window)]
    return torch.stack([part.features for part in parts]).sum(0).to(features.dtype)


def _parts(fine: Voxels, coarse: Voxels, window: Window) -> Iterator[tuple[Grid, Geometry]]:
    """For each part, the finer voxels shifted so that it starts at its coarse voxel, and its geometry."""
    unit, axes = common_unit(fine.unit, coarse.unit), len(window.size)
    if window.size == window.stride:
        size, steps, before = quotients(coarse.stride, unit), (1,) * axes, (0,) * axes
    else:
        size, steps = window.size, products(window.dilation, quotients(fine.stride, unit))
        before = taps_before(size)
    coords, side = fine.grid_in(unit).coords, int(MAX_OFFSETS ** (1 / axes))
    for start in itertools.product(*(range(0, k, side) for k in size)):
        shift = [(first - taps) * step for first, taps, step in zip(start, before, steps, strict=True)]
        part = [min(side, k - first) for k, first in zip(size, start, strict=True)]
        geometry = Geometry.of("regular", axes, part[::-1], quotients(coarse.unit, unit)[::-1], 0, steps[::-1])
        yield Grid.from_coords(coords - coords.new_tensor([0, *shift[::-1]]), None, None), geometry
