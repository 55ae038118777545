"""Sites in buffers of a fixed size, whose row counts stay on the device, so that a CUDA graph can build them.

Rows beyond a count are padding: no table points at them, and their own entries are empty.
"""

import functools
import operator

import torch
import triton
import triton.language as tl
from torch import Tensor

from kernel_maps.box import Box
from kernel_maps.geometry import MAX_DIMENSIONS, Geometry, Shape
from kernel_maps.streams import StreamOrder
from spconv_gs.backends.gpu_maps.hash_kernels import HEADER_WORDS, HIGH, LOW, ROWS, SHAPE
from spconv_gs.backends.gpu_maps.hashed_sites import Descent, HashedSites, Pyramid
from spconv_gs.backends.gpu_maps.levels import INSIDE_OUT, Levels, candidates_of, window_of
from spconv_gs.backends.gpu_maps.map_history import MapPrediction, Usage
from spconv_gs.backends.jit.launch import Launcher, kernel

rows_in = operator.itemgetter(ROWS.value)


class StaticMaps:
    """Numbered levels, with `rooms` rows each. The host describes a cloud, and reads what became of it afterwards."""

    def __init__(self, rooms: list[int], device: torch.device) -> None:
        self.rooms, self.device = rooms, device
        blank = [0, 0, *INSIDE_OUT, *[0] * MAX_DIMENSIONS]
        self._described, self._found = (
            torch.tensor([blank] * len(rooms), device="cpu", pin_memory=device.type == "cuda") for _ in range(2)
        )
        self._words = self._described.numpy()
        self._headers = torch.empty_like(self._described, device=device)
        self._usages: dict[int, Usage] = {}

    def describe_rows(self, level: int, rows: int) -> None:
        self._words[level, ROWS.value] = rows

    def describe_shape(self, level: int, shape: Shape) -> None:
        self._words[level, SHAPE.value : SHAPE.value + len(shape)] = shape

    def send(self) -> None:
        self._headers.copy_(self._described, non_blocking=True)

    def fetch(self) -> None:
        self._found.copy_(self._headers, non_blocking=True)

    def read(self) -> list[list[int]]:
        """The headers that `fetch` brought, once its stream has been waited for."""
        return self._found.tolist()

    def rows(self, level: int) -> Tensor:
        return self._headers[level, ROWS.value]

    def index(self, level: int, coords: Tensor, halvings: int, rows_of: int | None) -> list[HashedSites]:
        """The sites of `coords` and of their halvings, from `level` on. `rows_of` is a level with as many rows."""
        room, columns = coords.shape
        if rows_of is not None:
            torch.clamp(self.rows(rows_of), 1, room, out=self.rows(level))
        levels = self._empty_levels(level, 1 + halvings, room, columns)
        slots = levels.index(coords)
        if halvings:
            levels.number(slots, levels.count(slots), self.rooms[level + 1 : level + 1 + halvings], coords.dtype)
        return self._sites(level, levels)

    def generate(self, level: int, source: HashedSites, geometry: Geometry) -> HashedSites:
        finer = source.pyramid.levels
        levels = self._empty_levels(level, 1, candidates_of(source.rows, geometry), finer.columns)
        _box_reacher(geometry)(1, (finer.headers, levels.headers), source.level)
        slots = levels.fill(finer, source.level, geometry)
        levels.number(slots, levels.count(slots), [self.rooms[level]], source.coords.dtype)
        return self._sites(level, levels)[0]

    def _empty_levels(self, first: int, count: int, most_sites: int, columns: int) -> Levels:
        levels = Levels(count, most_sites, columns, self.device, self._headers[first : first + count])
        levels.empty()
        return levels

    def _sites(self, first: int, levels: Levels) -> list[HashedSites]:
        # Every pass asks for the same tables, so the one before is an exact prediction.
        before, usage = self._usages.get(first, Usage()), Usage()
        self._usages[first] = usage
        unknown = Box((0,) * levels.columns, (0,) * levels.columns)
        pyramid = Pyramid(levels, [unknown] * levels.levels, False, MapPrediction(before, before))
        streams = StreamOrder(torch.device("cpu"))  # The caller orders the streams.
        return [HashedSites(pyramid, depth, streams, Descent(usage, depth, None)) for depth in range(levels.levels)]


@functools.cache
def _box_reacher(geometry: Geometry) -> Launcher:
    window = window_of(geometry, geometry.size)
    return Launcher(_reach_box, 1, AXES=len(geometry.size), WINDOW=window, TOWARD_FINE=geometry.kind == "transposed")


@triton.jit
def _floor_div(number: tl.tensor, DIVISOR: tl.constexpr) -> tl.tensor:
    return tl.where(number >= 0, number, number - (DIVISOR - 1)) // DIVISOR


@kernel
def _reach_box(
    sources: tl.tensor,
    header: tl.tensor,
    source_level: tl.int32,
    AXES: tl.constexpr,
    WINDOW: tl.constexpr,
    TOWARD_FINE: tl.constexpr,
) -> None:
    """`Box.reached_by`, from header to header."""
    source = sources + source_level * HEADER_WORDS
    tl.store(header + LOW, tl.load(source + LOW))
    tl.store(header + HIGH, tl.load(source + HIGH))
    for axis in tl.static_range(AXES):
        low, high = tl.load(source + LOW + 1 + axis), tl.load(source + HIGH + 1 + axis)
        padding, span = WINDOW[6 * axis + 2], (WINDOW[6 * axis] - 1) * WINDOW[6 * axis + 3]
        if TOWARD_FINE:
            low, high = low * WINDOW[6 * axis + 1] - padding, high * WINDOW[6 * axis + 1] - padding + span
        else:
            low = -_floor_div(span - padding - low, WINDOW[6 * axis + 1])
            high = _floor_div(high + padding, WINDOW[6 * axis + 1])
        size = tl.load(header + SHAPE + axis)
        tl.store(header + LOW + 1 + axis, tl.where(size > 0, tl.maximum(low, 0), low))
        tl.store(header + HIGH + 1 + axis, tl.where(size > 0, tl.minimum(high, size - 1), high))
