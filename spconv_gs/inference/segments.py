"""Cuts a list of steps into graphs and the eager steps between them."""

import copy
from collections import defaultdict
from typing import Any, NamedTuple

from kernel_maps.geometry import Geometry
from spconv_gs import backends
from spconv_gs.inference.calls import Call, Check
from spconv_gs.inference.steps import Convolution, Dense, Grid, Map, Pool, Step
from spconv_gs.inference.values import Value


class Segment(NamedTuple):
    before: list[Step]
    graph: list[Step]
    # Numbers and checks that the graph does not need. The host works them out while the GPU is busy.
    during: list[Step]


def why_no_graph(steps: list[Step]) -> str | None:
    layers = [step.out for step in steps if isinstance(step, Convolution | Pool) and step.map]
    if not any(isinstance(step, Convolution) and step.map for step in steps):
        return "it has no convolution"
    if len({layer.device for layer in layers}) > 1:
        return "its layers lie on several devices"
    for layer in layers:
        if not (backend := backends.choose(layer.device, layer.dtype)).has_static_maps:
            return f"it runs on the {backend.name} back end"
    return None


def segments_of(steps: list[Step], results: list[Value]) -> list[Segment]:
    stages = _Stages(steps, results).steps
    segments = []
    for number in range(0, max(stages) + 1, 2):
        eager, graph, during = stages[number], stages[number + 1], list[Step]()
        needed = {value for step in graph for value in step.reads}
        # The graph has buffers of just these sizes.
        fixed = {value.rows.count for value in needed if value.rows is not None and value.rows_fixed}
        in_order = not graph
        for step in reversed(eager):
            in_order |= _touches_tensors(step) and not (isinstance(step, Call) and step.reads_sizes)
            if (
                not in_order
                and needed.isdisjoint(step.writes)
                and not (isinstance(step, Check) and step.value in fixed)
            ):
                during.insert(0, step)
            else:
                needed.update(step.reads)
        segments.append(Segment([step for step in eager if step not in during], graph, during))
    return segments


class _Stages:
    """Even stages are eager, and odd ones graphs. Each step goes into the first that can hold it."""

    def __init__(self, steps: list[Step], results: list[Value]) -> None:
        self.steps: dict[int, list[Step]] = defaultdict(list)
        self._stage_of: dict[Value, int] = {}
        self._grids = {step.out: step for step in steps if isinstance(step, Grid)}
        self._mutated = {value for step in steps if isinstance(step, Call) for value in step.mutates}
        self._aliased = self._mutated | {
            each for value in results if len({*value.sharing} & {*results}) > 1 for each in value.sharing
        }
        floating = {step for step in steps if _floats(step) and self._mutated.isdisjoint((*step.reads, *step.writes))}
        # These go wherever they are read, and into several stages if need be.
        self._floating = {value: step for step in floating for value in step.writes}
        self._placed: set[tuple[Value, int]] = set()
        self._searched = {grid for step in steps if isinstance(step, Map) for grid in (step.source, step.target)}
        for grid in reversed(self._grids.values()):
            if grid.out in self._searched:
                self._searched.add(grid.source)
        in_order = barrier = 0
        for step in steps:
            if step in floating:
                continue
            if self._is_captured(step):
                stage = max(self._ready(step, graph=True), barrier) | 1
            else:
                stage = self._ready(step, graph=False)
                if getattr(step, "mutates", None):
                    stage = max(stage, *self.steps, 0)
                stage += stage % 2
                # A check may be what keeps the next step from reading out of bounds.
                if isinstance(step, Check) or _touches_tensors(step):
                    stage = in_order = max(stage, in_order)
                barrier = stage if getattr(step, "mutates", None) else barrier
            self._place(step, stage)
        last = max(self.steps)
        self._supply(results, last + last % 2)

    def _is_captured(self, step: Step) -> bool:
        if isinstance(step, Grid):
            return step.out in self._searched
        if not isinstance(step, Call):
            return not isinstance(step, Check | Dense)
        # A view must be taken of the very tensor that is edited, or whose memory several results share.
        return step.reason is None and not any(out in self._aliased and out is not out.sharing[0] for out in step.outs)

    def _ready(self, step: Step, graph: bool) -> int:
        # In a graph, a reshape takes the capacity for its number of rows.
        reads = [value for value in step.reads if value.is_tensor] if graph and isinstance(step, Call) else step.reads
        stages = [
            self._ready(self._floating[value], graph) if value in self._floating else self._stage_of.get(value, 0)
            for value in reads
        ]
        return max(stages, default=0)

    def _place(self, step: Step, stage: int) -> None:
        self._supply(step.reads, stage)
        self.steps[stage].append(step)
        for value in step.writes:
            self._stage_of.setdefault(value, stage)
            self._placed.add((value, stage))

    def _supply(self, reads: list[Value], stage: int) -> None:
        for value in reads:
            if (value, stage) in self._placed:
                continue
            if value in self._floating:
                self._place(self._floating[value], stage)
            elif value in self._grids:
                self._index_again(self._grids[value], stage)

    def _index_again(self, grid: Grid, stage: int) -> None:
        """Only the coordinates of a grid pass from one stage to another."""
        root, geometries = grid, list[Geometry]()
        while root.geometry is not None:
            geometries.insert(0, root.geometry)
            root = self._grids[root.source]
        shape, coords = None, copy.copy(grid.out_coords)
        if root.shape is not None:
            self._place(Call([shape := Value()], _shape_after, (root.shape, geometries), {}, whole=True), stage & ~1)
        self._place(Grid(grid.out, coords, grid.out_coords, None, shape, root.batch_size), stage)


def _shape_after(shape: Any, geometries: list[Geometry]) -> Any:
    for geometry in geometries:
        shape = geometry.output_shape(shape)
    return shape


def _floats(step: Step) -> bool:
    if not isinstance(step, Call):
        return isinstance(step, Map)
    return (
        step.reason is None
        and all(out.of_weights and len(out.sharing) == 1 for out in step.outs)
        and not step.on_a_copy
    )


def _touches_tensors(step: Step) -> bool:
    return any(value.is_tensor for value in (*step.reads, *step.writes))
