"""A traced module as a list of operations, and the loop that runs them."""

from collections.abc import Callable, Iterable
from typing import Any, NamedTuple

from torch.fx import Graph, Node
from torch.fx.node import map_arg

from spconv_gs.inference.call import Call
from spconv_gs.inference.results import Recipe

Values = dict[Node, Any]


class Program(NamedTuple):
    graph: Graph
    constants: Values
    # Each one's place in `Call.tensors`.
    tensors: dict[Node, int]
    # The row count, and the sizes of the grid unless they are constants.
    rows: Node | None
    sizes: dict[Node, int]
    recipe: Recipe

    @property
    def outputs(self) -> list[Any]:
        return list(next(iter(reversed(self.graph.nodes))).args[0])

    @property
    def operations(self) -> list[Node]:
        given = {*self.constants, *self.tensors, self.rows, *self.sizes}
        return [node for node in self.graph.nodes if node.op == "call_function" and node not in given]

    def shape_of(self, call: Call) -> Values:
        shape: Any = call.grid and call.grid.shape
        return {node: shape[axis] for node, axis in self.sizes.items()}

    def inputs_of(self, call: Call) -> Values:
        values = self.shape_of(call) | {node: call.tensors[place].contiguous() for node, place in self.tensors.items()}
        return values if self.rows is None else values | {self.rows: call.rows}


def call_target(node: Node, args: Any, kwargs: Any) -> Any:
    return node.target(*args, **kwargs)  # type: ignore[operator]


def substituted(arguments: Any, values: Values) -> Any:
    return map_arg(arguments, values.__getitem__)


class Steps:
    """Runs operations in order, and frees each value after its last use unless it is to be kept."""

    def __init__(self, nodes: list[Node], keep: Iterable[Any]) -> None:
        seen, self._steps = {node for node in keep if isinstance(node, Node)}, []
        for node in reversed(nodes):
            last_used = [used for used in node.all_input_nodes if used not in seen]
            seen.update(last_used)
            self._steps.append((node, last_used))
        self._steps.reverse()

    def run(self, values: Values, call: Callable[[Node, Any, Any], Any] = call_target) -> Values:
        for node, last_used in self._steps:
            values[node] = call(node, substituted(node.args, values), substituted(node.kwargs, values))
            for used in last_used:
                del values[used]
        return values
