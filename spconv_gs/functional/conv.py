"""Convolution of SparseTensors."""

import functools
from typing import Any

import torch
from torch import Tensor

from kernel_maps.geometry import Geometry
from spconv_gs import backends, planning
from spconv_gs.autograd.conv import ConvCall, convolve
from spconv_gs.backends.base import Backend, Plan, Precision, Problem
from spconv_gs.compiling import is_compiling
from spconv_gs.custom_ops import conv as operators
from spconv_gs.custom_ops.cache import encode
from spconv_gs.grid import Grid, refuse_tracing
from spconv_gs.planning import fp32_precision
from spconv_gs.tensor import SparseTensor, check_sparse, on_grid

_AUTOCAST_DTYPES = (torch.float16, torch.bfloat16, torch.float32)
_Signature = tuple[torch.Size, torch.dtype, torch.device]


def conv(
    x: SparseTensor,
    weight: Tensor,
    bias: Tensor | None,
    geometry: Geometry,
    groups: int,
    inverse: bool = False,
    onto: SparseTensor | Tensor | None = None,
) -> SparseTensor:
    """Convolve with `weight` [out, *kernel, in / groups].

    `inverse` undoes the layer that made `x`. `onto` chooses the outputs, as coordinates or as a tensor's voxels.
    """
    if type(x) is not SparseTensor:
        check_sparse(x, "a sparse convolution")
    target = None if onto is None else _target(x, onto, geometry)
    if is_compiling():
        return on_grid(*conv_on_grid(x._features, x._grid, weight, bias, geometry, groups, inverse, target))
    features, route, grid = prepare(x._features, x._grid, weight, bias, geometry, groups, inverse, target)
    return on_grid(convolve(features, weight, bias, route), grid)


def conv_on_grid(
    features: Tensor,
    grid: Grid,
    weight: Tensor,
    bias: Tensor | None,
    geometry: Geometry,
    groups: int,
    inverse: bool = False,
    target: Grid | None = None,
) -> tuple[Tensor, Grid]:
    if is_compiling():
        features = features.to(_checked_dtype(*_operands(features, grid, weight, bias, geometry, groups)))
        inputs, outputs, grid = grid.traced_map(geometry, features.dtype, inverse, target)
        return operators.conv(features, weight, bias, inputs, outputs, encode(geometry), groups, inverse, False), grid
    features, route, grid = prepare(features, grid, weight, bias, geometry, groups, inverse, target)
    return convolve(features, weight, bias, route), grid


def prepare(
    features: Tensor,
    grid: Grid,
    weight: Tensor,
    bias: Tensor | None,
    geometry: Geometry,
    groups: int,
    inverse: bool = False,
    target: Grid | None = None,
) -> tuple[Tensor, ConvCall, Grid]:
    """All of an eager convolution but the product: the features in the dtype to compute in, and the output's grid."""
    operands = _operands(features, grid, weight, bias, geometry, groups)
    dtype = operands[4]
    precision = fp32_precision() if (operands[-1] or dtype) is torch.float32 else "ieee"
    backend, plan, computed = _plan(backends.requested(), precision, operands)
    if target is not None:
        source, end = (target, grid) if inverse else (grid, target)
        tables, grid = end.map_from(source, geometry, backend), target
    elif inverse:
        tables, grid = grid.inverted(geometry, backend)
    else:
        tables, grid = grid.convolved(geometry, backend)
    return features if computed is dtype else features.to(computed), (plan, tables, inverse, False), grid


def _operands(
    features: Tensor, grid: Grid, weight: Tensor, bias: Tensor | None, geometry: Geometry, groups: int
) -> tuple[Any, ...]:
    """On one scan the host is the bottleneck, so everything that these values decide is checked and planned once."""
    kind = grid.device_type
    return (
        geometry,
        groups,
        grid.ndim,
        features.shape[1],
        features.dtype,
        grid.device,
        (weight.shape, weight.dtype, weight.device),
        None if bias is None else (bias.shape, bias.dtype, bias.device),
        torch.get_autocast_dtype(kind) if torch.is_autocast_enabled(kind) else None,
    )


def pointwise(features: Tensor, matrix: Tensor, bias: Tensor | None) -> Tensor:
    """A dense product with `matrix` [out, in], for a layer that needs no map."""
    if features.shape[1] != matrix.shape[1]:
        raise ValueError(f"the layer takes {matrix.shape[1]} channels but the features have {features.shape[1]}")
    return torch.nn.functional.linear(features, matrix, bias)


def check_axes(geometry: Geometry, ndim: int) -> None:
    if ndim != len(geometry.size):
        raise ValueError(
            f"a {len(geometry.size)}-d layer needs coords of {len(geometry.size) + 1} columns, the sample first, "
            f"got {ndim + 1}"
        )


def _target(x: SparseTensor, onto: SparseTensor | Tensor, geometry: Geometry) -> Grid:
    if isinstance(onto, SparseTensor):
        return onto._grid
    return Grid.of(onto, geometry.output_shape(x.shape, not is_compiling()), x.batch_size)


@functools.cache
def _plan(request: str, precision: Precision, operands: tuple[Any, ...]) -> tuple[Backend, Plan, torch.dtype]:
    refuse_tracing()  # Its sizes are tensors, which never find a plan in the cache.
    _, groups, _, _, _, device, weight, *_ = operands
    dtype = _checked_dtype(*operands)
    return (
        backends.resolve(request, device, dtype),
        planning.plan(
            Problem(
                device,
                dtype,
                weight[1],
                dtype,
                weight[0][1:-1].numel(),
                groups,
                weight[0][-1],
                weight[0][0] // groups,
                precision,
            )
        ),
        dtype,
    )


def _checked_dtype(
    geometry: Geometry,
    groups: int,
    ndim: int,
    channels: int,
    dtype: torch.dtype,
    device: torch.device,
    weight: _Signature,
    bias: _Signature | None,
    autocast_dtype: torch.dtype | None,
) -> torch.dtype:
    """The dtype to compute in."""
    check_axes(geometry, ndim)
    size = weight[0]
    if size[1:-1] != geometry.size or size[0] % groups:
        raise ValueError(
            f"weight must be [out, *kernel, in / groups] with kernel {geometry.size} and {groups} group(s), "
            f"got shape {tuple(size)}"
        )
    if channels != size[-1] * groups:
        raise ValueError(f"the layer takes {size[-1] * groups} channels but the features have {channels}")
    if bias is not None and bias[0] != size[:1]:
        raise ValueError(f"bias must have shape ({size[0]},), got {tuple(bias[0])}")
    if not dtype.is_floating_point:
        raise TypeError(f"features must have a floating-point dtype, got {dtype}")
    if dtype not in _AUTOCAST_DTYPES:
        autocast_dtype = None
    for name, (_, its_dtype, its_device) in [("weight", weight)] + ([("bias", bias)] if bias else []):
        if its_device != device:
            raise ValueError(f"features are on device {device} but the {name} is on {its_device}")
        if its_dtype != dtype and (autocast_dtype is None or its_dtype not in _AUTOCAST_DTYPES):
            raise TypeError(f"features have dtype {dtype} but the {name} has {its_dtype}: convert one, or use autocast")
    return dtype if autocast_dtype is None else autocast_dtype
