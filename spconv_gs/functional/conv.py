"""Convolution, for native and compat layers alike."""

import math

import torch
from torch import Tensor, is_autocast_enabled

from kernel_maps.geometry import Geometry
from kernel_maps.row_map import size_one
from spconv_gs import backends, planning
from spconv_gs._torch import jit_trace
from spconv_gs.autograd.conv import ConvCall, convolve
from spconv_gs.backends import DTYPES, requested
from spconv_gs.backends.base import Plan
from spconv_gs.compiling import is_compiling
from spconv_gs.custom_ops import conv as operators
from spconv_gs.custom_ops.cache import encode
from spconv_gs.functional.maps import Onto, check_axes, eager_map, traced_map
from spconv_gs.grid import Grid
from spconv_gs.map_cache import refuse_jit_trace
from spconv_gs.tensor import checked_features


def conv(
    features: Tensor,
    grid: Grid,
    weight: Tensor,
    bias: Tensor | None,
    geometry: Geometry,
    groups: int,
    inverse: bool = False,
    onto: Onto = None,
) -> tuple[Tensor, Grid]:
    """Convolve with `weight` [out, *kernel, in / groups], or [out, offsets, in / groups]."""
    if is_compiling():
        features = _checked_and_cast(features, grid, weight, bias, geometry, groups)
        inputs, outputs, grid = traced_map(grid, geometry, features.dtype, inverse, onto)
        return operators.conv(features, weight, bias, inputs, outputs, encode(geometry), groups, inverse, False), grid
    features, call, grid = prepare(features, grid, weight, bias, geometry, groups, inverse, onto)
    return convolve(features, weight, bias, call), grid


def prepare(
    features: Tensor,
    grid: Grid,
    weight: Tensor,
    bias: Tensor | None,
    geometry: Geometry,
    groups: int,
    inverse: bool = False,
    onto: Onto = None,
) -> tuple[Tensor, ConvCall, Grid]:
    """All of an eager convolution but the product: the features in the dtype to compute in, and the output's grid."""
    features, plan = _planned(features, grid, weight, bias, geometry, groups)
    if onto is None and not inverse:
        tables, grid = grid.convolved(geometry, plan.backend)
    else:
        tables, grid = eager_map(grid, geometry, plan.backend, inverse, onto)
    return features, (plan, tables, inverse, False), grid


def _planned(
    features: Tensor, grid: Grid, weight: Tensor, bias: Tensor | None, geometry: Geometry, groups: int
) -> tuple[Tensor, Plan]:
    size, device = features.shape if isinstance(features, Tensor) else (), grid.device
    if len(size) != 2 or size[0] != grid.rows or features.device != device:
        size = checked_features(features, grid).shape
    dtype = features.dtype
    autocast = is_autocast_enabled(grid.device_type) and torch.get_autocast_dtype(grid.device_type)
    # On one scan the host is the bottleneck, so everything that these values decide is checked and planned once.
    key = (
        requested(),
        (autocast or dtype) is torch.float32 and planning.fp32_precision(),
        autocast,
        geometry.size,
        geometry.taps,
        groups,
        grid.ndim,
        device,
        size[1],
        dtype,
        weight.shape,
        weight.dtype,
        weight.device,
        bias is not None and (bias.shape, bias.dtype, bias.device),
    )
    plan = planning.cache.get(key)
    if plan is None:
        refuse_jit_trace()  # Its sizes are tensors, which never find a plan in the cache.
        features = _checked_and_cast(features, grid, weight, bias, geometry, groups)
        plan = planning.cache[key] = planning.plan_for(features, weight, groups)
    elif autocast and plan.dtype is not dtype:
        features = features.to(plan.dtype)
    return features, plan


def pointwise(features: Tensor, grid: Grid, matrix: Tensor, bias: Tensor | None) -> Tensor:
    """The product with `matrix` [out, in], for a layer that reads no coordinates.

    It is no job for cuBLAS, which spends far longer on choosing a kernel for each new number of rows.
    """
    _check_channels(checked_features(features, grid), matrix.shape[1])
    # A sharded or quantized weight has a product of its own.
    plain = not (is_compiling() or jit_trace()) and type(matrix) in (Tensor, torch.nn.Parameter) and matrix.numel()
    if not (plain and backends.has_kernels(grid.device, features.dtype)):
        return torch.nn.functional.linear(features, matrix, bias)
    features, call = prepare_pointwise(features, grid, weight := matrix[:, None], bias)
    return convolve(features, weight, bias, call)


def prepare_pointwise(features: Tensor, grid: Grid, weight: Tensor, bias: Tensor | None) -> tuple[Tensor, ConvCall]:
    features, plan = _planned(features, grid, weight, bias, size_one(grid.ndim), 1)
    return features, (plan, grid.level.row_map(), False, False)


def _check_channels(features: Tensor, channels: int) -> None:
    if features.shape[1] != channels:
        raise ValueError(f"the layer takes {channels} channels but the features have {features.shape[1]}")


def _checked_and_cast(
    features: Tensor, grid: Grid, weight: Tensor, bias: Tensor | None, geometry: Geometry, groups: int
) -> Tensor:
    """The features in the dtype to compute in."""
    checked_features(features, grid)
    check_axes(geometry, grid.ndim)
    size, dtype = weight.shape, features.dtype
    # Torch 2.7 cannot trace a geometry's properties.
    kernel = geometry.size if geometry.taps is None else (len(geometry.taps),)
    if size[1:-1] != ((math.prod(kernel),) if len(size) == 3 else kernel) or size[0] % groups:
        raise ValueError(
            f"weight must be [out, *kernel, in / groups] with kernel {kernel} and {groups} group(s), "
            f"got shape {tuple(size)}"
        )
    _check_channels(features, size[-1] * groups)
    if bias is not None and bias.shape != size[:1]:
        raise ValueError(f"bias must have shape ({size[0]},), got {tuple(bias.shape)}")
    if not dtype.is_floating_point:
        raise TypeError(f"features must have a floating-point dtype, got {dtype}")
    autocast = dtype in DTYPES and is_autocast_enabled(grid.device_type)
    for name, term in [("weight", weight)] + ([] if bias is None else [("bias", bias)]):
        if term.device != grid.device:
            raise ValueError(f"features are on device {grid.device} but the {name} is on {term.device}")
        if term.dtype != dtype and not (autocast and term.dtype in DTYPES):
            raise TypeError(
                f"features have dtype {dtype} but the {name} has {term.dtype}: convert one, or use autocast"
            )
    return features.to(torch.get_autocast_dtype(grid.device_type) if autocast else dtype)
