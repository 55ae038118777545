"""A grid owns coordinates, knows the grid that it came from, and caches its maps."""

import functools
from typing import Any, cast

import torch
from torch import Tensor
from torch._subclasses import FakeTensor
from torch.compiler import is_dynamo_compiling

from kernel_maps.box import MAX_COORDINATE, Box
from kernel_maps.geometry import Geometry, PerAxis, Shape, per_axis
from kernel_maps.map_tables import MapTables
from kernel_maps.sites import Sites, check_layout, owned_coords
from spconv_gs import edits, serialization
from spconv_gs.ancestry import Origin, same_origin, way_back
from spconv_gs.autograd.function import untransformed, unwrapped_coords
from spconv_gs.autograd.profiling import recorded
from spconv_gs.autograd.samples import Samples
from spconv_gs.backends.base import Backend
from spconv_gs.compiling import is_compiling
from spconv_gs.custom_ops import grids as operators
from spconv_gs.custom_ops.cache import encode


class _Level:
    """The lasting part of a grid. It points only at levels made from it, so no cycle waits for the collector."""

    def __init__(self, coords: Tensor, shape: Shape | None, sites: Sites | None = None, traced: bool = False) -> None:
        self.coords = coords
        (rows, columns), device = coords.shape, coords.device
        self.layout = device, device.type, rows, columns - 1
        # Whether an operator made the coordinates, and so knows their bounds.
        self.traced = traced
        self.traced_out: dict[tuple[int, ...], _Level] = {}
        # Users get a copy, so that an edit in place cannot reach a table that backward has yet to build.
        self.shown: edits.Watch | None = None
        self.shape = shape
        self.sites = sites
        self.samples: Samples | None = None
        self.maps_out: dict[Geometry, tuple[MapTables, _Level | None]] = {}
        # The latest map from another grid alone, or a lasting target would keep every source alive.
        self.maps_in: dict[Geometry, MapTables] = {}


class Grid:
    __slots__ = ("_counted", "_level", "device", "device_type", "given_batch_size", "ndim", "origins", "rows", "shape")

    def __init__(self, level: _Level, batch_size: int | None, origins: tuple[Origin, ...] = ()) -> None:
        self._level = level
        self.given_batch_size = batch_size
        self._counted: int | None = None
        # Several only after a sum.
        self.origins = origins
        self.shape = level.shape
        self.device, self.device_type, self.rows, self.ndim = level.layout

    @classmethod
    def of(cls, coords: Tensor, shape: PerAxis | None, batch_size: int | None, *origins: Origin) -> "Grid":
        if origins and origins[0] is None:  # As in pickles from before format 1.
            origins = ()
        if is_compiling():
            sizes: Any = [shape] * (coords.shape[1] - 1) if isinstance(shape, int) else shape
            sizes = None if sizes is None else traced_sizes(sizes)
            coords = operators.grid(coords, sizes, batch_size, False)
            return cls(_Level(coords, None if sizes is None else tuple(sizes), traced=True), batch_size, origins)
        if isinstance(coords, FakeTensor):  # torch.export prepares its inputs before it starts to trace.
            return cls(_Level(coords, cast(Shape, shape)), batch_size, origins)
        refuse_tracing()
        with untransformed():
            coords = owned_coords(unwrapped_coords(coords))
        bounds = None if shape is None else per_axis("shape", shape, coords.shape[1] - 1, 1, MAX_COORDINATE)
        if batch_size is not None:
            (batch_size,) = per_axis("batch_size", batch_size, 1, 0)
        grid = cls(_Level(coords, bounds), batch_size, origins)
        # On a GPU the check waits for the first map, whose read-back it shares.
        if grid.device_type == "cpu":
            grid.checked_box(bounds)
        return grid

    @classmethod
    def of_checked(cls, coords: Tensor, shape: Shape | None, batch_size: int | None, *origins: Origin) -> "Grid":
        """Takes over coordinates that the engine made."""
        return cls(_Level(coords, shape), batch_size, origins)

    def descending_from(self, origins: tuple[Origin, ...], batch_size: int | None = None) -> "Grid":
        """The same voxels and maps, with other origins and perhaps another batch size."""
        if batch_size is None and len(origins) == len(self.origins) and all(map(same_origin, origins, self.origins)):
            return self
        return Grid(self._level, self.given_batch_size if batch_size is None else batch_size, origins)

    def checked_box(self, shape: Shape | None) -> Box:
        """The exact bounding box, once it is known to lie within `shape` and the batch."""
        with untransformed():
            return Box.around(self.coords).check(shape, self.given_batch_size)

    @property
    def batch_size(self) -> int:
        if self.given_batch_size is not None:
            return self.given_batch_size
        # A stride may drop the last sample's voxels, so the finest grid decides.
        if self.origins:
            return functools.reduce(torch.sym_max, [origin.parent.batch_size for origin in self.origins])
        if is_compiling():
            return operators.count_samples(self.coords)
        if self._counted is None:
            self._counted = self.checked_box(self.shape).high[0] + 1
        return self._counted

    @property
    def coords(self) -> Tensor:
        """For the engine alone."""
        return (self._level if is_compiling() else self._unedited_level()).coords

    def shown_coords(self) -> Tensor:
        level = self._level
        if is_compiling():
            return level.coords.clone()
        if level.shown is None:
            level.shown = edits.show(level.coords)
        return level.shown.tensor

    def sites(self, backend: Backend) -> Sites:
        level = self._unedited_level()
        if level.sites is None:
            with untransformed(), recorded("index_voxels"):
                level.sites = backend.sites.index(level.coords, self.shape, self.given_batch_size)
        return level.sites

    def samples(self, backend: Backend) -> Samples:
        self.sites(backend).streams.join()
        level, batch_size = self._level, self.batch_size
        if level.samples is None or level.samples.batch_size != batch_size:
            with untransformed():
                level.samples = Samples(level.coords[:, 0], batch_size)
        return level.samples

    def convolved(self, geometry: Geometry, backend: Backend) -> tuple[MapTables, "Grid"]:
        """The map of a convolution or pool over this grid, and the grid of its output."""
        found = self._level.maps_out.get(geometry)
        if found is not None and found[1] is None and self._level.shown is None:
            return found[0], self
        maps = self._unedited_level().maps_out
        if found is None or (found[1] is not None and found[1].shown is not None and found[1].shown.edited):
            shape = geometry.output_shape(self.shape)
            with untransformed():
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
        return tables, Grid(child, self.given_batch_size, (Origin(self, geometry),))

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
        parent, made_by = way_back(self, geometry)
        return self.map_from(parent, made_by, backend), parent

    def build_like(self, other: "Grid", backend: Backend) -> None:
        """Build the maps that `other` and the grids made from it hold."""
        pending = [(self, other._level)]
        for grid, model in pending:
            for geometry, (model_tables, model_child) in model.maps_out.items():
                tables, child = grid.convolved(geometry, backend)
                tables.build_like(model_tables)
                if model_child is not None:
                    pending.append((child, model_child))

    def traced_coords(self) -> Tensor:
        """What stands for this grid in the operators."""
        if self._level.traced:
            return self._level.coords
        return operators.grid(self._level.coords, self._sizes(), self.given_batch_size, True)

    def traced_map(
        self, geometry: Geometry, dtype: torch.dtype, inverse: bool = False, target: "Grid | None" = None
    ) -> tuple[Tensor, Tensor, "Grid"]:
        """The operators' view of a layer over this grid: its map's inputs and outputs, and the grid of its result."""
        coords = self.traced_coords()
        if target is None and inverse:
            target = way_back(self, geometry).parent
        elif target is None and geometry.kind == "submanifold":
            return coords, coords, self
        elif target is None:
            # Branches with one geometry share a level, so that the graph knows their rows to be the same.
            made = self._level.traced_out if self._level.traced and not is_dynamo_compiling() else {}
            level = made.get(key := tuple(encode(geometry)))
            if level is None:
                outputs = operators.generate(coords, list(key), self._sizes(), dtype)
                level = made[key] = _Level(outputs, geometry.output_shape(self.shape, False), traced=True)
            target = Grid(level, self.given_batch_size, (Origin(self, geometry),))
        self.check_alike(target, "a convolution onto chosen coordinates")
        return (target.traced_coords(), coords, target) if inverse else (coords, target.traced_coords(), target)

    def _sizes(self) -> list[int] | None:
        return None if self.shape is None else list(self.shape)

    def select(self, rows: Tensor) -> "Grid":
        """Some of the rows, with this grid's ancestry."""
        return Grid.of(self.coords[rows], self.shape, self.batch_size, *self.origins)

    def check_alike(self, other: "Grid", operation: str) -> None:
        if other.device != self.device:
            raise ValueError(f"{operation} needs one device, got {self.device} and {other.device}")
        if other.ndim != self.ndim:
            raise ValueError(f"{operation} needs equal numbers of axes, got {self.ndim} and {other.ndim}")

    def shares_level(self, other: "Grid") -> bool:
        return other._level is self._level

    def has_voxels_of(self, other: "Grid") -> bool:
        """Whether the two grids have the same rows in the same order. A graph knows only of identical grids."""
        if other._level is self._level or is_compiling():
            return other._level is self._level
        return other.rows == self.rows and bool((other.coords == self.coords).all())

    def to(self, device: torch.device, non_blocking: bool = False) -> "Grid":
        """The same coordinates and ancestry there. Maps stay behind, and come out the same when built again."""
        if device == self.device:
            return self
        origins = [Origin(parent.to(device, non_blocking), geometry) for parent, geometry in self.origins]
        # Coordinates on the CPU are read at once, so that copy has to block.
        coords = self.coords.to(device, non_blocking=non_blocking and device.type != "cpu")
        return Grid.of(coords, self.shape, self.given_batch_size, *origins)

    def pinned(self) -> "Grid":
        return Grid(_Level(self.coords.pin_memory(), self.shape), self.given_batch_size, self.origins)

    def __reduce__(self) -> tuple[Any, ...]:
        origins = [(parent, encode(geometry)) for parent, geometry in self.origins]
        return serialization.reduced("grid", self.coords, self.shape, self.given_batch_size, origins)

    def _unedited_level(self) -> _Level:
        level = self._level
        if level.shown is not None:
            level.shown.refuse_edits()
        if torch._C._get_tracing_state():
            refuse_tracing()
        return level


def _stored_grid(coords: Tensor, shape: Shape | None, batch_size: int | None, origins: list[Any]) -> Grid:
    """Reads no value, as torch's older format fills its tensors last. The first map checks them."""
    if coords.dtype != check_layout(coords) or not coords.is_contiguous():
        raise ValueError(f"a stored grid has contiguous int32 or int64 coords, got {coords.dtype} {coords.stride()}")
    made_by = (Origin(parent, serialization.stored_geometry(numbers)) for parent, numbers in origins)
    return Grid.of_checked(coords, shape, batch_size, *made_by)


serialization.READERS["grid"] = _stored_grid


def traced_sizes(shape: Any) -> list[Any]:
    """Plain integers, except that a symbolic size stays one."""
    sizes = shape.tolist() if hasattr(shape, "tolist") else shape
    return [size if isinstance(size, (int, torch.SymInt)) else size.item() for size in sizes]


def refuse_tracing() -> None:
    if torch.jit.is_tracing():
        raise RuntimeError(
            "torch.jit.trace cannot record sparse layers: it would keep this cloud's maps for every other"
        )
