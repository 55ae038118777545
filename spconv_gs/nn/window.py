"""From the arguments of torch's layers to a geometry, and back."""

from typing import Any

import numpy as np
from torch import nn

from kernel_maps.geometry import Geometry, Kind, PerAxis, Shape, Taps


def _part_of_window(name: str) -> Any:
    def refuse(layer: nn.Module, value: Any) -> None:
        raise AttributeError(f"the {name} of a {type(layer).__name__} is fixed: make a new layer with {name}={value!r}")

    if name == "taps":
        return property(lambda layer: layer._geometry.taps and layer._geometry.positions, refuse)
    return property(lambda layer: getattr(layer._geometry, name.removeprefix("kernel_")), refuse)


class Windowed(nn.Module):
    """Shows its geometry as torch's layers do."""

    _geometry: Geometry

    kernel_size = _part_of_window("kernel_size")
    stride = _part_of_window("stride")
    padding = _part_of_window("padding")
    dilation = _part_of_window("dilation")
    output_padding = _part_of_window("output_padding")
    taps = _part_of_window("taps")


def geometry_of(
    kind: Kind,
    ndim: int,
    kernel_size: PerAxis,
    stride: PerAxis,
    padding: PerAxis | str,
    dilation: PerAxis,
    output_padding: PerAxis = 0,
    *,
    floor: bool = False,
    ceil_mode: bool = False,
    taps: Taps = None,
) -> Geometry:
    check_numbers(kernel_size=kernel_size, stride=stride, padding=padding, dilation=dilation)
    check_flags(floor=floor, ceil_mode=ceil_mode)
    numbers = 0 if isinstance(padding, str) else padding
    geometry = Geometry.of(kind, ndim, kernel_size, stride, numbers, dilation, output_padding, floor, taps)
    if isinstance(padding, str):
        geometry = _padded_by_name(geometry, padding)
    if not ceil_mode:
        return geometry
    # As torch rounds up: one more window, unless it would start in the padding.
    axes = zip(geometry.stride, geometry.padding, geometry.spans, strict=True)
    return geometry._replace(output_padding=tuple(max(min(step - 1, span - pad), 0) for step, pad, span in axes))


def with_output_size(geometry: Geometry, shape: Shape | None, output_size: Any) -> Geometry:
    """A transposed geometry whose output padding gives `output_size`, which may start with the batch and channels."""
    if shape is None:
        raise ValueError("output_size chooses the shape of a bounded grid, but this tensor has no shape: give it one")
    axes, sizes = len(shape), [int(size) for size in output_size]
    if len(sizes) not in (axes, axes + 2):
        raise ValueError(f"output_size must have {axes} or {axes + 2} values, got {sizes}")
    padded = zip(geometry.output_shape(shape, False) or (), geometry.output_padding, strict=True)
    least = [int(size) - end for size, end in padded]
    extra = tuple(size - low for size, low in zip(sizes[-axes:], least, strict=True))
    if not all(0 <= cells < step for cells, step in zip(extra, geometry.stride, strict=True)):
        most = [low + step - 1 for low, step in zip(least, geometry.stride, strict=True)]
        raise ValueError(f"from shape {shape}, output_size must lie between {least} and {most}, got {sizes}")
    return geometry.changed(geometry.kind, extra)


def _padded_by_name(geometry: Geometry, name: str) -> Geometry:
    if name not in ("same", "valid") or geometry.kind == "transposed":
        names = "" if geometry.kind == "transposed" else ", 'same' or 'valid'"
        raise ValueError(f"padding must be integers{names}, got {name!r}")
    if name == "same" and max(geometry.stride) > 1:
        raise ValueError(f"padding='same' needs a stride of 1, as in torch, got {geometry.stride}")
    # Torch puts the odd cell at the far end.
    near, odd = zip(*(divmod(span * (name == "same"), 2) for span in geometry.spans), strict=True)
    if geometry.kind == "regular":
        return geometry._replace(padding=near, output_padding=odd)
    if near != geometry.padding or (name == "valid" and max(geometry.size) > 1):
        raise ValueError(
            f"a submanifold convolution keeps every site under one of its taps, with padding {geometry.padding}, "
            f"which is not torch's {name!r}: leave padding out, or use Conv{len(near)}d"
        )
    return geometry


def check_numbers(**arguments: object) -> None:
    """A flag in a number's place is an argument in the wrong position."""
    for name, value in arguments.items():
        if isinstance(value, bool):
            raise TypeError(f"{name} takes integers, got {value}: is an argument in the wrong position?")


def check_flags(**arguments: object) -> None:
    for name, value in arguments.items():
        if not isinstance(value, bool | np.bool_):
            raise TypeError(f"{name} must be True or False, got {value!r}: is an argument in the wrong position?")
