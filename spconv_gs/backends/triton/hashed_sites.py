"""Neighbour search through a hash table, with one read-back for each new grid."""

import functools
import math
from typing import Any, NamedTuple

import torch
from torch import Tensor

from kernel_maps.box import Box
from kernel_maps.geometry import MAX_DIMENSIONS, Geometry, Shape
from kernel_maps.sites import Sites, check_rows
from kernel_maps.streams import StreamOrder
from kernel_maps.table import Table, padded_rows
from spconv_gs.backends.triton import hash_kernels as kernels
from spconv_gs.backends.triton.launch import Launcher, ceil_div, power_of_two

_BLOCK = 256
_RESET_BLOCK = 2048
_BOX_BLOCK = 1024
_SEARCH_ROWS = 128
_SEARCH_TAPS = 4
MAX_CANDIDATES = 2**30

_reset = Launcher(kernels.reset, BLOCK=_RESET_BLOCK)
_count_sites = Launcher(kernels.count_sites, BLOCK=_BLOCK)


class _Hash(NamedTuple):
    keys: Tensor
    owners: Tensor
    header: Tensor
    last_slot: int

    @classmethod
    def empty(cls, most_sites: int, rows: int, box: Box, device: torch.device) -> "_Hash":
        slots = min(max(power_of_two(3 * most_sites), _RESET_BLOCK), 2**31)
        keys = torch.empty(slots, dtype=torch.int64, device=device)
        owners = torch.empty(slots, dtype=torch.int32, device=device)
        header = keys.new_empty(kernels.HEADER_WORDS.value)
        unused = (0,) * (MAX_DIMENSIONS + 1 - len(box.low))
        _reset(slots // _RESET_BLOCK, (keys, owners, header), rows, *box.low, *unused, *box.high, *unused)
        return cls(keys, owners, header, slots - 1)

    def fill(self, coords: Tensor, source_header: Tensor, geometry: Geometry, slots: Tensor | None) -> None:
        """Insert every site in the windows of `coords`."""
        insert, claim, taps = _fillers(geometry)
        programs = ceil_div(coords.shape[0] * taps, _BLOCK)
        pointers = (coords, source_header, self.header, self.keys)
        insert(programs, pointers, self.last_slot)
        claim(programs, (*pointers, self.owners, slots), self.last_slot)


class HashedSites(Sites):
    def __init__(self, coords: Tensor, box: Box, has_twins: bool, streams: StreamOrder, table: _Hash) -> None:
        super().__init__(coords, box, has_twins, streams)
        self._hash = table

    @classmethod
    def index(cls, coords: Tensor, shape: Shape | None, batch_size: int | None) -> Sites:
        rows, columns = coords.shape
        streams = StreamOrder(coords.device)
        inside_out = Box((2**63 - 1,) * columns, (1 - 2**63,) * columns)
        table = _Hash.empty(rows, rows, inside_out, coords.device)
        if not rows:
            return cls(coords, Box.around(coords), False, streams, table)
        measure_box, _, itself = _for_axes(columns - 1)
        measure_box(ceil_div(rows, _BOX_BLOCK), (coords, table.header))
        table.fill(coords, table.header, itself, None)
        words = table.header.tolist()
        low, high = (tuple(words[start.value :][:columns]) for start in (kernels.LOW, kernels.HIGH))
        box = Box(low, high).check(shape, batch_size)
        return cls(coords, box, bool(words[kernels.HAS_TWINS.value]), streams, table)

    def search(self, queries: Sites, geometry: Geometry, toward_fine: bool) -> Table:
        if not self.rows:
            return Table.blank(geometry, queries.rows, self.coords.device)
        keys, owners, header, last_slot = self._hash
        offsets, pitch = geometry.offsets, padded_rows(queries.rows)
        entries = owners.new_empty((offsets, pitch))
        row_blocks = pitch // _SEARCH_ROWS
        query_header = queries._hash.header if isinstance(queries, HashedSites) else header.new_full((1,), queries.rows)
        pointers = (queries.coords, query_header, header, keys, owners, entries)
        _searcher(geometry, toward_fine)(row_blocks * ceil_div(offsets, _SEARCH_TAPS), pointers, last_slot, row_blocks)
        return Table(entries, queries.rows, geometry.size)

    def generate(self, geometry: Geometry, box: Box) -> Sites:
        device, columns = self.coords.device, self.coords.shape[1]
        taps, cells = _fillers(geometry)[2], box.cells
        candidates = self.rows * taps if cells else 0
        if candidates > MAX_CANDIDATES:
            raise ValueError(
                f"{self.rows} voxels that each reach {taps} outputs give {candidates} candidate sites; "
                f"the limit is {MAX_CANDIDATES}"
            )
        table = _Hash.empty(min(candidates, cells), 0, box, device)
        dtype = box.dtype(self.coords.dtype)
        if not candidates:
            return HashedSites(self.coords.new_empty(0, columns, dtype=dtype), box, False, self.streams, table)
        programs = ceil_div(candidates, _BLOCK)
        slots, ends = table.owners.new_empty(programs * _BLOCK), table.keys.new_empty(programs)
        table.fill(self.coords, self._hash.header, geometry, slots)
        _count_sites(programs, (slots, table.owners, ends))
        coords = self.coords.new_empty(check_rows(int(ends.cumsum_(0)[-1])), columns, dtype=dtype)
        _for_axes(columns - 1)[1](programs, (slots, table.owners, table.keys, ends, table.header, coords))
        return HashedSites(coords, box, False, self.streams, table)


def _window(geometry: Geometry, toward_fine: bool, taps: Shape) -> dict[str, Any]:
    inner = [math.prod(taps[axis + 1 :]) for axis in range(len(taps))]
    axes = zip(geometry.size, geometry.stride, geometry.padding, geometry.dilation, taps, inner, strict=True)
    window = tuple(number for axis in axes for number in axis)
    return {"AXES": len(taps), "WINDOW": window, "TAPS": math.prod(taps), "TOWARD_FINE": toward_fine}


@functools.cache
def _fillers(geometry: Geometry) -> tuple[Launcher, Launcher, int]:
    toward_fine = geometry.kind != "regular"
    # Undilated, only every stride-th tap lands on a coarse site: one tap in all for size 2, stride 2.
    axes = zip(geometry.size, geometry.stride, geometry.dilation, strict=True)
    taps = tuple(size if toward_fine or dilation > 1 else ceil_div(size, stride) for size, stride, dilation in axes)
    constants = _window(geometry, toward_fine, taps) | {"BLOCK": _BLOCK}
    return Launcher(kernels.insert, **constants), Launcher(kernels.claim, **constants), constants["TAPS"]


@functools.cache
def _searcher(geometry: Geometry, toward_fine: bool) -> Launcher:
    window = _window(geometry, toward_fine, geometry.size)
    return Launcher(kernels.search, **window, BLOCK=_SEARCH_ROWS, BLOCK_TAPS=_SEARCH_TAPS)


@functools.cache
def _for_axes(axes: int) -> tuple[Launcher, Launcher, Geometry]:
    return (
        Launcher(kernels.measure_box, AXES=axes, BLOCK=_BOX_BLOCK),
        Launcher(kernels.number_sites, AXES=axes, BLOCK=_BLOCK),
        Geometry.of("submanifold", axes, 1),
    )
