"""The Python state that a model's code can reach: attributes, closures, globals and what they hold.

A trace holds while that state is as it was. Only attributes whose names occur in code that ran are followed, which
keeps a model's trainer or dataset out unless it uses them.
"""

import builtins
import functools
import gc
import io
import operator
import os
import sys
import types
import weakref
from collections import OrderedDict, deque
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, MappingView, Set
from types import FunctionType, ModuleType
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from spconv_gs.inference.snapshot import Snapshot, is_special
from spconv_gs.inference.values import CONSTANTS, Untraceable

LIBRARIES = ("torch", "numpy", "sympy", "triton", "spconv_gs", "kernel_maps")
_MOST_ENTRIES = 200_000
_ADVANCING = (Iterator, torch.Generator, np.random.Generator, np.random.RandomState)
_SCRIPTED = (torch.jit.ScriptFunction, torch.ScriptMethod, torch.jit.ScriptModule)
# They stand for other objects, and always for the same ones.
_WRAPPERS = (
    *(types.MethodType, types.BuiltinMethodType, types.MethodWrapperType, functools.partial),
    *(staticmethod, classmethod, property, types.MappingProxyType, MappingView, slice),
)
_FOR_CALLS = ("__call__", "__wrapped__")
_FIELDS = (types.MemberDescriptorType, types.GetSetDescriptorType)
_CACHING = type(functools.cache(len))


def is_library(module_name: Any) -> bool:
    return str(module_name).partition(".")[0] in LIBRARIES


def is_standard(module_name: Any) -> bool:
    return str(module_name).partition(".")[0] in sys.stdlib_module_names


def is_users(module_name: Any) -> bool:
    return not (is_library(module_name) or is_standard(module_name))


class _Unnamed(NamedTuple):
    """The names in one place that no code has used yet, and what takes note of them once it does."""

    names: set[str]
    note: Callable[[list[str]], list[Any]]
    in_module: bool = False


class State:
    """Takes note of each part before the code that names it runs. For a copy, of all but what is global."""

    def __init__(self, roots: Iterable[Any], for_copy: bool = False) -> None:
        self.snapshot = Snapshot()
        self._names: set[str] = set()
        self._for_copy = self._any_attribute = for_copy
        self._seen: dict[int, Any] = {}
        self._unnamed: list[_Unnamed] = []
        # Each by its id, with the names there that no code has used yet, and those that count if they are added.
        self._globals: dict[int, tuple[dict[str, Any], _Unnamed, set[str]]] = {}
        self._fields: dict[type, list[str]] = {}
        self.add(roots)

    def found(self, kind: Any) -> list[Any]:
        return [each for each in self._seen.values() if isinstance(each, kind)]

    @property
    def ids(self) -> Set[int]:
        return self._seen.keys()

    def holds(self, thing: Any) -> bool:
        return id(thing) in self._seen

    def follow_globals(self, names: set[str], scope: dict[str, Any]) -> None:
        """No other name counts, as a script's loop may have `features` or `data` among the same globals."""
        for each in (scope, vars(builtins)):
            _, unnamed, wanted = self._scope(each)
            wanted |= names
            self.add(_take(unnamed, names))

    def followed_globals(self, names: set[str]) -> list[tuple[dict[str, Any], str]]:
        scopes = self._globals.values()
        return [(scope, name) for scope, left, _ in scopes for name in (names - left.names) & scope.keys()]

    def follow(self, names: set[str], any_attribute: bool = False) -> None:
        """Code that uses these names is about to run."""
        if any_attribute > self._any_attribute or not names <= self._names:
            self._names |= names
            self._any_attribute |= any_attribute
            self._unnamed = [each for each in self._unnamed if each.names]
            self.add([value for each in self._unnamed for value in self._take_named(each)])

    def restore(self) -> str | None:
        return self.snapshot.restore(self._names)

    def finish(self, hidden: Collection[str]) -> None:
        """Another thread's recording may put the `hidden` builtins among the same globals, so those never count."""
        wanted = {
            key: (self._names if self.holds(scope) else names) - set(hidden)
            for key, (scope, _, names) in self._globals.items()
        }
        self.snapshot.finish(wanted, self._names)
        self._unnamed.clear()
        self._globals.clear()

    def add(self, roots: Iterable[Any]) -> None:
        pending = list(roots)
        while pending:
            thing = pending.pop()
            is_constant = isinstance(thing, CONSTANTS) and not is_users(type(thing).__module__)
            if not is_constant and id(thing) not in self._seen:
                self._seen[id(thing)] = thing
                pending += self._parts(thing)
            if len(self.snapshot) > _MOST_ENTRIES and not self._for_copy:
                raise Untraceable(f"its code can reach over {_MOST_ENTRIES} Python objects: keep such data out of it")

    def _parts(self, thing: Any) -> Iterable[Any]:
        kind = type(thing)
        if kind.__name__ == "Runner" and is_library(kind.__module__):
            return [thing.own_forward]
        if isinstance(thing, Tensor):
            return self._shared(vars(thing))
        if thing is os or thing is os.getenv:
            return [os.environ]
        if isinstance(thing, ModuleType):
            return () if self._for_copy else self._module(thing)
        if id(thing) in self._globals:
            return self._named(self._scope(thing)[1])
        if isinstance(thing, type):
            if is_standard(thing.__module__) and not issubclass(thing, Mapping):
                return ()
            if self._for_copy and (is_library(thing.__module__) or _is_global(thing)):
                return ()
            (bases,) = self.snapshot.note_attributes(thing, ["__bases__"])
            return [kind, *bases, *self._shared(vars(thing), thing)]
        if not self._for_copy:
            _refuse_hidden_state(thing)
        return [*self._contents(thing), *self._attributes(thing)]

    def _contents(self, thing: Any) -> Iterable[Any]:
        """What it holds under no name that code would show."""
        snapshot = self.snapshot
        if isinstance(thing, dict):
            return [*(keys := snapshot.note_members(thing)), *snapshot.note_entries(thing, keys)]
        if isinstance(thing, types.SimpleNamespace):  # As a dict is, it is compared and printed in C.
            return [vars(thing)]
        if isinstance(thing, list | deque):
            return snapshot.note_entries(thing, range(len(snapshot.note_members(thing))))
        if isinstance(thing, np.ndarray | set):
            snapshot.note_contents(thing)
        if isinstance(thing, np.ndarray):
            return thing.flat if thing.dtype == object else ()
        if isinstance(thing, tuple | set | frozenset):
            return thing
        if isinstance(thing, FunctionType):
            defaults = snapshot.note_attributes(thing, ["__code__", "__defaults__", "__kwdefaults__"])[1:]
            return *(thing.__closure__ or ()), *defaults
        if isinstance(thing, types.CellType):
            return snapshot.note_attributes(thing, ["cell_contents"])
        if isinstance(thing, weakref.ref):
            return [weakref.ref.__call__(thing)]
        if isinstance(thing, _CACHING):
            return snapshot.note_cache(thing) if is_users(getattr(thing, "__module__", None)) else ()
        if isinstance(thing, operator.attrgetter | operator.methodcaller):
            self.follow(set(), any_attribute=True)
        if isinstance(thing, _WRAPPERS):
            return [part for part in gc.get_referents(thing) if part is not getattr(thing, "__dict__", thing)]
        return ()

    def _attributes(self, thing: Any) -> list[Any]:
        kind, snapshot = type(thing), self.snapshot
        if kind not in self._fields:
            self._fields[kind] = _fields_of(kind)
        parts = [kind]
        if fields := self._fields[kind]:
            parts += self._named(_Unnamed(set(fields), functools.partial(snapshot.note_attributes, thing)))
        if not is_standard(kind.__module__):
            snapshot.note_type(thing)
        if kind is FunctionType:
            return parts + self._shared(vars(thing))
        if kind not in (types.MethodType, OrderedDict) and isinstance(own := getattr(thing, "__dict__", None), dict):
            # A thread-local object has one for each thread.
            snapshot.note_attributes(thing, ["__dict__"])
            parts += self._named(
                _Unnamed(set(snapshot.note_members(own)), functools.partial(snapshot.note_entries, own))
            )
        return parts

    def _shared(self, namespace: Any, of_class: type | None = None) -> list[Any]:
        self.snapshot.note_namespace(namespace, of_class)
        return self._named(_Unnamed(set(namespace), functools.partial(self.snapshot.note_entries, namespace)))

    def _module(self, module: ModuleType) -> list[Any]:
        scope = vars(module)
        if is_users(scope.get("__name__")):
            return [self._scope(scope)[0]]

        def note(names: list[str]) -> list[Any]:
            """A library's variables are its own, but a program may put its functions in the place of the library's."""
            parts = self.snapshot.note_attributes(module, [name for name in names if callable(scope.get(name))])
            replaced = [part for part in parts if is_users(_home_of(part))]
            return [*replaced, *(scope[name] for name in names if isinstance(scope.get(name), ModuleType))]

        return self._named(_Unnamed(set(scope), note, in_module=True))

    def _scope(self, scope: dict[str, Any]) -> tuple[dict[str, Any], _Unnamed, set[str]]:
        def note(names: list[str]) -> list[Any]:
            return self.snapshot.note_entries(scope, [name for name in names if name in scope])

        if id(scope) not in self._globals:
            self.snapshot.note_namespace(scope)
            self._globals[id(scope)] = scope, _Unnamed(set(scope), note, in_module=True), set()
        return self._globals[id(scope)]

    def _named(self, unnamed: _Unnamed) -> list[Any]:
        self._unnamed.append(unnamed)
        return self._take_named(unnamed)

    def _take_named(self, unnamed: _Unnamed) -> list[Any]:
        parts = _take(unnamed, self._names)
        if self._any_attribute and not unnamed.in_module:
            parts += _take(unnamed, {name for name in unnamed.names if name in _FOR_CALLS or not is_special(name)})
        return parts


def _take(unnamed: _Unnamed, used: set[str]) -> list[Any]:
    if not (names := unnamed.names & used):
        return []
    unnamed.names.difference_update(names)
    return unnamed.note(list(names))


def _home_of(function: Any) -> Any:
    """The module that its code lies in. A wrapper's `__module__` is that of what it wraps."""
    return function.__globals__.get("__name__") if type(function) is FunctionType else type(function).__module__


def _is_global(kind: type) -> bool:
    return getattr(sys.modules.get(kind.__module__), kind.__name__, None) is kind


def _fields_of(kind: type) -> list[str]:
    """Slots, and their like in Python's own types."""
    bases = [base for base in kind.__mro__ if "__slots__" in vars(base) or is_standard(base.__module__)]
    fields = [name for base in bases for name, member in vars(base).items() if isinstance(member, _FIELDS)]
    return [] if issubclass(kind, _WRAPPERS) else [name for name in fields if not is_special(name)]


def _refuse_hidden_state(thing: Any) -> None:
    kind = type(thing)
    if isinstance(thing, _SCRIPTED):
        raise Untraceable("it uses TorchScript, whose operations a trace cannot see: use the plain Python code")
    if isinstance(thing, _ADVANCING) and not isinstance(thing, io.IOBase):
        raise Untraceable(f"it holds a {kind.__name__}, which changes as it is used: draw from that outside it")
    in_c = next(base for base in kind.__mro__ if isinstance(vars(base).get("__new__"), types.BuiltinFunctionType))
    is_foreign = is_users(in_c.__module__) or kind.__name__ == "cython_function_or_method"
    if not is_library(kind.__module__) and (is_foreign or _is_memory(thing)):
        raise Untraceable(
            f"it uses an object of the type {kind.__name__}, which a trace cannot see into: use it outside"
        )


def _is_memory(thing: Any) -> bool:
    try:
        with memoryview(thing):
            return not isinstance(thing, (np.ndarray, *CONSTANTS))
    except (TypeError, ValueError):
        return False
