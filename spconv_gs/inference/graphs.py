"""A graph's replays of different capacities. A cloud that suits none runs the same steps on its exact rows."""

from collections import Counter
from collections.abc import Callable

import torch

from kernel_maps.streams import StreamOrder
from kernel_maps.table import padded_rows
from spconv_gs.inference.capture import CaptureFailed
from spconv_gs.inference.layout import Layout
from spconv_gs.inference.replay import Overflow, Repeats, Replay, Unfit
from spconv_gs.inference.steps import Step, StepList
from spconv_gs.inference.values import Value, Values, log
from spconv_gs.inference.weights import LiveWeights

# Padding costs time, so a first replay gets little. A cloud that outgrows it shows that sizes vary, and gets more.
# In training, padding takes the memory of all activations too.
_FIRST_HEADROOM, _LATER_HEADROOM, _TRAINING_HEADROOM = 1.125, 1.25, 1.0625
# A replay costs more as its capacity grows, so a cloud that would fill less of it gets another.
_LEAST_FILL = 0.4
_ALWAYS_FILLED = 4096
_MOST_REPLAYS, _MOST_LENT = 4, 2


class Graph:
    def __init__(self, layout: Layout, during: list[Step], wanted: set[Value], weights: Values) -> None:
        self._layout, steps, self._order = layout, layout.steps, StreamOrder(layout.device)
        self._wanted, self._weights = wanted, weights
        self._during = StepList(during, wanted | {value for step in steps for value in step.reads})
        self._sizing = [
            layout.given.get(level.rows) if level.grid is None else level.grid.out_coords for level in layout.levels
        ]
        self._exact = StepList(steps, {*wanted, *self._sizing})  # type: ignore[arg-type]
        self._live: LiveWeights | None = None
        # The latest used comes last.
        self._replays: list[Replay] = []
        self._replayed = self._captures = 0
        self._unfit: Counter[str] = Counter()
        self._failure: str | None = None
        # A loader that gave one batch with duplicates mostly gives more, so all later replays are ready for them.
        self._duplicates: set[int] = set()

    @property
    def reads_ahead(self) -> list[Value]:
        return [] if self._failure else self._layout.reads_ahead

    def ready_for(self, values: Values) -> Replay | None:
        """A replay that suits the rows of the given values, and may start on the current stream."""
        self._order.join()
        rows = [values[value].shape[0] for value in self._layout.given.values()]
        for replay in reversed(self._replays):
            if all(map(self._suits, replay.capacities, rows)) and not replay.is_lent:
                return replay
        return None

    def run(self, values: Values, verify: Callable[[], None] | None, guard: Callable[[], None] | None = None) -> None:
        """`guard` runs before any weight is read, and `verify` while the GPU is busy."""
        pending = [lambda: self._during.run(values), *filter(None, [verify, guard])]

        def first() -> None:
            if guard in pending:
                pending.pop()()

        def meanwhile() -> None:
            while pending:
                pending.pop()()

        try:
            if self._failure is not None:
                raise Unfit(self._failure)
            self._replay(values, first, meanwhile)
            self._replayed += 1
        except (Unfit, CaptureFailed) as reason:
            if isinstance(reason, CaptureFailed):
                self._failure = f"its capture failed ({reason})"
                log.warning("optimize runs a part of the model without a CUDA graph, as %s", self._failure)
            meanwhile()
            self._exact.run(values)
            self._unfit[self._failure or str(reason)] += 1

    def _replay(self, values: Values, guard: Callable[[], None], meanwhile: Callable[[], None]) -> None:
        if (replay := self.ready_for(values)) is None:
            free = [each for each in reversed(self._replays) if not each.is_lent]
            if not free and len(self._replays) >= _MOST_LENT:
                raise Unfit("earlier calls await their backward pass")
            meanwhile()
            replay = self._capture(values, free[0] if free and self._layout.trains else None)
        self._replays.remove(replay)
        self._replays.append(replay)
        outgrown = False
        while True:
            try:
                return replay.run(values, guard, meanwhile)
            except Overflow as overflow:
                if outgrown and not isinstance(overflow, Repeats):
                    raise
                self._duplicates = self._duplicates | getattr(overflow, "levels", set())
            replay, outgrown = self._capture(values, replay), True

    def _capture(self, values: Values, outgrown: Replay | None) -> Replay:
        layout = self._layout
        headroom = _TRAINING_HEADROOM if layout.trains else _LATER_HEADROOM if self._replays else _FIRST_HEADROOM
        if not self._captures and all(values[value].shape == value.shape for value in layout.given.values()):
            counts = [value.shape[0] for value in self._sizing]  # type: ignore[union-attr]
        else:
            exact = self._exact.run(dict(values))
            counts = [len(exact[value]) for value in self._sizing]  # type: ignore[index]
            del exact
        capacities = [padded_rows(max(int(count * headroom), 1)) for count in counts]
        if outgrown is not None:
            capacities = list(map(max, capacities, outgrown.capacities))
            self._replays.remove(outgrown)
            outgrown.close()
        pairs = list(zip(layout.levels, capacities, strict=True))
        capacities = [max(most for other, most in pairs if other.rows is level.rows) for level in layout.levels]
        del self._replays[: 1 - _MOST_REPLAYS]
        # Its buffers outlive the call, and later ones may write to them outside inference mode.
        with torch.inference_mode(False), torch.no_grad():
            self._live = self._live or LiveWeights(layout.steps, self._weights)
            self._replays.append(Replay(layout, self._live, self._wanted, capacities, self._duplicates, values))
        self._captures += 1
        return self._replays[-1]

    def _suits(self, capacity: int, rows: int) -> bool:
        """In training, another replay would hold all activations again."""
        return rows <= capacity and (
            rows >= capacity * _LEAST_FILL or capacity <= _ALWAYS_FILLED or self._layout.trains
        )

    def report(self) -> list[str]:
        how = "a CUDA graph" if self._layout.device.type == "cuda" else "padded steps"
        what = "its maps" if self._layout.trains else f"{len(self._layout.steps)} steps"
        capacities = ", ".join(str(replay.capacities[0]) for replay in self._replays)
        return [
            f"{what} ran as {how} in {self._replayed} calls, after {self._captures} captures; "
            f"its capacity is {capacities} voxels",
            *(f"{count} calls ran without the graph: {reason}" for reason, count in self._unfit.items()),
        ]
