"""When a table is sorted into tiles. The sort costs the host time, and saves the GPU the products of absent rows."""

import math
from typing import NamedTuple

import torch

from kernel_maps.table import Table, View
from spconv_gs._torch import is_capturing
from spconv_gs.backends.base import Problem
from spconv_gs.backends.gpu_maps.tiles import bundle_size, expect_tiles, tiles_of

# With so few offsets and weights, the sort costs more than the products that it saves.
_UNSORTED_OFFSETS = 8
_UNSORTED_WEIGHTS = 256 * 256
# The multiply-adds that take about as long as a sort takes the host, and those that gathering a row is worth.
_SORT_WORK, _GATHER_WORK = 2 * 10**10, 1350

# The multiply-adds of unsorted tiles, of which a sort saves as much as it takes the GPU.
_SORT_WORK_ON_GPU, _SORT_WORK_PER_ROW, _SORT_WORK_PER_ENTRY = 10**10, 30_000, 2_000
_NARROW_CHANNELS = 8

_REUSED: View[bool] = View()
_SETTLED: View[bool] = View()


def expect_reuse(table: Table) -> None:
    table.views[_REUSED] = True


def is_narrow(offsets: int, in_channels: int) -> bool:
    """Such a layer packs several offsets into a step, and reads no tiles.

    Up to 3x3x3, sorted tiles take a third of that time, and the next layers mostly share them.
    """
    return in_channels <= _NARROW_CHANNELS and bundle_size(offsets) > 1


def sorts_ahead(rows: int, passes: list[Problem]) -> bool:
    """Whether a sort saves those passes more than it takes the GPU. In a graph it costs the host nothing."""
    work = sum(
        problem.offsets
        * problem.groups
        * (math.prod(problem.channels) + _GATHER_WORK)
        * problem.input_dtype.itemsize
        / 2
        for problem in passes
        if problem.offsets > 1 and not is_narrow(problem.offsets, problem.in_channels)
    )
    offsets = max((problem.offsets for problem in passes), default=0)
    return rows * (work - _SORT_WORK_PER_ROW - offsets * _SORT_WORK_PER_ENTRY) > _SORT_WORK_ON_GPU


def settle(table: Table) -> None:
    """Kernels take it as it is, sorted or not."""
    table.views[_SETTLED] = True


class SortRule(NamedTuple):
    """A layer that is `heavy` sorts its table, and so does any with more than `most_rows`. All use a sorted one."""

    heavy: bool
    most_rows: float = math.inf
    may_wait: bool = False

    @classmethod
    def of(cls, problem: Problem, by_rows: bool) -> "SortRule":
        """`by_rows` is for kernels whose results do not depend on the order, which may then change between calls."""
        offsets, weights = problem.offsets, problem.in_channels * problem.out_channels
        heavy = offsets > _UNSORTED_OFFSETS or (offsets > 1 and weights > _UNSORTED_WEIGHTS)
        if not (by_rows and offsets > 1 and (heavy or problem.input_dtype is torch.float32)):
            return cls(heavy)
        return cls(heavy, _SORT_WORK / (offsets * problem.groups * (weights + _GATHER_WORK)), True)

    def expect(self, problem: Problem) -> None:
        if self.heavy or self.most_rows < math.inf:
            expect_tiles(problem.device, problem.offsets)

    def sorts(self, table: Table, sources: int) -> bool | None:
        """None is "not yet": a table between two levels mostly has one use, so it waits for a second.

        It waits in a capture too, where a sort would only be recorded, and leave later calls no tiles.
        """
        if _SETTLED in table.views:
            return tiles_of in table.views
        if tiles_of in table.views or table.rows > self.most_rows:
            return True
        if not (self.heavy and self.may_wait) or sources == table.rows:
            return self.heavy
        first_use = _REUSED not in table.views
        expect_reuse(table)
        return None if first_use or (table.entries.is_cuda and is_capturing()) else True
