"""Several levels in one launch: their rows lie one after another, each part padded to whole blocks."""

from collections.abc import Iterable

import triton
import triton.language as tl

from kernel_maps.table import ROW_ALIGNMENT
from spconv_gs.backends.triton.foresight import MOST_HALVINGS

# The kernels take one argument for each.
MAX_PARTS = MOST_HALVINGS + 1
BLOCK_ROWS = tl.constexpr(ROW_ALIGNMENT)

# The block at which each part ends. Unused parts are empty.
Ends = tuple[int, ...]


def ends_of(rows: Iterable[int]) -> Ends:
    ends, end = [], 0
    for count in rows:
        end -= -count // ROW_ALIGNMENT
        ends.append(end)
    return (*ends, *[end] * (MAX_PARTS - len(ends)))


@triton.jit
def span_of(part: tl.tensor, ends: tl.tuple) -> tuple[tl.tensor, tl.tensor]:
    """A part's first block and its number of blocks."""
    start, end = ends[0] * 0, ends[0]
    for later in tl.static_range(1, len(ends)):
        start, end = tl.where(part >= later, ends[later - 1], start), tl.where(part >= later, ends[later], end)
    return start, end - start


@triton.jit
def part_of(block: tl.tensor, ends: tl.tuple) -> tl.tensor:
    part = block * 0
    for earlier in tl.static_range(len(ends) - 1):
        part += (block >= ends[earlier]).to(tl.int32)
    return part
