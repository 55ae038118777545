"""A grid owns coordinates, knows the grid that it came from, and caches its maps."""

from collections.abc import Callable
from fractions import Fraction
from typing import Any, NamedTuple

import torch
from torch import Tensor

from kernel_maps.box import MAX_COORDINATE, Box
from kernel_maps.geometry import Geometry, PerAxis, Shape, per_axis
from kernel_maps.map_tables import MapTables
from kernel_maps.segments import group_by_first_appearance
from kernel_maps.sites import Sites, owned_coords
from spconv_gs.backends.base import Backend
from spconv_gs.ops.samples import Samples


class WatchedTensor:
    """Notices edits in place."""

    def __init__(self, tensor: Tensor, copy: bool) -> None:
        if copy or tensor.is_inference():
            # A tensor made in inference mode has no version counter.
            with torch.inference_mode(False):
                tensor = tensor.clone()
        self.tensor = tensor
        self._version = tensor._version

    @property
    def edited(self) -> bool:
        return self.tensor._version != self._version


class _Level:
    """The lasting part of a grid. It points only at levels made from it, so no cycle waits for the collector."""

    def __init__(self, coords: Tensor, shape: Shape | None, sites: Sites | None = None) -> None:
        self.coords = coords
        # Users get a copy, so that an edit in place cannot reach a table that backward has yet to build.
        self.shown: WatchedTensor | None = None
        self.shape = shape
        self.sites = sites
        self.samples: Samples | None = None
        self.maps_out: dict[Geometry, tuple[MapTables, _Level | None]] = {}
        # The latest map from another grid alone, or a lasting target would keep every source alive.
        self.maps_in: dict[Geometry, MapTables] = {}


class Origin(NamedTuple):
    """The layer that made a grid."""

    parent: "Grid"
    geometry: Geometry


class Grid:
    __slots__ = ("_batch_size", "_level", "device", "ndim", "origin", "rows", "shape")

    def __init__(self, level: _Level, batch_size: int | None, origin: Origin | None = None) -> None:
        self._level = level
        self._batch_size = batch_size
        self.origin = origin
        self.shape = level.shape
        self.device = level.coords.device
        self.rows, columns = level.coords.shape
        self.ndim = columns - 1

    @classmethod
    def of(cls, coords: Tensor, shape: PerAxis | None, batch_size: int | None, origin: Origin | None = None) -> "Grid":
        refuse_tracing()
        coords = owned_coords(coords)
        bounds = None if shape is None else per_axis("shape", shape, coords.shape[1] - 1, 1, MAX_COORDINATE)
        if batch_size is not None:
            (batch_size,) = per_axis("batch_size", batch_size, 1, 0)
        grid = cls(_Level(coords, bounds), batch_size, origin)
        # On a GPU the check waits for the first map, whose read-back it shares.
        if coords.device.type == "cpu":
            grid.checked_box(bounds)
        return grid

    def checked_box(self, shape: Shape | None) -> Box:
        """The exact bounding box, once it is known to lie within `shape` and the batch."""
        return Box.around(self.coords).check(shape, self._batch_size)

    @property
    def batch_size(self) -> int:
        if self._batch_size is None:
            # A stride may drop the last sample's voxels, so the finest grid decides.
            origin = self.origin
            self._batch_size = origin.parent.batch_size if origin else self.checked_box(self.shape).high[0] + 1
        return self._batch_size

    @property
    def coords(self) -> Tensor:
        """For the engine alone."""
        return self._unedited_level().coords

    def shown_coords(self) -> Tensor:
        level = self._level
        if level.shown is None:
            level.shown = WatchedTensor(level.coords, copy=True)
        return level.shown.tensor

    def sites(self, backend: Backend) -> Sites:
        level = self._unedited_level()
        if level.sites is None:
            level.sites = backend.sites.index(self.coords, self.shape, self._batch_size)
        return level.sites

    def samples(self, backend: Backend) -> Samples:
        self.sites(backend).streams.join()
        if self._level.samples is None:
            self._level.samples = Samples(self.coords[:, 0], self.batch_size)
        return self._level.samples

    def convolved(self, geometry: Geometry, backend: Backend) -> tuple[MapTables, "Grid"]:
        """The map of a convolution or pool over this grid, and the grid of its output."""
        maps = self._unedited_level().maps_out
        found = maps.get(geometry)
        if found is None or (found[1] is not None and found[1].shown is not None and found[1].shown.edited):
            shape = geometry.output_shape(self.shape)
            tables = MapTables.generate(self.sites(backend), geometry, shape)
            outputs = tables.outputs
            found = maps[geometry] = (
                tables,
                None if outputs is tables.inputs else _Level(outputs.coords, shape, outputs),
            )
        tables, child = found
        if child is None:
            return tables, self
        child.maps_in[geometry] = tables
        return tables, Grid(child, self._batch_size, Origin(self, geometry))

    def map_from(self, source: "Grid", geometry: Geometry, backend: Backend) -> MapTables:
        """The map of a convolution from `source` onto this grid."""
        self.check_alike(source, "a convolution onto chosen coordinates")
        inputs, outputs = source.sites(backend), self.sites(backend)
        tables = self._level.maps_in.get(geometry)
        if tables is None or tables.inputs is not inputs:
            tables = self._level.maps_in[geometry] = MapTables.between(inputs, outputs, geometry)
        return tables

    def inverted(self, geometry: Geometry, backend: Backend) -> tuple[MapTables, "Grid"]:
        """The map of the regular convolution or pool that made this grid, and the grid that it started from."""
        if self.origin is None or self.origin.geometry.kind != "regular":
            source = "given coordinates" if self.origin is None else "a transposed convolution"
            raise ValueError(
                f"an inverse layer undoes a regular convolution or pool, but this tensor's grid comes from {source}. "
                "Use ConvTranspose to generate new sites"
            )
        parent, made_by = self.origin
        if made_by[:5] != geometry[:5]:
            raise ValueError(f"the inverse layer has {geometry}, but the layer that it would undo had {made_by}")
        return self.map_from(parent, made_by, backend), parent

    def select(self, rows: Tensor) -> "Grid":
        """Some of the rows, with this grid's ancestry."""
        return Grid.of(self.coords[rows], self.shape, self.batch_size, self.origin)

    def check_alike(self, other: "Grid", operation: str) -> None:
        if other.device != self.device:
            raise ValueError(f"{operation} needs one device, got {self.device} and {other.device}")
        if other.ndim != self.ndim:
            raise ValueError(f"{operation} needs equal numbers of axes, got {self.ndim} and {other.ndim}")

    def has_voxels_of(self, other: "Grid") -> bool:
        """Whether the two grids have the same rows in the same order."""
        return other._level is self._level or (other.rows == self.rows and bool((other.coords == self.coords).all()))

    def moved(self, move: Callable[[Tensor], Tensor]) -> "Grid":
        """The same coordinates and ancestry elsewhere. Maps stay behind, and come out the same when built again."""
        origin = self.origin and Origin(self.origin.parent.moved(move), self.origin.geometry)
        return Grid.of(move(self.coords), self.shape, self._batch_size, origin)

    def pinned(self) -> "Grid":
        return Grid(_Level(self.coords.pin_memory(), self.shape), self._batch_size, self.origin)

    def __reduce__(self) -> tuple[Any, ...]:
        return Grid.of, (self.coords, self.shape, self._batch_size, self.origin)

    def _unedited_level(self) -> _Level:
        level = self._level
        if level.shown is not None and level.shown.edited:
            raise RuntimeError(
                "this tensor's coords were edited in place, so its maps would be stale. "
                "Make a new SparseTensor from the edited coordinates"
            )
        if torch._C._get_tracing_state():
            refuse_tracing()
        return level


def union(first: Grid, second: Grid) -> tuple[Grid, Tensor]:
    """The sites of both grids with the ancestry of the first, and the row there of each of their rows."""
    if first.shape != second.shape:
        raise ValueError(f"a union needs grids of one shape, got {first.shape} and {second.shape}")
    (first_root, first_scale), (second_root, second_scale) = _descent(first), _descent(second)
    if first_root is second_root and first_scale != second_scale:
        sizes = " and ".join(" x ".join(map(str, scale)) for scale in (first_scale, second_scale))
        raise ValueError(f"a union needs voxels of one size, but strides have made them {sizes}")
    coords = torch.cat([first.coords, second.coords])
    sites, row_of = group_by_first_appearance(Box.around(coords).check(first.shape).keys(coords))
    return Grid.of(coords[sites], first.shape, max(first.batch_size, second.batch_size), first.origin), row_of


def _descent(grid: Grid) -> tuple[_Level, list[Fraction]]:
    """The level that a grid descends from, and the size of its voxels in that level's."""
    scale = [Fraction(1)] * grid.ndim
    while grid.origin is not None:
        grid, geometry = grid.origin
        power = -1 if geometry.kind == "transposed" else 1
        scale = [size * Fraction(stride) ** power for size, stride in zip(scale, geometry.stride, strict=True)]
    return grid._level, scale


def refuse_tracing() -> None:
    if torch.jit.is_tracing():
        raise RuntimeError(
            "torch.jit.trace cannot record sparse layers: it would keep this cloud's maps for every other"
        )
