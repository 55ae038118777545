"""Both directions of one kernel map, each built when first needed."""

from typing import NamedTuple

import torch

from kernel_maps.geometry import Geometry, Shape
from kernel_maps.sites import Sites
from kernel_maps.table import Table
from kernel_maps.twins import Twins


class Gather(NamedTuple):
    """How each row of one side collects rows of the other."""

    table: Table
    # The table's offset k stands for the map's offset K - 1 - k.
    mirrored: bool = False
    # The table reads features that `twins.append_sums` has extended.
    twins: Twins | None = None


class MapTables:
    """Runs from inputs to outputs, or in reverse for the input gradient and the inverse layer."""

    def __init__(self, inputs: Sites, geometry: Geometry, shape: Shape | None) -> None:
        self.inputs = self.outputs = inputs
        self.geometry = geometry
        self.output_shape = geometry.output_shape(shape)
        if geometry.kind != "submanifold":
            self.outputs = inputs.generate(geometry, inputs.box.reached_by(geometry, self.output_shape).check())
        self._gathers: dict[bool, Gather] = {}

    def gather(self, reverse: bool) -> Gather:
        self.inputs.streams.join()
        found = self._gathers.get(reverse)
        if found is None:
            build = self._submanifold if self.geometry.kind == "submanifold" else self._resampling
            found = self._gathers[reverse] = build(reverse)
        return found

    def complete_table(self, reverse: bool) -> tuple[Table, bool]:
        """A table that lists every pair, duplicates included, and whether it runs against `reverse`."""
        direction = self.inputs.has_twins and self.geometry.kind != "submanifold"
        return self.gather(direction).table, direction != reverse

    def _resampling(self, reverse: bool) -> Gather:
        transposed = self.geometry.kind == "transposed"
        if reverse:
            return Gather(self.outputs.search(self.inputs, self.geometry, toward_fine=transposed))
        table = self.inputs.search(self.outputs, self.geometry, toward_fine=not transposed)
        if not self.inputs.has_twins:
            return Gather(table)
        self.inputs.twins.redirect(table)
        return Gather(table, twins=self.inputs.twins)

    def _submanifold(self, reverse: bool) -> Gather:
        sites = self.inputs
        if reverse and not sites.has_twins and all(size % 2 for size in self.geometry.size):
            return Gather(self.gather(False).table, mirrored=True)
        table = sites.search(sites, self.geometry, toward_fine=not reverse)
        if not sites.has_twins:
            return Gather(table)
        entries = table.entries[:, : sites.rows]
        if reverse:
            # Only a site's first row was read by its neighbours, and by every row of theirs.
            sites.twins.redirect(table)
            entries.masked_fill_(~sites.twins.is_first, -1)
        entries[self.geometry.centre] = torch.arange(sites.rows, device=entries.device)
        return Gather(table, twins=sites.twins if reverse else None)
