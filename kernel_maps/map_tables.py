"""Both directions of one kernel map, each built when first needed."""

import math
from typing import NamedTuple

from kernel_maps.duplicates import Duplicates
from kernel_maps.geometry import Geometry, Shape
from kernel_maps.sites import Sites
from kernel_maps.table import Table

# Where a row can have at most one in so many offsets, a pool is worth a table of its own.
_MOSTLY_EMPTY = 128


class Gather(NamedTuple):
    """How each row of one side collects rows of the other."""

    table: Table
    # The table's offset k stands for the map's offset K - 1 - k.
    mirrored: bool = False
    # The table reads features that `duplicates.append_sums` has extended.
    duplicates: Duplicates | None = None


class MapTables:
    """Runs from inputs to outputs, or in reverse for the input gradient and the inverse layer."""

    def __init__(self, inputs: Sites, outputs: Sites, geometry: Geometry) -> None:
        self.inputs, self.outputs, self.geometry = inputs, outputs, geometry
        self._gathers: dict[bool, Gather] = {}
        self._readers: Gather | None = None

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

    def windows(self, reverse: bool) -> Gather:
        """As `gather`, for a caller that treats all offsets alike. The table may then be far smaller."""
        if not (reverse and self.avoids_reverse_table()):
            return self.gather(reverse)
        table, _, duplicates = self.gather(False)
        if self._readers is None:
            self._readers = Gather(
                table.readers(self.inputs.rows, None if duplicates is None else duplicates.stand_ins)
            )
        return self._readers

    def avoids_reverse_table(self) -> bool:
        """Whether that table is yet to be built, and would be nearly all absent entries, as under a large stride."""
        kind, size, stride, _, dilation, *_ = self.geometry
        if kind != "regular" or self.geometry.offsets < _MOSTLY_EMPTY or True in self._gathers:
            return False
        # The taps of an axis that lead from one fine site to coarse ones lie `stride / gcd` apart.
        taps = math.prod(-(-k * math.gcd(s, d) // s) for k, s, d in zip(size, stride, dilation, strict=True))
        return self.geometry.offsets >= _MOSTLY_EMPTY * taps and not (
            self.inputs.lists_pairs or self.outputs.has_duplicates
        )

    def build_like(self, other: "MapTables") -> None:
        """Build now whatever another map has needed so far."""
        for reverse, gather in other._gathers.items():
            table = self.gather(reverse).table
            for arrange in gather.table.arrangers:
                arrange(table)

    def _resampling(self, reverse: bool) -> Gather:
        sources, targets = (self.outputs, self.inputs) if reverse else (self.inputs, self.outputs)
        table = sources.search(targets, self.geometry, toward_fine=reverse == (self.geometry.kind == "transposed"))
        if not sources.has_duplicates:
            return Gather(table)
        table.rewire(sources.duplicates.stand_ins)
        return Gather(table, duplicates=sources.duplicates)

    def _submanifold(self, reverse: bool) -> Gather:
        sites = self.inputs
        if reverse and not sites.has_duplicates and all(size % 2 for size in self.geometry.size):
            return Gather(self.gather(False).table, mirrored=True)
        table = sites.search(sites, self.geometry, toward_fine=not reverse)
        if not sites.has_duplicates:
            return Gather(table)
        if not reverse:
            table.rewire(None, own_offset=self.geometry.centre)
            return Gather(table)
        # Only a site's first row was read by its neighbours, and by every row of theirs.
        table.rewire(sites.duplicates.stand_ins, sites.duplicates.is_first, self.geometry.centre)
        return Gather(table, duplicates=sites.duplicates)
