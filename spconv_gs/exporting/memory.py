"""Lays out a context's working memory. Two buffers share bytes only if every use of one precedes all of the other's."""

from collections.abc import Hashable
from dataclasses import dataclass, field

from spconv_gs.exporting.file import ALIGNMENT

# For each stream, how many of its commands are known to have ended.
Clock = dict[Hashable, int]


@dataclass(eq=False)
class Buffer:
    size: int
    # Whether it holds its contents outside a run.
    lasts: bool = False
    offset: int = 0
    # What has ended before any of its uses starts, and what must end for all of them to be over.
    before: Clock | None = None
    after: Clock = field(default_factory=dict)

    def use(self, stream: Hashable, clock: Clock) -> None:
        """By the stream's next command, which starts at that time."""
        earlier = clock if self.before is None else self.before
        self.before = {each: min(count, clock.get(each, 0)) for each, count in earlier.items()}
        self.after[stream] = clock.get(stream, 0) + 1

    def precedes(self, other: "Buffer") -> bool:
        started = other.before or {}
        return not (self.lasts or other.lasts) and all(end <= started.get(each, 0) for each, end in self.after.items())


def lay_out(buffers: list[Buffer]) -> int:
    """Largest first, each in the first gap that holds it. Returns the total size."""
    placed: list[Buffer] = []
    for buffer in sorted(buffers, key=lambda each: -each.size):
        buffer.offset = 0
        for other in sorted(placed, key=lambda each: each.offset):
            if other.offset >= buffer.offset + buffer.size:
                break
            if not (other.precedes(buffer) or buffer.precedes(other)):
                buffer.offset = max(buffer.offset, other.offset + other.size + -other.size % ALIGNMENT)
        placed.append(buffer)
    return max(each.offset + each.size + -each.size % ALIGNMENT for each in placed)
