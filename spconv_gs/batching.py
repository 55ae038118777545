"""Joining samples into a batch."""

import itertools
from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.utils.data import default_collate

from spconv_gs.indices import look_like_indices, row_indices, rows_of
from spconv_gs.tensor import SparseTensor, check_sparse


def collate(samples: Sequence[Any]) -> Any:
    """A `collate_fn` for `DataLoader`, over samples that may be nested in tuples, lists and dicts.

    SparseTensors become one, their samples numbered in turn. Tensors and arrays are joined along their
    rows, so that labels stay beside their voxels, and the indices of `voxelize` or `row_indices` are shifted
    to follow their rows. Anything else goes to torch's `default_collate`.
    """
    if not samples:
        raise ValueError("collate needs at least one sample")
    fields: list[Sequence[Any]] = []
    batch = _collate(samples, fields)
    _check_marks(fields)
    return batch


def _collate(samples: Sequence[Any], fields: list[Sequence[Any]]) -> Any:
    """Adds each field of tensors, sparse or not, to `fields`."""
    first = samples[0]
    if isinstance(first, SparseTensor):
        fields.append(samples)
        return _join(samples)
    if isinstance(first, Mapping):
        _check_equal("keys", [set(sample) for sample in samples])
        return {key: _collate([sample[key] for sample in samples], fields) for key in first}
    if isinstance(first, tuple | list):
        _check_equal("lengths", [len(sample) for sample in samples])
        joined = [_collate(field, fields) for field in zip(*samples, strict=True)]
        return type(first)(*joined) if hasattr(first, "_fields") else type(first)(joined)
    if any(rows_of(sample) is not None for sample in samples):
        fields.append(samples)
        return _join_indices(samples)
    if not getattr(first, "ndim", 0):
        return default_collate(list(samples))
    parts = [torch.as_tensor(sample) for sample in samples]
    fields.append(parts)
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


def _check_marks(fields: list[Sequence[Any]]) -> None:
    clouds = [[x.features for x in field] for field in fields if isinstance(field[0], SparseTensor)]
    plain = [field for field in fields if isinstance(field[0], Tensor) and rows_of(field[0]) is None]
    integers = [field for field in plain if field[0].ndim == 1 and field[0].dtype in (torch.int32, torch.int64)]
    marked = [list(map(rows_of, field)) for field in fields if rows_of(field[0]) is not None]
    lengths = [list(map(len, field)) for field in (*clouds, *plain)]
    for rows in marked:
        if clouds and rows not in lengths:
            raise ValueError(
                f"row indices point into {rows} rows, but the samples have {lengths[0]} voxels. "
                "If they still hold after the voxels changed, pass sg.row_indices(indices, len(x.features))"
            )
    for features, field in itertools.product(clouds, integers):
        if look_like_indices(field, features, bool(marked)):
            raise ValueError(
                "a field seems to hold rows of its sample's voxels, as a copy of the indices from voxelize does, and "
                "unshifted they would all read sample 0. Pass sg.row_indices(field, len(x.features)), "
                "or field[:, None] if it holds something else"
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
