"""A layer's window, and the engine's geometry for it between two sets of voxels."""

import functools
import math
from typing import Any, NamedTuple

import torch

from kernel_maps.geometry import MAX_DIMENSIONS, MAX_OFFSETS, MAX_STEP, Geometry, Kind, PerAxis, Shape, per_axis
from spconv_gs.compat.minkowski.coordinates import Voxels
from spconv_gs.compat.minkowski.modes import RegionType
from spconv_gs.convert import minkowski_cross
from spconv_gs.grid import Grid


class Window(NamedTuple):
    size: Shape
    stride: Shape
    dilation: Shape
    cross: bool
    offsets: int
    # For a layer that keeps its voxels, unless their unit is another than their stride.
    submanifold: Geometry | None


class KernelGenerator:
    """Its attributes may be changed later, as in MinkowskiEngine."""

    def __init__(
        self,
        kernel_size: PerAxis = -1,
        stride: PerAxis = 1,
        dilation: PerAxis = 1,
        is_transpose: bool = False,
        region_type: RegionType = RegionType.HYPER_CUBE,
        region_offsets: Any = None,
        expand_coordinates: bool = False,
        axis_types: Any = None,
        dimension: int = -1,
    ) -> None:
        check_dimension(dimension)
        if region_offsets is not None and len(region_offsets):
            raise NotImplementedError("MinkowskiEngine 0.5 runs no region_offsets. spconv_gs.nn's layers take `taps`")
        if axis_types is not None and region_type == RegionType.HYPER_CUBE:
            raise ValueError("a HYPER_CUBE region takes no axis_types: MinkowskiEngine 0.5 has no hybrid regions")
        self.kernel_size = list(per_axis("kernel_size", kernel_size, dimension, 1))
        self.kernel_stride = list(per_axis("stride", stride, dimension, 1))
        self.kernel_dilation = list(per_axis("dilation", dilation, dimension, 1))
        self.region_type, self.axis_types = RegionType(region_type), axis_types
        self.region_offsets = torch.empty(0, dtype=torch.int32, device="cpu")
        self.dimension, self.expand_coordinates = dimension, expand_coordinates
        self.kernel_volume = self.window().offsets
        # With one axis MinkowskiEngine overlooks the stride here, which decides the shape of a stored kernel.
        self.requires_strided_coordinates = dimension == 1 or max(self.kernel_stride) == 1

    def window(self) -> Window:
        return _window(self.region_type, *self.kernel_size, *self.kernel_stride, *self.kernel_dilation)

    def get_kernel(self, tensor_stride: Any, is_transpose: bool) -> tuple[RegionType, torch.Tensor, int]:
        return self.region_type, self.region_offsets, self.kernel_volume

    def __repr__(self) -> str:
        region = RegionType(self.region_type).name
        return f"KernelGenerator({self.describe()}, {region}, expand_coordinates={self.expand_coordinates})"

    def describe(self) -> str:
        return f"kernel_size={self.kernel_size}, stride={self.kernel_stride}, dilation={self.kernel_dilation}"


def check_dimension(dimension: Any) -> None:
    if dimension not in range(1, MAX_DIMENSIONS + 1):
        raise ValueError(f"dimension is the number of axes, from 1 to {MAX_DIMENSIONS}, got {dimension}")


def convert_to_int_list(arg: Any, dimension: int) -> list[int]:
    return list(per_axis("the argument", arg, dimension, -MAX_STEP))


def convert_to_int_tensor(arg: Any, dimension: int) -> torch.Tensor:
    return torch.tensor(convert_to_int_list(arg, dimension), dtype=torch.int32)


def get_kernel_volume(
    region_type: RegionType, kernel_size: Any, region_offset: Any, axis_types: Any, dimension: int
) -> int:
    return KernelGenerator(
        kernel_size, 1, 1, False, region_type, region_offset, False, axis_types, dimension
    ).kernel_volume


@functools.cache
def _window(region: RegionType, *numbers: int) -> Window:
    axes, cross = len(numbers) // 3, region == RegionType.HYPER_CROSS
    size, stride, dilation = (tuple(map(int, numbers[start : start + axes])) for start in (0, axes, 2 * axes))
    if region == RegionType.CUSTOM:
        raise NotImplementedError("MinkowskiEngine 0.5 runs no CUSTOM region. spconv_gs.nn's layers take `taps`")
    if cross and not all(k % 2 for k in size):
        raise ValueError(f"a HYPER_CROSS region needs an odd kernel_size, got {size}")
    if not cross and math.prod(size) > MAX_OFFSETS:  # A pool can still use it.
        return Window(size, stride, dilation, cross, math.prod(size), None)
    centred = _geometry("submanifold", size, cross, (1,) * axes, dilation)
    keeps_voxels = max(stride) == 1 and _is_centred(size)
    return Window(size, stride, dilation, cross, centred.offsets, centred if keeps_voxels else None)


def taps_before(size: Shape) -> Shape:
    """An odd window is centred on its voxel, and an even one starts there."""
    return tuple(k // 2 if k % 2 else 0 for k in size)


def _is_centred(size: Shape) -> bool:
    """Whether the engine's submanifold layers place it alike."""
    return taps_before(size) == tuple((k - 1) // 2 for k in size)


@functools.cache
def _geometry(kind: Kind, size: Shape, cross: bool, stride: Shape, dilation: Shape, mirrored: bool = False) -> Geometry:
    before = [k - 1 - taps if mirrored else taps for k, taps in zip(size, taps_before(size), strict=True)]
    padding = 0 if kind == "submanifold" else [taps * step for taps, step in zip(before, dilation, strict=True)][::-1]
    taps = [tap[::-1] for tap in minkowski_cross(size)] if cross and max(size) > 1 else None
    return Geometry.of(kind, len(size), size[::-1], stride[::-1], padding, dilation[::-1], taps=taps)


def geometry_of(
    kind: Kind, window: Window, fine: Shape, coarse: Shape, unit: Shape, mirrored: bool = False
) -> Geometry:
    """On a finer grid of `unit`, whose tensor stride is `fine`. The coarser grid's unit is `coarse`."""
    if not any(fine):  # All of a window's offsets are multiples of this stride.
        return _geometry(kind, (1,) * len(unit), False, quotients(coarse, unit), (1,) * len(unit))
    dilation = tuple(d * step for d, step in zip(window.dilation, quotients(fine, unit), strict=True))
    return _geometry(kind, window.size, window.cross, quotients(coarse, unit), dilation, mirrored)


def between(fine: Voxels, coarse: Voxels, window: Window, transposed: bool, pools: bool) -> tuple[Grid, Geometry]:
    """The grid of `fine`, and the geometry that leads from there onto the grid of `coarse`."""
    unit, geometry = _between(
        fine.stride, fine.unit, coarse.stride, coarse.unit, window, pools, fine is coarse and not transposed
    )
    return fine.grid_in(unit), geometry


@functools.cache
def _between(
    fine: Shape, fine_unit: Shape, coarse: Shape, coarse_unit: Shape, window: Window, pools: bool, in_place: bool
) -> tuple[Shape, Geometry]:
    unit = common_unit(fine_unit, coarse_unit)
    if pools and window.size == window.stride and any(coarse):
        # Such a pool takes each coarse voxel's own cell, whatever its region and dilation.
        return unit, Geometry.of(
            "regular", len(unit), quotients(coarse, unit)[::-1], quotients(coarse_unit, unit)[::-1]
        )
    kind: Kind = "submanifold" if in_place and not pools and _is_centred(window.size) else "regular"
    return unit, geometry_of(kind, window, fine, coarse_unit, unit)


@functools.cache
def cells_of(stride: Shape, unit: Shape) -> Geometry | None:
    """That whose outputs are the occupied cells of `stride`, unless no window is so large."""
    factors = quotients(stride, unit)[::-1]
    return Geometry.of("regular", len(unit), factors, factors) if math.prod(factors) <= MAX_OFFSETS else None


def common_unit(*units: Shape) -> Shape:
    return tuple(map(math.gcd, *units))


@functools.cache
def products(first: Shape, second: Shape) -> Shape:
    return tuple(a * b for a, b in zip(first, second, strict=True))


@functools.cache
def quotients(first: Shape, second: Shape) -> Shape:
    return tuple(a // b for a, b in zip(first, second, strict=True))
