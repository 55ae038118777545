"""The choice among back ends."""

import contextlib
import functools
import logging
import os
import warnings
from collections.abc import Iterator
from contextvars import ContextVar

import torch

from spconv_gs.backends import registry, vendors
from spconv_gs.backends.base import Backend
from spconv_gs.backends.reference import Reference
from spconv_gs.backends.registry import DTYPES, REGISTRY, Request, Unavailable, Unsuited
from spconv_gs.backends.selfcheck.checked import Checked

NAMES = tuple(reversed(REGISTRY))
# Those whose maps, norms and pools are Triton's kernels on a GPU.
ON_TRITON = ("triton", "cutlass")
DATAFLOWS = ("fused", "per_offset")
VARIABLE = "SPCONV_GS_BACKEND"

logger = logging.getLogger("spconv_gs")

# Every layer asks for the variable, and a miss in os.environ itself costs two exceptions.
_ENVIRONMENT, _VARIABLE_KEY = os.environ._data, os.environ.encodekey(VARIABLE)  # type: ignore[attr-defined]
_forced: ContextVar[str | None] = ContextVar("spconv_gs_backend", default=None)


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
    return _forced.get() or (_VARIABLE_KEY in _ENVIRONMENT and os.environ[VARIABLE]) or "auto"


def choose(device: torch.device, dtype: torch.dtype) -> Backend:
    return resolve(requested(), device, dtype)


def has_kernels(device: torch.device, dtype: torch.dtype) -> bool:
    """Whether to run on a back end what torch could run too, as an exported model does."""
    return dtype in DTYPES and device.type in ("cpu", "cuda") and type(choose(device, dtype)) is not Reference


def for_gemm(device: torch.device, dtype: torch.dtype) -> Backend:
    return resolve(requested().partition(":")[0], device, dtype, True)


@functools.cache
def resolve(requested: str, device: torch.device, dtype: torch.dtype, gemm: bool = False) -> Backend:
    """The back end that is named, or else the first in the registry that does not decline."""
    wanted, dataflow = _parse(requested, VARIABLE)
    request = Request(device, dtype, dataflow, wanted == "auto", gemm)
    declined, failed = {}, None
    for name in REGISTRY if request.automatic else [wanted]:
        try:
            backend = registry.load(name, request)
            break
        except Unavailable as reason:
            declined[name] = str(reason)
            failed = failed if isinstance(reason, Unsuited) else name
    else:
        raise RuntimeError(f"the {name} back end cannot run {dtype} on {device}: {declined[name]}")
    if name == "reference" and request.automatic:
        cause = declined[failed] if failed else f"its kernels do not compute in {dtype}; convert to float32"
        on_purpose = f"If you want the reference, set {VARIABLE}=reference"
        _warn_once(f"spconv_gs uses its slow reference back end on {device}: {cause}. {on_purpose}")
    elif failed:
        _warn_once(f"spconv_gs uses Triton in place of its {failed} back end on {device}: {declined[failed]}")
    if name not in ("cpu", "reference") and not vendors.target_of(device).proven:
        backend = Checked(backend, device, dtype, forced=not request.automatic)
    backend.notes = [f"{other} declined: {reason}" for other, reason in declined.items()]
    backend.notes += [f"no other back end was asked, as {requested} is forced"] * (not request.automatic)
    choice = f"{'gs_gemm' if gemm else 'layers'} in {dtype} on {device}: the {name} back end"
    logger.info("\n  ".join([choice, *backend.notes]))
    return backend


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
