"""Forward and input gradient, in both dataflows."""

import functools
from typing import Any

import torch
from torch import Tensor

from kernel_maps.table import Table
from spconv_gs.backends.base import Epilogue
from spconv_gs.backends.triton import conv_kernels, targets
from spconv_gs.backends.triton.launch import Launcher, aligned, ceil_div
from spconv_gs.backends.triton.pairs import pairs_of
from spconv_gs.backends.triton.targets import Problem, Tile
from spconv_gs.backends.triton.tiles import bundle_size, tiles_of

_NARROW_DEPTH = 8
# With so few offsets and weights, sorting rows into tiles costs more than the products that it saves.
_UNSORTED_OFFSETS = 8
_UNSORTED_WEIGHTS = 256 * 256
_PLAIN = Epilogue()


def fused(
    features: Tensor,
    weight: Tensor,
    table: Table,
    mirrored: bool,
    transposed: bool,
    problem: Problem,
    epilogue: Epilogue | None,
) -> Tensor:
    out = features.new_empty((table.rows, problem.groups * problem.width))
    scale, bias, residual, relu = epilogue or _PLAIN
    terms = [None if term is None else aligned(term) for term in (scale, bias, residual)]
    entries, offsets = table.entries, table.offsets
    if problem.depth <= _NARROW_DEPTH and problem.groups == 1 and not (transposed or mirrored):
        launch, tile_rows, blocks = _narrow(problem, relu)
        tiles = table.pitch // tile_rows
        launch(tiles * blocks, (features, weight, out, *terms, entries), table.rows, tiles, offsets)
        return out
    launch, tile_rows, blocks = _fused(problem, transposed, bundle_size(offsets), relu)
    arranged = offsets > _UNSORTED_OFFSETS or problem.depth * problem.width > _UNSORTED_WEIGHTS
    view = tiles_of(table) if arranged else (entries, entries, entries)
    tiles = table.pitch // tile_rows
    pointers = (features, weight, out, *terms, *view)
    launch(tiles * blocks, pointers, table.rows, tiles, offsets, int(mirrored), int(arranged))
    return out


def per_offset(
    features: Tensor,
    weight: Tensor,
    table: Table,
    mirrored: bool,
    transposed: bool,
    problem: Problem,
    epilogue: Epilogue | None,
) -> Tensor:
    totals = features.new_zeros((table.rows, problem.groups * problem.width), dtype=torch.float32)
    launch, tile_rows, blocks = _per_offset(problem, transposed)
    pointers, offsets, tiles = (features, weight, totals, *pairs_of(table)), table.offsets, table.pitch // tile_rows
    for offset in range(offsets):
        launch(tiles * blocks, pointers, tiles, offsets, offset, offsets - 1 - offset if mirrored else offset)
    return (epilogue or _PLAIN).apply(totals).to(features.dtype)


def _plan(function: Any, problem: Problem, tile: Tile, **constants: Any) -> tuple[Launcher, int, int]:
    """The launcher, the rows in a tile, and the programs for each tile."""
    shape = {"DEPTH": problem.depth, "WIDTH": problem.width, "PRECISION": problem.precision}
    launch = Launcher(function, tile.warps, tile.stages, **shape, BM=tile.m, BN=tile.n, BK=tile.k, **constants)
    return launch, tile.m, problem.groups * ceil_div(problem.width, tile.n)


@functools.cache
def _fused(problem: Problem, transposed: bool, bundle: int, relu: bool) -> tuple[Launcher, int, int]:
    constants = {"GROUPS": problem.groups, "TRANSPOSED": transposed, "BUNDLE": bundle, "RELU": relu}
    return _plan(conv_kernels.fused_conv, problem, targets.conv_tile(problem), **constants)


@functools.cache
def _narrow(problem: Problem, relu: bool) -> tuple[Launcher, int, int]:
    return _plan(conv_kernels.narrow_conv, problem, targets.narrow_tile(problem), RELU=relu)


@functools.cache
def _per_offset(problem: Problem, transposed: bool) -> tuple[Launcher, int, int]:
    tile = targets.conv_tile(problem)._replace(stages=2)
    return _plan(conv_kernels.offset_conv, problem, tile, GROUPS=problem.groups, TRANSPOSED=transposed)
