"""A model as the runtime has it: the engine's steps and a few more, on constant weights and levels of a fixed size."""

from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor

from kernel_maps.geometry import Shape
from spconv_gs.backends.base import Epilogue
from spconv_gs.exporting.voxelizer import Axis
from spconv_gs.inference.steps import Convolution, Elementwise, Step
from spconv_gs.inference.values import Rows, Value, Values


class Unexportable(ValueError):
    """The message starts with the place in the model, if there is one."""


class Level(Rows):
    def __init__(self, number: int, capacity: int, shape: Shape | None = None, samples: int | None = None) -> None:
        super().__init__()
        self.number, self.capacity, self.shape, self.samples = number, capacity, shape, samples


def new_value(dtype: torch.dtype, level: Level | None, *sizes: int) -> Value:
    """With a level, the sizes are those of one row."""
    shape = sizes if level is None else (level.capacity, *sizes)
    value = Value(torch.empty(shape, dtype=dtype, device="meta"))
    value.rows, value.device = level, torch.device("cpu")
    return value


def level_of(value: Value) -> Level:
    assert isinstance(value.rows, Level)
    return value.rows


@dataclass(eq=False, kw_only=True)
class Folded(Elementwise):
    """Its terms are folded into a scale and a bias in fp32."""

    scale: Tensor | None
    bias: Tensor | None

    def epilogue(self, values: Values, scale_and_bias: Any = None) -> Epilogue:
        return Epilogue(
            self.scale, self.bias, None if self.residual is None else values[self.residual], self.activation
        )


@dataclass(eq=False, kw_only=True)
class Layer(Folded, Convolution):
    pass


@dataclass(eq=False)
class Columns(Step):
    """Coordinates whose column n is `source[:, order[n]] * factors[n]`."""

    out: Value
    source: Value
    order: list[int]
    factors: list[int]


@dataclass(eq=False)
class Scatter(Step):
    """`dense()`, for voxels without duplicates. `out` may have another shape of the same size."""

    out: Value
    features: Value
    coords: Value
    # The samples, and then the grid's sizes.
    sizes: list[int]


class Points(NamedTuple):
    """The network's features and coordinates come from these."""

    values: Value
    # Each one's voxel, or -1.
    rows: Value
    axes: list[Axis]
    crops: bool
    most_per_voxel: int | None


class Network(NamedTuple):
    # The first is the grid of `coords`. A `Join` may also change the dtype.
    steps: list[Any]
    weights: Values
    levels: list[Level]
    features: Value
    coords: Value
    # For each column of that grid, the one of `coords`.
    order: list[int]
    points: Points | None
    outputs: dict[str, Value]

    @property
    def inputs(self) -> dict[str, Value]:
        return {"points": self.points.values} if self.points else {"features": self.features, "coords": self.coords}

    @property
    def axes(self) -> int:
        return self.coords.shape[1] - 1
