"""Any channel count, on kernels that copy rows in aligned pieces of 8 or 16 bytes."""

import functools

import torch
import triton.language as tl
from torch import Tensor

from kernel_maps.table import Table
from spconv_gs.backends.base import Conv, Epilogue, Plan, Problem
from spconv_gs.backends.jit.launch import Launcher, aligned, ceil_div, kernel, power_of_two
from spconv_gs.backends.vendors import target_of


def padded_problem(problem: Problem) -> Problem:
    whole_tiles = target_of(problem.device).vendor.whole_tiles
    return problem._replace(
        in_channels=_padded(problem.in_channels, whole_tiles), out_channels=_padded(problem.out_channels, whole_tiles)
    )


def with_padding(plan: Plan, problem: Problem, padded: Problem) -> Plan:
    """A plan for `problem`, from one for `padded`."""
    groups, in_channels, out_channels = problem.groups, problem.in_channels, problem.out_channels
    more_inputs, more_outputs = padded.in_channels - in_channels, padded.out_channels - out_channels

    def wrap(inner: Conv, more_in: int, more_out: int) -> Conv:
        def conv(features: Tensor, weight: Tensor, table: Table, mirrored: bool, epilogue: Epilogue | None) -> Tensor:
            blocks = weight.reshape(groups, out_channels, problem.offsets, in_channels)
            weight = torch.nn.functional.pad(blocks, (0, more_inputs, 0, 0, 0, more_outputs))
            if epilogue is not None:
                scale, bias, residual = (
                    None if term is None else _pad(term, groups, more_out) for term in epilogue[:3]
                )
                epilogue = Epilogue(scale, bias, residual, epilogue.activation)
            out = inner(_pad(features, groups, more_in), weight, table, mirrored, epilogue)
            return _pad(out, groups, -more_out)

        return conv

    def wgrad(features: Tensor, gradient: Tensor, table: Table, swapped: bool, like: Tensor) -> Tensor:
        larger = like.new_empty(groups, padded.out_channels, problem.offsets, padded.in_channels)
        out = plan.wgrad(
            _pad(features, groups, more_inputs), _pad(gradient, groups, more_outputs), table, swapped, larger
        )
        # Never a view: autograd forbids editing one in place once a custom function has returned it.
        result = like.new_empty(like.shape)
        result.view(groups, out_channels, problem.offsets, in_channels).copy_(out[:, :out_channels, :, :in_channels])
        return result

    forward = wrap(plan.conv, more_inputs, more_outputs)
    return Plan(forward, wrap(plan.transposed_conv, more_outputs, more_inputs), wgrad)


def _padded(channels: int, whole_tiles: bool) -> int:
    if whole_tiles:  # 16 would align a row, but the Ascend 950's compiler crashes on so narrow an operand.
        return ceil_div(channels, 32) * 32
    return 4 if channels <= 4 else ceil_div(channels, 8) * 8


def _pad(tensor: Tensor, groups: int, extra: int) -> Tensor:
    """Each group's channels followed by so many zeros, or less so many. Torch's own padding is slower."""
    if not extra:
        return tensor
    channels = tensor.shape[-1] // groups
    out, lines = tensor.new_empty(*tensor.shape[:-1], groups * (channels + extra)), tensor.numel() // channels
    launch = _resizer(channels, channels + extra)
    launch(ceil_div(lines, launch.constants["LINES"]), (aligned(tensor), out), lines)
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
