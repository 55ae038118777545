"""What Python objects held when a model was recorded: tells whether they still do, and puts it back."""

import contextlib
import ctypes
import gc
import itertools
import operator
from collections import deque
from collections.abc import Callable, Collection, Iterable
from typing import Any

import numpy as np

from spconv_gs.inference.values import CONSTANTS, same_constant

_MISSING = object()


class _Absent:
    """Names that must not appear, each set in its namespace."""

    def __init__(self, pairs: list[tuple[set[str], Any]]) -> None:
        self._names, self.namespaces = [names for names, _ in pairs], [namespace for _, namespace in pairs]

    def holds(self) -> bool:
        return all(map(set.isdisjoint, self._names, self.namespaces))


class Snapshot:
    """Every call is checked against it, so `finish` lays like things in flat lists, which Python runs through in C."""

    def __init__(self) -> None:
        self._holders: list[Any] = []
        self._keys: list[Any] = []
        self._values: list[Any] = []
        self._owners: list[Any] = []
        self._names: list[str] = []
        self._attributes: list[Any] = []
        self._objects: list[Any] = []
        self._types: list[type] = []
        self._containers: list[tuple[Any, list[Any]]] = []
        self._namespaces: list[Any] = []
        self._defined: list[set[str]] = []
        self._arrays: list[tuple[Any, Any]] = []
        self._caches: list[tuple[Any, dict[int, Any]]] = []
        self._settings: dict[Callable[[], Any], Any] = {}
        # By the id of its namespace, which cannot be written to.
        self._classes: dict[int, type] = {}

    def __len__(self) -> int:
        return len(self._keys) + len(self._names)

    def note_entries(self, holder: Any, keys: Collection[Any]) -> list[Any]:
        values = [holder[key] for key in keys]
        self._holders += [holder] * len(keys)
        self._keys += keys
        self._values += values
        return values

    def note_attributes(self, owner: Any, names: Collection[str]) -> list[Any]:
        values = [_attribute(owner, name) for name in names]
        self._owners += [owner] * len(names)
        self._names += names
        self._attributes += values
        return values

    def note_type(self, thing: Any) -> None:
        self._objects.append(thing)
        self._types.append(type(thing))

    def note_members(self, container: Any) -> list[Any]:
        """The items of a list, or the keys of a dict in their order."""
        self._containers.append((container, members := list(container)))
        return members

    def note_namespace(self, namespace: Any, of_class: type | None = None) -> None:
        """Imports, tools and other threads add to it, so a new name counts only if the model's code has that name."""
        self._namespaces.append(namespace)
        self._defined.append(set(namespace))
        if of_class is not None:
            self._classes[id(namespace)] = of_class

    def note_contents(self, held: np.ndarray | set[Any]) -> None:
        self._arrays.append((held, held.copy()))

    def note_cache(self, function: Any) -> Iterable[Any]:
        """Of `functools.lru_cache`. Others may add to it."""
        self._caches.append((function, held := _cached_by(function)))
        return held.values()

    def note_setting(self, getter: Callable[[], Any]) -> None:
        """Those that take arguments tell the precision, for which each call has a trace of its own."""
        with contextlib.suppress(TypeError, RuntimeError):
            self._settings.setdefault(getter, getter())

    def finish(self, names_in: dict[int, set[str]], names: set[str]) -> None:
        """`names` are those that count in a namespace, unless it has its own in `names_in`, by its id."""
        self._empty = [held for held, members in self._containers if not members]
        self._filled = [held for held, members in self._containers if members]
        self._lengths = list(map(len, self._filled))
        self._dicts = [held for held in self._filled if isinstance(held, dict)]
        self._dict_keys = list(itertools.chain.from_iterable(self._dicts))
        holders = {id(holder): holder for holder in self._holders}
        self._stores = [gc.get_referents(each)[0] if key in self._classes else each for key, each in holders.items()]
        self._addresses = b""
        wanted = [names_in.get(id(namespace), names) for namespace in self._namespaces]
        absent = [(each - now.keys() if now else each, now) for each, now in zip(wanted, self._namespaces, strict=True)]
        # Most are those of tensors and functions, which stay empty.
        self._unused, self._used = (_Absent([each for each in absent if bool(each[1]) == used]) for used in (0, 1))

    def is_unchanged(self) -> bool:
        try:
            return (
                not any(self._empty)
                and list(map(len, self._filled)) == self._lengths
                and list(itertools.chain.from_iterable(self._dicts)) == self._dict_keys
                and list(map(type, self._objects)) == self._types
                and self._has_its_entries()
                and _all_equal(self._current_attributes(), self._attributes)
                and (not any(self._unused.namespaces) or self._unused.holds())
                and self._used.holds()
                and all(_same_contents(held, copy) for held, copy in self._arrays)
                and all(held.keys() <= _cached_by(function).keys() for function, held in self._caches)
                and all(getter() == value for getter, value in self._settings.items())
            )
        except (LookupError, RuntimeError):  # A tensor that is a key refuses to be compared with another.
            return False

    def what_changed(self) -> str:
        names = [key for _, key, _ in (*self._changed_entries(), *self._changed_attributes()) if isinstance(key, str)]
        return repr(names[0]) if names else "a hook, a container, an array or a setting"

    def restore(self, names: set[str]) -> str | None:
        """Undoes what the recorded code, with these `names`, has changed, but for caches. It names one such change."""
        changed = []
        for owner, name, value in self._changed_attributes():
            changed.append(repr(name))
            delattr(owner, name) if value is _MISSING else setattr(owner, name, value)
        for held, members in self._containers:
            if not isinstance(held, dict) and len(held) != len(members):
                changed.append(f"a {type(held).__name__}")
                held.clear()
                held.extend(members)
        for namespace, defined in zip(self._namespaces, self._defined, strict=True):
            for name in (namespace.keys() - defined) & names:
                if not is_special(name):
                    changed.append(repr(name))
                    self._write(namespace, name, _MISSING)
        for holder, key, value in self._changed_entries():
            changed.append(repr(key) if isinstance(key, str) else f"a {type(holder).__name__}")
            self._write(holder, key, value)
        for held, members in self._containers:
            if isinstance(held, dict) and not _all_equal(list(held), members):
                changed += _keep_in_order(held, members) or ["the order of a dict"]
        for held, copy in self._arrays:
            if not _same_contents(held, copy):
                changed.append(f"a {type(held).__name__}")
                if isinstance(held, set):
                    held.symmetric_difference_update(held ^ copy)
                else:
                    held[...] = copy
        filled = [function for function, held in self._caches if held.keys() != _cached_by(function).keys()]
        changed += [f"the cache of {function.__name__}" for function in filled]
        return changed[0] if changed else None

    def _has_its_entries(self) -> bool:
        """Mostly the holders point at just the same objects as before, which shows in half the time."""
        if (addresses := _addresses_of(gc.get_referents(*self._stores))) != self._addresses:
            values = list(map(operator.getitem, self._holders, self._keys))
            if not _all_equal(values, self._values):
                return False
            # While they are kept, no other object can come to lie at their addresses.
            self._addresses, self._values = addresses, values
        return True

    def _current_attributes(self) -> list[Any]:
        try:
            return list(map(getattr, self._owners, self._names, itertools.repeat(_MISSING)))
        except ValueError:
            return list(map(_attribute, self._owners, self._names))

    def _changed_attributes(self) -> list[tuple[Any, str, Any]]:
        noted = zip(self._owners, self._names, self._attributes, strict=True)
        typed = zip(self._objects, self._types, strict=True)
        return [
            *((thing, "__class__", kind) for thing, kind in typed if type(thing) is not kind),
            *(each for each, now in zip(noted, self._current_attributes(), strict=True) if not _equal(now, each[2])),
        ]

    def _changed_entries(self) -> list[tuple[Any, Any, Any]]:
        return [
            (holder, key, value)
            for holder, key, value in zip(self._holders, self._keys, self._values, strict=True)
            if not (_has(holder, key) and _equal(holder[key], value))
        ]

    def _write(self, holder: Any, key: Any, value: Any) -> None:
        if (kind := self._classes.get(id(holder))) is not None:
            delattr(kind, key) if value is _MISSING else setattr(kind, key, value)
        elif value is _MISSING:
            del holder[key]
        else:
            holder[key] = value


def is_special(name: Any) -> bool:
    return str(name).startswith("__") and str(name).endswith("__")


def _addresses_of(objects: list[Any]) -> bytes:
    """A tuple's items follow its header."""
    items = tuple(objects)
    return ctypes.string_at(id(items) + tuple.__basicsize__, len(items) * tuple.__itemsize__)


def _attribute(owner: Any, name: str) -> Any:
    try:
        return getattr(owner, name, _MISSING)
    except ValueError:  # An empty cell's.
        return _MISSING


def _has(holder: Any, key: Any) -> bool:
    return key < len(holder) if isinstance(holder, list | deque) else key in holder


def _keep_in_order(held: dict[Any, Any], keys: list[Any]) -> list[str]:
    """Drops all other keys, and names them."""
    kept = dict.fromkeys(keys)
    added = [key for key in held if key not in kept]
    for key in added:
        del held[key]
    if not _all_equal(list(held), keys):
        for key in [key for key in keys if key in held]:
            held[key] = held.pop(key)
    return list(map(repr, added))


def _cached_by(function: Any) -> dict[int, Any]:
    """By their ids. Only the collector can list them."""
    parts = [part for part in gc.get_referents(function) if part is not vars(function)]
    return {id(each): each for part in parts for each in (part.values() if type(part) is dict else [part])}


def _equal(first: Any, second: Any) -> bool:
    if first is second:
        return True
    is_plain = type(first) is type(second) and isinstance(first, CONSTANTS) and not hasattr(first, "__dict__")
    return is_plain and same_constant(first, second)


def _all_equal(first: list[Any], second: list[Any]) -> bool:
    return len(first) == len(second) and (all(map(operator.is_, first, second)) or all(map(_equal, first, second)))


def _same_contents(held: Any, copy: Any) -> bool:
    if isinstance(held, set):
        return held == copy
    return (held.shape, held.dtype) == (copy.shape, copy.dtype) and held.tobytes() == copy.tobytes()
