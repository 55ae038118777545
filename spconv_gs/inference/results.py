"""Rebuilds a module's result from each call's values, and repeats its writes to the caller's dicts."""

import functools
from collections.abc import Callable, Hashable
from typing import Any

import numpy as np
import torch
from torch import Tensor

from spconv_gs.inference.adapters import TYPES, adapter_for
from spconv_gs.inference.arguments import Arguments, has_attributes
from spconv_gs.inference.recorder import Recorder
from spconv_gs.inference.sizes import is_number
from spconv_gs.inference.values import CONSTANTS, Untraceable, Value, Values, leaves, resolver, tuple_like, values_in


class _Description:
    """A result in terms of values. Closures that call each other would leave the recorded tensors to the collector."""

    def __init__(self, known: dict[int, Value], recorder: Recorder, is_models: Callable[[Any], bool]) -> None:
        self._known, self._recorder, self._is_models = dict(known), recorder, is_models
        self._alive: list[Any] = []
        # Each object is made once, after its parts.
        self.objects: list[tuple[Value, Callable[..., Any], Any]] = []

    def of(self, part: Any) -> Any:
        if is_number(part):
            return part.value
        if id(part) in self._known:
            return self._known[id(part)]
        if isinstance(part, (*CONSTANTS, type)):
            return part
        if isinstance(part, Tensor | tuple) and has_attributes(part):
            kind = "tensor" if isinstance(part, Tensor) else "tuple"
            raise Untraceable(f"it returns a {kind} that has attributes: return those beside it")
        if isinstance(part, tuple) and type(part) is not torch.Size:
            return tuple_like(part, list(map(self.of, part)))
        self._alive.append(part)
        self._known[id(part)] = self._recorder.value_of(part) if isinstance(part, Tensor) else self._made(part)
        return self._known[id(part)]

    def _made(self, part: Any) -> Value:
        join, parts = (lambda: part, ()) if self._is_models(part) else _taken_apart(part)
        self.objects.append((value := Value(), join, self.of(parts)))
        return value


class OutputSpec:
    def __init__(self, result: Any, arguments: Arguments, recorder: Recorder, is_models: Callable[[Any], bool]) -> None:
        description = _Description(arguments.originals, recorder, is_models)
        described, objects = description.of, description.objects
        self.result = described(result)
        for record, is_unchanged in arguments.records:
            if not is_unchanged():
                adapter: Any = TYPES[type(record)]
                parts = described(record), *described(adapter.split(record))
                objects.append((Value(), adapter.fill, parts))
        changes = [(described(watched), *watched.changes()) for watched in arguments.dicts]
        writes = [
            (given, described(tuple(gone)), described(tuple(new.items())))
            for given, gone, new in changes
            if gone or new
        ]
        self.reads = values_in([self.result, writes, [parts for _, _, parts in objects]])
        self._objects = [(value, join, resolver(parts)) for value, join, parts in objects]
        self._writes, self._result = list(map(resolver, writes)), resolver(self.result)

    def build(self, values: Values) -> Any:
        for value, join, parts in self._objects:
            values[value] = join(*parts(values))
        for write in self._writes:
            given, gone, new = write(values)
            for key in gone:
                given.pop(key, None)
            given.update(new)
        return self._result(values)


def _taken_apart(part: Any) -> tuple[Callable[..., Any], tuple[Any, ...]]:
    """A function, and the arguments for which it gives the like."""
    kind = type(part)
    if kind in (list, torch.Size):
        return kind, (tuple(part),)
    if kind is slice:
        return slice, (part.start, part.stop, part.step)
    if kind is dict:
        return lambda keys, values: dict(zip(keys, values, strict=True)), (tuple(part), tuple(part.values()))
    if kind is np.ndarray and part.dtype != object:
        return part.copy, ()
    if adapter := adapter_for(kind):
        return adapter.join, adapter.split(part)
    raise Untraceable(f"it returns a {kind.__name__}: return tensors, containers or dataclasses")


def copied(given: Any, copies: dict[int, tuple[Any, Any]] | None = None) -> Any:
    """Arguments with containers of their own, which a call may write to."""
    copies = {} if copies is None else copies
    if id(given) not in copies:
        copies[id(given)] = given, _rebuilt(given, functools.partial(copied, copies=copies))
    return copies[id(given)][1]


def _rebuilt(given: Any, copy: Callable[[Any], Any]) -> Any:
    kind = type(given)
    if kind is dict:
        return {key: copy(value) for key, value in given.items()}
    if kind in (list, tuple) or (isinstance(given, tuple) and hasattr(kind, "_make") and kind not in TYPES):
        return getattr(kind, "_make", kind)(map(copy, given))
    adapter = adapter_for(kind)
    if adapter is None or adapter.join_argument is not None:
        return given
    return adapter.join(*map(copy, (adapter.split_argument or adapter.split)(given)))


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
