"""Small kernels over rows, which an exported model could not leave to torch."""

import functools
import math
from collections.abc import Sequence

import torch
import triton.language as tl
from torch import Tensor

from kernel_maps.geometry import MAX_DIMENSIONS
from kernel_maps.table import SegmentTable, Table
from spconv_gs.backends.jit.launch import Launcher, aligned, ceil_div, kernel, power_of_two

_ELEMENTS, _ROWS = 2048, 256


def join(parts: Sequence[Tensor], dtype: torch.dtype, out: Tensor | None = None) -> Tensor:
    """As `StaticMaps.join`. A launch takes two parts."""
    if dtype is torch.float64 or not all(part.shape[1] for part in parts):
        return torch.cat([*parts], 1).to(dtype)
    rows, widths = len(parts[0]), [part.shape[1] for part in parts]
    out = parts[0].new_empty(rows, sum(widths), dtype=dtype) if out is None else out
    missing = [part.data_ptr() != place.data_ptr() for part, place in zip(parts, out.split(widths, 1), strict=True)]
    for at in range(0, len(parts), 2):
        if pair := [number for number in range(len(parts))[at : at + 2] if missing[number]]:
            first, second, *_ = *(aligned(parts[number]) for number in pair), None
            launch = _joiner(
                first.shape[1], 0 if second is None else second.shape[1], sum(widths[: pair[0]]), sum(widths)
            )
            launch(ceil_div(rows, launch.constants["ROWS"]), (out, first, second), rows)
    return out


def reorder(coords: Tensor, order: Sequence[int], factors: Sequence[int]) -> Tensor:
    """`coords[:, order] * factors`."""
    out, columns = torch.empty_like(coords), torch.tensor([*order, *factors], dtype=torch.int32, device=coords.device)
    _launch_reorder(ceil_div(coords.numel(), _ELEMENTS), (out, coords, columns), coords.numel(), len(order))
    return out


def dense(features: Tensor, coords: Tensor, count: Tensor | None, sizes: Sequence[int]) -> Tensor:
    """[samples, channels, *shape], from all rows or the first `count`, no two of which share a site."""
    (rows, channels), (samples, *shape) = features.shape, sizes
    out, launch = features.new_zeros(samples, channels, *shape), _scatterer(channels, len(sizes))
    pointers = (out, aligned(features), coords, count)
    blocks = ceil_div(rows, launch.constants["ROWS"]) * ceil_div(channels, launch.constants["BLOCK"])
    launch(blocks, pointers, rows, math.prod(shape), *sizes, *[0] * (MAX_DIMENSIONS - len(shape)))
    return out


def shares(table: Table) -> Tensor:
    """For each row, 1 over the number of its sources, if it has any."""
    if type(table) is SegmentTable:
        return table.counts(torch.float32).clamp_(min=1).reciprocal_()
    offsets, pitch = (entries := table.entries).shape
    out = entries.new_empty(pitch, dtype=torch.float32)
    _launch_shares(ceil_div(pitch, _ROWS), (out, entries), offsets, pitch)
    return out


def clamp_count(count: Tensor, out: Tensor, most: int) -> None:
    """To between 1 and `most`."""
    _launch_clamp(1, (out, count), most)


@functools.cache
def _joiner(first: int, second: int, start: int, width: int) -> Launcher:
    block = min(max(math.gcd(first, second, 128), 32), power_of_two(max(first, second)))
    return Launcher(_join, FIRST=first, SECOND=second, START=start, WIDTH=width, ROWS=_ELEMENTS // block, BLOCK=block)


@functools.cache
def _scatterer(channels: int, columns: int) -> Launcher:
    block = min(power_of_two(channels), 16)
    return Launcher(_scatter, CHANNELS=channels, COLUMNS=columns, ROWS=128, BLOCK=block)


@kernel
def _join(
    out: tl.tensor,
    first: tl.tensor,
    second: tl.tensor,
    rows: tl.int64,
    FIRST: tl.constexpr,
    SECOND: tl.constexpr,
    START: tl.constexpr,
    WIDTH: tl.constexpr,
    ROWS: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    row = tl.program_id(0).to(tl.int64) * ROWS + tl.arange(0, ROWS)[:, None]
    out += row * WIDTH + START
    for start in range(0, FIRST, BLOCK):
        column = start + tl.arange(0, BLOCK)[None, :]
        live = (row < rows) & (column < FIRST)
        tl.store(out + column, tl.load(first + row * FIRST + column, live).to(tl.float32), live)
    if SECOND > 0:
        for start in range(0, SECOND, BLOCK):
            column = start + tl.arange(0, BLOCK)[None, :]
            live = (row < rows) & (column < SECOND)
            tl.store(out + FIRST + column, tl.load(second + row * SECOND + column, live).to(tl.float32), live)


@kernel
def _reorder(
    out: tl.tensor, coords: tl.tensor, columns: tl.tensor, size: tl.int64, width: tl.int32, BLOCK: tl.constexpr
) -> None:
    at = tl.program_id(0).to(tl.int64) * BLOCK + tl.arange(0, BLOCK)
    column = at % width
    values = tl.load(coords + at - column + tl.load(columns + column), at < size, 0)
    tl.store(out + at, values * tl.load(columns + width + column), at < size)


@kernel
def _scatter(
    out: tl.tensor,
    features: tl.tensor,
    coords: tl.tensor,
    count: tl.tensor,
    capacity: tl.int64,
    plane: tl.int64,
    size0: tl.int64, size1: tl.int64, size2: tl.int64, size3: tl.int64, size4: tl.int64,
    CHANNELS: tl.constexpr,
    COLUMNS: tl.constexpr,
    ROWS: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:  # fmt: skip
    """The host learns too late of a bad cloud, so rows outside the shape are left out."""
    BLOCKS: tl.constexpr = (CHANNELS + BLOCK - 1) // BLOCK
    row = (tl.program_id(0) // BLOCKS).to(tl.int64) * ROWS + tl.arange(0, ROWS)[:, None]
    channel = tl.program_id(0) % BLOCKS * BLOCK + tl.arange(0, BLOCK)[None, :]
    inside, place = row < capacity, row * 0
    if count is not None:
        inside &= row < tl.load(count)
    for column in tl.static_range(COLUMNS):
        position = tl.load(coords + row * COLUMNS + column, inside, 0)
        size = (size0, size1, size2, size3, size4)[column]
        inside &= (position >= 0) & (position < size)
        place = place * size + position
        if column == 0:
            place *= CHANNELS
    live = inside & (channel < CHANNELS)
    tl.store(out + place + channel * plane, tl.load(features + row * CHANNELS + channel, live), live)


@kernel
def _shares(out: tl.tensor, entries: tl.tensor, offsets: tl.int32, pitch: tl.int64, BLOCK: tl.constexpr) -> None:
    row = tl.program_id(0).to(tl.int64) * BLOCK + tl.arange(0, BLOCK)
    sources = tl.zeros((BLOCK,), tl.int32)
    for offset in range(offsets):
        sources += (tl.load(entries + offset * pitch + row, row < pitch, -1) >= 0).to(tl.int32)
    tl.store(out + row, 1 / tl.maximum(sources, 1).to(tl.float32), row < pitch)


@kernel
def _clamp(out: tl.tensor, count: tl.tensor, most: tl.int64, LEAST: tl.constexpr) -> None:
    tl.store(out, tl.minimum(tl.maximum(tl.load(count), LEAST), most))


_launch_reorder = Launcher(_reorder, BLOCK=_ELEMENTS)
_launch_shares = Launcher(_shares, BLOCK=_ROWS)
_launch_clamp = Launcher(_clamp, 1, LEAST=1)
