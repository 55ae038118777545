"""Convolutions and `gs_gemm` on CUTLASS."""

import functools
import warnings

import torch

from spconv_gs.backends.base import Backend, Gemm, Kernel, Pass, Problem
from spconv_gs.backends.composite import Composite
from spconv_gs.backends.cutlass import fused, gemms, libraries, toolchain
from spconv_gs.backends.gpu_shared.padding import check_weights, with_padding
from spconv_gs.backends.gpu_shared.weights import TRANSPOSED, USUAL
from spconv_gs.backends.jit.build import BuildError

# Groups are an axis of a launch.
_MOST_GROUPS = 65535
# Why a fused kernel could not be built or started. Layers that are planned afterwards do not try again.
_faults: dict[torch.device, str] = {}


class Cutlass(Composite):
    """Maps, pools, norms and the passes that it declines go to `fallback`. `family` is a dataflow or "gs_gemm"."""

    name = "cutlass"

    def __init__(self, family: str, dtype: torch.dtype, fallback: Backend, only_if_faster: bool) -> None:
        super().__init__(family)
        self._dtype, self._fallback, self._only_if_faster = dtype, fallback, only_if_faster

    def _for(self, family: str) -> Backend:
        return self._fallback

    def refusal(self, device: torch.device) -> str | None:
        """The GEMMs are built now, if the cache lacks them. Each fused kernel waits for its first launch."""
        if self._only_if_faster and device in _faults:
            return _faults[device]
        try:
            if self.dataflow == "fused":
                toolchain.find()
            else:
                libraries.load_family(self.dataflow, self._dtype, device)
        except BuildError as error:
            return str(error)
        return None

    def _declines(self, padded: Problem, which: Pass) -> str | None:
        """Which is faster is what `spconv-gs benchmark backends` shows."""
        fp32, (inputs, outputs) = padded.input_dtype is torch.float32, padded.seen_by(which).channels
        if self.dataflow != "fused":
            return None
        if fp32 and which is Pass.WEIGHT_GRADIENT:
            return "it has no weight gradient in fp32"
        if fp32 and padded.precision != "bf16x3":
            return f"it has no math mode {padded.precision}"
        if not self._only_if_faster:
            return None
        if padded.device in _faults:
            return _faults[padded.device]
        if which is Pass.WEIGHT_GRADIENT:
            # Narrow tiles side by side gather the same rows again, which loses on large clouds.
            faster = min(inputs, outputs) > 64 and (inputs > 128 or outputs <= 128)
        elif padded.offsets == 1 and fp32:
            return "it is slower with one offset"
        else:
            # With one step for each offset, the longer start costs more.
            faster = inputs > 64 and (outputs > 64 if fp32 else outputs >= 64)
        return None if faster else "it is slower with these channels"

    def kernel(self, problem: Problem, which: Pass) -> Kernel:
        padded = problem.with_channels(*(count + -count % 8 for count in problem.channels))
        if reason := "it has no depthwise kernels" if problem.depthwise else self._declines(padded, which):
            # Where it is forced, all passes have one padding.
            padded = problem if problem.depthwise or self._only_if_faster else padded
            kernel = self._fallback.kernel(padded, which).noting(f"cutlass declined: {reason}")
        else:
            check_weights(padded, self.name)
            if padded.groups > _MOST_GROUPS:
                raise ValueError(f"the cutlass back end takes up to {_MOST_GROUPS} groups, got {padded.groups}")
            kernel = self._own_kernel(padded, which)
        return with_padding(kernel, which, problem, padded)

    def _own_kernel(self, padded: Problem, which: Pass) -> Kernel:
        direction = padded.seen_by(which), TRANSPOSED if which is Pass.INPUT_GRADIENT else USUAL
        if self.dataflow != "fused":
            return gemms.wgrad(padded) if which is Pass.WEIGHT_GRADIENT else gemms.conv(*direction)
        instead = functools.partial(self._instead, padded, which)
        return fused.wgrad(padded, instead) if which is Pass.WEIGHT_GRADIENT else fused.conv(*direction, instead)

    def _instead(self, padded: Problem, which: Pass, error: BuildError) -> Kernel:
        """For a kernel whose first launch found that it cannot be built."""
        device, is_news = padded.device, padded.device not in _faults
        _faults.setdefault(device, str(error))
        if not self._only_if_faster:
            raise RuntimeError(f"the cutlass back end cannot run {self._dtype} on {device}: {error}") from None
        if is_news:
            warnings.warn(f"spconv_gs uses Triton in place of its cutlass back end on {device}: {error}", stacklevel=2)
        return self._fallback.kernel(padded, which)

    def gs_gemm(self, gemm: Gemm) -> None:
        gemms.gs_gemm(gemm)
