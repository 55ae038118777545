"""Where a site's key lies in a hash table.

Slots are probed at a fixed step and keep the larger of two keys, pushing the smaller on. That needs only `atomic_max`,
gives one layout whatever the order of the threads, and ends a miss at the first smaller key.

Beside each key lies its owner. Keys are stored plus one and owners with their bits flipped, so that zero is empty and
the maximum is the first.

Most searches miss, and scattered loads set their time. So a table has a filter, in which a run of 32 consecutive keys
shares a word, and each site sets one bit. One load then rules out most of a line of taps.
"""

import triton
import triton.language as tl

FLIP = tl.constexpr(2**31 - 1)
SLOTS_PER_WORD = tl.constexpr(4)
# It leads past the rest of a run, and being odd, to every slot.
STEP = tl.constexpr(33)


@triton.jit
def _hash_of_run(key: tl.tensor) -> tl.tensor:
    mixed = (key.to(tl.uint32) >> 5) * 0x2C1B3C6D + (key >> 32).to(tl.uint32) * 0x297A2D39
    mixed = (mixed ^ (mixed >> 15)) * 0x297A2D39
    return mixed ^ (mixed >> 15)


@triton.jit
def home_of(key: tl.tensor, last_slot: tl.tensor) -> tl.tensor:
    return (_hash_of_run(key) + (key.to(tl.uint32) & 31)).to(tl.int32) & last_slot


@triton.jit
def place_in_filter(key: tl.tensor, last_slot: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    """The word and the bit. Runs are turned against each other, or flat ground would use the same bit in all."""
    mixed = _hash_of_run(key)
    word = mixed.to(tl.int32) & (last_slot // SLOTS_PER_WORD)
    return word, ((mixed >> 27) + key.to(tl.uint32)).to(tl.int32) & 31


@triton.jit
def find(keys: tl.tensor, key: tl.tensor, wanted: tl.tensor, last_slot: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    slot = home_of(key, last_slot)
    held = tl.load(keys + slot, wanted, 0)
    while tl.max((held > key).to(tl.int32)) > 0:
        onward = held > key
        slot = tl.where(onward, (slot + STEP) & last_slot, slot)
        held = tl.where(onward, tl.load(keys + slot, onward, 0), held)
    return slot, (held == key) & wanted


@triton.jit
def first_slot_of(level: tl.tensor, last_slot: tl.tensor) -> tl.tensor:
    return level.to(tl.int64) * last_slot + level
