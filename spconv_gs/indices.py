"""Indices that know how many rows they point into, so that `collate` can shift them."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

# What keeps the values of its first argument, or some of them.
_MOVES = {"clone", "contiguous", "cpu", "cuda", "detach", "int", "long", "pin_memory", "to", "type"}
_SELECTIONS = {"__getitem__", "flip", "gather", "index_select", "masked_select", "narrow", "take"}
_RESHAPES = {"flatten", "reshape", "squeeze", "unsqueeze", "view"}
_KEEPS_VALUES = _MOVES | _SELECTIONS | _RESHAPES
# Pickles store this name.
_ATTRIBUTE = "spconv_gs_rows"


class RowIndices(Tensor):
    """Copies and selections of it are such indices too. Whatever else is computed from it is a plain tensor."""

    @classmethod
    def __torch_function__(
        cls, func: Callable[..., Any], types: Any, args: Any = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        with torch._C.DisableTorchFunctionSubclass():
            result = func(*args, **(kwargs or {}))
        # A compiled graph has no use for the mark.
        if torch.compiler.is_compiling() or type(result) is not Tensor or result.is_floating_point():
            return result
        rows = rows_of(args[0]) if args and getattr(func, "__name__", "") in _KEEPS_VALUES else None
        return result if rows is None or result.dtype is torch.bool else row_indices(result, rows)

    def __reduce_ex__(self, protocol: Any) -> Any:
        """As a plain tensor, which loads with `weights_only` and without this package. `collate` still knows it."""
        plain = self.as_subclass(Tensor)
        vars(plain).update(vars(self))
        return plain.__reduce_ex__(protocol)

    def __deepcopy__(self, memo: dict[int, Any]) -> Tensor:
        return self.clone()


def row_indices(indices: Any, rows: int) -> Tensor:
    """Mark a tensor or array of integers as pointing into `rows` rows, as the second result of `voxelize` is marked.

    `collate` then shifts each sample's indices past the rows of the samples before it. Negative ones stay as they are.
    """
    indices = torch.as_tensor(indices)
    if indices.is_floating_point() or indices.dtype is torch.bool:
        raise TypeError(f"row indices must be integers, got {indices.dtype}")
    marked = indices.as_subclass(RowIndices)
    setattr(marked, _ATTRIBUTE, int(rows))
    return marked


def rows_of(values: object) -> int | None:
    """How many rows they point into, if they are marked as indices."""
    return getattr(values, _ATTRIBUTE, None)
