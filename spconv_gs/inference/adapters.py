"""How `optimize` takes apart and rebuilds the types that models pass around. Each API registers its own."""

from collections import OrderedDict
from collections.abc import Callable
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


TYPES: dict[type, Adapter] = {}
# A module that holds several of these is worth a trace of its own.
CONVOLUTIONS: list[type] = [_Convolution]

TYPES[OrderedDict] = Adapter(lambda entries: tuple(entries.items()), lambda *items: OrderedDict(items))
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
    lambda x: (x.features, x._grid), lambda features, grid: SparseTensor(features, _grid=grid)
)
