"""Batch statistics where torch's are wrong.

On a CPU its kernel for [rows, channels] adds row after row in fp32, and its sums drift. On any device its formula for
tangents takes the statistics as constants in a further derivative.
"""

from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from kernel_maps.segments import accumulator_dtype
from spconv_gs._torch import has_tangents, transformed
from spconv_gs.compiling import is_compiling, is_recording

# Up to these, torch's kernel is accurate, and it is the faster one.
_MOST_ROWS = 2**14
_MOST_DEVIATIONS_FROM_ZERO = 8
_SAMPLED_ROWS = 64


def needs_accurate_statistics(features: Tensor) -> bool:
    """`optimize` records torch's function, and its steps ask again."""
    return (features.is_cpu or has_tangents()) and not is_recording()


class AccurateStatistics(TorchFunctionMode):
    """Replaces the arithmetic alone, so that a module's hooks, subclass and bookkeeping all still run."""

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        return (_batch_norm if function is torch.nn.functional.batch_norm else function)(*args, **(kwargs or {}))


def _batch_norm(
    x: Tensor,
    running_mean: Tensor | None,
    running_var: Tensor | None,
    weight: Tensor | None = None,
    bias: Tensor | None = None,
    training: bool = False,
    momentum: float = 0.1,
    eps: float = 1e-5,
) -> Tensor:
    terms = [term for term in (running_mean, running_var, weight, bias) if term is not None]
    fits = x.ndim == 2 and all(term.shape == x.shape[1:] and term.device == x.device for term in terms)
    composite = is_compiling() or transformed()
    if not (training and fits and x.is_floating_point() and x.shape[0] > 1) or (not composite and _is_harmless(x)):
        return torch.nn.functional.batch_norm(x, running_mean, running_var, weight, bias, training, momentum, eps)
    wide, rows = x.to(accumulator_dtype(x.dtype)), x.shape[0]
    gain = wide.new_ones(x.shape[1]) if weight is None else weight.to(wide.dtype)
    shift = wide.new_zeros(x.shape[1]) if bias is None else bias.to(wide.dtype)
    normalise = _in_plain_torch if composite else _WithOneBuffer.apply
    y, mean, variance = normalise(wide, gain, shift, eps)
    for running, batch in ((running_mean, mean), (running_var, variance * rows / (rows - 1))):
        if running is not None:
            # Through `data`, as torch's kernel leaves the version alone, and an earlier step may have saved the buffer.
            (running if composite else running.data).copy_(running * (1 - momentum) + batch.detach() * momentum)
    return y.to(x.dtype)


def _is_harmless(x: Tensor) -> bool:
    if len(x) > _MOST_ROWS:
        return False
    variance, mean = torch.var_mean(x.detach()[:: -(-len(x) // _SAMPLED_ROWS)].double(), 0)
    return bool((mean.square() <= _MOST_DEVIATIONS_FROM_ZERO**2 * variance).all())


def _in_plain_torch(x: Tensor, gain: Tensor, shift: Tensor, eps: float) -> tuple[Tensor, Tensor, Tensor]:
    mean = x.mean(0)
    centred = x - mean
    variance = centred.square().mean(0)
    return torch.addcmul(shift, centred, gain * (variance + eps).rsqrt()), mean, variance


class _WithOneBuffer(torch.autograd.Function):
    """The same. On a CPU, a new tensor costs several times as much as a pass over an old one."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, gain: Tensor, shift: Tensor, eps: float) -> tuple[Tensor, Tensor, Tensor]:
        mean = x.mean(0)
        buffer = torch.nn.functional.mse_loss(x, mean.expand_as(x), reduction="none")
        variance = buffer.mean(0)
        inverse = (variance + eps).rsqrt()
        ctx.save_for_backward(x, gain, mean, inverse)
        ctx.mark_non_differentiable(mean, variance)
        ctx.eps = eps
        return torch.addcmul(shift, torch.sub(x, mean, out=buffer), gain * inverse, out=buffer), mean, variance

    @staticmethod
    def backward(ctx: Any, gradient: Tensor, *_: Any) -> tuple[Tensor | None, ...]:
        x, gain, mean, inverse = ctx.saved_tensors
        if torch.is_grad_enabled() or transformed():
            variance, mean = torch.var_mean(x, 0, correction=0)
            return *norm_gradients(gradient, x - mean, gain, (variance + ctx.eps).rsqrt(), True), None
        buffer, scale = x - mean, gain * inverse
        of_gain, of_shift = buffer.mul_(gradient).sum(0) * inverse, gradient.sum(0)
        share = -scale / len(x)
        torch.addcmul(of_shift * share, torch.sub(x, mean, out=buffer), of_gain * inverse * share, out=buffer)
        return buffer.addcmul_(gradient, scale), of_gain, of_shift, None


def norm_gradients(
    gradient: Tensor, centred: Tensor, gain: Tensor | float, inverse: Tensor, batch_statistics: bool
) -> tuple[Tensor, Tensor, Tensor]:
    """Those of the input, the weight and the bias, in plain torch for a second derivative."""
    standard = centred * inverse
    of_weight, of_bias = (gradient * standard).sum(0), gradient.sum(0)
    if batch_statistics:
        gradient = gradient - (of_bias + standard * of_weight) / len(centred)
    return gradient * inverse * gain, of_weight, of_bias
