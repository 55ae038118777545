"""The engine's padded pass over a network, with the steps from the caller's inputs and to its outputs."""

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from kernel_maps.geometry import Geometry
from kernel_maps.table import padded_rows
from spconv_gs.backends.gpu_maps.static_maps import StaticMaps
from spconv_gs.backends.gpu_shared import points as point_kernels
from spconv_gs.backends.gpu_shared import rows as row_kernels
from spconv_gs.exporting.network import Columns, Level, Network, Points, Scatter, Unexportable, level_of, new_value
from spconv_gs.inference.capture import Streams
from spconv_gs.inference.layout import Layout
from spconv_gs.inference.padded import PaddedPass
from spconv_gs.inference.steps import Grid, Map, Step
from spconv_gs.inference.values import Value, Values
from spconv_gs.inference.weights import LiveWeights


@dataclass(eq=False)
class _Cells(Step):
    """The coordinates of each point's voxel."""

    out: Value
    points: Value


@dataclass(eq=False)
class _Means(Step):
    out: Value
    out_rows: Value
    points: Value
    map: Value

    @property
    def writes(self) -> list[Value]:
        return [self.out, self.out_rows]


class Passes:
    def __init__(self, network: Network) -> None:
        self._network = network
        self.layout = Layout(_from_inputs(network), network.weights, results=network.outputs.values())
        self.levels: list[Level] = [level.rows for level in self.layout.levels]  # type: ignore[misc]
        self.maps = StaticMaps([padded_rows(level.capacity) for level in self.levels], torch.device("cpu"))
        self.inputs = {
            value: torch.empty(padded_rows(value.shape[0]), *value.shape[1:], dtype=value.dtype)
            for value in network.inputs.values()
        }
        for number, level in enumerate(self.layout.levels):
            # The device works out the shapes of halvings.
            if level.grid and level.grid.shape and self.layout.built_with(number) == number:
                self.maps.describe_shape(number, level.grid.shape)

    def run(self, streams: Streams | None) -> Values:
        values = self._network.weights | self.inputs
        engine = PaddedPass(self.layout, self.maps, LiveWeights([], {}), streams, set())
        for step in self.layout.steps:
            try:
                if (made := self._own(step, values)) is None:
                    engine(step, values)
                else:
                    values[step.writes[0]] = made
            except ValueError as refusal:
                raise Unexportable(f"{step.place}{refusal}") from None
        return values

    def _own(self, step: Step, values: Values) -> Tensor | None:
        """None for a step that the engine's pass runs."""
        points: Any = self._network.points
        if isinstance(step, Columns):
            return row_kernels.reorder(values[step.source], step.order, step.factors)
        if isinstance(step, Scatter):
            count = self.maps.rows(self.layout.counted_by[level_of(step.features)])
            return row_kernels.dense(values[step.features], values[step.coords], count, step.sizes)
        if isinstance(step, _Cells):
            return point_kernels.cells(values[step.points], points.axes, points.crops)
        if isinstance(step, _Means):
            rows = values[step.out_rows] = values[step.map].gather(True).table.entries[0]
            size = padded_rows(step.out.shape[0]), step.out.shape[1]
            return point_kernels.means(values[step.points], rows, size, step.out.dtype, points.most_per_voxel)
        return None


def _from_inputs(network: Network) -> list[Step]:
    at = next(at for at, step in enumerate(network.steps) if isinstance(step, Grid))
    root, others = network.steps[at], network.steps[:at] + network.steps[at + 1 :]
    if network.points is not None:
        return [*_voxelizing(network.points, root, network.features), *others]
    if network.order == sorted(network.order):
        return [root, *others]
    root.source = new_value(torch.int32, level_of(network.coords), network.axes + 1)
    return [Columns(root.source, network.coords, network.order, [1] * len(network.order)), root, *others]


def _voxelizing(points: Points, root: Grid, features: Value) -> list[Step]:
    """The points are a grid with duplicates, and a window of size 1 leads to each of its sites once."""
    axes, itself = len(points.axes), Geometry.of("regular", len(points.axes), 1)
    cells, indexed = (new_value(torch.int32, level_of(points.values), axes + 1) for _ in range(2))
    shape = tuple(int(axis.bound) for axis in points.axes) if points.crops else None
    of_points = Grid(Value(), indexed, cells)
    voxels = Grid(Value(), root.source, of_points.out, itself, shape)
    rows = Map(Value(), voxels.out, of_points.out, itself, True, features.dtype)
    means = _Means(features, points.rows, points.values, rows.out)
    return [_Cells(cells, points.values), of_points, voxels, root, rows, means]
