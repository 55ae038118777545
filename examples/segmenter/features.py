"""What the network is told about each point. None of it depends on where the cloud lies or how it is turned."""

import numpy as np
import torch
from torch import Tensor

import kernel_maps
import spconv_gs as sg
from segmenter.files import Cloud

# In voxels: from kerbs and shrubs up to the ground beside a large roof.
_FLOOR_CELLS = (1, 4, 16)
CHANNELS = 3 + len(_FLOOR_CELLS)
INTENSITY = 0


def describe(cloud: Cloud, voxel_size: float) -> tuple[Tensor, Tensor, np.ndarray]:
    """The finite points, their features, and which of the cloud's points they are."""
    finite = np.isfinite(cloud.xyz).all(1)
    xyz = torch.from_numpy(cloud.xyz[finite])
    if not len(xyz):
        return xyz, torch.zeros(0, CHANNELS), finite
    intensity = np.nan_to_num(cloud.intensity[finite].astype(np.float64), posinf=0).clip(min=0)
    # Scanners store intensity on any scale.
    columns = [np.log1p(intensity / (intensity.mean() or 1)), cloud.returns[finite] > 1]
    columns.append(cloud.return_number[finite] < cloud.returns[finite])
    heights = [(_height_above_floor(xyz, cell * voxel_size) * 4 / voxel_size).log1p() / 2 for cell in _FLOOR_CELLS]
    return xyz, torch.stack([*(torch.from_numpy(column).double() for column in columns), *heights], 1).float(), finite


def _height_above_floor(xyz: Tensor, cell: float) -> Tensor:
    """Above the lowest point of the 3 x 3 cells around each point."""
    depth, inverse = sg.voxelize(xyz[:, :2], -xyz[:, 2:], cell, reduce="max")
    lowest = -depth.features[:, 0]
    floor = lowest.clone()
    neighbours = kernel_maps.build(depth.coords, 3, submanifold=True)
    for offset in range(neighbours.num_offsets):
        in_rows, out_rows = neighbours.pairs(offset)
        floor[out_rows] = torch.minimum(floor[out_rows], lowest[in_rows])
    return xyz[:, 2] - floor[inverse]
