"""In training, one graph builds all the maps that follow from a grid.

The layers come after the host has checked its counts, as they change the running statistics.
"""

from collections.abc import Callable
from dataclasses import dataclass

from kernel_maps.row_map import size_one
from spconv_gs.inference.graphs import Graph
from spconv_gs.inference.layout import Layout
from spconv_gs.inference.padding import rows_of
from spconv_gs.inference.steps import Convolution, Grid, Map, Step
from spconv_gs.inference.values import Stale, Value, Values


@dataclass(eq=False)
class MapsAhead(Step):
    steps: list[Step]
    graph: Graph
    # Whether a later check might have turned the model away from a layer that does not fit the grid.
    before_checks: bool

    @property
    def reads(self) -> list[Value]:
        return self.steps[0].reads

    @property
    def writes(self) -> list[Value]:
        return [value for step in self.steps for value in step.writes]

    def run(self, values: Values, meanwhile: Callable[[], None] | None = None) -> None:
        try:
            self.graph.run(values, meanwhile)
        except ValueError as error:
            if self.before_checks:
                raise Stale(f"{self.place}{error}") from None
            raise


def learned_values(steps: list[Step], weights: Values) -> set[Value]:
    """All that follow from the model's tensors, or may need a gradient. A weight that is frozen now may train later."""
    learned = {*weights, *(value for step in steps for value in step.reads if value.requires_grad)}
    for step in steps:
        if not learned.isdisjoint(step.reads):
            learned.update(value for value in step.writes if value.is_tensor)
    return learned


def with_maps_ahead(steps: list[Step], results: list[Value], weights: Values) -> list[Step]:
    learned = learned_values(steps, weights)
    for root in [step for step in steps if isinstance(step, Grid) and step.geometry is None]:
        grids = {root.out: root}
        for step in steps:
            if isinstance(step, Grid) and step.geometry is not None and step.source in grids:
                grids[step.out] = step
        maps = [step for step in steps if isinstance(step, Map) and {step.source, step.target} <= grids.keys()]
        others = [step for step in steps if step not in maps and step not in grids.values()]
        wanted = {*results, *(value for step in others for value in step.reads)}
        # A graph hands out coordinates, but no grid that a map to another could search.
        if not (any(isinstance(step, Convolution) for step in _over(maps, others)) and wanted.isdisjoint(grids)):
            continue
        maps += _for_linear_layers(others, list(grids.values()))
        # The host waits for the levels, and goes on while the GPU builds their tables.
        first = [step for step in maps if step.source is step.target is root.out]
        group: list[Step] = [root, *first, *list(grids.values())[1:], *(step for step in maps if step not in first)]
        graph = Graph(Layout(group, {}, _over(maps, others), learned), [], wanted | {step.out for step in maps}, {})
        at = sum(step in others for step in steps[: steps.index(root)])
        ahead = MapsAhead(group, graph, any(step.checks for step in others[at:]), place=root.place)
        steps = [*others[:at], ahead, *others[at:]]
    return steps


def _over(maps: list[Map], steps: list[Step]) -> list[Step]:
    made = {step.out for step in maps}
    return [step for step in steps if getattr(step, "map", None) in made]


def _for_linear_layers(steps: list[Step], grids: list[Grid]) -> list[Map]:
    """Each becomes a convolution of size 1, whose map a graph builds, so that it can join a chain."""
    by_rows, maps = {rows_of(grid.out_coords): grid for grid in grids}, dict[tuple[Grid, object], Map]()
    for step in steps:
        if not isinstance(step, Convolution) or step.map or not step.has_kernels:
            continue
        if (
            step.features.dtype is step.out.dtype
            and step.features.paddable
            and (grid := by_rows.get(rows_of(step.out)))
        ):
            itself = size_one(grid.out_coords.shape[1] - 1)
            new = Map(Value(), grid.out, grid.out, itself, False, step.out.dtype)
            step.map = maps.setdefault((grid, step.out.dtype), new).out
    return list(maps.values())
