"""The weight gradient: partial sums over equal shares of the pairs, then added in a fixed order.

An offset's shares take its steps in turn. All programs thus sweep the cloud together, and a row that one offset
has brought into the cache is still there for the others.
"""

import functools
import math
from collections.abc import Callable
from typing import NamedTuple

import torch
import triton.language as tl
from torch import Tensor, empty_like

from kernel_maps.table import Table, View
from spconv_gs.backends.base import Epilogue, Kernel, Problem
from spconv_gs.backends.gpu_maps.pairs import expect_pairs, pairs_of
from spconv_gs.backends.jit.launch import Launcher, aligned, ceil_div, kernel, power_of_two, stream_of
from spconv_gs.backends.vendors import target_of

_LEAST_PAIRS_PER_SHARE = 256


class Multiplier(NamedTuple):
    """A kernel that sums shares of `step` pairs at a time, launched by address.

    It takes the features, the gradient, the partial sums, their rows, the pairs' counts, each offset's first share,
    the steps in an offset's line, and the offsets.
    """

    launch: Callable[..., None]
    programs_per_share: int
    # As many as run at once.
    shares: int
    step: int
    # Announces the launch's kernel.
    expect: Callable[[], None]


def over_shares(problem: Problem, multiplier: Multiplier, description: str) -> Kernel:
    device, offsets, device_index = problem.device, problem.offsets, problem.device.index
    multiply_at, blocks, shares, step, expect_multiply = multiplier
    # Every offset needs a share of its own, and spare ones to even them out.
    shares, elements = max(shares, offsets + offsets // 4), problem.groups * problem.in_channels * problem.out_channels
    vendor, _, processors, _ = target_of(device)
    # How many weights a program adds up. Small weights have many shares each, and need the parallelism.
    block = min(max(power_of_two(offsets * elements // (8 * processors)), 32), 1024)
    # Sizes count in units, so that layers of all widths share a few kernels, and these still know their alignment.
    unit = math.gcd(problem.in_channels, 8)
    sizes = offsets, problem.in_channels // unit, elements // unit
    add = Launcher(_add_shares, UNIT=unit, BLOCK=block, SHARES=max(vendor.summed // block, 1))
    programs, adders, key = shares * blocks, offsets * ceil_div(elements, block), _division(shares, step)
    adder = functools.cache(lambda result: add.by_address(device, torch.float32, torch.int32, result))
    divide = _planner(max(power_of_two(offsets + 1), 128))
    # Allocating like another tensor costs the host least.
    like_partials = torch.empty(1, dtype=torch.float32, device=device).expand(shares * elements)

    def divided(table: Table) -> tuple[Tensor, list[int]]:
        pairs = pairs_of(table)
        plan = pairs.counts.new_empty(offsets + 1)
        divide(1, (pairs.counts, plan), offsets, shares, step, _LEAST_PAIRS_PER_SHARE // step)
        table.views[key] = found = plan, [part.data_ptr() for part in (*pairs, plan)]
        return found

    def wgrad(features: Tensor, gradient: Tensor, table: Table, swapped: bool, like: Tensor) -> Tensor:
        at_features, at_gradient = features.data_ptr(), gradient.data_ptr()
        if (at_features | at_gradient) & 15 or not (features.is_contiguous() and gradient.is_contiguous()):
            return wgrad(aligned(features), aligned(gradient), table, swapped, like)
        sources, targets, counts, plan = (table.views.get(key) or divided(table))[1]
        if swapped:
            sources, targets = targets, sources
        partials = empty_like(like_partials)
        out = empty_like(like) if like.is_contiguous() else like.new_empty(like.shape)
        sums, stream, steps = partials.data_ptr(), stream_of(device_index), table.pitch // step
        multiply_at(programs, stream, at_features, at_gradient, sums, sources, targets, counts, plan, steps, offsets)
        adder(like.dtype)(adders, stream, sums, plan, out.data_ptr(), *sizes)
        return out

    def expect(_: Epilogue | None) -> None:
        expect_pairs(device)
        divide.expect(device, torch.int32, torch.int32)
        expect_multiply()
        add.expect(device, torch.float32, torch.int32, problem.weight_dtype)

    return Kernel(wgrad, description, expect, scratch_bytes=4 * shares * elements)


@functools.cache
def _division(shares: int, step: int) -> View[tuple[Tensor, list[int]]]:
    """Each offset's first share, and the addresses of the pairs and of that."""
    return View()


@functools.cache
def _planner(block: int) -> Launcher:
    return Launcher(_divide_pairs, 1 if block <= 128 else 4, BLOCK=block)


@kernel
def _divide_pairs(
    counts: tl.tensor,
    plan: tl.tensor,
    offsets: tl.int32,
    shares: tl.int32,
    step: tl.int32,
    least_steps: tl.int32,
    BLOCK: tl.constexpr,
) -> None:
    """`plan[k]` is offset k's first share, for the shortest shares that fit in the number given."""
    offset = tl.arange(0, BLOCK)
    steps = tl.cdiv(tl.load(counts + offset, offset < offsets, 0), step)
    low, high = least_steps + 0, tl.maximum(tl.max(steps), least_steps)
    while low < high:
        middle = (low + high) // 2
        fits = tl.sum(tl.cdiv(steps, middle).to(tl.int64)) <= shares
        low, high = tl.where(fits, low, middle + 1), tl.where(fits, middle, high)
    taken = tl.cdiv(steps, low)
    tl.store(plan + offset, tl.cumsum(taken, 0) - taken, offset <= offsets)


@kernel
def _add_shares(
    partials: tl.tensor,
    plan: tl.tensor,
    out: tl.tensor,
    offsets: tl.int32,
    line_units: tl.int32,
    units: tl.int32,
    UNIT: tl.constexpr,
    BLOCK: tl.constexpr,
    SHARES: tl.constexpr,
) -> None:
    in_channels, elements = line_units * UNIT, units * UNIT
    blocks = tl.cdiv(elements, BLOCK)
    offset, element = tl.program_id(0) // blocks, tl.program_id(0) % blocks * BLOCK + tl.arange(0, BLOCK)
    live, end = element < elements, tl.load(plan + offset + 1)
    sums = tl.zeros((SHARES, BLOCK), tl.float32)
    for start in range(tl.load(plan + offset), end, SHARES):
        share = start + tl.arange(0, SHARES)[:, None]
        sums += tl.load(partials + share.to(tl.int64) * elements + element[None, :], (share < end) & live[None, :], 0.0)
    at = (element // in_channels * offsets + offset) * in_channels + element % in_channels
    tl.store(out + at, tl.sum(sums, 0).to(out.dtype.element_ty), live)
