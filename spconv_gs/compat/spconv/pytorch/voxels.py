"""Ties spconv's mutable indices, shape and batch size to an immutable grid."""

from collections.abc import Hashable
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.compiler import is_dynamo_compiling

from kernel_maps.geometry import Geometry
from spconv_gs.compiling import is_compiling
from spconv_gs.edits import Watch, copy_for_users
from spconv_gs.grid import Grid, traced_sizes


def sizes_of(shape: Any) -> list[int]:
    return traced_sizes(shape) if is_compiling() else [int(size) for size in shape]


class Voxels:
    """Indices and their grid, shared by the tensors that share those indices. Each is made from the other on demand."""

    __slots__ = ("_batch_size", "_indices", "_shape", "_watch", "kept")

    def __init__(self, indices: Tensor | None, grid: Grid | None = None) -> None:
        self._indices = indices
        # Indices that were shown inside a compiled graph have none, and count as edited.
        self._watch: Watch | None = None
        # Out of date after an edit: `grid` and `describes` look for one.
        self.kept = grid
        self._shape = None if grid is None else list(grid.shape or ())
        self._batch_size = None if grid is None else grid.batch_size

    @property
    def indices(self) -> Tensor:
        if self._indices is None:
            assert self.kept is not None and self._shape is not None
            coords = self.kept.coords
            narrow = coords.dtype != torch.int32 and (is_compiling() or max(self._shape) <= 2**31)
            shown = coords.int() if narrow else coords
            if is_dynamo_compiling():
                self._indices = shown.clone()
            else:
                self._indices = copy_for_users(shown)
                self._watch = Watch(self._indices, coords)
        return self._indices

    def holds(self, indices: Tensor) -> bool:
        return self._indices is not None and self._indices is indices

    def describes(self, grid: Grid) -> bool:
        if self.kept is not grid or self._indices is None:
            return self.kept is grid
        return not (is_dynamo_compiling() or self._watch is None or self._watch.edited)

    def grid(self, shape: Any, batch_size: Any) -> Grid:
        """The grid of the indices as they are now."""
        grid, indices = self.kept, self._indices
        if type(shape) is not list:
            shape = sizes_of(shape)
        if indices is not None and is_dynamo_compiling():
            # Dynamo cannot see edits in place, so indices that the program holds are read afresh.
            return Grid.from_coords(indices, shape, batch_size)
        if (
            grid is None
            or shape != self._shape
            or batch_size != self._batch_size
            or (indices is not None and (self._watch is None or self._watch.edited))
        ):
            indices = self.indices
            grid = Grid.from_coords(indices, shape, batch_size)
            watch = None if is_dynamo_compiling() else Watch(indices, grid.level.coords)
            if watch is not None and watch.sees_edits:
                self.kept, self._watch, self._shape, self._batch_size = grid, watch, shape[:], grid.batch_size
        return grid

    def __reduce__(self) -> tuple[Any, ...]:
        return Voxels, (self.indices,)


class IndiceData(NamedTuple):
    """What an `indice_key` remembers: what an inverse layer undoes. Maps are never looked up by key."""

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
