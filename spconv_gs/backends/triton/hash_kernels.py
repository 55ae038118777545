"""Kernels over a hash table of site keys.

Slots are probed linearly and keep the larger of two keys, pushing the smaller on. That needs only `atomic_max`,
gives one layout whatever the order of the threads, and ends a miss at the first smaller key. Most probes miss.

A candidate is one tap of one row's window, numbered `row * TAPS + tap`. Beside each key lies its owner: the first
candidate to reach the site, and later the site's row. Keys are stored plus one and owners with their bits
flipped, so that zero is empty and the maximum is the first.
"""

import triton
import triton.language as tl

from spconv_gs.backends.triton.launch import kernel

# The header: what is known of a set of sites, kept on the device so that no kernel waits for the host.
ROWS, HAS_TWINS, LOW, HIGH, HEADER_WORDS = (tl.constexpr(index) for index in (0, 1, 2, 7, 12))
_FLIP = tl.constexpr(2**31 - 1)


@triton.jit
def _window_key(
    coords: tl.tensor,
    row: tl.tensor,
    tap: tl.tensor,
    valid: tl.tensor,
    header: tl.tensor,
    AXES: tl.constexpr,
    WINDOW: tl.constexpr,
    TOWARD_FINE: tl.constexpr,
) -> tl.tensor:
    """The stored key of the site at one tap of a row's window, or 0 if it is outside the header's box."""
    at = coords + row.to(tl.int64) * (AXES + 1)
    key = tl.load(at, valid, 0).to(tl.int64) - tl.load(header + LOW)
    inside = valid & (key >= 0) & (key <= tl.load(header + HIGH) - tl.load(header + LOW))
    for axis in tl.static_range(AXES):
        low = tl.load(header + LOW + 1 + axis)
        extent = tl.load(header + HIGH + 1 + axis) - low + 1
        site, exists = _along_axis(tl.load(at + 1 + axis, valid, 0).to(tl.int64), tap, low, WINDOW, axis, TOWARD_FINE)
        inside &= exists & (site < extent)
        key = key * extent + site
    # A box beyond the limit is refused after the read-back; until then its keys must only stay positive.
    return tl.where(inside, (key & (2**62 - 1)) + 1, 0)


@triton.jit
def _along_axis(
    position: tl.tensor,
    tap: tl.tensor,
    low: tl.tensor,
    WINDOW: tl.constexpr,
    AXIS: tl.constexpr,
    TOWARD_FINE: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor]:
    SIZE: tl.constexpr = WINDOW[6 * AXIS]
    STRIDE: tl.constexpr = WINDOW[6 * AXIS + 1]
    PADDING: tl.constexpr = WINDOW[6 * AXIS + 2]
    DILATION: tl.constexpr = WINDOW[6 * AXIS + 3]
    TAPS: tl.constexpr = WINDOW[6 * AXIS + 4]
    INNER_TAPS: tl.constexpr = WINDOW[6 * AXIS + 5]
    step = (tap // INNER_TAPS % TAPS).to(tl.int64)
    if TOWARD_FINE:
        site = position * STRIDE - PADDING - low + step * DILATION
        exists = site >= 0
    else:
        # Counted from the box's corner, since division truncates toward zero.
        fine = position + PADDING - low * STRIDE
        if TAPS < SIZE:
            step = tl.maximum(fine, 0) % STRIDE + step * STRIDE
        fine = fine - step * DILATION
        site = fine // STRIDE
        exists = (fine >= 0) & (site * STRIDE == fine) & (step < SIZE)
    return site, exists


@triton.jit
def _home(key: tl.tensor, last_slot: tl.tensor) -> tl.tensor:
    mixed = key.to(tl.uint64) * 0x2545F4914F6CDD1D
    mixed = (mixed ^ (mixed >> 32)) * 0x2545F4914F6CDD1D
    return (mixed >> 33).to(tl.int32) & last_slot


@triton.jit
def _find(keys: tl.tensor, key: tl.tensor, last_slot: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    slot = _home(key, last_slot)
    held = tl.load(keys + slot, key > 0, 0)
    while tl.max((held > key).to(tl.int32)) > 0:
        onward = held > key
        slot = (slot + onward.to(tl.int32)) & last_slot
        held = tl.where(onward, tl.load(keys + slot, onward, 0), held)
    return slot, (held == key) & (key > 0)


@kernel
def reset(
    keys: tl.tensor,
    owners: tl.tensor,
    header: tl.tensor,
    rows: tl.int64,
    low0: tl.int64,
    low1: tl.int64,
    low2: tl.int64,
    low3: tl.int64,
    low4: tl.int64,
    high0: tl.int64,
    high1: tl.int64,
    high2: tl.int64,
    high3: tl.int64,
    high4: tl.int64,
    BLOCK: tl.constexpr,
) -> None:
    slot = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    tl.store(keys + slot, 0)
    tl.store(owners + slot, 0)
    if tl.program_id(0) == 0:
        words = (rows, rows * 0, low0, low1, low2, low3, low4, high0, high1, high2, high3, high4)
        for word in tl.static_range(HEADER_WORDS):
            tl.store(header + word, words[word])


@kernel
def measure_box(coords: tl.tensor, header: tl.tensor, AXES: tl.constexpr, BLOCK: tl.constexpr) -> None:
    row = tl.minimum(tl.program_id(0) * BLOCK + tl.arange(0, BLOCK), tl.load(header + ROWS) - 1)
    for column in tl.static_range(AXES + 1):
        values = tl.load(coords + row * (AXES + 1) + column)
        tl.atomic_min(header + LOW + column, tl.min(values).to(tl.int64), sem="relaxed")
        tl.atomic_max(header + HIGH + column, tl.max(values).to(tl.int64), sem="relaxed")


@kernel
def insert(
    coords: tl.tensor,
    source_header: tl.tensor,
    header: tl.tensor,
    keys: tl.tensor,
    last_slot: tl.int32,
    AXES: tl.constexpr,
    WINDOW: tl.constexpr,
    TAPS: tl.constexpr,
    TOWARD_FINE: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    candidate = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    row = candidate // TAPS
    valid = row < tl.load(source_header + ROWS)
    key = _window_key(coords, row, candidate % TAPS, valid, header, AXES, WINDOW, TOWARD_FINE)
    slot = _home(key, last_slot)
    while tl.max(key) > 0:
        held = tl.atomic_max(keys + slot, key, key > 0, sem="relaxed")
        key = tl.where((key > 0) & (held != key), tl.minimum(held, key), 0)
        slot = (slot + 1) & last_slot


@kernel
def claim(
    coords: tl.tensor,
    source_header: tl.tensor,
    header: tl.tensor,
    keys: tl.tensor,
    owners: tl.tensor,
    slots: tl.tensor,
    last_slot: tl.int32,
    AXES: tl.constexpr,
    WINDOW: tl.constexpr,
    TAPS: tl.constexpr,
    TOWARD_FINE: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    """Keys move while others are inserted, so owners are settled afterwards.

    New sites record each candidate's slot. For given sites a second claim means a duplicate.
    """
    candidate = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    row = candidate // TAPS
    valid = row < tl.load(source_header + ROWS)
    key = _window_key(coords, row, candidate % TAPS, valid, header, AXES, WINDOW, TOWARD_FINE)
    slot, found = _find(keys, key, last_slot)
    earlier = tl.atomic_max(owners + slot, candidate ^ _FLIP, found, sem="relaxed")
    if slots is not None:
        tl.store(slots + candidate, tl.where(found, slot, -1))
    elif tl.max(tl.where(found, earlier, 0)) > 0:
        tl.atomic_max(header + HAS_TWINS, 1, sem="relaxed")


@triton.jit
def _first_to_reach(slots: tl.tensor, owners: tl.tensor, BLOCK: tl.constexpr) -> tuple[tl.tensor, tl.tensor]:
    candidate = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    slot = tl.load(slots + candidate)
    return slot, tl.load(owners + slot, slot >= 0, 0) == (candidate ^ _FLIP)


@kernel
def count_sites(slots: tl.tensor, owners: tl.tensor, counts: tl.tensor, BLOCK: tl.constexpr) -> None:
    _, first = _first_to_reach(slots, owners, BLOCK)
    tl.store(counts + tl.program_id(0), tl.sum(first.to(tl.int32)))


@kernel
def number_sites(
    slots: tl.tensor,
    owners: tl.tensor,
    keys: tl.tensor,
    ends: tl.tensor,
    header: tl.tensor,
    coords: tl.tensor,
    AXES: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    """Give each site its row and its coordinates.

    Another program may read an owner before or after it turns into a row. Neither can equal that program's
    candidate, which comes after the first one, while a row never exceeds its first candidate.
    """
    slot, first = _first_to_reach(slots, owners, BLOCK)
    end = tl.load(ends + tl.program_id(0))
    row = end - tl.sum(first.to(tl.int32)) + tl.cumsum(first.to(tl.int32), 0) - 1
    tl.store(owners + slot, row ^ _FLIP, first)
    key = tl.load(keys + slot, first, 1) - 1
    for column in tl.static_range(AXES, -1, -1):
        low = tl.load(header + LOW + column)
        extent = tl.load(header + HIGH + column) - low + 1
        tl.store(coords + row * (AXES + 1) + column, key % extent + low, first)
        key //= extent
    if tl.program_id(0) == tl.num_programs(0) - 1:
        tl.store(header + ROWS, end)


@kernel
def search(
    coords: tl.tensor,
    query_header: tl.tensor,
    header: tl.tensor,
    keys: tl.tensor,
    owners: tl.tensor,
    entries: tl.tensor,
    last_slot: tl.int32,
    row_blocks: tl.int32,
    AXES: tl.constexpr,
    WINDOW: tl.constexpr,
    TAPS: tl.constexpr,
    TOWARD_FINE: tl.constexpr,
    BLOCK: tl.constexpr,
    BLOCK_TAPS: tl.constexpr,
) -> None:
    TAP_BLOCKS: tl.constexpr = (TAPS + BLOCK_TAPS - 1) // BLOCK_TAPS
    row = (tl.program_id(0) // TAP_BLOCKS * BLOCK + tl.arange(0, BLOCK))[None, :]
    tap = (tl.program_id(0) % TAP_BLOCKS * BLOCK_TAPS + tl.arange(0, BLOCK_TAPS))[:, None]
    key = _window_key(coords, row, tap, row < tl.load(query_header + ROWS), header, AXES, WINDOW, TOWARD_FINE)
    slot, found = _find(keys, tl.where(tap < TAPS, key, 0), last_slot)
    source = tl.where(found, tl.load(owners + slot, found, 0) ^ _FLIP, -1)
    tl.store(entries + tap.to(tl.int64) * row_blocks * BLOCK + row, source, tap < TAPS)
