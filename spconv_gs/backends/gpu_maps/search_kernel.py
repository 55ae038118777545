"""Looks up each row's window in a hash table."""

import triton.language as tl

from spconv_gs.backends.gpu_maps.parts import BLOCK_ROWS, part_of, span_of
from spconv_gs.backends.gpu_maps.probing import FLIP, SLOTS_PER_WORD, find, first_slot_of, place_in_filter
from spconv_gs.backends.gpu_maps.site_keys import (
    CROWDED,
    HEADER_WORDS,
    REPEATS,
    ROWS,
    along_axis,
    bounds_of,
    key_along,
    stored,
)
from spconv_gs.backends.gpu_shared.masks import below
from spconv_gs.backends.jit.launch import kernel


@kernel
def search(
    first_coords: tl.tensor,
    later_coords: tl.tensor,
    query_headers: tl.tensor,
    headers: tl.tensor,
    keys: tl.tensor,
    owners: tl.tensor,
    filters: tl.tensor,
    entries: tl.tensor,
    query_level: tl.int32,
    level: tl.int32,
    last_slot: tl.int32,
    end0: tl.int32, end1: tl.int32, end2: tl.int32, end3: tl.int32, end4: tl.int32, end5: tl.int32,
    AXES: tl.constexpr,
    WINDOW: tl.constexpr,
    TAPS: tl.constexpr,
    TOWARD_FINE: tl.constexpr,
    LINE_TAPS: tl.constexpr,
    BLOCK_TAPS: tl.constexpr,
    MIRRORS: tl.constexpr,
) -> None:  # fmt: skip
    """One table for each part: part n looks for the rows of `query_level + n` in `level + n`.

    A program takes a block of rows and one line of the window, whose taps differ only along the last axis.
    With MIRRORS, the lines after the middle one are cleared already, and get the others' pairs, turned round.
    """
    LINES: tl.constexpr = TAPS // LINE_TAPS // (1 + MIRRORS) + MIRRORS
    block, first_tap = tl.program_id(0) // LINES, tl.program_id(0) % LINES * LINE_TAPS
    part = part_of(block, end0, end1, end2, end3, end4)
    start, blocks = span_of(part, end0, end1, end2, end3, end4, end5)
    coords = first_coords
    if part > 0:
        coords = later_coords + (start - end0).to(tl.int64) * (BLOCK_ROWS * (AXES + 1))
    row = ((block - start) * BLOCK_ROWS + tl.arange(0, BLOCK_ROWS))[None, :]
    valid = row < tl.load(query_headers + (query_level + part) * HEADER_WORDS + ROWS)
    header = headers + (level + part) * HEADER_WORDS
    # A graph learns too late that a table was full, and there the search for an absent key might never end.
    valid &= (tl.load(header + ROWS) <= last_slot) & (tl.load(header + REPEATS) != CROWDED)
    line, inside = key_along(coords, row, first_tap, valid, header, 0, AXES, WINDOW, TOWARD_FINE, AXES - 1)
    low, extent = bounds_of(header, AXES - 1)
    position = tl.load(coords + row.to(tl.int64) * (AXES + 1) + AXES, valid, 0).to(tl.int64)
    keys += first_slot_of(level + part, last_slot)
    owners += first_slot_of(level + part, last_slot)
    filters += first_slot_of(level + part, last_slot) // SLOTS_PER_WORD
    entries += (start.to(tl.int64) * TAPS + first_tap.to(tl.int64) * blocks) * BLOCK_ROWS
    held_word, bits = tl.full((BLOCK_TAPS, BLOCK_ROWS), -1, tl.int32), tl.zeros((BLOCK_TAPS, BLOCK_ROWS), tl.int32)
    for first in range(0, LINE_TAPS, BLOCK_TAPS):
        tap = (first + tl.arange(0, BLOCK_TAPS))[:, None]
        site, exists = along_axis(position, tap, low, WINDOW, AXES, AXES - 1, TOWARD_FINE)
        live = below(tap, LINE_TAPS, BLOCK_TAPS)
        wanted = inside & exists & (site < extent) & live
        key = stored(line * extent + site)
        word, bit = place_in_filter(key, last_slot)
        fresh = wanted & (word != held_word)
        held_word, bits = tl.where(fresh, word, held_word), tl.where(fresh, tl.load(filters + word, fresh, 0), bits)
        slot, found = find(keys, key, wanted & ((bits >> bit & 1) != 0), last_slot)
        source = tl.where(found, tl.load(owners + slot, found, 0) ^ FLIP, -1)
        tl.store(entries + tap.to(tl.int64) * blocks * BLOCK_ROWS + row, source, live)
        if MIRRORS:
            # Sites beyond a graph's capacity may have any row.
            paired = found & (source < blocks * BLOCK_ROWS) & (first_tap < (LINES - 1) * LINE_TAPS)
            opposite = (-tap - 2 * first_tap + (TAPS - 1)).to(tl.int64) * blocks * BLOCK_ROWS
            tl.store(entries + opposite + source, row, paired)


@kernel
def clear_mirrored(
    entries: tl.tensor,
    end0: tl.int32, end1: tl.int32, end2: tl.int32, end3: tl.int32, end4: tl.int32, end5: tl.int32,
    TAPS: tl.constexpr,
    MIRRORED: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:  # fmt: skip
    """Each table's last MIRRORED taps, in as many pieces as it has blocks."""
    start, blocks = span_of(part_of(tl.program_id(0), end0, end1, end2, end3, end4), end0, end1, end2, end3, end4, end5)
    end = (start + blocks).to(tl.int64)
    entries += (end * TAPS - (end - tl.program_id(0)) * MIRRORED) * BLOCK_ROWS
    for first in range(0, MIRRORED * BLOCK_ROWS, BLOCK):
        at = first + tl.arange(0, BLOCK)
        tl.store(entries + at, -1, at < MIRRORED * BLOCK_ROWS)
