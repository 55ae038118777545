"""The map that a layer runs over and the grid of its result, now or in a graph.

`inverse` undoes the layer that made the grid. `onto` chooses the outputs, as a grid or as coordinates.
"""

import torch
from torch import Tensor

from kernel_maps.geometry import Geometry
from kernel_maps.map_tables import MapTables
from spconv_gs.ancestry import origins_after, undoes, undone_by
from spconv_gs.backends.base import Backend
from spconv_gs.compiling import is_compiling
from spconv_gs.grid import Grid, traced_coords, traced_outputs

Onto = Grid | Tensor | None
_CHOSEN = "a layer onto chosen coordinates"


def eager_map(grid: Grid, geometry: Geometry, backend: Backend, inverse: bool, onto: Onto) -> tuple[MapTables, Grid]:
    if onto is None and not inverse:
        return grid.convolved(geometry, backend)
    if onto is None:
        onto, undone = undone_by(grid, geometry)
        geometry = undone if undone.taps == geometry.taps else undone._replace(taps=geometry.taps)
    elif not isinstance(onto, Grid):
        onto = _chosen(grid, geometry, inverse, onto)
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
        onto = traced_outputs(grid, coords, geometry, dtype)
    elif not isinstance(onto, Grid):
        onto = _chosen(grid, geometry, inverse, onto)
    grid.check_alike(onto, _CHOSEN)
    return (traced_coords(onto), coords, onto) if inverse else (coords, traced_coords(onto), onto)


def _chosen(grid: Grid, geometry: Geometry, inverse: bool, coords: Tensor) -> Grid:
    """The grid at the coordinates that a layer over `grid` was told to write to."""
    if inverse:
        for origin in grid.origins:
            if undoes(geometry, origin):
                return Grid.from_coords(coords, origin.parent.shape, grid.batch_size, *origin.parent.origins)
        geometry = geometry.changed("transposed", geometry.output_padding)
    shape = geometry.output_shape(grid.shape, not is_compiling())
    return Grid.from_coords(coords, shape, grid.batch_size, *origins_after(grid, geometry))


def check_axes(geometry: Geometry, ndim: int) -> None:
    if ndim != len(geometry.size):
        raise ValueError(
            f"a {len(geometry.size)}-d layer needs coords of {len(geometry.size) + 1} columns, the sample first, "
            f"got {ndim + 1}"
        )
