"""Forward and input gradient, in both dataflows."""

import functools
from typing import Any

import torch
from torch import Tensor

from kernel_maps.table import Table
from spconv_gs.backends.base import Conv, Epilogue, Problem
from spconv_gs.backends.triton import conv_kernels, targets
from spconv_gs.backends.triton.activations import constants_of
from spconv_gs.backends.triton.launch import Launcher, aligned, ceil_div
from spconv_gs.backends.triton.pairs import pairs_of
from spconv_gs.backends.triton.targets import Tile
from spconv_gs.backends.triton.tiles import bundle_size, tiles_of

_NARROW_DEPTH = 8
# With so few offsets and weights, sorting rows into tiles costs more than the products that it saves.
_UNSORTED_OFFSETS = 8
_UNSORTED_WEIGHTS = 256 * 256


def fused(problem: Problem, transposed: bool) -> Conv:
    offsets, channels = problem.offsets, problem.groups * problem.width
    narrow = problem.depth <= _NARROW_DEPTH and problem.groups == 1 and not transposed
    arranged = int(offsets > _UNSORTED_OFFSETS or problem.depth * problem.width > _UNSORTED_WEIGHTS)
    tile = targets.narrow_tile(problem) if narrow else targets.conv_tile(problem)
    tile_rows, blocks = tile.m, problem.groups * ceil_div(problem.width, tile.n)
    if narrow:
        bind = functools.partial(_bind, conv_kernels.narrow_conv, problem, tile)
    else:
        constants = {"GROUPS": problem.groups, "TRANSPOSED": transposed, "BUNDLE": bundle_size(offsets)}
        bind = functools.partial(_bind, conv_kernels.fused_conv, problem, tile, **constants)
    plain = bind(**constants_of(None))
    plain.uniform = True
    with_epilogue = functools.cache(lambda activation: bind(**constants_of(activation)))

    def conv(features: Tensor, weight: Tensor, table: Table, mirrored: bool, epilogue: Epilogue | None) -> Tensor:
        rows, tiles, entries = table.rows, table.pitch // tile_rows, table.entries
        out = features.new_empty((rows, channels))
        operands: tuple[Tensor | None, ...]
        if epilogue is None:
            launch, operands = plain, (aligned(features), aligned(weight), out, None, None, None)
        else:
            launch = with_epilogue(epilogue.activation)
            operands = (aligned(features), aligned(weight), out, *aligned_terms(epilogue))
        if narrow:
            assert not mirrored, "only the input gradient runs mirrored"
            launch(tiles * blocks, (*operands, entries), rows, tiles, offsets)
        else:
            view, first_block = tiles_of(table) if arranged else ((entries, entries, entries), 0)
            launch(tiles * blocks, operands + view, rows, tiles, offsets, 1 if mirrored else 0, arranged, first_block)
        return out

    return conv


def per_offset(problem: Problem, transposed: bool) -> Conv:
    offsets, tile = problem.offsets, targets.conv_tile(problem)._replace(stages=2)
    launch = _bind(conv_kernels.offset_conv, problem, tile, GROUPS=problem.groups, TRANSPOSED=transposed)
    blocks = problem.groups * ceil_div(problem.width, tile.n)

    def conv(features: Tensor, weight: Tensor, table: Table, mirrored: bool, epilogue: Epilogue | None) -> Tensor:
        totals = features.new_zeros(table.rows, problem.groups * problem.width, dtype=torch.float32)
        pointers, tiles = (aligned(features), aligned(weight), totals, *pairs_of(table)), table.pitch // tile.m
        for offset in range(offsets):
            launch(tiles * blocks, pointers, tiles, offsets, offset, offsets - 1 - offset if mirrored else offset)
        return (epilogue.apply(totals) if epilogue else totals).to(features.dtype)

    return conv


def aligned_terms(epilogue: Epilogue) -> tuple[Tensor | None, ...]:
    return tuple(None if term is None else aligned(term) for term in epilogue[:3])


def _bind(function: Any, problem: Problem, tile: Tile, **constants: Any) -> Launcher:
    shape = {"DEPTH": problem.depth, "WIDTH": problem.width, "PRECISION": targets.precision(problem)}
    return Launcher(function, tile.warps, tile.stages, **shape, BM=tile.m, BN=tile.n, BK=tile.k, **constants)
