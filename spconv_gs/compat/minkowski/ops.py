"""Joining tensors on the same rows, and converting to and from dense ones."""

import functools
import operator
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from spconv_gs.compat.minkowski.field import TensorField
from spconv_gs.compat.minkowski.rows import Rows, check_rows
from spconv_gs.compat.minkowski.rowwise import MinkowskiLinear as MinkowskiLinear
from spconv_gs.compat.minkowski.tensor import SparseTensor, check_tensor
from spconv_gs.compat.minkowski.windowed import MinkowskiModuleBase


def _joined(name: str, tensors: Sequence[Any], join: Callable[[list[Tensor]], Tensor]) -> Any:
    """The tensors come as arguments, or in one list."""
    if len(tensors) == 1 and isinstance(tensors[0], list | tuple):
        tensors = tensors[0]
    if not tensors:
        raise ValueError(f"{name} needs at least one tensor")
    for tensor in tensors:
        check_rows(tensor, name)
    return tensors[0]._with_features(join([tensors[0]._features_of(tensor, name) for tensor in tensors]))


def _total(parts: list[Tensor]) -> Tensor:
    return functools.reduce(operator.add, parts)


def _average(parts: list[Tensor]) -> Tensor:
    return _total(parts) / len(parts)


def _variance(parts: list[Tensor]) -> Tensor:
    centre = _average(parts)
    return _average([(part - centre).square() for part in parts])


def cat(*sparse_tensors: Any) -> Any:
    return _joined("cat", sparse_tensors, lambda parts: torch.cat(parts, 1))


def _sum(*sparse_tensors: Any) -> Any:
    return _joined("sum", sparse_tensors, _total)


def mean(*sparse_tensors: Any) -> Any:
    return _joined("mean", sparse_tensors, _average)


def var(*sparse_tensors: Any) -> Any:
    return _joined("var", sparse_tensors, _variance)


class _Branches(nn.Sequential):
    """Gives each of its modules the same input, and joins their results."""

    _join: Callable[..., Any]

    def forward(self, x: Any) -> Any:
        return type(self)._join([branch(x) for branch in self])


class MinkowskiStackCat(_Branches):
    _join = cat


class MinkowskiStackSum(_Branches):
    _join = _sum


class MinkowskiStackMean(_Branches):
    _join = mean


class MinkowskiStackVar(_Branches):
    _join = var


def dense_coordinates(shape: Sequence[int]) -> Tensor:
    """Of every site of a tensor [batch, channels, *axes]."""
    if len(shape) < 3:
        raise ValueError(f"a dense tensor must be [batch, channels, *axes], got shape {tuple(shape)}")
    return torch.cartesian_prod(*(torch.arange(size, dtype=torch.int32) for size in (shape[0], *shape[2:])))


def to_sparse(
    x: Tensor, format: str | None = None, coordinates: Tensor | None = None, device: Any = None
) -> SparseTensor:
    """The sites where any channel is not zero. `format` has a letter for each axis, as in "BCXX" or "BXXC".

    `coordinates` has no effect in MinkowskiEngine either.
    """
    format = format or "BC" + "X" * (x.ndim - 2)
    if x.ndim < 3 or len(format) != x.ndim or format.rfind("B") != 0 or format.count("C") != 1:
        raise ValueError(f"format {format!r} must name the {x.ndim} axes of x: B first, one C, and at least one more")
    channels_last = x.movedim(format.index("C"), -1)
    sites = (channels_last != 0).any(-1).nonzero()
    return SparseTensor(channels_last[sites.unbind(1)], sites.int(), device=device)


def to_sparse_all(dense_tensor: Tensor, coordinates: Tensor | None = None) -> SparseTensor:
    coordinates = dense_coordinates(dense_tensor.shape) if coordinates is None else coordinates
    return SparseTensor(dense_tensor.movedim(1, -1).flatten(0, -2), coordinates, device=dense_tensor.device)


class MinkowskiToSparseTensor(MinkowskiModuleBase):
    def __init__(self, remove_zeros: bool = True, coordinates: Tensor | None = None) -> None:
        super().__init__()
        self.remove_zeros, self.coordinates = remove_zeros, coordinates

    def forward(self, input: TensorField | Tensor) -> SparseTensor:
        if isinstance(input, TensorField):
            return input.sparse()
        if not isinstance(input, Tensor):
            raise TypeError(
                f"MinkowskiToSparseTensor takes a TensorField or a torch.Tensor, got {type(input).__name__}"
            )
        # MinkowskiEngine removes zeros only if it was also given coordinates, and models were trained that way.
        removes = self.remove_zeros and self.coordinates is not None
        return to_sparse(input) if removes else to_sparse_all(input, self.coordinates)


class MinkowskiToDenseTensor(MinkowskiModuleBase):
    def __init__(self, shape: torch.Size | None = None) -> None:
        super().__init__()
        self.shape = shape

    def forward(self, input: SparseTensor) -> Tensor:
        check_tensor(input, self)
        return input.dense(self.shape)[0]


class MinkowskiToFeature(MinkowskiModuleBase):
    def forward(self, x: Rows) -> Tensor:
        check_rows(x, type(self).__name__)
        return x._F
