"""Python's operators on the features of a sparse tensor. Empty sites stay empty."""

import operator
from abc import abstractmethod
from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from torch import Tensor

from spconv_gs.compiling import is_compiling

_NUMBERS = (int, float, np.number, torch.SymInt, torch.SymFloat)


def _on_features(function: Callable[[Any, Any], Any], swapped: bool = False) -> Callable[[Any, Any], Any]:
    def apply(x: "Arithmetic", other: Any) -> Any:
        if isinstance(other, Arithmetic):
            return NotImplemented if swapped else x._combined(function, other)
        if isinstance(other, Tensor):
            if function is not operator.matmul:
                _check_operand(x._features, other)
        elif not isinstance(other, _NUMBERS):
            return NotImplemented
        return x._with_features(function(other, x._features) if swapped else function(x._features, other))

    return apply


def _check_operand(features: Tensor, other: Tensor) -> None:
    if is_compiling():
        return
    (rows, channels), size = features.shape, (1, 1, *other.shape)[-2:]
    # One channel times [rows] would broadcast to [rows, rows].
    outer = channels == 1 and other.ndim == 1 and size[1] == rows > 1
    if other.ndim > 2 or outer or size[0] not in (1, rows) or (channels != 1 and size[1] not in (1, channels)):
        raise ValueError(
            f"a tensor of shape {tuple(other.shape)} does not fit features of shape {(rows, channels)}: give "
            "[channels], [rows, 1] or [rows, channels], or sg.broadcast(values, x) for a row for each sample"
        )


class Arithmetic:
    __slots__ = ()
    _features: Tensor

    # So that a NumPy number on the left leaves the operation to this class.
    __array_ufunc__ = None

    @abstractmethod
    def _with_features(self, features: Tensor, /) -> Any: ...

    @abstractmethod
    def _combined(self, function: Callable[[Any, Any], Any], other: Any, /) -> Any:
        """The operation with another sparse tensor."""

    __add__, __radd__ = _on_features(operator.add), _on_features(operator.add, swapped=True)
    __sub__, __rsub__ = _on_features(operator.sub), _on_features(operator.sub, swapped=True)
    __mul__, __rmul__ = _on_features(operator.mul), _on_features(operator.mul, swapped=True)
    __truediv__, __rtruediv__ = _on_features(operator.truediv), _on_features(operator.truediv, swapped=True)
    __pow__, __rpow__ = _on_features(operator.pow), _on_features(operator.pow, swapped=True)
    __matmul__ = _on_features(operator.matmul)

    def __neg__(self) -> Any:
        return self._with_features(-self._features)

    def __abs__(self) -> Any:
        return self._with_features(self._features.abs())
