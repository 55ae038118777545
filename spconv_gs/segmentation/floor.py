"""Heights above the lowest points nearby, which low noise does not move."""

import itertools
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

# In voxels: from kerbs and shrubs up to the ground beside a large roof. The largest is one column.
CELLS = (1, 4, 16)
# In columns: one for the cells around a point, and two for those that tell whether their points are noise.
REACH = 3
_LAYERS_PER_VOXEL = 3
# A layer is noise if it holds, with the two that touch it, at most this share of the points around...
_NOISE_SHARE = 0.01
# ...or at most this many points, where there are enough around for so few to stand out...
_FEW, _POINTS_FOR_EACH = 3, 12
# ...and if it is among the lowest of them. Points on a steep slope are spread thin too, but have others below.
_LOWEST_SHARE = 0.1
_DEEP_VOXELS = 2
# Keeps a cell and a layer within one int64.
_HIGHEST_LAYER = 2**35


class _Grid(NamedTuple):
    # Each point's cell in plan, and the [9, cells] around each cell. An empty one has the number after the last.
    cells: np.ndarray
    around: np.ndarray


def heights(xyz: np.ndarray, voxel_size: float) -> tuple[np.ndarray, np.ndarray]:
    """Heights [points, cell sizes] above the lowest point that is no noise, in the 3 x 3 cells around each point.

    And how far to lift each point. One deep below its floor goes into the floor's voxels, or else the network would
    take a roof above it for foliage. It keeps its own heights, by which lone ground under a tree is still known.
    """
    z, (small, middle, large) = xyz[:, 2], _grids(np.floor(xyz[:, :2].T / voxel_size).astype(np.int64))
    layers = np.floor(z * (_LAYERS_PER_VOXEL / voxel_size)).clip(-_HIGHEST_LAYER, _HIGHEST_LAYER).astype(np.int64)
    layers -= layers.min() - 1
    # A clump of noise stands out only in large cells, and noise on a slope only in smaller ones.
    rows = _without_noise(_without_noise(np.arange(len(z)), layers, large), layers, middle)
    # Sparse ground under trees looks like noise in the smallest cells, so they do not speak for the others.
    floors = [_floor(z, _without_noise(rows, layers, small), small), _floor(z, rows, middle), _floor(z, rows, large)]
    above = z[:, None] - np.stack(floors, 1)
    return above.clip(min=0), np.where(above[:, 0] < -_DEEP_VOXELS * voxel_size, -above[:, 0], 0)


def _floor(z: np.ndarray, rows: np.ndarray, grid: _Grid) -> np.ndarray:
    """The lowest of `rows` around each point, or the point itself if there is none."""
    lowest = np.full(grid.around.shape[1] + 1, np.inf)
    np.minimum.at(lowest, grid.cells[rows], z[rows])
    floor = lowest[grid.around].min(0)[grid.cells]
    return np.where(floor < np.inf, floor, z)


def _grids(places: np.ndarray) -> Iterator[_Grid]:
    """One for each size of cell, from the points' [2, points] voxels in plan. Each groups the cells of the last."""
    cells = np.arange(places.shape[1])
    for finer, side in itertools.pairwise((1, *CELLS)):
        x, y = places // (side // finer)
        depth = np.ptp(y) + 2  # With an empty cell between two rows.
        keys, groups = np.unique((x - x.min()) * depth + (y - y.min()), return_inverse=True)
        wanted = keys + np.add.outer([-depth, 0, depth], [-1, 0, 1]).reshape(-1, 1)
        found = keys.searchsorted(wanted)
        places, cells = np.stack([keys // depth + x.min(), keys % depth + y.min()]), groups[cells]
        yield _Grid(cells, np.where(keys.take(found, mode="clip") == wanted, found, len(keys)))


def _without_noise(rows: np.ndarray, all_layers: np.ndarray, grid: _Grid) -> np.ndarray:
    """Each cell gives up its layers from the bottom, until one is no noise."""
    cells, layers, around = grid.cells[rows], all_layers[rows], grid.around
    count, depth = around.shape[1], layers.max(initial=0) + 3
    keys = np.sort(cells * depth + layers)
    starts = keys.searchsorted(np.arange(count + 2, dtype=np.int64) * depth)
    counts = np.diff(starts)[around]
    # At a cloud's edge some cells are empty, and a clump there is no less noise.
    totals, full_totals = counts.sum(0), counts.max(0) * len(around)
    most_near = np.maximum(np.minimum(totals / _POINTS_FOR_EACH, _FEW), full_totals * _NOISE_SHARE)
    most_so_far = np.maximum(totals * _LOWEST_SHARE, _FEW + 1)
    first, pending, next_keys = np.zeros(count, np.int64), np.arange(count, dtype=np.int64), starts[:count]
    while len(pending := pending[(has_more := next_keys < starts[pending + 1])]):
        layer, window = keys[next_keys[has_more]] % depth, around[:, pending]
        high = keys.searchsorted(window * depth + layer + 2).sum(0)
        is_noise = high - starts[window].sum(0) <= most_so_far[pending]
        # Few cells are left for the second search, which costs as much for each.
        low = keys.searchsorted(window[:, is_noise] * depth + layer[is_noise] - 1).sum(0)
        is_noise[is_noise] = high[is_noise] - low <= most_near[pending[is_noise]]
        pending = pending[is_noise]
        first[pending] = layer[is_noise] + 1
        next_keys = keys.searchsorted(pending * depth + first[pending])
    return rows[layers >= first[cells]]
