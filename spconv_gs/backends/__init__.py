"""The choice among back ends."""

import contextlib
import functools
import os
import warnings
from collections.abc import Iterator
from contextvars import ContextVar

import torch

from spconv_gs.backends.base import Backend
from spconv_gs.backends.checked import Checked
from spconv_gs.backends.cpu.backend import Cpu
from spconv_gs.backends.reference import Reference
from spconv_gs.backends.triton import vendors

NAMES = ("reference", "cpu", "triton")
DATAFLOWS = ("fused", "per_offset")
VARIABLE = "SPCONV_GS_BACKEND"

_ENVIRONMENT = os.environ._data  # type: ignore[attr-defined]
_VARIABLE_KEY = os.environ.encodekey(VARIABLE)
_forced: ContextVar[str | None] = ContextVar("spconv_gs_backend", default=None)


class Unavailable(RuntimeError):
    """A back end cannot run, for the reason given."""


@contextlib.contextmanager
def use_backend(name: str, dataflow: str | None = None) -> Iterator[None]:
    """Run this thread's layers on `name`: "reference", "cpu", "triton" or "auto".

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


def load(name: str, dataflow: str | None, device: torch.device, dtype: torch.dtype) -> Backend:
    backend: Backend
    if name == "triton":
        backend = _triton_for(device)(dataflow)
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
                backend = load("cpu" if device.type == "cpu" else "triton", dataflow, device, dtype)
                return _trusted(backend, device, dtype, forced=False)
            except Unavailable as reason:
                _warn_once(f"spconv_gs uses its slow reference back end on {device}: {reason}")
    try:
        return _trusted(load(name, dataflow, device, dtype), device, dtype, forced=True)
    except Unavailable as reason:
        raise RuntimeError(f"the {name} back end cannot run {dtype} on {device}: {reason}") from None
