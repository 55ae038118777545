"""The GPU's static maps: hash tables in buffers of a fixed size, whose row counts lie in headers on the device."""

import functools
import sys
from collections.abc import Callable

import torch
import triton
import triton.language as tl
from torch import Tensor

from kernel_maps.box import Box
from kernel_maps.duplicates import FewDuplicates
from kernel_maps.geometry import MAX_DIMENSIONS, Geometry, Shape
from kernel_maps.map_tables import MapTables
from kernel_maps.row_map import identity_table
from kernel_maps.streams import StreamOrder
from kernel_maps.table import ROW_ALIGNMENT, Table
from spconv_gs.backends import static
from spconv_gs.backends.base import Pass, Problem
from spconv_gs.backends.gpu_maps.built_maps import BuiltMap, Tables
from spconv_gs.backends.gpu_maps.hash_kernels import CROWDED, HEADER_WORDS, HIGH, LOW, REPEATS, ROWS, SHAPE
from spconv_gs.backends.gpu_maps.hashed_sites import Descent, HashedSites, Pyramid
from spconv_gs.backends.gpu_maps.levels import INSIDE_OUT, Header, Levels, candidates_of, window_of
from spconv_gs.backends.gpu_maps.map_history import MapPrediction, Usage
from spconv_gs.backends.gpu_maps.sorting import expect_reuse, sorts_ahead
from spconv_gs.backends.gpu_maps.tiles import tiles_of
from spconv_gs.backends.gpu_shared.copies import Copies
from spconv_gs.backends.gpu_shared.folding import plan_folding
from spconv_gs.backends.gpu_shared.loading import loader
from spconv_gs.backends.gpu_shared.rows import clamp_count, join, shares
from spconv_gs.backends.jit.launch import Launcher, aligned, kernel

# Of so many rows, one may share its site.
_ROWS_PER_DUPLICATE = 16
_WORDS, _ROWS, _REPEATS, _SHAPE, _CROWDED = (each.value for each in (HEADER_WORDS, ROWS, REPEATS, SHAPE, CROWDED))


class StaticMaps(static.StaticMaps):
    plan_folding = staticmethod(plan_folding)
    join = staticmethod(join)
    loader = staticmethod(loader)
    copies = staticmethod(Copies)
    shares = staticmethod(shares)

    def __init__(self, capacities: list[int], device: torch.device) -> None:
        self._capacities, self._device = capacities, device
        blank = [0, 0, *INSIDE_OUT, *[0] * MAX_DIMENSIONS]
        self.pinned_in, self.pinned_out = (
            torch.tensor([blank] * len(capacities), device="cpu", pin_memory=device.type == "cuda") for _ in range(2)
        )
        # Between two calls NumPy's indexing leaves the host's caches, and then costs far more.
        self._words, self._found_words = (each.view(-1).numpy().data for each in (self.pinned_in, self.pinned_out))
        self._headers = torch.empty_like(self.pinned_in, device=device)
        self._usages: dict[int, Usage] = {}
        self._identities: dict[int, Table] = {}
        self._sites: dict[int, HashedSites] = {}
        self._maps: dict[tuple[int, int, Geometry], MapTables] = {}
        self._earlier = self._maps

    def describe_rows(self, level: int, rows: int) -> None:
        self._words[level * _WORDS + _ROWS] = rows

    def describe_shape(self, level: int, shape: Shape) -> None:
        for at, size in enumerate(shape, level * _WORDS + _SHAPE):
            self._words[at] = size

    def start(self) -> None:
        self._earlier, self._maps, self._sites = self._maps, {}, {}
        self._headers.copy_(self.pinned_in, non_blocking=True)

    def finish(self) -> None:
        self.pinned_out.copy_(self._headers, non_blocking=True)

    def release(self) -> None:
        self._earlier, self._maps, self._sites = {}, {}, {}

    def found_rows(self) -> list[int]:
        found = zip(self._found_words[_ROWS::_WORDS], self._found_words[_REPEATS::_WORDS], strict=True)
        return [sys.maxsize if repeats == _CROWDED else rows for rows, repeats in found]

    def found(self, level: int, columns: int) -> tuple[Box, bool]:
        _, repeats, box = Header.of(self._found_words[level * _WORDS :][:_WORDS].tolist(), columns)
        return box, bool(repeats)

    def rows(self, level: int) -> Tensor:
        return self._headers[level, _ROWS]

    def holds(self, level: int) -> bool:
        return level in self._sites

    def coords(self, level: int) -> Tensor:
        return self._sites[level].coords

    def index(self, level: int, coords: Tensor, halvings: int, rows_of: int | None, duplicates: bool) -> None:
        capacity, columns = coords.shape
        if rows_of is not None:
            clamp_count(self.rows(rows_of), self.rows(level), capacity)
        levels = self._empty_levels(level, 1 + halvings, capacity, columns)
        slots = levels.index(aligned(coords))
        if halvings:
            levels.number(slots, levels.count(slots), self._capacities[level + 1 : level + 1 + halvings], coords.dtype)
        self._add_sites(level, levels, duplicates)
        if duplicates:
            sites = self._sites[level]
            sites.duplicates = few = FewDuplicates(
                sites.first_rows(), max(capacity // _ROWS_PER_DUPLICATE, ROW_ALIGNMENT)
            )
            self._headers[level, _REPEATS] = ~few.fit

    def generate(self, level: int, source: int, geometry: Geometry) -> None:
        sites = self._sites[source]
        finer = sites.pyramid.levels
        most_sites = min(candidates_of(sites.rows, geometry), self._capacities[level])
        levels = self._empty_levels(level, 1, most_sites, finer.columns)
        _box_reacher(geometry)(1, (finer.headers, levels.headers), sites.level)
        slots = levels.fill(finer, sites.level, geometry, may_crowd=True)
        levels.number(slots, levels.count(slots), [self._capacities[level]], sites.coords.dtype)
        self._add_sites(level, levels)

    def tables(
        self, source: int, target: int, geometry: Geometry, reverse: bool, convolved: bool, pooled: bool
    ) -> MapTables:
        key = self._map(source, target, geometry, reverse)
        if convolved:
            table, earlier = self._maps[key].gather(reverse).table, self._earlier.get(key)
            expect_reuse(table)
            for arrange in [] if earlier is None else earlier.gather(reverse).table.arrangers:
                arrange(table)
            # On the way up most of a row's offsets are empty, and here the sort that skips them costs no time.
            if reverse:
                tiles_of(table)
        if pooled:
            self._maps[key].windows(reverse)
        return self._maps[key]

    def tables_to_train(
        self,
        source: int,
        target: int,
        geometry: Geometry,
        reverse: bool,
        layers: list[Problem],
        pooled: bool,
        backward: bool,
    ) -> Callable[[list[int]], static.BuiltMap]:
        inputs, outputs, _ = key = self._map(source, target, geometry, reverse)
        tables, ways = self._maps[key], (False, True)[: 1 + (backward or reverse)]
        gathers = [tables.gather(way) for way in ways if layers]
        passes: dict[Table, list[Problem]] = {gather.table: [] for gather in gathers}
        for layer in layers:
            passes[gathers[reverse].table].append(layer)
            if backward:
                passes[gathers[not reverse].table].append(layer.seen_by(Pass.INPUT_GRADIENT))
        for table, problems in passes.items():
            if sorts_ahead(table.rows, problems):
                tiles_of(table)
        # Pairs take twice a table's memory, so they wait for the backward pass.
        windows, counted = [tables.windows(way) for way in ways if pooled], (self.rows(inputs), self.rows(outputs))
        memory = Tables(geometry, gathers, windows, (self._capacities[inputs], self._capacities[outputs]), counted)
        return lambda rows: BuiltMap(memory, (rows[inputs], rows[outputs]))

    def _map(self, source: int, target: int, geometry: Geometry, reverse: bool) -> tuple[int, int, Geometry]:
        inputs, outputs, _ = key = (target, source, geometry) if reverse else (source, target, geometry)
        if key not in self._maps:
            self._maps[key] = MapTables(self._sites[inputs], self._sites[outputs], geometry)
        return key

    def identity(self, rows: int) -> Table:
        if rows not in self._identities:
            self._identities[rows] = identity_table(rows, self._device)
        return self._identities[rows]

    def _empty_levels(self, first: int, count: int, most_sites: int, columns: int) -> Levels:
        levels = Levels(count, most_sites, columns, self._device, self._headers[first : first + count])
        levels.empty()
        return levels

    def _add_sites(self, first: int, levels: Levels, duplicates: bool = False) -> None:
        # Every pass asks for the same tables, so the one before is an exact prediction.
        before, usage = self._usages.get(first, Usage()), Usage()
        self._usages[first] = usage
        unknown = Box((0,) * levels.columns, (0,) * levels.columns)
        pyramid = Pyramid(levels, [unknown] * levels.levels, duplicates, MapPrediction(before, before))
        streams = StreamOrder(torch.device("cpu"))  # The caller orders the streams.
        for depth in range(levels.levels):
            self._sites[first + depth] = HashedSites(pyramid, depth, streams, Descent(usage, depth, None))


@functools.cache
def _box_reacher(geometry: Geometry) -> Launcher:
    window = window_of(geometry, geometry.size)
    return Launcher(_reach_box, 1, AXES=len(geometry.size), WINDOW=window, TOWARD_FINE=geometry.kind == "transposed")


@triton.jit
def _floor_div(number: tl.tensor, DIVISOR: tl.constexpr) -> tl.tensor:
    return tl.where(number >= 0, number, number - (DIVISOR - 1)) // DIVISOR


@triton.jit
def _reach_along_axis(
    low: tl.tensor, high: tl.tensor, WINDOW: tl.constexpr, AXIS: tl.constexpr, TOWARD_FINE: tl.constexpr
) -> tuple[tl.tensor, tl.tensor]:
    SIZE: tl.constexpr = tl.constexpr(WINDOW).value[6 * AXIS]
    STRIDE: tl.constexpr = tl.constexpr(WINDOW).value[6 * AXIS + 1]
    PADDING: tl.constexpr = tl.constexpr(WINDOW).value[6 * AXIS + 2]
    DILATION: tl.constexpr = tl.constexpr(WINDOW).value[6 * AXIS + 3]
    if TOWARD_FINE:
        low, high = low * STRIDE - PADDING, high * STRIDE - PADDING + (SIZE - 1) * DILATION
    else:
        low, high = -_floor_div((SIZE - 1) * DILATION - PADDING - low, STRIDE), _floor_div(high + PADDING, STRIDE)
    return low, high


@kernel
def _reach_box(
    sources: tl.tensor,
    header: tl.tensor,
    source_level: tl.int32,
    AXES: tl.constexpr,
    WINDOW: tl.constexpr,
    TOWARD_FINE: tl.constexpr,
) -> None:
    """`Box.reached_by`, from header to header."""
    source = sources + source_level * HEADER_WORDS
    tl.store(header + LOW, tl.load(source + LOW))
    tl.store(header + HIGH, tl.load(source + HIGH))
    for axis in tl.static_range(AXES):
        low, high = tl.load(source + LOW + 1 + axis), tl.load(source + HIGH + 1 + axis)
        low, high = _reach_along_axis(low, high, WINDOW, axis, TOWARD_FINE)
        size = tl.load(header + SHAPE + axis)
        tl.store(header + LOW + 1 + axis, tl.where(size > 0, tl.maximum(low, 0), low))
        tl.store(header + HIGH + 1 + axis, tl.where(size > 0, tl.minimum(high, size - 1), high))
