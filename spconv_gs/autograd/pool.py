"""Pooling: reductions over the windows of a map."""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from kernel_maps.map_tables import MapTables
from kernel_maps.segments import accumulator_dtype, sum_rows
from spconv_gs.autograd.function import Function, LinearMap, check_allocated, release, save, untransformed
from spconv_gs.autograd.profiling import recorded
from spconv_gs.backends.base import Backend


def mean_scale(tables: MapTables, reverse: bool, dtype: torch.dtype) -> Tensor:
    return tables.windows(reverse).table.counts(accumulator_dtype(dtype)).clamp_(min=1).reciprocal_()


def window_sums(features: Tensor, backend: Backend, tables: MapTables, reverse: bool, scale: Tensor | None) -> Tensor:
    check_allocated(features)
    (table, _, duplicates), factor = tables.windows(reverse), None
    if duplicates is not None:
        features, factor = duplicates.append_scaled_sums(features)
    sums = backend.sum_pool(features, table, scale)
    return sums if factor is None else sums.mul_(factor)


def window_peaks(features: Tensor, backend: Backend, tables: MapTables) -> tuple[Tensor, Tensor]:
    """The maxima, and the first offset that holds each."""
    check_allocated(features)
    table, _, duplicates = tables.windows(False)
    return backend.max_pool(features if duplicates is None else duplicates.append_sums(features), table)


class SumPool(NamedTuple):
    """The sum over each window, or its mean over the occupied sites."""

    backend: Backend
    tables: MapTables
    reverse: bool
    mean: bool

    def __call__(self, features: Tensor) -> Tensor:
        with untransformed():
            scale = mean_scale(self.tables, self.reverse, features.dtype) if self.mean else None
        return LinearMap.call(features, self.sums, self.shares, scale)

    def sums(self, features: Tensor, scale: Tensor | None) -> Tensor:
        with self._recorded(""):
            return window_sums(features, self.backend, self.tables, self.reverse, scale)

    def shares(self, gradient: Tensor, scale: Tensor | None) -> Tensor:
        with self._recorded("_input_gradient"):
            shares = gradient if scale is None else gradient * scale[:, None]
            return window_sums(shares, self.backend, self.tables, not self.reverse, None).to(gradient.dtype)

    def _recorded(self, suffix: str) -> Any:
        name = "Unpool" if self.reverse else "AvgPool" if self.mean else "SumPool"
        return recorded(f"{name}{len(self.tables.geometry.size)}d{suffix}")


class MaxPool:
    """The first maximum of a window takes its gradient; with `every_tie`, each one takes all of it.

    Given `marks`, which tell where the maxima were, it is the linear map `at_maxima`, adjoint to `input_gradient`.
    """

    def __init__(self, backend: Backend, tables: MapTables, every_tie: bool) -> None:
        self._backend, self._tables, self._every_tie = backend, tables, every_tie
        self._name = f"MaxPool{len(tables.geometry.size)}d"

    def __call__(self, features: Tensor) -> Tensor:
        return _Peaks.call(features, self)[0]

    def peaks(self, features: Tensor) -> tuple[Tensor, Tensor]:
        with recorded(self._name):
            return window_peaks(features, self._backend, self._tables)

    def marks(self, features: Tensor, peaks: Tensor, winners: Tensor) -> tuple[Tensor, ...]:
        return (peaks.detach(), features.detach()) if self._every_tie else (winners,)

    def input_gradient(self, gradient: Tensor, marks: Tensor, features: Tensor | None = None) -> Tensor:
        check_allocated(gradient, marks, features)
        with recorded(f"{self._name}_input_gradient"):
            table, _, duplicates = self._tables.windows(True)
            if duplicates is not None:
                gradient, marks = duplicates.append_sums(gradient), duplicates.append_shared(marks)
            return self._backend.max_pool_gradient(gradient, table, marks, self._site_sums(features))

    def at_maxima(self, values: Tensor, marks: Tensor, features: Tensor | None = None) -> Tensor:
        sums, picks, windows = self._site_sums(features), [], []
        (table, _, duplicates), rows = self._tables.windows(True), len(marks)
        marks = marks if duplicates is None else duplicates.append_shared(marks)
        for offset, (outputs, inputs) in enumerate(table.pairs):
            picks.append(torch.where(marks[outputs] == (offset if sums is None else sums[inputs]), values[inputs], 0))
            windows.append(outputs)
        peaks = sum_rows(torch.cat(picks), torch.cat(windows), len(marks)).to(values.dtype)
        return peaks if duplicates is None else peaks[duplicates.stand_ins[:rows]]

    def _site_sums(self, features: Tensor | None) -> Tensor | None:
        duplicates = self._tables.windows(False).duplicates
        return (
            features
            if features is None or duplicates is None
            else duplicates.append_sums(features)[duplicates.stand_ins[: len(features)]]
        )


class _Peaks(Function):
    @staticmethod
    def forward(features: Tensor, pool: MaxPool) -> tuple[Tensor, Tensor]:
        return pool.peaks(features)

    @staticmethod
    def setup_context(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, Tensor]) -> None:
        features, ctx.pool = inputs
        ctx.mark_non_differentiable(output[1])
        ctx.set_materialize_grads(False)
        save(ctx, *ctx.pool.marks(features, *output))

    @staticmethod
    def backward(ctx: Any, gradient: Tensor | None, _: None) -> tuple[Tensor | None, None]:
        if gradient is None:
            return None, None
        marks, pool = ctx.saved_tensors, ctx.pool
        release(ctx, "pool")
        return LinearMap.call(gradient, pool.input_gradient, pool.at_maxima, *marks), None

    @staticmethod
    def jvp(ctx: Any, tangent: Tensor, _: None) -> tuple[Tensor, None]:
        return LinearMap.call(tangent, ctx.pool.at_maxima, ctx.pool.input_gradient, *ctx.saved_tensors), None
