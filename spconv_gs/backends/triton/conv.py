"""Forward and input gradient, in both dataflows."""

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from kernel_maps.table import Table, View
from spconv_gs.backends.base import Activation, Epilogue, Kernel, Problem
from spconv_gs.backends.gpu_maps.pairs import pairs_of
from spconv_gs.backends.gpu_maps.sorting import SortRule, is_narrow
from spconv_gs.backends.gpu_maps.tiles import address_of_entries, bundle_size, tiles_of
from spconv_gs.backends.gpu_shared.products import PARTS
from spconv_gs.backends.gpu_shared.weights import (
    OFFSETS_FIRST,
    USUAL,
    expect_preparer,
    needs_preparing,
    offsets_first_strides,
    preparer,
)
from spconv_gs.backends.jit.launch import Launcher, addresses_of, aligned, ceil_div, stream_of
from spconv_gs.backends.triton import conv_kernels, targets
from spconv_gs.backends.triton.activations import constants_of
from spconv_gs.backends.vendors import Tile, target_of

# What a launch takes of a table, as it is and mirrored.
_Arguments = tuple[tuple[int, ...], ...]


def fused(problem: Problem, layout: int) -> Kernel:
    device, dtype, offsets, groups = problem.device, problem.input_dtype, problem.offsets, problem.groups
    narrow = is_narrow(offsets, problem.in_channels) and groups == 1 and layout == USUAL
    tile = targets.narrow_tile(problem) if narrow else targets.conv_tile(problem)
    channels, blocks = groups * problem.out_channels, groups * ceil_div(problem.out_channels, tile.columns)
    tile_rows, device_index, rule = tile.m, device.index, SortRule.of(problem, by_rows=True)
    function, constants, prepare, weight_dtype = conv_kernels.narrow_conv, {}, None, dtype
    if not narrow:
        if needs_preparing(problem, layout):
            prepare, weight_dtype = preparer(problem, layout)
        function = conv_kernels.fused_conv
        as_read = layout if prepare is None else USUAL
        constants = {"GROUPS": groups, "LAYOUT": as_read, "BUNDLE": bundle_size(offsets), "TAIL": tile.tail}

    def bound(activation: Activation | None, terms: tuple[object, ...], gap: int = 0) -> Launcher:
        stores = {} if narrow else {"PIECES": tile.pieces if any(term is not None for term in terms) else 1, "GAP": gap}
        return bind(function, problem, tile, **constants, **stores, **constants_of(activation))

    def pointers(*terms: torch.dtype | None) -> tuple[torch.dtype | None, ...]:
        return dtype, weight_dtype, dtype, *terms, *[torch.int32] * (1 if narrow else 3)

    @functools.cache
    def launcher(activation: Activation | None, gap: int, *terms: torch.dtype | None) -> Callable[..., None]:
        return bound(activation, terms, gap).by_address(device, *pointers(*terms))

    def expect(epilogue: Epilogue | None) -> None:
        terms, activation = (epilogue or Epilogue())[:3], epilogue and epilogue.activation
        bound(activation, terms).expect(device, *pointers(*(None if term is None else term.dtype for term in terms)))
        if prepare is not None:
            expect_preparer(problem, layout)
        if not narrow:
            rule.expect(problem)

    def arguments_for(table: Table, sources: int) -> _Arguments:
        sizes = (table.rows, table.pitch // tile_rows, offsets)
        found: _Arguments
        if narrow:
            found = ((address_of_entries(table), *sizes),)
        elif sorts := rule.sorts(table, sources):
            (entries, order, schedule, _), first_block = tiles_of(table)
            shared = (entries.data_ptr(), order.data_ptr(), schedule.data_ptr(), *sizes)
            found = (*shared, 0, 1, first_block), (*shared, 1, 1, first_block)
        else:
            shared = (address_of_entries(table),) * 3 + sizes
            found = (*shared, 0, 0, 0), (*shared, 1, 0, 0)
            if sorts is None:
                return found
        table.views[key] = found
        return found

    plain, key = launcher(None, 0, None, None, None), _arguments(tile_rows, narrow, rule.heavy)
    strides, as_it_lies = None if narrow else offsets_first_strides(problem, layout), layout == OFFSETS_FIRST
    offsets_first = functools.cache(lambda: fused(problem, OFFSETS_FIRST))

    def conv(features: Tensor, weight: Tensor, table: Table, mirrored: bool, epilogue: Epilogue | None) -> Tensor:
        at_features, at_weight = features.data_ptr(), weight.data_ptr()
        if (at_features | at_weight) & 15 or not (features.is_contiguous() and (weight.is_contiguous() or as_it_lies)):
            if weight.stride() == strides and not at_weight & 15:
                return offsets_first().run(features, weight, table, mirrored, epilogue)
            return conv(aligned(features), weight if as_it_lies else aligned(weight), table, mirrored, epilogue)
        arguments = (table.views.get(key) or arguments_for(table, features.shape[0]))[mirrored]
        programs, stream, rows = table.pitch // tile_rows * blocks, stream_of(device_index), table.rows
        if prepare is not None:
            prepared = prepare(at_weight, stream)
            at_weight = prepared.data_ptr()
        # Sizes in a tuple would cost the host half as much again.
        if epilogue is None:
            out = features.new_empty(rows, channels)
            plain(programs, stream, at_features, at_weight, out.data_ptr(), None, None, None, *arguments)
            return out
        scale, bias, residual, activation, into, _ = epilogue
        out = features.new_empty(rows, channels) if into is None or narrow else into
        launch = launcher(
            activation,
            out.stride(0) - channels if out is into else 0,
            None if scale is None else scale.dtype,
            None if bias is None else bias.dtype,
            None if residual is None else residual.dtype,
        )
        at_terms = addresses_of(_held := [scale, bias, residual])
        launch(programs, stream, at_features, at_weight, out.data_ptr(), *at_terms, *arguments)
        return out

    return Kernel(conv, described(function, problem, tile), expect, lambda _: offsets_first() if strides else None)


@functools.cache
def _arguments(tile_rows: int, narrow: bool, heavy: bool) -> View[_Arguments]:
    return View()


def per_offset(problem: Problem, layout: int) -> Kernel:
    if problem.precision in PARTS:
        problem = problem._replace(precision="ieee")
    offsets, tile = problem.offsets, targets.offset_tile(problem)
    constants = {"GROUPS": problem.groups, "LAYOUT": layout, "ROLLED": target_of(problem.device).vendor.rolled}
    launch = bind(conv_kernels.offset_conv, problem, tile, **constants)
    blocks = problem.groups * ceil_div(problem.out_channels, tile.n)

    def conv(features: Tensor, weight: Tensor, table: Table, mirrored: bool, epilogue: Epilogue | None) -> Tensor:
        totals = features.new_zeros(table.rows, problem.groups * problem.out_channels, dtype=torch.float32)
        pointers, tiles = (aligned(features), aligned(weight), totals, *pairs_of(table)), table.pitch // tile.m
        for offset in range(offsets):
            launch(tiles * blocks, pointers, tiles, offsets, offset, offsets - 1 - offset if mirrored else offset)
        return (epilogue.apply(totals) if epilogue else totals).to(features.dtype)

    return Kernel(conv, described(conv_kernels.offset_conv, problem, tile))


def bind(function: Any, problem: Problem, tile: Tile, **constants: Any) -> Launcher:
    precision = target_of(problem.device).product_in(problem.precision)
    shape = {"IN_CHANNELS": problem.in_channels, "OUT_CHANNELS": problem.out_channels, "PRECISION": precision}
    sizes = {"BM": tile.m, "BN": tile.n, "BK": tile.k}
    return Launcher(function, tile.warps, tile.stages, tile.registers, **shape, **sizes, **constants)


def described(function: Any, problem: Problem, tile: Tile) -> str:
    mode = f" in {problem.precision}" * (problem.input_dtype is torch.float32 and not problem.depthwise)
    return f"triton {function.fn.__name__.lstrip('_')}{mode}, {tile}"
