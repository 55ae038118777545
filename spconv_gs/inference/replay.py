"""A segment's graph with buffers of one size: a CUDA graph on a GPU, and the same steps in a loop elsewhere."""

import functools
import math
import operator
import weakref
from collections.abc import Callable
from typing import Any

import torch

from kernel_maps.geometry import Shape
from spconv_gs.inference.capture import Streams, captured, free
from spconv_gs.inference.layout import Layout, has_rows
from spconv_gs.inference.padded import PaddedPass
from spconv_gs.inference.padding import LEAST_ROWS, TOO_FEW_ROWS, rows_of
from spconv_gs.inference.steps import Grid, Map, StepList
from spconv_gs.inference.values import Value, Values, resolver
from spconv_gs.inference.weights import LiveWeights

# A level that a layer makes lies within its shape. With so few cells it fits int32, and 64-bit keys in any batch.
_MOST_UNCHECKED_CELLS = 2**31


class Unfit(Exception):
    """The replay's results do not hold for this cloud, for the reason given."""


class Overflow(Unfit):
    pass


class Repeats(Overflow):
    def __init__(self, levels: set[int]) -> None:
        super().__init__("duplicate coordinates")
        self.levels = levels


class Replay:
    def __init__(
        self,
        layout: Layout,
        weights: LiveWeights,
        wanted: set[Value],
        capacities: list[int],
        duplicates: set[int],
        values: Values,
    ) -> None:
        """`capacities` has one for each level, and those in `duplicates` may have some. `values` are a call's."""
        self._duplicates = duplicates
        self.capacities, self._layout, self._weights = capacities, layout, weights
        static_maps: Any = layout.backend.static_maps
        self._maps = maps = static_maps(capacities, layout.device)
        self._inputs: Values = {}
        for value in layout.inputs:
            rows = [capacities[layout.counted_by[rows_of(value)]]] if has_rows(value) else value.shape[:1]
            self._inputs[value] = torch.zeros((*rows, *value.shape[1:]), dtype=value.dtype, device=value.device)
        made = [value for step in layout.steps for value in step.writes if value in wanted and value.is_tensor]
        self._results = {value: layout.counted_by[rows_of(value)] if has_rows(value) else None for value in made}
        self._copies = maps.copies(len(self._results), layout.device)
        self._lent = [step.out for step in layout.steps if isinstance(step, Map) and layout.trains]
        self._borrowers: list[weakref.ref[Any]] = []
        later = [step for step in layout.steps if step not in layout.ahead]
        self._ahead = StepList(layout.ahead, made + [value for step in later for value in step.reads])
        self._steps = StepList(later, made + self._lent)
        first = {value for step in layout.ahead or later for value in step.reads}
        loaders = {value: maps.loader(buffer) for value, buffer in self._inputs.items()}
        self._first_inputs = [(value, load) for value, load in loaders.items() if value in first]
        self._later_inputs = [(value, load) for value, load in loaders.items() if value not in first]
        grids = {number: level.grid for number, level in enumerate(layout.levels) if level.grid is not None}
        # What gives the shape and the batch size of each grid that comes from coordinates.
        self._roots = {n: resolver((grid.shape, grid.batch_size)) for n, grid in grids.items() if grid.geometry is None}
        self._counts = {grid.writes[2]: number for number, grid in grids.items() if grid.geometry is not None}
        halvings = {first + n + 1 for first, level in enumerate(layout.levels) for n in range(level.halvings)}
        self._described = [number for number in grids if number not in halvings]
        # Those of them whose boxes the host must look at.
        self._checked: list[int] = []
        self._given = {
            n: layout.given[level.rows]
            for n, level in enumerate(layout.levels)
            if level.rows in layout.given and not (level.grid and level.grid.geometry)
        }
        self._bounds: Any = None
        self._shapes: dict[int, Shape | None] = {}
        self._graph: torch.cuda.CUDAGraph | None = None
        self._graph_ahead: torch.cuda.CUDAGraph | None = None
        self._counted: torch.cuda.Event | None = None
        self._values: Values = {}
        # What the maps were started from ahead of `run`.
        self._started: Values | None = None
        if layout.device.type == "cuda":
            self._load(values)
            _fill(self._later_inputs, values)
            self._capture(values)

    @property
    def is_lent(self) -> bool:
        """Whether a backward pass may still read its maps."""
        return bool(self._borrowers) and any(borrower() is not None for borrower in self._borrowers)

    def start(self, values: Values) -> None:
        """Builds the maps from the layout's `reads_ahead`, for the next `run`. `drop_start` must follow."""
        self._launch_ahead(values)
        self._started = values

    def drop_start(self) -> None:
        """It may have been closed since."""
        if vars(self).get("_started"):
            self._started = None
            self._await_counts()

    def run(self, values: Values, guard: Callable[[], None], meanwhile: Callable[[], None]) -> None:
        """Adds what later steps read, cut to its real rows. It waits for the counts, but not for the layers.

        No weight is read before `guard` has passed.
        """
        if self._started and all(values[value] is given for value, given in self._started.items()):
            self._started = None
        else:
            self.drop_start()
            self._launch_ahead(values)
        try:
            guard()
            _fill(self._later_inputs, values)
            self._pass(values, None) if self._graph is None else self._graph.replay()
            meanwhile()
        finally:
            self._await_counts()
        found = self._checked_rows()
        rows = [None if level is None else found[level] for level in self._results.values()]
        values.update(zip(self._results, self._copies.to_new_tensors(rows), strict=True))
        self._copies.launch()
        for count, level in self._counts.items():
            values[count] = found[level]
        for value in self._lent:
            values[value] = self._values[value](found)
        self._borrowers = [weakref.ref(values[value]) for value in self._lent]

    def close(self) -> None:
        """Gives its memory back for the next capture, though its caller still holds it."""
        free(vars(self))

    __del__ = close

    def _launch_ahead(self, values: Values) -> None:
        self._load(values)
        if self._graph_ahead is not None:
            self._graph_ahead.replay()

    def _await_counts(self) -> None:
        if self._graph is not None:
            (self._counted or torch.cuda.current_stream(self._layout.device)).synchronize()

    def _load(self, values: Values) -> None:
        _fill(self._first_inputs, values)
        for number, value in self._given.items():
            self._maps.describe_rows(number, values[value].shape[0])
        bounds = {number: resolve(values) for number, resolve in self._roots.items()}
        if bounds != self._bounds:
            self._bounds, self._shapes, self._checked = None, {}, []
            for number in self._described:
                if (shape := self._shape_of(number, bounds)) is not None:
                    self._maps.describe_shape(number, shape)
                if number in self._roots or shape is None or math.prod(shape) > _MOST_UNCHECKED_CELLS:
                    self._checked.append(number)
            self._bounds = bounds

    def _shape_of(self, number: int, bounds: Any) -> Shape | None:
        """The device works out the shapes of halvings, so the host needs one only on the way to another level's."""
        if number not in self._shapes:
            grid: Any = self._layout.levels[number].grid
            if grid.geometry is not None:
                shape = grid.geometry.output_shape(self._shape_of(self._layout.number_of[grid.source], bounds))
            elif (shape := bounds[number][0] and tuple(bounds[number][0])) and min(shape) < 1:
                raise Unfit("an empty shape")
            self._shapes[number] = shape
        return self._shapes[number]

    def _pass(self, values: Values, streams: Streams | None) -> None:
        self._finish(*self._start(values, streams))

    def _start(self, values: Values, streams: Streams | None) -> tuple[Values, PaddedPass]:
        run = PaddedPass(self._layout, self._maps, self._weights, streams, self._duplicates)
        return self._ahead.run(values | self._inputs, run), run

    def _finish(self, started: Values, run: PaddedPass) -> None:
        self._weights.refresh(self._maps)
        padded = self._steps.run(started, run)
        self._values = {value: padded[value] for value in self._lent}
        results = [
            padded[value] if level is None else _by_rows(padded[value]) for value, level in self._results.items()
        ]
        self._values.update(zip(self._results, self._copies.plan(results), strict=True))

    def _capture(self, values: Values) -> None:
        device = self._layout.device
        with torch.cuda.device(device):
            # The first pass compiles the kernels and shows which tables are needed.
            self._pass(values, None)
            torch.cuda.current_stream().synchronize()
            self._values = {}
            if self._layout.ahead:
                started: list[Any] = []
                self._graph_ahead, streams = captured(lambda on: started.extend(self._start(values, on)), device)
                self._graph = captured(lambda _: self._finish(*started), device, self._graph_ahead)[0]
            else:
                self._graph, streams = captured(functools.partial(self._pass, values), device)
        self._counted = streams.counted
        self._maps.release()

    def _checked_rows(self) -> list[int]:
        rows = self._maps.found_rows()
        if any(map(operator.gt, rows, self.capacities)):
            raise Overflow("more voxels than the graph's capacity")
        if min(rows) < LEAST_ROWS:
            raise Unfit(TOO_FEW_ROWS)
        repeating = set()
        for number in self._checked:
            grid: Grid = self._layout.levels[number].grid  # type: ignore[assignment]
            box, has_duplicates = self._maps.found(number, grid.out_coords.shape[1])
            if number in self._roots:
                box.check(self._shapes[number], self._bounds[number][1])
                if has_duplicates:
                    repeating.add(number)
            else:
                box.check()
            if box.dtype(torch.int32) is not torch.int32:
                raise Unfit("coordinates beyond int32")
        if repeating & self._duplicates:
            raise Unfit("very many duplicate coordinates")
        if repeating:
            raise Repeats(repeating)
        return rows


def _by_rows(tensor: torch.Tensor) -> torch.Tensor:
    return tensor if tensor.stride(0) == max(tensor.stride()) else tensor.contiguous()


def _fill(loaders: list[tuple[Value, Callable[[Any], object]]], values: Values) -> None:
    for value, load in loaders:
        load(values[value])
