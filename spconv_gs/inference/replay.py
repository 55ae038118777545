"""A program's captured part with buffers of one size: a CUDA graph on a GPU, and the same steps in a loop elsewhere."""

import functools
from typing import Any

import torch
from torch.fx import Node

from kernel_maps.box import MAX_CELLS, Box
from kernel_maps.geometry import Shape
from kernel_maps.streams import StreamOrder
from spconv_gs.backends.triton.reserved import Reservation
from spconv_gs.inference.call import Call
from spconv_gs.inference.nodes import arguments_of, sizes_of
from spconv_gs.inference.padded import PaddedPass
from spconv_gs.inference.partition import GIVEN, Partition
from spconv_gs.inference.program import Program, Steps, Values, substituted
from spconv_gs.operators.grids import LEAST_ROWS


class Unfit(Exception):
    """The replay's results do not hold for this cloud, for the reason given."""


class Overflow(Unfit):
    pass


class Replay:
    def __init__(self, program: Program, partition: Partition, rooms: list[int], call: Call) -> None:
        self.rooms, self._program, self._partition = rooms, program, partition
        self._reservation, self._streams = Reservation(rooms, call.device), StreamOrder(call.device)
        self._buffers = [
            tensor.new_zeros(rooms[GIVEN], *tensor.shape[1:]) if by_row else tensor.new_zeros(tensor.shape)
            for tensor, by_row in zip(call.tensors, call.by_row, strict=True)
        ]
        wanted = {used for node in partition.late for used in node.all_input_nodes}
        wanted.update(node for node in program.outputs if isinstance(node, Node))
        self._results = [node for node in partition.captured if node in wanted]
        self._counts = {node: level for node, level in partition.counts.items() if node in wanted}
        self._given = {node: place for node, place in program.tensors.items() if node in wanted}
        self._captured = Steps(partition.captured, self._results)
        self._on_host = Steps(partition.on_host, [*partition.on_host, *program.sizes])
        self._bounds = {number: arguments_of(level.node) for number, level in partition.levels.items()}
        self._columns = [1] + [sizes_of(level.node)[1] for level in partition.levels.values()]
        self._halvings = {first + n + 1 for first, level in partition.levels.items() for n in range(level.halvings)}
        self._described: Any = None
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
            torch.cuda.current_stream(call.device).synchronize()
        rows, rows_of = self._checked_rows(), self._partition.rows_of
        values = self._numbers | {node: rows[level] for node, level in self._counts.items()}
        values |= {node: call.tensors[place].contiguous() for node, place in self._given.items()}
        for node in self._results:
            values[node] = _copied(self._values[node], rows[rows_of[node]] if node in rows_of else None)
        return values

    def _load(self, call: Call) -> None:
        for buffer, tensor, by_row in zip(self._buffers, call.tensors, call.by_row, strict=True):
            (buffer[: call.rows] if by_row else buffer).copy_(tensor)
        self._reservation.describe_rows(GIVEN, call.rows)
        for number, level in self._partition.levels.items():
            if level.geometry is None and level.source == GIVEN:
                self._reservation.describe_rows(number, call.rows)
        if (sizes := self._program.shape_of(call)) != self._described:
            self._described = None
            self._describe_shapes(self._on_host.run(dict(sizes)))
            self._described = sizes

    def _describe_shapes(self, numbers: Values) -> None:
        self._numbers = numbers
        for number, level in self._partition.levels.items():
            if level.geometry is not None:
                shape = level.geometry.output_shape(self._shapes[level.source])
            elif (shape := self._bounds[number]["shape"]) is not None:
                shape = tuple(substituted(shape, numbers))
            self._shapes[number] = shape
            if shape is not None:
                self._reservation.describe_shape(number, shape)

    def _run(self, side: torch.cuda.Stream | None) -> None:
        program, partition = self._program, self._partition
        values = (
            program.constants | self._numbers | {node: self.rooms[level] for node, level in partition.counts.items()}
        )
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
        headers = self._reservation.read(self._columns)
        for number, level in self._partition.levels.items():
            rows, repeats, box = headers[number]
            if rows > self.rooms[number]:
                raise Overflow("more voxels than there was room for")
            if rows < LEAST_ROWS:
                raise Unfit(f"fewer than {LEAST_ROWS} voxels at a level")
            if level.geometry is None:
                box.check(self._shapes[number], substituted(self._bounds[number]["batch_size"], self._numbers))
                if repeats:
                    raise Unfit("duplicate coordinates")
            if number not in self._halvings and not _is_small(box):
                raise Unfit("coordinates beyond int32")
        return [header.rows for header in headers]


def _is_small(box: Box) -> bool:
    return box.dtype(torch.int32) is torch.int32 and box.cells <= MAX_CELLS


def _copied(value: Any, rows: int | None) -> Any:
    if isinstance(value, list | tuple):
        return [_copied(each, rows) for each in value]
    return (value if rows is None else value[:rows]).clone()


@functools.cache
def _stream(device: torch.device, priority: int) -> torch.cuda.Stream:
    """One of each, as cuBLAS keeps a workspace for every stream that it has seen."""
    return torch.cuda.Stream(device, priority)
