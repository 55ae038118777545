"""Launching Triton kernels at a fraction of the JIT entry's cost.

A kernel's parameters are its pointers, then its numbers, then its constants. Pointers are 16-byte aligned and
integers are never specialised, so the constants and the dtypes alone select the code: a new size compiles nothing.
"""

import dataclasses
import functools
import inspect
import os
from collections.abc import Callable
from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from spconv_gs.backends.jit import expected, looped, triton_cache
from spconv_gs.backends.vendors import Vendor, target_of

# Triton-Ascend takes the place of Triton, so a process has one or the other.
ASCEND = "ascend" in triton.backends.backends
_VERSION = tuple(int(part) for part in triton.__version__.split(".")[:2])
if _VERSION < ((3, 2) if ASCEND else (3, 6)):
    raise ImportError(f"the kernels need Triton 3.6 or Triton-Ascend 3.2, and this is {triton.__version__}")

INTERPRETED: bool = os.environ.get("TRITON_INTERPRET") == "1" if ASCEND else triton.knobs.runtime.interpret
_THROUGH_JIT = INTERPRETED or ASCEND


@dataclasses.dataclass
class Address:
    """All that Triton takes from a tensor."""

    address: int
    dtype: torch.dtype
    device: torch.device

    def data_ptr(self) -> int:
        return self.address

    def ptr_range(self) -> int:
        """For tensors under 2 GB, ROCm's Triton would compile 32-bit offsets, which later tensors may outgrow."""
        return 2**63

    def size(self) -> tuple[int, ...]:
        """Ascend's profiler asks."""
        return ()


def kernel(function: Callable[..., None]) -> Any:
    parameters = inspect.signature(function).parameters
    integers = [name for name, parameter in parameters.items() if parameter.annotation in (tl.int32, tl.int64)]
    return triton.jit(function, do_not_specialize=integers)


def aligned(tensor: Tensor) -> Tensor:
    if tensor.is_contiguous() and not tensor.data_ptr() % 16:
        return tensor
    return tensor.clone(memory_format=torch.contiguous_format)


def addresses_of(tensors: list[Any]) -> list[Any]:
    """Of aligned tensors. A tensor that needs a copy for that is replaced by it in the list, which keeps it alive."""
    found: list[int | None] = []
    for tensor in tensors:
        if tensor is None:
            found.append(None)
        elif (address := tensor.data_ptr()) & 15 or not tensor.is_contiguous():
            copy = tensors[len(found)] = aligned(tensor)
            found.append(copy.data_ptr())
        else:
            found.append(address)
    return found


def ceil_div(count: int, size: int) -> int:
    return -(-count // size)


def power_of_two(least: int) -> int:
    return 1 << (least - 1).bit_length()


class Launcher:
    """A kernel with its constants bound. It runs on the device of its first pointer, on the current stream."""

    def __init__(self, function: Any, warps: int = 4, stages: int = 1, /, **constants: Any) -> None:
        self.function = function
        self.constants = constants
        self.options = {"num_warps": warps, "num_stages": stages}
        self._trailing = tuple(constants[name] for name in function.arg_names[-len(constants) :])
        self._compiled: dict[Any, tuple[Callable[..., None], tuple[Any, ...]]] = {}

    def __call__(self, programs: int, pointers: tuple[Any, ...], *numbers: float) -> None:
        if not programs:
            return
        if _THROUGH_JIT:
            self.through_jit(programs, pointers, *numbers)
        elif (device := pointers[0].get_device()) != torch._C._cuda_getDevice():
            with torch.cuda.device(device):
                self(programs, pointers, *numbers)
        else:
            key = (device, *[None if each is None else each.dtype for each in pointers])
            found = self._compiled.get(key)
            if found is None:
                self._compiled[key] = _entry(self.through_jit(programs, pointers, *numbers), pointers[0].device)
                return
            run, settings = found
            addresses = [None if pointer is None else pointer.data_ptr() for pointer in pointers]
            stream = torch._C._cuda_getCurrentRawStream(device)
            run(programs, 1, 1, stream, *settings, *addresses, *numbers, *self._trailing)

    def through_jit(self, programs: int, pointers: tuple[Any, ...], *numbers: float) -> Any:
        """Triton's own way to launch, which compiles if it must. On a GPU it returns the compiled kernel."""
        if ASCEND:
            return looped.launch(self.function, programs, (*pointers, *numbers), self.constants)
        expected.compile_all()
        vendor = target_of(pointers[0].device).vendor
        options = self._options_for(vendor)
        if vendor.compiler == "hip" and not INTERPRETED:
            _check_size(programs, vendor, options["num_warps"])
            pointers = tuple(None if at is None else Address(at.data_ptr(), at.dtype, at.device) for at in pointers)
        with triton_cache.guarded():
            return self.function[(programs,)](*pointers, *numbers, **self.constants, **options)

    def _options_for(self, vendor: Vendor) -> dict[str, int]:
        if vendor.registers and "BN" in self.constants:  # The kernels over tiles of features.
            return self.options | {"maxnreg": vendor.registers}
        return self.options

    def _compile(self, device: torch.device, dtypes: tuple[torch.dtype | None, ...], vendor: Vendor) -> None:
        pointers = [dtype and Address(0, dtype, device) for dtype in dtypes]
        numbers = [0] * (len(self.function.arg_names) - len(pointers) - len(self.constants))
        settings = self.constants | self._options_for(vendor)
        with torch.cuda.device(device.index if device.type == "cuda" else -1), triton_cache.guarded():
            compiled = self.function.run(*pointers, *numbers, **settings, grid=(1,), warmup=True)
            # Triton 3.6 also compiles a C function for each signature.
            triton.runtime.driver.active.launcher_cls(compiled.src, compiled.metadata)

    def by_address(self, device: torch.device, *dtypes: torch.dtype | None, soon: bool = False) -> Callable[..., None]:
        """A cheaper `launch(programs, stream, *addresses, *numbers)`, for pointers of these dtypes.

        The stream comes from `stream_of`. The caller keeps the tensors alive until the launch. A kernel that is
        needed `soon` compiles together with others.
        """
        # The other vendors' compilers are not known to bear threads.
        if soon and not _THROUGH_JIT and (vendor := target_of(device).vendor).compiler == "cuda":
            # Python 3.11 may fail to parse on two threads at once, and Triton would keep a half-made hash.
            _ = self.function.cache_key
            expected.add(functools.partial(self._compile, device, dtypes, vendor))
        key, trailing = (device.index, *dtypes), self._trailing
        run: Any = None
        settings: tuple[Any, ...] = ()

        def launch(programs: int, stream: int | None, *arguments: Any) -> None:
            nonlocal run, settings
            if run is not None and stream is not None:
                run(programs, 1, 1, stream, *settings, *arguments, *trailing)
            else:
                pointers = tuple(
                    dtype and _pointer(at, dtype, device) for dtype, at in zip(dtypes, arguments, strict=False)
                )
                self(programs, pointers, *arguments[len(dtypes) :])
                if key in self._compiled:
                    settings = self._compiled[key][1]
                    run = self._compiled[key][0]

        return launch


def stream_of(device_index: int | None) -> int | None:
    """The current stream, or None if a launch there takes the long way."""
    if device_index is None or ASCEND or device_index != torch._C._cuda_getDevice():
        return None
    return torch._C._cuda_getCurrentRawStream(device_index)


def _pointer(address: int, dtype: torch.dtype, device: torch.device) -> Tensor | Address:
    """A tensor that starts at an address, which is all that Triton takes from one."""
    if ASCEND:  # Its tensors need storage of their own kind.
        return Address(address, dtype, device)
    tensor = torch.empty(0, dtype=dtype, device=device)
    if address:
        tensor.set_(torch._C._construct_storage_from_data_pointer(address, device, dtype.itemsize))
    return tensor


def _check_size(programs: int, vendor: Vendor, warps: int) -> None:
    if vendor.most_threads and (threads := programs * warps * vendor.lanes) > vendor.most_threads:
        raise ValueError(f"this layer needs a launch of {threads} threads, and the GPU takes {vendor.most_threads}")


def _entry(compiled: Any, device: torch.device) -> tuple[Callable[..., None], tuple[Any, ...]]:
    """What launches a compiled kernel, and its arguments between the stream and the kernel's own."""
    run, metadata_and_hooks = compiled.run, (compiled.packed_metadata, None, None, None)
    # The C function beneath has another signature in each release and for each vendor.
    if _VERSION == (3, 6) and torch.version.hip is None and not (run.global_scratch_size or run.profile_scratch_size):
        options = (run.launch_cooperative_grid, run.launch_pdl, None, None)
        return run.launch, (compiled.function, *options, *metadata_and_hooks)
    vendor, warps = target_of(device).vendor, compiled.metadata.num_warps

    def run_within_limit(programs: int, *arguments: Any) -> None:
        _check_size(programs, vendor, warps)
        run(programs, *arguments)

    return run_within_limit if vendor.most_threads else run, (compiled.function, *metadata_and_hooks)
