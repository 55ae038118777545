"""Neighbour search through a native hash table."""

import ctypes
import weakref
from typing import Any

import torch
from torch import Tensor

from kernel_maps.box import Box
from kernel_maps.geometry import Geometry, Shape
from kernel_maps.sites import Sites, check_rows
from kernel_maps.streams import StreamOrder
from kernel_maps.table import Table, padded_rows
from spconv_gs.backends.cpu import abi


class _Handle:
    def __init__(self, maker: str, *arguments: Any) -> None:
        library: Any = abi.library()
        self.pointer = ctypes.c_void_p()
        abi.call(maker, *arguments, ctypes.byref(self.pointer))
        # Not at exit, when another thread may still be searching it.
        weakref.finalize(self, library.sg_sites_free, self.pointer).atexit = False
        self.distinct: int = library.sg_sites_count(self.pointer)


class NativeSites(Sites):
    def __init__(self, coords: Tensor, box: Box, handle: _Handle) -> None:
        super().__init__(coords, box, handle.distinct < len(coords), StreamOrder(coords.device))
        self._handle = handle

    @classmethod
    def index(cls, coords: Tensor, shape: Shape | None, batch_size: int | None) -> Sites:
        box = Box.around(coords).check(shape, batch_size)
        return cls(coords, box, _Handle("sg_sites_index", _coords(coords), _box(box)))

    def search(self, queries: Sites, geometry: Geometry, toward_fine: bool) -> Table:
        entries = self.coords.new_empty(geometry.offsets, padded_rows(queries.rows), dtype=torch.int32)
        window = _window(geometry, toward_fine)
        centred = geometry.kind == "submanifold" and all(size % 2 for size in geometry.size)
        symmetric = centred and queries is self and not self.has_twins
        abi.call(
            "sg_sites_search", abi.pool(), self._handle.pointer, _coords(queries.coords), window, symmetric, entries
        )
        return Table(entries, queries.rows, geometry.size)

    def generate(self, geometry: Geometry, output_shape: Shape | None) -> Sites:
        box, window = (
            self.box.reached_by(geometry, output_shape).check(),
            _window(geometry, geometry.kind == "transposed"),
        )
        handle = _Handle("sg_sites_reach", _coords(self.coords), window, _box(box))
        coords = self.coords.new_empty(check_rows(handle.distinct), self.coords.shape[1], dtype=torch.int64)
        abi.call("sg_sites_take_coords", handle.pointer, coords)
        return NativeSites(coords.to(box.dtype(self.coords.dtype)), box, handle)


def _coords(coords: Tensor) -> abi.Coords:
    assert coords.is_contiguous(), "the engine owns its coordinates"
    return abi.Coords(coords.data_ptr(), len(coords), coords.shape[1] - 1, coords.dtype == torch.int64)


def _box(box: Box) -> abi.Box:
    # A box with no cells is not checked, so its other bounds could be anything.
    return abi.Box(box.low, box.extents) if box.cells else abi.Box()


def _window(geometry: Geometry, toward_fine: bool) -> abi.Window:
    return abi.Window(geometry.size, geometry.stride, geometry.padding, geometry.dilation, toward_fine)
