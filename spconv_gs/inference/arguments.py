"""The arguments that a trace was made for. The entries of a dict count only if the model reads them."""

import functools
import operator
from collections.abc import Callable, Container, Hashable, Iterator, MutableMapping, Set
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from kernel_maps.geometry import MAX_DIMENSIONS
from spconv_gs.inference.adapters import TYPES, Sizes, adapter_for
from spconv_gs.inference.recorder import Recorder
from spconv_gs.inference.state import State
from spconv_gs.inference.unread import Unread, UnreadSizes, may_go_unread
from spconv_gs.inference.values import CONSTANTS, Untraceable, Value, Values, leaves, same_constant

# Whether an argument is of the recorded kind. If so, it has entered that argument's parts into the values.
Matcher = Callable[[Any, Values], bool]

_TENSORS = (Tensor, torch.nn.Parameter)
_UNREAD = object()


class Signature(NamedTuple):
    matches: Matcher
    # Those that held different objects, and would answer `x is y` otherwise if they held one.
    distinct: list[Value]
    # The ids of what the model holds. No argument may be one of them, for the same reason.
    held: Set[int] = frozenset()

    def bind(self, given: Any, weights: Values | None = None) -> Values | None:
        """The values that a trace starts from, if it was made for such arguments."""
        values = {} if weights is None else weights.copy()
        if not self.matches(given, values):
            return None
        ids = {id(values[value]) for value in self.distinct}
        return values if len(ids) == len(self.distinct) and self.held.isdisjoint(ids) else None


class Arguments:
    """Makes the stand-ins that the model is recorded on, so that the caller's own objects stay as they are."""

    def __init__(self, recorder: Recorder, state: State, used: set[int], varying: Container[int]) -> None:
        """`used` has the ids of the objects that an `Unread` may not stand for, and each adds its own.

        Those of the `integers` whose places are `varying` are not taken for constants.
        """
        self._recorder, self._state, self._used, self._varying = recorder, state, used, varying
        # Each that was taken, or each short array of them.
        self.integers: list[Hashable] = []
        # Each `Unread`, with the id of its object.
        self.unread: list[tuple[Unread, int]] = []
        # The stand-ins that the model may write to, each with a test of whether it has not.
        self.records: list[tuple[Any, Callable[[], bool]]] = []
        # By the id of a stand-in, the value that holds the caller's own object.
        self.originals: dict[int, Value] = {}
        self.dicts: list[WatchedDict] = []
        self.distinct: list[Value] = []
        self._taken: dict[int, tuple[Any, Any, Matcher]] = {}
        self._unchanged: list[Callable[[], bool]] = []

    def refuse_changes(self) -> None:
        if not all(check() for check in self._unchanged):
            raise Untraceable(
                "it changes a list, an array or a sparse tensor that it was given: have it return a new one"
            )

    def refuse_held(self) -> None:
        for given, *_ in self._taken.values():
            if self._state.holds(given):
                raise Untraceable(f"it gets a {type(given).__name__} that it also holds: use the one that it holds")

    def close(self) -> None:
        """A watched dict refers back to this, so the tensors in it would wait for the collector."""
        for stand_ins in (self.dicts, self.records, self._taken, self._unchanged):
            stand_ins.clear()

    def take(self, given: Any, in_bulk: bool = False) -> tuple[Any, Matcher]:
        """What is taken `in_bulk`, among all entries of a dict, may never be used."""
        kind = type(given)
        if id(given) in self._taken:
            return self._taken[id(given)][1:]
        if in_bulk and id(given) not in self._used and may_go_unread(given):
            stand_in, matches = self._unread(Unread(given, self._used), given, lambda *_: True)
            # Whether equal constants are one object is Python's own affair.
            if not isinstance(given, CONSTANTS):
                self.distinct.append(self.originals[id(stand_in)])
                self._taken[id(given)] = given, stand_in, matches
            return stand_in, matches
        if kind is int or _may_be_a_shape(given):
            self.integers.append(given if kind is int else given.tobytes())
            if len(self.integers) - 1 in self._varying and (kind is int or id(given) not in self._used):
                return self._take_varying(given)
        if isinstance(given, type) or (isinstance(given, CONSTANTS) and has_attributes(given)):
            self._state.add([given])
            return given, lambda other, _: other is given
        if isinstance(given, (*CONSTANTS, torch.Size)):
            return given, lambda other, _: other is given or (_is_plain(other, kind) and same_constant(other, given))
        if kind is Sizes:
            numbers, matches = self._take_sizes(given)
            return Sizes(numbers), matches
        if kind is tuple or (isinstance(given, tuple) and hasattr(kind, "_make") and kind not in TYPES):
            if has_attributes(given):
                raise Untraceable("it gets a tuple that has attributes: pass those beside it")
            self._state.add([kind])
            make = getattr(kind, "_make", tuple)
            if kind is tuple and not given:
                return given, lambda other, _: type(other) is tuple and not other
            stand_in, matches = self._take_parts(given, tuple, lambda *parts: make(parts), in_bulk)
            if kind is tuple:
                return stand_in, lambda other, values: type(other) is tuple and matches(other, values)
            return stand_in, lambda other, values: _is_plain(other, kind) and matches(other, values)
        stand_in, value, matches = self._take_object(given, in_bulk)
        self.originals[id(stand_in)] = value
        self.distinct.append(value)
        self._taken[id(given)] = given, stand_in, functools.partial(_match_object, kind, value, matches)
        return self._taken[id(given)][1:]

    def _take_sizes(self, given: Any) -> tuple[list[Any], Matcher]:
        numbers = [self._recorder.number(Value(), size) for size in given]
        return numbers, functools.partial(_match_sizes, [number.value for number in numbers])

    def _take_varying(self, given: Any) -> tuple[Any, Matcher]:
        if type(given) is int:
            (number,), matches = self._take_sizes([given])
            return number, lambda other, values: type(other) is int and matches([other], values)
        numbers, matches = self._take_sizes(given.tolist())
        return self._unread(
            UnreadSizes(given, self._used, numbers),
            given,
            lambda other, values: _may_be_a_shape(other) and matches(other.tolist(), values),
        )

    def _unread(self, stand_in: Unread, given: Any, matches: Matcher) -> tuple[Any, Matcher]:
        self.unread.append((stand_in, id(given)))
        value = self.originals[id(stand_in)] = Value()
        return stand_in, functools.partial(_match_object, type(given), value, matches)

    def _take_object(self, given: Any, in_bulk: bool) -> tuple[Any, Value, Matcher]:
        kind = type(given)
        if kind in _TENSORS or (isinstance(given, Tensor) and kind.__module__.startswith("spconv_gs.")):
            if has_attributes(given):
                raise Untraceable("it gets a tensor that has attributes: pass those beside it")
            stand_in, value = self._recorder.argument(given)
            count = None if value.rows is None else value.rows.count
            return stand_in, value, functools.partial(_match_tensor, self._recorder.unrecorded(_kind_of, given), count)
        if kind is dict:
            self.dicts.append(watched := WatchedDict(self, given))
            return watched, Value(), watched.reads.match
        if kind is np.ndarray and given.dtype != object:
            array, contents = given.copy(), _contents(given)
            self._unchanged.append(lambda: _contents(array) == contents)
            return array, Value(), lambda other, _: _contents(other) == contents
        adapter = adapter_for(kind)
        if kind is list:
            split, join, is_cache = tuple, lambda *parts: list(parts), False
        elif adapter:
            split, join = adapter.split_argument or adapter.split, adapter.join_argument or adapter.join  # type: ignore[assignment]
            is_cache = adapter.is_cache
        else:
            raise Untraceable(f"it reads an argument of type {kind.__name__}: pass it tensors, or a dict of them")
        stand_in, matches = self._take_parts(given, split, join, in_bulk and kind is list)
        if adapter and adapter.fill:
            is_record = type(split(stand_in)[0]) is dict
            self._state.add([kind] * is_record)
            listed = _keys_and_values if is_record else leaves
            held = listed(split(stand_in))
            self.records.append((stand_in, lambda: _same(listed(split(stand_in)), held)))
        elif not is_cache:
            before = leaves(split(stand_in))
            self._unchanged.append(lambda: _same(leaves(split(stand_in)), before))
        return stand_in, Value(), matches

    def _take_parts(self, given: Any, split: Any, join: Callable[..., Any], in_bulk: bool) -> tuple[Any, Matcher]:
        taken = [self.take(part, in_bulk) for part in split(given)]
        return join(*(part for part, _ in taken)), functools.partial(_match_parts, split, [m for _, m in taken])


class _Reads:
    def __init__(self) -> None:
        self.present: dict[Hashable, bool] = {}
        self.entries: dict[Hashable, Matcher] = {}
        self.keys: list[Hashable] | None = None

    def match(self, other: dict[Hashable, Any], values: Values) -> bool:
        if self.keys is not None and self.keys != list(other):
            return False
        for key, was in self.present.items():
            if (key in other) != was:
                return False
        for key, matches in self.entries.items():  # noqa: SIM110, as the GPU waits for this.
            if key not in other or not matches(other[key], values):
                return False
        return True


class WatchedDict(MutableMapping[Hashable, Any]):
    """Notes what the model learns of the caller's dict, and what it writes there. `isinstance` takes it for a dict."""

    __class__ = dict  # type: ignore[assignment]

    def __init__(self, arguments: Arguments, given: dict[Hashable, Any]) -> None:
        self._entries: dict[Hashable, Any] = dict.fromkeys(given, _UNREAD)
        self._arguments, self._given, self.reads = arguments, given, _Reads()
        self._written: dict[Hashable, None] = {}
        self._gone: list[Hashable] = []

    def changes(self) -> tuple[list[Hashable], dict[Hashable, Any]]:
        """The keys that were deleted, and the entries that were set since."""
        return self._gone, {key: value for key, value in self._entries.items() if key in self._written}

    def __contains__(self, key: Any) -> bool:
        if key not in self._written:
            self.reads.present[key] = key in self._given
        return key in self._entries

    def __getitem__(self, key: Hashable) -> Any:
        if key in self and self._entries[key] is _UNREAD:
            stand_in, self.reads.entries[key] = self._arguments.take(self._given[key], self.reads.keys is not None)
            self._entries[key] = stand_in
        return self._entries[key]

    def __setitem__(self, key: Hashable, value: Any) -> None:
        self._written[key] = None
        self._entries[key] = value

    def __delitem__(self, key: Hashable) -> None:
        if key not in self:
            raise KeyError(key)
        self._written[key] = None
        self._gone.append(key)
        del self._entries[key]

    def popitem(self) -> tuple[Hashable, Any]:
        """A dict gives its last, and other mappings their first."""
        key, _ = dict.fromkeys(self).popitem()
        return key, self.pop(key)

    def __iter__(self) -> Iterator[Hashable]:
        self.reads.keys = list(self._given)
        return iter(self._entries)

    def __len__(self) -> int:
        return sum(1 for _ in self)

    def copy(self) -> dict[Hashable, Any]:
        return dict(self.items())

    def __reduce__(self) -> tuple[Any, ...]:
        return dict, (self.copy(),)

    def __repr__(self) -> str:
        return repr(self.copy())

    def __or__(self, other: Any) -> Any:
        return self.copy() | other

    def __ior__(self, other: Any) -> Any:
        self.update(other)
        return self


def _match_object(kind: type, value: Value, matches: Matcher, other: Any, values: Values) -> bool:
    if value in values:
        return values[value] is other
    values[value] = other
    return type(other) is kind and matches(other, values)


def _match_parts(split: Callable[[Any], Any], matchers: list[Matcher], other: Any, values: Values) -> bool:
    parts = split(other)
    if len(parts) != len(matchers):
        return False
    for matches, part in zip(matchers, parts, strict=True):  # noqa: SIM110, as the GPU waits for this.
        if not matches(part, values):
            return False
    return True


def _match_sizes(sizes: list[Value], other: Any, values: Values) -> bool:
    values.update(zip(sizes, other or (), strict=False))
    return other is not None and len(other) == len(sizes)


def _match_tensor(kind: tuple[Any, ...], count: Value | None, other: Tensor, values: Values) -> bool:
    if _kind_of(other) != kind or has_attributes(other):
        return False
    if count is not None:
        values[count] = other.shape[0]
    return True


def has_attributes(thing: Any) -> bool:
    return bool(names := getattr(thing, "__dict__", ())) and not all(name.startswith("spconv_gs") for name in names)


def _is_plain(other: Any, kind: type) -> bool:
    return type(other) is kind and not has_attributes(other)


def _may_be_a_shape(given: Any) -> bool:
    return type(given) is np.ndarray and given.dtype.kind == "i" and given.ndim == 1 and len(given) <= MAX_DIMENSIONS


def _kind_of(tensor: Tensor) -> tuple[Any, ...]:
    return tensor.dtype, tensor.device, tensor.ndim, tensor.layout, tensor.requires_grad


def _contents(array: np.ndarray) -> tuple[Any, ...]:
    return array.dtype, array.shape, array.tobytes()


def _keys_and_values(parts: tuple[Any, ...]) -> list[Any]:
    return [each for part in parts[:2] for item in part.items() for each in item]


def _same(first: list[Any], second: list[Any]) -> bool:
    return len(first) == len(second) and all(map(operator.is_, first, second))
