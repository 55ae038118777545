"""Any channel count, on kernels that copy rows in aligned pieces of 8 or 16 bytes."""

import torch
from torch import Tensor

from kernel_maps.table import Table
from spconv_gs.backends.base import Conv, Epilogue, Plan, Problem
from spconv_gs.backends.triton.launch import ceil_div


def padded_problem(problem: Problem) -> Problem:
    return problem._replace(depth=_padded(problem.depth), width=_padded(problem.width))


def with_padding(plan: Plan, problem: Problem) -> Plan:
    """A plan for `problem`, from one for `padded_problem(problem)`."""
    groups, depth, width = problem.groups, problem.depth, problem.width

    def wrap(inner: Conv, channels: int) -> Conv:
        def conv(features: Tensor, weight: Tensor, table: Table, mirrored: bool, epilogue: Epilogue | None) -> Tensor:
            blocks = weight.reshape(groups, width, problem.offsets, depth)
            weight = torch.nn.functional.pad(blocks, (0, _padded(depth) - depth, 0, 0, 0, _padded(width) - width))
            if epilogue is not None:
                scale, bias, residual = (None if term is None else _pad(term, groups) for term in epilogue[:3])
                epilogue = Epilogue(scale, bias, residual, epilogue.activation)
            out = inner(_pad(features, groups), weight, table, mirrored, epilogue)
            if _padded(channels) == channels:
                return out
            return _copy(out.unflatten(1, (groups, -1))[..., :channels], table.rows, groups * channels)

        return conv

    def wgrad(features: Tensor, gradient: Tensor, table: Table, swapped: bool, like: Tensor) -> Tensor:
        padded = like.new_empty(groups, _padded(width), problem.offsets, _padded(depth))
        out = plan.wgrad(_pad(features, groups), _pad(gradient, groups), table, swapped, padded)
        return _copy(out[:, :width, :, :depth], *like.shape)

    return Plan(wrap(plan.conv, width), wrap(plan.transposed_conv, depth), wgrad)


def _padded(channels: int) -> int:
    return 4 if channels <= 4 else ceil_div(channels, 8) * 8


def _pad(tensor: Tensor, groups: int) -> Tensor:
    """Each group's channels filled up with zeros."""
    channels = tensor.shape[-1] // groups
    if extra := _padded(channels) - channels:
        return torch.nn.functional.pad(tensor.unflatten(-1, (groups, channels)), (0, extra)).flatten(-2)
    return tensor


def _copy(part: Tensor, *size: int) -> Tensor:
    """Never a view: autograd forbids editing a view in place once a custom function has returned it."""
    out = part.new_empty(size)
    out.view(part.shape).copy_(part)
    return out
