"""Copies a call's results out of a graph's buffers. A launch takes six, and costs the host less than one `clone`."""

import functools
import math
from collections.abc import Callable

import torch
import triton
import triton.language as tl
from torch import Tensor

from spconv_gs.backends.jit.launch import Launcher, ceil_div, kernel, stream_of

_BLOCK, _PARTS = 8192, 6


def unloader(buffers: list[Tensor], device: torch.device) -> Callable[[list[int | None]], list[Tensor]]:
    """As `StaticMaps.unloader`."""
    launch, index = _launch_on(device), device.index
    # Torch copies those without an address here, and keeps their strides.
    addresses = [_plain_address(each, device) for each in buffers]
    widths = [tuple(each.shape[1:]) for each in buffers]
    row_bytes = [math.prod(width) * each.element_size() for width, each in zip(widths, buffers, strict=True)]
    parts = list(zip(buffers, addresses, widths, row_bytes, strict=True))

    def unload(rows: list[int | None]) -> list[Tensor]:
        copies, pointers, sizes = [], list[int](), []
        for (buffer, address, width, size), count in zip(parts, rows, strict=True):
            if not address:
                copies.append((buffer if count is None else buffer[:count]).clone())
                continue
            copies.append(copy := buffer.new_empty(buffer.shape if count is None else (count, *width)))
            pointers += address, copy.data_ptr()
            sizes.append(buffer.nbytes if count is None else count * size)
        for first in range(0, len(sizes), _PARTS):
            some = sizes[first : first + _PARTS]
            programs, unused = ceil_div(max(some), _BLOCK), [0] * (_PARTS - len(some))
            launch(programs, stream_of(index), *pointers[2 * first : 2 * (first + _PARTS)], *unused * 2, *some, *unused)
        return copies

    return unload


def _plain_address(buffer: Tensor, device: torch.device) -> int | None:
    is_plain = buffer.device == device and buffer.is_contiguous() and not buffer.data_ptr() % 16
    return buffer.data_ptr() if is_plain else None


@functools.cache
def _launch_on(device: torch.device) -> Callable[..., None]:
    return Launcher(_copy_parts, BLOCK=_BLOCK).by_address(device, *[torch.uint8] * 2 * _PARTS)


@triton.jit
def _copy_block(source: tl.tensor, target: tl.tensor, size: tl.tensor, BLOCK: tl.constexpr) -> None:
    """The last bytes go apart, so that the compiler moves all others sixteen at a time."""
    start, whole = tl.program_id(0).to(tl.int64) * BLOCK, size // 16 * 16
    if start < whole:
        at = start + tl.arange(0, BLOCK)
        tl.store(target + at, tl.load(source + at, at < whole), at < whole)
    if (start == 0) & (whole < size):
        last = whole + tl.arange(0, 16)
        tl.store(target + last, tl.load(source + last, last < size), last < size)


@kernel
def _copy_parts(
    source_0: tl.tensor,
    target_0: tl.tensor,
    source_1: tl.tensor,
    target_1: tl.tensor,
    source_2: tl.tensor,
    target_2: tl.tensor,
    source_3: tl.tensor,
    target_3: tl.tensor,
    source_4: tl.tensor,
    target_4: tl.tensor,
    source_5: tl.tensor,
    target_5: tl.tensor,
    size_0: tl.int64,
    size_1: tl.int64,
    size_2: tl.int64,
    size_3: tl.int64,
    size_4: tl.int64,
    size_5: tl.int64,
    BLOCK: tl.constexpr,
) -> None:
    """A program takes the same block of bytes from each part."""
    _copy_block(source_0, target_0, size_0, BLOCK)
    _copy_block(source_1, target_1, size_1, BLOCK)
    _copy_block(source_2, target_2, size_2, BLOCK)
    _copy_block(source_3, target_3, size_3, BLOCK)
    _copy_block(source_4, target_4, size_4, BLOCK)
    _copy_block(source_5, target_5, size_5, BLOCK)
