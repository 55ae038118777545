"""Augmented crops of the training files. Each depends on its seed, rank and step alone, so that a run can resume."""

import collections
import math
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np
import torch
from scipy.spatial import KDTree
from torch import Tensor

from spconv_gs.segmentation import features, files
from spconv_gs.segmentation.classes import IGNORED
from spconv_gs.segmentation.network import Segmenter
from spconv_gs.segmentation.survey import Surveyed

_CROPS_PER_STEP = 4
# Crops are planned this far ahead, and a file is read once for all of its crops among them.
_POINTS_AHEAD = 16_000_000
# Some crops lose their intensity or their return numbers, as many files have none.
_PRESENT, _HOW_OFTEN = ((1, 1), (1, 0), (0, 1), (0, 0)), (0.75, 0.1, 0.05, 0.1)


class Crop(NamedTuple):
    xyz: Tensor
    described: Tensor
    labels: Tensor


class _Tile:
    def __init__(self, cloud: files.Cloud, model: Segmenter) -> None:
        assert cloud.codes is not None
        xyz, described, finite = features.describe(cloud, model.voxel_size, chosen=model.chosen)
        self._points = Crop(xyz, described, torch.from_numpy(model.scheme.decode(cloud.codes[finite])))
        self._labelled = (self._points.labels != IGNORED).nonzero()[:, 0]
        self._tree = KDTree(xyz[:, :2].numpy(), leafsize=256, balanced_tree=False, compact_nodes=False)
        self._voxel_size = model.voxel_size

    def crop(self, points: int, seed: int) -> Crop:
        """The points nearest, in plan, to a random labelled one, which becomes the origin."""
        rng, (xyz, described, labels) = np.random.default_rng(seed), self._points
        centre = xyz[self._labelled[rng.integers(len(self._labelled))]]
        rows = np.sort(np.atleast_1d(self._tree.query(centre[:2].numpy(), min(points, len(xyz)))[1]))
        return _augment(Crop(xyz[rows] - centre, described[rows], labels[rows]), self._voxel_size, rng)


def batches(
    model: Segmenter, sources: Sequence[Surveyed], reader: files.Reader, steps: range, points: int, *seed: int
) -> Iterator[list[Crop]]:
    """The crops of each step. A file is drawn as often as its labelled points deserve."""
    weights = np.array([source.labelled(model.scheme) for source in sources], float)
    shares, size, ahead = weights / weights.sum(), -(-points // _CROPS_PER_STEP), max(_POINTS_AHEAD // points, 1)
    for start in range(0, len(steps), ahead):
        plans = [_plan(np.random.default_rng([*seed, step]), shares) for step in steps[start : start + ahead]]
        wanted = collections.defaultdict(list)
        for index, key in (draw for plan in plans for draw in plan):
            wanted[index].append(key)
        tiles: dict[int, _Tile] = {}
        cut: dict[int, Crop] = {}
        for plan in plans:
            for index, key in plan:
                if key not in cut and index not in tiles:
                    tiles[index] = _Tile(files.read(sources[index].path, labelled=True, reader=reader), model)
                    # Whichever is smaller stays in memory: the tile, or its crops.
                    if len(wanted[index]) * size < sources[index].points:
                        cut |= {each: tiles[index].crop(size, each) for each in wanted[index]}
                        del tiles[index]
            yield [cut.pop(key) if key in cut else tiles[index].crop(size, key) for index, key in plan]


def _plan(rng: np.random.Generator, shares: np.ndarray) -> list[tuple[int, int]]:
    """Each crop's file and seed."""
    indices, keys = rng.choice(len(shares), _CROPS_PER_STEP, p=shares), rng.integers(2**63, size=_CROPS_PER_STEP)
    return list(zip(indices.tolist(), keys.tolist(), strict=True))


def _augment(crop: Crop, voxel_size: float, rng: np.random.Generator) -> Crop:
    """Turn, mirror, scale and shift the crop, and vary its brightness."""
    xyz, described, labels = crop
    angle, sign = rng.uniform(0, math.tau), rng.choice([-1, 1])
    cos, sin = math.cos(angle), math.sin(angle)
    turn = xyz.new_tensor([[cos * sign, sin * sign, 0], [-sin, cos, 0], [0, 0, 1]]) * rng.uniform(0.85, 1.15)
    has_intensity, has_returns = _PRESENT[rng.choice(len(_PRESENT), p=_HOW_OFTEN)]
    described[:, features.INTENSITY] *= rng.uniform(0.8, 1.2) * has_intensity
    described[:, features.RETURNS] *= has_returns
    return Crop(xyz @ turn + torch.from_numpy(rng.uniform(0, 64 * voxel_size, 3)), described, labels)
