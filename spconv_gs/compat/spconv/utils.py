"""spconv's voxelisers for NumPy arrays."""

from collections.abc import Sequence
from contextlib import nullcontext
from typing import Any

import numpy as np
import torch
from torch.nn import functional

from spconv_gs.compat.spconv.pytorch.cppcore import TensorView, torch_tensor_to_tv
from spconv_gs.compat.spconv.pytorch.utils import PointToVoxel

__all__ = [
    "Point2VoxelCPU1d",
    "Point2VoxelCPU2d",
    "Point2VoxelCPU3d",
    "Point2VoxelCPU4d",
    "Point2VoxelGPU1d",
    "Point2VoxelGPU2d",
    "Point2VoxelGPU3d",
    "Point2VoxelGPU4d",
    "VoxelGenerator",
    "VoxelGeneratorV2",
    "nullcontext",
    "points_to_voxel",
]


def _as_points(points: Any) -> torch.Tensor:
    if isinstance(points, TensorView) and isinstance(points._array, torch.Tensor):
        return points._array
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


class _Point2VoxelGPU(_Point2VoxelCPU):
    def point_to_voxel_hash(
        self, points: Any, clear_voxels: bool = True, empty_mean: bool = False, stream_int: int = 0
    ) -> tuple[TensorView, ...]:
        """On the points' device and torch's stream. The arrays of cumm itself come through the host."""
        pc = _as_points(points if isinstance(points, TensorView) else points.cpu())
        self._voxeliser.device = pc.device
        return tuple(map(torch_tensor_to_tv, self._voxeliser(pc, empty_mean=empty_mean)))


class Point2VoxelGPU1d(_Point2VoxelGPU):
    pass


class Point2VoxelGPU2d(_Point2VoxelGPU):
    pass


class Point2VoxelGPU3d(_Point2VoxelGPU):
    pass


class Point2VoxelGPU4d(_Point2VoxelGPU):
    pass


def points_to_voxel(
    points: np.ndarray,
    voxel_size: Any,
    coors_range: Any,
    coor_to_voxelidx: Any = None,
    max_points: int = 35,
    max_voxels: int = 20000,
    full_mean: bool = False,
    block_filtering: bool = True,
    block_factor: int = 1,
    block_size: int = 8,
    height_threshold: float = 0.2,
    height_high_threshold: float = 3.0,
    pad_output: bool = False,
) -> dict[str, Any]:
    """The voxeliser of spconv 1.2. Its arrays have `max_voxels` rows, unless it filters without `pad_output`."""
    if full_mean and block_filtering:
        raise ValueError("full_mean needs block_filtering=False")
    blocks = (block_factor, block_size, height_threshold, height_high_threshold) if block_filtering else None
    voxeliser = PointToVoxel(voxel_size, coors_range, points.shape[-1], max_voxels, max_points)
    return _voxelised(voxeliser, points, full_mean, blocks, padded=pad_output or not block_filtering)


def _voxelised(voxeliser: PointToVoxel, points: Any, full_mean: bool, blocks: Any, padded: bool) -> dict[str, Any]:
    voxels, cells, counts = voxeliser(_as_points(points), empty_mean=full_mean)
    filled = torch.arange(voxels.shape[1]) < counts[:, None]
    kept = slice(None) if blocks is None else _of_middling_height(voxels[:, :, 2], filled, cells, voxeliser, *blocks)
    parts = (part[kept].numpy() for part in (voxels, cells, counts, filled[:, :, None].float()))
    result = dict(zip(("voxels", "coordinates", "num_points_per_voxel", "voxel_point_mask"), parts, strict=True))
    count = len(result["voxels"])
    if padded:
        spare = (0, voxeliser.max_num_voxels - count)
        result = {name: np.pad(part, [spare] + [(0, 0)] * (part.ndim - 1)) for name, part in result.items()}
    return result | {"voxel_num": count}


def _of_middling_height(
    heights: torch.Tensor,
    filled: torch.Tensor,
    cells: torch.Tensor,
    voxeliser: PointToVoxel,
    factor: int,
    size: int,
    least: float,
    most: float,
) -> torch.Tensor:
    """The voxels around which, over `size` by `size` blocks of `factor` columns, the points span such a height."""
    if voxeliser.ndim != 3 or min(factor, size) < 1 or any(count % factor for count in voxeliser.grid_size[1:]):
        raise ValueError(
            f"block_filtering needs three axes, a positive block_size and a block_factor that divides x and y, "
            f"got {size}, {factor} and a grid of {voxeliser.grid_size[::-1]}"
        )
    rows, columns = (count // factor for count in voxeliser.grid_size[1:])
    block = (cells[:, 1] // factor).long() * columns + cells[:, 2] // factor
    # The highest point, and the negative of the lowest.
    tops = torch.stack([heights, -heights]).masked_fill(~filled, -torch.inf).amax(2)
    plane = tops.new_full((2, rows * columns), -torch.inf).scatter_reduce(1, block.expand(2, -1), tops, "amax")
    plane = functional.pad(plane.view(2, rows, columns), (size // 2, (size - 1) // 2) * 2, value=-torch.inf)
    span = functional.max_pool2d(plane, size, 1).sum(0).flatten()[block]
    return (span > least) & (span < most)


class VoxelGenerator:
    """The voxeliser of spconv 1.x, which OpenPCDet tries first."""

    _full_mean = False
    _blocks: tuple[int, int, float, float] | None = None

    def __init__(
        self,
        voxel_size: Sequence[float],
        point_cloud_range: Sequence[float],
        max_num_points: int,
        max_voxels: int = 20000,
        full_mean: bool = False,
    ) -> None:
        self.voxel_size = np.asarray(voxel_size, np.float32)
        self.point_cloud_range = np.asarray(point_cloud_range, np.float32)
        self.max_num_points_per_voxel = max_num_points
        self._max_voxels, self._full_mean = max_voxels, full_mean
        self.grid_size = np.array(self._voxeliser(len(self.voxel_size), max_voxels).grid_size[::-1])

    def generate(self, points: np.ndarray, max_voxels: int | None = None) -> Any:
        return self._generated(points, max_voxels, padded=False)

    def generate_multi_gpu(self, points: np.ndarray, max_voxels: int | None = None) -> Any:
        """With `max_voxels` rows."""
        return self._generated(points, max_voxels, padded=True)

    def _generated(self, points: np.ndarray, max_voxels: int | None, padded: bool) -> Any:
        voxeliser = self._voxeliser(points.shape[-1], max_voxels or self._max_voxels)
        result = _voxelised(voxeliser, points, self._full_mean, self._blocks, padded)
        return result if isinstance(self, VoxelGeneratorV2) else tuple(result.values())[:3]

    def _voxeliser(self, features: int, max_voxels: int) -> PointToVoxel:
        size, bounds = self.voxel_size.tolist(), self.point_cloud_range.tolist()
        return PointToVoxel(size, bounds, features, max_voxels, self.max_num_points_per_voxel)


class VoxelGeneratorV2(VoxelGenerator):
    """Gives a dict, and can leave out flat ground and high walls."""

    def __init__(
        self,
        voxel_size: Sequence[float],
        point_cloud_range: Sequence[float],
        max_num_points: int,
        max_voxels: int = 20000,
        full_mean: bool = False,
        block_filtering: bool = False,
        block_factor: int = 8,
        block_size: int = 3,
        height_threshold: float = 0.1,
        height_high_threshold: float = 2.0,
    ) -> None:
        super().__init__(voxel_size, point_cloud_range, max_num_points, max_voxels, full_mean)
        self._blocks = (block_factor, block_size, height_threshold, height_high_threshold) if block_filtering else None
