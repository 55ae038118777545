"""The weight gradient: partial sums over equal shares of the pairs, then added in a fixed order.

An offset's shares take its steps in turn. All programs thus sweep the cloud together, and a row that one offset
has brought into the cache is still there for the others.
"""

import functools
from collections.abc import Callable
from typing import NamedTuple

import torch
import triton.language as tl
from torch import Tensor

from kernel_maps.table import Table
from spconv_gs.backends.base import Problem, Wgrad
from spconv_gs.backends.gpu_maps.pairs import pairs_of
from spconv_gs.backends.jit.formulations import gather_as_columns, readable, span_holding
from spconv_gs.backends.jit.launch import Launcher, addresses_of, ceil_div, kernel, power_of_two, stream_of
from spconv_gs.backends.triton.conv_kernels import below, gather, place_of, tail_of
from spconv_gs.backends.triton.products import PARTS, dot, dot_with_parts, split
from spconv_gs.backends.triton.targets import reduction_block, summed_shares, wgrad_tile

_LEAST_PAIRS_PER_SHARE = 256


class Multiplier(NamedTuple):
    """A kernel that sums shares of `step` pairs at a time, launched by address as `_partial_sums` is."""

    launch: Callable[..., None]
    programs_per_share: int
    # As many as run at once.
    shares: int
    step: int


def plan_wgrad(problem: Problem) -> Wgrad:
    # Both operands have their pairs outermost, an order in which the matrix units cannot read TF32.
    if problem.precision == "tf32":
        problem = problem._replace(precision="bf16x3")
    device, dtype, offsets, groups, in_channels, out_channels, precision = problem
    tile, programs = wgrad_tile(problem)
    if in_channels == out_channels == 1:
        multiply = Launcher(_depthwise_partial_sums, tile.warps, CHANNELS=groups, BN=tile.n, BK=tile.k)
        blocks = ceil_div(groups, tile.n)
    else:
        shape = {
            "IN_CHANNELS": in_channels,
            "OUT_CHANNELS": out_channels,
            "GROUPS": groups,
            "PRECISION": precision,
            "TAIL": tile.tail,
        }
        multiply = Launcher(_partial_sums, tile.warps, tile.stages, **shape, BM=tile.m, BN=tile.n, BK=tile.k)
        blocks = groups * ceil_div(out_channels, tile.m) * ceil_div(in_channels, tile.columns)
    launch = multiply.by_address(device, dtype, dtype, torch.float32, *[torch.int32] * 4, soon=torch.is_grad_enabled())
    # With little more than a share for each offset, the heaviest would run long after the rest.
    rounds = ceil_div(3 * offsets * blocks, 2 * programs) if precision in PARTS else 1
    return over_shares(problem, Multiplier(launch, blocks, rounds * programs // blocks, tile.k))


def over_shares(problem: Problem, multiplier: Multiplier) -> Wgrad:
    device, dtype, offsets, groups, in_channels, out_channels, _ = problem
    multiply_at, blocks, shares, step = multiplier
    # Every offset needs a share of its own, and spare ones to even them out.
    shares, elements, device_index = (
        max(shares, offsets + offsets // 4),
        groups * out_channels * in_channels,
        device.index,
    )
    block = reduction_block(problem)
    add = Launcher(_add_shares, IN_CHANNELS=in_channels, ELEMENTS=elements, BLOCK=block, SHARES=summed_shares(problem))
    adders, key = offsets * ceil_div(elements, block), ("shares", shares, step)
    adder = functools.cache(lambda result: add.by_address(device, torch.float32, torch.int32, result, soon=True))
    if torch.is_grad_enabled():
        adder(torch.float32 if torch.is_autocast_enabled(device.type) else dtype)
    # Allocating like another tensor costs the host least.
    like_partials = torch.empty(1, dtype=torch.float32, device=device).expand(shares * elements)

    def divided(table: Table) -> tuple[Tensor, list[int]]:
        pairs = pairs_of(table)
        plan = pairs.counts.new_empty(offsets + 1)
        divide = _planner(power_of_two(offsets + 1))
        divide(1, (pairs.counts, plan), offsets, shares, step, _LEAST_PAIRS_PER_SHARE // step)
        table.views[key] = found = plan, [part.data_ptr() for part in (*pairs, plan)]
        return found

    def wgrad(features: Tensor, gradient: Tensor, table: Table, swapped: bool, like: Tensor) -> Tensor:
        sources, targets, counts, plan = (table.views.get(key) or divided(table))[1]
        rows, stream = (targets, sources) if swapped else (sources, targets), stream_of(device_index)
        at_operands = addresses_of(held := [features, gradient])
        partials, out = torch.empty_like(like_partials), torch.empty_like(like, memory_format=torch.contiguous_format)
        at_partials = partials.data_ptr()
        multiply_at(
            shares * blocks, stream, *at_operands, at_partials, *rows, counts, plan, table.pitch // step, offsets
        )
        adder(like.dtype)(adders, stream, at_partials, plan, out.data_ptr(), offsets)
        del held
        return out

    return wgrad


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
def _partial_sums(
    features: tl.tensor,
    gradient: tl.tensor,
    partials: tl.tensor,
    in_rows: tl.tensor,
    out_rows: tl.tensor,
    counts: tl.tensor,
    plan: tl.tensor,
    line_steps: tl.int32,
    offsets: tl.int32,
    IN_CHANNELS: tl.constexpr,
    OUT_CHANNELS: tl.constexpr,
    GROUPS: tl.constexpr,
    PRECISION: tl.constexpr,
    BM: tl.constexpr,
    BN: tl.constexpr,
    BK: tl.constexpr,
    TAIL: tl.constexpr,
) -> None:
    """BM output channels by BN + TAIL input channels of one group and one share, BK pairs a step."""
    M_BLOCKS: tl.constexpr = (OUT_CHANNELS + BM - 1) // BM
    N_BLOCKS: tl.constexpr = (IN_CHANNELS + BN + TAIL - 1) // (BN + TAIL)
    program = tl.program_id(0)
    n = program % N_BLOCKS * (BN + TAIL) + tl.arange(0, BN)
    m = program // N_BLOCKS % M_BLOCKS * BM + tl.arange(0, BM)
    group = program // (N_BLOCKS * M_BLOCKS) % GROUPS
    share = program // (N_BLOCKS * M_BLOCKS * GROUPS)
    offset = span_holding(share, plan, offsets)
    if offset < offsets:
        first = tl.load(plan + offset)
        line = offset.to(tl.int64) * line_steps * BK + tl.arange(0, BK)
        live_m, live_n = below(m, OUT_CHANNELS, BM)[:, None], below(n, IN_CHANNELS, BN + TAIL)
        sums = tl.zeros((BM, BN), tl.float32)
        if TAIL > 0:
            tail, tail_sums = tail_of(program, IN_CHANNELS, BN, TAIL), tl.zeros((BM, TAIL), tl.float32)
            live_tail = below(tail, IN_CHANNELS, BN + TAIL)
        for step in range(share - first, tl.cdiv(tl.load(counts + offset), BK), tl.load(plan + offset + 1) - first):
            source, target = tl.load(in_rows + line + step * BK), tl.load(out_rows + line + step * BK)
            g = gather_as_columns(gradient, target, group * OUT_CHANNELS, m, live_m, GROUPS * OUT_CHANNELS)
            x = gather(features, source, group * IN_CHANNELS, n, live_n, GROUPS * IN_CHANNELS)
            if TAIL > 0:
                more = gather(features, source, group * IN_CHANNELS, tail, live_tail, GROUPS * IN_CHANNELS)
                # Split first, they get buffers of their own. ptxas 12.8 miscompiles two layouts at one address.
                first_part, second, third = split(more, PRECISION == "bf16x6")
            sums = dot(g, x, sums, PRECISION)
            if TAIL > 0:
                tail_sums = dot_with_parts(g, first_part, second, third, tail_sums, PRECISION == "bf16x6")
        block = (
            partials + (share * GROUPS + group).to(tl.int64) * (OUT_CHANNELS * IN_CHANNELS) + m[:, None] * IN_CHANNELS
        )
        tl.store(block + n[None, :], sums, live_m & live_n[None, :])
        if TAIL > 0:
            tl.store(block + tail[None, :], tail_sums, live_m & live_tail[None, :])


@kernel
def _depthwise_partial_sums(
    features: tl.tensor,
    gradient: tl.tensor,
    partials: tl.tensor,
    in_rows: tl.tensor,
    out_rows: tl.tensor,
    counts: tl.tensor,
    plan: tl.tensor,
    line_steps: tl.int32,
    offsets: tl.int32,
    CHANNELS: tl.constexpr,
    BN: tl.constexpr,
    BK: tl.constexpr,
) -> None:
    share, _, n = place_of(tl.program_id(0), 1, CHANNELS, BN, 0)
    offset, live = span_holding(share, plan, offsets), below(n, CHANNELS, BN)
    if offset < offsets:
        first = tl.load(plan + offset)
        line = offset.to(tl.int64) * line_steps * BK + tl.arange(0, BK)[:, None]
        sums = tl.zeros((BK, BN), tl.float32)
        for step in range(share - first, tl.cdiv(tl.load(counts + offset), BK), tl.load(plan + offset + 1) - first):
            source, target = tl.load(in_rows + line + step * BK), tl.load(out_rows + line + step * BK)
            present = (source >= 0) & live[None, :]
            x = tl.load(features + readable(source).to(tl.int64) * CHANNELS + n[None, :], present, 0.0)
            g = tl.load(gradient + readable(target).to(tl.int64) * CHANNELS + n[None, :], present, 0.0)
            sums += x.to(tl.float32) * g.to(tl.float32)
        tl.store(partials + share.to(tl.int64) * CHANNELS + n, tl.sum(sums, 0), live)


@kernel
def _add_shares(
    partials: tl.tensor,
    plan: tl.tensor,
    out: tl.tensor,
    offsets: tl.int32,
    IN_CHANNELS: tl.constexpr,
    ELEMENTS: tl.constexpr,
    BLOCK: tl.constexpr,
    SHARES: tl.constexpr,
) -> None:
    BLOCKS: tl.constexpr = (ELEMENTS + BLOCK - 1) // BLOCK
    offset, element = tl.program_id(0) // BLOCKS, tl.program_id(0) % BLOCKS * BLOCK + tl.arange(0, BLOCK)
    live, end = below(element, ELEMENTS, BLOCK), tl.load(plan + offset + 1)
    sums = tl.zeros((SHARES, BLOCK), tl.float32)
    for start in range(tl.load(plan + offset), end, SHARES):
        share = start + tl.arange(0, SHARES)[:, None]
        sums += tl.load(partials + share.to(tl.int64) * ELEMENTS + element[None, :], (share < end) & live[None, :], 0.0)
    at = (element // IN_CHANNELS * offsets + offset) * IN_CHANNELS + element % IN_CHANNELS
    tl.store(out + at, tl.sum(sums, 0).to(out.dtype.element_ty), live)
