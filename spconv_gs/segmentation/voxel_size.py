"""Refusing a cloud that a voxel size cannot suit."""

import warnings
from pathlib import Path
from typing import NamedTuple

import numpy as np
from scipy.spatial import KDTree

from spconv_gs.segmentation import units
from spconv_gs.segmentation.files import Cloud
from spconv_gs.segmentation.network import Segmenter

_SAMPLE_POINTS = 4000
_FEWEST_POINTS = 20
_FEW_VOXELS, _CROWDED = 27, 500
# In voxels. A few scattered points, as over water, may lie further apart.
_WIDEST_GAP, _WIDEST_GAP_OF_FEW, _FEW_POINTS = 4, 40, 200


class VoxelSize(NamedTuple):
    metres: float
    # Model files before version 3 give their size in the training files' unit, and do not say which that was.
    has_unit: bool = True
    is_default: bool = False

    @classmethod
    def of_model(cls, model: Segmenter, model_units: str | None) -> "VoxelSize":
        if model_units and model.has_unit:
            raise ValueError("--model-units is for model files before version 3; this one's voxel size is in metres")
        if model_units:
            return cls(model.voxel_size * units.LENGTHS[model_units])
        return cls(model.voxel_size, model.has_unit, model.voxel_size == model.scheme.voxel_size)

    def check(self, path: Path, cloud: Cloud) -> None:
        if not (self.has_unit or cloud.units.are_metres):
            doubt = f"the model file does not say in which unit its voxel size of {self.metres:g} is"
            remedy = "give the unit of the files that it was trained on with --model-units"
            if not self.is_default:
                raise ValueError(f"{path} is not in metres, and {doubt}: {remedy}")
            warnings.warn(f"{doubt}. That is the default in metres, and is taken so; if not, {remedy}", stacklevel=1)
        finite = np.flatnonzero(np.isfinite(cloud.xyz).all(1))
        if len(finite) >= _FEWEST_POINTS:
            self._check_density(path, cloud, finite)

    def _check_density(self, path: Path, cloud: Cloud, finite: np.ndarray) -> None:
        xyz, size = cloud.xyz, self.metres
        sample = xyz[finite[:: len(finite) // _SAMPLE_POINTS + 1]]
        low, centre, high = np.percentile(sample[:, :2], [1, 50, 99], axis=0)
        # Thinning would part neighbours, so gaps are measured in one patch at full density.
        distances = np.hypot(xyz[finite, 0] - centre[0], xyz[finite, 1] - centre[1])
        patch = xyz[finite[distances.argpartition(min(_SAMPLE_POINTS, len(finite)) - 1)[:_SAMPLE_POINTS]]]
        filled, voxels = (np.unique(np.floor(points / size), axis=0) for points in (sample, patch))
        widest = _WIDEST_GAP if len(finite) >= _FEW_POINTS else _WIDEST_GAP_OF_FEW
        if (across := (high - low).max()) < size / 4:
            cause = f"too large for {path}, which is {across / size:.2g} voxels across"
        elif len(filled) <= min(_FEW_VOXELS, len(finite) / _CROWDED):
            cause = f"too large for {path}, whose {len(finite)} points fall into about {len(filled)} voxel(s)"
        elif len(voxels) >= _FEWEST_POINTS and (gap := _gap(voxels, np.inf)) > widest:
            cause = f"too small for {path}, where a voxel's nearest neighbour is {gap:.0f} voxels away"
        else:
            return
        advice = "If it is not in metres, give its units with --units"
        if not cloud.units.are_assumed:
            advice = "Check the units that its reference system or --units gives"
        if len(distinct := np.unique(patch, axis=0)) > 1:
            spacing = _gap(distinct, 2)
            advice += (
                f". If its points do lie {spacing:.3g} m apart, train with --voxel-size {float(f'{3 * spacing:.1g}'):g}"
            )
        raise ValueError(f"the voxel size of {size:g} m is {cause}. {advice}")


def _gap(points: np.ndarray, norm: float) -> float:
    """The median distance from a point to the nearest other."""
    return float(np.median(KDTree(points).query(points, [2], p=norm)[0]))
