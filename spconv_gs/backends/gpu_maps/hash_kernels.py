"""Kernels that fill a hash table of site keys.

A candidate is one tap of one row's window, numbered `row * TAPS + tap`. A key's owner is at first the first candidate
to reach the site, and later the site's row.

One launch can fill the tables of several levels. Level n holds the sites of level 0 halved n times.
"""

import triton
import triton.language as tl

from spconv_gs.backends.gpu_maps.parts import BLOCK_ROWS, span_of
from spconv_gs.backends.gpu_maps.probing import (
    FLIP,
    SLOTS_PER_WORD,
    STEP,
    find,
    first_slot_of,
    home_of,
    place_in_filter,
)
from spconv_gs.backends.gpu_maps.site_keys import CROWDED, HEADER_WORDS, HIGH, LOW, REPEATS, ROWS, SHAPE, window_key
from spconv_gs.backends.jit.launch import kernel


@kernel
def reset(
    keys: tl.tensor,
    owners: tl.tensor,
    filters: tl.tensor,
    headers: tl.tensor,
    levels: tl.int32,
    rows: tl.int64,
    low0: tl.int64, low1: tl.int64, low2: tl.int64, low3: tl.int64, low4: tl.int64,
    high0: tl.int64, high1: tl.int64, high2: tl.int64, high3: tl.int64, high4: tl.int64,
    size1: tl.int64, size2: tl.int64, size3: tl.int64, size4: tl.int64,
    BLOCK: tl.constexpr,
) -> None:  # fmt: skip
    program = tl.program_id(0)
    slot = program.to(tl.int64) * BLOCK + tl.arange(0, BLOCK)
    tl.store(keys + slot, 0)
    tl.store(owners + slot, 0)
    WORDS: tl.constexpr = BLOCK // SLOTS_PER_WORD
    tl.store(filters + program.to(tl.int64) * WORDS + tl.arange(0, WORDS), 0)
    if program < levels:
        header = headers + program * HEADER_WORDS
        tl.store(header + ROWS, tl.where(program == 0, rows, 0))
        tl.store(header + REPEATS, 0)
        for word in tl.static_range(10):
            tl.store(header + LOW + word, (low0, low1, low2, low3, low4, high0, high1, high2, high3, high4)[word])
        for axis in tl.static_range(4):
            tl.store(header + SHAPE + axis, (size1, size2, size3, size4)[axis] >> program)


@kernel
def measure_box(
    coords: tl.tensor, headers: tl.tensor, levels: tl.int32, AXES: tl.constexpr, BLOCK: tl.constexpr
) -> None:
    """Level 0 gets the exact box, for the checks. The others end with their shapes."""
    row = tl.minimum(tl.program_id(0) * BLOCK + tl.arange(0, BLOCK), tl.load(headers + ROWS) - 1)
    level = tl.arange(0, 8)
    for column in tl.static_range(AXES + 1):
        values = tl.load(coords + row * (AXES + 1) + column)
        halvings = level * (column > 0)
        low, high = tl.min(values).to(tl.int64) >> halvings, tl.max(values).to(tl.int64) >> halvings
        if column > 0:
            size = tl.load(headers + SHAPE + column - 1)
            high = tl.where((size > 0) & (level > 0), tl.minimum(high, (size >> level) - 1), high)
        tl.atomic_min(headers + level * HEADER_WORDS + LOW + column, low, level < levels, sem="relaxed")
        tl.atomic_max(headers + level * HEADER_WORDS + HIGH + column, high, level < levels, sem="relaxed")


@triton.jit
def _candidates(
    coords: tl.tensor,
    source_header: tl.tensor,
    headers: tl.tensor,
    capacity: tl.tensor,
    blocks: tl.tensor,
    AXES: tl.constexpr,
    WINDOW: tl.constexpr,
    TAPS: tl.constexpr,
    TOWARD_FINE: tl.constexpr,
    BLOCK: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """This program's level, candidates and keys. `coords` has `capacity` rows, which a header's count can overflow."""
    level, candidate = tl.program_id(0) // blocks, tl.program_id(0) % blocks * BLOCK + tl.arange(0, BLOCK)
    row, header = candidate // TAPS, headers + level * HEADER_WORDS
    valid = row < tl.minimum(tl.load(source_header + ROWS), capacity)
    return level, candidate, window_key(coords, row, candidate % TAPS, valid, header, level, AXES, WINDOW, TOWARD_FINE)


@kernel
def insert(
    coords: tl.tensor,
    source_headers: tl.tensor,
    headers: tl.tensor,
    keys: tl.tensor,
    source_level: tl.int32,
    capacity: tl.int32,
    blocks: tl.int32,
    last_slot: tl.int32,
    probes: tl.int32,
    AXES: tl.constexpr,
    WINDOW: tl.constexpr,
    TAPS: tl.constexpr,
    TOWARD_FINE: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    source = source_headers + source_level * HEADER_WORDS
    level, _, key = _candidates(coords, source, headers, capacity, blocks, AXES, WINDOW, TAPS, TOWARD_FINE, BLOCK)
    keys += first_slot_of(level, last_slot)
    slot = home_of(key, last_slot)
    while (tl.max(key) > 0) & (probes > 0):
        held = tl.atomic_max(keys + slot, key, key > 0, sem="relaxed")
        key = tl.where((key > 0) & (held != key), tl.minimum(held, key), 0)
        slot = (slot + STEP) & last_slot
        probes -= 1
    if probes == 0:
        tl.atomic_max(headers + level * HEADER_WORDS + REPEATS, CROWDED, sem="relaxed")


@kernel
def claim(
    coords: tl.tensor,
    source_headers: tl.tensor,
    headers: tl.tensor,
    keys: tl.tensor,
    owners: tl.tensor,
    filters: tl.tensor,
    slots: tl.tensor,
    source_level: tl.int32,
    capacity: tl.int32,
    blocks: tl.int32,
    last_slot: tl.int32,
    AXES: tl.constexpr,
    WINDOW: tl.constexpr,
    TAPS: tl.constexpr,
    TOWARD_FINE: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    """Keys move while others are inserted, so owners and each candidate's slot are settled afterwards."""
    source = source_headers + source_level * HEADER_WORDS
    level, candidate, key = _candidates(
        coords, source, headers, capacity, blocks, AXES, WINDOW, TAPS, TOWARD_FINE, BLOCK
    )
    # In a full table, the search for a key that was left out might never end.
    key = tl.where(tl.load(headers + level * HEADER_WORDS + REPEATS) == CROWDED, 0, key)
    first_slot = first_slot_of(level, last_slot)
    slot, found = find(keys + first_slot, key, key > 0, last_slot)
    earlier = tl.atomic_max(owners + first_slot + slot, candidate ^ FLIP, found, sem="relaxed")
    word, bit = place_in_filter(key, last_slot)
    tl.atomic_or(filters + first_slot // SLOTS_PER_WORD + word, 1 << bit, found & (earlier == 0), sem="relaxed")
    tl.store(slots + tl.program_id(0) * BLOCK + tl.arange(0, BLOCK), tl.where(found, slot, -1))
    if tl.max(tl.where(found, earlier, 0)) > 0:
        tl.atomic_max(headers + level * HEADER_WORDS + REPEATS, 1, sem="relaxed")


@triton.jit
def _first_to_reach(
    slots: tl.tensor, owners: tl.tensor, level: tl.tensor, blocks: tl.tensor, last_slot: tl.tensor, BLOCK: tl.constexpr
) -> tuple[tl.tensor, tl.tensor]:
    """Where each candidate's site lies among all levels' slots, and whether the candidate owns it."""
    candidate = tl.program_id(0) % blocks * BLOCK + tl.arange(0, BLOCK)
    slot = tl.load(slots + level * blocks * BLOCK + candidate)
    at = first_slot_of(level, last_slot) + slot
    return at, tl.load(owners + at, slot >= 0, 0) == (candidate ^ FLIP)


@kernel
def count_sites(
    slots: tl.tensor,
    owners: tl.tensor,
    headers: tl.tensor,
    counts: tl.tensor,
    first_level: tl.int32,
    blocks: tl.int32,
    last_slot: tl.int32,
    BLOCK: tl.constexpr,
) -> None:
    level = first_level + tl.program_id(0) // blocks
    _, first = _first_to_reach(slots, owners, level, blocks, last_slot, BLOCK)
    count = tl.sum(first.to(tl.int32))
    tl.store(counts + tl.program_id(0), count)
    tl.atomic_add(headers + level * HEADER_WORDS + ROWS, count.to(tl.int64), sem="relaxed")


@kernel
def number_sites(
    slots: tl.tensor,
    owners: tl.tensor,
    headers: tl.tensor,
    totals: tl.tensor,
    keys: tl.tensor,
    coords: tl.tensor,
    first_level: tl.int32,
    blocks: tl.int32,
    last_slot: tl.int32,
    end0: tl.int32, end1: tl.int32, end2: tl.int32, end3: tl.int32, end4: tl.int32, end5: tl.int32,
    AXES: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:  # fmt: skip
    """Give each site its row and its coordinates. Sites beyond a level's capacity all land on its last row.

    Another program may read an owner before or after it turns into a row. Neither can equal that program's
    candidate, which comes after the first one, while a row never exceeds its first candidate.
    """
    part = tl.program_id(0) // blocks
    header = headers + (first_level + part) * HEADER_WORDS
    at, first = _first_to_reach(slots, owners, first_level + part, blocks, last_slot, BLOCK)
    start, row_blocks = span_of(part, end0, end1, end2, end3, end4, end5)
    row = tl.load(totals + tl.program_id(0)) - tl.sum(first.to(tl.int32)) + tl.cumsum(first.to(tl.int32), 0) - 1
    row = tl.minimum(row.to(tl.int64), row_blocks * BLOCK_ROWS - 1)
    tl.store(owners + at, row ^ FLIP, first)
    key = tl.load(keys + at, first, 1) - 1
    for column in tl.static_range(AXES, -1, -1):
        low = tl.load(header + LOW + column)
        extent = tl.maximum(tl.load(header + HIGH + column) - low + 1, 1)
        tl.store(coords + (start * BLOCK_ROWS + row) * (AXES + 1) + column, key % extent + low, first)
        key //= extent
