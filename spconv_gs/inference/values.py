"""What passes between steps: tensors, numbers, grids and maps, each named by a `Value`."""

import enum
import functools
import logging
import operator
from collections.abc import Callable, Set
from fractions import Fraction
from typing import Any

import numpy as np
import torch
from torch import Tensor

from kernel_maps.geometry import Geometry

_NUMBERS = (int, float, Fraction, np.generic)
CONSTANTS = (type(None), *_NUMBERS, str, bytes, range, enum.Enum, torch.dtype, torch.device, Geometry)

log = logging.getLogger("spconv_gs")


class Untraceable(BaseException):
    """The module must run eagerly, for the reason given. No `except Exception` in a model may catch it."""


class Stale(Exception):
    """The trace does not hold for this call: the model's code would have taken another way."""

    def __init__(self, reason: str, functions: Set[Callable[..., Any]] = frozenset()) -> None:
        """It might hold if one of the `functions` were an eager step."""
        super().__init__(reason)
        self.functions = functions


class Value:
    """For a tensor, it also tells what the recorded call had in its place."""

    def __init__(self, like: Tensor | None = None) -> None:
        self.is_tensor = like is not None
        self.shape: tuple[int, ...] = () if like is None else tuple(like.shape)
        self.dtype: Any = None if like is None else like.dtype
        self.device: Any = None if like is None else like.device
        self.requires_grad = like is not None and like.requires_grad
        # None where the first size is as fixed as the others.
        self.rows: Rows | None = None
        # Whether all other sizes are the same in every call.
        self.fixed = False
        # Whether the number of rows is too, though it could vary.
        self.rows_fixed = False
        # Whether it comes from a grid, by steps that give the right rows when padding follows them.
        self.paddable = False
        # Whether it depends on the model's own tensors alone.
        self.of_weights = False
        # All values in its memory.
        self.sharing: list[Value] = []


class Rows:
    """A number of rows that varies. Tensors that are known to have equally many share one."""

    def __init__(self) -> None:
        self.count = Value()
        self._same_as: Rows | None = None

    @property
    def first(self) -> "Rows":
        return self if self._same_as is None else self._same_as.first

    def join(self, other: "Rows") -> None:
        other.first._same_as = self.first


Values = dict[Value, Any]


def same_constant(first: Any, second: Any) -> bool:
    """For two of one type. Unlike `==`, it tells -0.0 from 0.0."""
    return bool(first == second) and (not isinstance(first, float | np.floating) or str(first) == str(second))


def mapped(function: Callable[[Any], Any], tree: Any) -> Any:
    """The same arguments or results, with `function` applied to each leaf."""
    kind = type(tree)
    if kind is tuple or kind is list:
        return kind([mapped(function, part) for part in tree])
    if kind is dict:
        return {key: mapped(function, part) for key, part in tree.items()}
    if kind is slice:
        return slice(*mapped(function, (tree.start, tree.stop, tree.step)))
    if isinstance(tree, tuple) and kind is not Geometry:
        return tuple_like(tree, [mapped(function, part) for part in tree])
    return function(tree)


def tuple_like(other: tuple[Any, ...], parts: list[Any]) -> Any:
    kind: Any = type(other)
    return tuple(parts) if kind is torch.Size else kind(*parts) if hasattr(kind, "_make") else kind(parts)


def leaves(tree: Any) -> list[Any]:
    found: list[Any] = []
    mapped(found.append, tree)
    return found


def values_in(tree: Any) -> list[Value]:
    return [leaf for leaf in leaves(tree) if type(leaf) is Value]


def resolved(tree: Any, values: Values) -> Any:
    """With each value's content in its place."""
    return mapped(lambda leaf: values[leaf] if type(leaf) is Value else leaf, tree)


def resolver(tree: Any) -> Callable[[Values], Any]:
    """`resolved` for a tree that every call needs: it visits only the parts that vary.

    It copies arrays, as torch may share their memory with a result.
    """
    kind = type(tree)
    if kind is Value:
        return operator.itemgetter(tree)
    if kind is np.ndarray:
        return lambda _: tree.copy()
    if _is_constant(tree):
        return lambda _: tree
    if kind is tuple and len(tree) > 1 and all(type(part) is Value for part in tree):
        return operator.itemgetter(*tree)
    make: Callable[[list[Any]], Any]
    if kind is dict:
        parts, make = list(tree.values()), lambda parts: dict(zip(tree, parts, strict=True))
    elif kind is slice:
        parts, make = [tree.start, tree.stop, tree.step], lambda parts: slice(*parts)
    else:
        parts, make = list(tree), kind if kind in (tuple, list) else functools.partial(tuple_like, tree)
    varying = [(at, resolver(part)) for at, part in enumerate(parts) if not _is_constant(part)]

    def resolve(values: Values) -> Any:
        found = parts.copy()
        for at, resolve_part in varying:
            found[at] = resolve_part(values)
        return make(found)

    return resolve


def _is_constant(tree: Any) -> bool:
    if type(tree) is slice:
        return _is_constant((tree.start, tree.stop, tree.step))
    return (
        all(map(_is_constant, tree)) if isinstance(tree, tuple) else type(tree) not in (Value, np.ndarray, list, dict)
    )
