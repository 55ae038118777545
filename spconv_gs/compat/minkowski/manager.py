"""The coordinate manager: it names sets of voxels, and so decides where each layer's outputs lie."""

import itertools
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from kernel_maps.geometry import Geometry, PerAxis, Shape, per_axis
from spconv_gs import backends, matching
from spconv_gs.compat.minkowski import quantization
from spconv_gs.compat.minkowski.coordinates import (
    CoordinateMapKey,
    Name,
    Points,
    Voxels,
    as_int32,
    check_coordinates,
    in_units,
)
from spconv_gs.compat.minkowski.interpolation import corner_pairs
from spconv_gs.compat.minkowski.kernels import (
    KernelGenerator,
    Window,
    between,
    cells_of,
    check_dimension,
    common_unit,
    geometry_of,
    products,
    quotients,
)
from spconv_gs.compat.minkowski.modes import MinkowskiAlgorithm, RegionType
from spconv_gs.compat.minkowski.quantization import Merged
from spconv_gs.compat.missing import Missing
from spconv_gs.compiling import is_compiling
from spconv_gs.functional.maps import traced_map
from spconv_gs.grid import Grid


class CoordinateManager:
    """It keeps every set of voxels, with its maps, for as long as any of its tensors lives."""

    def __init__(
        self,
        D: int = 0,
        num_threads: int = -1,
        coordinate_map_type: Any = None,
        allocator_type: Any = None,
        minkowski_algorithm: MinkowskiAlgorithm | None = None,
    ) -> None:
        check_dimension(D)
        self.D, self.minkowski_algorithm = D, minkowski_algorithm or MinkowskiAlgorithm.DEFAULT
        self._voxels: dict[Name, Voxels] = {}
        self._points: dict[Name, Points] = {}
        # For a field and voxels that were made from it.
        self._merges: dict[tuple[Name, Name], Merged] = {}

    def insert_and_map(
        self, coordinates: Tensor, tensor_stride: PerAxis = 1, string_id: str = ""
    ) -> tuple[CoordinateMapKey, Merged]:
        voxels, merged = self._insert(coordinates, tensor_stride, string_id)
        return voxels.key, merged or quantization.unmerged(coordinates)

    def insert_field(self, coordinates: Tensor, tensor_stride: PerAxis = 1, string_id: str = "") -> CoordinateMapKey:
        check_coordinates(coordinates, self.D)
        name = _unused(self._points, per_axis("tensor_stride", tensor_stride, self.D, 0), string_id)
        points = self._points[name] = Points(name, coordinates.detach().clone())
        return points.key

    def field_to_sparse_insert_and_map(
        self, field_map_key: CoordinateMapKey, sparse_tensor_stride: PerAxis, sparse_tensor_string_id: str = ""
    ) -> tuple[CoordinateMapKey, Merged]:
        points, stride = self._field(field_map_key), per_axis("tensor_stride", sparse_tensor_stride, self.D, 1)
        cells, merged = quantization.distinct(points.cells(stride))
        voxels = self._add(stride, sparse_tensor_string_id, stride, Grid.from_coords(cells, None, None))
        self._merges[points.name, voxels.name] = merged
        return voxels.key, merged

    def exists_field_to_sparse(self, field_map_key: CoordinateMapKey, sparse_map_key: CoordinateMapKey) -> bool:
        return (field_map_key._name, sparse_map_key._name) in self._merges

    def field_to_sparse_keys(self, field_map_key: CoordinateMapKey) -> list[CoordinateMapKey]:
        return [self._voxels[sparse].key for field, sparse in self._merges if field == field_map_key._name]

    def get_field_to_sparse_map(self, field_map_key: CoordinateMapKey, sparse_map_key: CoordinateMapKey) -> Merged:
        if not self.exists_field_to_sparse(field_map_key, sparse_map_key):
            raise ValueError(f"{sparse_map_key} was not made from that field: use field_to_sparse_map")
        return self._merges[field_map_key._name, sparse_map_key._name]

    def field_to_sparse_map(
        self, field_map_key: CoordinateMapKey, sparse_map_key: CoordinateMapKey
    ) -> tuple[Tensor, Tensor]:
        """The voxel of each point that has one, and those points."""
        return _found(self._rows_of(self._field(field_map_key).positions.float(), self._find(sparse_map_key)))

    def stride(self, coordinate_map_key: CoordinateMapKey, stride: PerAxis, string_id: str = "") -> CoordinateMapKey:
        steps = per_axis("stride", stride, self.D, 1)
        return self._strided(self._find(coordinate_map_key), steps, string_id, torch.float32).key

    def stride_map(self, in_key: CoordinateMapKey, stride_key: CoordinateMapKey) -> tuple[Tensor, Tensor]:
        """Rows of the finer voxels, and the coarser voxel that holds each."""
        return _found(self._rows_of(self._find(in_key).coordinates(), self._find(stride_key)))[::-1]

    def origin(self) -> CoordinateMapKey:
        return self._origin().key

    origin_field = origin

    def number_of_unique_batch_indices(self) -> int:
        return self._origin().grid.rows

    def origin_map(self, key: CoordinateMapKey) -> tuple[Tensor, list[Tensor]]:
        """The samples that have voxels, and the rows of each sample up to the last."""
        return self._rows_by_sample(self._find(key).grid.coords[:, 0])

    def origin_field_map(self, key: CoordinateMapKey) -> tuple[Tensor, list[Tensor]]:
        return self._rows_by_sample(self._field(key).positions[:, 0])

    def size(self, coordinate_map_key: CoordinateMapKey) -> int:
        if coordinate_map_key._name not in self._voxels and coordinate_map_key._name in self._points:
            return self._field(coordinate_map_key).positions.shape[0]
        return self._find(coordinate_map_key).grid.rows

    def get_coordinates(self, coords_key_or_tensor_strides: Any) -> Tensor:
        return self._find(coords_key_or_tensor_strides).coordinates()

    def get_coordinate_field(self, coords_key_or_tensor_strides: CoordinateMapKey) -> Tensor:
        return self._field(coords_key_or_tensor_strides).coordinates().float()

    def kernel_map(
        self,
        in_key: Any,
        out_key: Any,
        stride: PerAxis = 1,
        kernel_size: PerAxis = 3,
        dilation: PerAxis = 1,
        region_type: RegionType = RegionType.HYPER_CUBE,
        region_offset: Tensor | None = None,
        is_transpose: bool = False,
        is_pool: bool = False,
    ) -> dict[int, Tensor]:
        """For each offset that has pairs, their input and output rows as [2, pairs]."""
        kernel = KernelGenerator(kernel_size, stride, dilation, False, region_type, region_offset, dimension=self.D)
        window, order = kernel.window(), -1 if is_transpose else 1
        fine, coarse = (self._find(in_key), self._find(out_key))[::order]
        grid, geometry = between(fine, coarse, window, True, is_pool)
        tables = coarse.grid.level.map_from(grid.level, geometry, backends.choose(grid.device, torch.float32))
        pairs = [torch.stack(tuple(rows)[::order]).int() for rows in tables.gather(False).table.pairs]
        if is_pool and window.size == window.stride:
            pairs = [torch.cat(pairs, 1)]
        return {offset: rows for offset, rows in enumerate(pairs) if rows.shape[1]}

    get_kernel_map = kernel_map
    get_unique_coordinate_map_key = Missing("insert_and_map gives each call a key of its own")

    def union_map(self, in_keys: Sequence[CoordinateMapKey], out_key: CoordinateMapKey) -> list[Tensor]:
        """Sets `out_key`. For each input, its rows and theirs in the union as [2, rows]."""
        union, rows = self._union([self._find(key) for key in in_keys])
        out_key.set_key(*union.name)
        return [torch.stack([torch.arange(len(each), device=each.device), each]) for each in rows]

    def interpolation_map_weight(self, key: CoordinateMapKey, samples: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        return corner_pairs(self._find(key), samples)

    def __repr__(self) -> str:
        sets = "".join(f"\n  {voxels.key}: {voxels.grid.rows} voxels" for voxels in self._voxels.values())
        return f"CoordinateManager(D={self.D}{sets})"

    def _find(self, key: Any) -> Voxels:
        """By a key, or else the first with a tensor stride."""
        if isinstance(key, CoordinateMapKey):
            found = self._voxels.get(key._name)
        else:
            stride = per_axis("tensor_stride", key, self.D, 0)
            found = next((self._voxels[name] for name in self._voxels if name[0] == stride), None)
        if found is None:
            raise ValueError(f"this coordinate manager has no voxels for {key}: is that of another manager?")
        return found

    def _field(self, key: CoordinateMapKey) -> Points:
        if key._name not in self._points:
            raise ValueError(f"this coordinate manager has no field for {key}: is that of another manager?")
        return self._points[key._name]

    def _add(self, stride: Shape, string_id: str, unit: Shape, grid: Grid) -> Voxels:
        name = _unused(self._voxels, stride, string_id)
        voxels = self._voxels[name] = Voxels(name, unit, grid)
        return voxels

    def _insert(
        self, coordinates: Tensor, tensor_stride: PerAxis, string_id: str = "", dtype: torch.dtype = torch.float32
    ) -> tuple[Voxels, Merged | None]:
        check_coordinates(coordinates, self.D)
        stride = per_axis("tensor_stride", tensor_stride, self.D, 0)
        if 0 in stride and any(stride):
            raise ValueError(f"tensor_stride must be positive, got {stride}")
        coordinates, unit = as_int32(coordinates), (1,) * self.D
        if max(stride) > 1 and not (coordinates[:, 1:] % coordinates.new_tensor(stride)).any():
            unit = stride
        grid, merged = quantization.grid_of(in_units(coordinates, unit), dtype)
        return self._add(stride, string_id, unit, grid), merged

    def _strided(self, source: Voxels, stride: Shape, string_id: str, dtype: torch.dtype) -> Voxels:
        coarser = products(source.stride, stride)
        if known := self._voxels.get(name := (coarser, string_id or source.name[1])):
            return known
        if geometry := cells_of(coarser, source.unit):
            return self._add(*name, coarser, _generated(source.grid, geometry, dtype))
        return self._add(*name, coarser, matching.coarsened(source.grid, quotients(coarser, source.unit)[::-1]))

    def _outputs(self, source: Voxels, window: Window, transposed: bool, expand: bool, dtype: torch.dtype) -> Voxels:
        """Those of a layer that is not told where."""
        if not transposed and not expand:
            return self._strided(source, window.stride, "", dtype)
        if not transposed:
            stride = unit = products(source.stride, window.stride)
            # The windows around the inputs choose the sites, though those around the outputs do the sums.
            geometry = geometry_of("regular", window, source.stride, stride, source.unit, mirrored=True)
            return self._add(stride, "", unit, _generated(source.grid, geometry, dtype))
        stride = quotients(source.stride, window.stride)
        if products(stride, window.stride) != source.stride:
            raise ValueError(
                f"a transposed layer of stride {window.stride} must divide the tensor stride {source.stride}: "
                "give the SparseTensor a larger tensor_stride"
            )
        if not expand and (known := self._voxels.get((stride, ""))):
            return known
        unit = common_unit(source.unit, stride)
        geometry = geometry_of("transposed", window, stride, source.unit, unit)
        return self._add(stride, "", unit, _generated(source.grid, geometry, dtype))

    def _union(self, parts: Sequence[Voxels]) -> tuple[Voxels, list[Tensor]]:
        stride = tuple(map(min, zip(*(part.stride for part in parts), strict=True)))
        unit = common_unit(stride, *(part.unit for part in parts))
        grid, rows = matching.union([part.grid_in(unit) for part in parts])
        return self._add(stride, "merge", unit, grid), list(rows)

    def _rows_of(self, coordinates: Tensor, voxels: Voxels) -> Tensor:
        """The row of the voxel whose cell holds each of these, or -1."""
        if not any(voxels.stride):
            raise ValueError("the voxels of a global pool have no cells: use MinkowskiBroadcast")
        cells = in_units(coordinates, voxels.stride)
        if not voxels.aligned:
            cells = cells * cells.new_tensor((1, *quotients(voxels.stride, voxels.unit)[::-1]))
        return matching.rows_in(voxels.grid, cells)

    def _origin(self) -> Voxels:
        """One voxel for each sample of the first coordinates, in ascending order."""
        name = (0,) * self.D, ""
        if name not in self._voxels:
            if not (self._voxels or self._points):
                raise ValueError("this coordinate manager has no coordinates yet")
            samples = self._first_samples().unique().int()
            coords = torch.nn.functional.pad(samples[:, None], (0, self.D))
            self._add(*name, (1,) * self.D, Grid.of_checked(coords, None, None))
        return self._voxels[name]

    def _first_samples(self) -> Tensor:
        if self._voxels:
            return self._voxels[next(iter(self._voxels))].grid.coords[:, 0]
        return self._points[next(iter(self._points))].positions[:, 0]

    def _rows_by_sample(self, sample_of_row: Tensor) -> tuple[Tensor, list[Tensor]]:
        numbers, (ordered, rows) = self._origin().grid.coords[:, 0].long(), sample_of_row.long().sort(stable=True)
        counts = ordered.bincount(minlength=int(numbers[-1]) + 1 if len(numbers) else 0)
        return numbers, list(rows.split(counts.tolist()))


def _unused(names: dict[Name, Any], stride: Shape, string_id: str) -> Name:
    """MinkowskiEngine adds random letters. Numbers keep a model's keys the same in every call."""
    if (stride, string_id) not in names:
        return stride, string_id
    return next(name for n in itertools.count(len(names)) if (name := (stride, f"{string_id}-{n}")) not in names)


def _generated(grid: Grid, geometry: Geometry, dtype: torch.dtype) -> Grid:
    if is_compiling():
        return traced_map(grid, geometry, dtype, False, None)[2]
    return grid.convolved(geometry, backends.choose(grid.device, dtype))[1]


def _found(rows: Tensor) -> tuple[Tensor, Tensor]:
    places = (rows >= 0).nonzero()[:, 0]
    return rows[places], places
