"""The order of rows that each use one offset. Grouping them within windows takes one launch, and a sort several."""

import functools

import triton
import triton.language as tl
from torch import Tensor

from kernel_maps.table import ROW_ALIGNMENT
from spconv_gs.backends.gpu_maps.parts import BLOCK_ROWS, Ends, span_of
from spconv_gs.backends.jit.launch import Launcher, ceil_div, kernel

MOST_GROUPS = 8
# Of its 64 slabs of 64 rows, at most 7 mix two groups.
_WINDOW = 4096


def group_by_offset(entries: Tensor, rows: Tensor, row_masks: Tensor, ends: Ends, offsets: int) -> None:
    """Writes the row at each place, and each row's mask of offsets."""
    windows = ceil_div(max(map(int.__sub__, ends, (0, *ends))) * ROW_ALIGNMENT, _WINDOW)
    _launcher(offsets)(windows * (ends.index(ends[-1]) + 1), (entries, rows, row_masks), *ends, windows)


@functools.cache
def _launcher(offsets: int) -> Launcher:
    return Launcher(_group_rows, 8, OFFSETS=offsets, WINDOW=_WINDOW)


@triton.jit
def _places_among(group: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    """Each row's place among those of the groups 0 to 3, and their number. A word holds four counts."""
    member, shift = (group >= 0) & (group < 4), 16 * (group & 3).to(tl.int64)
    ones = member.to(tl.int64) << shift
    counts = tl.sum(ones)
    ends = counts + (counts << 16) + (counts << 32) + (counts << 48)
    place = ((tl.cumsum(ones, 0) + (ends << 16)) >> shift & 0xFFFF).to(tl.int32) - 1
    return place, (ends >> 48).to(tl.int32)


@kernel
def _group_rows(
    entries: tl.tensor,
    rows: tl.tensor,
    row_masks: tl.tensor,
    end0: tl.int32, end1: tl.int32, end2: tl.int32, end3: tl.int32, end4: tl.int32, end5: tl.int32,
    windows: tl.int32,
    OFFSETS: tl.constexpr,
    WINDOW: tl.constexpr,
) -> None:  # fmt: skip
    """Each part has so many programs. Rows with no source join the last group, and those beyond the part end it."""
    start, blocks = span_of(tl.program_id(0) // windows, end0, end1, end2, end3, end4, end5)
    first_row, pitch = start.to(tl.int64) * BLOCK_ROWS, blocks.to(tl.int64) * BLOCK_ROWS
    first = tl.program_id(0) % windows * WINDOW
    if first < pitch:
        row = first + tl.arange(0, WINDOW)
        mask, group = tl.zeros((WINDOW,), tl.int32), tl.full((WINDOW,), 7, tl.int32)
        for offset in tl.static_range(OFFSETS):
            present = tl.load(entries + first_row * OFFSETS + offset * pitch + row, row < pitch, -1) >= 0
            mask, group = mask | (present.to(tl.int32) << offset), tl.where(present, offset, group)
        tl.store(row_masks + first_row + row, mask, row < pitch)
        low, below = _places_among(group)
        high, _ = _places_among(group - 4)
        tl.store(rows + first_row + first + tl.where(group < 4, low, below + high), first_row + row, row < pitch)
