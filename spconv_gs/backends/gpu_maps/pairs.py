"""The pair view of a map. Its lengths stay on the device, so building it reads nothing back."""

from typing import NamedTuple

import torch
import triton.language as tl
from torch import Tensor

from kernel_maps.table import ROW_ALIGNMENT, Arrangement, Table
from spconv_gs.backends.gpu_maps.running_sums import accumulate, expect_accumulate
from spconv_gs.backends.gpu_maps.tiles import BatchedTable
from spconv_gs.backends.jit.launch import Launcher, ceil_div, kernel

_BLOCK, _BITS = 1024, tl.constexpr(8)


class Pairs(NamedTuple):
    # [offsets, pitch], by ascending target, and filled up with -1 to a multiple of ROW_ALIGNMENT
    sources: Tensor
    targets: Tensor
    counts: Tensor


@Arrangement
def pairs_of(table: Table) -> Pairs:
    entries, places = table.stored() if isinstance(table, BatchedTable) else (table.entries, None)
    blocks = ceil_div(table.pitch, _BLOCK)
    pairs = Pairs(torch.empty_like(entries), torch.empty_like(entries), entries.new_empty(table.offsets))
    if not blocks:
        pairs.counts.zero_()
        return pairs
    ends, programs = entries.new_empty((table.offsets, blocks)), table.offsets * blocks
    sizes = table.pitch // ROW_ALIGNMENT, blocks
    present = None if places is None else entries.new_empty(programs * _BLOCK // _BITS.value, dtype=torch.uint8)
    _count(programs, (entries, places, present, ends), *sizes)
    _compact(programs, (entries, places, present, accumulate(ends), *pairs), *sizes)
    return pairs


def expect_pairs(device: torch.device) -> None:
    """Of tables that are sorted, and of those that are not."""
    for of_sorted in ((torch.int32, torch.uint8), (None, None)):
        _count.expect(device, torch.int32, *of_sorted, torch.int32)
        _compact.expect(device, torch.int32, *of_sorted, *[torch.int32] * 4)
    expect_accumulate(device)


@kernel
def _count_pairs(
    entries: tl.tensor,
    places: tl.tensor,
    bits: tl.tensor,
    counts: tl.tensor,
    tiles: tl.int32,
    blocks: tl.int32,
    TILE: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    """With `places`, the entries are in tile order, and `bits` notes which are present, to spare scattered loads."""
    line = (tl.program_id(0) // blocks).to(tl.int64) * tiles * TILE
    target = tl.program_id(0) % blocks * BLOCK + tl.arange(0, BLOCK)
    live = target < tiles * TILE
    if places is None:
        source = tl.load(entries + line + target, live, -1)
    else:
        source = tl.load(entries + line + tl.load(places + target, live, 0), live, -1)
        flags = tl.reshape((source >= 0).to(tl.int32), (BLOCK // _BITS, _BITS)) << tl.arange(0, _BITS)[None, :]
        tl.store(bits + tl.program_id(0) * (BLOCK // _BITS) + tl.arange(0, BLOCK // _BITS), tl.sum(flags, 1))
    tl.store(counts + tl.program_id(0), tl.sum((source >= 0).to(tl.int32)))


@kernel
def _compact_pairs(
    entries: tl.tensor,
    places: tl.tensor,
    bits: tl.tensor,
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
    if places is None:
        source = tl.load(entries + line + target, target < tiles * TILE, -1)
    else:
        byte = tl.load(bits + tl.program_id(0) * (BLOCK // _BITS) + tl.arange(0, BLOCK) // _BITS).to(tl.int32)
        noted = (byte >> (target % _BITS) & 1) != 0
        source = tl.load(entries + line + tl.load(places + target, target < tiles * TILE, 0), noted, -1)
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
