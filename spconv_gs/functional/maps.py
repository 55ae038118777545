"""The map that a layer runs over and the grid of its result, now or in a graph.

`inverse` undoes the layer that made the grid. `onto` chooses the outputs, as a grid or as coordinates.
"""

import torch
from torch import Tensor
from torch.compiler import is_dynamo_compiling

from kernel_maps.geometry import Geometry
from kernel_maps.map_tables import MapTables
from spconv_gs.ancestry import undone_by
from spconv_gs.backends.base import Backend
from spconv_gs.custom_ops import grids as operators
from spconv_gs.custom_ops.cache import encode
from spconv_gs.grid import Grid, Origin
from spconv_gs.map_cache import TracedLevel

Onto = Grid | Tensor | None
_CHOSEN = "a convolution onto chosen coordinates"


def eager_map(grid: Grid, geometry: Geometry, backend: Backend, inverse: bool, onto: Onto) -> tuple[MapTables, Grid]:
    if onto is None and not inverse:
        return grid.convolved(geometry, backend)
    if onto is None:
        onto, geometry = undone_by(grid, geometry)
    elif not isinstance(onto, Grid):
        onto = Grid.from_coords(onto, geometry.output_shape(grid.shape), grid.batch_size)
    source, end = (onto, grid) if inverse else (grid, onto)
    end.check_alike(source, _CHOSEN)
    return end.level.map_from(source.level, geometry, backend), onto


def traced_map(
    grid: Grid, geometry: Geometry, dtype: torch.dtype, inverse: bool, onto: Onto
) -> tuple[Tensor, Tensor, Grid]:
    """To the operators, a map is the coordinates of its inputs and of its outputs."""
    coords = traced_coords(grid)
    if onto is None and inverse:
        onto = undone_by(grid, geometry).parent
    elif onto is None and geometry.kind == "submanifold":
        return coords, coords, grid
    elif onto is None:
        # Branches with one geometry share a level, so that the graph knows their rows to be the same.
        children = grid.level.children if isinstance(grid.level, TracedLevel) and not is_dynamo_compiling() else {}
        level = children.get(key := tuple(encode(geometry)))
        if level is None:
            outputs = operators.generate(coords, list(key), _sizes(grid), dtype)
            level = children[key] = TracedLevel(outputs, geometry.output_shape(grid.shape, False), None)
        onto = Grid(level, grid.given_batch_size, (Origin(grid, geometry),))
    elif not isinstance(onto, Grid):
        onto = Grid.from_coords(onto, geometry.output_shape(grid.shape, False), grid.batch_size)
    grid.check_alike(onto, _CHOSEN)
    return (traced_coords(onto), coords, onto) if inverse else (coords, traced_coords(onto), onto)


def traced_coords(grid: Grid) -> Tensor:
    """What stands for a grid in the operators."""
    if isinstance(grid.level, TracedLevel):
        return grid.level.coords
    return operators.grid(grid.level.coords, _sizes(grid), grid.given_batch_size, True)


def _sizes(grid: Grid) -> list[int] | None:
    return None if grid.shape is None else list(grid.shape)


def check_axes(geometry: Geometry, ndim: int) -> None:
    if ndim != len(geometry.size):
        raise ValueError(
            f"a {len(geometry.size)}-d layer needs coords of {len(geometry.size) + 1} columns, the sample first, "
            f"got {ndim + 1}"
        )
