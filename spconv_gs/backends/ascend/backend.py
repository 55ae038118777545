"""The Triton back end on Ascend's NPUs, through Triton-Ascend.

A gather there reads all that its mask excludes. So channels are padded to whole tiles, and a source has a row 0.
A scatter has no mask, so an output has spare rows. See `formulations` for the kernels' side of this.
"""

import copy

import torch
import triton
from torch import Tensor
from torch.nn.functional import pad

from kernel_maps.sorted_sites import SortedSites
from kernel_maps.table import ROW_ALIGNMENT, Arrangement, Table
from spconv_gs.backends.base import Backend, Conv, Epilogue, Kernel, Pass, Problem
from spconv_gs.backends.jit.launch import INTERPRETED
from spconv_gs.backends.triton.backend import Triton
from spconv_gs.backends.triton.targets import channelwise_tile

# It divides vectors of integers as fp32, which is exact up to here.
MOST_DIVIDED = 2**23


class Ascend(Triton):
    name = "triton-ascend"
    # The hash tables need 64-bit atomics in a loop, which it lacks.
    sites = SortedSites
    has_static_maps = False
    # These kernels read and scatter under masks, so it takes torch's own operations.
    gs_gemm = Backend.gs_gemm
    dense = Backend.dense
    plan_elementwise = Backend.plan_elementwise

    def refusal(self, device: torch.device) -> str | None:
        if INTERPRETED:
            return "with TRITON_INTERPRET=1 it runs on the CPU alone"
        try:
            triton.runtime.driver.active.get_current_target()
        except Exception as error:  # Its driver is built against CANN, which can fail in any way.
            return f"Triton-Ascend cannot start ({error}); it needs CANN's toolkit and a C++ compiler"
        return None

    def kernel(self, problem: Problem, which: Pass) -> Kernel:
        if (weights := problem.groups * problem.in_channels * problem.out_channels) > MOST_DIVIDED:
            raise ValueError(f"on Ascend a layer takes up to {MOST_DIVIDED} weights for each offset, got {weights}")
        inner, description, *_ = (
            self._depthwise(problem, which) if problem.depthwise else super().kernel(problem, which)
        )

        def wgrad(features: Tensor, gradient: Tensor, table: Table, swapped: bool, like: Tensor) -> Tensor:
            return inner(features, gradient, _with_spare_rows(table), swapped, like)

        return Kernel(wgrad if which is Pass.WEIGHT_GRADIENT else _onto_spare_rows(inner), description)

    def _depthwise(self, problem: Problem, which: Pass) -> Kernel:
        channels, padded = problem.groups, problem.groups + _missing(problem.groups)
        inner, description, *_ = super().kernel(problem._replace(groups=padded), which)

        def conv(features: Tensor, weight: Tensor, table: Table, mirrored: bool, epilogue: Epilogue | None) -> Tensor:
            if epilogue is not None:
                scale, bias, residual = (None if term is None else _widened(term) for term in epilogue[:3])
                epilogue = Epilogue(scale, bias, residual, epilogue.activation)
            weight = _widened(weight.reshape(channels, -1).T).T
            return _narrowed(inner(_widened(features), weight, table, mirrored, epilogue), channels)

        def wgrad(features: Tensor, gradient: Tensor, table: Table, swapped: bool, like: Tensor) -> Tensor:
            larger = like.new_empty(padded, *like.shape[1:])
            return inner(_widened(features), _widened(gradient), table, swapped, larger)[:channels].clone()

        kernel = Kernel(wgrad if which is Pass.WEIGHT_GRADIENT else conv, description)
        return kernel.noting(f"padded to {padded} groups") if padded > channels else kernel

    def sum_pool(self, features: Tensor, table: Table, row_scale: Tensor | None) -> Tensor:
        return _narrowed(super().sum_pool(_widened(_source(features, table)), table, row_scale), features.shape[1])

    def max_pool(self, features: Tensor, table: Table) -> tuple[Tensor, Tensor]:
        peaks, winners = super().max_pool(_widened(_source(features, table)), table)
        return _narrowed(peaks, features.shape[1]), _narrowed(winners, features.shape[1])

    def max_pool_gradient(self, gradient: Tensor, table: Table, marks: Tensor, own_marks: Tensor | None) -> Tensor:
        padded, marks = (_widened(_source(rows, table)) for rows in (gradient, marks))
        own_marks = None if own_marks is None else _widened(own_marks)
        return _narrowed(super().max_pool_gradient(padded, table, marks, own_marks), gradient.shape[1])


def _onto_spare_rows(inner: Conv) -> Conv:
    def conv(features: Tensor, weight: Tensor, table: Table, mirrored: bool, epilogue: Epilogue | None) -> Tensor:
        longer = _with_spare_rows(table)
        if epilogue is not None and epilogue.residual is not None:
            epilogue = epilogue._replace(residual=pad(epilogue.residual, (0, 0, 0, longer.rows - table.rows)))
        # Once detached, it does not count as a view.
        return inner(_source(features, table), weight, longer, mirrored, epilogue)[: table.rows].detach()

    return conv


@Arrangement
def _lengthened(table: Table) -> Tensor:
    """Gives the table padding, if it has none. Entries are made on demand, and must outlive a copy of the table."""
    if table.rows == table.pitch:
        table.entries = pad(table.entries, (0, ROW_ALIGNMENT), value=-1)
        table.pitch += ROW_ALIGNMENT
    return table.entries


def _with_spare_rows(table: Table) -> Table:
    """The table with its padding counted as rows. The two share their views, so it is lengthened before any is made."""
    _lengthened(table)
    longer = copy.copy(table)
    longer.rows = table.pitch
    return longer


def _source(rows: Tensor, table: Table) -> Tensor:
    if (most := max(len(rows), table.rows)) > MOST_DIVIDED:
        raise ValueError(f"on Ascend a layer takes up to {MOST_DIVIDED} voxels, got {most}")
    return rows if len(rows) else rows.new_zeros(1, rows.shape[1])


def _missing(channels: int) -> int:
    return -channels % channelwise_tile(channels).n


def _widened(tensor: Tensor) -> Tensor:
    missing = _missing(tensor.shape[-1])
    return pad(tensor, (0, missing)) if missing else tensor


def _narrowed(rows: Tensor, channels: int) -> Tensor:
    """Never a view, which autograd would not let a later layer edit in place."""
    return rows if rows.shape[1] == channels else rows[:, :channels].clone(memory_format=torch.contiguous_format)
