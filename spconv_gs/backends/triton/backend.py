"""The Triton back end."""

import torch
import triton
from torch import Tensor

from kernel_maps.geometry import Shape
from kernel_maps.sites import Sites
from kernel_maps.table import Table
from spconv_gs.backends.base import (
    Backend,
    ElementwiseKernel,
    Gemm,
    Kernel,
    MapProblem,
    Norm,
    NormProblem,
    Pass,
    Problem,
)
from spconv_gs.backends.gpu_maps.hashed_sites import HashedSites, expect_map
from spconv_gs.backends.gpu_shared import rows
from spconv_gs.backends.gpu_shared.padding import check_weights, with_padding
from spconv_gs.backends.gpu_shared.weights import TRANSPOSED, USUAL, needs_preparing
from spconv_gs.backends.jit import releases, triton_cache
from spconv_gs.backends.jit.launch import ASCEND, INTERPRETED, aligned
from spconv_gs.backends.triton import channelwise, conv
from spconv_gs.backends.triton.gemm import gs_gemm
from spconv_gs.backends.triton.norm import TritonNorm
from spconv_gs.backends.triton.wgrad import plan_wgrad
from spconv_gs.backends.vendors import how_to_install, target_of


class Triton(Backend):
    name = "triton"
    sites: type[Sites] = HashedSites
    default_dataflow = "fused"
    has_static_maps = True

    def refusal(self, device: torch.device) -> str | None:
        if ASCEND:
            return f"this Triton is Triton-Ascend, which has no kernels for {device.type} devices"
        if device.type == "cpu":
            return None if INTERPRETED else "it needs a GPU (on a CPU, TRITON_INTERPRET=1 runs it slowly, for tests)"
        if device.type != "cuda":
            return f"this Triton has no kernels for {device.type} devices; {how_to_install(device)}"
        if INTERPRETED:
            return "with TRITON_INTERPRET=1 it runs on the CPU alone"
        if torch.version.hip is None:
            if (capability := torch.cuda.get_device_capability(device)) < (7, 0):
                return f"it needs compute capability 7.0, and this GPU has {capability[0]}.{capability[1]}"
            return None if "nvidia" in triton.backends.backends else "this Triton does not compile for NVIDIA's GPUs"
        if releases.RELEASE < (3, 6):
            return f"on ROCm it needs Triton 3.6, which comes with torch 2.10, and this is {triton.__version__}"
        try:
            with triton_cache.guarded():
                compiler = triton.runtime.driver.active.get_current_target().backend
        except Exception as error:  # Triton builds its driver with the C compiler, which can fail in any way.
            return f"Triton cannot start ({error}); it needs a C compiler and Python's headers"
        return None if compiler == "hip" else f"this Triton compiles for {compiler}, not hip; {how_to_install(device)}"

    def kernel(self, problem: Problem, which: Pass) -> Kernel:
        if problem.depthwise:
            return plan_wgrad(problem) if which is Pass.WEIGHT_GRADIENT else channelwise.depthwise(problem)
        vendor = target_of(problem.device).vendor
        problem = problem._replace(precision=vendor.precision_for(problem.precision))
        padded = problem.with_channels(*(_padded(count, vendor.whole_tiles) for count in problem.channels))
        if which is Pass.FORWARD and _is_head(problem) and not vendor.whole_tiles:
            unit = 4 if needs_preparing(problem, USUAL) else 1
            padded = padded._replace(out_channels=problem.out_channels + -problem.out_channels % unit)
        check_weights(padded, "triton")
        if which is Pass.WEIGHT_GRADIENT:
            kernel = plan_wgrad(padded)
        else:
            dataflow = conv.fused if self.dataflow == "fused" else conv.per_offset
            kernel = dataflow(padded.seen_by(which), TRANSPOSED if which is Pass.INPUT_GRADIENT else USUAL)
        return with_padding(kernel, which, problem, padded)

    def expect_map(self, problem: MapProblem) -> None:
        expect_map(problem)

    def plan_norm(self, problem: NormProblem) -> Norm:
        return TritonNorm(problem)

    def plan_elementwise(self, dtype: torch.dtype) -> ElementwiseKernel | None:
        return channelwise.elementwise

    def gs_gemm(self, gemm: Gemm) -> None:
        gs_gemm(gemm)

    def dense(self, features: Tensor, coords: Tensor, sizes: Shape) -> Tensor:
        return rows.dense(features, aligned(coords), None, sizes)

    def sum_pool(self, features: Tensor, table: Table, row_scale: Tensor | None) -> Tensor:
        return channelwise.weighted_sum(features, table, None, row_scale, None)

    def max_pool(self, features: Tensor, table: Table) -> tuple[Tensor, Tensor]:
        return channelwise.maximum(features, table)

    def max_pool_gradient(self, gradient: Tensor, table: Table, marks: Tensor, own_marks: Tensor | None) -> Tensor:
        return channelwise.matching_sum(gradient, table, marks, own_marks)


def _is_head(problem: Problem) -> bool:
    """Its few outputs are stored unaligned, which spares the launches that would pad them."""
    return problem.offsets == problem.groups == 1 and problem.out_channels < 32


def _padded(channels: int, whole_tiles: bool) -> int:
    if whole_tiles:  # 16 would align a row, but the Ascend 950's compiler crashes on so narrow an operand.
        return channels + -channels % 32
    return 4 if channels <= 4 else channels + -channels % 8
