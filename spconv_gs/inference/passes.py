"""Runs a pass of a chain from a list of its launches, once its maps come from a graph."""

import weakref
from collections import Counter
from collections.abc import Callable, Iterator
from typing import Any

import torch

from spconv_gs import _torch
from spconv_gs.autograd.profiling import recorded
from spconv_gs.backends.launch_lists import LaunchList, Unrecordable, stream_on
from spconv_gs.backends.static import BuiltMap

LISTED = "from a list of launches"
# Takes a list of tensors, a list of maps and what is asked for. It changes both lists, and yields after each block.
Pass = Callable[..., Iterator[None]]


class Passes:
    def __init__(self, device: torch.device, levels: list[int | None], sides: list[tuple[int, int]]) -> None:
        """Levels are numbered: that of each tensor's rows, if any, and those of each map's inputs and outputs."""
        self._device, self._levels, self._sides = device, levels, sides
        found = {level: (number, side) for number, both in enumerate(sides) for side, level in enumerate(both)}
        self._counted_by = [found[level] for level in range(len(found))]
        # By the memory of the first map. A string tells why there is no list.
        self._lists: weakref.WeakKeyDictionary[Any, dict[Any, LaunchList | str | None]] = weakref.WeakKeyDictionary()
        self.counts: Counter[str] = Counter()

    def run(self, stages: Pass, tensors: list[Any], maps: list[Any], *asked: Any) -> None:
        how = self._listed(stages, tensors, maps, asked)
        self.counts[how] += 1
        if how is not LISTED:
            for _ in stages(tensors, list(maps), *asked):
                pass

    def _listed(self, stages: Pass, tensors: list[Any], maps: list[Any], asked: Any) -> str:
        if not all(isinstance(each, BuiltMap) for each in maps):
            return "launch by launch, as their maps came from no graph"
        if not maps[0].can_be_listed or _torch.dispatch_modes() or (stream := stream_on(self._device)) is None:
            return "launch by launch, as lists need the current NVIDIA GPU and no dispatch mode"
        lists = self._lists.get(maps[0].memory) or self._lists.setdefault(maps[0].memory, {})
        key = stream, asked, *[weakref.ref(each.memory) for each in maps]
        if key not in lists:
            lists[key] = None
            return "launch by launch, to compile their kernels"
        found = lists[key] = lists[key] or self._recorded(stages, tensors, maps, asked)
        if isinstance(found, str):
            return found
        with recorded("fused_blocks_gradient" if asked else "fused_blocks"):
            ran = found.run(tensors, [maps[number].rows[side] for number, side in self._counted_by])
        return LISTED if ran else "launch by launch, as a tensor was misaligned"

    def _recorded(self, stages: Pass, tensors: list[Any], maps: list[Any], asked: Any) -> LaunchList | str:
        def with_rows(stand_ins: list[Any], rows: list[int]) -> Iterator[None]:
            sides = zip(maps, self._sides, strict=True)
            return stages(
                stand_ins, [each.with_rows(rows[first], rows[second]) for each, (first, second) in sides], *asked
            )

        capacities = [maps[number].capacities[side] for number, side in self._counted_by]
        try:
            return LaunchList(with_rows, tensors, self._levels, capacities)
        except Unrecordable as reason:
            return f"launch by launch, as {reason}"
