"""Convolutions on CUTLASS. Maps, pools, norms and depthwise layers are Triton's."""

import torch

from spconv_gs.backends.base import Gemm, Plan, Problem
from spconv_gs.backends.cutlass import fused, gemms, libraries, shapes
from spconv_gs.backends.jit.build import BuildError
from spconv_gs.backends.jit.launch import ceil_div
from spconv_gs.backends.triton import conv
from spconv_gs.backends.triton.backend import MAX_WEIGHTS, Triton
from spconv_gs.backends.triton.padding import padded_problem, with_padding
from spconv_gs.backends.triton.wgrad import plan_wgrad

# Groups are an axis of a launch.
_MOST_GROUPS = 65535


class Cutlass(Triton):
    name = "cutlass"

    @property
    def family(self) -> str:
        return self.dataflow

    def refusal(self, device: torch.device, dtype: torch.dtype) -> str | None:
        """It builds what is missing from the cache."""
        if (reason := super().refusal(device, dtype)) is not None:
            return reason
        if not libraries.exists(self.family, libraries.architecture_of(device)):
            return "its fused dataflow needs a GPU of compute capability 9.0"
        try:
            libraries.loaded(self.family, dtype, device)
        except BuildError as error:
            return str(error)
        return None

    def plan(self, problem: Problem) -> Plan:
        if problem.in_channels == problem.out_channels == 1:
            return super().plan(problem)
        padded = problem._replace(
            in_channels=ceil_div(problem.in_channels, 8) * 8, out_channels=ceil_div(problem.out_channels, 8) * 8
        )
        if (weights := padded.groups * padded.in_channels * padded.out_channels * padded.offsets) > MAX_WEIGHTS:
            raise ValueError(f"the cutlass back end takes up to {MAX_WEIGHTS} weights in a layer, got {weights}")
        if padded.groups > _MOST_GROUPS:
            raise ValueError(f"the cutlass back end takes up to {_MOST_GROUPS} groups, got {padded.groups}")
        plan = self._kernels(padded)
        return plan if padded == problem else with_padding(plan, problem, padded)

    def _kernels(self, padded: Problem) -> Plan:
        if self.dataflow != "fused":
            return Plan(gemms.conv(padded, False), gemms.conv(padded.transposed(), True), gemms.wgrad(padded))
        forward, transposed, wgrad = self._on_hopper(padded)
        return Plan(
            (fused.conv if forward else conv.fused)(padded, False),
            (fused.conv if transposed else conv.fused)(padded.transposed(), True),
            (fused.wgrad if wgrad else plan_wgrad)(padded),
        )

    def _on_hopper(self, padded: Problem) -> tuple[bool, ...]:
        """Which of a layer's three kernels are Hopper's own. Triton has the others."""
        half = padded.dtype is not torch.float32
        return *[half or padded.precision == "bf16x3"] * 2, half


class GemmAlone(Cutlass):
    """So that `gs_gemm` and the layers each build only their own libraries."""

    family = "gs_gemm"

    def gs_gemm(self, gemm: Gemm) -> None:
        gemms.gs_gemm(gemm)


class Fastest(Cutlass):
    """For each of a layer's three kernels, Hopper's or Triton's."""

    def plan(self, problem: Problem) -> Plan:
        return super().plan(problem) if any(self._on_hopper(padded_problem(problem))) else Triton.plan(self, problem)

    def _on_hopper(self, padded: Problem) -> tuple[bool, ...]:
        wins = shapes.conv_wins(padded), shapes.conv_wins(padded.transposed()), shapes.wgrad_wins(padded)
        return tuple(map(all, zip(super()._on_hopper(padded), wins, strict=True)))
