"""Joining samples into a batch."""

import itertools
from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.utils.data import default_collate

from spconv_gs.indices import row_indices, rows_of
from spconv_gs.tensor import SparseTensor, check_sparse

# With fewer voxels, labels could pass for indices by chance.
_UNMISTAKABLE_ROWS = 32


def collate(samples: Sequence[Any]) -> Any:
    """A `collate_fn` for `DataLoader`, over samples that may be nested in tuples, lists and dicts.

    SparseTensors become one, their samples numbered in turn. Tensors and arrays are joined along their
    rows, so that labels stay beside their voxels, and the indices of `voxelize` or `row_indices` are shifted
    to follow their rows. Anything else goes to torch's `default_collate`.
    """
    if not samples:
        raise ValueError("collate needs at least one sample")
    voxels: list[list[int]] = []
    unmarked: list[list[Tensor]] = []
    batch = _collate(samples, voxels, unmarked)
    for counts, parts in itertools.product(voxels, unmarked):
        if _are_indices(parts, counts):
            raise ValueError(
                f"a field holds each point's row among its sample's voxels ({counts[0]} in sample 0) but is not "
                "marked so: every sample would read the rows of sample 0. Pass sg.row_indices(field, len(x.features))"
            )
    return batch


def _collate(samples: Sequence[Any], voxels: list[list[int]], unmarked: list[list[Tensor]]) -> Any:
    """Notes the sizes of each sparse field in `voxels`, and each field of plain integers in `unmarked`."""
    first = samples[0]
    if isinstance(first, SparseTensor):
        joined = _join(samples)
        voxels.append([len(sample.features) for sample in samples])
        return joined
    if isinstance(first, Mapping):
        _check_equal("keys", [set(sample) for sample in samples])
        return {key: _collate([sample[key] for sample in samples], voxels, unmarked) for key in first}
    if isinstance(first, tuple | list):
        _check_equal("lengths", [len(sample) for sample in samples])
        fields = [_collate(field, voxels, unmarked) for field in zip(*samples, strict=True)]
        return type(first)(*fields) if hasattr(first, "_fields") else type(first)(fields)
    if any(rows_of(sample) is not None for sample in samples):
        return _join_indices(samples)
    if not getattr(first, "ndim", 0):
        return default_collate(list(samples))
    parts = [torch.as_tensor(sample) for sample in samples]
    if parts[0].ndim == 1 and parts[0].dtype in (torch.int32, torch.int64):
        unmarked.append(parts)
    return torch.cat(parts)


def _join_indices(samples: Sequence[Tensor]) -> Tensor:
    parts, start = [], 0
    for number, indices in enumerate(samples):
        if (rows := rows_of(indices)) is None:
            raise ValueError(f"a field holds row indices, but not in sample {number}: mark them with sg.row_indices")
        if bool((indices >= rows).any()):
            raise ValueError(f"the row indices of sample {number} point into {rows} rows, but reach {indices.max()}")
        indices = torch.atleast_1d(indices.long())
        parts.append(torch.where(indices < 0, indices, indices + start))
        start += rows
    return row_indices(torch.cat(parts), start)


def _are_indices(parts: list[Tensor], counts: list[int]) -> bool:
    """Whether in every sample the values name each of its voxels and no other, and some voxel more than once."""
    return (
        max(counts) >= _UNMISTAKABLE_ROWS
        and sum(map(len, parts)) > sum(counts)
        and all(
            not len(part) or (part.max() == count - 1 and part.min() == 0 and len(part.unique()) == count)
            for part, count in zip(parts, counts, strict=True)
        )
    )


def _join(tensors: Sequence[SparseTensor]) -> SparseTensor:
    for tensor in tensors:
        check_sparse(tensor, "collate, after a first SparseTensor,")
    _check_equal("numbers of axes", [tensor._grid.ndim for tensor in tensors])
    _check_equal("channel counts", [tensor.features.shape[1] for tensor in tensors])
    _check_equal("dtypes", [tensor.dtype for tensor in tensors])
    _check_equal("devices", [tensor.device for tensor in tensors])
    _check_equal("bounds (a shape, or none)", [tensor.shape is None for tensor in tensors])
    shapes = [tensor.shape for tensor in tensors if tensor.shape is not None]
    shape = [max(sizes) for sizes in zip(*shapes, strict=True)] or None
    parts: list[Tensor] = []
    batch_size = 0
    for tensor in tensors:
        parts.append(tensor._grid.coords.clone())
        parts[-1][:, 0] += batch_size
        # An empty cloud still takes a sample's place.
        batch_size += max(tensor.batch_size, 1)
    return SparseTensor(torch.cat([tensor.features for tensor in tensors]), torch.cat(parts), shape, batch_size)


def _check_equal(what: str, values: list[Any]) -> None:
    for index, value in enumerate(values):
        if value != values[0]:
            raise ValueError(f"samples 0 and {index} have different {what}: {values[0]} and {value}")
