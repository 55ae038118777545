"""Convolution of SparseTensors."""

import functools

import torch
from torch import Tensor

from kernel_maps.geometry import Geometry
from spconv_gs import backends
from spconv_gs.backends.base import Backend, Plan, Problem
from spconv_gs.grid import Grid
from spconv_gs.ops.conv import convolve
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
    check_sparse(x, "a sparse convolution")
    target = None if onto is None else _target(x, onto, geometry)
    return on_grid(*conv_on_grid(x._features, x._grid, weight, bias, geometry, groups, inverse, target))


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
    # On one scan the host is the bottleneck, so everything that these values decide is checked and planned once.
    device, dtype = grid.device, features.dtype
    kind = device.type
    computed = torch.get_autocast_dtype(kind) if torch.is_autocast_enabled(kind) else None
    backend, plan, computed = _plan(
        backends.requested(),
        geometry,
        groups,
        grid.ndim,
        features.shape[1],
        dtype,
        device,
        (weight.shape, weight.dtype, weight.device),
        None if bias is None else (bias.shape, bias.dtype, bias.device),
        computed,
        computed is None and dtype is torch.float32 and _allows_tf32(),
    )
    if target is not None:
        source, end = (target, grid) if inverse else (grid, target)
        tables, grid = end.map_from(source, geometry, backend), target
    elif inverse:
        tables, grid = grid.inverted(geometry, backend)
    else:
        tables, grid = grid.convolved(geometry, backend)
    if computed is not dtype:
        features = features.to(computed)
    return convolve(features, weight, bias, (plan, tables, inverse, False)), grid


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
    return Grid.of(onto, geometry.output_shape(x.shape), x.batch_size)


def _allows_tf32() -> bool:
    matmul = torch.backends.cuda.matmul
    # Once the newer setting has been used, torch refuses to answer through the older one.
    setting = getattr(matmul, "fp32_precision", None)
    return matmul.allow_tf32 if setting is None else setting == "tf32"


@functools.cache
def _plan(
    request: str,
    geometry: Geometry,
    groups: int,
    ndim: int,
    channels: int,
    dtype: torch.dtype,
    device: torch.device,
    weight: _Signature,
    bias: _Signature | None,
    autocast_dtype: torch.dtype | None,
    tf32: bool,
) -> tuple[Backend, Plan, torch.dtype]:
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
    for name, (_, its_dtype, its_device) in ({"weight": weight} | ({"bias": bias} if bias else {})).items():
        if its_device != device:
            raise ValueError(f"features are on device {device} but the {name} is on {its_device}")
        if its_dtype != dtype and not (autocast_dtype and its_dtype in _AUTOCAST_DTYPES):
            raise TypeError(f"features have dtype {dtype} but the {name} has {its_dtype}: convert one, or use autocast")
    computed = autocast_dtype or dtype
    backend = backends.resolve(request, device, computed)
    problem = Problem(device, computed, geometry.offsets, groups, size[-1], size[0] // groups, tf32)
    return backend, backend.plan(problem), computed
