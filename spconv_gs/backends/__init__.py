"""The choice among back ends."""

import contextlib
import functools
import importlib
import os
import warnings
from collections.abc import Iterator
from contextvars import ContextVar
from types import ModuleType

import torch

from spconv_gs.backends import vendors
from spconv_gs.backends.base import Backend
from spconv_gs.backends.cpu.backend import Cpu
from spconv_gs.backends.cutlass import libraries, toolchain
from spconv_gs.backends.reference import Reference
from spconv_gs.backends.selfcheck.checked import Checked

NAMES = ("reference", "cpu", "triton", "cutlass")
# Those whose maps, norms and pools are Triton's kernels on a GPU.
ON_TRITON = ("triton", "cutlass")
DATAFLOWS = ("fused", "per_offset")
VARIABLE = "SPCONV_GS_BACKEND"

_ENVIRONMENT = os.environ._data  # type: ignore[attr-defined]
_VARIABLE_KEY = os.environ.encodekey(VARIABLE)
_forced: ContextVar[str | None] = ContextVar("spconv_gs_backend", default=None)


class Unavailable(RuntimeError):
    """A back end cannot run, for the reason given."""


@contextlib.contextmanager
def use_backend(name: str, dataflow: str | None = None) -> Iterator[None]:
    """Run this thread's layers on `name`: "reference", "cpu", "triton", "cutlass" or "auto".

    `dataflow` is "fused" or "per_offset". This overrides SPCONV_GS_BACKEND. A layer that the back end
    cannot run raises with the reason. A backward pass uses the back end of its forward pass.
    """
    request = name if dataflow is None else f"{name}:{dataflow}"
    _parse(request, "use_backend")
    token = _forced.set(request)
    try:
        yield
    finally:
        _forced.reset(token)


def requested() -> str:
    # Every layer asks, and a miss in os.environ itself costs two exceptions.
    return _forced.get() or (_VARIABLE_KEY in _ENVIRONMENT and os.environ[VARIABLE]) or "auto"


def choose(device: torch.device, dtype: torch.dtype) -> Backend:
    return resolve(requested(), device, dtype)


def for_gemm(device: torch.device, dtype: torch.dtype) -> Backend:
    return _resolve_gemm(requested().partition(":")[0], device, dtype)


def offers(name: str, dataflow: str, device: torch.device) -> bool:
    """Whether a back end that runs on the device has this dataflow there."""
    return name != "cutlass" or libraries.exists(dataflow, libraries.architecture_of(device))


def load(name: str, dataflow: str | None, device: torch.device, dtype: torch.dtype) -> Backend:
    backend: Backend
    if name == "triton":
        backend = _triton_for(device)(dataflow)
    elif name == "cutlass":
        cutlass = _cutlass_for(device)
        backend = cutlass.Cutlass(dataflow or next(flow for flow in DATAFLOWS if offers(name, flow, device)))
    else:
        backend = Cpu(dataflow) if name == "cpu" else Reference(dataflow)
    reason = backend.refusal(device, dtype)
    if reason is not None:
        raise Unavailable(reason)
    return backend


def _triton_for(device: torch.device) -> type[Backend]:
    if device.type not in ("cpu", "cuda", "npu"):
        raise Unavailable(f"it has no kernels for {device.type} devices")
    try:
        from spconv_gs.backends.triton.backend import backend_for
    except ImportError as error:
        raise Unavailable(f"Triton cannot be imported ({error}); {vendors.how_to_install(device)}") from error
    return backend_for(device)


def _is_nvidia(device: torch.device) -> bool:
    return device.type == "cuda" and torch.version.hip is None


def _cutlass_for(device: torch.device) -> ModuleType:
    if not _is_nvidia(device):
        raise Unavailable("it runs on NVIDIA GPUs alone")
    _triton_for(device)
    return importlib.import_module("spconv_gs.backends.cutlass.backend")


def _fastest(dataflow: str | None, device: torch.device, dtype: torch.dtype) -> Backend:
    backend = load("cpu" if device.type == "cpu" else "triton", dataflow, device, dtype)
    if _is_nvidia(device) and backend.dataflow == "fused" and offers("cutlass", "fused", device):
        return _if_it_builds(_cutlass_for(device).Fastest(), device, dtype) or backend
    return backend


def _if_it_builds(backend: Backend, device: torch.device, dtype: torch.dtype) -> Backend | None:
    """Without the extra, nothing is amiss."""
    if not toolchain.is_wanted():
        return None
    if (reason := backend.refusal(device, dtype)) is None:
        return backend
    _warn_once(f"spconv_gs uses Triton in place of its cutlass back end on {device}: {reason}")
    return None


def _trusted(backend: Backend, device: torch.device, dtype: torch.dtype, forced: bool) -> Backend:
    if isinstance(backend, Cpu | Reference) or vendors.target_of(device).architecture in vendors.PROVEN:
        return backend
    return Checked(backend, device, dtype, forced)


def _parse(request: str, source: str) -> tuple[str, str | None]:
    name, colon, dataflow = request.partition(":")
    if name not in (*NAMES, "auto"):
        raise ValueError(f"{source} names the unknown back end {name!r}; choose from auto, {', '.join(NAMES)}")
    if colon and dataflow not in DATAFLOWS:
        raise ValueError(f"{source} names the unknown dataflow {dataflow!r}; choose from {', '.join(DATAFLOWS)}")
    return name, dataflow or None


@functools.cache
def _warn_once(message: str) -> None:
    warnings.warn(message, stacklevel=2)


@functools.cache
def resolve(request: str, device: torch.device, dtype: torch.dtype) -> Backend:
    name, dataflow = _parse(request, VARIABLE)
    if name == "auto":
        name = "reference"
        if dtype in (torch.float16, torch.bfloat16, torch.float32):
            try:
                return _trusted(_fastest(dataflow, device, dtype), device, dtype, forced=False)
            except Unavailable as reason:
                _warn_once(f"spconv_gs uses its slow reference back end on {device}: {reason}")
    try:
        return _trusted(load(name, dataflow, device, dtype), device, dtype, forced=True)
    except Unavailable as reason:
        raise RuntimeError(f"the {name} back end cannot run {dtype} on {device}: {reason}") from None


@functools.cache
def _resolve_gemm(name: str, device: torch.device, dtype: torch.dtype) -> Backend:
    if name in ("auto", "cutlass") and _is_nvidia(device) and dtype is not torch.float64:
        with contextlib.suppress(Unavailable):
            load("triton", None, device, dtype)
            backend, forced = _cutlass_for(device).GemmAlone(), name == "cutlass"
            if forced and (reason := backend.refusal(device, dtype)):
                raise RuntimeError(f"the cutlass back end cannot run {dtype} on {device}: {reason}")
            if forced or _if_it_builds(backend, device, dtype):
                return _trusted(backend, device, dtype, forced)
    return resolve(name, device, dtype)
