"""Runs one fused program: by a replay that has room for the cloud, or else step by step on its exact rows."""

from collections import Counter
from typing import TYPE_CHECKING, Any

import torch

from kernel_maps.table import padded_rows
from spconv_gs.inference.call import Call
from spconv_gs.inference.fusion import FusedConv, fuse
from spconv_gs.inference.nodes import module_of, name_of
from spconv_gs.inference.partition import GIVEN, Partition
from spconv_gs.inference.program import Program, Steps, Values, substituted

if TYPE_CHECKING:
    from spconv_gs.inference.replay import Replay

# Padding costs time, so a first replay gets little. A cloud that outgrows it shows that sizes vary, and gets more.
_FIRST_HEADROOM, _LATER_HEADROOM = 1.125, 1.25
# A replay costs more as its room grows, so a cloud that would fill less of it gets another.
_LEAST_FILL = 0.4
_ALWAYS_FILLED = 4096
_MOST_REPLAYS = 4


class Executor:
    def __init__(self, program: Program, call: Call) -> None:
        self._program, self._folded = program, fuse(program)
        self._partition = partition = Partition(program, call.by_row, call.device)
        self._outputs = program.outputs
        self._exact = Steps(program.operations, [*self._outputs, *partition.level_of])
        self._late = Steps(partition.late, self._outputs)
        self._late_constants = {node: value for node, value in program.constants.items() if node in partition.wanted}
        self._can_replay = any(isinstance(node.target, FusedConv) for node in partition.captured)
        self._device = call.device
        # The latest used comes last.
        self._replays: list[Replay] = []
        self._replayed = self._captures = 0
        self._unfit: Counter[str] = Counter()

    def __call__(self, call: Call) -> Any:
        values = self._by_replay(call) if self._can_replay else self._exactly(call)
        return self._program.recipe.rebuild(call, list(substituted(self._outputs, values)))

    def _exactly(self, call: Call) -> Values:
        return self._exact.run(self._program.constants | self._program.inputs_of(call))

    def _by_replay(self, call: Call) -> Values:
        from spconv_gs.inference.replay import Overflow, Unfit  # It needs Triton.

        replay = next((each for each in reversed(self._replays) if _suits(each.rooms[GIVEN], call.rows)), None)
        replay = replay or self._make_room(call, None)
        self._replays.remove(replay)
        self._replays.append(replay)
        try:
            try:
                values = replay(call)
            except Overflow:
                values = self._make_room(call, replay)(call)
        except Unfit as unfit:
            values = self._exactly(call)
            self._unfit[str(unfit)] += 1
            return values
        self._replayed += 1
        return self._late.run(values | self._late_constants)

    def _make_room(self, call: Call, outgrown: "Replay | None") -> "Replay":
        from spconv_gs.inference.replay import Replay

        values, headroom = self._exactly(call), _LATER_HEADROOM if self._replays else _FIRST_HEADROOM
        rooms = [padded_rows(int(call.rows * headroom))]
        for level in self._partition.levels.values():
            rooms.append(padded_rows(int(len(values[level.node]) * headroom)))
        del values
        if outgrown is not None:
            rooms = list(map(max, rooms, outgrown.rooms))
            self._replays.remove(outgrown)
        del self._replays[: 1 - _MOST_REPLAYS]
        # Its buffers outlive the call, and later ones may write to them outside inference mode.
        with torch.inference_mode(False), torch.no_grad():
            self._replays.append(Replay(self._program, self._partition, rooms, call))
        self._captures += 1
        return self._replays[-1]

    def report(self) -> list[str]:
        folded, partition = self._folded, self._partition
        lines = [
            f"{folded['convolutions']} convolutions; folded in: {folded['norms']} norms or scales, "
            f"{folded['residuals']} residuals, {folded['activations']} activations"
        ]
        if not self._can_replay:
            reason = next(iter(partition.reasons.values()), "it has no convolution")
            return [*lines, f"no graph: {reason}"]
        how = "a CUDA graph" if self._device.type == "cuda" else "padded steps"
        rooms = ", ".join(str(replay.rooms[GIVEN]) for replay in self._replays)
        lines.append(
            f"{len(partition.captured)} operations ran as {how} in {self._replayed} calls, "
            f"after {self._captures} captures; there is room for {rooms} voxels"
        )
        lines += [f"{count} calls ran without the graph: {reason}" for reason, count in self._unfit.items()]
        for node, reason in partition.reasons.items():
            place = f" in {module_of(node)}" * bool(module_of(node))
            lines.append(f"{name_of(node)}{place} and what depends on it run eagerly: {reason}")
        return lines


def _suits(room: int, rows: int) -> bool:
    return rows <= room and (rows >= room * _LEAST_FILL or room <= _ALWAYS_FILLED)
