"""A back end on hardware that the suite has not run on. Each family of kernels is checked before its first use."""

import warnings
from functools import cached_property
from typing import Any

import torch

from kernel_maps.sites import Sites
from spconv_gs.backends.base import Backend, Norm, NormProblem, Plan, Precision, Problem
from spconv_gs.backends.reference import Reference
from spconv_gs.backends.selfcheck.probes import Probe
from spconv_gs.backends.selfcheck.verdicts import fault_of
from spconv_gs.backends.vendors import target_of


class Checked(Backend):
    """The reference stands in for a family that fails, unless the back end was `forced`.

    Whatever a layer calls is the chosen back end's own, so only the first use pays.
    """

    def __init__(self, backend: Backend, device: torch.device, dtype: torch.dtype, forced: bool) -> None:
        super().__init__(backend.dataflow)
        usual: Precision = "bf16x3" if dtype is torch.float32 else "ieee"
        self._probe, self._forced = Probe(backend, device, dtype, usual), forced
        self._chosen: dict[tuple[str, Precision], Backend] = {}

    def _for(self, family: str, precision: Precision | None = None) -> Backend:
        precision = precision or self._probe.precision
        if (family, precision) not in self._chosen:
            backend, device, dtype, _ = self._probe
            if fault := fault_of(family, self._probe._replace(precision=precision)):
                place = f"{device} ({target_of(device).architecture})"
                reason = f"its {family} kernels failed their self-check in {dtype}: {fault}"
                if self._forced:
                    raise RuntimeError(f"the {backend.name} back end cannot run on {place}: {reason}")
                message = f"spconv_gs replaces part of its {backend.name} back end by the slow reference on {place}"
                warnings.warn(f"{message}: {reason}", stacklevel=2)
                backend = Reference()
            self._chosen[family, precision] = backend
        return self._chosen[family, precision]

    @cached_property
    def name(self) -> str:  # type: ignore[override]
        """A graph cannot capture the reference, so this tells of every family that inference uses."""
        names = {self._for(family).name for family in ("map", "convolution", "channelwise")}
        return " and ".join(sorted(names, reverse=True))

    @cached_property
    def has_static_maps(self) -> bool:  # type: ignore[override]
        return all(self._for(family).has_static_maps for family in ("map", "convolution", "channelwise"))

    @cached_property
    def sites(self) -> type[Sites]:  # type: ignore[override]
        return self._for("map").sites

    def refusal(self, device: torch.device, dtype: torch.dtype) -> str | None:
        return self._probe.backend.refusal(device, dtype)

    def plan(self, problem: Problem) -> Plan:
        depthwise = problem.in_channels == problem.out_channels == 1
        return (self._for("channelwise") if depthwise else self._for("convolution", problem.precision)).plan(problem)

    def plan_norm(self, problem: NormProblem) -> Norm | None:
        return self._for("norm").plan_norm(problem)

    @cached_property
    def gs_gemm(self) -> Any:
        return self._for("gs_gemm").gs_gemm

    @cached_property
    def sum_pool(self) -> Any:
        return self._for("channelwise").sum_pool

    @cached_property
    def max_pool(self) -> Any:
        return self._for("channelwise").max_pool

    @cached_property
    def max_pool_gradient(self) -> Any:
        return self._for("channelwise").max_pool_gradient
