"""Refuses a batch in which row indices would read another sample's rows."""

import itertools
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from spconv_gs.indices import UNMARKED, holds_integers, rows_of, uses_of
from spconv_gs.tensor import SparseTensor

REMEDY = "Pass sg.row_indices(field, len(x.features)) if they are its rows, or sg.row_indices(field, None) if not"


def check_marks(fields: list[Sequence[Any]]) -> None:
    """Each field holds every sample's tensor, sparse or not."""
    clouds = [field for field in fields if isinstance(field[0], SparseTensor)]
    tensors = [field for field in fields if isinstance(field[0], Tensor)]
    marked = [field for field in tensors if rows_of(field[0]) >= 0]
    voxels = [[len(x.features) for x in cloud] for cloud in clouds]
    lengths = voxels + [list(map(len, field)) for field in tensors if rows_of(field[0]) < 0]
    # Those of `sample_indices` point at samples.
    lengths += [[max(x.batch_size, 1) for x in cloud] for cloud in clouds]
    for field in marked:
        if clouds and (rows := list(map(rows_of, field))) not in lengths:
            raise ValueError(
                f"row indices point into {rows} rows, but the samples have {voxels[0]} voxels. "
                "If they still hold after the voxels changed, pass sg.row_indices(indices, len(x.features))"
            )
    points = [[part.numel() for part in field] for field in marked]
    integers = [field for field in tensors if rows_of(field[0]) == UNMARKED and holds_integers(field[0])]
    if any(_may_be_indices(field, cloud, points) for cloud, field in itertools.product(clouds, integers)):
        raise ValueError(
            "a field of integers may be a copy of the indices from voxelize, which lose their mark outside torch, "
            f"and unshifted they would all read sample 0. {REMEDY}"
        )


def _may_be_indices(field: Sequence[Tensor], cloud: Sequence[SparseTensor], points: list[list[int]]) -> bool:
    """`points` has the lengths of each field of marked indices."""
    parts, rows = [part.flatten().long() for part in field], [len(x.features) for x in cloud]
    if not any(map(len, parts[1:])):
        return False
    uses = {use for x in cloud for use in uses_of(x._grid.coords)}
    # Labels have a row for each voxel, or for each point beside its index.
    if list(map(len, field)) in (rows, *points):
        if "exported" not in uses and (points or "made" not in uses):
            return False
    # `torch.tensor` copies without a trace, so a selection that is missing here may be this field.
    elif "exported" in uses or ("selected" in uses and not points):
        return all(bool((part < count).all()) for part, count in zip(parts, rows, strict=True))
    return all(map(_numbers_every_row, parts, rows))


def _numbers_every_row(values: Tensor, rows: int) -> bool:
    """In order of first appearance, as `voxelize` does."""
    highest = values[values >= 0].cummax(0).values.unique_consecutive()
    return highest.equal(torch.arange(rows, device=values.device))
