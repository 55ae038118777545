"""A network's records for the CPU: its steps, which the runtime runs with the kernels of csrc/cpu."""

import math
from collections.abc import Iterator
from typing import Any

import torch

from kernel_maps.geometry import Geometry
from spconv_gs.backends.cpu.abi import ACTIVATIONS
from spconv_gs.exporting.file import File, Kind
from spconv_gs.exporting.memory import Buffer, lay_out
from spconv_gs.exporting.network import Columns, Folded, Layer, Network, Scatter, Unexportable, level_of
from spconv_gs.inference.steps import Grid, Join, Map, Pool
from spconv_gs.inference.values import Value, mapped, values_in

# A kind and its fields, among which a `Value` stands for features in the working memory.
_Record = tuple[Any, ...]


def file_of(network: Network) -> File:
    records, buffers = [*_inputs(network), *_steps(network), *_outputs(network)], dict[Value, Buffer]()
    for time, record in enumerate(records):
        for value in values_in(record):
            if value.dtype is not torch.float32:
                raise Unexportable(f"on a CPU the runtime computes in float32, and this model in {value.dtype}")
            buffers.setdefault(value, Buffer(4 * math.prod(value.shape))).use(0, {0: time})

    def placed(field: Any) -> Any:
        return (level_of(field).number, field.shape[1], buffers[field].offset) if type(field) is Value else field

    file = File(network, 0, lay_out(list(buffers.values())))
    for record in records:
        file.add(*mapped(placed, record))
    return file


def _inputs(network: Network) -> Iterator[_Record]:
    if (points := network.points) is None:
        yield Kind.TAKE_COORDS, 1, network.order
        yield Kind.TAKE_FEATURES, network.features, 0
    else:
        axes = [(axis.column, *map(float, axis[1:])) for axis in points.axes]
        yield Kind.VOXELIZE, network.features, points.values.shape[1], points.most_per_voxel or 0, points.crops, axes, 0


def _steps(network: Network) -> Iterator[_Record]:
    levels = {step.out: level_of(step.out_coords).number for step in network.steps if isinstance(step, Grid)}
    maps: dict[Value | None, int] = {None: -1}
    for step in network.steps:
        if isinstance(step, Grid) and step.geometry is not None:
            window = _window(step.geometry.reach, step.geometry.kind == "transposed")
            yield Kind.REACH, levels[step.source], levels[step.out], window
        elif isinstance(step, Map):
            maps[step.out], toward_fine = len(maps) - 1, step.reverse == (step.geometry.kind == "transposed")
            yield Kind.MAP, levels[step.source], levels[step.target], _window(step.geometry, toward_fine)
        elif isinstance(step, Layer):
            yield _layer(step, (step.features, step.out, maps[step.map]), network.weights[step.weight])
        elif isinstance(step, Folded):
            yield Kind.SUM, step.features, step.out, maps[None], False, None, _epilogue(step)
        elif isinstance(step, Pool) and step.reduction == "max":
            yield Kind.MAXIMUM, step.features, step.out, maps[step.map]
        elif isinstance(step, Pool):
            yield Kind.SUM, step.features, step.out, maps[step.map], step.reduction == "mean", None, _epilogue(None)
        elif isinstance(step, Join):
            for at, part in enumerate(step.parts):
                yield Kind.COPY_CHANNELS, part, step.out, sum(earlier.shape[1] for earlier in step.parts[:at])


def _window(geometry: Geometry, toward_fine: bool) -> _Record:
    return toward_fine, *zip(geometry.size, geometry.stride, geometry.padding, geometry.dilation, strict=True)


def _layer(step: Layer, operands: _Record, weight: torch.Tensor) -> _Record:
    if step.groups == step.features.shape[1] == step.out.shape[1]:
        return Kind.SUM, operands, False, weight.flatten(1).T.contiguous(), _epilogue(step)
    return Kind.CONVOLVE, operands, step.groups, weight, _epilogue(step)


def _epilogue(step: Folded | None) -> _Record:
    name, slope = (step and step.activation) or (None, 0.0)
    residual = (True, step.residual) if step and step.residual else False
    return step and step.scale, step and step.bias, ACTIVATIONS.index(name), float(slope), residual


def _outputs(network: Network) -> Iterator[_Record]:
    makers = {step.out: step for step in network.steps}
    for number, value in enumerate(network.outputs.values()):
        if network.points and value is network.points.rows:
            yield Kind.GIVE_POINT_ROWS, number
        elif isinstance(step := makers.get(value), Scatter):
            yield Kind.GIVE_DENSE, step.features, step.sizes, number
        elif isinstance(step, Columns):
            yield Kind.GIVE_COORDS, level_of(value).number, step.order, step.factors, number
        elif value.dtype is torch.int32:
            yield Kind.GIVE_COORDS, level_of(value).number, [*range(value.shape[1])], [1] * value.shape[1], number
        else:
            yield Kind.GIVE_FEATURES, value, number
