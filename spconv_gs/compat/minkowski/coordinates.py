"""Sets of coordinates, and the keys that name them.

MinkowskiEngine counts coordinates in the finest voxels, and a kernel's offsets with the first axis fastest. The engine
counts in a grid's own voxels, with the last axis fastest. So a grid here holds its coordinates divided by a unit, and
its axes in reverse. Every other tuple in this package is in MinkowskiEngine's order.
"""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from kernel_maps.geometry import Shape, per_axis
from spconv_gs.grid import Grid

# A tensor stride and a string.
Name = tuple[Shape, str]


class CoordinateMapKey:
    """Made from a stride and a string, or unset from a number of columns."""

    __slots__ = ("_columns", "_name")

    def __init__(self, tensor_stride: Sequence[int] | int, string_id: str = "") -> None:
        self._name: Any = None
        if isinstance(tensor_stride, int):
            self._columns = tensor_stride
        else:
            self._columns = len(tensor_stride) + 1
            self.set_key(tensor_stride, string_id)

    def set_key(self, tensor_stride: Any, string_id: str | None = None) -> None:
        """Also takes the pair that `get_key` returns."""
        stride, string_id = tensor_stride if string_id is None else (tensor_stride, string_id)
        self._name = per_axis("tensor_stride", stride, self._columns - 1, 0), string_id

    def is_key_set(self) -> bool:
        return self._name is not None

    def get_coordinate_size(self) -> int:
        return self._columns

    def get_key(self) -> tuple[list[int], str]:
        if self._name is None:
            raise ValueError("this CoordinateMapKey is not set")
        return list(self._name[0]), self._name[1]

    def get_tensor_stride(self) -> list[int]:
        return self.get_key()[0]

    def __eq__(self, other: object) -> bool:
        return isinstance(other, CoordinateMapKey) and self._name == other._name

    def __hash__(self) -> int:
        return hash(self._name)

    def __repr__(self) -> str:
        return f"CoordinateMapKey({self._columns})" if self._name is None else f"CoordinateMapKey{self.get_key()}"


def key_named(name: Name) -> CoordinateMapKey:
    """Without the checks, which a name has passed."""
    key = object.__new__(CoordinateMapKey)
    key._name, key._columns = name, len(name[0]) + 1
    return key


class Voxels:
    """Distinct integer coordinates. `unit` is their tensor stride, or 1 if they are not all multiples of that."""

    __slots__ = ("_in_units", "aligned", "grid", "key", "name", "stride", "unit")

    def __init__(self, name: Name, unit: Shape, grid: Grid) -> None:
        self.name, self.stride, self.unit, self.grid = name, name[0], unit, grid
        self.key, self.aligned = key_named(name), unit == name[0]
        self._in_units: dict[Shape, Grid] = {}

    def coordinates(self) -> Tensor:
        samples, *axes = self.grid.coords.unbind(1)
        scaled = [axis if unit == 1 else axis * unit for axis, unit in zip(axes[::-1], self.unit, strict=True)]
        return torch.stack([samples, *scaled], 1)

    def grid_in(self, unit: Shape) -> Grid:
        """The same rows in a unit that divides their own."""
        if unit == self.unit:
            return self.grid
        if unit not in self._in_units:
            self._in_units[unit] = Grid.from_coords(in_units(self.coordinates(), unit), None, None)
        return self._in_units[unit]


class Points:
    """The continuous coordinates of a field, as they were given."""

    __slots__ = ("key", "name", "positions", "stride")

    def __init__(self, name: Name, positions: Tensor) -> None:
        self.name, self.stride, self.key, self.positions = name, name[0], key_named(name), positions

    def coordinates(self) -> Tensor:
        return self.positions.clone()

    def cells(self, stride: Shape) -> Tensor:
        """The voxel of each point, as a grid of that unit holds it. MinkowskiEngine rounds a field to float32 first."""
        return in_units(self.positions.float(), stride)


def as_int32(coordinates: Tensor) -> Tensor:
    """Rounded down."""
    if coordinates.dtype is torch.int32:
        return coordinates
    whole = coordinates.floor() if coordinates.is_floating_point() else coordinates
    if not ((narrow := whole.int()).to(whole.dtype) == whole).all():
        raise ValueError("coordinates must be finite and fit in int32")
    return narrow


def in_units(coordinates: Tensor, unit: Shape) -> Tensor:
    """New int32 coordinates for a grid, rounded down. They may be given as floats."""
    samples, *axes = as_int32(coordinates).unbind(1)
    axes = [axis if size == 1 else axis // size for axis, size in zip(axes, unit, strict=True)]
    return torch.stack([samples, *axes[::-1]], 1)


def check_coordinates(coordinates: Tensor, axes: int | None = None) -> int:
    """Returns the number of axes."""
    if not isinstance(coordinates, Tensor):
        raise TypeError(f"coordinates must be a torch.Tensor, got {type(coordinates).__name__}")
    if coordinates.ndim != 2 or axes not in (None, coordinates.shape[1] - 1):
        raise ValueError(
            f"coordinates must be [rows, 1 + {axes or 'D'}], the sample first, got shape {tuple(coordinates.shape)}"
        )
    return int(coordinates.shape[1]) - 1
