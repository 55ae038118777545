"""Any channel count, on kernels that copy rows in aligned pieces of 8 or 16 bytes."""

import functools

import triton.language as tl
from torch import Tensor

from kernel_maps.table import Table
from spconv_gs.backends.base import Epilogue, Kernel, Pass, Problem
from spconv_gs.backends.jit.launch import Launcher, aligned, ceil_div, kernel, power_of_two

_MOST_WEIGHTS = 2**31 - 1
_LINES, _BLOCK = 8, 256


def check_weights(padded: Problem, backend: str) -> None:
    if (weights := padded.groups * padded.in_channels * padded.out_channels * padded.offsets) > _MOST_WEIGHTS:
        raise ValueError(f"the {backend} back end takes up to {_MOST_WEIGHTS} weights in a layer, got {weights}")


def with_padding(kernel: Kernel, which: Pass, problem: Problem, padded: Problem) -> Kernel:
    """A kernel for `problem`, from one for `padded`."""
    if padded == problem:
        return kernel
    inner, groups, (in_channels, out_channels) = kernel.run, problem.groups, problem.channels
    more_inputs, more_outputs = padded.in_channels - in_channels, padded.out_channels - out_channels
    more_read, more_written = (more_inputs, more_outputs)[:: -1 if which is Pass.INPUT_GRADIENT else 1]
    blocks = (groups, out_channels, problem.offsets, in_channels)
    padded_blocks = (groups, padded.out_channels, problem.offsets, padded.in_channels)

    def conv(features: Tensor, weight: Tensor, table: Table, mirrored: bool, epilogue: Epilogue | None) -> Tensor:
        weight = _resized_weight(weight.reshape(blocks), weight.new_empty(padded_blocks))
        if epilogue is not None and more_written:
            scale, bias, residual = (
                None if term is None else _pad(term, groups, more_written) for term in epilogue[:3]
            )
            epilogue = Epilogue(scale, bias, residual, epilogue.activation)
        return _pad(inner(_pad(features, groups, more_read), weight, table, mirrored, epilogue), groups, -more_written)

    def wgrad(features: Tensor, gradient: Tensor, table: Table, swapped: bool, like: Tensor) -> Tensor:
        larger = like.new_empty(padded_blocks)
        out = inner(_pad(features, groups, more_inputs), _pad(gradient, groups, more_outputs), table, swapped, larger)
        # Never a view: autograd forbids editing one in place once a custom function has returned it.
        result = like.new_empty(like.shape)
        _resized_weight(out, result.view(blocks))
        return result

    def expect(epilogue: Epilogue | None) -> None:
        inputs, outputs = zip(problem.seen_by(which).channels, padded.seen_by(which).channels, strict=True)
        for before, after in (inputs, outputs if which is Pass.WEIGHT_GRADIENT else outputs[::-1]):
            if before != after:
                _resizer(before, after).expect(problem.device, problem.input_dtype, problem.input_dtype)
        for term in epilogue[:3] if epilogue is not None and more_written else ():
            if term is not None:
                _resizer(*outputs).expect(problem.device, term.dtype, term.dtype)
        dtype = problem.weight_dtype if which is Pass.WEIGHT_GRADIENT else problem.input_dtype
        _weight_resizer.expect(problem.device, dtype, dtype)
        kernel.expect(epilogue)

    outer = Kernel(
        wgrad if which is Pass.WEIGHT_GRADIENT else conv, kernel.description, expect, scratch_bytes=kernel.scratch_bytes
    )
    return outer.noting(f"padded to {padded.in_channels} -> {padded.out_channels} channels")


def _pad(tensor: Tensor, groups: int, extra: int) -> Tensor:
    """Each group's channels followed by so many zeros, or less so many. Torch's own padding is slower."""
    if not extra:
        return tensor
    channels = tensor.shape[-1] // groups
    out, lines = tensor.new_empty(*tensor.shape[:-1], groups * (channels + extra)), tensor.numel() // channels
    launch = _resizer(channels, channels + extra)
    launch(ceil_div(lines, launch.constants["LINES"]), (aligned(tensor), out), lines)
    return out


def _resized_weight(weight: Tensor, out: Tensor) -> Tensor:
    """Both are [groups, out, offsets, in], and `weight` may have any strides. What it lacks is zero."""
    weight = aligned(weight) if weight.data_ptr() & 15 else weight
    groups, outputs, offsets, inputs = out.shape
    programs = groups * ceil_div(outputs, _LINES) * ceil_div(offsets * inputs, _BLOCK)
    _weight_resizer(programs, (weight, out), *out.shape[1:], *weight.shape[1::2], *weight.stride())
    return out


@functools.cache
def _resizer(before: int, after: int) -> Launcher:
    block = min(power_of_two(after), 128)
    return Launcher(_resize_lines, BEFORE=before, AFTER=after, LINES=1024 // block, BLOCK=block)


@kernel
def _resize_lines(
    source: tl.tensor,
    out: tl.tensor,
    lines: tl.int64,
    BEFORE: tl.constexpr,
    AFTER: tl.constexpr,
    LINES: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    line = tl.program_id(0).to(tl.int64) * LINES + tl.arange(0, LINES)[:, None]
    for start in range(0, AFTER, BLOCK):
        column = start + tl.arange(0, BLOCK)[None, :]
        values = tl.load(source + line * BEFORE + column, (line < lines) & (column < BEFORE), 0.0)
        tl.store(out + line * AFTER + column, values, (line < lines) & (column < AFTER))


@kernel
def _resize_weight(
    weight: tl.tensor,
    out: tl.tensor,
    outputs: tl.int32, offsets: tl.int32, inputs: tl.int32,
    held_outputs: tl.int32, held_inputs: tl.int32,
    group_stride: tl.int64, output_stride: tl.int64, offset_stride: tl.int64, input_stride: tl.int64,
    LINES: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:  # fmt: skip
    """A program takes a block of the weights of some output channels of one group."""
    size = offsets * inputs
    blocks, parts = tl.cdiv(size, BLOCK), tl.cdiv(outputs, LINES)
    group, at = tl.program_id(0) // (blocks * parts), tl.program_id(0) % blocks * BLOCK + tl.arange(0, BLOCK)[None, :]
    n, k = tl.program_id(0) // blocks % parts * LINES + tl.arange(0, LINES)[:, None], at % inputs
    # Ascend's gathers read under a mask too.
    line = weight + group * group_stride + tl.minimum(n, held_outputs - 1) * output_stride
    within = tl.minimum(at // inputs, offsets - 1) * offset_stride + tl.minimum(k, held_inputs - 1) * input_stride
    values = tl.where((n < held_outputs) & (k < held_inputs), tl.load(line + within), 0.0)
    tl.store(out + (group * outputs + n) * size + at, values, (n < outputs) & (at < size))


_weight_resizer = Launcher(_resize_weight, LINES=_LINES, BLOCK=_BLOCK)
