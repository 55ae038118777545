"""Noticing a voxel size that cannot suit a cloud."""

import warnings
from pathlib import Path

import numpy as np
from scipy.spatial import KDTree

_PATCH_POINTS = 20_000
_FEWEST_POINTS = 20
_FEW_VOXELS = 27
_FEW_WITH_NEIGHBOURS = 0.2


def warn_if_wrong(path: Path, xyz: np.ndarray, voxel_size: float) -> None:
    finite = np.flatnonzero(np.isfinite(xyz).all(1))
    if len(finite) < _FEWEST_POINTS:
        return
    # Thinning would part neighbours, so they are counted in one patch at full density.
    centre = xyz[finite[len(finite) // 2]]
    distances = np.hypot(xyz[finite, 0] - centre[0], xyz[finite, 1] - centre[1])
    patch = xyz[finite[distances.argpartition(min(_PATCH_POINTS, len(finite)) - 1)[:_PATCH_POINTS]]]
    spread, voxels = (
        np.unique(np.floor(points / voxel_size), axis=0) for points in (xyz[finite[:: len(finite) // 2000 + 1]], patch)
    )
    if len(spread) <= min(_FEW_VOXELS, len(finite) / 10):
        cause = f"too large for {path}, whose points fall into about {len(spread)} voxel(s)"
    elif len(voxels) >= _FEWEST_POINTS and (share := (_gaps(voxels, np.inf) == 1).mean()) < _FEW_WITH_NEIGHBOURS:
        cause = f"too small for {path}, where only {share:.0%} of voxels have a neighbour"
    else:
        return
    distinct = np.unique(patch, axis=0)
    advice = ""
    if len(distinct) > 1:
        spacing = np.median(_gaps(distinct, 2))
        suggested = float(f"{3 * spacing:.1g}")
        advice = f". Its points lie {spacing:.3g} apart: check its units, or train with --voxel-size {suggested:g}"
    warnings.warn(f"the voxel size {voxel_size:g} is {cause}{advice}", stacklevel=2)


def _gaps(points: np.ndarray, norm: float) -> np.ndarray:
    """From each to the nearest other."""
    return KDTree(points).query(points, [2], p=norm)[0][:, 0]
