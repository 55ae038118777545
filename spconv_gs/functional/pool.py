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
from spconv_gs.functional.maps import Onto, check_axes, eager_map, traced_map
from spconv_gs.grid import traced_coords
from spconv_gs.tensor import SparseTensor, check_sparse, on_grid

Reduction = Literal["max", "mean", "sum"]


def pool(
    x: SparseTensor,
    geometry: Geometry,
    reduction: Reduction,
    every_tie: bool = False,
    inverse: bool = False,
    onto: Onto = None,
) -> SparseTensor:
    """An `inverse` mean or sum runs from the windows to their sites: those of `onto`, or those that `x` came from."""
    _check_features(x, "unpooling" if inverse else "pooling")
    check_axes(geometry, x._grid.ndim)
    if reduction == "max" and geometry.kind == "submanifold":
        # That map's reverse is mirrored and treats duplicates apart, so it would not lead back to the maxima.
        geometry, onto = geometry.changed("regular", geometry.output_padding), x._grid
    if is_compiling():
        inputs, outputs, grid = traced_map(x._grid, geometry, x.dtype, inverse, onto)
        operands = (x.features, inputs, outputs, encode(geometry))
        if reduction == "max":
            return on_grid(operators.max_pool(*operands, every_tie), grid)
        return on_grid(operators.sum_pool(*operands, inverse, reduction), grid)
    backend = backends.choose(x.device, x.dtype)
    tables, grid = eager_map(x._grid, geometry, backend, inverse, onto)
    if reduction == "max":
        return on_grid(MaxPool(backend, tables, every_tie)(x.features), grid)
    return on_grid(SumPool(backend, tables, inverse, reduction == "mean")(x.features), grid)


def global_pool(x: SparseTensor, reduction: Reduction) -> Tensor:
    return getattr(samples_of(x, "global pooling"), reduction)(x.features).to(x.dtype)


def broadcast(values: Tensor, like: SparseTensor) -> SparseTensor:
    """Give each voxel of `like` its sample's row of `values` [batch, channels]."""
    samples = samples_of(like, "broadcast")
    if values.ndim != 2:
        raise ValueError(f"values must be [{like.batch_size} samples, channels], got shape {tuple(values.shape)}")
    if values.device != like.device:
        raise ValueError(f"values are on device {values.device} but the voxels are on {like.device}")
    return on_grid(samples.spread(values), like._grid)


def samples_of(x: SparseTensor, user: str) -> Samples | operators.TracedSamples:
    _check_features(x, user)
    if is_compiling():
        return operators.TracedSamples(traced_coords(x._grid), x.batch_size)
    return x._grid.level.samples(x.batch_size, backends.choose(x.device, x.dtype))


def _check_features(x: SparseTensor, user: str) -> None:
    check_sparse(x, user)
    if not x.dtype.is_floating_point:
        raise TypeError(f"{user} needs features of a floating-point dtype, got {x.dtype}")
