"""A stable sort of int32 keys with their rows, from runs that are sorted already.

Each key finds its place by a binary search in the other runs of its group, so a pass is one launch and shares nothing.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from spconv_gs.backends.jit.formulations import capped
from spconv_gs.backends.jit.launch import Launcher, ceil_div, kernel

_WAYS, _BLOCK = 4, 128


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


@kernel
def _merge_runs(
    keys: tl.tensor,
    rows: tl.tensor,
    merged_keys: tl.tensor,
    merged_rows: tl.tensor,
    count: tl.int32,
    run_bits: tl.int32,
    WAYS: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    index = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    live, own = index < count, index >> run_bits
    key, row = tl.load(keys + index, live, 0), tl.load(rows + index, live, 0)
    first = own & -WAYS
    other = first[None, :] + tl.arange(0, WAYS)[:, None]
    # Equal keys of an earlier run go first.
    bound = key[None, :] + (other < own[None, :]).to(tl.int32)
    searched = (other != own[None, :]) & (other <= (count - 1) >> run_bits)
    start = tl.where(searched, other, 0) << run_bits
    length = tl.where(searched, count - start, 0)
    before = tl.zeros((WAYS, BLOCK), tl.int32)
    for step in range(run_bits + 1):
        further = before + tl.maximum((1 << run_bits) >> (step + 1), 1)
        found = tl.load(keys + capped(start + further - 1, count), further <= length, 2**31 - 1)
        before = tl.where(found < bound, further, before)
    place = index - ((own - first) << run_bits) + tl.sum(before, 0)
    tl.store(merged_keys + place, key, live)
    tl.store(merged_rows + place, row, live)


_merge = Launcher(_merge_runs, WAYS=_WAYS, BLOCK=_BLOCK)
