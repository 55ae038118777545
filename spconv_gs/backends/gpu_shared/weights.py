"""An fp32 layer's weight as the matrix units take it, made once a call: split into parts, with its inputs innermost.

Hopper reads TF32 in no other order, and transposing each tile costs far more than multiplying it.
"""

import functools
from collections.abc import Callable

import torch
import triton
import triton.language as tl
from torch import Tensor

from spconv_gs.backends.base import Problem
from spconv_gs.backends.gpu_shared.products import PARTS, split
from spconv_gs.backends.jit.launch import Launcher, ceil_div, kernel

_BLOCK = 32
# How a kernel finds a weight: as [out, offsets, in], as [in, offsets, out], or, with one group, as [offsets, in, out].
# The second is the input gradient's view of the first. The third is how other libraries store theirs.
USUAL, TRANSPOSED, OFFSETS_FIRST = range(3)
_OFFSETS_FIRST = tl.constexpr(OFFSETS_FIRST)


def offsets_first_strides(problem: Problem, layout: int) -> tuple[int, int, int] | None:
    """Those of a weight [out, offsets, in] that a forward pass can read as OFFSETS_FIRST, and so need not copy."""
    if layout != USUAL or problem.groups > 1:
        return None
    return 1, problem.in_channels * problem.out_channels, problem.out_channels


def needs_preparing(problem: Problem, layout: int) -> bool:
    return problem.precision in PARTS or (layout != USUAL and problem.precision == "tf32")


def preparer(
    problem: Problem, layout: int, interleaved: bool = False
) -> tuple[Callable[[int, int | None], Tensor], torch.dtype]:
    """From a weight's address and a stream to [parts, groups * out_channels, offsets, in_channels], and its dtype.

    `interleaved` gives the layout of csrc/cuda/split_sums.cuh instead.
    """
    device, dtype, _, _, offsets, groups, in_channels, out_channels, precision = problem
    parts = PARTS.get(precision, 1)
    part_dtype = dtype if parts == 1 else torch.bfloat16
    launch = _launcher(parts, layout, interleaved).by_address(device, dtype, part_dtype)
    programs = groups * offsets * ceil_div(out_channels, _BLOCK) * ceil_div(in_channels, _BLOCK)
    sizes = (groups, offsets, in_channels // 4, out_channels // 4)
    if interleaved:
        in_channels = ceil_div(in_channels, _BLOCK) * _BLOCK
    # Allocating like another tensor costs the host least.
    like = torch.empty(1, dtype=part_dtype, device=device).expand(parts * groups * out_channels * offsets * in_channels)

    def prepare(at_weight: int, stream: int | None) -> Tensor:
        prepared = torch.empty_like(like)
        launch(programs, stream, at_weight, prepared.data_ptr(), *sizes)
        return prepared

    return prepare, part_dtype


def expect_preparer(problem: Problem, layout: int, interleaved: bool = False) -> None:
    parts, dtype = PARTS.get(problem.precision, 1), problem.input_dtype
    _launcher(parts, layout, interleaved).expect(problem.device, dtype, dtype if parts == 1 else torch.bfloat16)


@functools.cache
def _launcher(parts: int, layout: int, interleaved: bool) -> Launcher:
    return Launcher(_prepare_weight, PARTS=parts, LAYOUT=layout, INTERLEAVED=interleaved, BLOCK=_BLOCK)


@triton.jit
def line_of(
    group: tl.tensor, k: tl.tensor, offset: tl.tensor, in_channels: tl.tensor, offsets: tl.tensor, LAYOUT: tl.constexpr
) -> tl.tensor:
    """Where the outputs of an input channel lie side by side, in the layouts that have them so."""
    return offset * in_channels + k if LAYOUT == _OFFSETS_FIRST else (group * in_channels + k) * offsets + offset


@kernel
def _prepare_weight(
    weight: tl.tensor,
    prepared: tl.tensor,
    groups: tl.int32,
    offsets: tl.int32,
    in_quads: tl.int32,
    out_quads: tl.int32,
    PARTS: tl.constexpr,
    LAYOUT: tl.constexpr,
    INTERLEAVED: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    """Sizes are arguments, so that all layers share one kernel. They come in fours, which aligns the rows."""
    in_channels, out_channels = in_quads * 4, out_quads * 4
    k_blocks, n_blocks, program = tl.cdiv(in_channels, BLOCK), tl.cdiv(out_channels, BLOCK), tl.program_id(0)
    place = tl.arange(0, BLOCK)[None, :]
    k = program % k_blocks * BLOCK + (place % 8 // 2 * 8 + place // 8 * 2 + place % 2 if INTERLEAVED else place)
    n = (program // k_blocks % n_blocks * BLOCK + tl.arange(0, BLOCK))[:, None]
    offset, group = program // (k_blocks * n_blocks) % offsets, program // (k_blocks * n_blocks * offsets)
    line = (group * out_channels + n) * offsets + offset
    at, live = line * in_channels + k, (k < in_channels) & (n < out_channels)
    stored = line_of(group, k, offset, in_channels, offsets, LAYOUT) * out_channels + n if LAYOUT else at
    values = tl.load(weight + stored, live, 0.0)
    if PARTS == 1:
        tl.store(prepared + at, values, live)
    else:
        size = (groups * out_channels * offsets * in_channels).to(tl.int64)
        if INTERLEAVED:
            at = (line.to(tl.int64) * k_blocks + program % k_blocks) * (2 * BLOCK) + place
            size, live = BLOCK, n < out_channels
        first, second, third = split(values, PARTS == 3)
        tl.store(prepared + at, first, live)
        tl.store(prepared + size + at, second, live)
        if PARTS == 3:
            tl.store(prepared + 2 * size + at, third, live)
