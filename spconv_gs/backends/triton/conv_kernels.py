"""Gather-GEMM kernels. A program computes BM rows by BN channels of one group, BK input channels a step.

Channels are counted within a group. The weight is [GROUPS * OUT_CHANNELS, offsets, IN_CHANNELS], or in another LAYOUT
of weights.py, so the input gradient needs no copy of it. Tile sizes are powers of two, so for a count such as 96 a
program takes a TAIL of further channels.
"""

import triton
import triton.language as tl

from spconv_gs.backends.gpu_maps.parts import BLOCK_ROWS
from spconv_gs.backends.gpu_maps.tiles import SCHEDULE_WORDS_PER_BLOCK, count_bits
from spconv_gs.backends.gpu_shared.masks import below
from spconv_gs.backends.gpu_shared.products import dot, dot_with_parts
from spconv_gs.backends.gpu_shared.weights import line_of
from spconv_gs.backends.jit.formulations import readable, scattered
from spconv_gs.backends.jit.launch import kernel
from spconv_gs.backends.triton.activations import activate


@triton.jit
def _first_of(program: tl.tensor, OUT_CHANNELS: tl.constexpr, COLUMNS: tl.constexpr) -> tl.tensor:
    """A program's first channel."""
    return program % ((OUT_CHANNELS + COLUMNS - 1) // COLUMNS) * COLUMNS


@triton.jit
def place_of(
    program: tl.tensor, GROUPS: tl.constexpr, OUT_CHANNELS: tl.constexpr, BN: tl.constexpr, TAIL: tl.constexpr
) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """A program's tile, group and channels. Programs that gather the same rows run side by side."""
    BLOCKS: tl.constexpr = (OUT_CHANNELS + BN + TAIL - 1) // (BN + TAIL)
    channels = _first_of(program, OUT_CHANNELS, BN + TAIL) + tl.arange(0, BN)
    return program // (GROUPS * BLOCKS), program // BLOCKS % GROUPS, channels


@triton.jit
def tail_of(program: tl.tensor, OUT_CHANNELS: tl.constexpr, BN: tl.constexpr, TAIL: tl.constexpr) -> tl.tensor:
    """The channels after those of `place_of`."""
    return _first_of(program, OUT_CHANNELS, BN + TAIL) + BN + tl.arange(0, TAIL)


@triton.jit
def gather(
    features: tl.tensor, row: tl.tensor, first: tl.tensor, channel: tl.tensor, live: tl.tensor, CHANNELS: tl.constexpr
) -> tl.tensor:
    """[rows, channels], with the channels counted from `first`, and zeros for a row of -1."""
    rows = features + readable(row)[:, None].to(tl.int64) * CHANNELS + first
    return tl.load(rows + channel[None, :], (row[:, None] >= 0) & live[None, :], 0.0)


@triton.jit
def _multiply(
    sums: tl.tensor,
    x: tl.tensor,
    weight: tl.tensor,
    offset: tl.tensor,
    offsets: tl.tensor,
    group: tl.tensor,
    k: tl.tensor,
    n: tl.tensor,
    IN_CHANNELS: tl.constexpr,
    OUT_CHANNELS: tl.constexpr,
    GROUPS: tl.constexpr,
    LAYOUT: tl.constexpr,
    PRECISION: tl.constexpr,
    COLUMNS: tl.constexpr,
    BK: tl.constexpr,
) -> tl.tensor:
    """In a precision that splits, the weight is that of `weights.preparer`."""
    if LAYOUT:
        at = line_of(group, k[:, None], offset, IN_CHANNELS, offsets, LAYOUT) * OUT_CHANNELS + n[None, :]
    else:
        at = ((group * OUT_CHANNELS + n[None, :]) * offsets + offset) * IN_CHANNELS + k[:, None]
    live = below(k, IN_CHANNELS, BK)[:, None] & below(n, OUT_CHANNELS, COLUMNS)[None, :]
    w = tl.load(weight + at, live, 0.0)
    if PRECISION == "bf16x3" or PRECISION == "bf16x6":
        size = offsets.to(tl.int64) * (GROUPS * OUT_CHANNELS * IN_CHANNELS)
        second = tl.load(weight + size + at, live, 0.0)
        third = tl.load(weight + 2 * size + at, live, 0.0) if PRECISION == "bf16x6" else second
        sums = dot_with_parts(x, w, second, third, sums, PRECISION == "bf16x6")
    else:
        sums = dot(x, w, sums, PRECISION)
    return sums


@triton.jit
def finish(
    sums: tl.tensor,
    out: tl.tensor,
    scale: tl.tensor,
    bias: tl.tensor,
    residual: tl.tensor,
    row: tl.tensor,
    live_rows: tl.tensor,
    channel: tl.tensor,
    live_channels: tl.tensor,
    CHANNELS: tl.constexpr,
    ACTIVATION: tl.constexpr,
    SLOPE: tl.constexpr,
) -> None:
    if scale is not None:
        sums *= tl.load(scale + channel, live_channels).to(tl.float32)[None, :]
    if bias is not None:
        sums += tl.load(bias + channel, live_channels).to(tl.float32)[None, :]
    # One offset for both pointers would spill in Ampere's widest tile.
    start, live = row[:, None].to(tl.int64) * CHANNELS, live_rows[:, None] & live_channels[None, :]
    if residual is not None:
        sums += tl.load(residual + start + channel[None, :], live).to(tl.float32)
    tl.store(out + start + channel[None, :], activate(sums, ACTIVATION, SLOPE).to(out.dtype.element_ty), live)


@triton.jit
def _half(sums: tl.tensor, SECOND: tl.constexpr, BM: tl.constexpr, BN: tl.constexpr) -> tl.tensor:
    """Of the columns."""
    first, second = tl.split(tl.permute(tl.reshape(sums, (BM, 2, BN // 2)), (0, 2, 1)))
    return second if SECOND else first


@kernel
def fused_conv(
    features: tl.tensor,
    weight: tl.tensor,
    out: tl.tensor,
    scale: tl.tensor,
    bias: tl.tensor,
    residual: tl.tensor,
    entries: tl.tensor,
    order: tl.tensor,
    schedule: tl.tensor,
    rows: tl.int32,
    tiles: tl.int32,
    offsets: tl.int32,
    mirrored: tl.int32,
    arranged: tl.int32,
    first_block: tl.int32,
    IN_CHANNELS: tl.constexpr,
    OUT_CHANNELS: tl.constexpr,
    GROUPS: tl.constexpr,
    LAYOUT: tl.constexpr,
    PRECISION: tl.constexpr,
    BM: tl.constexpr,
    BN: tl.constexpr,
    BK: tl.constexpr,
    TAIL: tl.constexpr,
    BUNDLE: tl.constexpr,
    PIECES: tl.constexpr,
    GAP: tl.constexpr,
    ACTIVATION: tl.constexpr,
    SLOPE: tl.constexpr,
) -> None:
    """Every offset that a tile uses, in one flat loop, so that the pipeline never drains between them.

    The offsets come from the bits of the tile's mask: a list would add a dependent load to each step.
    Each row of the output is followed by a GAP of other channels.
    """
    CHUNKS: tl.constexpr = (IN_CHANNELS + BK - 1) // BK
    PITCH: tl.constexpr = GROUPS * OUT_CHANNELS + GAP
    tile, group, n = place_of(tl.program_id(0), GROUPS, OUT_CHANNELS, BN, TAIL)
    last_bundle = (offsets - 1) // BUNDLE
    mask = ((1 << last_bundle) - 1) * 2 + 1
    entries += first_block.to(tl.int64) * offsets * BLOCK_ROWS
    order += first_block * BLOCK_ROWS
    if arranged != 0:
        turn = schedule + first_block * SCHEDULE_WORDS_PER_BLOCK + 2 * (tile + (BM // BLOCK_ROWS) * 2 * tiles)
        tile, mask = tl.load(turn), tl.load(turn + 1)
    place = tile * BM + tl.arange(0, BM)
    overhang = (mask >> last_bundle) * ((last_bundle + 1) * BUNDLE - offsets)
    sums = tl.zeros((BM, BN), tl.float32)
    if TAIL > 0:
        tail, tail_sums = tail_of(tl.program_id(0), OUT_CHANNELS, BN, TAIL), tl.zeros((BM, TAIL), tl.float32)
    for step in range((count_bits(mask) * BUNDLE - overhang) * CHUNKS):
        lowest = mask & -mask
        # A power of two's exponent is its bit's index.
        offset = ((lowest.to(tl.float32).to(tl.int32, bitcast=True) >> 23) - 127) * BUNDLE + step // CHUNKS % BUNDLE
        # Before 3.3, Triton cannot pipeline the loop if this shares a remainder with `k`.
        mask ^= tl.where((step + 1) % (CHUNKS * BUNDLE) == 0, lowest, 0)
        source = tl.load(entries + offset.to(tl.int64) * tiles * BM + place)
        offset += mirrored * (offsets - 1 - 2 * offset)
        k = step % CHUNKS * BK + tl.arange(0, BK)
        x = gather(features, source, group * IN_CHANNELS, k, below(k, IN_CHANNELS, BK), GROUPS * IN_CHANNELS)
        sums = _multiply(
            sums,
            x,
            weight,
            offset,
            offsets,
            group,
            k,
            n,
            IN_CHANNELS,
            OUT_CHANNELS,
            GROUPS,
            LAYOUT,
            PRECISION,
            BN + TAIL,
            BK,
        )
        if TAIL > 0:
            tail_sums = _multiply(
                tail_sums, x, weight, offset, offsets, group, k, tail,
                IN_CHANNELS, OUT_CHANNELS, GROUPS, LAYOUT, PRECISION, BN + TAIL, BK,
            )  # fmt: skip
    row = tl.where(arranged != 0, tl.load(order + place), place)
    row, live_rows = scattered(row, row < rows, tiles * BM)
    for piece in tl.static_range(PIECES):
        part, columns = sums, n
        if PIECES > 1:
            part = _half(part, 2 * piece // PIECES, BM, BN)
            columns = _first_of(tl.program_id(0), OUT_CHANNELS, BN + TAIL) + tl.arange(0, BN // PIECES)
            columns += piece * (BN // PIECES)
        if PIECES > 2:
            part = _half(part, piece % 2, BM, BN // 2)
        channel, live = group * OUT_CHANNELS + columns, below(columns, OUT_CHANNELS, BN + TAIL)
        finish(part, out, scale, bias, residual, row, live_rows, channel, live, PITCH, ACTIVATION, SLOPE)
    if TAIL > 0:
        rest, alive = group * OUT_CHANNELS + tail, below(tail, OUT_CHANNELS, BN + TAIL)
        finish(tail_sums, out, scale, bias, residual, row, live_rows, rest, alive, PITCH, ACTIVATION, SLOPE)


@kernel
def narrow_conv(
    features: tl.tensor,
    weight: tl.tensor,
    out: tl.tensor,
    scale: tl.tensor,
    bias: tl.tensor,
    residual: tl.tensor,
    entries: tl.tensor,
    rows: tl.int32,
    tiles: tl.int32,
    offsets: tl.int32,
    IN_CHANNELS: tl.constexpr,
    OUT_CHANNELS: tl.constexpr,
    PRECISION: tl.constexpr,
    BM: tl.constexpr,
    BN: tl.constexpr,
    BK: tl.constexpr,
    ACTIVATION: tl.constexpr,
    SLOPE: tl.constexpr,
) -> None:
    """For a first layer with a large window: 4 or 8 channels of several offsets share a step, and no tile is sorted."""
    PACKED: tl.constexpr = BK // IN_CHANNELS
    tile, _, n = place_of(tl.program_id(0), 1, OUT_CHANNELS, BN, 0)
    row = tile * BM + tl.arange(0, BM)
    sums = tl.zeros((BM, BN), tl.float32)
    for first in range(0, offsets, PACKED):
        offset = first + tl.arange(0, PACKED)[None, :]
        source = tl.load(entries + offset.to(tl.int64) * tiles * BM + row[:, None], offset < offsets, -1)[:, :, None]
        x = tl.load(
            features + readable(source).to(tl.int64) * IN_CHANNELS + tl.arange(0, IN_CHANNELS)[None, None, :],
            source >= 0,
            0.0,
        )
        k = first * IN_CHANNELS + tl.arange(0, BK)[:, None]
        w = tl.load(
            weight + n[None, :] * offsets * IN_CHANNELS + k,
            (k < offsets * IN_CHANNELS) & below(n, OUT_CHANNELS, BN)[None, :],
            0.0,
        )
        sums = dot(tl.reshape(x, (BM, BK)), w, sums, PRECISION)
    finish(
        sums,
        out,
        scale,
        bias,
        residual,
        row,
        row < rows,
        n,
        below(n, OUT_CHANNELS, BN),
        OUT_CHANNELS,
        ACTIVATION,
        SLOPE,
    )


@kernel
def offset_conv(
    features: tl.tensor,
    weight: tl.tensor,
    totals: tl.tensor,
    sources: tl.tensor,
    targets: tl.tensor,
    counts: tl.tensor,
    tiles: tl.int32,
    offsets: tl.int32,
    offset: tl.int32,
    weight_offset: tl.int32,
    IN_CHANNELS: tl.constexpr,
    OUT_CHANNELS: tl.constexpr,
    GROUPS: tl.constexpr,
    LAYOUT: tl.constexpr,
    PRECISION: tl.constexpr,
    BM: tl.constexpr,
    BN: tl.constexpr,
    BK: tl.constexpr,
    ROLLED: tl.constexpr,
) -> None:
    """One offset's gather-GEMM-scatter into fp32 totals. Its targets are distinct, so it needs no atomics."""
    tile, group, n = place_of(tl.program_id(0), GROUPS, OUT_CHANNELS, BN, 0)
    if tile * BM < tl.load(counts + offset):
        pair = (offset.to(tl.int64) * tiles + tile) * BM + tl.arange(0, BM)
        source, target = tl.load(sources + pair), tl.load(targets + pair)
        sums = tl.zeros((BM, BN), tl.float32)
        # No compiler can tell that the shift gives 0, and so none unrolls the loop.
        for start in range(0, IN_CHANNELS + (offsets >> 31) if ROLLED else IN_CHANNELS, BK):
            k = start + tl.arange(0, BK)
            x = gather(features, source, group * IN_CHANNELS, k, below(k, IN_CHANNELS, BK), GROUPS * IN_CHANNELS)
            sums = _multiply(
                sums, x, weight, weight_offset, offsets, group, k, n,
                IN_CHANNELS, OUT_CHANNELS, GROUPS, LAYOUT, PRECISION, BN, BK,
            )  # fmt: skip
        channel, live = group * OUT_CHANNELS + n, below(n, OUT_CHANNELS, BN)
        row, live_rows = scattered(target, target >= 0, tiles * BM)
        finish(sums, totals, None, None, totals, row, live_rows, channel, live, GROUPS * OUT_CHANNELS, "none", 0.0)
