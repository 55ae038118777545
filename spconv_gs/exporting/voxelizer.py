"""How an exported model puts points into voxels."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import torch

from kernel_maps.geometry import per_axis
from kernel_maps.sites import MAX_ROWS
from spconv_gs.voxelization import LEAST_STEPS, check_resolution


class Axis(NamedTuple):
    """A point lies in the voxel `floor((point[column] - origin) / size)`, worked out in float32.

    With a range, `bound` is the number of voxels. Without one, it is how far from 0 float32 tells them apart.
    """

    column: int
    origin: float
    size: float
    bound: float


@dataclass(frozen=True)
class Voxelizer:
    """The runtime then takes float32 points, whose first columns are the position.

    A voxel's features are the means of its points' last columns. `columns` is how many the points have, and by
    default the model's input channels. Without `point_range`, voxels are those of `voxelize`. With one, such as
    (x0, y0, z0, x1, y1, z1), they are those of spconv's `PointToVoxel`: their axes are reversed, and points outside
    are left out. Only the first `max_points_per_voxel` enter a mean.
    """

    voxel_size: float | Sequence[float]
    max_points: int
    point_range: Sequence[float] | None = None
    max_points_per_voxel: int | None = None
    columns: int | None = None

    def __post_init__(self) -> None:
        per_axis("max_points", self.max_points, 1, 1, MAX_ROWS)
        for name, most in (("max_points_per_voxel", 1024), ("columns", 2**20)):
            if getattr(self, name) is not None:
                per_axis(name, getattr(self, name), 1, 1, most)

    def axes(self, count: int) -> list[Axis]:
        """In the order of the voxels' coordinates."""
        size = torch.as_tensor(self.voxel_size, dtype=torch.float32, device="cpu").flatten()
        if len(size) not in (1, count) or not ((size > 0) & size.isfinite()).all():
            raise ValueError(f"voxel_size must be one positive number or {count}, got {self.voxel_size}")
        sizes = size.expand(count).tolist()
        if self.point_range is None:
            finest = [each / LEAST_STEPS / torch.finfo(torch.float32).eps for each in sizes]
            return [Axis(axis, 0, sizes[axis], 2.0 ** math.frexp(finest[axis])[1]) for axis in range(count)]
        corners = torch.as_tensor(self.point_range, dtype=torch.float32, device="cpu").flatten()
        if len(corners) != 2 * count:
            raise ValueError(f"point_range must hold {count} lower bounds and {count} upper, got {self.point_range}")
        low, high = corners.chunk(2)
        if not (((cells := (high - low) / size) >= 0.5) & cells.isfinite()).all():
            raise ValueError(f"voxels of size {self.voxel_size} do not fit the point_range {self.point_range}")
        check_resolution(torch.stack([low, high, high - low]), sizes, "Move point_range near the origin")
        axes = zip(low.tolist(), sizes, cells.add(0.5).floor().tolist(), strict=True)
        return [Axis(column, *axis) for column, axis in enumerate(axes)][::-1]
