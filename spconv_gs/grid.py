"""A grid owns coordinates, knows the grid that it came from, and caches its maps."""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from kernel_maps.box import MAX_COORDINATE, Box
from kernel_maps.geometry import Geometry, PerAxis, Shape, per_axis
from kernel_maps.map_tables import MapTables
from kernel_maps.sites import Sites, owned_coords
from spconv_gs import backends
from spconv_gs.backends.base import Backend


class _Level:
    """The lasting part of a grid. It points only at coarser levels, so no cycle waits for the collector."""

    def __init__(self, coords: Tensor, shape: Shape | None, sites: Sites | None = None) -> None:
        self.coords = coords
        self.version = coords._version
        self.shape = shape
        self.sites = sites
        self.maps: dict[Geometry, tuple[MapTables, _Level | None]] = {}


class Origin(NamedTuple):
    parent: "Grid"
    tables: MapTables


class Grid:
    def __init__(self, level: _Level, batch_size: int | None, origin: Origin | None = None) -> None:
        self._level = level
        self._batch_size = batch_size
        self.origin = origin
        self.coords = level.coords
        self.shape = level.shape
        self.device = level.coords.device
        self.rows, columns = level.coords.shape
        self.ndim = columns - 1

    @classmethod
    def of(cls, coords: Tensor, shape: PerAxis | None, batch_size: int | None) -> "Grid":
        coords = owned_coords(coords)
        bounds = None if shape is None else per_axis("shape", shape, coords.shape[1] - 1, 1, MAX_COORDINATE)
        if batch_size is not None:
            (batch_size,) = per_axis("batch_size", batch_size, 1, 0)
        grid = cls(_Level(coords, bounds), batch_size)
        # On a GPU the check waits for the first map, whose read-back it shares.
        if coords.device.type == "cpu":
            grid._batch_size = grid.checked_batch_size(bounds)
        return grid

    def checked_batch_size(self, shape: Shape | None) -> int:
        """The batch size, once the coordinates are known to lie within it and within `shape`."""
        if self.origin is not None:
            Box.around(self.coords).check(shape)
            return self.batch_size
        sites = self._level.sites
        box = sites.box if sites is not None and self.coords._version == self._level.version else None
        box = (box or Box.around(self.coords)).check(shape, self._batch_size)
        return box.high[0] + 1 if self._batch_size is None else self._batch_size

    @property
    def batch_size(self) -> int:
        if self._batch_size is None:
            # A stride may drop the last sample's voxels, so the finest grid decides.
            origin = self.origin
            self._batch_size = origin.parent.batch_size if origin else self.checked_batch_size(self.shape)
        return self._batch_size

    def convolved(self, geometry: Geometry, backend: Backend) -> tuple[MapTables, "Grid"]:
        """The map of a convolution over this grid, and the grid of its output."""
        level = self._level
        self._check_unedited()
        found = level.maps.get(geometry)
        if found is None:
            if level.sites is None:
                level.sites = backend.sites.index(self.coords, self.shape, self._batch_size)
            level.sites.streams.join()
            tables = MapTables(level.sites, geometry, self.shape)
            outputs = tables.outputs
            child = None if outputs is level.sites else _Level(outputs.coords, tables.output_shape, outputs)
            found = level.maps[geometry] = tables, child
        tables, child = found
        return tables, self if child is None else Grid(child, self._batch_size, Origin(self, tables))

    def inverted(self, geometry: Geometry) -> Origin:
        """The regular convolution that made this grid, which must have had this geometry."""
        self._check_unedited()
        if self.origin is None or self.origin.tables.geometry.kind != "regular":
            source = "coordinates" if self.origin is None else "a transposed convolution"
            raise ValueError(
                f"an inverse convolution undoes a regular one, but this tensor's grid comes from {source}. "
                "Use ConvTranspose to generate new sites"
            )
        if self.origin.tables.geometry != geometry:
            raise ValueError(
                f"the inverse convolution has {geometry}, "
                f"but the convolution that it would undo had {self.origin.tables.geometry}"
            )
        self.origin.parent._check_unedited()
        return self.origin

    def check_same_voxels(self, other: "Grid", operation: str) -> None:
        if other._level is self._level:
            return
        if other.device != self.device:
            raise ValueError(f"{operation} needs tensors on one device, got {self.device} and {other.device}")
        if other.coords.shape != self.coords.shape or not bool((other.coords == self.coords).all()):
            raise ValueError(
                f"{operation} needs the same voxels in the same order, but the coordinates differ "
                f"(shapes {tuple(self.coords.shape)} and {tuple(other.coords.shape)})"
            )

    def to(self, device: torch.device, non_blocking: bool = False) -> "Grid":
        if device == self.device:
            return self
        if self.origin is not None:
            self._check_unedited()
            return _derive(self.origin.parent.to(device), self.origin.tables.geometry)
        # A copy to the CPU is read at once, so it has to block.
        coords = self.coords.to(device, non_blocking=non_blocking and device.type != "cpu")
        return Grid.of(coords, self.shape, self._batch_size)

    def pinned(self) -> "Grid":
        if self.origin is not None:
            return self
        return Grid(_Level(self.coords.pin_memory(), self.shape), self._batch_size)

    def __reduce__(self) -> tuple[Any, ...]:
        # Maps stay behind: they come out the same when built again.
        if self.origin is not None:
            self._check_unedited()
            return _derive, (self.origin.parent, self.origin.tables.geometry)
        return Grid.of, (self.coords, self.shape, self._batch_size)

    def _check_unedited(self) -> None:
        if self.coords._version != self._level.version:
            raise RuntimeError(
                "this tensor's coords were edited in place, so its maps would be stale. "
                "Make a new SparseTensor from the edited coordinates"
            )


def _derive(parent: Grid, geometry: Geometry) -> Grid:
    return parent.convolved(geometry, backends.choose(parent.device, torch.float32))[1]
