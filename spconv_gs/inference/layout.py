"""What a graph takes, and the numbers of rows that it keeps on the device."""

import functools
import math
from collections import Counter
from collections.abc import Container, Iterable
from typing import NamedTuple

from kernel_maps.geometry import Geometry
from spconv_gs import backends
from spconv_gs.backends.base import Problem
from spconv_gs.backends.static import StaticMaps
from spconv_gs.inference.padding import rows_of
from spconv_gs.inference.steps import Convolution, Grid, Join, Map, Pool, Step
from spconv_gs.inference.values import Rows, Value, Values


class Level(NamedTuple):
    """A number of rows on the device: that of some inputs, or of a grid."""

    rows: Rows
    grid: Grid | None = None
    # So many levels after it are its halvings, and are built with it.
    halvings: int = 0


class Layout:
    def __init__(
        self,
        steps: list[Step],
        weights: Values,
        layers: list[Step] | None = None,
        learned: Container[Value] = (),
        results: Iterable[Value] = (),
    ) -> None:
        """For training, the graph has only grids and maps, and the `layers` that read them come after it.

        The `learned` values may need a gradient. The `results` are read after the graph.
        """
        self.trains, layers = layers is not None, layers or steps
        convolutions = [step for step in layers if isinstance(step, Convolution) and step.map]
        self.convolved: dict[Value | None, list[Problem]] = {}
        for step in convolutions:
            self.convolved.setdefault(step.map, []).append(_problem(step))
        self.differentiated = {
            step.map for step in layers if isinstance(step, Convolution | Pool) and step.features in learned
        }
        self.pooled = {step.map for step in layers if isinstance(step, Pool)}
        self.steps, made = steps, {value for step in steps for value in step.writes}
        uses = Counter([*results, *(value for step in steps for value in step.reads)])
        self.places, self.shortcuts = _places_in_joins(steps, uses), _shortcuts(steps, uses)
        reads = dict.fromkeys(value for step in steps for value in step.reads if value.is_tensor)
        self.inputs = [value for value in reads if value not in made and value not in weights]
        # For each number of rows that is known beforehand, an input that has it.
        self.given = {rows_of(value): value for value in self.inputs[::-1] if has_rows(value)}
        self.levels = [Level(rows) for rows in self.given]
        self.number_of: dict[Value, int] = {}
        grids = [step for step in steps if isinstance(step, Grid)]
        for grid in grids:
            if grid.out not in self.number_of:
                chain = [grid] if grid.geometry else _with_halvings(grid, grids)
                for each in chain:
                    self.number_of[each.out] = len(self.levels)
                    self.levels.append(Level(rows_of(each.out_coords), each, (len(chain) - 1) * (each is grid)))
        # The first of the levels that have so many rows.
        self.counted_by = {level.rows: number for number, level in reversed([*enumerate(self.levels)])}
        self.last_grid, layer = grids[-1], convolutions[0].out
        self.device, self.backend = layer.device, backends.choose(layer.device, layer.dtype)

    @functools.cached_property
    def ahead(self) -> list[Step]:
        """The steps for a graph of their own, which starts before the host has seen to the weights.

        Those are all grids and maps, if halvings make the levels. Other levels are better built beside the layers.
        """
        root, *others = (level for level in self.levels if level.grid)
        if self.trains or root.halvings < len(others) or root.grid.source not in self.inputs:  # type: ignore[union-attr]
            return []
        return [step for step in self.steps if isinstance(step, Grid | Map)]

    @functools.cached_property
    def reads_ahead(self) -> list[Value]:
        """The tensors and sizes that those steps start from."""
        return list(dict.fromkeys([*self.ahead[0].reads, *self.given.values()])) if self.ahead else []

    def built_with(self, number: int) -> int:
        """The level whose halving this is, or else itself."""
        return next(first for first, level in enumerate(self.levels) if first + level.halvings >= number)


def _places_in_joins(steps: list[Step], uses: Counter[Value]) -> dict[Value, tuple[Join, slice]]:
    """Of the results that a convolution can write straight into the join that alone reads them."""
    places = {}
    direct = {step.out for step in steps if isinstance(step, Convolution) and step.residual is None}
    for join in [step for step in steps if isinstance(step, Join)]:
        widths = [part.shape[1] for part in join.parts]
        for at, part in enumerate(join.parts if all(width and width % 8 == 0 for width in widths) else ()):
            if part in direct and uses[part] == 1 and part.dtype is join.out.dtype:
                places[part] = join, slice(sum(widths[:at]), sum(widths[: at + 1]))
    return places


def _shortcuts(steps: list[Step], uses: Counter[Value]) -> set[Value]:
    """The results of linear layers that are only a convolution's residual, which may work them out itself."""
    waiting, found = set[Value](), set[Value]()
    for step in steps:
        if isinstance(step, Convolution) and step.map is not None:
            found |= waiting & {step.residual}
        elif isinstance(step, Convolution) and uses[step.out] == 1 and not (step.residual or step.activation):
            waiting.add(step.out)
    return found


def _problem(step: Convolution) -> Problem:
    out_channels, *window, in_channels = step.weight.shape
    sizes = math.prod(window), step.groups, in_channels, out_channels // step.groups
    return Problem.uniform(step.out.device, step.out.dtype, *sizes)


def has_rows(value: Value) -> bool:
    return value.rows is not None and not value.rows_fixed


def _with_halvings(root: Grid, grids: list[Grid]) -> list[Grid]:
    chain, half = [root], Geometry.of("regular", root.out_coords.shape[1] - 1, 2, 2)
    for grid in grids:
        if grid.source is not chain[-1].out or not grid.geometry or len(chain) > StaticMaps.MOST_HALVINGS:
            continue
        # A layer that floors has the sites of a halving, though within another shape.
        if grid.geometry._replace(floor=False) == half or (grid.geometry.reach == half and root.shape is None):
            chain.append(grid)
    return chain
