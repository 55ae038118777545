"""Convolution and its weight gradient, over the map from the coordinates `inputs` to `outputs`."""

from typing import Any

import torch
from torch import Tensor

from spconv_gs.autograd.conv import Products, bias_gradient, conv_forward, gradients, weight_gradient
from spconv_gs.backends.base import Epilogue
from spconv_gs.custom_ops.cache import map_between
from spconv_gs.custom_ops.library import operator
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
    plan, tables = plan_for(features, weight, groups), map_between(inputs, outputs, geometry, features.dtype)
    epilogue = None if bias is None else Epilogue(None, bias)
    with torch.no_grad():
        return conv_forward(features, weight, (plan, tables, reverse, transposed), epilogue)


@conv.register_fake
def _(features: Tensor, weight: Tensor, bias: Tensor | None, inputs: Tensor, outputs: Tensor, *options: Any) -> Tensor:
    _, groups, reverse, transposed = options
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
    plan, tables = plan_for(features, like, groups), map_between(inputs, outputs, geometry, features.dtype)
    with torch.no_grad():
        return weight_gradient(features, gradient.to(features.dtype), like, (plan, tables, reverse, transposed))


@wgrad.register_fake
def _(features: Tensor, gradient: Tensor, like: Tensor, *options: Any) -> Tensor:
    return like.new_empty(like.shape)


def _conv(features: Tensor, weight: Tensor, call: Any) -> Tensor:
    return conv(features, weight, None, *call[0], *call[1], *call[2:])


def _wgrad(features: Tensor, gradient: Tensor, like: Tensor, call: Any) -> Tensor:
    return wgrad(features, gradient, like.detach(), *call[0], *call[1], *call[2:])


_OPERATORS: Products = _conv, _wgrad


def _save(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
    ctx.save_for_backward(*inputs[:2], *inputs[3:5])
    ctx.options = inputs[5:7], *inputs[7:]


def _conv_backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
    features, weight, *grids = ctx.saved_tensors
    needs_features, needs_weight, needs_bias = ctx.needs_input_grad[:3]
    found = gradients(_OPERATORS, (grids, *ctx.options), features, weight, gradient, needs_features, needs_weight)
    return found[0], found[1], bias_gradient(gradient) if needs_bias else None, *[None] * 6


def _wgrad_backward(ctx: Any, weight: Tensor) -> tuple[Tensor | None, ...]:
    features, gradient, *grids = ctx.saved_tensors
    needs = ctx.needs_input_grad
    found = gradients(_OPERATORS, (grids, *ctx.options), features, weight, gradient, needs[0], False, needs[1])
    return found[0], found[2], *[None] * 7


conv.register_autograd(_conv_backward, setup_context=_save)
wgrad.register_autograd(_wgrad_backward, setup_context=_save)
