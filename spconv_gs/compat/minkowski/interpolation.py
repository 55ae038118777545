"""Multilinear interpolation, in which an absent voxel counts as zeros."""

import itertools

import torch
from torch import Tensor

from spconv_gs import matching
from spconv_gs.compat.minkowski.coordinates import Voxels, check_coordinates, in_units
from spconv_gs.compat.minkowski.quantization import weighted_sums
from spconv_gs.tensor import checked_features


def corners_of(positions: Tensor, stride: tuple[int, ...]) -> Tensor:
    """The coordinates of the voxels around each position, [2^D, n, 1 + D], with the last axis fastest."""
    samples, *axes = in_units(positions, stride).unbind(1)
    lowest = torch.stack([samples, *axes[::-1]], 1)
    steps = lowest.new_tensor([(0, *corner) for corner in itertools.product((0, 1), repeat=len(stride))])
    return (lowest + steps[:, None]) * lowest.new_tensor((1, *stride))


def corner_pairs(voxels: Voxels, positions: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """For each corner that exists: its row, the position's row, and its weight. Positions get no gradient."""
    check_coordinates(positions, len(voxels.stride))
    if positions.device != voxels.grid.device:
        raise ValueError(f"the positions are on device {positions.device} but the voxels are on {voxels.grid.device}")
    if not any(voxels.stride):
        raise ValueError("interpolation needs a tensor stride, and that of a global pool's result is 0")
    positions = positions.detach().to(torch.promote_types(positions.dtype, torch.float32))
    corners = corners_of(positions, voxels.stride)
    weights = (1 - (positions - corners)[..., 1:].abs() / positions.new_tensor(voxels.stride)).prod(2)
    rows = matching.rows_in(voxels.grid, in_units(corners.flatten(0, 1), voxels.unit))
    found = (rows >= 0).nonzero()[:, 0]
    return rows[found].int(), (found % max(positions.shape[0], 1)).int(), weights.flatten()[found]


def interpolated(features: Tensor, voxels: Voxels, positions: Tensor) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    """The features at the positions, and then the pairs and weights that gave them."""
    pairs = corner_pairs(voxels, positions)
    return weighted_sums(checked_features(features, voxels.grid), *pairs, positions.shape[0]), *pairs
