"""Convolution. It is bilinear, so each gradient is again a convolution or a weight gradient, to any order."""

from typing import Any

import torch
from torch import Tensor

from kernel_maps.map_tables import MapTables
from kernel_maps.segments import accumulator_dtype
from kernel_maps.table import Table
from spconv_gs.autograd.function import OFFSET_BITS, Function, check_allocated, product_rule, release, save, transformed
from spconv_gs.autograd.profiling import convolution_name, profiled, recorded
from spconv_gs.backends.base import Epilogue, Plan

# (plan, map, reverse, transposed). `reverse` runs the map from its outputs to its inputs, as an inverse layer does,
# and `transposed` does the same to the weight. The input gradient flips both.
ConvCall = tuple[Plan, MapTables, bool, bool]


def convolve(features: Tensor, weight: Tensor, bias: Tensor | None, route: ConvCall) -> Tensor:
    """Computes in the dtype of `features`; wider parameters get their gradients unrounded."""
    if transformed():
        product = _Product.call(features, weight, route)
        return product if bias is None else (product + bias).to(product.dtype)
    if torch.is_grad_enabled() and (
        features.requires_grad or weight.requires_grad or (bias is not None and bias.requires_grad)
    ):
        return _convolve(features, weight, bias, route)
    return conv_forward(features, weight, route, None if bias is None else Epilogue(None, bias))


def conv_forward(features: Tensor, weight: Tensor, route: ConvCall, epilogue: Epilogue | None) -> Tensor:
    """The convolution and its epilogue, outside autograd."""
    plan, tables, reverse, transposed = route
    # The usual case costs the host less without the call.
    if transposed or epilogue or not (features.data_ptr() >> OFFSET_BITS and weight.data_ptr() >> OFFSET_BITS):
        check_allocated(features, weight, epilogue and epilogue.bias)
    table, mirrored, duplicates = tables.gather(reverse)
    if weight.dtype is not features.dtype:
        weight = weight.to(features.dtype)
    factor = None
    if duplicates is not None:
        features, factor = duplicates.append_scaled_sums(features)
        if factor is not None and epilogue is not None:  # Its terms must meet the sums at their true size.
            scale = factor.expand(len(weight)).contiguous() if epilogue.scale is None else epilogue.scale * factor
            epilogue, factor = epilogue._replace(scale=scale), None
    conv = plan.transposed_conv if transposed else plan.conv
    if profiled():
        with _recorded(route, "_input_gradient" * transposed, table, weight):
            out = conv(features, weight, table, mirrored, epilogue)
    else:
        out = conv(features, weight, table, mirrored, epilogue)
    return out if factor is None else out.mul_(factor)


def rounded_to(dtype: torch.dtype, weight: Tensor) -> Tensor:
    if weight.dtype is dtype:
        return weight
    check_allocated(weight)
    return weight.to(dtype)


def adjoint(route: ConvCall) -> ConvCall:
    plan, tables, reverse, transposed = route
    return plan, tables, not reverse, not transposed


def weight_gradient(features: Tensor, gradient: Tensor, like: Tensor, route: ConvCall) -> Tensor:
    if torch.is_grad_enabled() or transformed():
        return _WeightGradient.call(features, gradient, like.detach(), route)
    return _outer_products(features, gradient, like, route)


def _outer_products(features: Tensor, gradient: Tensor, like: Tensor, route: ConvCall) -> Tensor:
    if route[3]:
        features, gradient, route = gradient, features, adjoint(route)
    plan, tables, reverse, _ = route
    check_allocated(features, gradient)
    # A layer and its inverse share the pairs of the forward table.
    table, _, duplicates = tables.gather(False)
    factor = None
    if duplicates is not None and reverse:
        gradient, factor = duplicates.append_scaled_sums(gradient)
    elif duplicates is not None:
        features, factor = duplicates.append_scaled_sums(features)
    if profiled():
        with _recorded(route, "_weight_gradient", table, like):
            sums = plan.wgrad(features, gradient, table, reverse, like)
    else:
        sums = plan.wgrad(features, gradient, table, reverse, like)
    return sums if factor is None else sums.mul_(factor)


def _recorded(route: ConvCall, suffix: str, table: Table, weight: Tensor) -> Any:
    _, tables, reverse, transposed = route
    name = convolution_name(tables.geometry, reverse != transposed) + suffix
    return recorded(name, lambda: (int(table.counts(torch.int64).sum()), weight.shape[-1], weight.shape[0]))


class _Convolve(torch.autograd.Function):
    """The ordinary call, which adds the bias in the kernel and rounds the weight once for both passes."""

    @staticmethod
    def forward(ctx: Any, features: Tensor, weight: Tensor, bias: Tensor | None, route: ConvCall) -> Tensor:
        rounded = rounded_to(features.dtype, weight)
        ctx.save_for_backward(features, weight, rounded)
        ctx.route = route
        return conv_forward(features, rounded, route, None if bias is None else Epilogue(None, bias))

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        (features, weight, rounded), route = ctx.saved_tensors, ctx.route
        release(ctx, "route")
        needs_features, needs_weight, needs_bias, _ = ctx.needs_input_grad
        gradient = gradient.contiguous()
        # A second derivative has to reach the parameter itself.
        factor = weight if torch.is_grad_enabled() else rounded
        return (
            convolve(gradient, factor, None, adjoint(route)) if needs_features else None,
            weight_gradient(features, gradient, weight, route) if needs_weight else None,
            gradient.sum(0, dtype=accumulator_dtype(gradient.dtype)) if needs_bias else None,
            None,
        )


# Past the Python wrapper that only torch.func needs.
_convolve = super(torch.autograd.Function, _Convolve).apply


class _Product(Function):
    @staticmethod
    def forward(features: Tensor, weight: Tensor, route: ConvCall) -> Tensor:
        return conv_forward(features, weight, route, None)

    @staticmethod
    def setup_context(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
        *factors, ctx.route = inputs
        save(ctx, *factors)
        ctx.set_materialize_grads(False)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor | None) -> tuple[Tensor | None, ...]:
        features, weight = ctx.saved_tensors
        needs_features, needs_weight, _ = (needs and gradient is not None for needs in ctx.needs_input_grad)
        return (
            _Product.call(gradient, weight, adjoint(ctx.route)) if needs_features else None,
            _WeightGradient.call(features, gradient, weight.detach(), ctx.route) if needs_weight else None,
            None,
        )

    @staticmethod
    def jvp(ctx: Any, *tangents: Any) -> Tensor:
        return product_rule(lambda *factors: _Product.call(*factors, ctx.route), ctx.saved_tensors, tangents)


class _WeightGradient(Function):
    @staticmethod
    def forward(features: Tensor, gradient: Tensor, like: Tensor, route: ConvCall) -> Tensor:
        return _outer_products(features, gradient, like, route)

    @staticmethod
    def setup_context(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
        *operands, ctx.route = inputs
        save(ctx, *operands)
        ctx.set_materialize_grads(False)

    @staticmethod
    def backward(ctx: Any, weight: Tensor | None) -> tuple[Tensor | None, ...]:
        features, gradient, _ = ctx.saved_tensors
        needs_features, needs_gradient, _, _ = (needs and weight is not None for needs in ctx.needs_input_grad)
        return (
            _Product.call(gradient, weight, adjoint(ctx.route)) if needs_features else None,
            _Product.call(features, weight, ctx.route) if needs_gradient else None,
            None,
            None,
        )

    @staticmethod
    def jvp(ctx: Any, *tangents: Any) -> Tensor:
        *factors, like = ctx.saved_tensors
        return product_rule(lambda *pair: _WeightGradient.call(*pair, like, ctx.route), factors, tangents)
