"""In training, one graph builds all the maps that follow from a grid, and the layers then run on exact rows.

Padded rows would enter the norms' sums, and a second forward pass would overwrite what the first one saved.
"""

import contextlib
import copy
from dataclasses import dataclass

from spconv_gs.inference.graphs import Graph
from spconv_gs.inference.layout import Layout
from spconv_gs.inference.steps import Convolution, Grid, Map, Step
from spconv_gs.inference.values import Value, Values


@dataclass(eq=False)
class MapsAhead(Step):
    """Does the work of some later grid and map steps, which then find it done."""

    steps: list[Step]
    graph: Graph

    @property
    def reads(self) -> list[Value]:
        return self.steps[0].reads

    @property
    def writes(self) -> list[Value]:
        return [value for step in self.steps for value in step.writes]

    def run(self, values: Values) -> None:
        # A check may yet turn the model away from the layer that fails. If none does, that layer's own step raises.
        with contextlib.suppress(ValueError):
            found = dict(values)
            self.graph.run(found, None)
            values.update({value: found.get(value) for value in self.writes})


def with_maps_ahead(steps: list[Step], results: list[Value]) -> list[Step]:
    order = list(steps)
    for root in [step for step in steps if isinstance(step, Grid) and step.geometry is None]:
        group, grids = [root], {root.out}
        for step in steps:
            if isinstance(step, Grid | Map) and step.geometry is not None and set(step.reads) <= grids:
                group.append(step)  # type: ignore[arg-type]
                grids.update([step.out] * isinstance(step, Grid))
        made = {step.out for step in group}
        layers = [step for step in steps if getattr(step, "map", None) in made]
        wanted = {*results, *(value for step in steps if step not in group for value in step.reads)}
        # A graph hands out coordinates, but no grid that a map to another could search.
        if any(isinstance(layer, Convolution) for layer in layers) and wanted.isdisjoint(grids):
            ahead: list[Step] = [copy.copy(step) for step in group]
            order.insert(order.index(root), MapsAhead(ahead, Graph(Layout(ahead, {}, layers), [], wanted, {})))
            for step in group:
                step.done_ahead = True
    return order
