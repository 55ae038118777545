"""A map that a graph has built with padding, for layers that run on the cloud's exact rows."""

import copy

from kernel_maps.geometry import Geometry
from kernel_maps.map_tables import Gather, MapTables
from kernel_maps.table import Table
from spconv_gs.backends.gpu_maps.tiles import BatchedTable


class BuiltMap(MapTables):
    """It shares the graph's memory. What a kernel derives from its tables stays with it, and so with one pass."""

    def __init__(
        self, geometry: Geometry, gathers: list[Gather], windows: list[Gather], inputs: int, outputs: int
    ) -> None:
        """Both lists hold the forward direction and then the reverse, or nothing."""
        self.geometry = geometry
        self._gathers, self._segments = (_cut(both, inputs, outputs) for both in (gathers, windows))

    def gather(self, reverse: bool) -> Gather:
        return self._gathers[reverse]

    def windows(self, reverse: bool) -> Gather:
        return self._segments[reverse]


def _cut(both: list[Gather], inputs: int, outputs: int) -> dict[bool, Gather]:
    if not both:
        return {}
    (forward, _, _), (reverse, mirrored, _) = both
    table = _with_rows(forward, outputs)
    return {False: Gather(table), True: Gather(table if reverse is forward else _with_rows(reverse, inputs), mirrored)}


def _with_rows(table: Table, rows: int) -> Table:
    # A later sort must not reach the graph's batch.
    unsorted = isinstance(table, BatchedTable) and table.batch.unsorted is not None
    cut = Table(table.entries, rows, table.kernel_size) if unsorted else copy.copy(table)
    cut.rows, cut.views = rows, copy.copy(table.views)
    return cut
