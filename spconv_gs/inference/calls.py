"""The steps outside the closed set: any other function of torch or of numbers, and checks of what the model assumed."""

import contextlib
import functools
import math
from collections.abc import Callable, Iterator, Set
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor

from spconv_gs.inference.steps import Step
from spconv_gs.inference.values import Stale, Value, Values, leaves, resolver, values_in

CASTS = {"to", "type", "float", "half", "bfloat16"}
_OPERATORS = {"add", "sub", "mul", "div", "truediv", "floordiv", "mod", "pow", "and", "or", "xor", "lshift", "rshift"}


def name_of(function: Any) -> str:
    """One for all spellings: `add` for `torch.add`, `Tensor.__add__` and `__radd__`, and `add_` for `__iadd__`."""
    if function is torch.batch_norm:
        return "torch.batch_norm"
    name = getattr(function, "__name__", "")
    if name == "__get__":
        name = getattr(function.__self__, "__name__", None) or function.__self__.fget.__name__
    if namespace := getattr(function, "namespace", None):
        return f"{namespace}.{name.partition('.')[0]}"
    if not name.startswith("__"):
        return name
    name = name.strip("_")
    return {"r": name[1:], "i": f"{name[1:]}_"}.get(name[0], name) if name[1:] in _OPERATORS else name


@dataclass(eq=False)
class Call(Step):
    # One for each leaf of the result.
    outs: list[Value]
    function: Callable[..., Any]
    args: Any
    kwargs: dict[str, Any]
    # Whether the result counts as one leaf, whatever it is.
    whole: bool = False
    # Why it cannot run on padded rows. That is empty before the first sparse layer, and None if it can.
    reason: str | None = ""
    # The model ran it in place, on a tensor that it had no other name for.
    on_a_copy: bool = False
    mutates: list[Value] = field(default_factory=list)
    # For a batch norm in training, its count of batches.
    counter: Value | None = None
    autocast: tuple[str, torch.dtype] | None = None
    # None where it is the caller's.
    grad: bool | None = None
    # Whether another call may get more or fewer results from it, or other axes.
    varies: bool = False
    # Whether the model's code may catch its errors, and take another way.
    may_be_caught: bool = False
    # As for a `Check`.
    functions: Set[Callable[..., Any]] = frozenset()

    @property
    def name(self) -> str:
        return name_of(self.function)

    @property
    def checks(self) -> bool:
        return self.varies or self.may_be_caught

    @property
    def reads(self) -> list[Value]:
        return values_in((self.args, self.kwargs, self.counter))

    @property
    def writes(self) -> list[Value]:
        return [*self.outs, *(out.rows.count for out in self._counted)]  # type: ignore[union-attr]

    @property
    def reads_sizes(self) -> bool:
        """Of a tensor, and none of its contents."""
        return self.name in ("size", "_width")

    @property
    def may_index_by_a_tensor(self) -> bool:
        """Torch takes a tensor of one integer for an index, a size or an axis."""
        others = (value for value in values_in((self.args, self.kwargs))[1:] if value.is_tensor)
        return any(not value.dtype.is_floating_point and math.prod(value.shape) == 1 for value in others)

    @property
    def _counted(self) -> list[Value]:
        return [out for out in self.outs if out.rows is not None and not out.paddable]

    def argument(self, position: int, name: str, default: Any = None) -> Any:
        return self.args[position] if position < len(self.args) else self.kwargs.get(name, default)

    def note_modes(self, device_type: str, callers_grad: bool) -> None:
        if torch.amp.is_autocast_available(device_type) and torch.is_autocast_enabled(device_type):
            self.autocast = device_type, torch.get_autocast_dtype(device_type)
        if torch.is_grad_enabled() != callers_grad:
            self.grad = not callers_grad

    @functools.cached_property
    def _resolvers(self) -> tuple[Callable[[Values], Any], Callable[[Values], Any]]:
        return resolver(self.args), resolver(self.kwargs)

    def operands(self, values: Values) -> tuple[Any, dict[str, Any]]:
        of_args, of_kwargs = self._resolvers
        args, kwargs = of_args(values), of_kwargs(values) if self.kwargs else {}
        return (args[0].clone(), *args[1:]) if self.on_a_copy else args, kwargs

    def run(self, values: Values) -> None:
        if self.counter is not None:
            values[self.counter].add_(1)
        try:
            self.apply(values, *self.operands(values))
        except Exception as error:
            if isinstance(error, Stale) or not self.may_be_caught:
                raise
            raise Stale(f"{self.place}it catches a {type(error).__name__}: test for its cause") from None

    def apply(self, values: Values, args: Any, kwargs: dict[str, Any]) -> None:
        if self.autocast is None and self.grad is None:
            result = self.function(*args, **kwargs)
        else:
            with (
                _autocast(*self.autocast) if self.autocast else contextlib.nullcontext(),
                contextlib.nullcontext() if self.grad is None else torch.set_grad_enabled(self.grad),
            ):
                result = self.function(*args, **kwargs)
        results = [result] if self.whole or isinstance(result, Tensor | int) else leaves(result)
        if len(results) != len(self.outs):
            raise Stale(f"{self.place}the number of results of `{self.name}` varies", self.functions)
        for out, value in zip(self.outs, results, strict=True):
            values[out] = value
            if out.is_tensor and not out.paddable:
                if value.ndim != len(out.shape):
                    raise Stale(f"{self.place}the number of axes after `{self.name}` varies", self.functions)
                if out.rows is not None:
                    values[out.rows.count] = value.shape[0]


@dataclass(eq=False)
class Check(Step):
    value: Value
    expected: Any
    # The user's plain functions that it ran in.
    functions: Set[Callable[..., Any]]

    @property
    def checks(self) -> bool:
        return True

    @property
    def writes(self) -> list[Value]:
        return []

    def run(self, values: Values) -> None:
        if values[self.value] != self.expected:
            reason = "it takes a size or a value that varies for a constant: keep it a tensor, or use item() for int()"
            raise Stale(self.place + reason, self.functions)


@contextlib.contextmanager
def _autocast(device_type: str, dtype: torch.dtype) -> Iterator[None]:
    """At a fraction of the cost of torch's own. It has no cache, whose casts a graph would keep."""
    outer, cached = torch.get_autocast_dtype(device_type), torch.is_autocast_cache_enabled()
    enabled = torch.is_autocast_enabled(device_type)
    torch.set_autocast_dtype(device_type, dtype)
    torch.set_autocast_cache_enabled(False)
    torch.set_autocast_enabled(device_type, True)
    try:
        yield
    finally:
        torch.set_autocast_enabled(device_type, enabled)
        torch.set_autocast_cache_enabled(cached)
        torch.set_autocast_dtype(device_type, outer)
