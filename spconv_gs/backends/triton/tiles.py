"""The tile view of a map: rows grouped by which offsets they use, so that a tile can skip the rest.

A tile's mask has one bit for each bundle of consecutive offsets. A bundle is one offset unless there are more
than 31 of them.
"""

import functools
import itertools
from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from kernel_maps.geometry import Shape
from kernel_maps.table import Table
from spconv_gs.backends.triton.launch import Launcher, ceil_div, kernel

MASK_BITS = 31
SMALL_TILE = 64


class Tiles(NamedTuple):
    entries: Tensor  # the table's, with its rows in tile order
    order: Tensor  # the row at each place
    schedule: Tensor  # (tile, mask), heaviest first: the tiles of 64 rows, then those of 128


def bundle_size(offsets: int) -> int:
    return ceil_div(offsets, MASK_BITS)


def tiles_of(table: Table) -> Tiles:
    found = table.views.get(Tiles)
    if found is None:
        entries, tiles = table.entries, table.pitch // SMALL_TILE
        keys, masks = entries.new_empty(table.pitch), entries.new_empty(tiles)
        found = Tiles(torch.empty_like(entries), keys, entries.new_empty(3 * tiles))
        sort_keys, arrange = _launchers(table.offsets)
        sort_keys(tiles, (entries, _key_bits(table.kernel_size, entries.device), keys), table.rows, tiles)
        arrange(tiles, (entries, keys.sort(stable=True)[1], found.entries, found.order, masks), tiles)
        _schedule(2 * (MASK_BITS + 1), (masks, found.schedule), tiles)
        table.views[Tiles] = found
    return found


@functools.cache
def _key_bits(kernel_size: Shape, device: torch.device) -> Tensor:
    """Each bundle's bit in the sort key. Far offsets are rare, and on top they keep most tiles free of them."""
    taps = itertools.product(*(range(1 - size, size, 2) for size in kernel_size))
    distances = [sum(map(abs, tap)) for tap in taps]
    bundle = bundle_size(len(distances))
    nearest = [min(distances[start : start + bundle]) for start in range(0, len(distances), bundle)]
    ranked = sorted(range(len(nearest)), key=nearest.__getitem__)
    bits = [1 << ranked.index(index) for index in range(len(ranked))]
    return torch.tensor(bits + [0] * (MASK_BITS + 1 - len(bits)), dtype=torch.int32, device=device)


@functools.cache
def _launchers(offsets: int) -> tuple[Launcher, Launcher]:
    constants = {"OFFSETS": offsets, "BUNDLE": bundle_size(offsets), "TILE": SMALL_TILE}
    return Launcher(_sort_keys, **constants), Launcher(_arrange, **constants)


@triton.jit
def count_bits(mask: tl.tensor) -> tl.tensor:
    mask -= (mask >> 1) & 0x55555555
    mask = (mask & 0x33333333) + ((mask >> 2) & 0x33333333)
    mask = (mask + (mask >> 4)) & 0x0F0F0F0F
    mask += mask >> 8
    return (mask + (mask >> 16)) & 63


@kernel
def _sort_keys(
    entries: tl.tensor,
    key_bits: tl.tensor,
    keys: tl.tensor,
    rows: tl.int32,
    tiles: tl.int32,
    OFFSETS: tl.constexpr,
    BUNDLE: tl.constexpr,
    TILE: tl.constexpr,
) -> None:
    row, bundle = tl.program_id(0) * TILE + tl.arange(0, TILE), tl.arange(0, 32)[:, None]
    source = tl.full((32, TILE), -1, tl.int32)
    for member in range(BUNDLE):
        offset = bundle * BUNDLE + member
        at = offset.to(tl.int64) * tiles * TILE + row[None, :]
        source = tl.maximum(source, tl.load(entries + at, offset < OFFSETS, -1))
    key = tl.sum(tl.where(source >= 0, tl.load(key_bits + bundle), 0), 0)
    # The mask's rank in Gray order, where neighbours differ in few offsets.
    for shift in tl.static_range(5):
        key ^= key >> (1 << shift)
    tl.store(keys + row, tl.where(row < rows, key, 2**31 - 1))


@kernel
def _arrange(
    entries: tl.tensor,
    sorted_rows: tl.tensor,
    arranged: tl.tensor,
    order: tl.tensor,
    masks: tl.tensor,
    tiles: tl.int32,
    OFFSETS: tl.constexpr,
    BUNDLE: tl.constexpr,
    TILE: tl.constexpr,
) -> None:
    place, bundle = tl.program_id(0) * TILE + tl.arange(0, TILE), tl.arange(0, 32)
    row = tl.load(sorted_rows + place)
    tl.store(order + place, row)
    used = tl.full((32, TILE), -1, tl.int32)
    for member in range(BUNDLE):
        offset = bundle[:, None] * BUNDLE + member
        line = offset.to(tl.int64) * tiles * TILE
        source = tl.load(entries + line + row[None, :], offset < OFFSETS, -1)
        tl.store(arranged + line + place[None, :], source, offset < OFFSETS)
        used = tl.maximum(used, source)
    tl.store(masks + tl.program_id(0), tl.sum((tl.max(used, 1) >= 0).to(tl.int32) << bundle))


@triton.jit
def _tile_masks(masks: tl.tensor, tile: tl.tensor, tiles: tl.tensor, large: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    mask = tl.load(masks + (tile << large), tile < tiles, 0) | tl.load(masks + (tile << large) + large, tile < tiles, 0)
    return mask, tl.where(tile < tiles, count_bits(mask), -1)


@kernel
def _schedule_by_weight(masks: tl.tensor, schedule: tl.tensor, small_tiles: tl.int32, BLOCK: tl.constexpr) -> None:
    """A counting sort: each program places the tiles of one size that have one number of bits set."""
    weight, large = tl.program_id(0) % 32, tl.program_id(0) // 32
    tiles = small_tiles >> large
    place = large * small_tiles
    for start in range(0, tiles, BLOCK):
        _, weights = _tile_masks(masks, start + tl.arange(0, BLOCK), tiles, large)
        place += tl.sum((weights > weight).to(tl.int32))
    for start in range(0, tiles, BLOCK):
        tile = start + tl.arange(0, BLOCK)
        mask, weights = _tile_masks(masks, tile, tiles, large)
        mine = weights == weight
        at = schedule + 2 * (place + tl.cumsum(mine.to(tl.int32), 0) - 1)
        tl.store(at, tile, mine)
        tl.store(at + 1, mask, mine)
        place += tl.sum(mine.to(tl.int32))


_schedule = Launcher(_schedule_by_weight, warps=8, BLOCK=2048)
