"""Joining samples into a batch."""

import itertools
import logging
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from spconv_gs.compat.minkowski.coordinates import as_int32


def as_tensor(array: Any) -> Tensor:
    """An array is copied, as torch takes none that is flipped or read-only."""
    return array if isinstance(array, Tensor) else torch.from_numpy(np.array(array))


def batched_coordinates(coords: Sequence[Any], dtype: torch.dtype = torch.int32, device: Any = None) -> Tensor:
    """Each sample's positions after its number, on the CPU unless told. In int32 they are rounded down."""
    if dtype not in (torch.int32, torch.float32):
        raise ValueError(f"dtype must be torch.int32 or torch.float32, got {dtype}")
    parts = [as_tensor(each).to(device or "cpu") for each in coords]
    if not parts or any(part.ndim != 2 or part.shape[1] != parts[0].shape[1] for part in parts):
        raise ValueError(f"coords must be a list of [rows, D] with one D, got {[tuple(part.shape) for part in parts]}")
    parts = [as_int32(part) if dtype is torch.int32 else part.to(dtype) for part in parts]
    return torch.cat([torch.nn.functional.pad(part, (1, 0), value=number) for number, part in enumerate(parts)])


def sparse_collate(
    coords: Sequence[Any],
    feats: Sequence[Any],
    labels: Any = None,
    dtype: torch.dtype = torch.int32,
    device: Any = None,
) -> tuple[Any, ...]:
    """`device` is that of the coordinates alone. Labels that are not arrays stay a list."""
    if (rows := list(map(len, coords))) != (feature_rows := list(map(len, feats))):
        raise ValueError(f"the samples have {rows} coordinates but {feature_rows} rows of features")
    if device is None and rows and isinstance(coords[0], Tensor):
        device = coords[0].device
    batch = batched_coordinates(coords, dtype, device), _concatenated(feats)
    if labels is None:
        return batch
    return *batch, _concatenated(labels) if isinstance(labels[0], Tensor | np.ndarray) else list(labels)


def _concatenated(arrays: Sequence[Any]) -> Tensor:
    return torch.cat(list(map(as_tensor, arrays)))


def batch_sparse_collate(data: Sequence[Any], dtype: torch.dtype = torch.int32, device: Any = None) -> tuple[Any, ...]:
    """For a DataLoader whose samples are coordinates, features and perhaps labels."""
    coords, feats, *labels = zip(*data, strict=True)
    if len(labels) > 1:
        raise ValueError(f"a sample has coordinates, features and at most labels, got {len(labels) + 2} parts")
    return sparse_collate(coords, feats, labels[0] if labels else None, dtype, device)


class SparseCollation:
    """As `batch_sparse_collate`. A positive `limit_numpoints` drops the samples beyond so many points."""

    def __init__(self, limit_numpoints: int = -1, dtype: torch.dtype = torch.int32, device: Any = None) -> None:
        self.limit_numpoints, self.dtype, self.device = limit_numpoints, dtype, device

    def __call__(self, list_data: Sequence[Any]) -> tuple[Any, ...]:
        totals, limit = list(itertools.accumulate(len(sample[0]) for sample in list_data)), self.limit_numpoints
        kept = sum(limit <= 0 or total <= limit for total in totals)
        if totals and not kept:
            raise ValueError(f"the first sample alone has {totals[0]} points, and limit_numpoints is {limit}")
        if kept < len(totals):
            logging.getLogger("spconv_gs").warning("only %d of %d samples fit in %d points", kept, len(totals), limit)
        return batch_sparse_collate(list_data[:kept], self.dtype, self.device)
