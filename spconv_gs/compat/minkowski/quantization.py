"""Merging the rows that share a voxel."""

from typing import NamedTuple

import torch
from torch import Tensor

from kernel_maps.segments import group_by_first_appearance, sum_rows
from spconv_gs import backends
from spconv_gs.compat.minkowski.modes import SparseTensorQuantizationMode as Mode
from spconv_gs.compiling import is_compiling
from spconv_gs.custom_ops.grids import united
from spconv_gs.grid import Grid
from spconv_gs.matching import selected
from spconv_gs.reductions import reduce_rows


class Merged(NamedTuple):
    # The first row of each voxel, and the voxel of each row.
    unique_index: Tensor
    inverse_mapping: Tensor


def unmerged(rows: Tensor) -> Merged:
    return Merged(*(torch.arange(rows.shape[0], device=rows.device) for _ in range(2)))


def distinct(coords: Tensor) -> tuple[Tensor, Merged]:
    """In the order in which they first appear."""
    sites, inverse = united(coords, coords[:0])
    rows = torch.arange(coords.shape[0], device=coords.device)
    return sites, Merged(reduce_rows(rows[:, None], inverse, sites.shape[0], "min")[:, 0], inverse)


def grid_of(coords: Tensor, dtype: torch.dtype) -> tuple[Grid, Merged | None]:
    """Takes `coords` over. The first layer would have to index them anyway, which tells of duplicates."""
    if not is_compiling():
        grid, backend = Grid.of_checked(coords, None, None), backends.choose(coords.device, dtype)
        if not grid.level.sites(backend).has_duplicates:
            return grid, None
    sites, merged = distinct(coords)
    return Grid.from_coords(sites, None, None), merged


def merged_features(features: Tensor, merged: Merged, mode: Mode) -> Tensor:
    first, inverse = merged
    if mode is Mode.RANDOM_SUBSAMPLE:
        return features.index_select(0, first)
    if mode is Mode.MAX_POOL:
        return reduce_rows(features, inverse, first.shape[0], "max")
    if mode is Mode.UNWEIGHTED_SUM:
        return sum_rows(features, inverse, first.shape[0]).to(features.dtype)
    if mode is Mode.UNWEIGHTED_AVERAGE:
        return averages(features, inverse, first.shape[0])
    if first.shape[0] != inverse.shape[0]:
        raise ValueError(f"the coordinates repeat, and quantization mode {mode.name} does not merge rows")
    return features


def averages(features: Tensor, targets: Tensor, rows: int) -> Tensor:
    """MinkowskiEngine rounds each row's share to float32, also for wider features. A target without rows gets zeros."""
    if not features.is_floating_point():
        raise TypeError(f"averaging needs features of a floating-point dtype, got {features.dtype}")
    shares = targets.new_zeros(rows).scatter_add(0, targets, torch.ones_like(targets)).clamp(min=1).float().reciprocal()
    return (sum_rows(features, targets, rows) * shares[:, None]).to(features.dtype)


def weighted_sums(features: Tensor, sources: Tensor, targets: Tensor, weights: Tensor, rows: int) -> Tensor:
    terms = selected(features, sources.long()) * weights[:, None]
    return sum_rows(terms, targets.long(), rows).to(features.dtype)


def merged_onto(features: Tensor, targets: Tensor, rows: int, mode: Mode) -> Tensor:
    """As `merged_features`, where a target without rows gets zeros."""
    first, group_of_row = group_by_first_appearance(targets.long())
    merged = merged_features(features, Merged(first, group_of_row), mode)
    return merged.new_zeros(rows, merged.shape[1]).index_copy(0, targets[first].long(), merged)
