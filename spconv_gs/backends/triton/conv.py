"""Forward and input gradient, in both dataflows."""

import functools
import math
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from kernel_maps.table import Table
from spconv_gs.backends.base import Activation, Conv, Epilogue, Problem
from spconv_gs.backends.gpu_maps.pairs import pairs_of
from spconv_gs.backends.gpu_maps.tiles import address_of_entries, bundle_size, tiles_of
from spconv_gs.backends.jit.launch import Launcher, addresses_of, aligned, ceil_div, stream_of
from spconv_gs.backends.triton import conv_kernels, targets
from spconv_gs.backends.triton.activations import constants_of
from spconv_gs.backends.triton.products import PARTS
from spconv_gs.backends.triton.weights import needs_preparing, preparer
from spconv_gs.backends.vendors import Tile, target_of

_NARROW_CHANNELS = 8
# With so few offsets and weights, sorting rows into tiles costs more than the products that it saves.
_UNSORTED_OFFSETS = 8
_UNSORTED_WEIGHTS = 256 * 256
# The multiply-adds that take about as long as a sort takes the host, and those that gathering a row is worth.
_SORT_WORK, _GATHER_WORK = 2 * 10**10, 1350


def always_sorted(problem: Problem) -> bool:
    heavy = problem.offsets > 1 and problem.in_channels * problem.out_channels > _UNSORTED_WEIGHTS
    return heavy or problem.offsets > _UNSORTED_OFFSETS


def _most_rows_unsorted(problem: Problem) -> float:
    if problem.offsets == 1 or not (always_sorted(problem) or problem.dtype == torch.float32):
        return math.inf
    return _SORT_WORK / (problem.offsets * problem.groups * (problem.in_channels * problem.out_channels + _GATHER_WORK))


def expect_reuse(table: Table) -> None:
    table.views["reused"] = True


def _sort_can_wait(table: Table, sources: int) -> bool:
    """A table between two levels mostly serves one layer, so it is sorted at its second use, though not in a graph."""
    if sources == table.rows:
        return False
    first_use = "reused" not in table.views
    expect_reuse(table)
    return first_use or (table.entries.is_cuda and torch.cuda.is_current_stream_capturing())


def fused(problem: Problem, transposed: bool) -> Conv:
    device, dtype, offsets, channels = (
        problem.device,
        problem.dtype,
        problem.offsets,
        problem.groups * problem.out_channels,
    )
    # Up to 3x3x3, sorted tiles take a third of its time, and the next layers mostly share them.
    narrow = (
        problem.in_channels <= _NARROW_CHANNELS and bundle_size(offsets) > 1 and problem.groups == 1 and not transposed
    )
    sort = always_sorted(problem)
    tile = targets.narrow_tile(problem) if narrow else targets.conv_tile(problem)
    tile_rows, blocks, device_index = (
        tile.m,
        problem.groups * ceil_div(problem.out_channels, tile.columns),
        device.index,
    )
    prepare, weight_dtype = None, dtype
    if narrow:
        bind = functools.partial(_bind, conv_kernels.narrow_conv, problem, tile)
    else:
        if needs_preparing(problem, transposed):
            (prepare, weight_dtype), transposed = preparer(problem, transposed), False
        constants = {"GROUPS": problem.groups, "TRANSPOSED": transposed, "BUNDLE": bundle_size(offsets)}
        bind = functools.partial(_bind, conv_kernels.fused_conv, problem, tile, TAIL=tile.tail, **constants)
    view_key = "entries" if narrow else "tiles" if sort else "tiles, if any"
    few_rows = _most_rows_unsorted(problem)

    @functools.cache
    def launcher(activation: Activation | None, *terms: torch.dtype | None) -> Callable[..., None]:
        pointers = (dtype, weight_dtype, dtype, *terms, *[torch.int32] * (1 if narrow else 3))
        return bind(**constants_of(activation)).by_address(device, *pointers, soon=torch.is_grad_enabled())

    def arguments_for(table: Table, sources: int) -> tuple[tuple[int, ...], ...]:
        """What a launch takes of a table, as it is and mirrored."""
        sizes = (table.rows, table.pitch // tile_rows, offsets)
        found: tuple[tuple[int, ...], ...]
        if narrow:
            found = ((address_of_entries(table), *sizes),)
        elif tiles_of in table.views or table.rows > few_rows or (sort and not _sort_can_wait(table, sources)):
            (entries, order, schedule, _), first_block = tiles_of(table)
            shared = (entries.data_ptr(), order.data_ptr(), schedule.data_ptr(), *sizes)
            found = (*shared, 0, 1, first_block), (*shared, 1, 1, first_block)
        else:
            shared = (address_of_entries(table),) * 3 + sizes
            found = (*shared, 0, 0, 0), (*shared, 1, 0, 0)
            if sort:
                return found
        table.views[key] = found
        return found

    plain, key = launcher(None, None, None, None), (view_key, tile_rows)

    def conv(features: Tensor, weight: Tensor, table: Table, mirrored: bool, epilogue: Epilogue | None) -> Tensor:
        at_features, at_weight = features.data_ptr(), weight.data_ptr()
        if (at_features | at_weight) & 15 or not (features.is_contiguous() and weight.is_contiguous()):
            return conv(aligned(features), aligned(weight), table, mirrored, epilogue)
        arguments = (table.views.get(key) or arguments_for(table, features.shape[0]))[mirrored]
        programs, stream, size = table.pitch // tile_rows * blocks, stream_of(device_index), (table.rows, channels)
        if prepare is not None:
            prepared = prepare(at_weight, stream)
            at_weight = prepared.data_ptr()
        # Allocating like another tensor costs the host least.
        out = torch.empty_like(features) if features.shape == size else features.new_empty(size)
        if epilogue is None:
            plain(programs, stream, at_features, at_weight, out.data_ptr(), None, None, None, *arguments)
        else:
            at_terms = addresses_of(terms := list(epilogue[:3]))
            launch = launcher(epilogue.activation, *[None if term is None else term.dtype for term in terms])
            launch(programs, stream, at_features, at_weight, out.data_ptr(), *at_terms, *arguments)
        return out

    return conv


def per_offset(problem: Problem, transposed: bool) -> Conv:
    if problem.precision in PARTS:
        problem = problem._replace(precision="ieee")
    offsets, tile = problem.offsets, targets.offset_tile(problem)
    constants = {"GROUPS": problem.groups, "TRANSPOSED": transposed, "ROLLED": target_of(problem.device).vendor.rolled}
    launch = _bind(conv_kernels.offset_conv, problem, tile, **constants)
    blocks = problem.groups * ceil_div(problem.out_channels, tile.n)

    def conv(features: Tensor, weight: Tensor, table: Table, mirrored: bool, epilogue: Epilogue | None) -> Tensor:
        totals = features.new_zeros(table.rows, problem.groups * problem.out_channels, dtype=torch.float32)
        pointers, tiles = (aligned(features), aligned(weight), totals, *pairs_of(table)), table.pitch // tile.m
        for offset in range(offsets):
            launch(tiles * blocks, pointers, tiles, offsets, offset, offsets - 1 - offset if mirrored else offset)
        return (epilogue.apply(totals) if epilogue else totals).to(features.dtype)

    return conv


def aligned_terms(epilogue: Epilogue) -> tuple[Tensor | None, ...]:
    return tuple(None if term is None else aligned(term) for term in epilogue[:3])


def _bind(function: Any, problem: Problem, tile: Tile, **constants: Any) -> Launcher:
    shape = {"IN_CHANNELS": problem.in_channels, "OUT_CHANNELS": problem.out_channels, "PRECISION": problem.precision}
    return Launcher(function, tile.warps, tile.stages, **shape, BM=tile.m, BN=tile.n, BK=tile.k, **constants)
