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

    def __init__(self, inputs: Sites, outputs: Sites, geometry: Geometry) -> None:
        self.inputs, self.outputs, self.geometry = inputs, outputs, geometry
        self._gathers: dict[bool, Gather] = {}

    @classmethod
    def generate(cls, inputs: Sites, geometry: Geometry, output_shape: Shape | None) -> "MapTables":
        """The map onto the outputs that the geometry itself gives."""
        if geometry.kind == "submanifold":
            return cls(inputs, inputs, geometry)
        inputs.streams.join()
        return cls(inputs, inputs.generate(geometry.reach, output_shape), geometry)

    @classmethod
    def between(cls, inputs: Sites, outputs: Sites, geometry: Geometry) -> "MapTables":
        """The map onto chosen outputs."""
        coarse = inputs if geometry.kind == "transposed" else outputs
        coarse.box.reached_by(geometry._replace(kind="transposed"), None).check_coordinates()
        return cls(inputs, outputs, geometry)

    def gather(self, reverse: bool) -> Gather:
        streams = self.inputs.streams
        streams.join()
        if self.outputs.streams is not streams:
            self.outputs.streams.join()
        found = self._gathers.get(reverse)
        if found is None:
            build = self._submanifold if self.geometry.kind == "submanifold" else self._resampling
            found = self._gathers[reverse] = build(reverse)
        return found

    def build_like(self, other: "MapTables") -> None:
        """Build now whatever another map has needed so far."""
        for reverse, gather in other._gathers.items():
            table = self.gather(reverse).table
            for arrange in gather.table.arrangers:
                arrange(table)

    def _resampling(self, reverse: bool) -> Gather:
        sources, targets = (self.outputs, self.inputs) if reverse else (self.inputs, self.outputs)
        table = sources.search(targets, self.geometry, toward_fine=reverse == (self.geometry.kind == "transposed"))
        if not sources.has_twins:
            return Gather(table)
        sources.twins.redirect(table)
        return Gather(table, twins=sources.twins)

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
