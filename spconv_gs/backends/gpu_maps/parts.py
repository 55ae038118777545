"""Several levels in one launch: their rows lie one after another, each part padded to whole blocks."""

from collections.abc import Iterable

import triton
import triton.language as tl

from kernel_maps.table import ROW_ALIGNMENT
from spconv_gs.backends.gpu_maps.map_history import MOST_HALVINGS

# The kernels take one argument for each.
MAX_PARTS = MOST_HALVINGS + 1
_PARTS = tl.constexpr(MAX_PARTS)
BLOCK_ROWS = tl.constexpr(ROW_ALIGNMENT)

# The block at which each part ends. Unused parts are empty.
Ends = tuple[int, ...]


def ends_of(rows: Iterable[int]) -> Ends:
    ends, end = [], 0
    for count in rows:
        end -= -count // ROW_ALIGNMENT
        ends.append(end)
    return (*ends, *[end] * (MAX_PARTS - len(ends)))


# Triton-Ascend 3.2 can neither name a tuple nor pass one.
@triton.jit
def span_of(
    part: tl.tensor,
    end0: tl.tensor, end1: tl.tensor, end2: tl.tensor, end3: tl.tensor, end4: tl.tensor, end5: tl.tensor,
) -> tuple[tl.tensor, tl.tensor]:  # fmt: skip
    """A part's first block and its number of blocks."""
    start, end = end0 * 0, end0
    for later in tl.static_range(1, _PARTS):
        start = tl.where(part >= later, (end0, end1, end2, end3, end4, end5)[later - 1], start)
        end = tl.where(part >= later, (end0, end1, end2, end3, end4, end5)[later], end)
    return start, end - start


@triton.jit
def part_of(
    block: tl.tensor, end0: tl.tensor, end1: tl.tensor, end2: tl.tensor, end3: tl.tensor, end4: tl.tensor
) -> tl.tensor:
    part = block * 0
    for earlier in tl.static_range(_PARTS - 1):
        part += (block >= (end0, end1, end2, end3, end4)[earlier]).to(tl.int32)
    return part
