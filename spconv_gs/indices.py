"""Row indices that know how many rows they point into, so that `collate` can shift them."""

import copy
from typing import Any, SupportsIndex

import torch
from torch import Tensor
from torch.compiler import is_compiling

from spconv_gs import _torch, serialization

# Pickles store these two attributes.
_ROWS = "spconv_gs_rows"
_USES = "spconv_gs_uses"

# In the place of a number of rows.
UNMARKED, NOT_INDICES, COMPUTED = -1, -2, -3

# Torch's functions by name, without the underscores at their ends. One that is in no list computes new values.
# These give values of their first argument.
_COPIES = frozenset(
    "getitem chunk clone contiguous cpu cuda detach expand expand_as flatten flip gather index_select int long "  # noqa: SIM905
    "masked_select narrow permute pin_memory ravel repeat repeat_interleave reshape reshape_as reversed roll select "
    "share_memory split squeeze t take take_along_dim tensor_split to transpose type type_as unbind unflatten "
    "unsqueeze view view_as".split()
)
# These give such values first, and then positions or counts.
_SORTS = frozenset(("sort", "topk", "unique", "unique_consecutive"))
# None of the values of this argument reach the result.
_POSITIONS = {
    **dict.fromkeys(("argmax", "argmin", "argsort", "bincount", "embedding", "nonzero", "one_hot"), 0),
    **dict.fromkeys(("empty_like", "full_like", "ones_like", "randint_like", "zeros_like"), 0),
    **dict.fromkeys(("new_empty", "new_full", "new_ones", "new_tensor", "new_zeros"), 0),
    **dict.fromkeys(("index_put", "setitem"), 1),
    **dict.fromkeys(("index_add", "index_copy", "index_fill", "index_reduce"), 2),
    **dict.fromkeys(("scatter", "scatter_add", "scatter_reduce"), 2),
}
_VIEWS = [getattr(Tensor, name).__get__ for name in ("data", "T")]
_LEAVE_TORCH = frozenset(("array", "dlpack", "numpy", "tolist"))


class RowIndices(Tensor):
    """Copies and selections keep its mark, and integers that are computed from it say so.

    Values that leave as floats, arrays or lists cannot be followed. That they left is noted in a list, which
    the coordinates of their voxels share.
    """

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        with _torch.no_subclasses():
            result = func(*args, **(kwargs or {}))
            if is_compiling():
                _torch.admit_to_compiled_graphs(RowIndices)
            else:
                _follow(func, args, kwargs or {}, result)
        return result

    def __deepcopy__(self, memo: dict[int, Any]) -> Tensor:
        return _marked(*copy.deepcopy(self._parts(), memo))

    def __reduce_ex__(self, protocol: SupportsIndex) -> Any:
        return serialization.reduced("row indices", *self._parts())

    def __format__(self, spec: str) -> str:
        return format(plain(self), spec)

    def _parts(self) -> tuple[Tensor, int, list[str]]:
        return plain(self), rows_of(self), uses_of(self)


def row_indices(indices: Any, rows: int | None) -> Tensor:
    """Mark a tensor or array of integers as pointing into `rows` rows, as the second result of `voxelize` is marked.

    `collate` then shifts each sample's indices past the rows of the samples before it. Negative ones stay as they are.
    With `rows=None` they are no indices, and `collate` joins them as they are.
    """
    values = plain(torch.as_tensor(indices)).detach()
    if not holds_integers(values):
        raise TypeError(f"row indices must be integers, got {values.dtype}")
    if rows is None:
        return marked_in_place(values, NOT_INDICES)
    if rows < 0:
        raise ValueError(f"rows must be a number of rows or None, got {rows}")
    return _marked(values, int(rows), uses_of(indices))


def sample_indices(rows: int) -> Tensor:
    """`rows` zeros, which `collate` turns into the sample of each row: the `batch` that `voxelize` takes."""
    return row_indices(torch.zeros(rows, dtype=torch.int64), 1)


def indices_into(coords: Tensor, indices: Tensor) -> Tensor:
    """Marks new `indices` as the rows of a grid's own `coords`."""
    setattr(coords, _USES, uses := ["made"])
    return _marked(indices, len(coords), uses)


def marked_in_place(values: Tensor, rows: int) -> Tensor:
    """It stays a plain tensor, so only its views share the mark."""
    setattr(values, _ROWS, rows)
    return values


def rows_of(values: object) -> int:
    if isinstance(values, RowIndices):
        return getattr(values, _ROWS, COMPUTED)
    return getattr(values, _ROWS, getattr(_torch.view_base(values), _ROWS, UNMARKED))


def uses_of(values: object) -> list[str]:
    """Of indices or their coordinates: that the indices were "made", and perhaps "selected" from or "exported"."""
    return getattr(values, _USES, [])


def plain(values: Any) -> Any:
    """Row indices as an ordinary tensor on the same memory, and anything else as it is."""
    if not isinstance(values, RowIndices):
        return values
    with _torch.no_subclasses():
        return values.detach()


def holds_integers(values: Tensor) -> bool:
    return not (values.is_floating_point() or values.is_complex() or values.dtype is torch.bool)


def _marked(values: Tensor, rows: int, uses: list[str]) -> Tensor:
    values.__class__ = RowIndices
    setattr(values, _USES, uses)
    return marked_in_place(values, rows)


def _follow(func: Any, args: Any, kwargs: dict[str, Any], result: Any) -> None:
    """Passes the marks of a call's arguments on to its results."""
    name = "detach" if func in _VIEWS else func.__name__.strip("_")
    if name in ("get", "set"):
        return
    copies = bool(args) and (name in _COPIES or name in _SORTS)
    read = args[:1] if copies else [value for at, value in enumerate(args) if at != _POSITIONS.get(name)]
    named = [] if copies else [value for key, value in kwargs.items() if key != "index"]
    sources = [value for value in _torch.pytree.tree_leaves((read, named)) if isinstance(value, RowIndices)]
    if not sources:
        return
    results = args[:1] if name == "setitem" else result if isinstance(result, tuple | list) else [result]
    if name in _LEAVE_TORCH:
        return _note(sources, "exported")
    writes = func.__name__.endswith("_") or "out" in kwargs
    for values in results[:1] if name in _SORTS else results:
        if type(values) not in (Tensor, RowIndices) or (not writes and any(values is value for value in args)):
            continue
        if values.is_floating_point():
            _note(sources, "exported")
        # A single computed number is a size, as in `torch.zeros(inverse.max() + 1)`.
        elif holds_integers(values) and (copies or values.ndim):
            _marked(values, rows_of(sources[0]) if copies else COMPUTED, uses_of(sources[0]))
            if values.ndim and values.numel() < sources[0].numel():
                _note(sources, "selected")


def _note(sources: list[RowIndices], use: str) -> None:
    for uses in map(uses_of, sources):
        if use not in uses:
            uses.append(use)


serialization.READERS["row indices"] = _marked
_torch.let_dynamo_trace(RowIndices)
