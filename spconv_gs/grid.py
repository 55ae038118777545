"""A grid owns coordinates, knows the grid that it came from, and leads to its maps."""

import functools
from collections.abc import Sequence
from typing import Any, NamedTuple, cast

import torch
from torch import Tensor
from torch.compiler import is_dynamo_compiling

from kernel_maps.box import MAX_COORDINATE, Box
from kernel_maps.geometry import Geometry, PerAxis, Shape, per_axis
from kernel_maps.map_tables import MapTables
from kernel_maps.sites import check_layout, owned_coords
from spconv_gs import edits, serialization
from spconv_gs._torch import FakeTensor
from spconv_gs.autograd.function import untransformed, unwrapped_coords
from spconv_gs.backends.base import Backend
from spconv_gs.compiling import is_compiling, is_recording
from spconv_gs.custom_ops import grids as operators
from spconv_gs.custom_ops.cache import encode
from spconv_gs.custom_ops.lookup import searcher
from spconv_gs.map_cache import Level, TracedLevel, refuse_jit_trace


class Origin(NamedTuple):
    """A layer that made a grid, or one term of it."""

    parent: "Grid"
    geometry: Geometry


class Grid:
    __slots__ = ("_counted", "device", "device_type", "given_batch_size", "level", "ndim", "origins", "rows", "shape")

    def __init__(self, level: Level, batch_size: int | None, origins: tuple[Origin, ...] = ()) -> None:
        self.level = level
        self.given_batch_size = batch_size
        self._counted: int | None = None
        # Several only after a sum.
        self.origins = origins
        self.shape = level.shape
        self.device, self.device_type, self.rows, self.ndim = level.layout

    @classmethod
    def from_coords(cls, coords: Tensor, shape: PerAxis | None, batch_size: int | None, *origins: Origin) -> "Grid":
        if is_compiling():
            sizes: Any = [shape] * (coords.shape[1] - 1) if isinstance(shape, int) else shape
            sizes = None if sizes is None else traced_sizes(sizes)
            batch_size = batch_size if batch_size is None else traced_sizes([batch_size])[0]
            coords = operators.grid(coords, sizes, batch_size, False)
            return cls(TracedLevel(coords, None if sizes is None else tuple(sizes), batch_size), batch_size, origins)
        if isinstance(coords, FakeTensor):  # torch.export prepares its inputs before it starts to trace.
            return cls.of_checked(coords, cast(Shape, shape), batch_size, *origins)
        refuse_jit_trace()
        with untransformed():
            coords = owned_coords(unwrapped_coords(coords))
        bounds = None if shape is None else per_axis("shape", shape, coords.shape[1] - 1, 1, MAX_COORDINATE)
        if batch_size is not None:
            (batch_size,) = per_axis("batch_size", batch_size, 1, 0)
        grid = cls(Level(coords, bounds, batch_size), batch_size, origins)
        # On a GPU the check waits for the first map, whose read-back it shares.
        if grid.device_type == "cpu":
            grid.checked_box(bounds)
        return grid

    @classmethod
    def of_checked(cls, coords: Tensor, shape: Shape | None, batch_size: int | None, *origins: Origin) -> "Grid":
        """Takes over coordinates that the engine made."""
        return cls(Level(coords, shape, batch_size), batch_size, origins)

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
        if not is_compiling():
            self.level.check_usable()
        return self.level.coords

    def shown_coords(self) -> Tensor:
        level = self.level
        if is_compiling():
            return level.coords.clone()
        if level.shown is None:
            level.shown = edits.show(level.coords)
        return level.shown.tensor

    def convolved(self, geometry: Geometry, backend: Backend) -> tuple[MapTables, "Grid"]:
        """The map of an eager convolution or pool over this grid, and the grid of its output."""
        level = self.level
        if geometry.kind == "submanifold" and level.shown is None and (found := level.maps_out.get(geometry)):
            return found[0], self
        tables, child = level.convolved(geometry, backend)
        return tables, self if child is None else Grid(child, self.given_batch_size, (Origin(self, geometry),))

    def select(self, rows: Tensor) -> "Grid":
        """Some of the rows, with this grid's ancestry."""
        return Grid.from_coords(self.coords[rows], self.shape, self.batch_size, *self.origins)

    def rows_by_sample(self, samples: int) -> tuple[Tensor, ...]:
        """The rows of each of the first `samples` samples, ascending."""
        if not is_compiling():
            self.checked_box(self.shape)
        elif not is_recording():
            raise RuntimeError("an exported graph cannot split a tensor by sample: do that outside it")
        sample = self.coords[:, 0]
        return sample.argsort(stable=True).split(sample.bincount(minlength=samples).tolist())[:samples]

    def split(self, rows: Sequence[Tensor], done: dict["Grid", list["Grid"]]) -> list["Grid"]:
        """Each sample, from its `rows`, as sample 0 of a grid with its part of the ancestry. `done` starts empty."""
        for parent, _ in self.origins:
            if parent not in done:
                done[parent] = parent.split(parent.rows_by_sample(len(rows)), done)
        coords, grids = self.coords.clone(), []
        coords[:, 0] = 0
        for sample, its_rows in enumerate(rows):
            origins = [Origin(done[parent][sample], geometry) for parent, geometry in self.origins]
            grids.append(Grid.from_coords(coords[its_rows], self.shape, 1, *origins))
        return grids

    def check_alike(self, other: "Grid", operation: str) -> None:
        if other.device != self.device:
            raise ValueError(f"{operation} needs one device, got {self.device} and {other.device}")
        if other.ndim != self.ndim:
            raise ValueError(f"{operation} needs equal numbers of axes, got {self.ndim} and {other.ndim}")

    def shares_level(self, other: "Grid") -> bool:
        return other.level is self.level

    def has_distinct_sites(self) -> bool:
        """Whether it is known to have no duplicates. A graph never knows."""
        return not is_compiling() and not self.level.sites(searcher(self.device)).has_duplicates

    def has_voxels_of(self, other: "Grid") -> bool:
        """Whether the two grids have the same rows in the same order. A graph knows only of identical grids."""
        if other.level is self.level or is_compiling():
            return other.level is self.level
        return other.rows == self.rows and bool((other.coords == self.coords).all())

    def to(self, device: torch.device, non_blocking: bool = False) -> "Grid":
        """The same coordinates and ancestry there. Maps stay behind, and come out the same when built again."""
        if device == self.device:
            return self
        origins = [Origin(parent.to(device, non_blocking), geometry) for parent, geometry in self.origins]
        # Coordinates on the CPU are read at once, so that copy has to block.
        coords = self.coords.to(device, non_blocking=non_blocking and device.type != "cpu")
        return Grid.from_coords(coords, self.shape, self.given_batch_size, *origins)

    def pinned(self) -> "Grid":
        return Grid.of_checked(self.coords.pin_memory(), self.shape, self.given_batch_size, *self.origins)

    def __reduce__(self) -> tuple[Any, ...]:
        origins = [(parent, encode(geometry)) for parent, geometry in self.origins]
        return serialization.reduced("grid", self.coords, self.shape, self.given_batch_size, origins)


def _stored_grid(coords: Tensor, shape: Shape | None, batch_size: int | None, origins: list[Any]) -> Grid:
    """Reads no value, as torch's older format fills its tensors last. The first map checks them."""
    if coords.dtype != check_layout(coords) or not coords.is_contiguous():
        raise ValueError(f"a stored grid has contiguous int32 or int64 coords, got {coords.dtype} {coords.stride()}")
    made_by = (Origin(parent, serialization.stored_geometry(numbers)) for parent, numbers in origins)
    return Grid.of_checked(coords, shape, batch_size, *made_by)


serialization.READERS["grid"] = _stored_grid


def traced_coords(grid: Grid) -> Tensor:
    """What stands for a grid in the operators."""
    if isinstance(grid.level, TracedLevel):
        return grid.level.coords
    return operators.grid(grid.level.coords, _sizes(grid), grid.given_batch_size, True)


def _sizes(grid: Grid) -> list[int] | None:
    return None if grid.shape is None else list(grid.shape)


def traced_outputs(grid: Grid, coords: Tensor, geometry: Geometry, dtype: torch.dtype) -> Grid:
    """In a graph, the grid of a layer's output. `coords` stands for `grid`, and `dtype` chooses the back end."""
    # Branches with one geometry share a level, so that the graph knows their rows to be the same.
    children = grid.level.children if isinstance(grid.level, TracedLevel) and not is_dynamo_compiling() else {}
    level = children.get(key := tuple(encode(geometry)))
    if level is None:
        shape = geometry.output_shape(grid.shape, False)
        if geometry.taps is None or geometry.floor:
            outputs = operators.generate(coords, list(key), _sizes(grid), dtype)
        else:
            outputs = operators.generate_by_taps(coords, list(key), _sizes(grid), dtype)
            outputs = operators.grid(outputs, None if shape is None else list(shape), None, True)
        level = children[key] = TracedLevel(outputs, shape, None)
    return Grid(level, grid.given_batch_size, (Origin(grid, geometry),))


def traced_sizes(shape: Any) -> list[Any]:
    """Plain integers, except that a symbolic size stays one."""
    sizes = shape.tolist() if hasattr(shape, "tolist") else shape
    return [size if isinstance(size, (int, torch.SymInt)) else size.item() for size in sizes]
