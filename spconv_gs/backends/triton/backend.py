"""The Triton back end."""

import torch
import triton
from torch import Tensor

from kernel_maps.sites import Sites
from kernel_maps.table import Table
from spconv_gs.backends.base import Backend, Gemm, Norm, NormProblem, Plan, Problem
from spconv_gs.backends.gpu_maps.hashed_sites import HashedSites
from spconv_gs.backends.jit import triton_cache
from spconv_gs.backends.jit.launch import ASCEND, INTERPRETED
from spconv_gs.backends.triton import channelwise, conv
from spconv_gs.backends.triton.gemm import gs_gemm
from spconv_gs.backends.triton.norm import TritonNorm
from spconv_gs.backends.triton.padding import padded_problem, with_padding
from spconv_gs.backends.triton.wgrad import plan_wgrad
from spconv_gs.backends.vendors import how_to_install, target_of

MAX_WEIGHTS = 2**31 - 1


class Triton(Backend):
    name = "triton"
    sites: type[Sites] = HashedSites
    default_dataflow = "fused"
    has_static_maps = True

    def refusal(self, device: torch.device, dtype: torch.dtype) -> str | None:
        if dtype not in (torch.float16, torch.bfloat16, torch.float32):
            return f"it computes in float16, bfloat16 or float32, not {dtype}"
        return self._device_refusal(device)

    def _device_refusal(self, device: torch.device) -> str | None:
        if ASCEND:
            return f"this Triton is Triton-Ascend, which has no kernels for {device.type} devices"
        if device.type == "cpu":
            return None if INTERPRETED else "it needs a GPU (on a CPU, TRITON_INTERPRET=1 runs it slowly, for tests)"
        if device.type != "cuda":
            return f"this Triton has no kernels for {device.type} devices; {how_to_install(device)}"
        if INTERPRETED:
            return "with TRITON_INTERPRET=1 it runs on the CPU alone"
        if torch.version.hip is None and (capability := torch.cuda.get_device_capability(device)) < (8, 0):
            return f"it needs compute capability 8.0, and this GPU has {capability[0]}.{capability[1]}"
        try:
            with triton_cache.guarded():
                compiler = triton.runtime.driver.active.get_current_target().backend
        except Exception as error:  # Triton builds its driver with the C compiler, which can fail in any way.
            return f"Triton cannot start ({error}); it needs a C compiler and Python's headers"
        if compiler != (wanted := target_of(device).vendor.compiler):
            return f"this Triton compiles for {compiler}, not {wanted}; {how_to_install(device)}"
        return None

    def plan(self, problem: Problem) -> Plan:
        if problem.in_channels == problem.out_channels == 1:
            return Plan(channelwise.depthwise, channelwise.depthwise, plan_wgrad(problem))
        problem = problem._replace(precision=target_of(problem.device).vendor.precision_for(problem.precision))
        padded = padded_problem(problem)
        if (weights := padded.groups * padded.in_channels * padded.out_channels * padded.offsets) > MAX_WEIGHTS:
            raise ValueError(f"the triton back end takes up to {MAX_WEIGHTS} weights in a layer, got {weights}")
        dataflow = conv.fused if self.dataflow == "fused" else conv.per_offset
        plan = Plan(dataflow(padded, False), dataflow(padded.transposed(), True), plan_wgrad(padded))
        return plan if padded == problem else with_padding(plan, problem, padded)

    def plan_norm(self, problem: NormProblem) -> Norm:
        return TritonNorm(problem)

    def gs_gemm(self, gemm: Gemm) -> None:
        gs_gemm(gemm)

    def sum_pool(self, features: Tensor, table: Table, row_scale: Tensor | None) -> Tensor:
        return channelwise.weighted_sum(features, table, None, row_scale, None)

    def max_pool(self, features: Tensor, table: Table) -> tuple[Tensor, Tensor]:
        return channelwise.maximum(features, table)

    def max_pool_gradient(self, gradient: Tensor, table: Table, marks: Tensor, own_marks: Tensor | None) -> Tensor:
        return channelwise.matching_sum(gradient, table, marks, own_marks)


def backend_for(device: torch.device) -> type[Triton]:
    if ASCEND and device.type == "npu":
        from spconv_gs.backends.ascend.backend import Ascend

        return Ascend
    return Triton
