"""Ties spconv's mutable indices, shape and batch size to an immutable grid."""

from collections.abc import Hashable
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.compiler import is_compiling, is_dynamo_compiling

from kernel_maps.geometry import Geometry
from spconv_gs.grid import Grid, WatchedTensor, traced_sizes


def sizes_of(shape: Any) -> list[int]:
    return traced_sizes(shape) if is_compiling() else [int(size) for size in shape]


class Voxels:
    """Indices and their grid, shared by the tensors that share those indices. Each is made from the other on demand."""

    __slots__ = ("_batch_size", "_grid", "_shape", "_watched")

    def __init__(self, indices: Tensor | None, grid: Grid | None = None) -> None:
        self._watched = None if indices is None else WatchedTensor(indices, copy=False)
        self._grid = grid
        self._shape = None if grid is None else list(grid.shape or ())
        self._batch_size = None if grid is None else grid.batch_size

    @property
    def indices(self) -> Tensor:
        if self._watched is None:
            assert self._grid is not None and self._shape is not None
            coords = self._grid.coords
            narrow = coords.dtype != torch.int32 and (is_compiling() or max(self._shape) <= 2**31)
            self._watched = WatchedTensor(coords.int() if narrow else coords, copy=True)
        return self._watched.tensor

    def holds(self, indices: Tensor) -> bool:
        return self._watched is not None and self._watched.tensor is indices

    def describes(self, grid: Grid) -> bool:
        if is_dynamo_compiling():
            return self._watched is None and self._grid is grid
        return self._grid is grid and not (self._watched is not None and self._watched.edited)

    def grid(self, shape: Any, batch_size: Any) -> Grid:
        """The grid of the indices as they are now."""
        grid, watched = self._grid, self._watched
        if type(shape) is not list:
            shape = sizes_of(shape)
        if watched is not None and is_dynamo_compiling():
            # Dynamo cannot see edits in place, so indices that the program holds are read afresh.
            return Grid.of(watched.tensor, shape, batch_size)
        if (
            grid is None
            or shape != self._shape
            or batch_size != self._batch_size
            or (watched is not None and watched.edited)
        ):
            grid = self._grid = Grid.of(self.indices, shape, batch_size)
            self._watched, self._shape, self._batch_size = WatchedTensor(self.indices, False), shape[:], grid.batch_size
        return grid

    def __reduce__(self) -> tuple[Any, ...]:
        return Voxels, (self.indices,)


class IndiceData(NamedTuple):
    """What an `indice_key` remembers: the way back for an inverse layer. Maps are never looked up by key."""

    voxels: Voxels
    grid: Grid
    geometry: Geometry

    @property
    def is_subm(self) -> bool:
        return self.geometry.kind == "submanifold"

    @property
    def indices(self) -> torch.Tensor:
        return self.restored().indices

    def restored(self) -> Voxels:
        """The layer's input voxels, even if their indices have been edited since."""
        return self.voxels if self.voxels.describes(self.grid) else Voxels(None, self.grid)


class IndiceDict(dict[Hashable, IndiceData]):
    """Also knows its tensor's voxels, so that a tensor rebuilt from its parts keeps its maps."""

    voxels: Voxels | None = None
