"""Convolution. It is bilinear, so each gradient is again a convolution or a weight gradient, to any order."""

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, contiguous_format, is_grad_enabled

from kernel_maps.map_tables import MapTables
from kernel_maps.segments import accumulator_dtype
from kernel_maps.table import Table
from spconv_gs._torch import bare_apply, graph_is_kept, profiled, transformed
from spconv_gs.autograd.function import OFFSET_BITS, Function, check_allocated, materialized, product_rule, save
from spconv_gs.autograd.profiling import convolution_name, recorded
from spconv_gs.backends.base import Epilogue, Plan

# (plan, map, reverse, transposed). `reverse` runs the map from its outputs to its inputs, as an inverse layer does,
# and `transposed` does the same to the weight. Named fields would add a twentieth to a layer's time on the host.
ConvCall = tuple[Plan, MapTables, bool, bool]
# `conv(features, weight, call)` and `wgrad(features, gradient, like, call)`.
Products = tuple[Callable[..., Tensor], Callable[..., Tensor]]


def convolve(features: Tensor, weight: Tensor, bias: Tensor | None, call: ConvCall) -> Tensor:
    """Computes in the dtype of `features`; wider parameters get their gradients unrounded."""
    if transformed():
        product = _Product.call(features, weight, call)
        return product if bias is None else (product + bias).to(product.dtype)
    if is_grad_enabled() and (
        features.requires_grad or weight.requires_grad or (bias is not None and bias.requires_grad)
    ):
        return _convolve(features, weight, bias, call)
    return conv_forward(features, weight, call, None if bias is None else Epilogue(None, bias))


def conv_forward(
    features: Tensor, weight: Tensor, call: ConvCall, epilogue: Epilogue | None = None, sums: list[Tensor] | None = None
) -> Tensor:
    """The convolution and its epilogue, outside autograd. It appends the result's column sums, if it has them."""
    plan, tables, reverse, transposed = call
    # The usual case costs the host less without the call. A gradient may have no address at all.
    if transposed or not (features.data_ptr() >> OFFSET_BITS and weight.data_ptr() >> OFFSET_BITS):
        check_allocated(features, weight)
    if epilogue is not None and (bias := epilogue.bias) is not None and not bias.data_ptr() >> OFFSET_BITS:
        check_allocated(bias)
    table, mirrored, duplicates = tables.gather(reverse)
    if weight.dtype is not plan.dtype:
        weight = weight.to(plan.dtype, memory_format=contiguous_format)
    factor = None
    if duplicates is not None:
        features, factor = duplicates.append_scaled_sums(features)
        if factor is not None and epilogue is not None:  # Its terms must meet the sums at their true size.
            channels = plan.problem.groups * plan.problem.channels[not transposed]
            scale = factor.expand(channels).contiguous() if epilogue.scale is None else epilogue.scale * factor
            epilogue, factor = epilogue._replace(scale=scale), None
    conv = plan.transposed_conv if transposed else plan.conv
    if sums is not None and plan.sums_columns and epilogue is None and factor is None and not transposed:
        conv = functools.partial(conv, sums=sums)  # type: ignore[call-arg]
    if profiled():
        with _recorded(call, "_input_gradient" * transposed, table, weight):
            out = conv(features, weight, table, mirrored, epilogue)
    else:
        out = conv(features, weight, table, mirrored, epilogue)
    return out if factor is None else out.mul_(factor)


def weight_gradient(features: Tensor, gradient: Tensor, like: Tensor, call: ConvCall) -> Tensor:
    """With the shape and dtype of the weight `like`, outside autograd."""
    plan, tables, reverse, transposed = call
    if transposed:
        return weight_gradient(gradient, features, like, (plan, tables, not reverse, False))
    check_allocated(features, gradient)
    # A layer and its inverse share the pairs of the forward table.
    table, _, duplicates = tables.gather(False)
    factor = None
    if duplicates is not None and reverse:
        gradient, factor = duplicates.append_scaled_sums(gradient)
    elif duplicates is not None:
        features, factor = duplicates.append_scaled_sums(features)
    if profiled():
        with _recorded(call, "_weight_gradient", table, like):
            sums = plan.wgrad(features, gradient, table, reverse, like)
    else:
        sums = plan.wgrad(features, gradient, table, reverse, like)
    return sums if factor is None else sums.mul_(factor)


def _recorded(call: ConvCall, suffix: str, table: Table, weight: Tensor) -> Any:
    _, tables, reverse, transposed = call
    name = convolution_name(tables.geometry, reverse != transposed) + suffix
    return recorded(name, lambda: (int(table.counts(torch.int64).sum()), weight.shape[-1], weight.shape[0]))


def gradients(
    products: Products,
    call: tuple[Any, Any, bool, bool],
    features: Tensor,
    weight: Tensor,
    gradient: Tensor,
    needs_features: bool,
    needs_weight: bool,
    needs_gradient: bool = False,
    rounded: Tensor | None = None,
) -> tuple[Tensor | None, Tensor | None, Tensor | None]:
    """Those of `sum(conv(features, weight) * gradient)`, by each of the three.

    A convolution's backward pass takes the first two, and a weight gradient's the first and the last.
    """
    conv, wgrad = products
    plan, tables, reverse, transposed = call
    factor = weight if rounded is None else rounded
    return (
        conv(gradient, factor, (plan, tables, not reverse, not transposed)) if needs_features else None,
        wgrad(features, gradient, weight, call) if needs_weight else None,
        conv(features, factor, call) if needs_gradient else None,
    )


def bias_gradient(gradient: Tensor) -> Tensor:
    return gradient.sum(0, dtype=accumulator_dtype(gradient.dtype))


def rounded_for(plan: Plan, weight: Tensor) -> Tensor | None:
    """The weight in the dtype to compute in, once for both passes. None if it has that dtype."""
    if weight.dtype is plan.dtype:
        return None
    check_allocated(weight)
    return weight.to(plan.dtype, memory_format=contiguous_format)


class _Convolve(torch.autograd.Function):
    """The ordinary call, which adds the bias in the kernel."""

    @staticmethod
    def forward(ctx: Any, features: Tensor, weight: Tensor, bias: Tensor | None, call: ConvCall) -> Tensor:
        rounded = rounded_for(call[0], weight)
        ctx.save_for_backward(features, weight, rounded)
        ctx.call = call
        epilogue = None if bias is None else Epilogue(None, bias)
        return conv_forward(features, weight if rounded is None else rounded, call, epilogue)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        (features, weight, rounded), call, products = ctx.saved_tensors, ctx.call, KERNELS
        if is_grad_enabled() or transformed():
            products, rounded = DIFFERENTIABLE, None
        needs_features, needs_weight, needs_bias, _ = ctx.needs_input_grad
        gradient = materialized(gradient).contiguous()
        found = gradients(products, call, features, weight, gradient, needs_features, needs_weight, False, rounded)
        if not graph_is_kept():
            ctx.call = None  # The maps go with the saved tensors.
        return found[0], found[1], bias_gradient(gradient) if needs_bias else None, None


class _Bilinear(Function):
    @staticmethod
    def setup_context(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
        *operands, ctx.call = inputs
        save(ctx, *operands)
        ctx.set_materialize_grads(False)


class _Product(_Bilinear):
    @staticmethod
    def forward(features: Tensor, weight: Tensor, call: ConvCall) -> Tensor:
        return conv_forward(materialized(features), materialized(weight), call)

    @staticmethod
    def backward(ctx: Any, gradient: Any) -> tuple[Tensor | None, ...]:
        features, weight = ctx.saved_tensors
        needs_features, needs_weight, _ = (needs and gradient is not None for needs in ctx.needs_input_grad)
        return gradients(DIFFERENTIABLE, ctx.call, features, weight, gradient, needs_features, needs_weight)

    @staticmethod
    def jvp(ctx: Any, *tangents: Any) -> Tensor:
        return product_rule(lambda *factors: _Product.call(*factors, ctx.call), ctx.saved_tensors, tangents)


class _WeightGradient(_Bilinear):
    @staticmethod
    def forward(features: Tensor, gradient: Tensor, like: Tensor, call: ConvCall) -> Tensor:
        return weight_gradient(materialized(features), materialized(gradient), like, call)

    @staticmethod
    def backward(ctx: Any, weight: Any) -> tuple[Tensor | None, ...]:
        features, gradient, _ = ctx.saved_tensors
        needs_features, needs_gradient, _, _ = (needs and weight is not None for needs in ctx.needs_input_grad)
        found = gradients(DIFFERENTIABLE, ctx.call, features, weight, gradient, needs_features, False, needs_gradient)
        return found[0], found[2], None, None

    @staticmethod
    def jvp(ctx: Any, *tangents: Any) -> Tensor:
        *factors, like = ctx.saved_tensors
        return product_rule(lambda *pair: _WeightGradient.call(*pair, like, ctx.call), factors, tangents)


_convolve = bare_apply(_Convolve)
KERNELS: Products = conv_forward, weight_gradient
DIFFERENTIABLE: Products = (
    _Product.call,
    lambda features, gradient, like, call: _WeightGradient.call(features, gradient, like.detach(), call),
)
