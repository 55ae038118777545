"""Joining samples into a batch."""

import copy
import dataclasses
import itertools
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, Literal, get_args

import numpy as np
import torch
from torch import Tensor
from torch.utils.data import default_collate

from spconv_gs.conversions import Conversions
from spconv_gs.index_checks import REMEDY, check_marks
from spconv_gs.indices import COMPUTED, marked_in_place, plain, rows_of
from spconv_gs.tensor import SparseTensor, check_sparse

Rule = Literal["join", "stack", "list"]


def collate(samples: Sequence[Any], fields: Mapping[Any, Rule] | None = None) -> Any:
    """A `collate_fn` for `DataLoader`, over samples that may be nested in tuples, lists, dicts and dataclasses.

    SparseTensors become one, their samples numbered in turn. Tensors and arrays are joined along their
    rows, so that labels stay beside their voxels, and the indices of `voxelize` or `row_indices` are shifted
    to follow their rows. Numbers, images and poses are stacked. What fits none of that is listed by sample,
    and a sample that is None is left out.

    `fields` sets the rule for a field and all within it, by its key or name, or by its position in the sample.
    """
    samples = [sample for sample in samples if sample is not None]
    if not samples:
        raise ValueError("collate needs at least one sample that is not None")
    if isinstance(samples[0], list):
        _check_equal("lengths", list(map(len, samples)))
    collation = _Collation(samples, fields or {})
    batch = collation.of(samples, None, "the sample")
    if collation.unused:
        raise ValueError(f"fields has rules for {sorted(collation.unused, key=str)}, which the samples do not have")
    check_marks(collation.joined)
    return batch


class _Collation:
    def __init__(self, samples: Sequence[Any], rules: Mapping[Any, Rule]) -> None:
        for key, rule in rules.items():
            if rule not in get_args(Rule):
                raise ValueError(f"the rule for {key!r} must be one of {get_args(Rule)}, got {rule!r}")
        self._samples, self._rules, self.unused = samples, rules, set(rules)
        # Each field of tensors, sparse or not, that was joined along its rows.
        self.joined: list[Sequence[Any]] = []

    def of(self, values: Sequence[Any], rule: Rule | None, name: str) -> Any:
        first = values[0]
        if all(value is None for value in values):
            return None
        if rule == "list" or any(value is None for value in values):
            return list(values)
        if isinstance(first, SparseTensor):
            if rule == "stack":
                raise ValueError(f"{name} holds sparse tensors, which cannot be stacked")
            self.joined.append(values)
            return _join(values)
        # A list may have any length in the next batch, unless it is a record of tensors.
        if isinstance(first, list) and values is not self._samples:
            if not any(map(_is_tensor, _leaves(values))):
                return list(values) if rule is None else self._tensors(list(map(torch.tensor, values)), rule, name)
            if len(set(map(len, values))) > 1:
                return list(values)
        if _parts(first) is not None:
            return self._containers(values, rule, name)
        return self._tensors(values, rule, name)

    def _containers(self, values: Sequence[Any], rule: Rule | None, name: str) -> Any:
        first, records = values[0], [_parts(value) or {} for value in values]
        is_plain = isinstance(first, tuple | list) and not hasattr(first, "_fields")
        _check_equal(f"{'lengths' if is_plain else 'keys'} in {name}", [(len if is_plain else set)(r) for r in records])
        if is_plain and first and all(type(item) is int for value in values for item in value):
            self.joined.append([torch.tensor(value) for value in values])
        parts = {}
        for at, key in enumerate(records[0]):
            names = [key] * (not is_plain) + [at] * (values is self._samples and isinstance(first, tuple | list))
            self.unused.difference_update(names)
            its_rule = next((self._rules[each] for each in names if each in self._rules), rule)
            parts[key] = self.of([record[key] for record in records], its_rule, f"field {key!r}")
        if isinstance(first, Mapping):
            return parts
        if isinstance(first, tuple | list):
            return type(first)(parts.values()) if is_plain else type(first)(**parts)
        record = copy.copy(first)
        for key, part in parts.items():
            object.__setattr__(record, key, part)
        return record

    def _tensors(self, values: Sequence[Any], rule: Rule | None, name: str) -> Any:
        if rule != "stack":
            if any(rows_of(value) == COMPUTED for value in values):
                raise ValueError(f"a field holds integers that were computed from row indices into a sample. {REMEDY}")
            if any(rows_of(value) >= 0 for value in values):
                self.joined.append(values)
                return _join_indices(values)
        if not all(_is_tensor(value) or isinstance(value, int | float | np.number | np.bool_) for value in values):
            return list(values)
        if not getattr(values[0], "ndim", 0):
            return default_collate(list(values))
        parts = [plain(torch.as_tensor(value)) if rule == "stack" else torch.as_tensor(value) for value in values]
        shapes = [tuple(part.shape) for part in parts]
        if rule is None and all(map(_is_image_or_pose, parts)) and not self._follows_rows(parts):
            if len(set(shapes)) == 1:
                return torch.stack(parts)
            if parts[0].ndim == 3:
                return parts
        # An empty list has no columns to compare.
        sizes = shapes if rule == "stack" else [shape[1:] for shape in shapes if shape != (0,)]
        if len(set(sizes)) > 1:
            raise ValueError(
                f"{name} has shapes {shapes}, which collate cannot {rule or 'join'}: give it the rule 'list'"
            )
        if rule == "stack":
            return torch.stack(parts)
        self.joined.append(parts)
        return torch.cat(parts)

    def _follows_rows(self, parts: list[Tensor]) -> bool:
        """Whether each has as many rows as its sample has voxels, or indices of some kind."""

        def counts(sample: Any) -> list[int]:
            indexed = [leaf for leaf in _leaves(sample) if isinstance(leaf, SparseTensor) or rows_of(leaf) >= 0]
            return [len(leaf) for leaf in indexed if getattr(leaf, "ndim", 1)]

        return all(len(part) in counts(sample) for part, sample in zip(parts, self._samples, strict=True))


def _is_image_or_pose(values: Tensor) -> bool:
    if values.ndim == 3:
        return len(values) == 3 or (values.dtype is torch.uint8 and values.shape[2] == 3)
    return values.is_floating_point() and values.shape in ((3, 3), (3, 4), (4, 4))


def _is_tensor(value: Any) -> bool:
    return isinstance(value, Tensor | SparseTensor) or (isinstance(value, np.ndarray) and value.dtype.kind in "biufc")


def _parts(value: Any) -> dict[Any, Any] | None:
    """What a container holds, by key, name or position."""
    if isinstance(value, Mapping):
        return dict(value)
    if isinstance(value, tuple | list):
        return dict(zip(getattr(value, "_fields", itertools.count()), value, strict=False))
    if dataclasses.is_dataclass(value) and not isinstance(value, Conversions | type):
        return {field.name: getattr(value, field.name) for field in dataclasses.fields(value)}
    return None


def _leaves(value: Any) -> Iterator[Any]:
    if (parts := _parts(value)) is None:
        yield value
    for part in (parts or {}).values():
        yield from _leaves(part)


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
