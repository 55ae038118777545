"""From the arguments of torch's layers to a geometry, and back."""

from typing import Any

import numpy as np
from torch import nn

from kernel_maps.geometry import Geometry, Kind, PerAxis


def _part_of_window(name: str) -> Any:
    def refuse(layer: nn.Module, value: Any) -> None:
        raise AttributeError(f"the {name} of a {type(layer).__name__} is fixed: make a new layer with {name}={value!r}")

    return property(lambda layer: getattr(layer._geometry, name.removeprefix("kernel_")), refuse)


class Windowed(nn.Module):
    """Shows its geometry as torch's layers do."""

    _geometry: Geometry

    kernel_size = _part_of_window("kernel_size")
    stride = _part_of_window("stride")
    padding = _part_of_window("padding")
    dilation = _part_of_window("dilation")
    output_padding = _part_of_window("output_padding")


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
) -> Geometry:
    check_numbers(kernel_size=kernel_size, stride=stride, padding=padding, dilation=dilation)
    check_flags(floor=floor, ceil_mode=ceil_mode)
    numbers = 0 if isinstance(padding, str) else padding
    geometry = Geometry.of(kind, ndim, kernel_size, stride, numbers, dilation, output_padding, floor)
    if isinstance(padding, str):
        geometry = _padded_by_name(geometry, padding)
    if not ceil_mode:
        return geometry
    # As torch rounds up: one more window, unless it would start in the padding.
    axes = zip(geometry.stride, geometry.padding, geometry.spans, strict=True)
    return geometry._replace(output_padding=tuple(max(min(step - 1, span - pad), 0) for step, pad, span in axes))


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
    if near != geometry.padding or (name == "valid" and geometry.offsets > 1):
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
