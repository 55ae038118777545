"""What runs as CUTLASS's gather-scatter GEMM: `gs_gemm`, and the per_offset dataflow."""

import torch
from torch import Tensor

from kernel_maps.table import Table
from spconv_gs._torch import current_stream
from spconv_gs.backends.base import Epilogue, Gemm, Kernel, Problem
from spconv_gs.backends.cutlass import abi
from spconv_gs.backends.cutlass.libraries import Unit, function_of
from spconv_gs.backends.gpu_maps.pairs import pairs_of
from spconv_gs.backends.jit.launch import aligned, ceil_div
from spconv_gs.backends.vendors import target_of

_TILE = 128


def gs_gemm(gemm: Gemm) -> None:
    (m, k), device = gemm.a.shape, gemm.a.device
    launch = function_of(Unit("gs_gemm"), gemm.a.dtype, device)
    sizes = (m, len(gemm.gather), k, gemm.alpha, gemm.beta, device.index, current_stream(device.index))
    if error := launch(abi.gemm(*map(Tensor.data_ptr, gemm[:5]), *sizes)):
        abi.fail(error)


def conv(problem: Problem, layout: int) -> Kernel:
    launch, layer = (
        function_of(Unit("offset_conv"), problem.input_dtype, problem.device),
        abi.layer(problem, layout),
    )

    def run(features: Tensor, weight: Tensor, table: Table, mirrored: bool, epilogue: Epilogue | None) -> Tensor:
        totals = features.new_zeros(table.rows, problem.groups * problem.out_channels, dtype=torch.float32)
        held = aligned(features), aligned(weight), totals
        operands = abi.operands(*map(Tensor.data_ptr, held), 0, current_stream(problem.device.index), 0)
        if error := launch(layer, _pairs(table, False), operands, mirrored):
            abi.fail(error)
        return (epilogue.apply(totals) if epilogue else totals).to(features.dtype)

    return Kernel(run, "cutlass offset_conv")


def wgrad(problem: Problem) -> Kernel:
    device, dtype, (in_channels, out_channels) = problem.device, problem.input_dtype, problem.channels
    launch, layer = function_of(Unit("offset_wgrad"), dtype, device), abi.layer(problem)
    shares = ceil_div(2 * target_of(device).processors, ceil_div(out_channels, _TILE) * ceil_div(in_channels, _TILE))

    def run(features: Tensor, gradient: Tensor, table: Table, swapped: bool, like: Tensor) -> Tensor:
        out, sums = (
            features.new_empty(size, dtype=torch.float32) for size in (like.shape, (shares, out_channels, in_channels))
        )
        held = aligned(features), aligned(gradient), out, sums
        operands = abi.operands(*map(Tensor.data_ptr, held), current_stream(device.index), 0)
        if error := launch(layer, _pairs(table, swapped), operands, shares):
            abi.fail(error)
        return out.to(like.dtype)

    return Kernel(run, "cutlass offset_wgrad")


def _pairs(table: Table, swapped: bool) -> bytes:
    sources, targets, counts = map(Tensor.data_ptr, pairs_of(table))
    return abi.pairs(*((targets, sources) if swapped else (sources, targets)), counts, table.pitch)
