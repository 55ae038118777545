"""Convolution, batch norm, residual and activation as one differentiable step."""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from spconv_gs.autograd.batch_norm import norm_gradients
from spconv_gs.autograd.conv import ConvCall, adjoint, conv_forward, convolve, rounded_to, weight_gradient
from spconv_gs.autograd.function import check_allocated, graph_is_kept, transformed
from spconv_gs.backends.base import Norm, NormProblem, NormTerms, Running


class Step(NamedTuple):
    kernels: Norm
    eps: float
    running: Running | None
    # Without one, the step starts at the norm.
    route: ConvCall | None


class NormStep(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any,
        features: Tensor,
        conv_weight: Any,
        weight: Tensor | None,
        bias: Tensor | None,
        residual: Tensor | None,
        step: Step,
    ) -> Tensor:
        kernels, eps, running, route = step
        check_allocated(features if route is None else None, weight, bias, residual, *(running or ())[:2])
        x, rounded = features, None
        if route is not None:
            rounded = rounded_to(features.dtype, conv_weight)
            x = conv_forward(features, rounded, route, None)
        out, mean, variance = kernels.forward(x, weight, bias, residual, running, eps)
        kept = (None, None) if residual is None else kernels.problem.kept(residual, out)
        ctx.save_for_backward(x, mean, variance, weight, bias, *kept, features, conv_weight, rounded)
        ctx.step = step
        return out

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        *saved, features, conv_weight, rounded = ctx.saved_tensors
        (kernels, eps, _, route), last = ctx.step, not graph_is_kept()
        if last:
            ctx.step = None  # The maps go with the saved tensors.
        needs_features, needs_conv_weight, needs_weight, needs_bias, needs_residual, _ = ctx.needs_input_grad
        check_allocated(saved[0], saved[3], saved[4])
        if torch.is_grad_enabled() or transformed():
            x, rounded = saved[0] if route is None else convolve(features, conv_weight, None, route), conv_weight
            found = _differentiable_gradients(
                gradient, x, NormTerms(*saved[1:5]), saved[5], saved[6], kernels.problem, eps
            )
        else:
            # No one else has the convolution's output, so its gradient can take its place.
            found = kernels.backward([gradient, *saved], eps, needs_residual, last and route is not None)
        of_x, of_weight, of_bias, of_residual = found
        return (
            (of_x if route is None else convolve(of_x, rounded, None, adjoint(route))) if needs_features else None,
            weight_gradient(features, of_x, conv_weight, route) if needs_conv_weight else None,
            of_weight if needs_weight else None,
            of_bias if needs_bias else None,
            of_residual if needs_residual else None,
            None,
        )


# Past the Python wrapper that only torch.func needs, under which this step never runs.
norm_step = super(torch.autograd.Function, NormStep).apply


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
