"""Convolution, batch norm, residual and activation as one differentiable step."""

from typing import Any, NamedTuple

import torch
from torch import Tensor, is_grad_enabled

from spconv_gs._torch import bare_apply, graph_is_kept, transformed
from spconv_gs.autograd.batch_norm import norm_gradients
from spconv_gs.autograd.conv import (
    DIFFERENTIABLE,
    KERNELS,
    ConvCall,
    bias_gradient,
    conv_forward,
    convolve,
    gradients,
    rounded_for,
)
from spconv_gs.autograd.function import check_allocated, materialized
from spconv_gs.backends.base import Epilogue, Norm, NormProblem, NormTerms, Running


class Step(NamedTuple):
    kernels: Norm
    eps: float
    running: Running | None
    # Without one, the step starts at the norm.
    call: ConvCall | None


def norm_step(*operands: Any) -> Tensor:
    """Takes what `NormStep.forward` does. Not under a transform of torch.func, nor with tangents."""
    return _differentiated(*operands) if is_grad_enabled() else NormStep.forward(None, *operands)


class NormStep(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any,
        features: Tensor,
        conv_weight: Any,
        conv_bias: Tensor | None,
        weight: Tensor | None,
        bias: Tensor | None,
        residual: Tensor | None,
        step: Step,
    ) -> Tensor:
        kernels, eps, running, call = step
        if running is None:
            check_allocated(weight, bias, residual)
        else:
            check_allocated(weight, bias, residual, running.mean, running.variance)
        x, rounded = features, None
        sums: list[Tensor] | None = [] if kernels.problem.batch_statistics else None
        if call is None:
            check_allocated(features)
        else:
            rounded = rounded_for(call[0], conv_weight)
            epilogue = None if conv_bias is None else Epilogue(None, conv_bias)
            x = conv_forward(features, conv_weight if rounded is None else rounded, call, epilogue, sums)
        out, mean, variance = kernels.forward(x, weight, bias, residual, running, eps, None, *sums or ())
        if ctx is not None:
            residual, kept = (None, None) if residual is None else kernels.problem.kept(residual, out)
            ctx.save_for_backward(
                x, mean, variance, weight, bias, residual, kept, call and features, conv_weight, conv_bias, rounded
            )
            ctx.step = step
        return out

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        x, mean, variance, weight, bias, residual, out, features, conv_weight, conv_bias, rounded = ctx.saved_tensors
        (kernels, eps, _, call), last, products = ctx.step, not graph_is_kept(), KERNELS
        needs_features, needs_conv_weight, needs_conv_bias, needs_weight, needs_bias, needs_residual, _ = (
            ctx.needs_input_grad
        )
        check_allocated(x, weight, bias)
        if is_grad_enabled() or transformed():
            products, rounded = DIFFERENTIABLE, None
            x = x if call is None else convolve(features, conv_weight, conv_bias, call)
            terms = NormTerms(mean, variance, weight, bias)
            found = _differentiable_gradients(gradient, x, terms, residual, out, kernels.problem, eps)
        else:
            # No one else has the convolution's output, so its gradient can take its place.
            operands = [materialized(gradient), x, mean, variance, weight, bias, residual, out]
            found = kernels.backward(operands, eps, needs_residual, last and call is not None)
        of_x, of_weight, of_bias, of_residual = found
        of_features, of_conv_weight, of_conv_bias = of_x if needs_features else None, None, None
        if needs_conv_bias:
            # The batch's mean takes any bias away again.
            of_conv_bias = torch.zeros_like(conv_bias) if kernels.problem.batch_statistics else bias_gradient(of_x)
        if call is not None:
            of_features, of_conv_weight, _ = gradients(
                products, call, features, conv_weight, of_x, needs_features, needs_conv_weight, False, rounded
            )
        if last:
            ctx.step = None  # The maps go with the saved tensors.
        return (
            of_features,
            of_conv_weight,
            of_conv_bias,
            of_weight if needs_weight else None,
            of_bias if needs_bias else None,
            of_residual if needs_residual else None,
            None,
        )


_differentiated = bare_apply(NormStep)


def _differentiable_gradients(
    gradient: Tensor,
    x: Tensor,
    terms: NormTerms,
    residual: Tensor | None,
    out: Tensor | None,
    step: NormProblem,
    eps: float,
) -> tuple[Tensor, Tensor, Tensor, Tensor | None]:
    """In plain torch, for a second derivative."""
    x, inner = x.float(), gradient.float()
    variance, mean = torch.var_mean(x, 0, correction=0) if step.batch_statistics else (terms.variance, terms.mean)
    inverse = (variance.float() + eps).rsqrt()
    centred, gain = x - mean, 1.0 if terms.weight is None else terms.weight
    if out is not None:
        inner = inner * (out > 0)
    elif step.activation is not None:
        y = sum((term for term in (terms.bias, residual) if term is not None), centred * inverse * gain)
        (inner,) = torch.func.vjp(step.activation.__call__, y)[1](inner)
    of_x, of_weight, of_bias = norm_gradients(inner, centred, gain, inverse, step.batch_statistics)
    return of_x.to(gradient.dtype), of_weight, of_bias, inner
