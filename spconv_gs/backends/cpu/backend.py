"""The CPU back end. Its kernels take fp32, to which half-precision tensors are widened on the way in."""

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from kernel_maps.table import Table
from spconv_gs.backends.base import Backend, ElementwiseKernel, Epilogue, Kernel, Pass, Problem
from spconv_gs.backends.cpu import abi, targets
from spconv_gs.backends.cpu.pairs import pairs_of
from spconv_gs.backends.cpu.sites import NativeSites


class Cpu(Backend):
    name = "cpu"
    sites = NativeSites
    default_dataflow = "fused"

    def refusal(self, device: torch.device) -> str | None:
        library = abi.library()
        return library if isinstance(library, str) else None

    def kernel(self, problem: Problem, which: Pass) -> Kernel:
        run: Callable[..., Tensor]
        if which is Pass.WEIGHT_GRADIENT:
            name, run = "wgrad", functools.partial(_wgrad, _channels(problem))
        elif problem.depthwise:
            name, run = "depthwise", _depthwise
        else:
            name, conv = self.dataflow, _fused if self.dataflow == "fused" else _per_offset
            run = functools.partial(conv, _channels(problem.seen_by(which)), which is Pass.INPUT_GRADIENT)
        return Kernel(run, f"cpu {name}, in {targets.best()} vectors")

    def plan_elementwise(self, dtype: torch.dtype) -> ElementwiseKernel | None:
        # Widening would take longer than torch's operations do in half precision.
        return _elementwise if dtype is torch.float32 else None

    def sum_pool(self, features: Tensor, table: Table, row_scale: Tensor | None) -> Tensor:
        return _weighted_sum(features, table, None, row_scale, None)

    def max_pool(self, features: Tensor, table: Table) -> tuple[Tensor, Tensor]:
        peaks = _new_rows(features, table, features.shape[1])
        winners = torch.empty_like(peaks, dtype=torch.int16)
        _call("sg_maximum", table, features.shape[1], _wide(features), peaks, winners)
        return peaks.to(features.dtype), winners

    def max_pool_gradient(self, gradient: Tensor, table: Table, marks: Tensor, own_marks: Tensor | None) -> Tensor:
        sums = _new_rows(gradient, table, gradient.shape[1])
        tests = (marks.contiguous(), None, None) if own_marks is None else (None, _wide(marks), _wide(own_marks))
        _call("sg_matching_sum", table, gradient.shape[1], _wide(gradient), *tests, sums)
        return sums.to(gradient.dtype)


def _call(name: str, table: Table, *arguments: Any) -> None:
    abi.call(name, abi.pool(), pairs_of(table), *arguments)


def _wide(tensor: Tensor | None) -> Any:
    return None if tensor is None else tensor.float().contiguous()


def _new_rows(like: Tensor, table: Table, channels: int) -> Tensor:
    return like.new_empty(table.rows, channels, dtype=torch.float32)


def _channels(problem: Problem) -> abi.Channels:
    return abi.Channels(problem.groups, problem.in_channels, problem.out_channels)


def _weight(weight: Tensor, table: Table) -> abi.Weight:
    """The kernels pack it anyway, so any layout serves whose offsets are evenly spaced."""
    values = weight.float().reshape(len(weight), table.offsets, weight.shape[-1])
    native = abi.Weight(values.data_ptr(), values.stride())
    native.keeps = values
    return native


def _epilogue(epilogue: Epilogue | None) -> abi.Epilogue:
    *terms, activation = (epilogue or Epilogue())[:4]
    name, slope = activation or (None, 0.0)
    tensors = list(map(_wide, terms))
    native = abi.Epilogue(
        *(None if term is None else term.data_ptr() for term in tensors), abi.ACTIVATIONS.index(name), slope
    )
    native.keeps = tensors
    return native


def _fused(
    channels: abi.Channels,
    transposed: bool,
    features: Tensor,
    weight: Tensor,
    table: Table,
    mirrored: bool,
    epilogue: Epilogue | None,
) -> Tensor:
    out = _new_rows(features, table, channels.groups * channels.out_channels)
    operands = (channels, _wide(features), _weight(weight, table), transposed, mirrored)
    _call("sg_conv", table, *operands, 0, table.offsets, _epilogue(epilogue), out)
    return out.to(features.dtype)


def _per_offset(
    channels: abi.Channels,
    transposed: bool,
    features: Tensor,
    weight: Tensor,
    table: Table,
    mirrored: bool,
    epilogue: Epilogue | None,
) -> Tensor:
    totals = _new_rows(features, table, channels.groups * channels.out_channels).zero_()
    operands = (channels, _wide(features), _weight(weight, table), transposed, mirrored)
    for offset in range(table.offsets):
        _call("sg_conv", table, *operands, offset, 1, _epilogue(Epilogue(residual=totals)), totals)
    return (epilogue.apply(totals) if epilogue else totals).to(features.dtype)


def _elementwise(features: Tensor, epilogue: Epilogue) -> Tensor:
    out = features.new_empty(features.shape)
    abi.call("sg_elementwise", abi.pool(), *features.shape, features.contiguous(), _epilogue(epilogue), out)
    return out


def _depthwise(features: Tensor, weight: Tensor, table: Table, mirrored: bool, epilogue: Epilogue | None) -> Tensor:
    by_offset = weight.reshape(-1, table.offsets).T
    return _weighted_sum(features, table, by_offset.flip(0) if mirrored else by_offset, None, epilogue)


def _weighted_sum(
    features: Tensor, table: Table, weight: Tensor | None, row_scale: Tensor | None, epilogue: Epilogue | None
) -> Tensor:
    out, operands = _new_rows(features, table, features.shape[1]), map(_wide, (features, weight, row_scale))
    _call("sg_weighted_sum", table, features.shape[1], *operands, _epilogue(epilogue), out)
    return out.to(features.dtype)


def _wgrad(
    channels: abi.Channels, features: Tensor, gradient: Tensor, table: Table, swapped: bool, like: Tensor
) -> Tensor:
    out = like.new_empty(like.shape, dtype=torch.float32)
    operands = (_wide(features), len(features), _wide(gradient), len(gradient))
    _call("sg_wgrad", table, channels, *operands, swapped, out)
    return out.to(like.dtype)
