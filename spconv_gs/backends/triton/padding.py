"""Any channel count, on kernels that copy rows in aligned pieces of 8 or 16 bytes."""

import torch
from torch import Tensor

from kernel_maps.table import Table
from spconv_gs.backends.base import Conv, Epilogue, Plan, Problem
from spconv_gs.backends.triton.launch import ceil_div
from spconv_gs.backends.triton.vendors import target_of


def padded_problem(problem: Problem) -> Problem:
    whole_tiles = target_of(problem.device).vendor.whole_tiles
    return problem._replace(depth=_padded(problem.depth, whole_tiles), width=_padded(problem.width, whole_tiles))


def with_padding(plan: Plan, problem: Problem, padded: Problem) -> Plan:
    """A plan for `problem`, from one for `padded`."""
    groups, depth, width = problem.groups, problem.depth, problem.width
    more_depth, more_width = padded.depth - depth, padded.width - width

    def wrap(inner: Conv, more_in: int, channels: int, more_out: int) -> Conv:
        def conv(features: Tensor, weight: Tensor, table: Table, mirrored: bool, epilogue: Epilogue | None) -> Tensor:
            blocks = weight.reshape(groups, width, problem.offsets, depth)
            weight = torch.nn.functional.pad(blocks, (0, more_depth, 0, 0, 0, more_width))
            if epilogue is not None:
                scale, bias, residual = (
                    None if term is None else _pad(term, groups, more_out) for term in epilogue[:3]
                )
                epilogue = Epilogue(scale, bias, residual, epilogue.activation)
            out = inner(_pad(features, groups, more_in), weight, table, mirrored, epilogue)
            if not more_out:
                return out
            return _copy(out.unflatten(1, (groups, -1))[..., :channels], table.rows, groups * channels)

        return conv

    def wgrad(features: Tensor, gradient: Tensor, table: Table, swapped: bool, like: Tensor) -> Tensor:
        larger = like.new_empty(groups, padded.width, problem.offsets, padded.depth)
        out = plan.wgrad(_pad(features, groups, more_depth), _pad(gradient, groups, more_width), table, swapped, larger)
        return _copy(out[:, :width, :, :depth], *like.shape)

    forward = wrap(plan.conv, more_depth, width, more_width)
    return Plan(forward, wrap(plan.transposed_conv, more_width, depth, more_depth), wgrad)


def _padded(channels: int, whole_tiles: bool) -> int:
    if whole_tiles:  # 16 would align a row, but the Ascend 950's compiler crashes on so narrow an operand.
        return ceil_div(channels, 32) * 32
    return 4 if channels <= 4 else ceil_div(channels, 8) * 8


def _pad(tensor: Tensor, groups: int, extra: int) -> Tensor:
    """Each group's channels followed by so many zeros."""
    if extra:
        channels = tensor.shape[-1] // groups
        return torch.nn.functional.pad(tensor.unflatten(-1, (groups, channels)), (0, extra)).flatten(-2)
    return tensor


def _copy(part: Tensor, *size: int) -> Tensor:
    """Never a view: autograd forbids editing a view in place once a custom function has returned it."""
    out = part.new_empty(size)
    out.view(part.shape).copy_(part)
    return out
