"""The layers that made a grid, and the grid of a sum, whose ancestry does not depend on the order of its terms."""

import functools
from collections.abc import Sequence
from fractions import Fraction
from typing import Any

import torch
from torch import Tensor

from kernel_maps.geometry import Geometry, Shape
from spconv_gs.autograd.function import untransformed
from spconv_gs.compiling import is_compiling
from spconv_gs.custom_ops import grids as operators
from spconv_gs.custom_ops import lookup
from spconv_gs.grid import Grid, Origin

# Joining parents costs read-backs, so it waits for an inverse layer. But a running sum must not keep them all alive.
_MOST_ORIGINS = 4


def undoes(geometry: Geometry, origin: Origin) -> bool:
    """Whether an inverse layer has the kind and the window of the layer that made a grid. Their taps may differ."""
    return tuple(origin.geometry)[:5] == tuple(geometry)[:5]  # Torch 2.7 cannot trace a named slice.


def undone_by(grid: Grid, geometry: Geometry) -> Origin:
    """What an inverse layer of this geometry undoes."""
    if len(grid.origins) == 1 and grid.origins[0].geometry == geometry:
        return grid.origins[0]
    regular = [origin for origin in grid.origins if origin.geometry.kind == "regular"]
    if not regular:
        source = "a transposed convolution" if grid.origins else "given coordinates"
        raise ValueError(
            f"an inverse layer undoes a regular convolution or pool, but this tensor's grid comes from {source}. "
            "Use ConvTranspose to generate new sites"
        )
    undone = [origin for origin in regular if undoes(geometry, origin)]
    if not undone:
        made_by = " or ".join(str(origin.geometry) for origin in regular)
        raise ValueError(f"the inverse layer has {geometry}, but the layer that it would undo had {made_by}")
    if len(undone) == 1:
        return undone[0]
    return Origin(common_parent([origin.parent for origin in undone]), undone[0].geometry)


def origins_after(grid: Grid, geometry: Geometry) -> tuple[Origin, ...]:
    """Those of coordinates that a layer over `grid` writes onto.

    Back at an ancestor's voxel size they are that one's, so that a recurrent state keeps no history alive.
    """
    products = {"transposed": [1] * grid.ndim, "regular": [1] * grid.ndim}
    ancestor, layer = grid, geometry
    while True:
        side = "transposed" if layer.kind == "transposed" else "regular"
        products[side] = [a * b for a, b in zip(products[side], layer.stride, strict=True)]
        if products["transposed"] == products["regular"]:
            return ancestor.origins
        if not ancestor.origins:
            return (Origin(grid, geometry),)
        ancestor, layer = ancestor.origins[0]


def common_parent(parents: Sequence[Grid]) -> Grid:
    """One that has the sites of all the others, or else the sites of all in ascending order."""
    first, origins = parents[0], _merged(parents)
    if all(parent.shares_level(first) for parent in parents):
        return _with_origins(first, origins)
    parts, batch_size = [parent.coords for parent in parents], _batch_size(parents)
    coords = operators.enclosing(parts)
    shapes: list[Any] = [parent.shape for parent in parents]
    shape = None
    if all(sizes is not None for sizes in shapes):
        shape = tuple(functools.reduce(torch.sym_max, sizes) for sizes in zip(*shapes, strict=True))
    for parent, part in zip(parents, parts, strict=True):
        if part is coords and parent.shape == shape:
            return Grid(parent.level, batch_size, origins)
    return Grid.from_coords(coords, shape, batch_size, *origins)


def with_ancestry_of(grids: Sequence[Grid]) -> Grid:
    """The first of some grids that have the same voxels, with the origins of all."""
    return _with_origins(grids[0], _merged(grids))


def shared(first: Grid, second: Grid, same_order: bool = True) -> Grid:
    """The grid of a sum on the same voxels, with the wider of their bounds. The rows are in the first's order."""
    if is_compiling() or (first.shape, first.given_batch_size) == (second.shape, second.given_batch_size):
        return with_ancestry_of((first, second))
    wider = max(first, second, key=lambda grid: grid.shape or ())
    batch_size, origins = _batch_size((first, second)), _merged((first, second))
    if same_order or wider is first:
        return Grid(wider.level, batch_size, origins)
    return Grid.from_coords(first.coords, wider.shape, batch_size, *origins)


def union(first: Grid, second: Grid) -> tuple[Grid, Tensor]:
    """The sites of both grids, and the row there of each of their rows."""
    if first.shape != second.shape:
        raise ValueError(f"a union needs grids of one shape, got {first.shape} and {second.shape}")
    check_voxel_sizes(first, second, "a union", (1,) * first.ndim)
    if first.has_distinct_sites() and second.has_distinct_sites():
        with untransformed():
            rows = lookup.rows_around(first.level, second.level, 1)[0]
            new = rows < 0
            coords = torch.cat([first.coords, second.coords[new]])
            own = torch.arange(first.rows, device=first.device)
            row_of = torch.cat([own, torch.where(new, new.cumsum(0) + (first.rows - 1), rows)])
    else:
        coords, row_of = operators.united(first.coords, second.coords)
    return Grid.from_coords(coords, first.shape, _batch_size((first, second)), *_merged((first, second))), row_of


def _with_origins(grid: Grid, origins: tuple[Origin, ...]) -> Grid:
    if len(origins) == len(grid.origins) and all(map(_same_origin, origins, grid.origins)):
        return grid
    return Grid(grid.level, grid.given_batch_size, origins)


def _batch_size(grids: Sequence[Grid]) -> int:
    return functools.reduce(torch.sym_max, [grid.batch_size for grid in grids])


def _merged(grids: Sequence[Grid]) -> tuple[Origin, ...]:
    """Every regular layer among their origins. A transposed one tells only the size of the voxels, so one will do."""
    origins: list[Origin] = []
    for grid in grids:
        origins += [origin for origin in grid.origins if not any(_same_origin(origin, known) for known in origins)]
    regular = [origin for origin in origins if origin.geometry.kind == "regular"]
    if len(regular) <= _MOST_ORIGINS:
        return tuple(regular or origins[:1])
    parents: dict[Geometry, list[Grid]] = {}
    for parent, geometry in regular:
        parents.setdefault(geometry, []).append(parent)
    return tuple(Origin(common_parent(some), geometry) for geometry, some in parents.items())


def _same_origin(first: Origin, second: Origin) -> bool:
    return first.parent is second.parent and first.geometry == second.geometry


_Descent = tuple[Grid, list[int], list[int]]


def _descent(grid: Grid, origin: Origin | None) -> _Descent:
    """The grid that `origin` leads back to, and the products of the strides that made the voxels finer and coarser."""
    products = {"transposed": [1] * grid.ndim, "regular": [1] * grid.ndim}
    while origin is not None:
        grid, geometry = origin
        products[geometry.kind] = [a * b for a, b in zip(products[geometry.kind], geometry.stride, strict=True)]
        origin = grid.origins[0] if grid.origins else None
    return grid, products["transposed"], products["regular"]


def stride_of(grid: Grid) -> tuple[Any, ...]:
    """The size of its voxels, in those of the grid that it leads back to: integers, or else fractions."""
    _, finer, coarser = _descent(grid, grid.origins[0] if grid.origins else None)
    return tuple(Fraction(a, b) if a % b else a // b for a, b in zip(coarser, finer, strict=True))


def check_voxel_sizes(first: Grid, second: Grid, user: str, factors: Shape) -> None:
    """Raises if both lead back to one grid, and the first's voxels are not `factors` times the second's."""
    for one in first.origins or (None,):
        for other in second.origins or (None,):
            first_root, first_finer, first_coarser = _descent(first, one)
            second_root, second_finer, second_coarser = _descent(second, other)
            axes = list(zip(first_coarser, first_finer, second_coarser, second_finer, factors, strict=True))
            if first_root.shares_level(second_root) and any(a * d != b * c * n for a, b, c, d, n in axes):
                sizes = " and ".join(" x ".join(str(Fraction(*axis[at : at + 2])) for axis in axes) for at in (0, 2))
                wanted = "of one size" if max(factors) == 1 else f"whose sizes differ by the factor {factors}"
                raise ValueError(f"{user} needs voxels {wanted}, but strides have made them {sizes}")
