"""One row for each group of rows, as for the points of a voxel."""

from typing import Literal, get_args

import torch
from torch import Tensor

from kernel_maps.segments import sum_rows

Reduce = Literal["mean", "sum", "max", "min", "first", "majority"]
_NAMES = get_args(Reduce)


def reduce_rows(values: Tensor, group_of_row: Tensor, groups: int, reduce: Reduce) -> Tensor:
    """[groups, channels] from `values` [rows, channels], in their dtype. No group is empty."""
    if reduce == "mean":
        if not values.is_floating_point():
            raise TypeError(f"cannot average {values.dtype} features: convert them, or pass reduce='majority'")
        counts = sum_rows(torch.ones_like(group_of_row), group_of_row, groups)
        return (sum_rows(values, group_of_row, groups) / counts[:, None]).to(values.dtype)
    if reduce == "sum":
        # Narrow integers would wrap, so they are summed as int64, as in torch.
        terms = values if values.is_floating_point() else values.long()
        return sum_rows(terms, group_of_row, groups).to(terms.dtype)
    if reduce in ("max", "min"):
        return _extreme(values, group_of_row[:, None].expand_as(values), groups, f"a{reduce}")
    if reduce == "first":
        return values[_extreme(torch.arange(values.shape[0], device=values.device), group_of_row, groups, "amin")]
    if reduce == "majority":
        return majority(values, group_of_row, groups)
    raise ValueError(f"reduce must be one of {_NAMES}, got {reduce!r}")


def majority(labels: Tensor, group_of_row: Tensor, groups: int, ignored: int | None = None) -> Tensor:
    """Each group's most frequent value in each column, and the smallest of those that tie.

    `ignored` wins only where there is nothing else.
    """
    if labels.is_floating_point() or labels.is_complex():
        raise TypeError(f"a majority is taken over integers or bools, got {labels.dtype}")
    result = labels.new_empty(groups, labels.shape[1])
    for column in range(labels.shape[1]):
        ordered, order = labels[:, column].long().sort()
        group, order = group_of_row[order].sort(stable=True)
        ordered, places = ordered[order], torch.arange(group.shape[0], device=group.device)
        starts = (ordered != ordered.roll(1)) | (group != group.roll(1))
        # Each row's votes are those of its run so far, so the first row to have the most is the smallest label's.
        votes = places - (places * starts).cummax(0).values + 1
        votes = votes if ignored is None else votes * (ordered != ignored)
        leads = votes == _extreme(votes, group, groups, "amax")[group]
        result[:, column] = ordered[_extreme(places.where(leads, group.shape[0]), group, groups, "amin")]
    return result


def _extreme(values: Tensor, index: Tensor, groups: int, which: str) -> Tensor:
    # Torch's gradient counts the start value among the ties, so start from one that cannot tie.
    start = values.new_full((groups, *values.shape[1:]), torch.nan if values.is_floating_point() else 0)
    return start.scatter_reduce(0, index, values, which, include_self=False)
