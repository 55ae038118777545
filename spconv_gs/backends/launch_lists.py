"""The launches of some code, recorded once and repeated on other tensors and row counts.

On a small cloud the Python around a launch takes several times as long as the launch. A CUDA graph would fix every
address and size. A list keeps the packed arguments, and writes only the addresses and row counts anew, so its tensors
have their exact sizes and come from torch's allocator.
"""

import math
import threading
import weakref
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from spconv_gs._torch import current_device, current_stream, storage_at

# Code that takes and replaces entries of a list of tensors, given each level's rows. It yields where memory may go.
Stages = Callable[[list[Any], list[int]], Iterator[None]]
# From the addresses of a launch's packed arguments, to a call that is true if it failed and what then handles that.
Bind = Callable[[list[int]], tuple[Callable[[], Any], Callable[[Any], None]]]

# A recorded tensor lies at an address that no memory has, and that tells its number.
_MARK, _NUMBER_SHIFT, _MARK_SHIFT = 0x7FF5, 36, 48
# No tile has fewer rows, so a capacity less so many takes as many programs.
MOST_LEVELS = 15
_ALIGNMENT = 512
# A tensor whose memory was freed has its offset for an address.
_LEAST_ADDRESS = 2**32
_WITHOUT_KERNEL = {"__get__", "__len__", "data_ptr", "is_contiguous", "get_device", "as_strided", "numel"}

# By thread. A launcher hands its launch to its thread's recording, if there is one.
recordings: dict[int, "Recording"] = {}


class Unrecordable(Exception):
    pass


class _Launch(NamedTuple):
    bind: Bind
    packed: list[bytes]


class _Stage(NamedTuple):
    launches: list[_Launch]
    allocated: list[int]
    freed: list[int]


class Recording(TorchFunctionMode):
    """Runs the stages on tensors without memory, and launches nothing."""

    def __init__(self, stages: Stages, like: list[Any], levels: list[int | None], rows: list[int]) -> None:
        super().__init__()
        self.sizes: list[tuple[tuple[int, ...], torch.dtype]] = []
        self.stages = [_Stage([], [], [])]
        self._alive: dict[int, weakref.ref[Any]] = {}
        self.device = next(each.device for each in like if each is not None)
        state: list[Any] = []
        for each, level in zip(like, levels, strict=True):
            size = () if each is None else each.shape if level is None else (rows[level], *each.shape[1:])
            state.append(self._tensor(size, torch.uint8 if each is None else each.dtype))
        state = [None if each is None else made for each, made in zip(like, state, strict=True)]
        self.stages[0].allocated.clear()
        recordings[threading.get_ident()] = self
        try:
            with self:
                for _ in stages(state, rows):
                    self._end_stage()
        finally:
            del recordings[threading.get_ident()]
        self._end_stage()
        self.results = [None if each is None else _number_of(each.data_ptr()) for each in state]

    def add(self, bind: Bind, *packed: bytes) -> None:
        self.stages[-1].launches.append(_Launch(bind, list(packed)))

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        dtype = (kwargs or {}).get("dtype")
        if function is torch.empty_like:
            return self._tensor(args[0].shape, dtype or args[0].dtype)
        if function is torch.empty or function is Tensor.new_empty:
            size = args[function is not torch.empty :]
            return self._tensor(size if isinstance(size[0], int) else size[0], dtype or args[0].dtype)
        if function.__name__ not in _WITHOUT_KERNEL:
            raise Unrecordable(f"they need torch's `{function.__name__}`")
        return function(*args, **(kwargs or {}))

    def _tensor(self, size: Any, dtype: torch.dtype) -> Tensor:
        number = len(self.sizes)
        storage = storage_at(_MARK << _MARK_SHIFT | number << _NUMBER_SHIFT, self.device, _bytes(size, dtype))
        self.sizes.append((tuple(size), dtype))
        self.stages[-1].allocated.append(number)
        self._alive[number] = weakref.ref(storage)
        return torch.empty(0, dtype=dtype, device=self.device).set_(storage).view(size)

    def _end_stage(self) -> None:
        self.stages[-1].freed.extend(number for number, storage in self._alive.items() if storage() is None)
        for number in self.stages[-1].freed:
            del self._alive[number]
        self.stages.append(_Stage([], [], []))

    def words(self) -> np.ndarray:
        packed = b"".join(part for stage in self.stages for launch in stage.launches for part in launch.packed)
        return np.frombuffer(packed, np.int64).copy()


class LaunchList:
    def __init__(self, stages: Stages, like: list[Any], levels: list[int | None], capacities: list[int]) -> None:
        """`levels` tells whose rows each tensor has, if any's. The stages must have run once, to compile."""
        if len(capacities) > MOST_LEVELS:
            raise Unrecordable(f"they span over {MOST_LEVELS} levels")
        # Two recordings differ in nothing but the row counts, each by a number that tells its level.
        full = Recording(stages, like, levels, capacities)
        less = Recording(stages, like, levels, [rows - 1 - level for level, rows in enumerate(capacities)])
        self._words, self._results, self._capacities = full.words(), full.results, capacities
        self._halves, others = self._words.view(np.int32), less.words().view(np.int32)
        if len(others) != len(self._halves) or len(less.sizes) != len(full.sizes):
            raise Unrecordable("their launches depend on the number of rows")
        self._counts = np.flatnonzero(self._halves != others)
        self._levels = np.array([self._level(self._halves[at], others[at]) for at in self._counts], np.intp)
        self._addresses, self._given = (
            np.zeros(len(full.sizes), np.int64),
            [n for n, each in enumerate(like) if each is not None],
        )
        self._given_places, self._unmade = np.array(self._given), [None] * (len(full.sizes) - len(like))
        self._new = {
            dtype: torch.empty(0, dtype=dtype, device=full.device).new_empty
            for dtype in (torch.uint8, *(dtype for _, dtype in full.sizes))
        }
        self._scratch, self._scratch_bytes = _scratch_of(full, less)
        self._in_scratch, self._scratch_offsets = np.array([*self._scratch.items()], np.intp).reshape(-1, 2).T
        self._at, self._lock = 0, threading.Lock()
        self._stages = [self._compiled(stage, full, less) for stage in full.stages if any(stage)]

    def _level(self, full: int, less: int) -> int:
        level = int(full) - int(less) - 1
        if not 0 <= level < len(self._capacities) or full != self._capacities[level]:
            raise Unrecordable("their launches take a number that follows from the rows")
        return level

    def _compiled(self, stage: _Stage, full: Recording, less: Recording) -> tuple[Any, ...]:
        allocations, calls, start = [], [], self._at
        for number in stage.allocated:
            (size, dtype), (other, _) = full.sizes[number], less.sizes[number]
            if number not in self._scratch:
                level = None if size == other else self._level(size[0], other[0])
                allocations.append((number, self._new[dtype], level, size if level is None else size[1:]))
        for bind, packed in stage.launches:
            places = self._at + np.cumsum([0, *(len(part) // 8 for part in packed)])
            calls.append(bind([self._words.ctypes.data + 8 * int(place) for place in places[:-1]]))
            self._at = int(places[-1])
        pointers = start + np.flatnonzero(self._words[start : self._at] >> _MARK_SHIFT == _MARK)
        numbers = np.array([_number_of(int(word)) for word in self._words[pointers]], np.intp)
        return allocations, pointers, numbers, calls, [number for number in stage.freed if number not in self._scratch]

    def run(self, state: list[Any], rows: list[int]) -> bool:
        """As the stages would, on contiguous tensors. It declines those that are misaligned, or have no memory."""
        with self._lock:
            addresses, words, found = self._addresses, self._words, [state[at].data_ptr() for at in self._given]
            if min(found) < _LEAST_ADDRESS or math.gcd(*found) & 15:
                return False
            addresses[self._given_places] = found
            tensors, scratch = state + self._unmade, self._new[torch.uint8](self._scratch_bytes)
            state.clear()
            addresses[self._in_scratch] = self._scratch_offsets + scratch.data_ptr()
            self._halves[self._counts] = np.array(rows)[self._levels]
            for allocations, pointers, numbers, calls, freed in self._stages:
                for number, new, level, size in allocations:
                    tensors[number] = tensor = new(size if level is None else (rows[level], *size))
                    addresses[number] = tensor.data_ptr()
                words[pointers] = addresses[numbers]
                for call, fail in calls:
                    if error := call():
                        fail(error)
                for number in freed:
                    tensors[number] = None
        state += [None if number is None else tensors[number] for number in self._results]
        return True


def _scratch_of(full: Recording, less: Recording) -> tuple[dict[int, int], int]:
    """Tensors of a fixed size that no one else sees lie in one buffer: where each does, and its bytes."""
    offsets: dict[int, int] = {}
    spans: dict[int, tuple[int, int]] = {}
    most = 0
    for stage in full.stages:
        for number in stage.allocated:
            if full.sizes[number] != less.sizes[number] or number in full.results:
                continue
            start, length = 0, -(-_bytes(*full.sizes[number]) // _ALIGNMENT) * _ALIGNMENT
            for begin, end in sorted(spans.values()):
                start = end if begin < start + length else start
            offsets[number], spans[number], most = start, (start, start + length), max(most, start + length)
        for number in stage.freed:
            spans.pop(number, None)
    return offsets, most


def stream_on(device: torch.device) -> int | None:
    """A list holds for the stream that it was recorded on. There is none unless the device is the current one."""
    if device.type != "cuda":
        return 0
    return current_stream(device.index) if device.index == current_device() else None


def _bytes(size: Any, dtype: torch.dtype) -> int:
    return torch.Size(size).numel() * dtype.itemsize


def _number_of(address: int) -> int:
    number, offset = divmod(address - (_MARK << _MARK_SHIFT), 1 << _NUMBER_SHIFT)
    if offset:
        raise Unrecordable("they work on a part of a tensor")
    return number
