"""The Python state that a model's code can reach: attributes, closures, globals and what they hold.

A trace holds while that state is as it was. Only attributes whose names occur in code that ran are followed, which
keeps a model's trainer or dataset out unless it uses them.
"""

import contextlib
import functools
import io
import operator
import sys
import weakref
from collections import deque
from collections.abc import Iterable, Iterator, Mapping
from types import CellType, FunctionType, MethodType, ModuleType
from typing import Any

import numpy as np
import torch
from torch import Tensor

from spconv_gs.inference.values import CONSTANTS, Untraceable

LIBRARIES = ("torch", "numpy", "sympy", "triton", "spconv_gs", "kernel_maps")
_MOST_ENTRIES = 200_000
_ADVANCING = (Iterator, torch.Generator, np.random.Generator, np.random.RandomState)
_SCRIPTED = (torch.jit.ScriptFunction, torch.ScriptMethod, torch.jit.ScriptModule)


def is_library(module_name: Any) -> bool:
    return str(module_name).partition(".")[0] in LIBRARIES


def is_standard(module_name: Any) -> bool:
    return str(module_name).partition(".")[0] in sys.stdlib_module_names


class _Attributes:
    """Of a class, a cell or an object with slots, as a mapping."""

    def __init__(self, holder: Any, names: Iterable[str]) -> None:
        self._holder, self._names = holder, list(names)

    def __iter__(self) -> Iterator[str]:
        return iter(self._names)

    def __contains__(self, name: str) -> bool:
        return True

    def __getitem__(self, name: str) -> Any:
        try:
            return vars(self._holder)[name] if isinstance(self._holder, type) else getattr(self._holder, name)
        except (AttributeError, KeyError, ValueError):
            return self

    def __setitem__(self, name: str, value: Any) -> None:
        setattr(self._holder, name, value)


class State:
    """Takes note of each part before the code that names it runs. For a copy, of all but the globals."""

    def __init__(self, roots: Iterable[Any], for_copy: bool = False) -> None:
        self._names: set[str] = set()
        self._for_copy = self._any_attribute = for_copy
        self._seen: dict[int, Any] = {}
        # Each with the names there that no code has used yet.
        self._namespaces: list[tuple[Any, set[str], bool]] = []
        self._holders: list[Any] = []
        self._keys: list[Any] = []
        self._values: list[Any] = []
        self._containers: list[Any] = []
        self._copies: list[Any] = []
        # Each by its id, with the keys that it had and those that no code has used yet. Imports and other threads
        # add keys, so only one that the recorded code adds counts.
        self._globals: dict[int, tuple[dict[str, Any], set[str], set[str]]] = {}
        self._arrays: list[tuple[Any, Any]] = []
        self.add(roots)

    def found(self, kind: type) -> list[Any]:
        return [each for each in self._seen.values() if isinstance(each, kind)]

    def holds(self, thing: Any) -> bool:
        return id(thing) in self._seen

    def follow_globals(self, names: set[str], scope: dict[str, Any]) -> None:
        """No other name counts, as a script's loop may have `features` or `data` among the same globals."""
        self.add(self._take(scope, self._unused_globals(scope), names))

    def followed_globals(self, names: set[str]) -> list[tuple[dict[str, Any], str]]:
        return [(scope, name) for scope, _, left in self._globals.values() for name in (names - left) & scope.keys()]

    def follow(self, names: set[str], any_attribute: bool = False) -> None:
        """Code that uses these names is about to run."""
        if any_attribute > self._any_attribute or not names <= self._names:
            self._names |= names
            self._any_attribute |= any_attribute
            self.add([value for namespace in self._namespaces for value in self._take_named(*namespace)])

    def finish(self) -> None:
        self._lengths = list(map(len, self._copies))
        self._namespaces.clear()

    def is_unchanged(self) -> bool:
        try:
            if list(map(len, self._containers)) != self._lengths:
                return False
            now = list(map(operator.getitem, self._holders, self._keys))
        except LookupError:
            return False
        if not all(map(operator.is_, now, self._values)) and not all(map(_equal, now, self._values)):
            return False
        return all(_same_contents(held, copy) for held, copy in self._arrays)

    def what_changed(self) -> str:
        for holder, key, value in zip(self._holders, self._keys, self._values, strict=True):
            if isinstance(key, str) and not (key in holder and _equal(holder[key], value)):
                return repr(key)
        return "a hook, a container or an array"

    def restore(self) -> str | None:
        """Undoes what the recorded code changed, and names one such change."""
        changed = []
        for held, copy in zip(self._containers, self._copies, strict=True):
            if isinstance(held, dict):
                for key in [key for key in held if key not in copy]:
                    changed.append(repr(key))
                    del held[key]
            elif len(held) != len(copy):
                changed.append(f"a {type(held).__name__}")
                held.clear()
                held.extend(copy)
        for scope, keys, _ in self._globals.values():
            for key in scope.keys() - keys:
                if not key.startswith("__") and key in self._names:
                    changed.append(repr(key))
                    del scope[key]
        for holder, key, value in zip(self._holders, self._keys, self._values, strict=True):
            if (isinstance(holder, dict) and key not in holder) or not _equal(holder[key], value):
                changed.append(repr(key) if isinstance(key, str) else f"a {type(holder).__name__}")
                holder[key] = value
        for held, copy in self._arrays:
            if not _same_contents(held, copy):
                changed.append(f"a {type(held).__name__}")
                if isinstance(held, set):
                    held.symmetric_difference_update(held ^ copy)
                else:
                    held[...] = copy
        return changed[0] if changed else None

    def add(self, roots: Iterable[Any]) -> None:
        pending = list(roots)
        while pending:
            thing = pending.pop()
            if not isinstance(thing, CONSTANTS) and id(thing) not in self._seen:
                self._seen[id(thing)] = thing
                pending += self._parts(thing)
            if len(self._keys) > _MOST_ENTRIES and not self._for_copy:
                raise Untraceable(f"its code can reach over {_MOST_ENTRIES} Python objects: keep such data out of it")

    def _parts(self, thing: Any) -> Iterable[Any]:
        kind = type(thing)
        if isinstance(thing, Tensor):
            return ()
        if kind.__name__ == "Runner" and is_library(kind.__module__):
            return [thing.own_forward]
        if isinstance(thing, tuple | frozenset):
            return thing
        if isinstance(thing, np.ndarray | set):
            self._arrays.append((thing, thing.copy()))
            return ()
        if id(thing) in self._globals:
            return self._enter(thing, is_global=True)
        if isinstance(thing, dict | list | deque):
            self._count(thing)
            entries = self._note(thing, list(thing if isinstance(thing, dict) else range(len(thing))))
            return entries if is_standard(kind.__module__) else [*entries, *self._attributes(thing)]
        if isinstance(thing, _SCRIPTED) and not self._for_copy:
            raise Untraceable("it uses TorchScript, whose operations a trace cannot see: use the plain Python code")
        if isinstance(thing, _ADVANCING) and not (self._for_copy or isinstance(thing, io.IOBase)):
            raise Untraceable(f"it holds a {kind.__name__}, which changes as it is used: draw from that outside it")
        if kind is FunctionType:
            return *(thing.__closure__ or ()), thing.__defaults__, thing.__kwdefaults__
        if kind is MethodType:
            return thing.__self__, thing.__func__
        if kind is functools.partial:
            return thing.func, thing.args, thing.keywords
        if kind in (staticmethod, classmethod, property):
            return [thing.fget if kind is property else thing.__func__]
        if kind is weakref.ref:
            return [thing()]
        if kind is CellType:
            return self._note(_Attributes(thing, ()), ["cell_contents"])
        if isinstance(thing, ModuleType):
            if not (is_library(thing.__name__) or is_standard(thing.__name__)):
                return () if self._for_copy else self._enter(vars(thing), is_global=True)
            return [thing.environ] if thing.__name__ == "os" else ()
        if isinstance(thing, type):
            own = not is_standard(thing.__module__) or issubclass(thing, Mapping)
            return [*self._enter(_Attributes(thing, vars(thing))), *thing.__bases__] if own else ()
        return self._attributes(thing)

    def _attributes(self, thing: Any) -> list[Any]:
        kind = type(thing)
        slots = [name for base in kind.__mro__ for name in vars(base).get("__slots__", ()) if name[:2] != "__"]
        parts = [kind, *self._enter(_Attributes(thing, slots))] if slots else [kind]
        with contextlib.suppress(TypeError):
            self._count(vars(thing))
            parts += self._enter(vars(thing))
        return parts

    def _count(self, container: Any) -> None:
        self._containers.append(container)
        self._copies.append(list(container) if isinstance(container, list | deque) else dict.fromkeys(container))

    def _unused_globals(self, scope: dict[str, Any]) -> set[str]:
        if id(scope) not in self._globals:
            self._globals[id(scope)] = scope, set(scope), _ordinary_names(scope)
        return self._globals[id(scope)][2]

    def _enter(self, namespace: Any, is_global: bool = False) -> list[Any]:
        left = self._unused_globals(namespace) if is_global else _ordinary_names(namespace)
        self._namespaces.append((namespace, left, is_global))
        return self._take_named(namespace, left, is_global)

    def _take_named(self, namespace: Any, left: set[str], is_global: bool) -> list[Any]:
        return self._take(namespace, left, left if self._any_attribute and not is_global else self._names)

    def _take(self, namespace: Any, left: set[str], used: set[str]) -> list[Any]:
        names = [name for name in left & used if name in namespace]
        left.difference_update(names)
        return self._note(namespace, names)

    def _note(self, holder: Any, keys: list[Any]) -> list[Any]:
        values = [holder[key] for key in keys]
        self._holders += [holder] * len(keys)
        self._keys += keys
        self._values += values
        return values


def _ordinary_names(namespace: Any) -> set[str]:
    return {name for name in namespace if not str(name).startswith("__")}


def _equal(first: Any, second: Any) -> bool:
    return first is second or (type(first) is type(second) and isinstance(first, CONSTANTS) and bool(first == second))


def _same_contents(held: Any, copy: Any) -> bool:
    return held == copy if isinstance(held, set) else held.shape == copy.shape and held.tobytes() == copy.tobytes()
