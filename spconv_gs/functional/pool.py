"""Pooling over windows and over whole samples."""

from typing import Literal

from torch import Tensor

from kernel_maps.geometry import Geometry
from spconv_gs import backends
from spconv_gs.autograd.pool import MaxPool, SumPool
from spconv_gs.autograd.samples import Samples
from spconv_gs.compiling import is_compiling
from spconv_gs.custom_ops import pool as operators
from spconv_gs.custom_ops.cache import encode
from spconv_gs.functional.conv import check_axes
from spconv_gs.grid import refuse_tracing
from spconv_gs.tensor import SparseTensor, check_sparse, on_grid

Reduction = Literal["max", "mean", "sum"]


def pool(x: SparseTensor, geometry: Geometry, reduction: Reduction, every_tie: bool = False) -> SparseTensor:
    _check_features(x, "pooling")
    check_axes(geometry, x._grid.ndim)
    if is_compiling():
        inputs, outputs, grid = x._grid.traced_map(geometry, x.dtype)
        operands = (x.features, inputs, outputs, encode(geometry))
        if reduction == "max":
            return on_grid(operators.max_pool(*operands, every_tie), grid)
        return on_grid(operators.sum_pool(*operands, False, reduction), grid)
    backend = backends.choose(x.device, x.dtype)
    tables, grid = x._grid.convolved(geometry, backend)
    if reduction == "max":
        return on_grid(MaxPool(backend, tables, every_tie)(x.features), grid)
    return on_grid(SumPool(backend, tables, False, reduction == "mean")(x.features), grid)


def unpool(x: SparseTensor, geometry: Geometry) -> SparseTensor:
    _check_features(x, "unpooling")
    check_axes(geometry, x._grid.ndim)
    if is_compiling():
        inputs, outputs, grid = x._grid.traced_map(geometry, x.dtype, inverse=True)
        return on_grid(operators.sum_pool(x.features, inputs, outputs, encode(geometry), True, "mean"), grid)
    backend = backends.choose(x.device, x.dtype)
    tables, grid = x._grid.inverted(geometry, backend)
    return on_grid(SumPool(backend, tables, True, True)(x.features), grid)


def global_pool(x: SparseTensor, reduction: Reduction) -> Tensor:
    return getattr(samples_of(x, "global pooling"), reduction)(x.features).to(x.dtype)


def broadcast(values: Tensor, like: SparseTensor) -> SparseTensor:
    """Give each voxel of `like` its sample's row of `values` [batch, channels]."""
    samples = samples_of(like, "broadcast")
    if values.ndim != 2 or (not is_compiling() and len(values) != like.batch_size):
        raise ValueError(f"values must be [{like.batch_size} samples, channels], got shape {tuple(values.shape)}")
    if values.device != like.device:
        raise ValueError(f"values are on device {values.device} but the voxels are on {like.device}")
    return on_grid(samples.spread(values), like._grid)


def samples_of(x: SparseTensor, user: str) -> Samples | operators.TracedSamples:
    _check_features(x, user)
    if is_compiling():
        return operators.TracedSamples(x._grid.traced_coords(), x.batch_size)
    return x._grid.samples(backends.choose(x.device, x.dtype))


def _check_features(x: SparseTensor, user: str) -> None:
    check_sparse(x, user)
    if not is_compiling():
        refuse_tracing()
    if not x.dtype.is_floating_point:
        raise TypeError(f"{user} needs features of a floating-point dtype, got {x.dtype}")
