"""A map that a graph has built with padding, for layers that train."""

import copy
import dataclasses
import functools

from torch import Tensor

from kernel_maps.geometry import Geometry
from kernel_maps.map_tables import Gather
from kernel_maps.table import Table
from spconv_gs.backends import static
from spconv_gs.backends.gpu_maps.sorting import settle
from spconv_gs.backends.gpu_maps.tiles import BatchedTable, tiles_of


@dataclasses.dataclass(eq=False)
class Tables:
    """Each list holds the forward direction and then the reverse, as far as they are needed."""

    geometry: Geometry
    gathers: list[Gather]
    windows: list[Gather]
    capacities: tuple[int, int]
    counted: tuple[Tensor, Tensor]


class BuiltMap(static.BuiltMap):
    """What a kernel derives from its tables stays with it, and so with one cloud."""

    def __init__(self, memory: Tables, rows: tuple[int, int]) -> None:
        self.memory, self.geometry, self.counted, self.rows = memory, memory.geometry, memory.counted, rows

    @property
    def pair_bytes(self) -> int:
        """For each entry a source, a target, and less than a byte of scratch."""
        table = self.memory.gathers[0].table
        return 9 * table.offsets * table.pitch

    def padded(self) -> "BuiltMap":
        return BuiltMap(self.memory, self.memory.capacities)

    def gather(self, reverse: bool) -> Gather:
        return self._convolved[reverse]

    def windows(self, reverse: bool) -> Gather:
        return self._pooled[reverse]

    @functools.cached_property
    def _convolved(self) -> list[Gather]:
        return _cut(self.memory.gathers, *self.rows)

    @functools.cached_property
    def _pooled(self) -> list[Gather]:
        return _cut(self.memory.windows, *self.rows)


def _cut(ways: list[Gather], inputs: int, outputs: int) -> list[Gather]:
    tables = {
        gather.table: _with_rows(gather.table, rows) for gather, rows in zip(ways, (outputs, inputs), strict=False)
    }
    return [gather._replace(table=tables[gather.table]) for gather in ways]


def _with_rows(table: Table, rows: int) -> Table:
    cut = copy.copy(table)
    cut.rows, cut.views = rows, copy.copy(table.views)
    # The sort of another table in its batch has sorted this one too.
    if isinstance(cut, BatchedTable) and cut.batch.is_sorted:
        tiles_of(cut)
    settle(cut)
    return cut
