"""The weight gradient's products: each program sums one block of the weight over one share of the pairs."""

import functools

import torch
import triton.language as tl

from spconv_gs.backends.base import Kernel, Problem
from spconv_gs.backends.gpu_shared.masks import below
from spconv_gs.backends.gpu_shared.products import PARTS, dot, dot_with_parts, split
from spconv_gs.backends.gpu_shared.shares import Multiplier, over_shares
from spconv_gs.backends.jit.formulations import gather_as_columns, readable, span_holding
from spconv_gs.backends.jit.launch import Launcher, ceil_div, kernel
from spconv_gs.backends.triton.conv import bind, described
from spconv_gs.backends.triton.conv_kernels import gather, place_of, tail_of
from spconv_gs.backends.triton.targets import wgrad_tile


def plan_wgrad(problem: Problem) -> Kernel:
    # Both operands have their pairs outermost, an order in which the matrix units cannot read TF32.
    if problem.precision == "tf32":
        problem = problem._replace(precision="bf16x3")
    dtype, groups, (in_channels, out_channels) = problem.input_dtype, problem.groups, problem.channels
    tile, programs = wgrad_tile(problem)
    if problem.depthwise:
        multiply = Launcher(_depthwise_partial_sums, tile.warps, CHANNELS=groups, BN=tile.n, BK=tile.k)
        blocks = ceil_div(groups, tile.n)
    else:
        multiply = bind(_partial_sums, problem, tile, GROUPS=groups, TAIL=tile.tail)
        blocks = groups * ceil_div(out_channels, tile.m) * ceil_div(in_channels, tile.columns)
    pointers = (dtype, dtype, torch.float32, *[torch.int32] * 4)
    launch = multiply.by_address(problem.device, *pointers)
    expect = functools.partial(multiply.expect, problem.device, *pointers)
    # With little more than a share for each offset, the heaviest would run long after the rest.
    rounds = ceil_div(3 * problem.offsets * blocks, 2 * programs) if problem.precision in PARTS else 1
    multiplier = Multiplier(launch, blocks, rounds * programs // blocks, tile.k, expect)
    return over_shares(problem, multiplier, described(multiply.function, problem, tile))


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
        matrix = partials + (share * GROUPS + group).to(tl.int64) * (OUT_CHANNELS * IN_CHANNELS)
        block = matrix + m[:, None] * IN_CHANNELS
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
