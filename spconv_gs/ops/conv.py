"""Convolution. It is bilinear, so each gradient is again a convolution or a weight gradient, to any order."""

from typing import Any

import torch
from torch import Tensor

from kernel_maps.map_tables import MapTables
from kernel_maps.segments import accumulator_dtype
from spconv_gs.backends.base import Epilogue, Plan

# (plan, map, reverse, transposed). `reverse` runs the map from its outputs to its inputs, as an inverse layer does,
# and `transposed` does the same to the weight. The input gradient flips both.
Route = tuple[Plan, MapTables, bool, bool]


def convolve(features: Tensor, weight: Tensor, bias: Tensor | None, route: Route) -> Tensor:
    """Computes in the dtype of `features`; wider parameters get their gradients unrounded."""
    if torch.is_grad_enabled() and (
        features.requires_grad or weight.requires_grad or (bias is not None and bias.requires_grad)
    ):
        return _Convolve.apply(features, weight, bias, route)
    return finished(features, weight, route, None if bias is None else Epilogue(None, bias))


def finished(features: Tensor, weight: Tensor, route: Route, epilogue: Epilogue | None) -> Tensor:
    """The convolution and its epilogue, outside autograd."""
    plan, tables, reverse, transposed = route
    table, mirrored, twins = tables.gather(reverse)
    if twins is not None:
        features = twins.append_sums(features)
    if weight.dtype is not features.dtype:
        weight = weight.to(features.dtype)
    conv = plan.transposed_conv if transposed else plan.conv
    return conv(features, weight, table, mirrored, epilogue)


def adjoint(route: Route) -> Route:
    plan, tables, reverse, transposed = route
    return plan, tables, not reverse, not transposed


def weight_gradient(features: Tensor, gradient: Tensor, like: Tensor, route: Route) -> Tensor:
    if route[3]:
        features, gradient, route = gradient, features, adjoint(route)
    if torch.is_grad_enabled():
        return _WeightGradient.apply(features, gradient, like.detach(), route)
    plan, tables, reverse, _ = route
    # A layer and its inverse share the pairs of the forward table.
    table, _, twins = tables.gather(False)
    if twins is not None and reverse:
        gradient = twins.append_sums(gradient)
    elif twins is not None:
        features = twins.append_sums(features)
    return plan.wgrad(features, gradient, table, reverse, like)


class _Convolve(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, features: Tensor, weight: Tensor, bias: Tensor | None, route: Route) -> Tensor:
        rounded = weight.to(features.dtype)
        ctx.save_for_backward(features, weight, rounded)
        ctx.route = route
        return convolve(features, rounded, bias, route)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        features, weight, rounded = ctx.saved_tensors
        needs_features, needs_weight, needs_bias, _ = ctx.needs_input_grad
        gradient = gradient.contiguous()
        # A second derivative has to reach the parameter itself.
        factor = weight if torch.is_grad_enabled() else rounded
        return (
            convolve(gradient, factor, None, adjoint(ctx.route)) if needs_features else None,
            weight_gradient(features, gradient, weight, ctx.route) if needs_weight else None,
            gradient.sum(0, dtype=accumulator_dtype(gradient.dtype)) if needs_bias else None,
            None,
        )


class _WeightGradient(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, features: Tensor, gradient: Tensor, like: Tensor, route: Route) -> Tensor:
        ctx.save_for_backward(features, gradient)
        ctx.route = route
        return weight_gradient(features, gradient, like, route)

    @staticmethod
    def backward(ctx: Any, weight: Tensor) -> tuple[Tensor | None, ...]:
        features, gradient = ctx.saved_tensors
        needs_features, needs_gradient, _, _ = ctx.needs_input_grad
        return (
            convolve(gradient, weight, None, adjoint(ctx.route)) if needs_features else None,
            convolve(features, weight, None, ctx.route) if needs_gradient else None,
            None,
            None,
        )
