"""Convolution and its weight gradient, over the map from the coordinates `inputs` to `outputs`."""

from typing import Any

import torch
from torch import Tensor

from kernel_maps.segments import accumulator_dtype
from spconv_gs.autograd.conv import convolve, weight_gradient
from spconv_gs.custom_ops.cache import map_between, operator
from spconv_gs.planning import plan_for


@operator
def conv(
    features: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    inputs: Tensor,
    outputs: Tensor,
    geometry: list[int],
    groups: int,
    reverse: bool,
    transposed: bool,
) -> Tensor:
    """`reverse` runs the map from its outputs to its inputs, and `transposed` does the same to the weight."""
    route = plan_for(features, weight, groups), map_between(inputs, outputs, geometry, features.dtype)
    with torch.no_grad():
        return convolve(features, weight, bias, (*route, reverse, transposed))


@conv.register_fake
def _(features: Tensor, weight: Tensor, bias: Tensor | None, inputs: Tensor, outputs: Tensor, *route: Any) -> Tensor:
    _, groups, reverse, transposed = route
    channels = weight.shape[-1] * groups if transposed else weight.shape[0]
    return features.new_empty((inputs if reverse else outputs).shape[0], channels)


@operator
def wgrad(
    features: Tensor,
    gradient: Tensor,
    like: Tensor,
    inputs: Tensor,
    outputs: Tensor,
    geometry: list[int],
    groups: int,
    reverse: bool,
    transposed: bool,
) -> Tensor:
    """The gradient of a weight with the shape and dtype of `like`."""
    route = plan_for(features, like, groups), map_between(inputs, outputs, geometry, features.dtype)
    with torch.no_grad():
        return weight_gradient(features, gradient.to(features.dtype), like, (*route, reverse, transposed))


@wgrad.register_fake
def _(features: Tensor, gradient: Tensor, like: Tensor, *route: Any) -> Tensor:
    return like.new_empty(like.shape)


def _save(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
    ctx.save_for_backward(*inputs[:2], *inputs[3:5])
    ctx.route = geometry, groups, reverse, transposed = inputs[5:]
    ctx.adjoint = geometry, groups, not reverse, not transposed


def _conv_backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
    features, weight, *grids = ctx.saved_tensors
    needs_features, needs_weight, needs_bias = ctx.needs_input_grad[:3]
    return (
        conv(gradient, weight, None, *grids, *ctx.adjoint) if needs_features else None,
        wgrad(features, gradient, weight.detach(), *grids, *ctx.route) if needs_weight else None,
        gradient.sum(0, dtype=accumulator_dtype(gradient.dtype)) if needs_bias else None,
        *[None] * 6,
    )


def _wgrad_backward(ctx: Any, weight: Tensor) -> tuple[Tensor | None, ...]:
    features, gradient, *grids = ctx.saved_tensors
    needs_features, needs_gradient = ctx.needs_input_grad[:2]
    return (
        conv(gradient, weight, None, *grids, *ctx.adjoint) if needs_features else None,
        conv(features, weight, None, *grids, *ctx.route) if needs_gradient else None,
        *[None] * 7,
    )


conv.register_autograd(_conv_backward, setup_context=_save)
wgrad.register_autograd(_wgrad_backward, setup_context=_save)
