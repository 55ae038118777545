"""Follows the Python code of a model while it is recorded, as a profiler would."""

import argparse
import builtins
import contextlib
import itertools
import sys
import threading
from collections.abc import Callable, Iterator
from types import CodeType, FrameType
from typing import Any

import torch
from torch import Tensor, nn

from spconv_gs import _torch
from spconv_gs.inference import bytecode
from spconv_gs.inference.sizes import is_number
from spconv_gs.inference.snapshot import is_special
from spconv_gs.inference.state import State, is_library, is_users
from spconv_gs.inference.values import Untraceable

# With these, code may use an attribute that it does not name.
_BY_ANY_NAME = {"vars", "attrgetter", "methodcaller", "__dict__"}
# With these, it may use any of its globals.
_TO_ALL_GLOBALS = {"globals", "__globals__", "f_globals"}
# Python's modules in C that only compute. The others reach the world outside the model, or keep state of their own.
_COMPUTING = set(
    """abc ast bisect builtins cmath codecs collections decimal functools gc heapq imp itertools json math opcode
    operator re sre statistics string struct sys types typing unicodedata warnings weakref""".split()  # noqa: SIM905
)
# A tensor leaves the trace through the first. The rest have effects, or answers that a recording cannot keep.
_OUT_OF_SIGHT = {"_to_dlpack", "print", "input", "__subclasses__", *_torch.TESTS_FOR_MODES}
_READS_A_NAMESPACE = (argparse.Namespace.__eq__.__code__, argparse.Namespace.__repr__.__code__)
_DISTRIBUTING = ("torch.nn.parallel", "torch.distributed.fsdp")
_SETS_SAVING_HOOKS = torch.autograd.graph.saved_tensors_hooks.__enter__.__code__


class Watcher:
    """Tells `state` what each function may use, and stops at a call whose effect a trace would not repeat."""

    def __init__(self, state: State, with_gradients: bool, stand_ins: dict[int, Callable[..., Any]]) -> None:
        """The `stand_ins` take the places of global functions, by their ids."""
        self._state, self._with_gradients, self._stand_ins = state, with_gradients, stand_ins
        self._known: set[CodeType] = set()
        self._thread = threading.get_ident()
        # While the model is recorded, these hide Python's own in the globals of its code.
        self._by_name = {each.__name__: self._naming(each) for each in (getattr, hasattr, setattr)}
        self.builtins = {"len": _len, "type": _Type, "isinstance": _isinstance} | self._by_name
        self._undoing = contextlib.ExitStack()
        self.refusal: str | None = None
        self.compares_identities = self.asks_for_grad_mode = False

    def __call__(self, frame: FrameType, event: str, function: Any) -> None:
        try:
            if event == "call" and self._with_gradients and _changes_gradients(frame):
                frame = frame.f_back or frame
                raise Untraceable(
                    "it trains through a torch.autograd.Function, a checkpoint or a backward hook: "
                    "keep the sparse layers in modules that have none"
                )
            if event == "call" and frame.f_code not in self._known:
                self._enter(frame)
            elif event == "c_call" and function.__name__ in _torch.SETTERS:
                raise Untraceable("it changes a setting of torch, or seeds a generator: do that outside it")
            elif event == "c_call" and function is torch.is_grad_enabled:
                self.asks_for_grad_mode |= runs_users_code(frame)
            elif event == "c_call" and _reads_a_setting(frame, function):
                self._state.snapshot.note_setting(function)
            elif event == "c_call" and not is_library(frame.f_globals.get("__name__")):
                _check_builtin(function)
        except Untraceable as refusal:
            self.refusal = f"{place_of(frame)}{refusal}"
            raise Untraceable(self.refusal) from None

    def _enter(self, frame: FrameType) -> None:
        code, scope = frame.f_code, frame.f_globals
        self._known.add(code)
        module = scope.get("__name__")
        # Ranks record at different times, so a recording must send nothing.
        if module == "torch.distributed.distributed_c10d" and "async_op" in code.co_varnames:
            raise Untraceable(f"it calls torch.distributed's {code.co_name}: move that out of it")
        if module == "torch.nn.utils.parametrize" and code.co_name == "get_cached_parametrization":
            raise Untraceable("it runs under parametrize.cached(), whose weights a trace would keep: call it outside")
        if scope is torch.vmap.__globals__:
            raise Untraceable("it uses torch.func: move that out of it")
        if str(module).startswith(_DISTRIBUTING):
            raise Untraceable("it calls a part that DDP or FSDP has wrapped: optimize what lies inside that part")
        if str(module).startswith(str(__package__)):
            return
        names = bytecode.names_in(code)
        if not runs_users_code(frame):
            self._state.follow(names, any_attribute=code in _READS_A_NAMESPACE)
            self._hide({} if is_library(module) else self._by_name, names, scope)
            return
        if "is_inference_mode_enabled" in names:
            raise Untraceable("it asks for inference mode, which a recording turns off: ask for is_grad_enabled()")
        self.compares_identities |= bytecode.compares_identities(code)
        self._state.follow(names, any_attribute=not names.isdisjoint(_BY_ANY_NAME))
        named = bytecode.globals_in(code)
        if not names.isdisjoint(_TO_ALL_GLOBALS):
            named = {name for name in (*names, *scope) if not is_special(name)}
        self._state.follow_globals(named, scope)
        self._state.add(bytecode.imported_by(code, scope))
        if "argv" in names:
            self._state.add([sys.argv])
        if names >= {"sys", "modules"}:
            self._state.add(map(sys.modules.get, {str(module), *names}))
        self._hide(self.builtins, names, scope)
        for holder, name in self._state.followed_globals(names) if self._stand_ins else ():
            if stand_in := self._stand_ins.get(id(holder[name])):
                self._undoing.callback(holder.update, {name: holder[name]})
                holder[name] = stand_in

    def _hide(self, equivalents: dict[str, Any], names: set[str], scope: dict[str, Any]) -> None:
        for name in (names & equivalents.keys()) - scope.keys():
            scope[name] = equivalents[name]
            self._undoing.callback(scope.pop, name)

    def _naming(self, function: Callable[..., Any]) -> Callable[..., Any]:
        def named(holder: Any, name: str, *others: Any) -> Any:
            if threading.get_ident() == self._thread:
                self._state.follow({name})
            return function(holder, name, *others)

        return named

    def close(self) -> None:
        self._undoing.close()


def _changes_gradients(frame: FrameType) -> bool:
    return frame.f_code is _SETS_SAVING_HOOKS or _torch.in_autograd_function()


def _len(sized: Any) -> int:
    """Python's own would turn a number of rows into a constant."""
    return sized.shape[0] if isinstance(sized, Tensor) and sized.ndim else builtins.len(sized)


def _isinstance(thing: Any, kinds: Any) -> bool:
    """Python's own would take a size for a SymInt."""
    return isinstance(thing.actual if is_number(thing) else thing, kinds)


class _LikeType(type):
    def __call__(cls, *args: Any, **kwargs: Any) -> Any:
        kind = type(*args, **kwargs)
        return args[0].__class__ if len(args) == 1 and kind.__module__.startswith(str(__package__)) else kind

    def __instancecheck__(cls, thing: Any) -> bool:
        return isinstance(thing, type)


class _Type(type, metaclass=_LikeType):
    """Python's own would tell a stand-in from what it stands for."""


def _reads_a_setting(frame: Any, function: Any) -> bool:
    """One of torch's, for the user's own code."""
    if function.__module__ not in ("torch", "torch._C"):
        return False
    while function.__name__.startswith("_get_") and str(frame.f_globals.get("__name__")).startswith("torch.backends"):
        if runs_users_code(frame := frame.f_back):
            return True
    return function.__name__ in _torch.GETTERS and runs_users_code(frame)


def _check_builtin(function: Any) -> None:
    # A method belongs to the class that defines it.
    owners = (base for base in type(function.__self__).__mro__[::-1] if function.__name__ in vars(base))
    module = function.__module__ or next(owners, type(function.__self__)).__module__
    name = getattr(function, "__qualname__", function)
    if is_users(module):
        raise Untraceable(f"it calls {name} of the extension {module}: register that with torch.library")
    is_outside = not (is_library(module) or module.lstrip("_") in _COMPUTING)
    if is_outside or function.__name__ in _OUT_OF_SIGHT:
        called = f"{name} of the module {module}" if is_outside else name
        raise Untraceable(f"it calls {called}, which a trace would not repeat: move that out of it")


def frames_of_model(innermost: FrameType | None = None) -> Iterator[FrameType]:
    frame: FrameType | None = innermost or sys._getframe(1)
    while frame is not None and not frame.f_globals.get("__name__", "").endswith("inference.tracing"):
        yield frame
        frame = frame.f_back


def runs_users_code(frame: FrameType) -> bool:
    return is_users(frame.f_globals.get("__name__"))


def called_by_user() -> bool:
    """Whether the user's own code has called the operation that is being recorded, and no library's."""
    outside = (frame for frame in frames_of_model() if frame.f_globals.get("__package__") != __package__)
    return any(map(runs_users_code, itertools.islice(outside, 1)))


def may_be_caught() -> bool:
    """Whether the user's own code may catch an error of the operation that is being recorded."""
    return any(runs_users_code(frame) and bytecode.catches(frame.f_code) for frame in frames_of_model())


def place_of(innermost: FrameType | None = None) -> str:
    """The innermost line of the user's own code, or else the layer, with a colon."""
    layer = ""
    for frame in frames_of_model(innermost):
        if runs_users_code(frame):
            return f"{frame.f_code.co_filename}:{frame.f_lineno}: "
        if not layer and frame.f_code.co_name == "forward" and isinstance(frame.f_locals.get("self"), nn.Module):
            layer = f"{type(frame.f_locals['self']).__name__}: "
    return layer
