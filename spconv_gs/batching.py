"""Joining samples into a batch."""

import itertools
from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.utils.data import default_collate

from spconv_gs.indices import COMPUTED, UNMARKED, holds_integers, marked_in_place, plain, rows_of, uses_of
from spconv_gs.tensor import SparseTensor, check_sparse

_REMEDY = "Pass sg.row_indices(field, len(x.features)) if they are its rows, or sg.row_indices(field, None) if not"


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
        if first and all(type(value) is int for sample in samples for value in sample):
            fields.append([torch.tensor(sample) for sample in samples])
        joined = [_collate(field, fields) for field in zip(*samples, strict=True)]
        return type(first)(*joined) if hasattr(first, "_fields") else type(first)(joined)
    if any(rows_of(sample) == COMPUTED for sample in samples):
        raise ValueError(f"a field holds integers that were computed from row indices into a sample. {_REMEDY}")
    if any(rows_of(sample) >= 0 for sample in samples):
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
        if (rows := rows_of(indices)) < 0:
            raise ValueError(f"a field holds row indices, but not in sample {number}: mark them with sg.row_indices")
        indices = torch.atleast_1d(plain(indices).long())
        if bool((indices >= rows).any()):
            raise ValueError(f"the row indices of sample {number} point into {rows} rows, but reach {indices.max()}")
        parts.append(torch.where(indices < 0, indices, indices + start))
        start += rows
    # Plain, as it goes on to a model.
    return marked_in_place(torch.cat(parts), start)


def _check_marks(fields: list[Sequence[Any]]) -> None:
    clouds = [field for field in fields if isinstance(field[0], SparseTensor)]
    tensors = [field for field in fields if isinstance(field[0], Tensor)]
    marked = [field for field in tensors if rows_of(field[0]) >= 0]
    voxels = [[len(x.features) for x in cloud] for cloud in clouds]
    lengths = voxels + [list(map(len, field)) for field in tensors if rows_of(field[0]) < 0]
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
            f"and unshifted they would all read sample 0. {_REMEDY}"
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
