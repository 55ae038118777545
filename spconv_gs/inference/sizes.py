"""Numbers that may differ from call to call. The model's code computes with them as with `int` and `float`.

Arithmetic is recorded. Whatever needs the number itself, as a branch does, records a check of it.
"""

import math
import numbers
import operator
from collections.abc import Callable
from typing import Any, NoReturn, Protocol

import numpy as np
import torch

from spconv_gs.inference.values import Value


class Arithmetic(Protocol):
    def compute(self, function: Callable[..., Any], *operands: Any) -> Any: ...

    def pin(self, number: "Number") -> Any: ...


class Number:
    def __init__(self, arithmetic: Arithmetic, value: Value, actual: Any) -> None:
        self.arithmetic, self.value, self.actual = arithmetic, value, actual

    @property  # type: ignore[misc]
    def __class__(self) -> type:
        """So that `isinstance` takes it for what it stands for."""
        return type(self.actual)

    @property
    def node(self) -> NoReturn:
        """Torch asks for it in the few functions that a recording does not see."""
        raise AttributeError("`torch.FloatTensor` and its like take no number that varies: use `tensor` or `empty`")

    def __bool__(self) -> bool:
        return self != 0

    def __array__(self, dtype: Any = None, copy: Any = None) -> np.ndarray:
        return np.array(self.arithmetic.pin(self), dtype)

    def __array_ufunc__(self, ufunc: np.ufunc, method: str, *operands: Any, **options: Any) -> Any:
        """As an array it would widen the other operands, which a plain number does not."""
        plain = [self.arithmetic.pin(each) if is_number(each) else each for each in operands]
        return getattr(ufunc, method)(*plain, **options)

    def __deepcopy__(self, memo: Any) -> "Number":
        return self


class Integer(Number, torch.SymInt):
    """Torch's functions take a SymInt wherever they take a size."""


class Real(Number, torch.SymFloat):
    pass


def is_number(value: object) -> bool:
    return type(value) in (Integer, Real)


def _computed(function: Callable[..., Any], reflected: bool = False) -> Callable[..., Any]:
    def method(self: Number, *others: Any) -> Any:
        if not all(isinstance(other, numbers.Number | np.bool_) for other in others):
            return NotImplemented
        if not all(isinstance(other, int | float | np.integer) for other in others):
            # Such as a fraction or NumPy's float32, which computes in its own type.
            pinned = self.arithmetic.pin(self), *others
            return function(*(pinned[::-1] if reflected else pinned))
        operands = (self, *(other.item() if isinstance(other, np.number) else other for other in others))
        operands = operands[::-1] if reflected else operands
        if function is operator.pow and isinstance(operands[1], int):
            bool(operands[1] < 0)  # That decides whether it gives an integer.
        return self.arithmetic.compute(function, *operands)

    return method


def _pinned(function: Callable[..., Any]) -> Callable[..., Any]:
    return lambda self, *others: function(self.arithmetic.pin(self), *others)


for _name in ("add", "sub", "mul", "truediv", "floordiv", "mod", "pow", "lshift", "rshift", "and", "or", "xor"):
    for _prefix in ("", "r"):
        setattr(Number, f"__{_prefix}{_name}__", _computed(getattr(operator, f"__{_name}__"), bool(_prefix)))
for _name in ("eq", "ne", "lt", "le", "gt", "ge", "neg", "pos", "abs", "invert"):
    setattr(Number, f"__{_name}__", _computed(getattr(operator, _name)))
for _name, _function in dict(sym_max=max, sym_min=min, ceil=math.ceil, floor=math.floor, round=round).items():
    setattr(Number, f"__{_name}__", _computed(_function))  # type: ignore[arg-type]
for _plain in (int, float, operator.index, hash, repr, str, format, divmod, math.trunc):
    setattr(Number, f"__{_plain.__name__}__", _pinned(_plain))
for _name in ("is_integer", "bit_length", "as_integer_ratio"):
    setattr(Number, _name, _pinned(operator.methodcaller(_name)))
