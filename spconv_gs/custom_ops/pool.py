"""Reductions over windows and over samples."""

from typing import Any

import torch
from torch import Tensor

from kernel_maps.segments import accumulator_dtype
from spconv_gs import backends
from spconv_gs.autograd import pool
from spconv_gs.autograd.samples import Samples, tie_shares
from spconv_gs.custom_ops.cache import level_of, map_between
from spconv_gs.custom_ops.library import operator

_ADJOINT = {"sum": "sum", "mean": "share", "share": "mean"}


@operator
def sum_pool(
    features: Tensor, inputs: Tensor, outputs: Tensor, geometry: list[int], reverse: bool, weighting: str
) -> Tensor:
    """`weighting` is "sum", "mean", or "share", the adjoint of the mean in the other direction."""
    tables = map_between(inputs, outputs, geometry, features.dtype)
    is_adjoint, is_mean = weighting == "share", weighting != "sum"
    layer = pool.SumPool(backends.choose(features.device, features.dtype), tables, reverse != is_adjoint, is_mean)
    scale = pool.mean_scale(tables, layer.reverse, features.dtype) if is_mean else None
    return layer.shares(features, scale) if is_adjoint else layer.sums(features, scale)


@sum_pool.register_fake
def _(features: Tensor, inputs: Tensor, outputs: Tensor, geometry: list[int], reverse: bool, weighting: str) -> Tensor:
    return features.new_empty((inputs if reverse else outputs).shape[0], features.shape[1])


def _save_sum(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
    ctx.save_for_backward(*inputs[1:3])
    ctx.adjoint = inputs[3], not inputs[4], _ADJOINT[inputs[5]]


sum_pool.register_autograd(
    lambda ctx, gradient: (sum_pool(gradient, *ctx.saved_tensors, *ctx.adjoint), *[None] * 5), setup_context=_save_sum
)


@operator
def max_pool(features: Tensor, inputs: Tensor, outputs: Tensor, geometry: list[int], every_tie: bool) -> Tensor:
    return _max_pool(features, inputs, outputs, geometry, every_tie).peaks(features)[0]


def _max_pool(features: Tensor, inputs: Tensor, outputs: Tensor, geometry: list[int], every_tie: bool) -> pool.MaxPool:
    tables = map_between(inputs, outputs, geometry, features.dtype)
    return pool.MaxPool(backends.choose(features.device, features.dtype), tables, every_tie)


@max_pool.register_fake
def _(features: Tensor, inputs: Tensor, outputs: Tensor, geometry: list[int], every_tie: bool) -> Tensor:
    return features.new_empty(outputs.shape[0], features.shape[1])


@operator
def max_pool_gradient(
    gradient: Tensor, features: Tensor, inputs: Tensor, outputs: Tensor, geometry: list[int], every_tie: bool
) -> Tensor:
    layer = _max_pool(features, inputs, outputs, geometry, every_tie)
    return layer.input_gradient(gradient, *layer.marks(features, *layer.peaks(features)))


@max_pool_gradient.register_fake
def _(gradient: Tensor, features: Tensor, *window: Any) -> Tensor:
    return gradient.new_empty(features.shape)


@operator
def max_pool_tangent(
    tangent: Tensor, features: Tensor, inputs: Tensor, outputs: Tensor, geometry: list[int], every_tie: bool
) -> Tensor:
    """The adjoint of the gradient, for a second derivative."""
    layer = _max_pool(features, inputs, outputs, geometry, every_tie)
    return layer.at_maxima(tangent, *layer.marks(features, *layer.peaks(features)))


@max_pool_tangent.register_fake
def _(tangent: Tensor, features: Tensor, inputs: Tensor, outputs: Tensor, *options: Any) -> Tensor:
    return tangent.new_empty(outputs.shape[0], features.shape[1])


def _save_max(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
    ctx.save_for_backward(*inputs[-5:-2])
    ctx.options, ctx.others = inputs[-2:], [None] * (len(inputs) - 1)


def _backward_by(adjoint: Any) -> Any:
    return lambda ctx, gradient: (adjoint(gradient, *ctx.saved_tensors, *ctx.options), *ctx.others)


max_pool.register_autograd(_backward_by(max_pool_gradient), setup_context=_save_max)
max_pool_gradient.register_autograd(_backward_by(max_pool_tangent), setup_context=_save_max)
max_pool_tangent.register_autograd(_backward_by(max_pool_gradient), setup_context=_save_max)


def _samples(coords: Tensor, batch_size: int, dtype: torch.dtype) -> Samples:
    level, backend = level_of(coords), backends.choose(coords.device, dtype)
    level.sites(backend).box.check(None, batch_size)
    return level.samples(batch_size, backend)


@operator
def reduce_samples(values: Tensor, coords: Tensor, batch_size: int, reduction: str) -> Tensor:
    """The "sum" or "max" of each sample's rows."""
    with torch.no_grad():
        return getattr(_samples(coords, batch_size, values.dtype), reduction)(values).to(values.dtype)


@reduce_samples.register_fake
def _(values: Tensor, coords: Tensor, batch_size: int, reduction: str) -> Tensor:
    return values.new_empty(batch_size, values.shape[1])


@operator
def spread(values: Tensor, coords: Tensor, batch_size: int) -> Tensor:
    with torch.no_grad():
        return _samples(coords, batch_size, values.dtype).spread(values)


@spread.register_fake
def _(values: Tensor, coords: Tensor, batch_size: int) -> Tensor:
    return values.new_empty(coords.shape[0], values.shape[1])


class TracedSamples:
    """What `Samples` offers, through the operators."""

    def __init__(self, coords: Tensor, batch_size: int) -> None:
        self._grid = coords, batch_size

    @property
    def occupied(self) -> "TracedSamples":
        """A graph has a row for every sample."""
        return self

    def sum(self, values: Tensor) -> Tensor:
        return reduce_samples(values.to(accumulator_dtype(values.dtype)), *self._grid, "sum")

    def mean(self, values: Tensor) -> Tensor:
        return self.sum(values) / self.sum(torch.ones_like(values[:, :1])).clamp(min=1)

    def max(self, values: Tensor) -> Tensor:
        return reduce_samples(values, *self._grid, "max")

    def spread(self, values: Tensor) -> Tensor:
        return spread(values, *self._grid)


def _save_reduction(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
    ctx.save_for_backward(inputs[1], *((inputs[0], output) if inputs[3] == "max" else ()))


def _reduce_backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
    coords, *maximum = ctx.saved_tensors
    samples = TracedSamples(coords, gradient.shape[0])
    return tie_shares(samples, gradient, *maximum) if maximum else samples.spread(gradient), None, None, None


def _save_spread(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
    ctx.save_for_backward(inputs[1])
    ctx.batch_size = inputs[0].shape[0]


reduce_samples.register_autograd(_reduce_backward, setup_context=_save_reduction)
spread.register_autograd(
    lambda ctx, gradient: (reduce_samples(gradient, *ctx.saved_tensors, ctx.batch_size, "sum"), None, None),
    setup_context=_save_spread,
)
