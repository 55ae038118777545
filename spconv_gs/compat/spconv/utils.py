"""spconv's voxelisers for NumPy arrays."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch

from spconv_gs.compat.spconv.pytorch.utils import PointToVoxel

__all__ = [
    "Point2VoxelCPU1d",
    "Point2VoxelCPU2d",
    "Point2VoxelCPU3d",
    "Point2VoxelCPU4d",
    "VoxelGenerator",
    "VoxelGeneratorV2",
]


class TensorView:
    """The part of a `cumm.tensorview` array that callers use."""

    def __init__(self, array: np.ndarray) -> None:
        self._array = array
        self.shape = list(array.shape)

    def numpy(self) -> np.ndarray:
        return self._array.copy()

    def numpy_view(self) -> np.ndarray:
        return self._array


def _as_points(points: Any) -> torch.Tensor:
    array = points.numpy_view() if hasattr(points, "numpy_view") else np.asarray(points)
    return torch.from_numpy(np.require(array, array.dtype.newbyteorder("="), ["C", "W"]))


class _Point2VoxelCPU:
    def __init__(
        self,
        vsize_xyz: Sequence[float],
        coors_range_xyz: Sequence[float],
        num_point_features: int,
        max_num_voxels: int,
        max_num_points_per_voxel: int,
    ) -> None:
        self._voxeliser = PointToVoxel(
            vsize_xyz, coors_range_xyz, num_point_features, max_num_voxels, max_num_points_per_voxel
        )
        self.grid_size = self._voxeliser.grid_size

    def point_to_voxel(self, points: Any, clear_voxels: bool = True) -> tuple[TensorView, ...]:
        return tuple(TensorView(part.numpy()) for part in self._voxeliser(_as_points(points)))

    def point_to_voxel_empty_mean(self, points: Any, clear_voxels: bool = True) -> tuple[TensorView, ...]:
        return tuple(TensorView(part.numpy()) for part in self._voxeliser(_as_points(points), empty_mean=True))


class Point2VoxelCPU1d(_Point2VoxelCPU):
    pass


class Point2VoxelCPU2d(_Point2VoxelCPU):
    pass


class Point2VoxelCPU3d(_Point2VoxelCPU):
    pass


class Point2VoxelCPU4d(_Point2VoxelCPU):
    pass


class VoxelGenerator:
    """The voxeliser of spconv 1.x, which OpenPCDet tries first."""

    def __init__(
        self,
        voxel_size: Sequence[float],
        point_cloud_range: Sequence[float],
        max_num_points: int,
        max_voxels: int = 20000,
    ) -> None:
        self.voxel_size = np.asarray(voxel_size, np.float32)
        self.point_cloud_range = np.asarray(point_cloud_range, np.float32)
        self.max_num_points_per_voxel = max_num_points
        self._max_voxels = max_voxels
        self.grid_size = np.array(self._voxeliser(len(self.voxel_size), max_voxels).grid_size[::-1])

    def generate(self, points: np.ndarray, max_voxels: int | None = None) -> Any:
        voxeliser = self._voxeliser(points.shape[-1], max_voxels or self._max_voxels)
        return tuple(part.numpy() for part in voxeliser(_as_points(points)))

    def _voxeliser(self, features: int, max_voxels: int) -> PointToVoxel:
        size, bounds = self.voxel_size.tolist(), self.point_cloud_range.tolist()
        return PointToVoxel(size, bounds, features, max_voxels, self.max_num_points_per_voxel)


class VoxelGeneratorV2(VoxelGenerator):
    def generate(self, points: np.ndarray, max_voxels: int | None = None) -> Any:
        voxels, coordinates, counts = super().generate(points, max_voxels)
        return {"voxels": voxels, "coordinates": coordinates, "num_points_per_voxel": counts, "voxel_num": len(counts)}
