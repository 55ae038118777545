"""The pair view of a map. Its lengths stay on the device, so building it reads nothing back."""

from typing import NamedTuple

import torch
import triton.language as tl
from torch import Tensor

from kernel_maps.table import ROW_ALIGNMENT, Arrangement, Table
from spconv_gs.backends.gpu_maps.running_sums import accumulate, expect_accumulate
from spconv_gs.backends.gpu_maps.tiles import BatchedTable
from spconv_gs.backends.jit.launch import Launcher, ceil_div, kernel

_BLOCK = 1024


class Pairs(NamedTuple):
    # [offsets, pitch], by ascending target, and filled up with -1 to a multiple of ROW_ALIGNMENT
    sources: Tensor
    targets: Tensor
    counts: Tensor


@Arrangement
def pairs_of(table: Table) -> Pairs:
    entries, places = table.stored() if isinstance(table, BatchedTable) else (table.entries, None)
    blocks, unsorted = ceil_div(table.pitch, _BLOCK), entries if places is None else torch.empty_like(entries)
    pairs = Pairs(torch.empty_like(entries), torch.empty_like(entries), entries.new_empty(table.offsets))
    if not blocks:
        pairs.counts.zero_()
        return pairs
    ends, programs, tiles = (
        entries.new_empty((table.offsets, blocks)),
        table.offsets * blocks,
        table.pitch // ROW_ALIGNMENT,
    )
    _count(programs, (entries, places, unsorted, ends), tiles, blocks)
    _compact(programs, (unsorted, accumulate(ends), *pairs), tiles, blocks)
    return pairs


def expect_pairs(device: torch.device) -> None:
    """Of tables that are sorted, and of those that are not."""
    for places in (torch.int32, None):
        _count.expect(device, torch.int32, places, torch.int32, torch.int32)
    expect_accumulate(device)
    _compact.expect(device, *[torch.int32] * 5)


@kernel
def _count_pairs(
    entries: tl.tensor,
    places: tl.tensor,
    unsorted: tl.tensor,
    counts: tl.tensor,
    tiles: tl.int32,
    blocks: tl.int32,
    TILE: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    """With `places`, the entries are in tile order, and it also puts them back into that of their rows."""
    line = (tl.program_id(0) // blocks).to(tl.int64) * tiles * TILE
    target = tl.program_id(0) % blocks * BLOCK + tl.arange(0, BLOCK)
    live = target < tiles * TILE
    if places is None:
        source = tl.load(entries + line + target, live, -1)
    else:
        source = tl.load(entries + line + tl.load(places + target, live, 0), live, -1)
        tl.store(unsorted + line + target, source, live)
    tl.store(counts + tl.program_id(0), tl.sum((source >= 0).to(tl.int32)))


@kernel
def _compact_pairs(
    entries: tl.tensor,
    ends: tl.tensor,
    sources: tl.tensor,
    targets: tl.tensor,
    counts: tl.tensor,
    tiles: tl.int32,
    blocks: tl.int32,
    TILE: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    offset, block = tl.program_id(0) // blocks, tl.program_id(0) % blocks
    line = offset.to(tl.int64) * tiles * TILE
    target = block * BLOCK + tl.arange(0, BLOCK)
    source = tl.load(entries + line + target, target < tiles * TILE, -1)
    present = (source >= 0).to(tl.int32)
    end = tl.load(ends + tl.program_id(0))
    place = line + (end - tl.sum(present) + tl.cumsum(present, 0) - 1)
    tl.store(sources + place, source, source >= 0)
    tl.store(targets + place, target, source >= 0)
    if block == blocks - 1:
        tl.store(counts + offset, end)
        filler = end + tl.arange(0, TILE)
        tl.store(sources + line + filler, -1, filler < tl.cdiv(end, TILE) * TILE)
        tl.store(targets + line + filler, -1, filler < tl.cdiv(end, TILE) * TILE)


_count = Launcher(_count_pairs, TILE=ROW_ALIGNMENT, BLOCK=_BLOCK)
_compact = Launcher(_compact_pairs, TILE=ROW_ALIGNMENT, BLOCK=_BLOCK)
