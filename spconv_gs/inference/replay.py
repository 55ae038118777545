"""A program's captured part with buffers of one size: a CUDA graph on a GPU, and the same steps in a loop elsewhere."""

import functools
import operator
from typing import Any

import torch
from torch.fx import Node

from kernel_maps.geometry import Shape
from kernel_maps.streams import StreamOrder
from spconv_gs.backends.gpu_maps.levels import Header
from spconv_gs.backends.gpu_maps.static_maps import StaticMaps, rows_in
from spconv_gs.custom_ops.grids import LEAST_ROWS
from spconv_gs.inference.call import Call
from spconv_gs.inference.nodes import arguments_of, sizes_of
from spconv_gs.inference.padded import PaddedPass
from spconv_gs.inference.partition import GIVEN, Partition
from spconv_gs.inference.program import Program, Steps, Values


class Unfit(Exception):
    """The replay's results do not hold for this cloud, for the reason given."""


class Overflow(Unfit):
    pass


class Replay:
    def __init__(self, program: Program, partition: Partition, rooms: list[int], call: Call) -> None:
        self.rooms, self._program, self._partition = rooms, program, partition
        self._reservation, self._streams = StaticMaps(rooms, call.device), StreamOrder(call.device)
        self._buffers = [
            tensor.new_zeros(rooms[GIVEN], *tensor.shape[1:]) if by_row else tensor.new_zeros(tensor.shape)
            for tensor, by_row in zip(call.tensors, call.by_row, strict=True)
        ]
        wanted, levels = partition.wanted, partition.levels
        self._results = [node for node in partition.captured if node in wanted]
        self._counts = {node: level for node, level in partition.counts.items() if node in wanted}
        self._given = {node: place for node, place in program.tensors.items() if node in wanted}
        self._captured = Steps(partition.captured, self._results)
        self._bounds = {number: arguments_of(level.node) for number, level in levels.items() if level.geometry is None}
        # Little is worked out before a replay starts, as the GPU is idle until then.
        bounds = {used for number in self._bounds for used in levels[number].node.all_input_nodes}
        self._bound_steps = Steps(_sources(partition.on_host, bounds), [*partition.on_host, *program.sizes])
        self._wanted_steps = Steps(_sources(partition.on_host, wanted), [*partition.on_host, *program.sizes])
        self._columns = [1] + [sizes_of(level.node)[1] for level in levels.values()]
        self._halvings = {first + n + 1 for first, level in levels.items() for n in range(level.halvings)}
        self._shaped = _shaped_levels(partition, self._halvings)
        self._holding_given = [GIVEN, *(number for number in self._bounds if levels[number].source == GIVEN)]
        self._sizes: Any = None
        self._numbers: Values = {}
        self._shapes: dict[int, Shape | None] = {}
        self._pass: PaddedPass | None = None
        self._graph: torch.cuda.CUDAGraph | None = None
        self._values: Values = {}
        if call.device.type == "cuda":
            self._load(call)
            self._capture()

    def __call__(self, call: Call) -> Values:
        """The values that the rest of the program reads, cut to their real rows. They are the caller's to keep."""
        self._streams.join()
        self._load(call)
        if self._graph is None:
            self._run(None)
        else:
            self._graph.replay()
        # Whatever does not depend on the counts is done while the GPU works.
        rows_of, values = self._partition.rows_of, self._wanted_steps.run(dict(self._sizes))
        values |= {node: call.tensors[place].contiguous() for node, place in self._given.items()}
        for node in self._results:
            if rows_of.get(node, GIVEN) == GIVEN:
                values[node] = _copied(self._values[node], call.rows if node in rows_of else None)
        if self._graph is not None:
            torch.cuda.current_stream(call.device).synchronize()
        rows = self._checked_rows()
        for node in self._results:
            if node not in values:
                values[node] = _copied(self._values[node], rows[rows_of[node]])
        return values | {node: rows[level] for node, level in self._counts.items()}

    def _load(self, call: Call) -> None:
        rows = call.rows
        for buffer, tensor, by_row in zip(self._buffers, call.tensors, call.by_row, strict=True):
            (buffer[:rows] if by_row else buffer).copy_(tensor)
        for level in self._holding_given:
            self._reservation.describe_rows(level, rows)
        if (sizes := self._program.shape_of(call)) != self._sizes:
            self._sizes = None
            self._describe_shapes(self._bound_steps.run(dict(sizes)))
            self._sizes = sizes

    def _describe_shapes(self, numbers: Values) -> None:
        self._numbers = numbers
        for number in self._shaped:
            _, source, geometry, _ = self._partition.levels[number]
            if geometry is not None:
                shape = geometry.output_shape(self._shapes[source])
            elif (shape := self._bounds[number]["shape"]) is not None:
                shape = tuple(numbers.get(size, size) for size in shape)
            self._shapes[number] = shape
            if shape is not None:
                self._reservation.describe_shape(number, shape)

    def _run(self, side: torch.cuda.Stream | None) -> None:
        program, partition = self._program, self._partition
        values = Steps(partition.on_host, [*partition.on_host, *program.sizes]).run(program.constants | self._sizes)
        values |= {node: self.rooms[level] for node, level in partition.counts.items()}
        values |= {node: self._buffers[place] for node, place in program.tensors.items()}
        self._pass = PaddedPass(partition, self._reservation, self._pass, side)
        self._reservation.send()
        self._captured.run(values, self._pass)
        self._reservation.fetch()
        self._values = {node: values[node] for node in self._results}

    def _capture(self) -> None:
        with torch.cuda.device(self._reservation.device):
            # The first pass compiles the kernels and shows which tables are needed.
            self._run(None)
            graph = torch.cuda.CUDAGraph()
            # Other threads, such as a DataLoader's, may go on using the GPU.
            with torch.cuda.graph(
                graph, stream=_stream(self._reservation.device, 0), capture_error_mode="thread_local"
            ):
                self._run(_stream(self._reservation.device, -1))
        self._graph, self._pass = graph, None

    def _checked_rows(self) -> list[int]:
        words = self._reservation.read()
        rows = list(map(rows_in, words))
        if any(map(operator.gt, rows, self.rooms)):
            raise Overflow("more voxels than there was room for")
        if min(rows) < LEAST_ROWS:
            raise Unfit(f"fewer than {LEAST_ROWS} voxels at a level")
        for number in self._partition.levels.keys() - self._halvings:
            _, repeats, box = Header.of(words[number], self._columns[number])
            if number in self._bounds:
                batch_size = self._bounds[number]["batch_size"]
                box.check(self._shapes[number], self._numbers.get(batch_size, batch_size))
                if repeats:
                    raise Unfit("duplicate coordinates")
            else:
                box.check()
            if box.dtype(torch.int32) is not torch.int32:
                raise Unfit("coordinates beyond int32")
        return rows


def _sources(nodes: list[Node], results: set[Node]) -> list[Node]:
    """Those of `nodes` that are needed for `results`."""
    needed = set(results)
    for node in reversed(nodes):
        if node in needed:
            needed.update(node.all_input_nodes)
    return [node for node in nodes if node in needed]


def _shaped_levels(partition: Partition, halvings: set[int]) -> list[int]:
    """The device works out the shapes of halvings, so the host needs one only on the way to another level's."""
    needed = partition.levels.keys() - halvings
    for number, level in reversed(partition.levels.items()):
        if number in needed and level.geometry is not None:
            needed.add(level.source)
    return sorted(needed)


def _copied(value: Any, rows: int | None) -> Any:
    if isinstance(value, list | tuple):
        return [_copied(each, rows) for each in value]
    return (value if rows is None else value[:rows]).clone()


@functools.cache
def _stream(device: torch.device, priority: int) -> torch.cuda.Stream:
    """One of each, as cuBLAS keeps a workspace for every stream that it has seen."""
    return torch.cuda.Stream(device, priority)
