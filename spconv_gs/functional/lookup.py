"""Reading one tensor at the voxels of another, and bringing tensors onto common voxels.

Queries are a sparse tensor or coordinates [n, 1 + D]. With a `factor`, they are that many times finer than `x`.
"""

import torch
from torch import Tensor

from kernel_maps.geometry import PerAxis, per_axis
from spconv_gs import matching
from spconv_gs.grid import Grid
from spconv_gs.reductions import Reduce, reduce_rows
from spconv_gs.tensor import SparseTensor, check_sparse, on_grid, voxels_of


def lookup(x: SparseTensor, queries: SparseTensor | Tensor, factor: PerAxis = 1) -> Tensor:
    """For each query, the first row of `x` at `floor(query / factor)`, or -1."""
    check_sparse(x, "lookup")
    return matching.rows_in(x._grid, voxels_of(queries), factor)


def isin(queries: SparseTensor | Tensor, x: SparseTensor, factor: PerAxis = 1) -> Tensor:
    """For each query, whether `x` has a voxel at `floor(query / factor)`. The order is that of `torch.isin`."""
    check_sparse(x, "isin, as its second argument,")
    return matching.rows_in(x._grid, voxels_of(queries), factor) >= 0


def take(x: SparseTensor, queries: SparseTensor | Tensor, factor: PerAxis = 1) -> SparseTensor:
    """On the queries' voxels, the rows of `x` that `lookup` finds, and zeros where it finds none."""
    check_sparse(x, "take")
    grid = voxels_of(queries)
    if not isinstance(grid, Grid):
        # Coordinates in the units of `x` stand where it does among the strides.
        origins = x._grid.origins if max(per_axis("factor", factor, x._grid.ndim, 1)) == 1 else ()
        grid = Grid.from_coords(grid, None, None)
        grid = Grid(grid.level, torch.sym_max(x.batch_size, grid.batch_size), origins)
    return on_grid(matching.rows_or_zeros(x._features, matching.rows_in(x._grid, grid, factor)), grid)


def coarsen(x: SparseTensor, factor: PerAxis, reduce: Reduce = "mean") -> SparseTensor:
    """The voxels `floor(coords / factor)`, each with its rows reduced as `voxelize` reduces points.

    A factor of 1 merges duplicates.
    """
    check_sparse(x, "coarsen")
    grid = matching.coarsened(x._grid, factor)
    row_of = matching.rows_in(grid, x._grid, factor)
    return on_grid(reduce_rows(x._features, row_of, grid.coords.shape[0], reduce), grid)
