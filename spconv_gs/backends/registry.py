"""The back ends, in the order in which the automatic choice asks them, and why each may decline a device or a dtype.

What needs none of a back end's imports is said here, and the rest by its `refusal`.
"""

from collections.abc import Callable
from typing import NamedTuple

import torch

from spconv_gs.backends import vendors
from spconv_gs.backends.base import Backend
from spconv_gs.backends.cpu.backend import Cpu
from spconv_gs.backends.cutlass import libraries, toolchain
from spconv_gs.backends.reference import Reference

# Those that all back ends take.
DTYPES = (torch.float16, torch.bfloat16, torch.float32)


class Unavailable(RuntimeError):
    """A back end cannot run, for the reason given."""


class Unsuited(Unavailable):
    """Nothing is amiss: the back end is not meant for this, so the automatic choice passes it without a warning."""


class Request(NamedTuple):
    device: torch.device
    dtype: torch.dtype
    dataflow: str | None = None
    automatic: bool = False
    # For `gs_gemm` and not for layers, so that each builds only its own libraries.
    gemm: bool = False


def load(name: str, request: Request) -> Backend:
    backend = REGISTRY[name](request)
    if (reason := backend.refusal(request.device)) is not None:
        raise Unavailable(reason)
    return backend


def offers(name: str, dataflow: str, device: torch.device) -> bool:
    """Whether a back end that runs on the device has this dataflow there."""
    return name != "cutlass" or libraries.exists(dataflow, libraries.architecture_of(device))


def _cutlass(request: Request) -> Backend:
    device, dtype, dataflow, automatic, gemm = request
    if device.type != "cuda" or torch.version.hip is not None:
        raise Unsuited("it runs on NVIDIA GPUs alone")
    hopper = offers("cutlass", "fused", device)
    family = "gs_gemm" if gemm else dataflow or ("fused" if hopper or automatic else "per_offset")
    if family == "fused" and not hopper:
        raise Unsuited("its fused dataflow needs a GPU of compute capability 9.0")
    if automatic and family == "per_offset":
        raise Unsuited("its per_offset dataflow runs only when it is forced")
    if automatic and not toolchain.is_wanted():
        raise Unsuited("the extra `cutlass` is not installed")
    fallback = load("triton", Request(device, dtype))
    from spconv_gs.backends.cutlass.backend import Cutlass

    return Cutlass(family, dtype, fallback, only_if_faster=automatic)


def _triton(request: Request) -> Backend:
    device = request.device
    _check_dtype(request.dtype)
    if device.type == "cpu" and request.automatic:
        raise Unsuited("it needs a GPU")
    if device.type not in ("cpu", "cuda", "npu"):
        raise Unavailable(f"it has no kernels for {device.type} devices; move the model and its input to the CPU")
    try:
        from spconv_gs.backends.ascend.backend import Ascend
        from spconv_gs.backends.jit.launch import ASCEND
        from spconv_gs.backends.triton.backend import Triton
    except ImportError as error:
        raise Unavailable(f"Triton cannot be imported ({error}); {vendors.how_to_install(device)}") from error
    if device.type == "cuda" and request.dtype is torch.bfloat16 and not vendors.target_of(device).has_bfloat16:
        raise Unavailable("a GPU before compute capability 8.0 has no bfloat16; use float16")
    return (Ascend if ASCEND and device.type == "npu" else Triton)(request.dataflow)


def _cpu(request: Request) -> Backend:
    if request.device.type != "cpu":
        raise Unsuited("it runs on CPU tensors alone")
    _check_dtype(request.dtype)
    return Cpu(request.dataflow)


def _reference(request: Request) -> Backend:
    if request.dtype not in (*DTYPES, torch.float64):
        raise Unavailable(f"it computes in float16, bfloat16, float32 or float64, not {request.dtype}")
    return Reference(request.dataflow)


def _check_dtype(dtype: torch.dtype) -> None:
    if dtype not in DTYPES:
        raise Unsuited(f"it computes in float16, bfloat16 or float32, not {dtype}")


REGISTRY: dict[str, Callable[[Request], Backend]] = {
    "cutlass": _cutlass,
    "triton": _triton,
    "cpu": _cpu,
    "reference": _reference,
}
