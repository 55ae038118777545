"""spconv's voxeliser, which keeps the first points of each voxel."""

import math
from collections.abc import Sequence

import torch
from torch import Tensor

from kernel_maps.box import Box
from kernel_maps.geometry import MAX_DIMENSIONS, per_axis
from kernel_maps.segments import group_by_first_appearance, take_rows
from spconv_gs.voxelization import check_resolution

__all__ = ["PointToVoxel", "gather_features_by_pc_voxel_id"]


class PointToVoxel:
    """Takes xyz and returns zyx indices. It holds no buffers, so it can be shared, pickled and forked."""

    def __init__(
        self,
        vsize_xyz: Sequence[float],
        coors_range_xyz: Sequence[float],
        num_point_features: int,
        max_num_voxels: int,
        max_num_points_per_voxel: int,
        device: torch.device | str = "cpu",
    ) -> None:
        size, bounds = (torch.tensor([float(v) for v in values]).float() for values in (vsize_xyz, coors_range_xyz))
        self.ndim = len(size)
        if not 1 <= self.ndim <= MAX_DIMENSIONS or len(bounds) != 2 * self.ndim:
            raise ValueError(
                f"need 1 to {MAX_DIMENSIONS} voxel sizes and twice as many bounds, "
                f"got {size.tolist()} and {bounds.tolist()}"
            )
        low, high = bounds.chunk(2)
        cells = (high - low) / size
        if not bool(((size > 0) & (cells >= 0.5) & cells.isfinite()).all()):
            raise ValueError(f"voxels of size {size.tolist()} do not fit the range {bounds.tolist()}")
        self.device = torch.device(device)
        self.vsize = size.flip(0).tolist()
        self.coors_range = low.flip(0).tolist() + high.flip(0).tolist()
        self.grid_size = [math.floor(count + 0.5) for count in cells.flip(0).tolist()]
        if max(self.grid_size) >= 2**31:
            raise ValueError(
                f"voxels of size {size.tolist()} divide the range into {self.grid_size[::-1]} cells, more on an axis "
                "than int32 indices hold. Use a smaller range, or sg.voxelize, which needs none"
            )
        self._box = Box((0,) * self.ndim, tuple(count - 1 for count in self.grid_size)).check()
        (self.num_point_features,) = per_axis("num_point_features", num_point_features, 1, self.ndim)
        (self.max_num_voxels,) = per_axis("max_num_voxels", max_num_voxels, 1, 1)
        (self.max_num_points_per_voxel,) = per_axis("max_num_points_per_voxel", max_num_points_per_voxel, 1, 1)

    def __call__(self, pc: Tensor, clear_voxels: bool = True, empty_mean: bool = False) -> tuple[Tensor, ...]:
        return self.generate_voxel_with_id(pc, clear_voxels, empty_mean)[:3]

    @torch.no_grad()
    def generate_voxel_with_id(
        self, pc: Tensor, clear_voxels: bool = True, empty_mean: bool = False
    ) -> tuple[Tensor, Tensor, Tensor, Tensor]:
        """Each voxel's points, its index and its count, and each point's voxel or -1."""
        if pc.ndim != 2 or pc.shape[1] != self.num_point_features:
            raise ValueError(f"points must be [n, {self.num_point_features}], got shape {tuple(pc.shape)}")
        if pc.device.type != self.device.type:
            raise ValueError(f"the points are on device {pc.device} but the voxeliser was made for {self.device}")
        given, pc = pc, pc.float()
        # A float32 division, as trained models saw it: a reciprocal or float64 moves points on a boundary.
        shifted = pc[:, : self.ndim].flip(1) - pc.new_tensor(self.coors_range[: self.ndim])
        cells = (shifted / pc.new_tensor(self.vsize)).floor()
        inside = ((cells >= 0) & (cells < pc.new_tensor(self.grid_size))).all(1).nonzero()[:, 0]
        advice = "This voxeliser computes in float32: move the points and the range near the origin, or use sg.voxelize"
        points = (given if given.dtype in (torch.float16, torch.bfloat16) else pc)[inside, : self.ndim]
        check_resolution(points, self.vsize[::-1], advice)
        check_resolution(shifted[inside].flip(1), self.vsize[::-1], f"That is from the range's lower end. {advice}")
        cells = cells[inside].int()
        first, voxel = group_by_first_appearance(self._box.keys(cells))
        first, kept = first[: self.max_num_voxels], voxel < self.max_num_voxels
        inside, voxel = inside[kept], voxel[kept]
        voxel_of_point = inside.new_full((len(pc),), -1).index_copy_(0, inside, voxel)

        counts = voxel.bincount(minlength=len(first))
        slots = torch.arange(self.max_num_points_per_voxel, device=pc.device)
        filled = slots < counts[:, None]
        by_voxel = inside[voxel.argsort(stable=True)]
        voxels = pc.new_zeros(len(first), len(slots), pc.shape[1])
        voxels[filled] = pc[by_voxel[((counts.cumsum(0) - counts)[:, None] + slots)[filled]]]
        counts = counts.clamp(max=len(slots)).int()
        if empty_mean:
            voxels = torch.where(filled[:, :, None], voxels, voxels.sum(1, keepdim=True) / counts[:, None, None])
        return voxels, cells[first], counts, voxel_of_point


def gather_features_by_pc_voxel_id(seg_res_features: Tensor, pc_voxel_id: Tensor, invalid_value: float = 0) -> Tensor:
    """Each point's voxel's features, or `invalid_value` for a point that has no voxel."""
    filler = seg_res_features.new_full((1, *seg_res_features.shape[1:]), invalid_value)
    return take_rows(torch.cat([filler, seg_res_features]), pc_voxel_id.to(filler.device) + 1)
