"""The tile view of a map: rows grouped by which offsets they use, so that a tile can skip the rest.

A tile's mask has one bit for each bundle of consecutive offsets. A bundle is one offset unless there are more
than 28 of them, which leaves bits of a 32-bit sort key for the part.
"""

import functools
import math
from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from kernel_maps.geometry import Shape
from kernel_maps.table import ROW_ALIGNMENT, Arrangement, Table, View, Views
from spconv_gs.backends.gpu_maps.grouping import MOST_GROUPS, group_by_offset
from spconv_gs.backends.gpu_maps.merge_sort import expect_merge, merged, place_in_run
from spconv_gs.backends.gpu_maps.parts import BLOCK_ROWS, Ends, ends_of, part_of, span_of
from spconv_gs.backends.gpu_maps.sort_order import key_groups
from spconv_gs.backends.jit.formulations import capped
from spconv_gs.backends.jit.launch import Launcher, ceil_div, kernel, stream_of

MASK_BITS = tl.constexpr(28)
# A block of rows is one large tile or two small ones.
SMALL_TILE = tl.constexpr(ROW_ALIGNMENT // 2)
SCHEDULE_WORDS_PER_BLOCK = tl.constexpr(6)

# Keeps entries alive whose address was handed out.
_UNSORTED: View[Tensor] = View()


class Tiles(NamedTuple):
    """Each field holds the parts of a batch in turn."""

    entries: Tensor  # the table's, with its rows in tile order
    order: Tensor  # the row at each place
    schedule: Tensor  # (tile, mask), heaviest first: the small tiles, then the large
    places: Tensor  # the place of each row


class TableBatch:
    """Tables of one kernel size that lie in one buffer, and are sorted into tiles together.

    The sorted entries replace the unsorted ones, which then last only as long as a table that has handed them out.
    """

    def __init__(self, entries: Tensor, ends: Ends, kernel_size: Shape, one_source: bool = False) -> None:
        """`one_source` says that no row has more, as on the way up from a halving."""
        self.unsorted: Tensor | None = entries
        self._grouped = one_source and math.prod(kernel_size) <= MOST_GROUPS
        self._ends, self.kernel_size, self.offsets = ends, kernel_size, math.prod(kernel_size)
        self._stream = stream_of(entries.device.index)
        self._tiles: Tiles | None = None

    def table(self, part: int, rows: int) -> Table:
        return BatchedTable(self, self._ends[part - 1] if part else 0, self._ends[part], rows)

    @property
    def is_sorted(self) -> bool:
        return self._tiles is not None

    def tiles(self) -> Tiles:
        if self._tiles is None:
            entries, ends = self.unsorted, self._ends
            assert entries is not None
            blocks, device = ends[-1], entries.device
            keys, masks = entries.new_empty(blocks * ROW_ALIGNMENT), entries.new_empty(2 * blocks)
            sort_keys, arrange = _launchers(self.offsets)
            sorted_rows, row_masks = torch.empty_like(keys), torch.empty_like(keys)
            if self._grouped:
                group_by_offset(entries, sorted_rows, row_masks, ends, self.offsets)
            else:
                groups = _key_groups(self.kernel_size, device)
                sort_keys(2 * blocks, (entries, groups, keys, sorted_rows, row_masks), *ends)
                # In a run with a tile for each possible mask, few tiles are mixed.
                keys, sorted_rows = merged(keys, sorted_rows, SMALL_TILE.value, SMALL_TILE.value << self.offsets)
            places = torch.empty_like(keys)
            schedule = entries.new_empty(SCHEDULE_WORDS_PER_BLOCK.value * blocks)
            tiles = Tiles(torch.empty_like(entries), keys, schedule, places)
            arrange(2 * blocks, (entries, row_masks, sorted_rows, tiles.entries, tiles.order, places, masks), *ends)
            _schedule(64 * (ends.index(blocks) + 1), (masks, schedule), *ends)
            self._tiles = tiles
            # Freed memory is reused by the stream that allocated it, which would not wait for another's sort.
            if self._stream == stream_of(device.index):
                self.unsorted = None
        return self._tiles


class BatchedTable(Table):
    """Most kernels take the tiles, so the view of its entries waits until it is asked for."""

    def __init__(self, batch: TableBatch, first_block: int, end_block: int, rows: int) -> None:
        self.batch, self.first_block, self.rows, self.views = batch, first_block, rows, Views()
        self.kernel_size, self.offsets = batch.kernel_size, batch.offsets
        self.pitch = (end_block - first_block) * ROW_ALIGNMENT

    @functools.cached_property
    def entries(self) -> Tensor:  # type: ignore[override]
        lines, places = self.stored()
        return lines if places is None else lines.index_select(1, places)

    def stored(self) -> tuple[Tensor, Tensor | None]:
        """Its entries, and if they are held only in tile order, each row's place there."""
        first_row, buffer, places = self.first_block * ROW_ALIGNMENT, self.batch.unsorted, None
        if buffer is None:
            tiles = self.batch.tiles()
            buffer, places = tiles.entries, tiles.places.as_strided((self.pitch,), (1,), first_row)
        return buffer.as_strided((self.offsets, self.pitch), (self.pitch, 1), first_row * self.offsets), places


def address_of_entries(table: Table) -> int:
    """In the order of its rows, for as long as it lives. Making a view of them would cost the host more."""
    if not isinstance(table, BatchedTable) or (buffer := table.batch.unsorted) is None:
        return table.entries.data_ptr()
    table.views[_UNSORTED] = buffer
    return buffer.data_ptr() + 4 * table.first_block * ROW_ALIGNMENT * table.offsets


def bundle_size(offsets: int) -> int:
    return ceil_div(offsets, MASK_BITS.value)


@Arrangement
def tiles_of(table: Table) -> tuple[Tiles, int]:
    """The tiles of the table's batch, and the table's first block in them."""
    if isinstance(table, BatchedTable):
        return table.batch.tiles(), table.first_block
    return TableBatch(table.entries, ends_of([table.pitch]), table.kernel_size).tiles(), 0


def expect_tiles(device: torch.device, offsets: int) -> None:
    for launch, pointers in zip((*_launchers(offsets), _schedule), (5, 7, 2), strict=True):
        launch.expect(device, *[torch.int32] * pointers)
    expect_merge(device)


def addresses_in_batch(table: Table, arranged: bool) -> tuple[int, int, int]:
    """Of the table's own entries, order and schedule of large tiles. Unless `arranged`, the last two are null."""
    if not arranged:
        return address_of_entries(table), 0, 0
    tiles, first_block = tiles_of(table)
    first_row = first_block * ROW_ALIGNMENT
    large_tiles = SCHEDULE_WORDS_PER_BLOCK.value * first_block + 2 * table.pitch // SMALL_TILE.value
    entries, order, schedule, _ = map(Tensor.data_ptr, tiles)
    return entries + 4 * first_row * table.offsets, order + 4 * first_row, schedule + 4 * large_tiles


@functools.cache
def _key_groups(kernel_size: Shape, device: torch.device) -> Tensor:
    groups = key_groups(kernel_size, bundle_size(math.prod(kernel_size)), MASK_BITS.value)
    return torch.tensor(groups + [0] * (32 - len(groups)), dtype=torch.int32, device=device)


@functools.cache
def _launchers(offsets: int) -> tuple[Launcher, Launcher]:
    constants = {"OFFSETS": offsets, "BUNDLE": bundle_size(offsets)}
    return Launcher(_sort_keys, 2, **constants), Launcher(_arrange, 2, **constants)


@triton.jit
def count_bits(mask: tl.tensor) -> tl.tensor:
    mask -= (mask >> 1) & 0x55555555
    mask = (mask & 0x33333333) + ((mask >> 2) & 0x33333333)
    mask = (mask + (mask >> 4)) & 0x0F0F0F0F
    mask += mask >> 8
    return (mask + (mask >> 16)) & 63


@triton.jit
def _small_tile(
    tile: tl.tensor,
    end0: tl.tensor, end1: tl.tensor, end2: tl.tensor, end3: tl.tensor, end4: tl.tensor, end5: tl.tensor,
) -> tuple[tl.tensor, tl.tensor, tl.tensor, tl.tensor]:  # fmt: skip
    """A tile's part, that part's first row and pitch, and the tile's rows within it."""
    part = part_of(tile // 2, end0, end1, end2, end3, end4)
    start, blocks = span_of(part, end0, end1, end2, end3, end4, end5)
    row = (tile - 2 * start) * SMALL_TILE + tl.arange(0, SMALL_TILE)
    return part, start.to(tl.int64) * BLOCK_ROWS, blocks.to(tl.int64) * BLOCK_ROWS, row


@kernel
def _sort_keys(
    entries: tl.tensor,
    groups: tl.tensor,
    keys: tl.tensor,
    rows: tl.tensor,
    row_masks: tl.tensor,
    end0: tl.int32, end1: tl.int32, end2: tl.int32, end3: tl.int32, end4: tl.int32, end5: tl.int32,
    OFFSETS: tl.constexpr,
    BUNDLE: tl.constexpr,
) -> None:  # fmt: skip
    """Each small tile's keys and rows, as a sorted run."""
    part, first_row, pitch, row = _small_tile(tl.program_id(0), end0, end1, end2, end3, end4, end5)
    bundle = tl.arange(0, 32)[:, None]
    source = tl.full((32, SMALL_TILE), -1, tl.int32)
    for member in range(BUNDLE):
        offset = bundle * BUNDLE + member
        at = first_row * OFFSETS + capped(offset, OFFSETS) * pitch + row[None, :]
        source = tl.maximum(source, tl.load(entries + at, offset < OFFSETS, -1))
    mask = tl.sum((source >= 0).to(tl.int32) << bundle, 0)
    tl.store(row_masks + first_row + row, mask)
    key = tl.sum(((mask[None, :] & tl.load(groups + bundle)) != 0).to(tl.int32) << bundle, 0)
    # Its rank in Gray order, where neighbours differ in few offsets.
    for shift in tl.static_range(5):
        key ^= key >> (1 << shift)
    place = tl.program_id(0) * SMALL_TILE + place_in_run(key, SMALL_TILE)
    tl.store(keys + place, key | (part << MASK_BITS))
    tl.store(rows + place, first_row + row)


@kernel
def _arrange(
    entries: tl.tensor,
    row_masks: tl.tensor,
    sorted_rows: tl.tensor,
    arranged: tl.tensor,
    order: tl.tensor,
    places: tl.tensor,
    masks: tl.tensor,
    end0: tl.int32, end1: tl.int32, end2: tl.int32, end3: tl.int32, end4: tl.int32, end5: tl.int32,
    OFFSETS: tl.constexpr,
    BUNDLE: tl.constexpr,
) -> None:  # fmt: skip
    _, first_row, pitch, place = _small_tile(tl.program_id(0), end0, end1, end2, end3, end4, end5)
    bundle = tl.arange(0, 32)
    row = tl.load(sorted_rows + first_row + place) - first_row
    tl.store(order + first_row + place, row)
    tl.store(places + first_row + row, place)
    # Scattered loads set the time, and most entries are absent. Lanes run along the first axis, and so share a line.
    used = tl.load(row_masks + first_row + row)[:, None] >> bundle[None, :] & 1
    for member in range(BUNDLE):
        offset = bundle[None, :] * BUNDLE + member
        line = first_row * OFFSETS + capped(offset, OFFSETS) * pitch
        source = tl.load(entries + line + row[:, None], (offset < OFFSETS) & (used != 0), -1)
        tl.store(arranged + line + place[:, None], source, offset < OFFSETS)
    tl.store(masks + tl.program_id(0), tl.sum(tl.max(used, 0) << bundle))


@triton.jit
def _tile_masks(masks: tl.tensor, tile: tl.tensor, tiles: tl.tensor, large: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    first = masks + (capped(tile, tiles) << large)
    mask = tl.load(first, tile < tiles, 0) | tl.load(first + large, tile < tiles, 0)
    return mask, tl.where(tile < tiles, count_bits(mask), -1)


@kernel
def _schedule_by_weight(
    masks: tl.tensor,
    schedule: tl.tensor,
    end0: tl.int32, end1: tl.int32, end2: tl.int32, end3: tl.int32, end4: tl.int32, end5: tl.int32,
    BLOCK: tl.constexpr,
) -> None:  # fmt: skip
    """A counting sort: each program places one part's tiles of one size that have one number of bits set."""
    weight, large = tl.program_id(0) % 32, tl.program_id(0) // 32 % 2
    first_block, blocks = span_of(tl.program_id(0) // 64, end0, end1, end2, end3, end4, end5)
    masks += 2 * first_block
    schedule += SCHEDULE_WORDS_PER_BLOCK * first_block
    tiles = 2 * blocks >> large
    place = large * 2 * blocks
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


_schedule = Launcher(_schedule_by_weight, 8, BLOCK=2048)
