"""Joining samples into a batch."""

from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.utils.data import default_collate

from spconv_gs.tensor import SparseTensor, check_sparse


def collate(samples: Sequence[Any]) -> Any:
    """A `collate_fn` for `DataLoader`, over samples that may be nested in tuples, lists and dicts.

    SparseTensors become one, their samples numbered in turn. Tensors and arrays are joined along their
    rows, so that labels stay beside their voxels. Anything else goes to torch's `default_collate`.
    """
    if not samples:
        raise ValueError("collate needs at least one sample")
    first = samples[0]
    if isinstance(first, SparseTensor):
        return _join(samples)
    if isinstance(first, Mapping):
        _check_equal("keys", [set(sample) for sample in samples])
        return {key: collate([sample[key] for sample in samples]) for key in first}
    if isinstance(first, tuple | list):
        _check_equal("lengths", [len(sample) for sample in samples])
        fields = [collate(field) for field in zip(*samples, strict=True)]
        return type(first)(*fields) if hasattr(first, "_fields") else type(first)(fields)
    if getattr(first, "ndim", 0):
        return torch.cat([torch.as_tensor(sample) for sample in samples])
    return default_collate(list(samples))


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
