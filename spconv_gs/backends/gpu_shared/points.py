"""From points to voxels with no read-back. A voxel's mean is summed in integers, so no order of threads changes it."""

import functools
from collections.abc import Sequence

import torch
import triton
import triton.language as tl
from torch import Tensor

from spconv_gs.backends.jit.launch import Launcher, ceil_div, kernel, power_of_two

_POINTS = 256
# A float32 with the exponent bits e lies below 2^(e - 126), and so below 2^32 in units of 2^(e - _UNIT).
_UNIT, _NOT_FINITE = tl.constexpr(158), tl.constexpr(255)
_FLIP = tl.constexpr(2**31 - 1)


def cells(points: Tensor, axes: Sequence[Sequence[float]], crops: bool) -> Tensor:
    """Each point's voxel. An axis is the points' column, an origin, the voxels' size and a bound.

    With `crops`, the bound counts voxels, and a point outside lies at -1. Without, a point that is farther from 0 than
    the bound has the sample -1.
    """
    (count, columns), device = points.shape, points.device
    out = points.new_empty(count, len(axes) + 1, dtype=torch.int32)
    pointers = (out, points, torch.tensor([list(axis) for axis in axes], dtype=torch.float32, device=device))
    _cell_finder(len(axes), crops)(ceil_div(count, _POINTS), pointers, count, columns)
    return out


def means(points: Tensor, rows: Tensor, size: tuple[int, int], dtype: torch.dtype, most: int | None) -> Tensor:
    """Of the points' last columns, over the first `most` of each voxel. `rows` has each one's voxel, or -1."""
    (count, columns), (voxels, channels), firsts = points.shape, size, None
    if most is not None:
        firsts = rows.new_zeros(voxels, most)
        _launch_firsts(ceil_div(count, _POINTS), (firsts, rows), count, most)
    # For each channel the largest exponent, then the sums, and then the count.
    totals, out = rows.new_zeros(voxels, 2 * channels + 1, dtype=torch.int64), points.new_empty(size, dtype=dtype)
    measure, add, divide = _averagers(channels)
    for launch in (measure, add):
        launch(ceil_div(count, launch.constants["ROWS"]), (totals, points, rows, firsts), count, columns, most or 0)
    divide(ceil_div(voxels, divide.constants["ROWS"]), (out, totals), voxels)
    return out


@functools.cache
def _cell_finder(axes: int, crops: bool) -> Launcher:
    return Launcher(_cells, AXES=axes, CROPS=crops, BLOCK=_POINTS)


@functools.cache
def _averagers(channels: int) -> tuple[Launcher, Launcher, Launcher]:
    shape = {"CHANNELS": channels, "ROWS": max(512 // power_of_two(channels), 1), "BLOCK": power_of_two(channels)}
    return Launcher(_total, **shape, ADDS=False), Launcher(_total, **shape, ADDS=True), Launcher(_divide, **shape)


@triton.jit
def _place(position: tl.tensor, axis: tl.tensor) -> tl.tensor:
    # The usual division is not rounded exactly, which would move points on a boundary.
    return tl.floor(tl.math.div_rn(position - tl.load(axis + 1), tl.load(axis + 2) + tl.zeros_like(position)))


@kernel
def _cells(
    out: tl.tensor,
    points: tl.tensor,
    axes: tl.tensor,
    count: tl.int64,
    columns: tl.int32,
    AXES: tl.constexpr,
    CROPS: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    point = tl.program_id(0).to(tl.int64) * BLOCK + tl.arange(0, BLOCK)
    live, every = point < count, point < count
    for number in tl.static_range(AXES):
        axis = axes + 4 * number
        position = tl.load(points + point * columns + tl.load(axis).to(tl.int32), live, 0.0)
        place, bound = _place(position, axis), tl.load(axis + 3)
        inside = (place >= 0) & (place < bound) if CROPS else tl.abs(position) < bound
        tl.store(out + point * (AXES + 1) + 1 + number, tl.where(inside, place, -1.0).to(tl.int32), live)
        every &= inside
    tl.store(out + point * (AXES + 1), tl.where(every | CROPS, 0, -1), live)


@kernel
def _firsts(firsts: tl.tensor, rows: tl.tensor, count: tl.int64, most: tl.int32, BLOCK: tl.constexpr) -> None:
    """A voxel's slot keeps the earlier of two points, which with flipped bits is the larger, and passes one on."""
    point = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    row = tl.load(rows + point, point < count, -1)
    key, slots = tl.where(row >= 0, point ^ _FLIP, 0), firsts + row.to(tl.int64) * most
    for slot in range(most):
        key = tl.where(key > 0, tl.minimum(tl.atomic_max(slots + slot, key, key > 0, sem="relaxed"), key), 0)


@triton.jit
def _power_of_two(exponent: tl.tensor) -> tl.tensor:
    return ((exponent + 1023) << 52).to(tl.float64, bitcast=True)


@kernel
def _total(
    totals: tl.tensor,
    points: tl.tensor,
    rows: tl.tensor,
    firsts: tl.tensor,
    count: tl.int64,
    columns: tl.int32,
    most: tl.int32,
    CHANNELS: tl.constexpr,
    ROWS: tl.constexpr,
    BLOCK: tl.constexpr,
    ADDS: tl.constexpr,
) -> None:
    point = tl.program_id(0).to(tl.int64) * ROWS + tl.arange(0, ROWS)[:, None]
    channel = tl.arange(0, BLOCK)[None, :]
    row = tl.load(rows + point, point < count, -1).to(tl.int64)
    kept = row >= 0
    if firsts is not None:
        kept &= point ^ _FLIP >= tl.load(firsts + (row + 1) * most - 1, kept, 0)
    live, at = kept & (channel < CHANNELS), totals + row * (2 * CHANNELS + 1)
    values = tl.load(points + (point + 1) * columns - CHANNELS + channel, live, 0.0)
    if ADDS:
        exponent = tl.load(at + channel, live, 0)
        units = tl.where(exponent == _NOT_FINITE, 0.0, values).to(tl.float64) * _power_of_two(-exponent + _UNIT)
        tl.atomic_add(at + CHANNELS + channel, units.to(tl.int64), live, sem="relaxed")
    else:
        exponent = (values.to(tl.int32, bitcast=True) >> 23 & _NOT_FINITE).to(tl.int64)
        tl.atomic_max(at + channel, exponent, live, sem="relaxed")
        tl.atomic_add(at + 2 * CHANNELS, kept.to(tl.int64), kept, sem="relaxed")


@kernel
def _divide(
    out: tl.tensor, totals: tl.tensor, voxels: tl.int64, CHANNELS: tl.constexpr, ROWS: tl.constexpr, BLOCK: tl.constexpr
) -> None:
    row = tl.program_id(0).to(tl.int64) * ROWS + tl.arange(0, ROWS)[:, None]
    channel = tl.arange(0, BLOCK)[None, :]
    live, at = (row < voxels) & (channel < CHANNELS), totals + row * (2 * CHANNELS + 1)
    exponent, count = tl.load(at + channel, live, 0), tl.maximum(tl.load(at + 2 * CHANNELS, row < voxels, 0), 1)
    total = tl.load(at + CHANNELS + channel, live, 0).to(tl.float64) * _power_of_two(exponent - _UNIT)
    mean = (total / count.to(tl.float64)).to(tl.float32)
    tl.store(out + row * CHANNELS + channel, tl.where(exponent == _NOT_FINITE, float("nan"), mean), live)


_launch_firsts = Launcher(_firsts, BLOCK=_POINTS)
