"""What the network is told about each point. None of it depends on where the cloud lies or how it is turned."""

import numpy as np
import torch
from torch import Tensor

import kernel_maps
import spconv_gs as sg
from segmenter.blocks import Columns, with_progress
from segmenter.files import Cloud

# In voxels: from kerbs and shrubs up to the ground beside a large roof. The largest is one column.
_FLOOR_CELLS = (1, 4, 16)
CHANNELS = 3 + len(_FLOOR_CELLS)
INTENSITY, RETURNS, HEIGHTS = 0, slice(1, 3), slice(3, None)


def describe(cloud: Cloud, voxel_size: float, block_points: int = 1 << 20) -> tuple[Tensor, Tensor, np.ndarray]:
    """The finite points, their features, and which of the cloud's points they are."""
    finite = np.isfinite(cloud.xyz).all(1)
    kept = slice(None) if finite.all() else finite
    xyz = torch.from_numpy(cloud.xyz[kept])
    described = torch.empty(len(xyz), CHANNELS)
    if not len(xyz):
        return xyz, described, finite
    intensity = np.nan_to_num(cloud.intensity[kept].astype(np.float64), copy=False, posinf=0).clip(min=0)
    # Scanners store intensity on any scale.
    described[:, INTENSITY] = torch.from_numpy(np.log1p(intensity / (intensity.mean() or 1)))
    returns = [cloud.returns[kept] > 1, cloud.return_number[kept] < cloud.returns[kept]]
    described[:, RETURNS] = torch.from_numpy(np.stack(returns, 1))
    columns = Columns.of_points(xyz.numpy(), voxel_size)
    for block in with_progress(columns.split(1, block_points), "describe"):
        core = columns.rows(block.core)
        near = xyz[np.r_[core, columns.rows(block.halo)]]
        heights = torch.stack([_height_above_floor(near, cell * voxel_size)[: len(core)] for cell in _FLOOR_CELLS], 1)
        described[core, HEIGHTS] = ((heights * 4 / voxel_size).log1p() / 2).float()
    return xyz, described, finite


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
