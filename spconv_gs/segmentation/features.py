"""What the network is told about each point. None of it depends on where the cloud lies or how it is turned."""

from collections.abc import Mapping
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from spconv_gs.segmentation import floor
from spconv_gs.segmentation.blocks import Columns, with_progress
from spconv_gs.segmentation.files import COLOURS, Cloud

# A file may lack these two. Their channels come first in every model, and are zero if they are not chosen.
USUAL = ("intensity", "returns")
INTENSITY, RETURNS, HEIGHTS = 0, slice(1, 3), slice(3, 3 + len(floor.CELLS))
FIXED_CHANNELS = HEIGHTS.stop
_MOST_DEVIATIONS = 10


class Chosen(NamedTuple):
    names: tuple[str, ...] = USUAL
    # The mean and the standard deviation, over the training points, of each channel after the fixed ones.
    scales: Mapping[str, tuple[float, float]] = {}


def parse(text: str) -> tuple[str, ...]:
    """The names in a list such as "intensity,colour,nir"."""
    meanings = {"none": (), **dict.fromkeys(("colour", "color", "rgb"), COLOURS)}
    meanings |= {name: (name,) for name in (*USUAL, *COLOURS, "nir")}
    given = [name.strip() for name in text.split(",") if name.strip()]
    return tuple(dict.fromkeys(each for name in given for each in meanings.get(name.casefold(), (name,))))


def other_fields(names: tuple[str, ...]) -> tuple[str, ...]:
    return tuple(name for name in names if name not in USUAL)


def describe(
    cloud: Cloud, voxel_size: float, block_points: int = 1 << 20, chosen: Chosen | None = None
) -> tuple[Tensor, Tensor, np.ndarray]:
    """The finite points, their features, and which of the cloud's points they are."""
    names, scales = chosen or Chosen()
    if set(cloud.channels) != set(scales):
        raise ValueError(f"its fields give the features {list(cloud.channels)}, and the model's are {list(scales)}")
    finite = np.isfinite(cloud.xyz).all(1)
    kept = slice(None) if finite.all() else finite
    xyz = cloud.xyz[kept]
    described = np.zeros((len(xyz), FIXED_CHANNELS + len(scales)), np.float32)
    if len(xyz):
        if "intensity" in names:
            described[:, INTENSITY] = _relative(cloud.intensity[kept])
        if "returns" in names:
            returns = cloud.returns[kept]
            described[:, RETURNS] = np.stack([returns > 1, cloud.return_number[kept] < returns], 1)
        for index, (name, (mean, deviation)) in enumerate(scales.items(), FIXED_CHANNELS):
            standard = np.nan_to_num((cloud.channels[name][kept].astype(np.float64) - mean) / deviation)
            described[:, index] = standard.clip(-_MOST_DEVIATIONS, _MOST_DEVIATIONS)
        columns, lifted = Columns.of_points(xyz, voxel_size), xyz.copy()
        for block in with_progress(columns.split(floor.REACH, block_points), "describe"):
            core = columns.rows(block.core)
            heights, lifts = floor.heights(xyz[np.r_[core, columns.rows(block.halo)]], voxel_size)
            described[core, HEIGHTS] = np.log1p(heights[: len(core)] * 4 / voxel_size) / 2
            lifted[core, 2] += lifts[: len(core)]
        xyz = lifted
    return torch.from_numpy(xyz), torch.from_numpy(described), finite


def _relative(intensity: np.ndarray) -> np.ndarray:
    """Scanners store intensity on any scale. Some count from -2048, or in negative decibels."""
    intensity = intensity.astype(np.float64)
    intensity -= intensity.min(initial=0, where=np.isfinite(intensity))
    np.nan_to_num(intensity, copy=False, posinf=0, neginf=0)
    return np.log1p(intensity / (intensity.mean() or 1))
