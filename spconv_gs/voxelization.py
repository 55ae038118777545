"""From points to voxels."""

from collections.abc import Sequence
from typing import Literal

import torch
from torch import Tensor

from kernel_maps.box import MAX_COORDINATE, Box
from kernel_maps.geometry import MAX_DIMENSIONS
from kernel_maps.segments import group_by_first_appearance, sum_rows
from spconv_gs.tensor import SparseTensor


def voxelize(
    points: Tensor,
    features: Tensor,
    voxel_size: float | Sequence[float],
    batch: Tensor | None = None,
    *,
    reduce: Literal["mean", "max", "first"] = "mean",
) -> tuple[SparseTensor, Tensor]:
    """Put `points` [n, D] into the voxels `floor(points / voxel_size)`, in order of first appearance.

    `batch` [n] gives each point's sample. Returns the tensor and each point's row in it. The division
    has the precision of `points`, and at least float32: give map coordinates as float64.
    """
    _check_rows(points, features, batch)
    cells = _cells(points.detach(), voxel_size)
    samples = cells.new_zeros(len(cells)) if batch is None else batch.long()
    coords = torch.cat([samples[:, None], cells], 1)
    box = Box.around(coords).check()
    first, inverse = group_by_first_appearance(box.keys(coords))
    if reduce == "mean":
        if not features.is_floating_point():
            raise TypeError(f"cannot average {features.dtype} features: convert them, or pass reduce='first'")
        counts = inverse.bincount(minlength=len(first))
        pooled = (sum_rows(features, inverse, len(first)) / counts[:, None]).to(features.dtype)
    elif reduce == "max":
        # Torch's gradient counts the start value among the ties, so start from one that cannot tie.
        start = features.new_full((len(first), features.shape[1]), torch.nan if features.is_floating_point() else 0)
        pooled = start.scatter_reduce(0, inverse[:, None].expand_as(features), features, "amax", include_self=False)
    elif reduce == "first":
        pooled = features[first]
    else:
        raise ValueError(f"reduce must be 'mean', 'max' or 'first', got {reduce!r}")
    return SparseTensor(pooled, coords[first].to(box.dtype(torch.int32))), inverse


def _check_rows(points: Tensor, features: Tensor, batch: Tensor | None) -> None:
    given = {"points": (points, 2), "features": (features, 2)} | ({} if batch is None else {"batch": (batch, 1)})
    for name, (tensor, ndim) in given.items():
        if not isinstance(tensor, Tensor):
            raise TypeError(f"{name} must be a torch.Tensor, got {type(tensor).__name__}")
        if tensor.ndim != ndim:
            raise ValueError(f"{name} must have {ndim} dimension(s), got shape {tuple(tensor.shape)}")
        if len(tensor) != len(points):
            raise ValueError(f"{name} has {len(tensor)} rows but points has {len(points)}")
        if tensor.device != points.device:
            raise ValueError(f"{name} is on device {tensor.device} but points is on {points.device}")
    if not 1 <= points.shape[1] <= MAX_DIMENSIONS:
        raise ValueError(f"points must have 1 to {MAX_DIMENSIONS} columns, got shape {tuple(points.shape)}")
    if batch is not None and batch.is_floating_point():
        raise TypeError(f"batch must hold integers, got {batch.dtype}")


def _cells(points: Tensor, voxel_size: float | Sequence[float]) -> Tensor:
    dtype = torch.promote_types(points.dtype, torch.float32) if points.is_floating_point() else torch.float64
    size = torch.as_tensor(voxel_size, dtype=dtype, device="cpu").flatten()
    if len(size) not in (1, points.shape[1]) or not bool(((size > 0) & size.isfinite()).all()):
        raise ValueError(f"voxel_size must be one positive number or {points.shape[1]}, got {voxel_size}")
    # A tensor as divisor: a GPU multiplies by a scalar's reciprocal, which moves points on a boundary.
    cells = (points.to(dtype) / size.to(points.device)).floor()
    bad = ~(cells.abs() <= MAX_COORDINATE).all(1)
    if bool(bad.any()):
        row = int(bad.nonzero()[0])
        finite = bool(points[row].isfinite().all())
        cause = f"more than 2^61 voxels of size {voxel_size} from the origin" if finite else "non-finite"
        raise ValueError(f"{int(bad.sum())} point(s) have no voxel; row {row}, {points[row].tolist()}, is {cause}")
    return cells.long()
