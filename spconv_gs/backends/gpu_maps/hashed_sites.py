"""Neighbour search through hash tables. A grid and the halvings predicted for it share one read-back."""

from typing import NamedTuple

from torch import Tensor

from kernel_maps.box import Box
from kernel_maps.geometry import Geometry, Shape
from kernel_maps.sites import Sites, check_rows
from kernel_maps.streams import StreamOrder
from kernel_maps.table import Table
from kernel_maps.taps import boxes_of
from spconv_gs.backends.base import MapProblem
from spconv_gs.backends.gpu_maps.levels import Levels, candidates_of, expect_index, expect_search, expect_sites
from spconv_gs.backends.gpu_maps.map_history import (
    MOST_HALVINGS,
    NOTHING,
    MapPrediction,
    Search,
    Usage,
    halving,
    predict,
)
from spconv_gs.backends.gpu_maps.tiles import TableBatch

# Beyond this, launches cost little beside the work, and a table of full size for every level costs much.
_MOST_ROWS_PREDICTED = 2**20


def expect_map(problem: MapProblem) -> None:
    device, dtype, geometry, reverse, generates = problem
    expect_index(device, len(geometry.size), dtype)
    if generates is not None and generates.taps is None:
        expect_sites(device, generates, dtype)
    if not (reverse and geometry.kind == "submanifold" and geometry.is_symmetric):
        for box in boxes_of(geometry):
            expect_search(device, box, reverse == (geometry.kind == "transposed"), dtype)


class Pyramid:
    """Finished levels, and the tables that were built for several of them at once."""

    def __init__(
        self, levels: Levels, boxes: list[Box], has_duplicates: bool, prediction: MapPrediction = NOTHING
    ) -> None:
        self.levels, self.boxes, self.has_duplicates, self._prediction = levels, boxes, has_duplicates, prediction
        self._batches: dict[Search, tuple[TableBatch, range]] = {}

    def shared_table(self, search: Search, level: int, rows: int) -> Table | None:
        found = self._batches.get(search)
        if found is None:
            geometry, toward_fine, step = search
            levels, predicted = self.levels, self._prediction.levels(search)
            # Tables that touch duplicates are edited after the search, so they stay apart.
            first = max((predicted & -predicted).bit_length() - 1, self.has_duplicates + (step < 0))
            span = range(first, min(predicted.bit_length(), levels.levels - (step > 0)))
            if level not in span:
                return None
            queries = levels.coords[first : span.stop]
            window = geometry, toward_fine, geometry.size, not step
            batch = levels.search(first + step, queries, levels.headers, first, *window)
            found = self._batches[search] = batch, span
        batch, span = found
        return batch.table(level - span.start, rows) if level in span else None


class Descent(NamedTuple):
    """Where sites stand among the halvings of a given grid, whose record is `usage`."""

    usage: Usage
    depth: int
    shape: Shape | None

    def halved(self) -> "Descent":
        return Descent(self.usage, self.depth + 1, self.shape and tuple(size // 2 for size in self.shape))


class HashedSites(Sites):
    """One level of a pyramid."""

    def __init__(self, pyramid: Pyramid, level: int, streams: StreamOrder, descent: Descent) -> None:
        super().__init__(
            pyramid.levels.coords[level], pyramid.boxes[level], pyramid.has_duplicates and not level, streams
        )
        self.pyramid, self.level, self._descent = pyramid, level, descent
        self._usage, self._depth, _ = descent

    @classmethod
    def index(cls, coords: Tensor, shape: Shape | None, batch_size: int | None) -> Sites:
        (rows, columns), device = coords.shape, coords.device
        streams = StreamOrder(device)
        prediction, usage = predict((device, columns))
        if prediction is NOTHING:
            expect_index(device, columns - 1, coords.dtype)
        halvings = min(prediction.halvings, MOST_HALVINGS) if 0 < rows <= _MOST_ROWS_PREDICTED else 0
        levels = Levels(1 + halvings, rows, columns, device)
        levels.reset(rows, None if rows else Box.around(coords), shape)
        slots = levels.index(coords)
        totals = levels.count(slots) if halvings else None
        headers = levels.read()
        headers[0].box.check(shape, batch_size)
        if totals is not None:
            levels.number(slots, totals, [header.rows for header in headers[1:]], coords.dtype)
        pyramid = Pyramid(levels, [header.box for header in headers], bool(headers[0].repeats), prediction)
        return cls(pyramid, 0, streams, Descent(usage, 0, shape))

    def search(self, queries: Sites, geometry: Geometry, toward_fine: bool) -> Table:
        # A shared table lasts as long as the pyramid, and a kernel with chosen taps keeps only a part of its own.
        if (
            geometry.taps is None
            and isinstance(queries, HashedSites)
            and queries._usage is self._usage
            and abs(step := self._depth - queries._depth) <= 1
        ):
            search = (geometry, toward_fine, step)
            self._usage.note(search, queries._depth)
            if queries.pyramid is self.pyramid and (
                table := self.pyramid.shared_table(search, queries.level, queries.rows)
            ):
                return table
        return self._search_alone(queries, geometry, toward_fine, geometry.size)

    def windows_around(self, queries: Sites, geometry: Geometry) -> Table:
        return self._search_alone(queries, geometry, False, geometry.windows_per_site)

    def _search_alone(self, queries: Sites, geometry: Geometry, toward_fine: bool, taps: Shape) -> Table:
        levels = self.pyramid.levels
        if isinstance(queries, HashedSites):
            headers, level = queries.pyramid.levels.headers, queries.level
        else:
            headers, level = levels.headers.new_full((1,), queries.rows), 0
        itself = queries is self and not self.has_duplicates
        batch = levels.search(self.level, [queries.coords], headers, level, geometry, toward_fine, taps, itself)
        return batch.table(0, queries.rows)

    def generate(self, geometry: Geometry, output_shape: Shape | None) -> Sites:
        descent = self._descent.halved()
        # A layer that floors may have the sites of a halving within another shape.
        if geometry != halving(len(geometry.size)) or output_shape != descent.shape:
            descent = Descent(Usage(), 0, output_shape)
        else:
            self._usage.halvings = max(self._usage.halvings, descent.depth)
            if self.level + 1 < self.pyramid.levels.levels:
                return HashedSites(self.pyramid, self.level + 1, self.streams, descent)
        return HashedSites(self._reached(geometry, output_shape), 0, self.streams, descent)

    def _reached(self, geometry: Geometry, output_shape: Shape | None) -> Pyramid:
        box, source = self.box.reached_by(geometry, output_shape).check(), self.pyramid.levels
        candidates = candidates_of(self.rows, geometry)
        sizes = [most := min(candidates, box.cells)]
        # Overlapping windows on a surface reach the same sites many times over, so a smaller table is tried first.
        if geometry.kind == "regular" and (usual := max(candidates // 4, 2 * self.rows)) < most:
            sizes.insert(0, usual)
        for size in sizes:
            levels = Levels(1, size, source.columns, self.coords.device)
            levels.reset(0, box, None)
            slots = levels.fill(source, self.level, geometry, size < most)
            totals = levels.count(slots)
            if levels.holds(header := levels.read()[0]):
                break
        levels.number(slots, totals, [check_rows(header.rows)], box.dtype(self.coords.dtype))
        return Pyramid(levels, [box], False)
