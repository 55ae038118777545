"""Follows the Python code of a model while it is recorded, as a profiler would."""

import builtins
import sys
from types import CodeType, FrameType
from typing import Any

import torch
from torch import Tensor, nn

from spconv_gs.inference.state import State, is_library, is_standard
from spconv_gs.inference.values import Untraceable

# With these, code may use an attribute that it does not name.
_BY_ANY_NAME = {"getattr", "setattr", "vars", "globals", "attrgetter", "__dict__", "__getattribute__"}
# Their functions read or change the world outside the model.
_WITH_EFFECTS = {"time", "_random", "posix", "nt", "io", "_io", "_socket", "datetime", "_datetime", "_queue"}
_CHANGES_GRADIENTS = (
    torch.autograd.Function.apply.__func__.__code__,  # type: ignore[attr-defined]
    torch.autograd.graph.saved_tensors_hooks.__enter__.__code__,
)


class Watcher:
    """Tells `state` what each function may use, and stops at a call whose effect a trace would not repeat."""

    def __init__(self, state: State, with_gradients: bool) -> None:
        self._state, self._with_gradients = state, with_gradients
        self._known: set[CodeType] = set()
        self._with_len: list[dict[str, Any]] = []
        self.refusal: Untraceable | None = None

    def __call__(self, frame: FrameType, event: str, function: Any) -> None:
        try:
            if event == "call" and frame.f_code not in self._known:
                self._enter(frame)
            elif event == "c_call" and not is_library(frame.f_globals.get("__name__")):
                _check_builtin(function)
        except Untraceable as refusal:
            self.refusal = Untraceable(f"{place_of(frame)}{refusal}")
            raise self.refusal from None

    def _enter(self, frame: FrameType) -> None:
        code, scope = frame.f_code, frame.f_globals
        self._known.add(code)
        module = scope.get("__name__")
        if self._with_gradients and code in _CHANGES_GRADIENTS:
            raise Untraceable("it trains through a torch.autograd.Function, a checkpoint or a backward hook")
        # Ranks record at different times, so a recording must send nothing.
        if module == "torch.distributed.distributed_c10d" and "async_op" in code.co_varnames:
            raise Untraceable(f"it calls torch.distributed's {code.co_name}: move that out of it")
        if str(module).startswith(str(__package__)):
            return
        names = {*code.co_names, *(each for each in code.co_consts if type(each) is str)}
        if is_library(module) or is_standard(module):
            self._state.follow(names)
            return
        self._state.follow(names if names.isdisjoint(_BY_ANY_NAME) else None, scope)
        if "len" in names and "len" not in scope:
            scope["len"] = _len
            self._with_len.append(scope)

    def close(self) -> None:
        for scope in self._with_len:
            del scope["len"]


def _len(sized: Any) -> int:
    """Python's own would turn a number of rows into a constant."""
    return sized.shape[0] if isinstance(sized, Tensor) and sized.ndim else builtins.len(sized)


def _check_builtin(function: Any) -> None:
    module = function.__module__ or type(function.__self__).__module__
    name = getattr(function, "__qualname__", function)
    if module in _WITH_EFFECTS or module == "random" or function in (print, input):
        raise Untraceable(f"it calls {name}, which a trace would not repeat: move that out of it")
    if not (
        is_library(module) or is_standard(module) or isinstance(function.__self__, dict | list | set | tuple | Tensor)
    ):
        raise Untraceable(f"it calls {name} of the extension {module}: register that with torch.library")


def place_of(frame: FrameType | None = None) -> str:
    """The innermost line of the user's own code, or else the layer, with a colon."""
    frame, layer = frame or sys._getframe(1), ""
    while frame is not None and not frame.f_globals.get("__name__", "").endswith("inference.tracing"):
        module = frame.f_globals.get("__name__")
        if not (is_library(module) or is_standard(module)):
            return f"{frame.f_code.co_filename}:{frame.f_lineno}: "
        if not layer and frame.f_code.co_name == "forward" and isinstance(frame.f_locals.get("self"), nn.Module):
            layer = f"{type(frame.f_locals['self']).__name__}: "
        frame = frame.f_back
    return layer
