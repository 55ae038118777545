"""In training, consecutive fused blocks and joins become one group, which replays as graphs."""

import weakref
from collections import Counter, defaultdict
from typing import Any

import torch
from torch import Tensor

from spconv_gs import _torch
from spconv_gs.backends.static import BuiltMap
from spconv_gs.inference.capture import CaptureFailed
from spconv_gs.inference.chains import Chain
from spconv_gs.inference.group_replay import GroupReplay
from spconv_gs.inference.padding import rows_of
from spconv_gs.inference.steps import Convolution, Join, Step
from spconv_gs.inference.training import MapsAhead
from spconv_gs.inference.values import Value, Values, log

_Readers = dict[Value, list[Step | None]]


class Group(Step):
    def __init__(self, steps: list[Any], readers: _Readers, weights: Values) -> None:
        self.place, self._weights = steps[0].place, weights
        self._blocks = [step for step in steps if isinstance(step, Convolution)]
        self._maps: list[Any] = list(dict.fromkeys(step.map for step in self._blocks))
        self._chains = [Chain(some, self._maps) for some in _cut(steps, readers)]
        # For each number of rows, a map that has it for its inputs or its outputs.
        self._sides = {
            rows_of(value): (self._maps.index(step.map), int(is_out != step.reverse))
            for step in self._blocks
            for is_out, value in enumerate((step.features, step.out))
        }
        # By the memory of the first map, which no other call gets until this one's backward pass has run.
        self._replays: weakref.WeakKeyDictionary[Any, GroupReplay] = weakref.WeakKeyDictionary()
        self._failure: str | None = None
        self._calls: Counter[str | None] = Counter()

    @property
    def reads(self) -> list[Value]:
        return [*self._maps, *(value for chain in self._chains for value in (*chain.inputs, *chain.statistics))]

    @property
    def writes(self) -> list[Value]:
        return [chain.out for chain in self._chains]

    def run(self, values: Values) -> None:
        maps = [values[value] for value in self._maps]
        built = all(isinstance(each, BuiltMap) for each in maps)
        # Hooks must see every saved tensor, and torch's own norm tells what is wrong with a single row.
        if _torch.saves_through_hooks() or not (built or all(map(_has_rows, maps))):
            self._calls["a checkpoint or hooks hold what they save, or a level has one voxel"] += 1
            for chain in self._chains:
                chain.one_by_one.run(values)
            return
        reason = self._failure if built else "their maps came from no graph"
        reason = reason if self._calls else "the first call compiles their kernels"
        replayed = None
        if reason is None:
            try:
                replayed = self._replay(values, maps).run(values, maps)
            except (CaptureFailed, torch.OutOfMemoryError) as error:
                self._replays.clear()
                reason = self._failure = f"their capture failed ({str(error).partition('. ')[0]})"
                log.warning("optimize trains some layers without a CUDA graph, as %s", reason)
        self._calls[reason] += 1
        for chain in self._chains:
            chain.run(values, maps, replayed)

    def _replay(self, values: Values, maps: list[Any]) -> GroupReplay:
        replay = self._replays.get(maps[0].memory)
        if replay is None or not replay.reads(maps):
            replay = self._replays[maps[0].memory] = GroupReplay(self._chains, self._sides, self._weights, values, maps)
        return replay

    def report(self) -> list[str]:
        how = "CUDA graphs" if self._blocks[0].out.device.type == "cuda" else "padded steps"
        blocks = f"{len(self._blocks)} fused blocks in {len(self._chains)} chains"
        others = [f"{count} calls ran them without a graph: {why}" for why, count in self._calls.items() if why]
        return [f"{blocks} trained as {how} for {self._calls[None]} calls", *others]


def _has_rows(tables: Any) -> bool:
    return isinstance(tables, BuiltMap) or min(tables.inputs.rows, tables.outputs.rows) > 1


def grouped(steps: list[Step], results: list[Value], weights: Values) -> list[Step]:
    readers: _Readers = defaultdict(list, {value: [None] for value in results})
    for step in steps:
        for value in step.reads:
            readers[value].append(step)
    order: list[Step] = []
    members: list[Any] = []

    def close() -> None:
        # The copies in and out of a graph would cost one block more than they save.
        several = sum(isinstance(member, Convolution) for member in members) > 1
        order.extend([Group(members[:], readers, weights)] if several else members)
        members.clear()

    for step in steps:
        changed = {value for member in members for value in _changed_by(member)}
        follows = not changed.isdisjoint(step.reads)
        if _is_block(step, weights) or (isinstance(step, Join) and follows):
            members.append(step)
            continue
        # Any other step goes ahead of the open group if it can.
        if follows or getattr(step, "mutates", None) or isinstance(step, MapsAhead):
            close()
        order.append(step)
    close()
    return order


def _is_block(step: Step, weights: Values) -> bool:
    if not isinstance(step, Convolution) or step.map is None or len(step.terms) != step.has_bias + 1:
        return False
    norm = step.terms[-1]
    running: list[Tensor | None] = [weights.get(each) for each in (norm.mean, norm.variance, norm.batches) if each]
    in_place = all(each is not None and each.is_contiguous() for each in running)
    return norm.eps is not None and in_place and step.norm is not None


def _changed_by(step: Any) -> list[Value]:
    return [step.out] if isinstance(step, Join) else [step.out, *step.terms[-1][2:4], step.terms[-1].batches]


def _cut(steps: list[Any], readers: _Readers) -> list[list[Any]]:
    """A result that others see ends a chain, as they may ask for the gradient there."""
    position = {step: number for number, step in enumerate(steps)}
    reach = [max((position.get(each, len(steps)) for each in readers[step.out]), default=len(steps)) for step in steps]
    chains, start = [], 0
    while start < len(steps):
        end = max(end for end in range(start, len(steps)) if max(reach[start:end], default=end) <= end)
        chains.append(steps[start : end + 1])
        start = end + 1
    return chains
