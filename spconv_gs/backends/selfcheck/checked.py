"""A back end on hardware that the suite has not run on. Each family of kernels is checked before its first use."""

import warnings
from functools import cached_property
from typing import Any

import torch

from spconv_gs.backends.base import Backend, Kernel, Pass, Precision, Problem
from spconv_gs.backends.composite import Composite
from spconv_gs.backends.reference import Reference
from spconv_gs.backends.selfcheck.probes import Probe
from spconv_gs.backends.selfcheck.verdicts import expect_check, fault_of
from spconv_gs.backends.vendors import target_of


class Checked(Composite):
    """The reference stands in for a family that fails, unless the back end was `forced`."""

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
                remedy = "Try another release of Triton, and send the maintainers what `python -m spconv_gs` prints"
                warnings.warn(f"{message}: {reason}. {remedy}", stacklevel=2)
                self.notes.append(f"{backend.name} declined: {reason}")
                backend = Reference()
            self._chosen[family, precision] = backend
        return self._chosen[family, precision]

    @cached_property
    def name(self) -> str:  # type: ignore[override]
        """It tells of every family that inference uses."""
        names = {self._for(family).name for family in ("map", "convolution", "channelwise")}
        return " and ".join(sorted(names, reverse=True))

    def ahead(self) -> Backend:
        for family in ("map", "convolution"):
            if (family, self._probe.precision) not in self._chosen:
                expect_check(family, self._probe)
        return self._probe.backend

    def kernel(self, problem: Problem, which: Pass) -> Kernel:
        backend = self._for("channelwise") if problem.depthwise else self._for("convolution", problem.precision)
        return backend.kernel(problem, which)

    @cached_property
    def gs_gemm(self) -> Any:
        return self._for("gs_gemm").gs_gemm
