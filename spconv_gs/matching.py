"""How the rows of one grid relate to those of another: lookups, unions and coarser grids."""

import math
from collections.abc import Sequence

import torch
from torch import Tensor

from kernel_maps.geometry import MAX_OFFSETS, Geometry, PerAxis, Shape, per_axis
from kernel_maps.segments import sum_rows, take_rows
from spconv_gs import ancestry
from spconv_gs.autograd.function import LinearMap, untransformed
from spconv_gs.compiling import is_compiling
from spconv_gs.custom_ops import lookup as operators
from spconv_gs.grid import Grid, traced_coords, traced_outputs


def rows_in(grid: Grid, queries: Grid | Tensor, factor: PerAxis = 1) -> Tensor:
    """For each query, the first row of `grid` at its site, or -1. The queries are `factor` times finer."""
    factors = per_axis("factor", factor, grid.ndim, 1)
    if isinstance(queries, Grid):
        grid.check_alike(queries, "a lookup")
        ancestry.check_voxel_sizes(grid, queries, "a lookup", factors)
    else:
        grid.check_alike(queries := Grid.from_coords(queries, None, None), "a lookup")
    if max(factors) > 1:
        coords = queries.coords
        divisors = torch.tensor((1, *factors), dtype=coords.dtype, device=coords.device)
        queries = Grid.from_coords(coords.div(divisors, rounding_mode="floor"), None, None)
    return rows_around(grid, queries, 1)[0]


def rows_around(grid: Grid, queries: Grid, size: int) -> Tensor:
    """[size^D, queries]: the first row of `grid` at each site of the cube that starts at a query, or -1."""
    grid.check_alike(queries, "a lookup")
    if is_compiling():
        return operators.lookup(traced_coords(grid), traced_coords(queries), size)
    return operators.rows_around(grid.level, queries.level, size)


def rows_or_zeros(features: Tensor, rows: Tensor) -> Tensor:
    """`features[rows]`, with zeros where a row is -1, and a repeatable gradient."""
    # Absent rows read a row of zeros, so that a NaN elsewhere cannot reach them.
    return selected(torch.nn.functional.pad(features, (0, 0, 1, 0)), rows + 1)


def selected(features: Tensor, rows: Tensor) -> Tensor:
    """`features[rows]`. A row that is read many times gets its gradient summed in a fixed order."""
    if is_compiling() or not features.is_floating_point():
        return take_rows(features, rows)
    count = len(features)

    def summed(gradient: Tensor, rows: Tensor) -> Tensor:
        return sum_rows(gradient, rows, count).to(gradient.dtype)

    return LinearMap.call(features, lambda values, rows: values.index_select(0, rows), summed, rows)


def in_order_of(features: Tensor, grid: Grid, other: Grid, user: str) -> Tensor:
    """The features of `grid` in the row order of `other`, which must have the same voxels."""
    if other.level is grid.level:
        return features
    other.check_alike(grid, user)
    if is_compiling():
        return operators.same_rows(features, traced_coords(grid), traced_coords(other), user)
    return operators.reordered(features, grid.level, other.level, user)


def union(grids: Sequence[Grid]) -> tuple[Grid, list[Tensor]]:
    """The sites of all, and the row there of each grid's rows. Grids that all have the same rows keep them."""
    whole = grids[0]
    rows = [torch.arange(whole.coords.shape[0], device=whole.device)]
    for grid in grids[1:]:
        whole.check_alike(grid, "a union")
        if whole.has_voxels_of(grid):
            whole = ancestry.shared(whole, grid)
            rows.append(torch.arange(whole.coords.shape[0], device=whole.device))
        else:
            start = whole.coords.shape[0]
            whole, row_of = ancestry.union(whole, grid)
            own = torch.arange(grid.coords.shape[0], device=grid.device) + start
            rows = [row_of[earlier] for earlier in (*rows, own)]
    return whole, rows


def placed(features: Tensor, grid: Grid, row_of: Tensor, whole: Grid) -> Tensor:
    """The features of `grid` at their rows of a union, with zeros elsewhere. Duplicates are summed."""
    if grid.has_distinct_sites():
        return features.new_zeros(whole.rows, features.shape[1]).index_copy(0, row_of, features)
    return sum_rows(features, row_of, whole.rows).to(features.dtype)


def coarsened(grid: Grid, factor: PerAxis) -> Grid:
    """The sites `floor(coords / factor)`, in order of first appearance. A shape is rounded up, so that none is lost.

    It goes by prime factors, so that it shares its levels with a network's and with other factors'.
    """
    left = per_axis("factor", factor, grid.ndim, 1)
    if max(left) == 1:
        return Grid(_pooled(grid, left).level, grid.given_batch_size, grid.origins)
    while max(left) > 1:
        steps = tuple(_least_factor(number) for number in left)
        if math.prod(steps) > MAX_OFFSETS:
            steps = tuple(step if axis == steps.index(max(steps)) else 1 for axis, step in enumerate(steps))
        grid, left = _pooled(grid, steps), tuple(number // step for number, step in zip(left, steps, strict=True))
    return grid


def _least_factor(number: int) -> int:
    for divisor in range(2, math.isqrt(number) + 1):
        if number % divisor == 0:
            return divisor
    return number


def _pooled(grid: Grid, steps: Shape) -> Grid:
    ends = (0,) * grid.ndim
    if grid.shape is not None:
        # A traced shape may vary, and the most padding gives the same sites as the least.
        ends = tuple(step - 1 if is_compiling() else -n % step for n, step in zip(grid.shape, steps, strict=True))
    geometry = Geometry.of("regular", grid.ndim, steps, steps, output_padding=ends)
    if is_compiling():
        return traced_outputs(grid, traced_coords(grid), geometry, torch.float32)
    with untransformed():
        return grid.convolved(geometry, operators.searcher(grid.device))[1]
