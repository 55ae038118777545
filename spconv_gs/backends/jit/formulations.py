"""The steps that Ascend needs in another form. The choice is made while compiling, and costs a GPU nothing.

Triton-Ascend copies whole rows for a gather, masked or not, and for a scatter that has no mask. Any other indirect
access goes element by element.
"""

import triton
import triton.language as tl

from spconv_gs.backends.jit.launch import ASCEND

_ASCEND = tl.constexpr(ASCEND)


@triton.jit
def readable(index: tl.tensor) -> tl.tensor:
    """An index to gather by, where -1 will be masked."""
    if _ASCEND:
        index = tl.maximum(index, 0)
    return index


@triton.jit
def capped(index: tl.tensor, limit: tl.tensor) -> tl.tensor:
    """An index to gather by, which will be masked from `limit` on."""
    if _ASCEND:
        index = tl.minimum(index, limit - 1)
    return index


@triton.jit
def scattered(row: tl.tensor, live: tl.tensor, pitch: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    """The rows to scatter to, and their mask. On Ascend an output has `pitch` rows, and the last takes the dead."""
    if _ASCEND:
        row, live = tl.where(live, row, pitch - 1), tl.full(row.shape, 1, tl.int1)
    return row, live


@triton.jit
def gather_as_columns(
    source: tl.tensor, row: tl.tensor, first: tl.tensor, channel: tl.tensor, live: tl.tensor, CHANNELS: tl.constexpr
) -> tl.tensor:
    """[channels, rows], with the channels counted from `first`."""
    if _ASCEND:
        at = source + readable(row)[:, None].to(tl.int64) * CHANNELS + first + channel[None, :]
        columns = tl.trans(tl.load(at, row[:, None] >= 0, 0.0))
    else:
        at = source + row[None, :].to(tl.int64) * CHANNELS + first + channel[:, None]
        columns = tl.load(at, (row[None, :] >= 0) & live, 0.0)
    return columns


@triton.jit
def span_holding(value: tl.tensor, bounds: tl.tensor, spans: tl.tensor) -> tl.tensor:
    """The span k that runs from `bounds[k]` up to `bounds[k + 1]`, or `spans` for a value beyond them all."""
    span = 0
    if _ASCEND:  # Its matrix cores cannot take a scalar from a vector.
        for earlier in range(spans):
            span += (tl.load(bounds + earlier + 1) <= value).to(tl.int32)
    else:
        for start in range(0, spans, 128):
            earlier = start + tl.arange(0, 128)
            span += tl.sum((tl.load(bounds + earlier + 1, earlier < spans, 2**30) <= value).to(tl.int32))
    return span
