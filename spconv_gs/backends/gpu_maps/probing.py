"""Where a site's key lies in a hash table.

Slots are probed at a fixed step and keep the larger of two keys, pushing the smaller on. That needs only `atomic_max`,
gives one layout whatever the order of the threads, and ends a miss at the first smaller key. Most probes miss.

Beside each key lies its owner. Keys are stored plus one and owners with their bits flipped, so that zero is empty and
the maximum is the first.
"""

import triton
import triton.language as tl

FLIP = tl.constexpr(2**31 - 1)
# Neighbours along the last axis share a sector of memory. The step is odd, and leads past them.
_NEIGHBOUR_BITS = tl.constexpr(2)
STEP = tl.constexpr(2**_NEIGHBOUR_BITS.value + 1)


@triton.jit
def home_of(key: tl.tensor, last_slot: tl.tensor) -> tl.tensor:
    mixed = (key.to(tl.uint32) >> _NEIGHBOUR_BITS) * 0x2C1B3C6D + (key >> 32).to(tl.uint32) * 0x297A2D39
    mixed = (mixed ^ (mixed >> 15)) * 0x297A2D39
    return ((mixed ^ (mixed >> 15)).to(tl.int32) ^ (key.to(tl.int32) & (STEP - 2))) & last_slot


@triton.jit
def find(keys: tl.tensor, key: tl.tensor, last_slot: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    slot = home_of(key, last_slot)
    held = tl.load(keys + slot, key > 0, 0)
    while tl.max((held > key).to(tl.int32)) > 0:
        onward = held > key
        slot = tl.where(onward, (slot + STEP) & last_slot, slot)
        held = tl.where(onward, tl.load(keys + slot, onward, 0), held)
    return slot, (held == key) & (key > 0)


@triton.jit
def first_slot_of(level: tl.tensor, last_slot: tl.tensor) -> tl.tensor:
    return level.to(tl.int64) * last_slot + level
