"""Convolution, batch norm, residual and activation as one differentiable step."""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from spconv_gs.backends.base import Norm, NormProblem, NormTerms, Running
from spconv_gs.ops.conv import Route, adjoint, convolve, finished, weight_gradient


class Step(NamedTuple):
    kernels: Norm
    eps: float
    running: Running | None
    # Without one, the step starts at the norm.
    route: Route | None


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
        x, rounded = features, None
        if route is not None:
            rounded = conv_weight.to(features.dtype)
            x = finished(features, rounded, route, None)
        out, mean, variance = kernels.forward(x, weight, bias, residual, running, eps)
        kept = (None, None) if residual is None else kernels.problem.kept(residual, out)
        ctx.save_for_backward(x, mean, variance, weight, bias, *kept, features, conv_weight, rounded)
        ctx.step = step
        return out

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        *saved, features, conv_weight, rounded = ctx.saved_tensors
        kernels, eps, _, route = ctx.step
        needs_features, needs_conv_weight, needs_weight, needs_bias, needs_residual, _ = ctx.needs_input_grad
        if torch.is_grad_enabled():
            x, rounded = saved[0] if route is None else convolve(features, conv_weight, None, route), conv_weight
            found = _differentiable_gradients(
                gradient, x, NormTerms(*saved[1:5]), saved[5], saved[6], kernels.problem, eps
            )
        else:
            # No one else has the convolution's output, so its gradient can take its place.
            overwrite = route is not None and not torch._C._autograd._get_current_graph_task_keep_graph()
            found = kernels.backward([gradient, *saved], eps, needs_residual, overwrite)
        of_x, of_weight, of_bias, of_residual = found
        return (
            (of_x if route is None else convolve(of_x, rounded, None, adjoint(route))) if needs_features else None,
            weight_gradient(features, of_x, conv_weight, route) if needs_conv_weight else None,
            of_weight if needs_weight else None,
            of_bias if needs_bias else None,
            of_residual if needs_residual else None,
            None,
        )


_apply_directly = super(torch.autograd.Function, NormStep).apply


def norm_step(*arguments: Any) -> Tensor:
    """`NormStep.apply`, past the Python wrapper that only torch.func needs."""
    return (NormStep.apply if torch._C._are_functorch_transforms_active() else _apply_directly)(*arguments)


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
    standard, gain = (x - mean) * inverse, 1.0 if terms.weight is None else terms.weight
    if out is not None:
        inner = inner * (out > 0)
    elif step.activation is not None:
        y = sum((term for term in (terms.bias, residual) if term is not None), standard * gain)
        (inner,) = torch.autograd.grad(step.activation(y), y, inner, create_graph=True)
    of_weight, of_bias = (inner * standard).sum(0), inner.sum(0)
    centred = inner - (of_bias + standard * of_weight) / len(x) if step.batch_statistics else inner
    return (centred * inverse * gain).to(gradient.dtype), of_weight, of_bias, inner
