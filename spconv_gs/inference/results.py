"""Rebuilds a module's result from each call's values, and repeats its writes to the caller's dicts."""

from collections.abc import Callable, Hashable
from typing import Any

import numpy as np
import torch
from torch import Tensor

from spconv_gs.inference.adapters import TYPES, adapter_for
from spconv_gs.inference.arguments import Arguments, has_attributes
from spconv_gs.inference.recorder import Recorder
from spconv_gs.inference.sizes import is_number
from spconv_gs.inference.values import CONSTANTS, Untraceable, Value, Values, leaves, mapped, resolved, values_in


class OutputSpec:
    def __init__(self, result: Any, arguments: Arguments, recorder: Recorder) -> None:
        # Each object is made once, after its parts.
        self._objects: list[tuple[Value, Callable[..., Any], Any]] = []
        known, alive = dict(arguments.originals), []

        def described(leaf: Any) -> Any:
            if is_number(leaf):
                return leaf.value
            if id(leaf) not in known and isinstance(leaf, (*CONSTANTS, type)):
                return leaf
            if id(leaf) not in known:
                alive.append(leaf)
                if isinstance(leaf, Tensor) and has_attributes(leaf):
                    raise Untraceable("it returns a tensor that has attributes: return those beside it")
                known[id(leaf)] = recorder.value_of(leaf) if isinstance(leaf, Tensor) else made(leaf)
            return known[id(leaf)]

        def made(leaf: Any) -> Value:
            if type(leaf) is np.ndarray and leaf.dtype != object:
                self._objects.append((value := Value(), leaf.copy, ()))
            elif adapter := adapter_for(type(leaf)):
                parts = mapped(described, adapter.split(leaf))
                self._objects.append((value := Value(), adapter.join, parts))
            else:
                raise Untraceable(f"it returns a {type(leaf).__name__}: return tensors, containers or dataclasses")
            return value

        self.result = mapped(described, result)
        for record, is_unchanged in arguments.records:
            if not is_unchanged():
                adapter: Any = TYPES[type(record)]
                parts = known[id(record)], *mapped(described, adapter.split(record))
                self._objects.append((Value(), adapter.fill, parts))
        changes = [(known[id(watched)], *watched.changes()) for watched in arguments.dicts]
        self._writes = [(given, gone, mapped(described, new)) for given, gone, new in changes if gone or new]
        self.reads = values_in([self.result, self._writes, [parts for _, _, parts in self._objects]])

    def build(self, values: Values) -> Any:
        for value, join, parts in self._objects:
            values[value] = join(*resolved(parts, values))
        for given, gone, new in self._writes:
            for key in gone:
                values[given].pop(key, None)
            values[given].update(resolved(new, values))
        return resolved(self.result, values)


def copied(arguments: Any) -> Any:
    """With containers of their own, which a call may write to."""
    copies: dict[int, tuple[Any, Any]] = {}

    def copy(given: Any) -> Any:
        if id(given) not in copies:
            copies[id(given)] = given, made(given)
        return copies[id(given)][1]

    def made(given: Any) -> Any:
        kind = type(given)
        if kind is dict:
            return {key: copy(value) for key, value in given.items()}
        if kind in (list, tuple) or (isinstance(given, tuple) and hasattr(kind, "_make") and kind not in TYPES):
            return getattr(kind, "_make", kind)(map(copy, given))
        adapter = adapter_for(kind)
        if adapter is None or adapter.join_argument is not None:
            return given
        return adapter.join(*map(copy, (adapter.split_argument or adapter.split)(given)))

    return copy(arguments)


def agree(got: Any, want: Any, tolerance: float) -> bool:
    """Whether two results are the same but for rounding, which may also tip a few integers."""
    if got is want or ((adapter := TYPES.get(type(want))) and adapter.is_cache):
        return True
    if (isinstance(got, tuple) and isinstance(want, tuple)) or type(got) is type(want) is list:
        return len(got) == len(want) and all(agree(*pair, tolerance) for pair in zip(got, want, strict=True))
    if isinstance(got, Tensor) and isinstance(want, Tensor):
        return (got.shape, got.dtype, got.device) == (want.shape, want.dtype, want.device) and _close(
            got, want, tolerance
        )
    if type(got) is not type(want):
        return False
    if adapter:
        contents = adapter.contents or adapter.split
        return agree(contents(got), contents(want), tolerance)
    if type(want) is dict:
        keys: list[Hashable] = list(want)
        return got.keys() == want.keys() and all(agree(got[key], want[key], tolerance) for key in keys)
    if type(want) is float:
        return _close(torch.tensor(got), torch.tensor(want), tolerance)
    return bool(np.array_equal(got, want))


def _close(got: Tensor, want: Tensor, tolerance: float) -> bool:
    if not want.is_floating_point():
        return bool((got != want).sum() <= tolerance * want.numel())
    finite = want.isfinite()
    if not torch.equal(finite, got.isfinite()):
        return False
    # Rounding stops shrinking at the least normal number, and an untrained network fades below that in fp16.
    least = torch.finfo(want.dtype).smallest_normal
    got, want = got.float().where(finite, 0), want.float().where(finite, 0)
    return bool((got - want).norm() <= tolerance * want.abs().clamp(min=least).norm())


def needs_gradients(tree: Any) -> bool:
    for leaf in leaves(tree):
        if adapter := adapter_for(type(leaf)):
            if needs_gradients(adapter.split(leaf) if adapter.fill else getattr(leaf, "features", None)):
                return True
        elif isinstance(leaf, Tensor) and leaf.requires_grad:
            return True
    return False
