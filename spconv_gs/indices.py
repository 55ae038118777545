"""Marks on plain tensors that tell `collate` which ones hold row indices.

A tensor subclass could pass its mark on to copies, but `torch.compile` fails on one as an argument.
"""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

# Pickles store these two names.
_ROWS = "spconv_gs_rows"
_VOXELIZED = "spconv_gs_voxelized"
# From so many voxels on, labels hardly come near their number. Less doubt is needed where indices are missing.
_MANY_ROWS, _SOME_ROWS = 1024, 32


def row_indices(indices: Any, rows: int) -> Tensor:
    """Mark a tensor or array of integers as pointing into `rows` rows, as the second result of `voxelize` is marked.

    `collate` then shifts each sample's indices past the rows of the samples before it. Negative ones stay as they are.
    """
    marked = torch.as_tensor(indices).detach()
    if marked.is_floating_point() or marked.dtype is torch.bool:
        raise TypeError(f"row indices must be integers, got {marked.dtype}")
    setattr(marked, _ROWS, int(rows))
    return marked


def rows_of(values: object) -> int | None:
    """How many rows they point into, if they are marked as indices or are a view of such."""
    return getattr(values, _ROWS, getattr(getattr(values, "_base", None), _ROWS, None))


def voxelized(features: Tensor) -> Tensor:
    """Mark features as having come with indices."""
    setattr(features, _VOXELIZED, True)
    return features


def look_like_indices(parts: Sequence[Tensor], features: list[Tensor], others_are_marked: bool) -> bool:
    """Whether each sample's unmarked integers seem to point into its features, as a copy of marked indices would."""
    samples = [(part, len(rows)) for part, rows in zip(parts, features, strict=True) if len(part)]
    if len(samples) < 2 or not all(0.75 * rows <= int(part.max()) + 1 <= rows for part, rows in samples):
        return False
    missing = not others_are_marked and all(hasattr(rows, _VOXELIZED) for rows in features)
    # One value for each voxel is more likely a label.
    per_voxel = all(len(part) == rows for part, rows in samples)
    if not per_voxel and max(rows for _, rows in samples) >= (_SOME_ROWS if missing else _MANY_ROWS):
        return True
    names_every_voxel = all(part.min() == 0 and len(part.unique()) == rows for part, rows in samples)
    return names_every_voxel and (missing or not (per_voxel or others_are_marked))
