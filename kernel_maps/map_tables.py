"""Both directions of one kernel map, each built when first needed."""

import math
from typing import NamedTuple

import torch

from kernel_maps.duplicates import Duplicates
from kernel_maps.geometry import Geometry, Shape
from kernel_maps.sites import Sites
from kernel_maps.table import SegmentTable, Table
from kernel_maps.taps import search

# Where an input can have at most one in so many offsets, a pool lists its pairs.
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
        self._segments: dict[bool, Gather] = {}

    @classmethod
    def generate(cls, inputs: Sites, geometry: Geometry, output_shape: Shape | None) -> "MapTables":
        """The map onto the outputs that the geometry itself gives."""
        if geometry.kind == "submanifold":
            return cls(inputs, inputs, geometry)
        return cls(inputs, inputs.reached(geometry, output_shape), geometry)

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
        """As `gather`, for a pool. It lists pairs where a table would be nearly empty, as under a large stride."""
        if reverse in self._gathers or not self._mostly_empty():
            return self.gather(reverse)
        self.inputs.streams.join()
        self.outputs.streams.join()
        if reverse not in self._segments:
            self._segments[reverse] = self._from_fine_side(reverse)
        return self._segments[reverse]

    def build_like(self, other: "MapTables") -> None:
        """Build now whatever another map has needed so far."""
        for reverse, gather in other._gathers.items():
            table = self.gather(reverse).table
            for arrange in gather.table.arrangers:
                arrange(table)
        for reverse in other._segments:
            self.windows(reverse)

    def _mostly_empty(self) -> bool:
        geometry, outputs = self.geometry, self.outputs
        if geometry.kind != "regular" or geometry.taps or geometry.offsets < _MOSTLY_EMPTY or outputs.lists_pairs:
            return False
        few = geometry.offsets >= _MOSTLY_EMPTY * math.prod(geometry.windows_per_site)
        return few and outputs.rows > 0 and not outputs.has_duplicates

    def _from_fine_side(self, reverse: bool) -> Gather:
        """Each input lies in few windows, and its offset in each follows from the coordinates."""
        inputs, outputs, (_, size, stride, padding, dilation, *_) = self.inputs, self.outputs, self.geometry
        windows = outputs.windows_around(inputs, self.geometry).entries[:, : inputs.rows]
        corners, offsets = outputs.coords[windows.clamp(0, outputs.rows - 1)], windows.new_zeros(())
        for axis in range(len(size)):
            shift = inputs.coords[:, axis + 1].long() + padding[axis] - corners[..., axis + 1].long() * stride[axis]
            offsets = offsets * size[axis] + shift // dilation[axis]
        rows = torch.arange(inputs.rows, dtype=torch.int32, device=windows.device)
        if reverse:
            return Gather(SegmentTable(offsets, windows, rows, inputs.rows, size))
        duplicates = inputs.duplicates if inputs.has_duplicates else None
        sources = rows if duplicates is None else duplicates.stand_ins.where(duplicates.is_first, -1)
        return Gather(SegmentTable(offsets, sources.expand_as(windows), windows, outputs.rows, size), False, duplicates)

    def _resampling(self, reverse: bool) -> Gather:
        sources, targets = (self.outputs, self.inputs) if reverse else (self.inputs, self.outputs)
        table = search(sources, targets, self.geometry, toward_fine=reverse == (self.geometry.kind == "transposed"))
        if not sources.has_duplicates:
            return Gather(table)
        table.rewire(sources.duplicates.stand_ins)
        return Gather(table, duplicates=sources.duplicates)

    def _submanifold(self, reverse: bool) -> Gather:
        sites = self.inputs
        if reverse and self.geometry.is_symmetric and (not sites.has_duplicates or self.geometry.offsets == 1):
            return Gather(self.gather(False).table, mirrored=True)
        table = search(sites, sites, self.geometry, toward_fine=not reverse)
        if not sites.has_duplicates:
            return Gather(table)
        if not reverse:
            table.rewire(None, own_offset=self.geometry.centre)
            return Gather(table)
        # Only a site's first row was read by its neighbours, and by every row of theirs.
        table.rewire(sites.duplicates.stand_ins, sites.duplicates.is_first, self.geometry.centre)
        return Gather(table, duplicates=sites.duplicates)
