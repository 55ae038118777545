"""The table of a kernel that is not a box, from searches of boxes. A cross takes one line for each axis."""

import functools
import math

import torch

from kernel_maps.geometry import Geometry, Shape, offset_of
from kernel_maps.sites import Sites
from kernel_maps.table import Table


def search(sources: Sites, targets: Sites, geometry: Geometry, toward_fine: bool) -> Table:
    """As `Sites.search`, for any kernel."""
    if geometry.taps is None:
        return sources.search(targets, geometry, toward_fine)
    boxes, places = _cover(geometry)
    entries = [sources.search(targets, box, toward_fine).entries for box in boxes]
    # Indexing would copy the offsets to the device, which a CUDA graph cannot hold.
    return Table(torch.stack([entries[box][offset] for box, offset in places]), targets.rows, geometry.kernel_shape)


def boxes_of(geometry: Geometry) -> list[Geometry]:
    """Those that `search` asks its sites for."""
    return [geometry] if geometry.taps is None else _cover(geometry)[0]


@functools.cache
def _cover(geometry: Geometry) -> tuple[list[Geometry], list[tuple[int, int]]]:
    """Boxes that hold all the taps, and each tap's box and offset there.

    Each spans the window on some axes, and has only one position on the others.
    """
    size, positions, axes = geometry.size, geometry.positions, range(len(geometry.size))
    # The centre, unless that would take a negative padding, for which no search is built.
    fixed = [min((size[axis] - 1) // 2, geometry.padding[axis] // geometry.dilation[axis]) for axis in axes]
    needs = [frozenset(axis for axis in axes if tap[axis] != fixed[axis]) for tap in positions]
    spans = [span for span in dict.fromkeys(needs) if not any(span < other for other in set(needs))]
    if sum(math.prod(size[axis] for axis in span) for span in spans) >= math.prod(size):
        spans = [frozenset(axes)]
    homes = [next(box for box, span in enumerate(spans) if need <= span) for need in needs]
    boxes, offsets = [], dict[Shape, int]()
    for box, span in enumerate(spans):
        corner = [0 if axis in span else fixed[axis] for axis in axes]
        part = tuple(size[axis] if axis in span else 1 for axis in axes)
        padding = tuple(geometry.padding[axis] - corner[axis] * geometry.dilation[axis] for axis in axes)
        own = {
            tap: offset_of([tap[axis] - corner[axis] for axis in axes], part)
            for tap, home in zip(positions, homes, strict=True)
            if home == box
        }
        boxes.append(geometry._replace(size=part, padding=padding, taps=tuple(own.values())))
        offsets |= own
    return boxes, [(home, offsets[tap]) for tap, home in zip(positions, homes, strict=True)]
