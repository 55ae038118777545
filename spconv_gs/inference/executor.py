"""Runs a list of steps as graphs, with eager steps between them."""

from collections.abc import Callable

from spconv_gs.inference.calls import Call
from spconv_gs.inference.graphs import Graph
from spconv_gs.inference.groups import Group, grouped
from spconv_gs.inference.layout import Layout
from spconv_gs.inference.lowering import updates_statistics
from spconv_gs.inference.ordering import coordinates_first
from spconv_gs.inference.segments import segments_of, why_no_graph
from spconv_gs.inference.steps import Convolution, Dense, Map, Step, StepList
from spconv_gs.inference.substitutes import substituted
from spconv_gs.inference.training import MapsAhead, with_maps_ahead
from spconv_gs.inference.values import Value, Values


class Executor:
    def __init__(self, steps: list[Step], results: list[Value], weights: Values, trains: bool, draws: bool) -> None:
        steps = list(map(substituted, steps))
        self._no_graph, self._eager_maps = why_no_graph(steps), 0
        self._parts: list[tuple[StepList, Graph | MapsAhead | None]] = []
        if self._no_graph:
            self._parts.append((StepList(steps, results), None))
        elif trains:
            steps = with_maps_ahead(steps, results, weights)
            steps = grouped(steps if draws else coordinates_first(steps, weights), results, weights)
            self._cut_at_first_maps(steps, results, draws)
            self._eager_maps = sum(isinstance(step, Map) for step in steps)
        else:
            self._cut(steps, results, weights)
        self._first_graph = next((graph for _, graph in self._parts if graph is not None), None)
        before, first = self._parts[0]
        self._guards_late = isinstance(first, Graph) and _reads(before.steps).isdisjoint(weights)
        # A graph with no step before it that could change an argument.
        self.opening = first if isinstance(first, Graph) and not before.steps else None
        self._reporting: list[Graph | Group] = [
            *(graph for _, graph in self._parts if isinstance(graph, Graph)),
            *(step.graph for step in steps if isinstance(step, MapsAhead)),
            *(step for step in steps if isinstance(step, Group)),
        ]

    def _cut_at_first_maps(self, steps: list[Step], results: list[Value], draws: bool) -> None:
        """The steps before them run before the model's state is verified, so they must change nothing."""
        for at, step in enumerate(steps):
            if draws or isinstance(step, Group) or updates_statistics(step):
                break
            if isinstance(step, MapsAhead):
                self._parts.append((StepList(steps[:at], {*results, *_reads(steps[at:])}), step))
                steps = steps[at + 1 :]
                break
        self._parts.append((StepList(steps, results), None))

    def _cut(self, steps: list[Step], results: list[Value], weights: Values) -> None:
        wanted = set(results)
        for before, graph, during in reversed(segments_of(steps, results)):
            if any(isinstance(step, Convolution) and step.map for step in graph):
                replayed = Graph(Layout(graph, weights, results=wanted), during, wanted, weights)
            else:
                before, graph, during, replayed = before + during + graph, [], [], None
            wanted = wanted | _reads(graph + during)
            self._parts.insert(0, (StepList(before, wanted), replayed))
            wanted = wanted | _reads(before)

    def run(self, values: Values, guard: Callable[[], None], verify: Callable[[], None]) -> None:
        """`guard` raises if the weights have moved, and `verify` if the steps are not the model's.

        The first graph hides the time that they take, as far as it can.
        """
        if not self._guards_late:
            guard()
        if self._first_graph is None:
            verify()
        for before, graph in self._parts:
            before.run(values)
            if isinstance(graph, Graph) and graph is self._first_graph:
                graph.run(values, verify, guard if self._guards_late else None)
            elif graph is not None:
                graph.run(values, verify if graph is self._first_graph else None)

    def report(self) -> list[str]:
        if self._no_graph:
            return [f"no graph: {self._no_graph}"]
        lines = [line for part in self._reporting for line in part.report()] + self.eager_steps()
        if self._eager_maps:
            cause = "a layer joins their grids to chosen or read-back sites, or only pools use them"
            lines.append(f"{self._eager_maps} maps are built eagerly: {cause}")
        return lines

    def eager_steps(self, between_graphs: bool = False) -> list[str]:
        lines, with_graph = [], [at for at, (_, graph) in enumerate(self._parts) if isinstance(graph, Graph)]
        for at, (before, _) in enumerate(self._parts if with_graph else []):
            between = with_graph[0] < at <= with_graph[-1]
            for step in before.steps if between or not between_graphs else []:
                if isinstance(step, Dense):
                    lines.append(f"{step.place}`dense` runs eagerly: it needs a read-back")
                elif isinstance(step, Call) and (step.reason or (between and step.outs[0].is_tensor)):
                    reason = step.reason or "it takes the result of a step that does"
                    lines.append(f"{step.place}`{step.name.removeprefix('spconv_gs.')}` runs eagerly: {reason}")
        return list(dict.fromkeys(lines))


def _reads(steps: list[Step]) -> set[Value]:
    return {value for step in steps for value in step.reads}
