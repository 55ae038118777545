"""Neighbour search in plain torch, by binary search over sorted keys."""

import itertools
import math
from collections.abc import Iterator

import torch
from torch import Tensor

from kernel_maps.box import Box
from kernel_maps.geometry import Geometry, Shape
from kernel_maps.segments import group_by_first_appearance
from kernel_maps.sites import Sites, check_rows
from kernel_maps.streams import StreamOrder
from kernel_maps.table import ListedTable, Table


def _window_keys(coords: Tensor, geometry: Geometry, toward_fine: bool, box: Box) -> Iterator[tuple[Tensor, Tensor]]:
    """For one line of the window after another: the rows for which it meets `box`, and their keys there.

    The keys are [last axis's taps, those rows], and -1 outside the box.
    """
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
        rows = valid.nonzero()[:, 0]
        last_key, inside = (term.index_select(1, rows) for term in terms[-1])
        yield rows, torch.where(inside, start[rows] + last_key, -1)


class SortedSites(Sites):
    lists_pairs = True

    def __init__(self, coords: Tensor, box: Box, streams: StreamOrder) -> None:
        self._keys, self._rows = box.keys(coords).sort(stable=True)
        super().__init__(coords, box, bool((self._keys[1:] == self._keys[:-1]).any()), streams)

    @classmethod
    def index(cls, coords: Tensor, shape: Shape | None, batch_size: int | None) -> Sites:
        return cls(coords, Box.around(coords).check(shape, batch_size), StreamOrder(coords.device))

    def search(self, queries: Sites, geometry: Geometry, toward_fine: bool) -> Table:
        if not (self.rows and queries.rows):
            nothing = self._keys[:0]
            return ListedTable([(nothing, nothing)] * math.prod(geometry.size), queries.rows, geometry.size)
        pairs: list[tuple[Tensor, Tensor]] = []
        for rows, keys in _window_keys(queries.coords, geometry, toward_fine, self.box):
            at = torch.searchsorted(self._keys, keys).clamp_(max=self.rows - 1)
            found = self._keys.take(at) == keys
            counts, (taps, places) = found.sum(1).tolist(), found.nonzero(as_tuple=True)
            pairs += zip(self._rows[at[taps, places]].split(counts), rows[places].split(counts), strict=True)
        return ListedTable(pairs, queries.rows, geometry.size)

    def generate(self, geometry: Geometry, output_shape: Shape | None) -> Sites:
        found, box = self.coords[:0], self.box.reached_by(geometry, output_shape).check()
        if self.rows and box.cells:
            reached = []
            for rows, keys in _window_keys(self.coords, geometry, geometry.kind == "transposed", box):
                taps, places = (keys >= 0).nonzero(as_tuple=True)
                reached.append((rows[places], keys[taps, places]))
            rows, keys = map(torch.cat, zip(*reached, strict=True))
            keys = keys[rows.argsort(stable=True)]
            found = box.coords(keys[group_by_first_appearance(keys)[0]])
        check_rows(len(found))
        return SortedSites(found.to(box.dtype(self.coords.dtype)), box, self.streams)
