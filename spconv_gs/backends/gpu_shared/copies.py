"""Copies between a graph's buffers and a call's tensors in one launch, through a table in pinned memory."""

import functools
import struct
from collections.abc import Callable, Sequence

import torch
import triton.language as tl
from torch import Tensor

from spconv_gs._torch import current_stream, empty_on_current_gpu
from spconv_gs.backends import static
from spconv_gs.backends.jit.launch import Launcher, aligned, ceil_div, kernel, stream_of

# Programs read the table across the bus in turn, so they are few and large. Each buffer may add one.
_PROGRAMS, _WARPS, _BLOCK = 66, 16, 65536
# A buffer's source, target and bytes fill one request on the bus.
_BUFFER, _BUFFER_WORDS = "3q8x", tl.constexpr(4)


class Copies(static.Copies):
    def __init__(self, most: int, device: torch.device) -> None:
        self._device, self._index, self._launch = device, device.index, _launch_on(device)
        sizes, is_gpu = [_BUFFER_WORDS.value * most, 2 * (_PROGRAMS + most)], device.type == "cuda"
        pinned = torch.zeros(sum(sizes), dtype=torch.int64, device="cpu", pin_memory=is_gpu)
        # The tasks tell each program its buffer and its first block.
        self._table, self._tasks = pinned.split(sizes)
        self._device_tasks = torch.empty_like(self._tasks, device=device) if is_gpu else self._tasks
        self._addresses = self._table.data_ptr(), self._device_tasks.data_ptr()
        self._words, self._streams = self._table.numpy().data, set[int]()

    def plan(self, buffers: Sequence[Tensor]) -> list[Tensor]:
        dense = [each if each.is_contiguous() and not each.data_ptr() % 16 else each.clone() for each in buffers]
        self._layouts = [(each.data_ptr(), tuple(each.shape), each.stride(), each.dtype) for each in dense]
        self._pack = struct.Struct(_BUFFER * len(dense)).pack_into
        blocks = [ceil_div(each.nbytes, _BLOCK) for each in dense]
        self._share = max(ceil_div(sum(blocks), _PROGRAMS), 1)
        tasks = [(at, first) for at, count in enumerate(blocks) for first in range(0, count, self._share)]
        self._tasks.numpy()[: 2 * len(tasks)], self._programs = [word for task in tasks for word in task], len(tasks)
        self._streams.clear()
        return dense

    def from_tensor(self, tensor: Tensor) -> Tensor:
        ((address, *_),), tensor = self._layouts, aligned(tensor)
        self._write([tensor.data_ptr(), address, tensor.nbytes])
        return tensor

    def to_new_tensors(self, rows: Sequence[int | None]) -> list[Tensor]:
        copies, words = [], list[int]()
        empty = self._empty if stream_of(self._index) is None else empty_on_current_gpu
        for (address, shape, strides, dtype), count in zip(self._layouts, rows, strict=True):
            copies.append(copy := empty(shape if count is None else (count, *shape[1:]), strides, dtype))
            words += address, copy.data_ptr(), copy.nbytes
        self._write(words)
        return copies

    def launch(self) -> None:
        self._launch(self._programs, stream_of(self._index), *self._addresses, self._share)

    def _empty(self, shape: tuple[int, ...], strides: tuple[int, ...], dtype: torch.dtype) -> Tensor:
        return torch.empty_strided(shape, strides, dtype=dtype, device=self._device)

    def _write(self, words: list[int]) -> None:
        self._pack(self._words, 0, *words)
        if self._index is not None and (stream := current_stream(self._index)) not in self._streams:
            # By this copy torch also learns that the table, once freed, must wait for the stream's work.
            self._device_tasks.copy_(self._tasks, non_blocking=True)
            self._device_tasks.record_stream(torch.cuda.current_stream(self._index))
            self._streams.add(stream)


@functools.cache
def _launch_on(device: torch.device) -> Callable[..., None]:
    return Launcher(_copy, _WARPS, BLOCK=_BLOCK, LANES=64 * _WARPS).by_address(device, torch.int64, torch.int64)


@kernel
def _copy(table: tl.tensor, tasks: tl.tensor, share: tl.int32, BLOCK: tl.constexpr, LANES: tl.constexpr) -> None:
    """A program takes `share` blocks. The last bytes go apart, so that all others move sixteen at a time."""
    task = tasks + 2 * tl.program_id(0)
    first = tl.load(task + 1)
    # Every warp would load a scalar for itself.
    lane = tl.arange(0, LANES)
    words = tl.load(table + tl.load(task) * _BUFFER_WORDS + lane, lane < _BUFFER_WORDS, 0)
    source = tl.multiple_of(tl.sum(tl.where(lane == 0, words, 0)).to(tl.pointer_type(tl.uint8)), 16)
    target = tl.multiple_of(tl.sum(tl.where(lane == 1, words, 0)).to(tl.pointer_type(tl.uint8)), 16)
    size = tl.sum(tl.where(lane == 2, words, 0))
    whole = size // 16 * 16
    for block in range(first, tl.minimum(first + share, tl.cdiv(whole, BLOCK))):
        at = tl.cast(block, tl.int64) * BLOCK + tl.arange(0, BLOCK)
        tl.store(target + at, tl.load(source + at, at < whole), at < whole)
    last = whole + tl.arange(0, 16)
    live = (last < size) & (first == 0)
    tl.store(target + last, tl.load(source + last, live), live)
