"""How `optimize` takes apart and rebuilds the types that models pass around. Each API registers its own."""

import dataclasses
from collections import OrderedDict, defaultdict
from collections.abc import Callable
from types import SimpleNamespace
from typing import Any, NamedTuple

from spconv_gs.grid import Grid, Origin
from spconv_gs.nn.conv import _Convolution
from spconv_gs.tensor import SparseTensor


class Sizes(tuple[int, ...]):
    """The shape of a grid. Unlike other integers in the arguments, its sizes may vary within one trace."""


class Adapter(NamedTuple):
    """`join(*split(x))` is as good as `x`. The parts are tensors, constants, containers and other registered types."""

    split: Callable[[Any], tuple[Any, ...]]
    join: Callable[..., Any]
    # Where an argument needs other ways than a result.
    split_argument: Callable[[Any], tuple[Any, ...]] | None = None
    join_argument: Callable[..., Any] | None = None
    # What two results must agree in, if not all of their parts.
    contents: Callable[[Any], tuple[Any, ...]] | None = None
    # Layers add to a cache, and a trace need not repeat that.
    is_cache: bool = False
    # Gives an object other parts. With it, a model may write to such an argument.
    fill: Callable[..., Any] | None = None
    # A sparse tensor's features, coordinates and sizes, in one flat tuple and at little cost.
    peek: Callable[[Any], tuple[Any, ...]] | None = None


TYPES: dict[type, Adapter] = {}
# A class that passes one of these tests is no more than its attributes.
RECORDS: list[Callable[[type], bool]] = [dataclasses.is_dataclass]
# A module that holds several of these is worth a trace of its own.
CONVOLUTIONS: list[type] = [_Convolution]


def adapter_for(kind: type) -> Adapter | None:
    """Subclasses of dict, dataclasses and namespaces need no registration."""
    if kind in TYPES or kind is dict or any(vars(base).get("__slots__") for base in kind.__mro__):
        return TYPES.get(kind)
    base: Any = next(each for each in kind.__mro__ if each in (OrderedDict, defaultdict, dict, SimpleNamespace, object))
    if base is object and not any(test(kind) for test in RECORDS):
        return None

    # These go past the class's own methods, whose effects the parts already show.
    def split(record: Any) -> tuple[Any, ...]:
        entries = dict(base.items(record)) if issubclass(base, dict) else {}
        return entries, dict(getattr(record, "__dict__", ())), record.default_factory if base is defaultdict else None

    def fill(record: Any, entries: Any, attributes: Any, factory: Any) -> Any:
        if issubclass(base, dict):
            base.clear(record)
        for key, value in entries.items():
            base.__setitem__(record, key, value)
        (own := getattr(record, "__dict__", {})).clear()
        own.update(attributes)
        if factory is not None:
            base.__setattr__(record, "default_factory", factory)
        return record

    return TYPES.setdefault(kind, Adapter(split, lambda *parts: fill(base.__new__(kind), *parts), fill=fill))


TYPES[Grid] = Adapter(
    lambda grid: (grid.coords, grid.shape and Sizes(grid.shape), grid.given_batch_size, *map(tuple, grid.origins)),
    lambda coords, shape, batch_size, *origins: Grid.of_checked(
        coords, shape and tuple(shape), batch_size, *map(Origin._make, origins)
    ),
    join_argument=lambda coords, shape, batch_size, *origins: Grid.from_coords(
        coords, shape, batch_size, *map(Origin._make, origins)
    ),
    contents=lambda grid: (grid.coords, grid.shape, grid.given_batch_size),
)
TYPES[SparseTensor] = Adapter(
    lambda x: (x.features, x._grid),
    lambda features, grid: SparseTensor(features, _grid=grid),
    peek=lambda x: (x._features, x._grid.coords, *(x._grid.shape or ())),
)
