"""From points to voxels, and back."""

import functools
import math
from collections.abc import Sequence
from typing import Any, Literal

import torch
from torch import Tensor

from kernel_maps.box import MAX_COORDINATE, Box
from kernel_maps.geometry import MAX_DIMENSIONS, Geometry
from kernel_maps.segments import accumulator_dtype, group_by_first_appearance, sum_rows, take_rows
from spconv_gs import backends
from spconv_gs.autograd.function import untransformed, unwrapped_coords
from spconv_gs.grid import Grid
from spconv_gs.indices import NOT_INDICES, indices_into, marked_in_place
from spconv_gs.matching import rows_around
from spconv_gs.reductions import Reduce, majority, reduce_rows
from spconv_gs.tensor import SparseTensor, check_sparse

# With so many floats to a voxel's side, rounding to them moves at most 1 point in 32 into the next voxel.
LEAST_STEPS = 16


def voxelize(
    points: Tensor,
    features: Tensor,
    voxel_size: float | Sequence[float],
    batch: Tensor | None = None,
    *,
    reduce: Reduce = "mean",
    labels: Tensor | None = None,
    ignore_label: int | None = None,
    return_counts: bool = False,
) -> tuple[Any, ...]:
    """Put `points` [n, D] into the voxels `floor(points / voxel_size)`, in order of first appearance.

    `batch` [n] gives each point's sample. Returns the tensor and each point's row in it. With `labels`, [n] or [n, k],
    each voxel's most frequent one follows: the smallest of those that tie, and `ignore_label` only where it has no
    other. With `return_counts`, the number of its points comes last.

    The division has the precision of `points`, and at least float32. Points whose dtype is too coarse for the voxels
    are refused.
    """
    _check_rows(points, batch, features=(features, 2))
    if labels is not None:
        _check_rows(points, None, labels=(labels, 2 if getattr(labels, "ndim", 1) > 1 else 1))
    elif ignore_label is not None:
        raise ValueError("ignore_label applies to labels, and none were given")
    with untransformed():
        coords = _coords(_in_voxels(unwrapped_coords(points).detach(), voxel_size), batch)
        box = Box.around(coords).check()
        first, inverse = group_by_first_appearance(box.keys(coords))
    pooled = features[first] if reduce == "first" else reduce_rows(features, inverse, len(first), reduce)
    x, extras = SparseTensor(pooled, coords[first].to(box.dtype(torch.int32))), []
    if labels is not None:
        winners = majority(labels if labels.ndim == 2 else labels[:, None], inverse, len(first), ignore_label)
        extras.append(winners.view(len(first), *labels.shape[1:]))
    if return_counts:
        extras.append(inverse.bincount(minlength=len(first)))
    return x, indices_into(x._grid.coords, inverse), *(marked_in_place(values, NOT_INDICES) for values in extras)


def corner_rows(grid: Grid, corners: Tensor) -> Tensor:
    """The first rows at `corners + {0, 1}^D`, as [2^D, n] with the last axis fastest, and -1 where there is none."""
    return rows_around(grid, Grid.from_coords(corners, None, None), 2)


def devoxelize(
    x: SparseTensor,
    points: Tensor,
    voxel_size: float | Sequence[float],
    batch: Tensor | None = None,
    *,
    mode: Literal["nearest", "trilinear"] = "nearest",
) -> Tensor:
    """Features [n, channels] at any `points`, for voxels of `voxel_size`; zeros where there is no voxel.

    "nearest" reads the voxel that holds the point. "trilinear" blends the 2^D voxel centres around it, with
    the weights of the occupied ones scaled to add up to 1. `batch` [n] gives each point's sample, if there are several.
    """
    check_sparse(x, "devoxelize")
    _check_rows(points, batch)
    if mode == "trilinear" and not x.dtype.is_floating_point:
        raise TypeError(f"cannot blend {x.dtype} features: convert them, or pass mode='nearest'")
    if mode not in ("nearest", "trilinear"):
        raise ValueError(f"mode must be 'nearest' or 'trilinear', got {mode!r}")
    if batch is None and len(points) and x.batch_size > 1:
        raise ValueError(f"this tensor holds {x.batch_size} samples, so devoxelize needs `batch`: each point's sample")
    position = _in_voxels(points, voxel_size) - (0.5 if mode == "trilinear" else 0)
    corners = Grid.from_coords(
        _coords(position.detach(), batch), None, None if batch is None else x._grid.given_batch_size
    )
    x._grid.check_alike(corners, "devoxelize")
    geometry = Geometry.of("regular", corners.ndim, 2 if mode == "trilinear" else 1)
    backend = backends.choose(x.device, x.dtype if x.dtype.is_floating_point else torch.float32)
    with untransformed():
        table, _, duplicates = corners.level.map_from(x._grid.level, geometry, backend).gather(False)
        rows = table.entries[:, : table.rows].long() + 1
    features = (
        x.features
        if duplicates is None
        else sum_rows(x.features, duplicates.stand_ins.long(), duplicates.rows_with_sums)
    )
    # Absent corners read a row of zeros, so that a NaN elsewhere cannot reach them.
    features = torch.nn.functional.pad(features, (0, 0, 1, 0))
    if mode == "nearest":
        return take_rows(features, rows[0]).to(x.dtype)
    weights = position.new_ones(1, len(position))
    for fraction in (position - position.floor()).T:
        weights = torch.stack([weights * (1 - fraction), weights * fraction], 1).flatten(0, 1)
    weights = weights * (rows > 0)
    total = weights.sum(0)
    weights = (weights / torch.where(total > 0, total, 1)).to(accumulator_dtype(x.dtype))
    features = features.to(weights.dtype)
    shares = (take_rows(features, corner) * weight[:, None] for corner, weight in zip(rows, weights, strict=True))
    return functools.reduce(torch.add, shares).to(x.dtype)


def _coords(position: Tensor, batch: Tensor | None) -> Tensor:
    cells = position.floor().long()
    samples = cells.new_zeros(len(cells)) if batch is None else unwrapped_coords(batch).long()
    return torch.cat([samples[:, None], cells], 1)


def _check_rows(points: Tensor, batch: Tensor | None, **others: tuple[Tensor, int]) -> None:
    given = {"points": (points, 2)} | others | ({} if batch is None else {"batch": (batch, 1)})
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


def _in_voxels(points: Tensor, voxel_size: float | Sequence[float]) -> Tensor:
    dtype = torch.promote_types(points.dtype, torch.float32) if points.is_floating_point() else torch.float64
    with untransformed():
        size = torch.as_tensor(voxel_size, dtype=dtype, device="cpu").flatten()
        sizes = size.tolist() * (points.shape[1] if len(size) == 1 else 1)
    if len(size) not in (1, points.shape[1]) or not bool(((size > 0) & size.isfinite()).all()):
        raise ValueError(f"voxel_size must be one positive number or {points.shape[1]}, got {voxel_size}")
    # A tensor as divisor: a GPU multiplies by a scalar's reciprocal, which moves points on a boundary.
    cells = points.to(dtype) / size.to(points.device)
    bad = ~(cells.abs() <= MAX_COORDINATE).all(1)
    if bool(bad.any()):
        row = int(bad.nonzero()[0])
        finite = bool(points[row].isfinite().all())
        cause = f"more than 2^61 voxels of size {voxel_size} from the origin" if finite else "non-finite"
        raise ValueError(f"{int(bad.sum())} point(s) have no voxel; row {row}, {points[row].tolist()}, is {cause}")
    if points.is_floating_point():
        advice = "Keep them in float64 from their source, or subtract an origin before they are rounded"
        check_resolution(points, sizes, advice)
    else:
        # Integers are exact until they outgrow float64's.
        wide = points.to(dtype)
        check_resolution(wide * (wide.abs() >= 2**53), sizes, "Subtract an origin")
    return cells


def check_resolution(points: Tensor, sizes: Sequence[float], advice: str) -> None:
    """Refuse finite points whose floats lie too far apart to tell voxels of these `sizes` apart."""
    with untransformed():
        reaches = unwrapped_coords(points).detach().abs().amax(0).tolist() if len(points) else []
    for axis, (reach, size) in enumerate(zip(reaches, sizes, strict=False)):
        step = math.ldexp(torch.finfo(points.dtype).eps, math.frexp(reach)[1] - 1) if reach else 0
        if step * LEAST_STEPS > size:
            raise ValueError(
                f"the points reach {reach:.7g} on axis {axis}, where {points.dtype} has steps of {step:.3g}: "
                f"too coarse for voxels of {size:.6g}, which need {LEAST_STEPS} steps each. {advice}"
            )
