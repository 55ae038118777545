"""The hash tables of a grid and of its halvings, in shared buffers, so that one launch works on them all."""

import functools
import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from kernel_maps.box import Box
from kernel_maps.geometry import MAX_DIMENSIONS, Geometry, Shape
from kernel_maps.table import ROW_ALIGNMENT
from spconv_gs.backends.gpu_maps import hash_kernels as kernels
from spconv_gs.backends.gpu_maps import search_kernel
from spconv_gs.backends.gpu_maps.parts import ends_of
from spconv_gs.backends.gpu_maps.probing import SLOTS_PER_WORD
from spconv_gs.backends.gpu_maps.running_sums import accumulate, expect_accumulate
from spconv_gs.backends.gpu_maps.tiles import TableBatch
from spconv_gs.backends.jit.launch import Launcher, ceil_div, power_of_two
from spconv_gs.backends.vendors import ASCEND, INTERPRETER, Vendor, target_of

_BLOCK = 256
_RESET_BLOCK = 2048
_BOX_BLOCK = 1024
# One warp needs no barrier between probes.
_SEARCH_WARPS = 1
_FULLEST, _MOST_PROBES = 0.7, 256
MAX_CANDIDATES = 2**30

_ROWS, _REPEATS, _LOW, _HIGH = (word.value for word in (kernels.ROWS, kernels.REPEATS, kernels.LOW, kernels.HIGH))
_reset = Launcher(kernels.reset, BLOCK=_RESET_BLOCK)
_count_sites = Launcher(kernels.count_sites, BLOCK=_BLOCK)


class Header(NamedTuple):
    """A level's header, read back."""

    rows: int
    repeats: int
    box: Box

    @classmethod
    def of(cls, words: list[int], columns: int) -> "Header":
        box = Box(tuple(words[_LOW : _LOW + columns]), tuple(words[_HIGH : _HIGH + columns]))
        return cls(words[_ROWS], words[_REPEATS], box)


class Levels:
    """Built by `reset`, then `index` or `fill`, then `count` and `number`. Only `read` waits for the device."""

    def __init__(
        self, levels: int, most_sites: int, columns: int, device: torch.device, headers: Tensor | None = None
    ) -> None:
        # Fuller tables save memory and lengthen probes. Given headers are a graph's, where only GPU time counts.
        slots = min(max(power_of_two((5 if headers is None else 6) * most_sites // 2), _RESET_BLOCK), 2**31)
        self.levels, self.columns, self._last_slot = levels, columns, slots - 1
        self._keys = torch.empty(levels * slots, dtype=torch.int64, device=device)
        self._owners = torch.empty(levels * slots, dtype=torch.int32, device=device)
        self._filters = self._owners.new_empty(levels * slots // SLOTS_PER_WORD.value)
        self.headers = self._keys.new_empty(levels, kernels.HEADER_WORDS.value) if headers is None else headers
        self.coords: list[Tensor] = []
        self._in_graph = headers is not None

    def reset(self, rows: int, box: Box | None, shape: Shape | None) -> None:
        """Empty the tables and start the headers. Without `box`, `index` measures it."""
        unused = (0,) * (MAX_DIMENSIONS + 1 - self.columns)
        bounds = INSIDE_OUT if box is None else (*box.low, *unused, *box.high, *unused)
        self._reset(self.levels, rows, *bounds, *((0,) * MAX_DIMENSIONS if shape is None else shape + unused))

    def empty(self) -> None:
        """As `reset`, for headers that were started elsewhere."""
        self._reset(0, 0, *INSIDE_OUT, *(0,) * MAX_DIMENSIONS)

    def _reset(self, *numbers: int) -> None:
        pointers = (self._keys, self._owners, self._filters, self.headers)
        _reset(self.levels * (self._last_slot + 1) // _RESET_BLOCK, pointers, *numbers)

    def index(self, coords: Tensor) -> Tensor:
        """Take `coords` as level 0, and insert their halvings into the other levels. Returns as `fill` does."""
        measure_box, _, itself = _for_axes(self.columns - 1)
        measure_box(ceil_div(coords.shape[0], _BOX_BLOCK), (coords, self.headers), self.levels)
        self.coords.append(coords)
        return self.fill(self, 0, itself)

    def fill(self, source: "Levels", level: int, geometry: Geometry, may_crowd: bool = False) -> Tensor:
        """Insert every site in the windows of a level of `source`. Returns the candidates' slots, level by level.

        If there may be more sites than the table was made for, the result counts only if it `holds` them.
        """
        coords, (insert, claim, taps) = source.coords[level], _fillers(geometry)
        rows = coords.shape[0]
        blocks = ceil_div(rows * taps, _BLOCK)
        slots = self._owners.new_empty(self.levels, blocks * _BLOCK)
        pointers, sizes = (coords, source.headers, self.headers, self._keys), (level, rows, blocks, self._last_slot)
        insert(self.levels * blocks, pointers, *sizes, _MOST_PROBES if may_crowd else 2**31 - 1)
        claim(self.levels * blocks, (*pointers, self._owners, self._filters, slots), *sizes)
        return slots

    def count(self, slots: Tensor) -> Tensor:
        """Count the sites of the levels that lack coordinates. Returns running totals, block by block."""
        given, blocks = len(self.coords), slots.shape[1] // _BLOCK
        counts = self._owners.new_empty(self.levels - given, blocks)
        pointers = (slots, self._owners, self.headers, counts)
        _count_sites((self.levels - given) * blocks, pointers, given, blocks, self._last_slot)
        return accumulate(counts)

    def read(self) -> list[Header]:
        return [Header.of(words, self.columns) for words in self.headers.tolist()]

    def holds(self, header: Header) -> bool:
        """Whether every site found a slot, and enough are left for searches to end soon."""
        return header.repeats != kernels.CROWDED.value and header.rows <= _FULLEST * self._last_slot

    def number(self, slots: Tensor, totals: Tensor, capacities: Sequence[int], dtype: torch.dtype) -> None:
        """Write the counted levels' coordinates, into so many rows for each."""
        ends, blocks = ends_of(capacities), totals.shape[1]
        coords = self._keys.new_empty(ends[-1] * ROW_ALIGNMENT, self.columns, dtype=dtype)
        pointers = (slots, self._owners, self.headers, totals, self._keys, coords)
        if ends[-1]:
            number_sites = _for_axes(self.columns - 1)[1]
            number_sites(len(capacities) * blocks, pointers, len(self.coords), blocks, self._last_slot, *ends)
        for start, capacity in zip((0, *ends), capacities, strict=False):
            self.coords.append(coords[start * ROW_ALIGNMENT : start * ROW_ALIGNMENT + capacity])

    def search(
        self,
        level: int,
        queries: Sequence[Tensor],
        query_headers: Tensor,
        query_level: int,
        geometry: Geometry,
        toward_fine: bool,
        taps: Shape,
        itself: bool,
    ) -> TableBatch:
        """A table for the coordinates of each of some consecutive levels, into `level` and those after it.

        `taps` is the kernel's size, or toward the coarse side, its `windows_per_site`. With `itself`, the queries
        are the sites that are searched, each once.
        """
        ends, offsets = ends_of([coords.shape[0] for coords in queries]), math.prod(taps)
        entries = self._owners.new_empty(ends[-1] * ROW_ALIGNMENT * offsets)
        coords = (queries[0], queries[len(queries) > 1])
        pointers = (*coords, query_headers, self.headers, self._keys, self._owners, self._filters, entries)
        lines = offsets // taps[-1]
        # It takes another launch, which only a graph gets for nothing.
        if mirrors := itself and self._in_graph and lines > 1 and _is_centred(geometry):
            _clearer(taps)(ends[-1], (entries,), *ends)
        search = _searcher(target_of(entries.device).vendor, geometry, toward_fine, taps, mirrors)
        search(ends[-1] * (lines // 2 + 1 if mirrors else lines), pointers, query_level, level, self._last_slot, *ends)
        return TableBatch(entries, ends, taps, one_source=not toward_fine and max(geometry.windows_per_site) == 1)


INSIDE_OUT = (2**63 - 1,) * (MAX_DIMENSIONS + 1) + (1 - 2**63,) * (MAX_DIMENSIONS + 1)


def _is_centred(geometry: Geometry) -> bool:
    """Whether the pairs of each offset are those of the opposite one, turned round."""
    axes = zip(geometry.size, geometry.padding, geometry.dilation, strict=True)
    return geometry.kind == "submanifold" and all(size % 2 and pad == size // 2 * step for size, pad, step in axes)


def candidates_of(rows: int, geometry: Geometry) -> int:
    taps = _fillers(geometry)[2]
    if rows * taps > MAX_CANDIDATES:
        raise ValueError(
            f"{rows} voxels that each reach {taps} outputs give {rows * taps} candidate sites; "
            f"the limit is {MAX_CANDIDATES}"
        )
    return rows * taps


def expect_index(device: torch.device, axes: int, coords: torch.dtype) -> None:
    measure_box, _, itself = _for_axes(axes)
    _reset.expect(device, torch.int64, torch.int32, torch.int32, torch.int64)
    measure_box.expect(device, coords, torch.int64)
    _expect_fill(device, itself, coords)


def expect_sites(device: torch.device, geometry: Geometry, coords: torch.dtype) -> None:
    _expect_fill(device, geometry, coords)
    _count_sites.expect(device, torch.int32, torch.int32, torch.int64, torch.int32)
    expect_accumulate(device)
    _for_axes(len(geometry.size))[1].expect(
        device, torch.int32, torch.int32, torch.int64, torch.int32, torch.int64, coords
    )


def expect_search(device: torch.device, geometry: Geometry, toward_fine: bool, coords: torch.dtype) -> None:
    search = _searcher(target_of(device).vendor, geometry, toward_fine, geometry.size, False)
    search.expect(device, coords, coords, *[torch.int64] * 3, *[torch.int32] * 3)


def _expect_fill(device: torch.device, geometry: Geometry, coords: torch.dtype) -> None:
    (insert, claim, _), pointers = _fillers(geometry), (coords, *[torch.int64] * 3)
    insert.expect(device, *pointers)
    claim.expect(device, *pointers, *[torch.int32] * 3)


def window_of(geometry: Geometry, taps: Shape) -> tuple[int, ...]:
    """Six numbers for each axis, and then for each its period and what undoes the dilation modulo that."""
    inner = [math.prod(taps[axis + 1 :]) for axis in range(len(taps))]
    axes = zip(geometry.size, geometry.stride, geometry.padding, geometry.dilation, taps, inner, strict=True)
    steps = zip(geometry.stride, geometry.dilation, geometry.periods, strict=True)
    cycles = [(period, pow(dilation * period // stride, -1, period)) for stride, dilation, period in steps]
    return tuple(number for axis in (*axes, *cycles) for number in axis)


def _window(geometry: Geometry, toward_fine: bool, taps: Shape) -> dict[str, Any]:
    return {"AXES": len(taps), "WINDOW": window_of(geometry, taps), "TAPS": math.prod(taps), "TOWARD_FINE": toward_fine}


@functools.cache
def _fillers(geometry: Geometry) -> tuple[Launcher, Launcher, int]:
    toward_fine = geometry.kind != "regular"
    taps = geometry.size if toward_fine else geometry.windows_per_site
    constants = _window(geometry, toward_fine, taps) | {"BLOCK": _BLOCK}
    return Launcher(kernels.insert, **constants), Launcher(kernels.claim, **constants), constants["TAPS"]


@functools.cache
def _searcher(vendor: Vendor, geometry: Geometry, toward_fine: bool, taps: Shape, mirrors: bool) -> Launcher:
    """On a GPU, taps in turn share the filter's word. Elsewhere each step has a cost of its own."""
    window, at_once = _window(geometry, toward_fine, taps), 4 if vendor is ASCEND or vendor is INTERPRETER else 1
    return Launcher(
        search_kernel.search, _SEARCH_WARPS, **window, LINE_TAPS=taps[-1], BLOCK_TAPS=at_once, MIRRORS=int(mirrors)
    )


@functools.cache
def _clearer(taps: Shape) -> Launcher:
    offsets = math.prod(taps)
    return Launcher(search_kernel.clear_mirrored, TAPS=offsets, MIRRORED=(offsets - taps[-1]) // 2, BLOCK=512)


@functools.cache
def _for_axes(axes: int) -> tuple[Launcher, Launcher, Geometry]:
    return (
        Launcher(kernels.measure_box, AXES=axes, BLOCK=_BOX_BLOCK),
        Launcher(kernels.number_sites, AXES=axes, BLOCK=_BLOCK),
        Geometry.of("submanifold", axes, 1),
    )
