"""What a pass asks of a GPU, and stand-ins for torch's streams and events that write it down."""

import contextlib
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from spconv_gs.exporting.file import Kind
from spconv_gs.exporting.memory import Clock


class TensorMap(NamedTuple):
    """What cuTensorMapEncodeTiled was given."""

    address: int
    # The data type, the interleaving, the swizzle, the promotion to L2 and the fill.
    settings: list[int]
    # For each axis: its size, its stride, the box's size and the step between elements.
    axes: list[tuple[int, int, int, int]]


class Launch(NamedTuple):
    cubin: bytes
    name: str
    # The grid's three sizes, the block's three, and the bytes of shared memory.
    sizes: list[int]
    # Each an id and the first two words of its value.
    attributes: list[tuple[int, int, int]]
    parameters: bytes
    # These three are offsets into the parameters.
    starts: list[int]
    addresses: dict[int, int]
    tensor_maps: dict[int, TensorMap]


@dataclass
class Command:
    kind: Kind
    # A launch has one: what gives its `Launch`, once all kernels have been compiled side by side.
    fields: tuple[Any, ...]
    addresses: list[int]
    stream: "Stream"
    clock: Clock
    # Whether it only rearranges its first operand into its second.
    rearranges: bool = False


@dataclass(eq=False)
class Stream:
    recording: "Recording"
    cuda_stream: int
    priority: int
    clock: Clock = field(default_factory=dict)

    def add(self, kind: Kind, fields: tuple[Any, ...], addresses: list[int], rearranges: bool = False) -> None:
        self.recording.commands.append(Command(kind, fields, addresses, self, dict(self.clock), rearranges))
        self.clock[self] = self.clock.get(self, 0) + 1

    def record_event(self, event: "Event | None" = None) -> "Event":
        event = event or Event(self.recording)
        event.record(self)
        return event

    def wait_event(self, event: "Event") -> None:
        if any(count > self.clock.get(stream, 0) for stream, count in event.clock.items()):
            self.add(Kind.WAIT, (event,), [])
            self.clock |= {stream: max(count, self.clock.get(stream, 0)) for stream, count in event.clock.items()}

    def wait_stream(self, other: "Stream") -> None:
        self.wait_event(other.record_event())


class Event:
    def __init__(self, recording: "Recording", external: bool = False, **_: Any) -> None:
        """The host waits for an `external` one."""
        self._recording, self._external = recording, external
        self.clock: Clock = {}

    def record(self, stream: Stream | None = None) -> None:
        stream = stream or self._recording.current
        stream.add(Kind.COUNTED if self._external else Kind.SIGNAL, (self,), [])
        self.clock = dict(stream.clock)

    def wait(self, stream: Stream | None = None) -> None:
        (stream or self._recording.current).wait_event(self)


class Recording:
    def __init__(self) -> None:
        self.commands: list[Command] = []
        self.streams: list[Stream] = []
        self.current = self.new_stream()

    def new_stream(self, device: Any = None, priority: int = 0) -> Stream:
        self.streams.append(Stream(self, len(self.streams), priority))
        return self.streams[-1]

    @contextlib.contextmanager
    def on(self, stream: Stream) -> Iterator[None]:
        outer, self.current = self.current, stream
        try:
            yield
        finally:
            self.current = outer

    def launch(self, stream: Any, made: Callable[[], Launch], addresses: list[int], rearranges: bool = False) -> None:
        """`stream` is a handle, or anything else for the current one."""
        on = self.streams[stream] if type(stream) is int else self.current
        on.add(Kind.LAUNCH, (made,), addresses, rearranges)
