"""The process that records a padded pass and writes its file. It reads a `Job` from its standard input."""

import pickle
import sys
from typing import Any

import torch
from torch import Tensor

from spconv_gs.backends.gpu_maps.site_keys import HEADER_WORDS, HIGH, LOW, REPEATS, ROWS
from spconv_gs.exporting.file import Data, File, Kind
from spconv_gs.exporting.gpu import REFUSED, Job, stand_ins
from spconv_gs.exporting.gpu.commands import Command, Event, Launch, Recording
from spconv_gs.exporting.gpu.padded import Passes
from spconv_gs.exporting.gpu.tensors import Tensors, holds_addresses
from spconv_gs.exporting.memory import Buffer, lay_out
from spconv_gs.exporting.network import Folded
from spconv_gs.inference import capture

_WORKING, _CONSTANTS, _PINNED = range(3)
_POINTS, _GIVEN, _REACHED = range(3)
_ONCE = -1


def file_of(job: Job) -> File:
    network, recording = job.network, Recording()
    stand_ins.install(job, recording, tensors := Tensors(recording))
    terms = [term for step in network.steps if isinstance(step, Folded) for term in (step.scale, step.bias)]
    for tensor in (*network.weights.values(), *(term for term in terms if term is not None)):
        tensors.note(tensor)
    recording.streams.clear()
    main, levels, *tables = capture.streams_of(torch.device("cpu"))
    recording.current = main  # type: ignore[assignment]
    with torch.no_grad(), tensors:
        passes = Passes(network)
        # As in a replay, the first pass shows which tables are needed.
        passes.run(None)
        for buffer in tensors.buffers:
            buffer.lasts = True
        earlier, recording.commands = recording.commands, []
        values = passes.run(capture.Streams(levels, tables, Event(recording, external=True)))  # type: ignore[arg-type]
    for stream in recording.streams[1:]:
        if stream.clock:
            recording.current.wait_stream(stream)
    given = [passes.inputs[value] for value in network.inputs.values()]
    ends = [*given, *(values[value] for value in network.outputs.values())]
    return _Writer(job, passes, recording, tensors).file(earlier, [tensor.data_ptr() for tensor in ends])


class _Writer:
    def __init__(self, job: Job, passes: Passes, recording: Recording, tensors: Tensors) -> None:
        self._job, self._passes, self._recording, self._tensors = job, passes, recording, tensors
        self._constants, self._pinned = Data(), Data()
        # The space and the offset of each tensor with real memory, by its address.
        self._real = {
            tensor.data_ptr(): (_PINNED, self._pinned.add(tensor)[0])
            for tensor in (passes.maps.pinned_in, passes.maps.pinned_out)
        }
        self._kernels: dict[tuple[bytes, str], int] = {}
        self._events: dict[Event, int] = {}
        self._signals = 0

    def file(self, earlier: list[Command], ends: list[int]) -> File:
        """`ends` are the addresses of the inputs and the outputs."""
        commands, used = self._recording.commands, dict.fromkeys(self._buffers_at(ends))
        once = [command for command in commands if command.rearranges and self._is_constant(command.addresses[0])]
        for buffer in (*used, *self._buffers_at([at for command in once for at in command.addresses])):
            buffer.lasts = True
        for command in commands:
            for buffer in self._buffers_at(command.addresses):
                buffer.use(command.stream, command.clock)
                used[buffer] = None
        # What the engine set up for all passes, such as a counter that each leaves as it found it.
        setup = [each for each in earlier if each.kind is Kind.FILL and self._buffers_at(each.addresses)[0] in used]
        working_bytes = lay_out(list(used))
        awaited, once_ids = {each.fields[0] for each in commands if each.kind is Kind.WAIT}, set(map(id, setup + once))
        records = [
            (each.kind, _ONCE if id(each) in once_ids else each.stream.cuda_stream, self._fields(each))
            for each in setup + commands
            if each.kind is not Kind.SIGNAL or each.fields[0] in awaited
        ]
        places = [self._place(address) for address in ends]

        file = File(self._job.network, int(self._job.target.architecture.removeprefix("sm_")), working_bytes)
        file.add(Kind.BUFFERS, self._constants, self._pinned)
        self._add_levels(file, places)
        for stream in self._recording.streams:
            file.add(Kind.STREAM, stream.priority)
        for cubin, name in self._kernels:
            file.add(Kind.KERNEL, cubin, name.encode())
        for record in records:
            file.add(*record)
        return file

    def _add_levels(self, file: File, places: list[tuple[int, int]]) -> None:
        layout, levels, maps = self._passes.layout, self._passes.levels, self._passes.maps

        def word(headers: Tensor, number: int, which: Any) -> int:
            return self._real[headers.data_ptr()][1] // 8 + number * HEADER_WORDS.value + which.value

        given = [word(maps.pinned_in, number, ROWS) for number, level in enumerate(levels) if level.number == 0]
        file.add(Kind.PLACES, places, len(given), given)
        for number, (level, (_, grid, *_)) in enumerate(zip(levels, layout.levels, strict=True)):
            if grid is not None:
                of_points = self._job.network.points is not None and level.number == 0
                origin = _REACHED if grid.geometry else _POINTS if of_points else _GIVEN
                words = [word(maps.pinned_out, number, which) for which in (ROWS, REPEATS, LOW, HIGH)]
                file.add(Kind.COUNTS, origin, level.number, words)

    def _owner_of(self, address: int) -> tuple[Buffer | Tensor, int]:
        if (found := self._tensors.owner_of(address)) is None:
            raise RuntimeError("a kernel was given memory that the recording knows nothing of")
        return found

    def _buffers_at(self, addresses: list[int]) -> list[Buffer]:
        return [owner for owner, _ in map(self._owner_of, addresses) if isinstance(owner, Buffer)]

    def _is_constant(self, address: int) -> bool:
        return isinstance(self._owner_of(address)[0], Tensor)

    def _place(self, address: int) -> tuple[int, int]:
        owner, offset = self._owner_of(address)
        if isinstance(owner, Buffer):
            return _WORKING, owner.offset + offset
        if owner.data_ptr() not in self._real:
            if holds_addresses(owner):
                raise RuntimeError("a kernel reads addresses from a table, which a file cannot hold")
            self._real[owner.data_ptr()] = _CONSTANTS, self._constants.add(owner)[0]
        space, start = self._real[owner.data_ptr()]
        return space, start + offset

    def _fields(self, command: Command) -> Any:
        if command.kind is Kind.LAUNCH:
            return self._launch(command.fields[0]())
        if command.kind is Kind.SIGNAL:
            self._events[command.fields[0]], self._signals = self._signals, self._signals + 1
        if command.kind in (Kind.SIGNAL, Kind.COUNTED):
            return ()
        if command.kind is Kind.WAIT:
            return self._events[command.fields[0]]
        return command.fields, [self._place(address) for address in command.addresses]

    def _launch(self, launch: Launch) -> Any:
        kernel = self._kernels.setdefault((launch.cubin, launch.name), len(self._kernels))
        parameters = bytearray(launch.parameters)
        for at in launch.addresses:
            parameters[at : at + 8] = bytes(8)
        addresses = [(at, self._place(address)) for at, address in launch.addresses.items()]
        maps = [
            (at, self._place(each.address), each.settings, len(each.axes), each.axes)
            for at, each in launch.tensor_maps.items()
        ]
        lists = [(len(items), items) for items in (launch.attributes, launch.starts, addresses, maps)]
        return kernel, launch.sizes, lists[0], bytes(parameters), lists[1:]


def main() -> None:
    job = pickle.load(sys.stdin.buffer)
    try:
        file_of(job).write(job.path)
    except ValueError as refusal:
        print(refusal)
        sys.exit(REFUSED)


if __name__ == "__main__":
    main()
