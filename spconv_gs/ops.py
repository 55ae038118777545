"""Convolution with gradients, on flat tensors.

The operation is bilinear, so each gradient is again a convolution or a weight gradient, to any order.
"""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from kernel_maps.map_tables import MapTables
from kernel_maps.segments import accumulator_dtype
from spconv_gs.backends.base import Backend, Epilogue


class Route(NamedTuple):
    """Which way features travel through a map, and on what."""

    backend: Backend
    tables: MapTables
    reverse: bool
    groups: int
    # Multiply by each offset's weights from the output's side, as the input gradient does.
    transposed: bool = False

    def adjoint(self) -> "Route":
        return Route(self.backend, self.tables, not self.reverse, self.groups, not self.transposed)


def convolve(features: Tensor, weight: Tensor, bias: Tensor | None, route: Route) -> Tensor:
    """Computes in the dtype of `features`; wider parameters get their gradients unrounded."""
    if torch.is_grad_enabled() and (
        features.requires_grad or weight.requires_grad or (bias is not None and bias.requires_grad)
    ):
        return _Convolve.apply(features, weight, bias, route)
    return _convolve(features, weight, bias, route)


def _convolve(features: Tensor, weight: Tensor, bias: Tensor | None, route: Route) -> Tensor:
    table, mirrored, twins = route.tables.gather(route.reverse)
    if twins is not None:
        features = twins.append_sums(features)
    if weight.dtype != features.dtype:
        weight = weight.to(features.dtype)
    epilogue = None if bias is None else Epilogue(bias=bias)
    return route.backend.conv(features, weight, table, mirrored, route.transposed, route.groups, epilogue)


def _weight_gradient(features: Tensor, gradient: Tensor, like: Tensor, route: Route) -> Tensor:
    if route.transposed:
        features, gradient, route = gradient, features, route.adjoint()
    if torch.is_grad_enabled():
        return _WeightGradient.apply(features, gradient, like.detach(), route)
    table, swapped = route.tables.complete_table(route.reverse)
    return route.backend.wgrad(features, gradient, table, swapped, route.groups, like.dtype).view(like.shape)


class _Convolve(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, features: Tensor, weight: Tensor, bias: Tensor | None, route: Route) -> Tensor:
        ctx.save_for_backward(features, weight)
        ctx.route = route
        return _convolve(features, weight, bias, route)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        features, weight = ctx.saved_tensors
        needs_features, needs_weight, needs_bias, _ = ctx.needs_input_grad
        gradient = gradient.contiguous()
        return (
            convolve(gradient, weight, None, ctx.route.adjoint()) if needs_features else None,
            _weight_gradient(features, gradient, weight, ctx.route) if needs_weight else None,
            gradient.sum(0, dtype=accumulator_dtype(gradient.dtype)) if needs_bias else None,
            None,
        )


class _WeightGradient(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, features: Tensor, gradient: Tensor, like: Tensor, route: Route) -> Tensor:
        ctx.save_for_backward(features, gradient)
        ctx.route = route
        return _weight_gradient(features, gradient, like, route)

    @staticmethod
    def backward(ctx: Any, weight: Tensor) -> tuple[Tensor | None, ...]:
        features, gradient = ctx.saved_tensors
        needs_features, needs_gradient, _, _ = ctx.needs_input_grad
        return (
            convolve(gradient, weight, None, ctx.route.adjoint()) if needs_features else None,
            convolve(features, weight, None, ctx.route) if needs_gradient else None,
            None,
            None,
        )
