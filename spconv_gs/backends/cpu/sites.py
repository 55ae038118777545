"""Neighbour search by merging sorted keys."""

from typing import Any

import torch
from torch import Tensor

from kernel_maps.box import Box
from kernel_maps.geometry import Geometry, Shape
from kernel_maps.sites import Sites, check_rows
from kernel_maps.streams import StreamOrder
from kernel_maps.table import Table
from spconv_gs.backends.cpu import abi
from spconv_gs.backends.cpu.pairs import PairTable


class NativeSites(Sites):
    lists_pairs = True

    def __init__(self, coords: Tensor, box: Box, handle: abi.Handle) -> None:
        super().__init__(coords, box, _count(handle) < len(coords), StreamOrder(coords.device))
        self._handle = handle

    @classmethod
    def index(cls, coords: Tensor, shape: Shape | None, batch_size: int | None) -> Sites:
        box = Box.around(coords).check(shape, batch_size)
        return cls(coords, box, _indexed(coords, box))

    def search(self, queries: Sites, geometry: Geometry, toward_fine: bool) -> Table:
        centred = geometry.kind == "submanifold" and all(size % 2 for size in geometry.size)
        symmetric = centred and queries is self and not self.has_duplicates
        ordered = queries._handle if isinstance(queries, NativeSites) else _indexed(queries.coords, queries.box)
        sets, pairs = (self._handle.pointer, ordered.pointer, _coords(queries.coords)), abi.Pairs()
        window = _window(geometry, toward_fine)
        owner = abi.Handle("sg_sites_search", "sg_found_free", abi.pool(), *sets, window, symmetric, pairs)
        return PairTable(pairs, owner, geometry.size)

    def generate(self, geometry: Geometry, output_shape: Shape | None) -> Sites:
        box, window = (
            self.box.reached_by(geometry, output_shape).check(),
            _window(geometry, geometry.kind == "transposed"),
        )
        handle = abi.Handle("sg_sites_reach", "sg_sites_free", _coords(self.coords), window, _box(box))
        coords = self.coords.new_empty(check_rows(_count(handle)), self.coords.shape[1], dtype=torch.int64)
        abi.call("sg_sites_coords", handle.pointer, coords)
        return NativeSites(coords.to(box.dtype(self.coords.dtype)), box, handle)


def _indexed(coords: Tensor, box: Box) -> abi.Handle:
    return abi.Handle("sg_sites_index", "sg_sites_free", _coords(coords), _box(box))


def _count(handle: abi.Handle) -> int:
    library: Any = abi.library()
    return library.sg_sites_count(handle.pointer)


def _coords(coords: Tensor) -> abi.Coords:
    assert coords.is_contiguous(), "the engine owns its coordinates"
    return abi.Coords(coords.data_ptr(), len(coords), coords.shape[1] - 1, coords.dtype == torch.int64)


def _box(box: Box) -> abi.Box:
    # A box with no cells is not checked, so its other bounds could be anything.
    return abi.Box(box.low, box.extents) if box.cells else abi.Box()


def _window(geometry: Geometry, toward_fine: bool) -> abi.Window:
    return abi.Window(geometry.size, geometry.stride, geometry.padding, geometry.dilation, toward_fine)
