"""The map of a layer of size 1, which needs no coordinates."""

import functools

import torch

from kernel_maps.geometry import Geometry
from kernel_maps.map_tables import Gather, MapTables
from kernel_maps.streams import StreamOrder
from kernel_maps.table import Table, padded_rows


@functools.cache
def size_one(axes: int) -> Geometry:
    return Geometry.of("submanifold", axes, 1)


def identity_table(rows: int, device: torch.device) -> Table:
    entries = torch.arange(padded_rows(rows), dtype=torch.int32, device=device)
    entries[rows:].fill_(-1)
    return Table(entries[None], rows, (1,))


class RowMap(MapTables):
    """Each row reads itself, in both directions."""

    def __init__(self, rows: int, axes: int, device: torch.device) -> None:
        self.geometry, self._streams = size_one(axes), StreamOrder(device)
        self._gather = Gather(identity_table(rows, device))

    def gather(self, reverse: bool) -> Gather:
        self._streams.join()
        return self._gather
