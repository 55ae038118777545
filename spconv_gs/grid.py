"""A grid owns coordinates, knows the grid that it came from, and caches its maps."""

from collections.abc import Callable
from fractions import Fraction
from typing import Any, NamedTuple, cast

import torch
from torch import Tensor
from torch._subclasses import FakeTensor
from torch.compiler import is_compiling, is_dynamo_compiling

from kernel_maps.box import MAX_COORDINATE, Box
from kernel_maps.geometry import Geometry, PerAxis, Shape, per_axis
from kernel_maps.map_tables import MapTables
from kernel_maps.sites import Sites, owned_coords
from spconv_gs.backends.base import Backend
from spconv_gs.operators import grids as operators
from spconv_gs.operators.cache import encode
from spconv_gs.ops.samples import Samples


class WatchedTensor:
    """Notices edits in place."""

    def __init__(self, tensor: Tensor, copy: bool) -> None:
        if is_dynamo_compiling():
            # It may leave the graph, where it counts as edited.
            self.tensor, self._version = tensor.clone() if copy else tensor, -1
            return
        if copy or tensor.is_inference():
            # A tensor made in inference mode has no version counter.
            with torch.inference_mode(False):
                tensor = tensor.clone()
        self.tensor = tensor
        self._version = tensor._version

    @property
    def edited(self) -> bool:
        return self._version < 0 or self.tensor._version != self._version


class _Level:
    """The lasting part of a grid. It points only at levels made from it, so no cycle waits for the collector."""

    def __init__(self, coords: Tensor, shape: Shape | None, sites: Sites | None = None, traced: bool = False) -> None:
        self.coords = coords
        # Whether an operator made the coordinates, and so knows their bounds.
        self.traced = traced
        self.traced_out: dict[tuple[int, ...], _Level] = {}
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
    __slots__ = ("_counted", "_level", "device", "device_type", "given_batch_size", "ndim", "origin", "rows", "shape")

    def __init__(self, level: _Level, batch_size: int | None, origin: Origin | None = None) -> None:
        self._level = level
        self.given_batch_size = batch_size
        self._counted: int | None = None
        self.origin = origin
        self.shape = level.shape
        self.device = level.coords.device
        self.device_type = self.device.type
        self.rows, columns = level.coords.shape
        self.ndim = columns - 1

    @classmethod
    def of(cls, coords: Tensor, shape: PerAxis | None, batch_size: int | None, origin: Origin | None = None) -> "Grid":
        if is_compiling():
            sizes: Any = [shape] * (coords.shape[1] - 1) if isinstance(shape, int) else shape
            sizes = None if sizes is None else traced_sizes(sizes)
            coords = operators.grid(coords, sizes, batch_size, False)
            return cls(_Level(coords, None if sizes is None else tuple(sizes), traced=True), batch_size, origin)
        if isinstance(coords, FakeTensor):  # torch.export prepares its inputs before it starts to trace.
            return cls(_Level(coords, cast(Shape, shape)), batch_size, origin)
        refuse_tracing()
        coords = owned_coords(coords)
        bounds = None if shape is None else per_axis("shape", shape, coords.shape[1] - 1, 1, MAX_COORDINATE)
        if batch_size is not None:
            (batch_size,) = per_axis("batch_size", batch_size, 1, 0)
        grid = cls(_Level(coords, bounds), batch_size, origin)
        # On a GPU the check waits for the first map, whose read-back it shares.
        if grid.device_type == "cpu":
            grid.checked_box(bounds)
        return grid

    @classmethod
    def of_checked(cls, coords: Tensor, shape: Shape | None, batch_size: int | None, origin: Origin | None) -> "Grid":
        """Takes over coordinates that the engine made."""
        return cls(_Level(coords, shape), batch_size, origin)

    def checked_box(self, shape: Shape | None) -> Box:
        """The exact bounding box, once it is known to lie within `shape` and the batch."""
        return Box.around(self.coords).check(shape, self.given_batch_size)

    @property
    def batch_size(self) -> int:
        if self.given_batch_size is not None:
            return self.given_batch_size
        # A stride may drop the last sample's voxels, so the finest grid decides.
        if self.origin is not None:
            return self.origin.parent.batch_size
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
            level.shown = WatchedTensor(level.coords, copy=True)
        return level.shown.tensor

    def sites(self, backend: Backend) -> Sites:
        level = self._unedited_level()
        if level.sites is None:
            level.sites = backend.sites.index(self.coords, self.shape, self.given_batch_size)
        return level.sites

    def samples(self, backend: Backend) -> Samples:
        self.sites(backend).streams.join()
        if self._level.samples is None:
            self._level.samples = Samples(self.coords[:, 0], self.batch_size)
        return self._level.samples

    def convolved(self, geometry: Geometry, backend: Backend) -> tuple[MapTables, "Grid"]:
        """The map of a convolution or pool over this grid, and the grid of its output."""
        found = self._level.maps_out.get(geometry)
        if found is not None and found[1] is None and self._level.shown is None:
            return found[0], self
        maps = self._unedited_level().maps_out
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
        return tables, Grid(child, self.given_batch_size, Origin(self, geometry))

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
        parent, made_by = self._undone_by(geometry)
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
            target = self._undone_by(geometry).parent
        elif target is None and geometry.kind == "submanifold":
            return coords, coords, self
        elif target is None:
            # Branches with one geometry share a level, so that the graph knows their rows to be the same.
            made = self._level.traced_out if self._level.traced and not is_dynamo_compiling() else {}
            level = made.get(key := tuple(encode(geometry)))
            if level is None:
                outputs = operators.generate(coords, list(key), self._sizes(), dtype)
                level = made[key] = _Level(outputs, geometry.output_shape(self.shape, False), traced=True)
            target = Grid(level, self.given_batch_size, Origin(self, geometry))
        self.check_alike(target, "a convolution onto chosen coordinates")
        return (target.traced_coords(), coords, target) if inverse else (coords, target.traced_coords(), target)

    def _sizes(self) -> list[int] | None:
        return None if self.shape is None else list(self.shape)

    def _undone_by(self, geometry: Geometry) -> Origin:
        if self.origin is None or self.origin.geometry.kind != "regular":
            source = "given coordinates" if self.origin is None else "a transposed convolution"
            raise ValueError(
                f"an inverse layer undoes a regular convolution or pool, but this tensor's grid comes from {source}. "
                "Use ConvTranspose to generate new sites"
            )
        made_by = self.origin.geometry
        if made_by != geometry and tuple(made_by)[:5] != tuple(geometry)[:5]:  # Torch 2.7 cannot trace a named slice.
            raise ValueError(f"the inverse layer has {geometry}, but the layer that it would undo had {made_by}")
        return self.origin

    def select(self, rows: Tensor) -> "Grid":
        """Some of the rows, with this grid's ancestry."""
        return Grid.of(self.coords[rows], self.shape, self.batch_size, self.origin)

    def check_alike(self, other: "Grid", operation: str) -> None:
        if other.device != self.device:
            raise ValueError(f"{operation} needs one device, got {self.device} and {other.device}")
        if other.ndim != self.ndim:
            raise ValueError(f"{operation} needs equal numbers of axes, got {self.ndim} and {other.ndim}")

    def has_voxels_of(self, other: "Grid") -> bool:
        """Whether the two grids have the same rows in the same order. A graph knows only of identical grids."""
        if other._level is self._level or is_compiling():
            return other._level is self._level
        return other.rows == self.rows and bool((other.coords == self.coords).all())

    def moved(self, move: Callable[[Tensor], Tensor]) -> "Grid":
        """The same coordinates and ancestry elsewhere. Maps stay behind, and come out the same when built again."""
        origin = self.origin and Origin(self.origin.parent.moved(move), self.origin.geometry)
        return Grid.of(move(self.coords), self.shape, self.given_batch_size, origin)

    def pinned(self) -> "Grid":
        return Grid(_Level(self.coords.pin_memory(), self.shape), self.given_batch_size, self.origin)

    def __reduce__(self) -> tuple[Any, ...]:
        return Grid.of, (self.coords, self.shape, self.given_batch_size, self.origin)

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
    (first_root, first_finer, first_coarser), (second_root, second_finer, second_coarser) = map(
        _descent, (first, second)
    )
    axes = list(zip(first_coarser, first_finer, second_coarser, second_finer, strict=True))
    if first_root is second_root and any(a * d != b * c for a, b, c, d in axes):
        sizes = " and ".join(" x ".join(str(Fraction(*axis[at : at + 2])) for axis in axes) for at in (0, 2))
        raise ValueError(f"a union needs voxels of one size, but strides have made them {sizes}")
    coords, row_of = (operators.union if is_compiling() else operators.united)(first.coords, second.coords)
    return Grid.of(coords, first.shape, torch.sym_max(first.batch_size, second.batch_size), first.origin), row_of


def _descent(grid: Grid) -> tuple[_Level, list[int], list[int]]:
    """The level that a grid descends from, and the products of the strides that made its voxels finer and coarser."""
    products = {"transposed": [1] * grid.ndim, "regular": [1] * grid.ndim}
    while grid.origin is not None:
        grid, geometry = grid.origin
        products[geometry.kind] = [a * b for a, b in zip(products[geometry.kind], geometry.stride, strict=True)]
    return grid._level, products["transposed"], products["regular"]


def traced_sizes(shape: Any) -> list[Any]:
    """Plain integers, except that a symbolic size stays one."""
    sizes = shape.tolist() if hasattr(shape, "tolist") else shape
    return [size if isinstance(size, (int, torch.SymInt)) else size.item() for size in sizes]


def refuse_tracing() -> None:
    if torch.jit.is_tracing():
        raise RuntimeError(
            "torch.jit.trace cannot record sparse layers: it would keep this cloud's maps for every other"
        )
