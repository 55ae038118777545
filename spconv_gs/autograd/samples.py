"""Reductions over each sample's rows and the broadcast back, in a fixed order."""

from typing import Any

import torch
from torch import Tensor

from kernel_maps.segments import accumulator_dtype, for_long_sums
from spconv_gs.autograd.function import Function, LinearMap, outer_tangents, save

_RUN = 256


class Groups:
    """Rows in groups, none of them empty.

    A group is reduced in runs of rows and then over its runs, as one long segment would leave a GPU idle.
    """

    def __init__(self, group_of_row: Tensor, order: Tensor, counts: Tensor) -> None:
        self._index, self._order, self._counts = group_of_row, order, counts
        self._runs = runs = (counts + _RUN - 1) // _RUN
        group_of_run = torch.repeat_interleave(runs)
        before = torch.arange(len(group_of_run), device=order.device) - (runs.cumsum(0) - runs)[group_of_run]
        self._run_lengths = (counts[group_of_run] - before * _RUN).clamp(max=_RUN)

    def sum(self, values: Tensor) -> Tensor:
        """[groups, channels], in at least fp32."""
        return LinearMap.call(values, self._sum, self._spread)

    def mean(self, values: Tensor) -> Tensor:
        return self.sum(values) / self._counts[:, None].clone()  # They may date from inference mode.

    def max(self, values: Tensor) -> Tensor:
        """Ties share the gradient, as in `torch.amax`."""
        return _Max.call(values, self)

    def spread(self, values: Tensor) -> Tensor:
        """Each row's copy of its group's entry in `values`."""
        return LinearMap.call(values, self._spread, self._sum)

    def _sum(self, values: Tensor) -> Tensor:
        return self._reduce(values, "sum").to(values.device, accumulator_dtype(values.dtype))

    def _spread(self, values: Tensor) -> Tensor:
        return values.index_select(0, self._index)

    def _reduce(self, values: Tensor, reduction: str) -> Tensor:
        if not values.numel():
            return values.new_zeros(len(self._counts), values.shape[1])
        values = values.index_select(0, self._order)
        values = for_long_sums(values) if reduction == "sum" else values
        for lengths in (self._run_lengths, self._runs):
            values = torch.segment_reduce(values, reduction, lengths=lengths.to(values.device), unsafe=True)
        return values


class Samples:
    """As `Groups`, with a row of zeros for each empty sample. Those cost nothing but that row."""

    def __init__(self, sample_of_row: Tensor, batch_size: int) -> None:
        ordered, order = sample_of_row.long().sort(stable=True)
        self._numbers, ranks, counts = ordered.unique_consecutive(return_inverse=True, return_counts=True)
        self.batch_size = batch_size
        self.occupied = Groups(torch.empty_like(order).scatter_(0, order, ranks), order, counts)

    def sum(self, values: Tensor) -> Tensor:
        return self._for_all(self.occupied.sum(values))

    def mean(self, values: Tensor) -> Tensor:
        return self._for_all(self.occupied.mean(values))

    def max(self, values: Tensor) -> Tensor:
        return self._for_all(self.occupied.max(values))

    def spread(self, values: Tensor) -> Tensor:
        if values.shape[0] != self.batch_size:
            raise ValueError(f"values must be [{self.batch_size} samples, channels], got shape {tuple(values.shape)}")
        full = len(self._numbers) == self.batch_size
        return self.occupied.spread(values if full else LinearMap.call(values, self._take, self._place))

    def _for_all(self, values: Tensor) -> Tensor:
        return values if len(self._numbers) == self.batch_size else LinearMap.call(values, self._place, self._take)

    def _place(self, values: Tensor) -> Tensor:
        return values.new_zeros(self.batch_size, values.shape[1]).index_copy_(0, self._numbers, values)

    def _take(self, values: Tensor) -> Tensor:
        return values.index_select(0, self._numbers)


class _Max(Function):
    @staticmethod
    def forward(values: Tensor, groups: Groups) -> Tensor:
        return groups._reduce(values, "max")

    @staticmethod
    def setup_context(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
        values, ctx.groups = inputs
        save(ctx, values, output)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None]:
        return tie_shares(ctx.groups, gradient, *ctx.saved_tensors), None

    @staticmethod
    def jvp(ctx: Any, tangent: Tensor, _: None) -> Tensor:
        with outer_tangents():
            ties, counts = _ties(ctx.groups, *ctx.saved_tensors)
            return (ctx.groups.sum(torch.where(ties, tangent, 0)) / counts).to(tangent.dtype)


def tie_shares(groups: Any, gradient: Tensor, values: Tensor, peaks: Tensor) -> Tensor:
    """The gradient of each group's maximum."""
    ties, counts = _ties(groups, values, peaks)
    return torch.where(ties, groups.spread(gradient / counts), 0)


def _ties(groups: Any, values: Tensor, peaks: Tensor) -> tuple[Tensor, Tensor]:
    ties = (values == groups.spread(peaks.detach())) | values.isnan()
    return ties, groups.sum(ties.to(values.dtype)).clamp(min=1)
