"""Neighbour search in plain torch, by binary search over sorted keys."""

import itertools
from collections.abc import Iterator

import torch
from torch import Tensor

from kernel_maps.box import Box
from kernel_maps.geometry import Geometry, Shape
from kernel_maps.segments import group_by_first_appearance
from kernel_maps.sites import Sites, check_rows
from kernel_maps.streams import StreamOrder
from kernel_maps.table import Table


def _window_keys(coords: Tensor, geometry: Geometry, toward_fine: bool, box: Box) -> Iterator[Tensor]:
    """Keys in `box` of each row's window, or -1, as [last axis's taps, rows] for one line after another."""
    columns = coords.long().T
    terms = []
    for column, (low, extent, pitch) in enumerate(zip(box.low, box.extents, box.pitches, strict=True)):
        site, exists = columns[column, None], None
        if column:
            axis = column - 1
            stride = geometry.stride[axis]
            taps = torch.arange(geometry.size[axis], device=coords.device)[:, None]
            shift = taps * geometry.dilation[axis] - geometry.padding[axis]
            if toward_fine:
                site = site * stride + shift
            else:
                site, exists = (site - shift) // stride, (site - shift) % stride == 0
        inside = (site >= low) & (site < low + extent)
        terms.append(((site - low) * pitch, inside if exists is None else inside & exists))
    for line in itertools.product(*(zip(*term, strict=True) for term in terms[:-1])):
        start, valid = line[0]
        for key, inside in line[1:]:
            start, valid = start + key, valid & inside
        yield torch.where(valid & terms[-1][1], start + terms[-1][0], -1)


class SortedSites(Sites):
    def __init__(self, coords: Tensor, box: Box, streams: StreamOrder) -> None:
        self._keys, rows = box.keys(coords).sort(stable=True)
        self._rows = rows.int()
        super().__init__(coords, box, bool((self._keys[1:] == self._keys[:-1]).any()), streams)

    @classmethod
    def index(cls, coords: Tensor, shape: Shape | None, batch_size: int | None) -> Sites:
        return cls(coords, Box.around(coords).check(shape, batch_size), StreamOrder(coords.device))

    def search(self, queries: Sites, geometry: Geometry, toward_fine: bool) -> Table:
        table = Table.blank(geometry, queries.rows, self.coords.device)
        if self.rows and queries.rows:
            lines = table.entries[:, : queries.rows].split(geometry.size[-1])
            for line, keys in zip(lines, _window_keys(queries.coords, geometry, toward_fine, self.box), strict=True):
                at = torch.searchsorted(self._keys, keys).clamp_(max=self.rows - 1)
                line.copy_(torch.where(self._keys.take(at) == keys, self._rows.take(at), -1))
        return table

    def generate(self, geometry: Geometry, output_shape: Shape | None) -> Sites:
        found, box = self.coords[:0], self.box.reached_by(geometry, output_shape).check()
        if self.rows and box.cells:
            keys = torch.cat(list(_window_keys(self.coords, geometry, geometry.kind == "transposed", box))).T
            keys = keys[keys >= 0]
            found = box.coords(keys[group_by_first_appearance(keys)[0]])
        check_rows(len(found))
        return SortedSites(found.to(box.dtype(self.coords.dtype)), box, self.streams)
