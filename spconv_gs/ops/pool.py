"""Pooling: reductions over the windows of a map."""

from typing import Any

import torch
from torch import Tensor
from torch.autograd.function import once_differentiable

from kernel_maps.map_tables import MapTables
from kernel_maps.segments import accumulator_dtype
from spconv_gs.backends.base import Backend


def mean_scale(tables: MapTables, reverse: bool, dtype: torch.dtype) -> Tensor:
    table = tables.gather(reverse).table
    return (table.entries >= 0).sum(0, dtype=accumulator_dtype(dtype))[: table.rows].clamp_(min=1).reciprocal_()


def window_sums(features: Tensor, backend: Backend, tables: MapTables, reverse: bool, scale: Tensor | None) -> Tensor:
    table, _, twins = tables.gather(reverse)
    return backend.sum_pool(features if twins is None else twins.append_sums(features), table, scale)


def window_peaks(
    features: Tensor, backend: Backend, tables: MapTables, every_tie: bool
) -> tuple[Tensor, tuple[Tensor, Tensor | None]]:
    """The maxima, and the marks that `Backend.max_pool_gradient` takes."""
    table, _, twins = tables.gather(False)
    sums = features if twins is None else twins.append_sums(features)
    peaks, winners = backend.max_pool(sums, table)
    if not every_tie:
        return peaks, (winners, None)
    return peaks, (peaks, features if twins is None else sums[twins.stand_ins])


class SumPool(torch.autograd.Function):
    """The sum over each window, or its mean over the occupied sites."""

    @staticmethod
    def forward(ctx: Any, features: Tensor, backend: Backend, tables: MapTables, reverse: bool, mean: bool) -> Tensor:
        scale = mean_scale(tables, reverse, features.dtype) if mean else None
        ctx.state = backend, tables, reverse, scale
        return window_sums(features, backend, tables, reverse, scale)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        backend, tables, reverse, scale = ctx.state
        shares = gradient if scale is None else gradient * scale[:, None]
        return SumPool.apply(shares, backend, tables, not reverse, False), None, None, None, None


class MaxPool(torch.autograd.Function):
    """The first maximum of a window takes its gradient; with `every_tie`, each one takes all of it."""

    @staticmethod
    def forward(ctx: Any, features: Tensor, backend: Backend, tables: MapTables, every_tie: bool) -> Tensor:
        peaks, marks = window_peaks(features, backend, tables, every_tie)
        ctx.save_for_backward(*marks)
        ctx.state = backend, tables
        return peaks

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        backend, tables = ctx.state
        return backend.max_pool_gradient(gradient, tables.gather(True).table, *ctx.saved_tensors), None, None, None
