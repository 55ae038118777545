"""Kernels that keep channels apart: elementwise, depthwise and pooling. A program takes BM rows by BN channels.

With `starts`, `entries` are a `SegmentTable`'s pairs, and a row takes a step for each of its own, not for each offset.
"""

import functools
from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from kernel_maps.table import SegmentTable, Table
from spconv_gs.backends.base import Epilogue, Kernel, Problem
from spconv_gs.backends.gpu_shared.masks import below
from spconv_gs.backends.jit.formulations import readable
from spconv_gs.backends.jit.launch import Launcher, aligned, ceil_div, kernel
from spconv_gs.backends.triton.activations import constants_of
from spconv_gs.backends.triton.conv import described
from spconv_gs.backends.triton.conv_kernels import finish, place_of
from spconv_gs.backends.triton.targets import channelwise_tile


def elementwise(features: Tensor, epilogue: Epilogue) -> Tensor:
    (rows, channels), out = features.shape, features.new_empty(features.shape)
    if channels:
        launch = _launcher(_elementwise, channels, **constants_of(epilogue.activation))
        programs = ceil_div(rows, launch.constants["BM"]) * ceil_div(channels, launch.constants["BN"])
        launch(programs, (aligned(features), out, *_terms_of(epilogue)), rows)
    return out


def depthwise(problem: Problem) -> Kernel:
    def conv(features: Tensor, weight: Tensor, table: Table, mirrored: bool, epilogue: Epilogue | None) -> Tensor:
        by_offset = weight.reshape(-1, table.offsets).T
        return weighted_sum(features, table, aligned(by_offset.flip(0) if mirrored else by_offset), None, epilogue)

    def expect(epilogue: Epilogue | None) -> None:
        dtype, epilogue = problem.input_dtype, epilogue or Epilogue()
        terms = [None if term is None else term.dtype for term in epilogue[:3]]
        launch = _launcher(_weighted_sum, problem.groups, **constants_of(epilogue.activation))
        launch.expect(problem.device, dtype, torch.int32, None, dtype, dtype, None, *terms)

    return Kernel(conv, described(_weighted_sum, problem, channelwise_tile(problem.groups)), expect)


def weighted_sum(
    features: Tensor, table: Table, weight: Tensor | None, row_scale: Tensor | None, epilogue: Epilogue | None
) -> Tensor:
    out, epilogue = features.new_empty(table.rows, features.shape[1]), epilogue or Epilogue()
    pointers = (out, weight, row_scale, *_terms_of(epilogue))
    _run(_weighted_sum, table, features, pointers, **constants_of(epilogue.activation))
    return out


def maximum(features: Tensor, table: Table) -> tuple[Tensor, Tensor]:
    out = features.new_empty(table.rows, features.shape[1])
    winners = torch.empty_like(out, dtype=torch.int16)
    _run(_maximum, table, features, (out, winners))
    return out, winners


def matching_sum(features: Tensor, table: Table, marks: Tensor, own_marks: Tensor | None) -> Tensor:
    out = features.new_empty(table.rows, features.shape[1])
    _run(_matching_sum, table, features, (out, aligned(marks), None if own_marks is None else aligned(own_marks)))
    return out


def _terms_of(epilogue: Epilogue) -> list[Tensor | None]:
    return [None if term is None else aligned(term) for term in epilogue[:3]]


def _run(function: Any, table: Table, features: Tensor, pointers: tuple[Tensor | None, ...], **constants: Any) -> None:
    channels = features.shape[1]
    if channels:
        launch = _launcher(function, channels, **constants)
        tiles = table.pitch // launch.constants["BM"]
        programs = tiles * ceil_div(channels, launch.constants["BN"])
        entries = (table.listed, table.starts) if type(table) is SegmentTable else (table.entries, None)
        launch(programs, (aligned(features), *entries, *pointers), table.rows, tiles, table.offsets)


@functools.cache
def _launcher(function: Any, channels: int, **constants: Any) -> Launcher:
    tile = channelwise_tile(channels)
    return Launcher(function, tile.warps, CHANNELS=channels, BM=tile.m, BN=tile.n, **constants)


@kernel
def _elementwise(
    features: tl.tensor,
    out: tl.tensor,
    scale: tl.tensor,
    bias: tl.tensor,
    residual: tl.tensor,
    rows: tl.int32,
    CHANNELS: tl.constexpr,
    BM: tl.constexpr,
    BN: tl.constexpr,
    ACTIVATION: tl.constexpr,
    SLOPE: tl.constexpr,
) -> None:
    tile, _, n = place_of(tl.program_id(0), 1, CHANNELS, BN, 0)
    row, live = tile * BM + tl.arange(0, BM), below(n, CHANNELS, BN)
    x = tl.load(
        features + row[:, None].to(tl.int64) * CHANNELS + n[None, :], (row < rows)[:, None] & live[None, :], 0.0
    )
    finish(x.to(tl.float32), out, scale, bias, residual, row, row < rows, n, live, CHANNELS, ACTIVATION, SLOPE)


@triton.jit
def _steps_of(starts: tl.tensor, row: tl.tensor, offsets: tl.tensor) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """Where each row's first entry lies, how many steps it takes, and the most that any takes."""
    if starts is None:
        place, steps, most = row, offsets, offsets
    else:
        first = tl.load(starts + row)
        steps = (tl.load(starts + row + 1) - first).to(tl.int32)
        place, most = 2 * first, tl.max(steps)
    return place, steps, most


@triton.jit
def _window_row(
    entries: tl.tensor, starts: tl.tensor, going: tl.tensor, n: tl.tensor, CHANNELS: tl.constexpr, BN: tl.constexpr
) -> tuple[tl.tensor, tl.tensor]:
    """Where one step's elements lie, and which of them exist."""
    source = (tl.load(entries) if starts is None else tl.load(entries, going, -1))[:, None]
    return readable(source).to(tl.int64) * CHANNELS + n[None, :], (source >= 0) & below(n, CHANNELS, BN)[None, :]


@triton.jit
def _weighted_row(
    features: tl.tensor,
    entries: tl.tensor,
    starts: tl.tensor,
    weight: tl.tensor,
    step: tl.tensor,
    steps: tl.tensor,
    n: tl.tensor,
    CHANNELS: tl.constexpr,
    BN: tl.constexpr,
) -> tl.tensor:
    at, present = _window_row(entries, starts, step < steps, n, CHANNELS, BN)
    x = tl.load(features + at, present, 0.0).to(tl.float32)
    if weight is not None:
        x *= tl.load(weight + step * CHANNELS + n, below(n, CHANNELS, BN), 0.0).to(tl.float32)[None, :]
    return x


@kernel
def _weighted_sum(
    features: tl.tensor,
    entries: tl.tensor,
    starts: tl.tensor,
    out: tl.tensor,
    weight: tl.tensor,
    row_scale: tl.tensor,
    scale: tl.tensor,
    bias: tl.tensor,
    residual: tl.tensor,
    rows: tl.int32,
    tiles: tl.int32,
    offsets: tl.int32,
    CHANNELS: tl.constexpr,
    BM: tl.constexpr,
    BN: tl.constexpr,
    ACTIVATION: tl.constexpr,
    SLOPE: tl.constexpr,
) -> None:
    tile, _, n = place_of(tl.program_id(0), 1, CHANNELS, BN, 0)
    row, live = tile * BM + tl.arange(0, BM), below(n, CHANNELS, BN)
    sums = tl.zeros((BM, BN), tl.float32)
    place, steps, most = _steps_of(starts, row, offsets)
    stride = tiles * BM if starts is None else 2
    # Unrolled by hand, which Triton does only from 3.2 on.
    for first in range(0, most - 3, 4):
        for later in tl.static_range(4):
            sums += _weighted_row(features, entries + place, starts, weight, first + later, steps, n, CHANNELS, BN)
            entries += stride
    for step in range(most & -4, most):
        sums += _weighted_row(features, entries + place, starts, weight, step, steps, n, CHANNELS, BN)
        entries += stride
    if row_scale is not None:
        sums *= tl.load(row_scale + row, row < rows, 0.0)[:, None]
    finish(sums, out, scale, bias, residual, row, row < rows, n, live, CHANNELS, ACTIVATION, SLOPE)


@kernel
def _maximum(
    features: tl.tensor,
    entries: tl.tensor,
    starts: tl.tensor,
    out: tl.tensor,
    winners: tl.tensor,
    rows: tl.int32,
    tiles: tl.int32,
    offsets: tl.int32,
    CHANNELS: tl.constexpr,
    BM: tl.constexpr,
    BN: tl.constexpr,
) -> None:
    tile, _, n = place_of(tl.program_id(0), 1, CHANNELS, BN, 0)
    row, live = tile * BM + tl.arange(0, BM), below(n, CHANNELS, BN)
    peak, winner = tl.zeros((BM, BN), tl.float32), tl.full((BM, BN), -1, tl.int32)
    place, steps, most = _steps_of(starts, row, offsets)
    for step in range(most):
        at, present = _window_row(entries + place, starts, step < steps, n, CHANNELS, BN)
        offset = step if starts is None else tl.load(entries + place + 1, step < steps, -1)[:, None]
        entries += tiles * BM if starts is None else 2
        x = tl.load(features + at, present, 0.0).to(tl.float32)
        wins = present & ((winner < 0) | (x > peak) | (x != x))
        peak, winner = tl.where(wins, x, peak), tl.where(wins, offset, winner)
    finish(peak, out, None, None, None, row, row < rows, n, live, CHANNELS, "none", 0.0)
    finish(winner, winners, None, None, None, row, row < rows, n, live, CHANNELS, "none", 0.0)


@kernel
def _matching_sum(
    features: tl.tensor,
    entries: tl.tensor,
    starts: tl.tensor,
    out: tl.tensor,
    marks: tl.tensor,
    own_marks: tl.tensor,
    rows: tl.int32,
    tiles: tl.int32,
    offsets: tl.int32,
    CHANNELS: tl.constexpr,
    BM: tl.constexpr,
    BN: tl.constexpr,
) -> None:
    tile, _, n = place_of(tl.program_id(0), 1, CHANNELS, BN, 0)
    row, live = tile * BM + tl.arange(0, BM), below(n, CHANNELS, BN)
    if own_marks is not None:
        own = tl.load(
            own_marks + row[:, None].to(tl.int64) * CHANNELS + n[None, :], (row < rows)[:, None] & live[None, :]
        )
    sums = tl.zeros((BM, BN), tl.float32)
    place, steps, most = _steps_of(starts, row, offsets)
    for step in range(most):
        at, present = _window_row(entries + place, starts, step < steps, n, CHANNELS, BN)
        offset = step if starts is None else tl.load(entries + place + 1, step < steps, -1)[:, None]
        entries += tiles * BM if starts is None else 2
        mark = tl.load(marks + at, present)
        matches = mark.to(tl.float32) == own.to(tl.float32) if own_marks is not None else mark == offset
        sums += tl.load(features + at, present & matches, 0.0).to(tl.float32)
    finish(sums, out, None, None, None, row, row < rows, n, live, CHANNELS, "none", 0.0)
