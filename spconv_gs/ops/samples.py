"""Reductions over each sample's rows and the broadcast back, in a fixed order."""

from typing import Any

import torch
from torch import Tensor
from torch.autograd.function import once_differentiable

from kernel_maps.segments import accumulator_dtype

_RUN = 256


class Samples:
    """A sample is reduced in runs of rows and then over its runs, as one long segment would leave a GPU idle."""

    def __init__(self, sample_of_row: Tensor, batch_size: int) -> None:
        self._index = sample_of_row.long()
        self._order = self._index.argsort(stable=True)
        self.counts = self._index.bincount(minlength=batch_size)
        self._runs = (self.counts + _RUN - 1) // _RUN
        sample_of_run = torch.repeat_interleave(self._runs)
        before = (
            torch.arange(len(sample_of_run), device=self._index.device)
            - (self._runs.cumsum(0) - self._runs)[sample_of_run]
        )
        self._run_lengths = (self.counts[sample_of_run] - before * _RUN).clamp(max=_RUN)

    def sum(self, values: Tensor) -> Tensor:
        """[batch, channels], in at least fp32."""
        return _Sum.apply(values.to(accumulator_dtype(values.dtype)), self)

    def mean(self, values: Tensor) -> Tensor:
        return self.sum(values) / self.counts.clamp(min=1)[:, None]

    def max(self, values: Tensor) -> Tensor:
        """Zero for an empty sample. Ties share the gradient, as in `torch.amax`."""
        return _Max.apply(values, self)

    def spread(self, values: Tensor) -> Tensor:
        """Each row's copy of its sample's entry in `values`."""
        return _Spread.apply(values, self)

    def _reduce(self, values: Tensor, reduction: str) -> Tensor:
        if not values.numel():
            return values.new_zeros(len(self.counts), values.shape[1])
        values = values.index_select(0, self._order)
        for lengths in (self._run_lengths, self._runs):
            values = torch.segment_reduce(values, reduction, lengths=lengths, unsafe=True)
        return values


class _Sum(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, values: Tensor, samples: Samples) -> Tensor:
        ctx.samples = samples
        return samples._reduce(values, "sum")

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None]:
        return ctx.samples.spread(gradient), None


class _Spread(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, values: Tensor, samples: Samples) -> Tensor:
        ctx.samples = samples
        return values.index_select(0, samples._index)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None]:
        return ctx.samples.sum(gradient), None


class _Max(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, values: Tensor, samples: Samples) -> Tensor:
        peaks = samples._reduce(values, "max").masked_fill_(samples.counts[:, None] == 0, 0)
        ctx.samples = samples
        ctx.save_for_backward(values, peaks)
        return peaks

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None]:
        return tie_shares(ctx.samples, gradient, *ctx.saved_tensors), None


def tie_shares(samples: Any, gradient: Tensor, values: Tensor, peaks: Tensor) -> Tensor:
    """The gradient of each sample's maximum."""
    ties = (values == samples.spread(peaks)) | values.isnan()
    return torch.where(ties, samples.spread(gradient / samples.sum(ties.to(values.dtype))), 0)
