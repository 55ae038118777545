"""Biases, scales and batch norms, as the terms that a step applies to each channel."""

import contextlib
from typing import Any, NamedTuple

import torch
from torch import Tensor

from kernel_maps.segments import accumulator_dtype
from spconv_gs.autograd.batch_norm import AccurateStatistics, needs_accurate_statistics
from spconv_gs.inference.values import Value


class Affine(NamedTuple):
    """`(x - mean) / sqrt(variance + eps) * weight + bias` for each channel. Any term may be absent."""

    weight: Any = None
    bias: Any = None
    mean: Any = None
    variance: Any = None
    eps: float | None = None
    # A batch norm in training takes the batch's statistics, and updates the running ones.
    momentum: float | None = None
    batches: Any = None

    def apply(self, x: Tensor) -> Tensor:
        if self.eps is None:
            return (x + self.bias if self.weight is None else x * self.weight).to(x.dtype)
        if self.batches is not None:
            self.batches.add_(1)
        terms = self.mean, self.variance, self.weight, self.bias
        return batch_norm(x, *terms, self.momentum is not None, self.momentum or 0.0, self.eps)


def batch_norm(x: Tensor, *args: Any, **kwargs: Any) -> Tensor:
    """Torch's function, with our statistics where its own would be wrong."""
    with AccurateStatistics() if needs_accurate_statistics(x) else contextlib.nullcontext():
        return torch.nn.functional.batch_norm(x, *args, **kwargs)


def folded(terms: list[Affine], like: Value) -> tuple[Tensor | None, Tensor | None]:
    """The scale and bias that do the work of all the terms, whose statistics are fixed."""

    def wide(term: Any) -> Tensor:
        dtype = accumulator_dtype(like.dtype)
        if isinstance(term, Tensor):
            return term.to(like.device, dtype).flatten()
        # A copy from the host would end a capture.
        return torch.full(like.shape[1:], term, dtype=dtype, device=like.device)

    scale = bias = None
    for weight, shift, mean, variance, eps, _, _ in terms:
        factor = None if weight is None else wide(weight)
        if eps is not None:
            bias = -wide(mean) if bias is None else bias - wide(mean)
            factor = (wide(variance) + eps).rsqrt() * (1 if factor is None else factor)
        if factor is not None:
            scale, bias = factor if scale is None else scale * factor, None if bias is None else bias * factor
        if shift is not None:
            bias = wide(shift) if bias is None else bias + wide(shift)
    return tuple(None if term is None else term.expand(like.shape[1]).contiguous() for term in (scale, bias))  # type: ignore[return-value]
