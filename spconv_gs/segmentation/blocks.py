"""Cutting a cloud, in plan, into overlapping blocks of bounded size."""

from typing import NamedTuple

import numpy as np
from tqdm import tqdm

# The side of a column, in voxels: the network's stride, so that no voxel of any level straddles two columns.
COLUMN = 16


class Block(NamedTuple):
    # Indices of columns. Results are kept for the core; the halo only gives them their surroundings.
    core: np.ndarray
    halo: np.ndarray


class Columns:
    """Rows grouped by the column that they stand in. Empty columns cost nothing."""

    def __init__(self, voxels: np.ndarray) -> None:
        """`voxels` [rows, 2] holds each row's integer position in plan."""
        x, y = (axis // COLUMN for axis in voxels.T)
        x, y = x - x.min(), y - y.min()
        depth = int(y.max()) + 1
        keys = x.astype(np.int64) * depth + y
        self._order = keys.argsort(kind="stable")
        keys = keys[self._order]
        self._starts = np.flatnonzero(np.r_[True, keys[1:] != keys[:-1]])
        self._sizes = np.diff(self._starts, append=len(keys))
        self._places = np.stack(np.divmod(keys[self._starts], depth), 1)

    @classmethod
    def of_points(cls, xyz: np.ndarray, voxel_size: float) -> "Columns":
        voxels = xyz[:, :2] / voxel_size
        if max(-voxels.min(), voxels.max()) > 2**52 or np.ptp(voxels[:, 0]) * np.ptp(voxels[:, 1]) > 2**62:
            raise ValueError(
                f"its points span {np.ptp(xyz, axis=0).tolist()}, too many voxels of size {voxel_size:g}: remove stray "
                "points, or use larger voxels"
            )
        return cls(np.floor(voxels, out=voxels).astype(np.int64))

    def rows(self, columns: np.ndarray) -> np.ndarray:
        sizes = self._sizes[columns]
        ends = sizes.cumsum()
        return self._order[np.repeat(self._starts[columns] - (ends - sizes), sizes) + np.arange(sizes.sum())]

    def split(self, reach: int, budget: int) -> list[Block]:
        """Blocks of at most `budget` rows, counting a halo of `reach` columns.

        A block whose core is no wider than twice the reach stays whole, as halving it would repeat nearly all its work.
        """
        everything = np.arange(len(self._sizes))
        blocks, pending = [], [Block(everything, everything[:0])]
        while pending:
            core, halo = pending.pop()
            places = self._places[core]
            low, high = places.min(0), places.max(0)
            halo = halo[((self._places[halo] >= low - reach) & (self._places[halo] <= high + reach)).all(1)]
            if self._sizes[core].sum() + self._sizes[halo].sum() <= budget or (high - low).max() < max(2 * reach, 1):
                blocks.append(Block(core, halo))
                continue
            axis = (high - low).argmax()
            order = places[:, axis].argsort()
            weights = self._sizes[core[order]].cumsum()
            median = places[order[weights.searchsorted(weights[-1] / 2)], axis]
            first = places[:, axis] <= min(median, high[axis] - 1)
            pending += [Block(core[side], np.r_[halo, core[~side]]) for side in (~first, first)]
        return blocks


def with_progress(blocks: list[Block], stage: str) -> tqdm:
    return tqdm(blocks, desc=stage, unit="block", leave=False, disable=len(blocks) < 2)
