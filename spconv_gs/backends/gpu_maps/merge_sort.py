"""A stable sort of int32 keys with their rows, from runs that are sorted already.

Each key finds its place by a binary search in the other runs of its group, so a pass is one launch and shares nothing.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from spconv_gs.backends.jit.formulations import capped
from spconv_gs.backends.jit.launch import Launcher, ceil_div, kernel

_WAYS, _BLOCK = 4, 256


def merged(keys: Tensor, rows: Tensor, run: int, enough: int) -> tuple[Tensor, Tensor]:
    """Into runs of `enough` keys or more. `run` is a power of two.

    Keys are below 2^31 - 1. Both tensors are overwritten.
    """
    count = keys.shape[0]
    given, spare = (keys, rows), (torch.empty_like(keys), torch.empty_like(rows))
    while run < min(count, enough):
        _merge(ceil_div(count, _BLOCK), given + spare, count, run.bit_length() - 1)
        given, spare, run = spare, given, run * _WAYS
    return given


def expect_merge(device: torch.device) -> None:
    _merge.expect(device, *[torch.int32] * 4)


@triton.jit
def place_in_run(key: tl.tensor, RUN: tl.constexpr) -> tl.tensor:
    """Where each of a few keys goes, by comparing all with all."""
    index = tl.arange(0, RUN)
    bound = key[None, :] + (index[:, None] < index[None, :]).to(tl.int32)
    return tl.sum((key[:, None] < bound).to(tl.int32), 0)


@triton.jit
def _span_of(run: tl.tensor, count: tl.tensor, run_bits: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    """Its start, and the keys from there to the last of all."""
    exists = run <= (count - 1) >> run_bits
    start = tl.where(exists, run, 0) << run_bits
    return start, tl.where(exists, count - start, 0)


@triton.jit
def _advanced(
    keys: tl.tensor,
    count: tl.tensor,
    start: tl.tensor,
    length: tl.tensor,
    bound: tl.tensor,
    before: tl.tensor,
    stride: tl.tensor,
) -> tl.tensor:
    """One step of the search for how many keys of a run lie below `bound`."""
    further = before + stride
    found = tl.load(keys + capped(start + further - 1, count), further <= length, 2**31 - 1)
    return tl.where(found < bound, further, before)


@kernel
def _merge_runs(
    keys: tl.tensor,
    rows: tl.tensor,
    merged_keys: tl.tensor,
    merged_rows: tl.tensor,
    count: tl.int32,
    run_bits: tl.int32,
    BLOCK: tl.constexpr,
) -> None:
    """A thread takes one key through the three other runs. As an axis of a tile, those would idle a lane in four."""
    index = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    live, own = index < count, index >> run_bits
    key, row = tl.load(keys + index, live, 0), tl.load(rows + index, live, 0)
    start1, length1 = _span_of(own ^ 1, count, run_bits)
    start2, length2 = _span_of(own ^ 2, count, run_bits)
    start3, length3 = _span_of(own ^ 3, count, run_bits)
    # Equal keys of an earlier run go first.
    bound1, bound2 = key + (own & 1), key + (own >> 1 & 1)
    before1, before2, before3 = key * 0, key * 0, key * 0
    for step in range(run_bits + 1):
        stride = tl.maximum((1 << run_bits) >> (step + 1), 1)
        before1 = _advanced(keys, count, start1, length1, bound1, before1, stride)
        before2 = _advanced(keys, count, start2, length2, bound2, before2, stride)
        before3 = _advanced(keys, count, start3, length3, bound2, before3, stride)
    place = index - ((own & 3) << run_bits) + before1 + before2 + before3
    tl.store(merged_keys + place, key, live)
    tl.store(merged_rows + place, row, live)


_merge = Launcher(_merge_runs, 8, BLOCK=_BLOCK)
