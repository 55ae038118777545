"""A map that a graph has built with padding, for layers that run on the cloud's exact rows."""

import copy
import dataclasses
import functools

from kernel_maps.geometry import Geometry
from kernel_maps.map_tables import Gather
from kernel_maps.table import Table
from spconv_gs.backends import static
from spconv_gs.backends.gpu_maps.sorting import settle
from spconv_gs.backends.gpu_maps.tiles import BatchedTable, tiles_of
from spconv_gs.backends.jit.launch import NVIDIA


@dataclasses.dataclass(eq=False)
class Tables:
    """Each list holds the forward direction and then the reverse, or nothing."""

    gathers: list[Gather]
    windows: list[Gather]


class BuiltMap(static.BuiltMap):
    """What a kernel derives from its tables stays with it, and so with one cloud."""

    can_be_listed = NVIDIA

    def __init__(self, geometry: Geometry, memory: Tables, capacities: tuple[int, int], rows: tuple[int, int]) -> None:
        self.geometry, self.memory, self.capacities, self.rows = geometry, memory, capacities, rows

    def with_rows(self, inputs: int, outputs: int) -> "BuiltMap":
        return BuiltMap(self.geometry, self.memory, self.capacities, (inputs, outputs))

    def gather(self, reverse: bool) -> Gather:
        return self._convolved[reverse]

    def windows(self, reverse: bool) -> Gather:
        return self._pooled[reverse]

    @functools.cached_property
    def _convolved(self) -> tuple[Gather, Gather]:
        return _cut(self.memory.gathers, *self.rows)

    @functools.cached_property
    def _pooled(self) -> tuple[Gather, Gather]:
        return _cut(self.memory.windows, *self.rows)


def _cut(both: list[Gather], inputs: int, outputs: int) -> tuple[Gather, Gather]:
    (forward, _, _), (reverse, mirrored, _) = both
    table = _with_rows(forward, outputs)
    return Gather(table), Gather(table if reverse is forward else _with_rows(reverse, inputs), mirrored)


def _with_rows(table: Table, rows: int) -> Table:
    cut = copy.copy(table)
    cut.rows, cut.views = rows, copy.copy(table.views)
    # The sort of another table in its batch has sorted this one too.
    if isinstance(cut, BatchedTable) and cut.batch.is_sorted:
        tiles_of(cut)
    settle(cut)
    return cut
