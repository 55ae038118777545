"""Batch norm, residual and activation as one differentiable step."""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from spconv_gs.backends.base import Activation, Norm, NormTerms, Running


class Step(NamedTuple):
    kernels: Norm
    activation: Activation | None
    eps: float
    # Whether the batch's own statistics normalise it, and update `running` if there is one.
    batch_statistics: bool
    running: Running | None


class NormStep(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, x: Tensor, weight: Tensor | None, bias: Tensor | None, residual: Tensor | None, step: Step
    ) -> Tensor:
        kernels, activation, eps, batch_statistics, running = step
        mean, variance = kernels.moments(x, running) if batch_statistics or running is None else running[:2]
        out = kernels.forward(x, NormTerms(mean, variance, weight, bias), residual, eps)
        # The next layer keeps the output anyway, so where it tells the gradient, the residual can go.
        kept = (None, out) if residual is not None and activation == Activation("relu") else (residual, None)
        ctx.save_for_backward(x, mean, variance, weight, bias, *(kept if activation else (None, None)))
        ctx.step = step
        return out

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        x, *terms, residual, out = ctx.saved_tensors
        step, needs = ctx.step, ctx.needs_input_grad
        operands = (gradient, x, NormTerms(*terms), residual, out)
        if torch.is_grad_enabled():
            gradients = _differentiable_gradients(*operands, step)
        else:
            gradients = step.kernels.backward(*operands, step.eps, step.batch_statistics, needs[3])
        return *[found if needed else None for found, needed in zip(gradients, needs, strict=False)], None


def _differentiable_gradients(
    gradient: Tensor, x: Tensor, terms: NormTerms, residual: Tensor | None, out: Tensor | None, step: Step
) -> tuple[Tensor, Tensor, Tensor, Tensor | None]:
    """In plain torch, for a second derivative."""
    x, inner = x.float(), gradient.float()
    variance, mean = torch.var_mean(x, 0, correction=0) if step.batch_statistics else (terms.variance, terms.mean)
    inverse = (variance.float() + step.eps).rsqrt()
    standard, gain = (x - mean) * inverse, 1.0 if terms.weight is None else terms.weight
    if out is not None:
        inner = inner * (out > 0)
    elif step.activation is not None:
        y = sum((term for term in (terms.bias, residual) if term is not None), standard * gain)
        (inner,) = torch.autograd.grad(step.activation(y), y, inner, create_graph=True)
    of_weight, of_bias = (inner * standard).sum(0), inner.sum(0)
    centred = inner - (of_bias + standard * of_weight) / len(x) if step.batch_statistics else inner
    return centred * inverse * gain, of_weight, of_bias, inner
