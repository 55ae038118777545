"""FlexGEMM's reading of voxels at points."""

from typing import Any

import torch
from torch import Tensor

from kernel_maps.segments import accumulator_dtype
from spconv_gs import matching
from spconv_gs.compat.flex_gemm.cache import bounds_of, voxels_at
from spconv_gs.grid import Grid
from spconv_gs.tensor import checked_features

__all__ = ["grid_sample_3d", "set_hashmap_ratio"]

HASHMAP_RATIO = 2.0


def set_hashmap_ratio(ratio: float) -> None:
    global HASHMAP_RATIO
    HASHMAP_RATIO = ratio


def grid_sample_3d(feats: Tensor, coords: Tensor, shape: Any, grid: Tensor, mode: str = "trilinear") -> Tensor:
    """Features [B, L, C] at the points `grid` [B, L, 3], in voxels, whose centres lie at halves.

    "trilinear" scales the weights of the occupied corners to add up to 1. A point that meets no voxel gets zeros.
    Only `feats` gets a gradient.
    """
    if mode not in ("nearest", "trilinear"):
        raise ValueError(f"mode must be 'nearest' or 'trilinear', got {mode!r}")
    if grid.ndim != 3 or grid.shape[2] != 3:
        raise ValueError(f"grid must be [samples, points, 3], got shape {tuple(grid.shape)}")
    voxels = voxels_at(coords).grid(*bounds_of(shape))
    checked_features(feats, voxels)
    if mode == "trilinear" and not feats.is_floating_point():
        raise TypeError(f"cannot blend {feats.dtype} features: convert them, or pass mode='nearest'")
    points = grid.detach().to(torch.promote_types(grid.dtype, torch.float32)).nan_to_num(-2)
    if mode == "nearest":
        # Toward zero, so that a point just below the grid reads its first voxel.
        sampled = _rows(feats, _rows_from(voxels, points.trunc(), 1)[0])
    else:
        sampled = _blended(feats, voxels, points - 0.5)
    return sampled.unflatten(0, grid.shape[:2])


def _blended(feats: Tensor, voxels: Grid, points: Tensor) -> Tensor:
    rows = _rows_from(voxels, points.floor(), 2)
    fractions = (points - points.floor()).flatten(0, 1).T
    x, y, z = torch.stack([1 - fractions, fractions], 1)
    weights = (x[:, None, None] * y[:, None] * z).flatten(0, 2) * (rows >= 0)
    weights = (weights / weights.sum(0).clamp(min=1e-12)).to(accumulator_dtype(feats.dtype))
    wide = feats.to(weights.dtype)
    total = _rows(wide, rows[0]) * weights[0, :, None]
    for corner in range(1, 8):
        total = total + _rows(wide, rows[corner]) * weights[corner, :, None]
    return total.to(feats.dtype)


def _rows_from(voxels: Grid, corners: Tensor, size: int) -> Tensor:
    """[size^3, B * L]: the rows in the cube that starts at each of `corners` [B, L, 3], or -1."""
    # Outside the grid all are alike, and the box around them stays small.
    inside = [corners[..., axis].clamp(-2, extent).int() for axis, extent in enumerate(voxels.shape or ())]
    samples = torch.arange(corners.shape[0], dtype=torch.int32, device=corners.device)[:, None].expand_as(inside[0])
    queries = Grid.from_coords(torch.stack([samples, *inside], 2).flatten(0, 1), None, None)
    return matching.rows_around(voxels, queries, size)


def _rows(feats: Tensor, rows: Tensor) -> Tensor:
    if feats.shape[0] == 0:
        return matching.rows_or_zeros(feats, rows)
    # Most of an image is background. If all of that read one row, a GPU would sum its gradient in one thread.
    spread = torch.arange(rows.shape[0], device=rows.device) % feats.shape[0]
    return matching.selected(feats, rows.where(rows >= 0, spread)).masked_fill((rows < 0)[:, None], 0)
