"""A plain function that needs a varying value as a constant runs as one eager step, and the trace around it holds."""

import inspect
from collections.abc import Callable
from types import FunctionType
from typing import Any

from torch import Tensor

from spconv_gs.inference.values import CONSTANTS, mapped
from spconv_gs.inference.watcher import frames_of_model, runs_users_code

Function = Callable[..., Any]


def running_functions() -> set[Function]:
    """The user's own, at the top level of their modules."""
    found: set[Function] = set()
    for frame in frames_of_model():
        function = frame.f_globals.get(frame.f_code.co_name)
        if type(function) is not FunctionType or not runs_users_code(frame):
            continue
        if getattr(inspect.unwrap(function), "__code__", None) is frame.f_code:
            found.add(function)
    return found


def as_one_step(function: Function, record: Function) -> Function:
    """What stands in for it while the model is recorded. `record` takes what `__torch_function__` does."""

    def step(*args: Any, **kwargs: Any) -> tuple[Any, str]:
        """The trace checks the text, as it does any that a step gives."""
        result = function(*args, **kwargs)
        return mapped(_distinct, result), repr(mapped(_kind_of, result))

    def stand_in(*args: Any, **kwargs: Any) -> Any:
        # It might write to a container or an object.
        if not all(isinstance(each, (Tensor, *CONSTANTS)) for each in (*args, *kwargs.values())):
            return function(*args, **kwargs)
        return record(step, (), args, kwargs)[0]

    step.__name__ = f"{function.__name__}()"
    return stand_in


def _distinct(leaf: Any) -> Any:
    """It may return its argument in one call, and not in the next."""
    return leaf.view_as(leaf) if isinstance(leaf, Tensor) else leaf


def _kind_of(leaf: Any) -> Any:
    return (leaf.dtype, leaf.device) if isinstance(leaf, Tensor) else type(leaf)
