"""Launching Triton kernels: on NVIDIA as binaries, by our own launcher, and elsewhere through Triton.

A kernel's parameters are its pointers, then its numbers, then its constants. Pointers are 16-byte aligned and
integers are never specialised, so the constants and the dtypes alone select the code: a new size compiles nothing.
"""

import contextlib
import dataclasses
import inspect
import operator
from collections.abc import Callable
from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from spconv_gs._torch import current_device, current_stream, storage_at
from spconv_gs.backends.jit import looped, releases, triton_cache
from spconv_gs.backends.jit.binaries import Variant
from spconv_gs.backends.launcher import launcher
from spconv_gs.backends.vendors import Target, Vendor, target_of

# Triton-Ascend takes the place of Triton, so a process has one or the other.
ASCEND = "ascend" in triton.backends.backends
if releases.RELEASE < ((3, 2) if ASCEND else (3, 0)):
    raise ImportError(f"the kernels need Triton 3.0 or Triton-Ascend 3.2, and this is {triton.__version__}")

INTERPRETED = releases.is_interpreted()
_THROUGH_JIT = INTERPRETED or ASCEND
NVIDIA = not _THROUGH_JIT and torch.version.hip is None
_Dtypes = tuple[torch.dtype | None, ...]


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

    def __init__(self, function: Any, warps: int = 4, stages: int = 1, registers: int = 0, /, **constants: Any) -> None:
        self.function = function
        self.constants = constants
        self.options = {"num_warps": warps, "num_stages": stages} | ({"maxnreg": registers} if registers else {})
        self._launches: dict[tuple[Any, ...], Callable[..., None]] = {}

    def __call__(self, programs: int, pointers: tuple[Any, ...], *numbers: float) -> None:
        if not programs:
            return
        if _THROUGH_JIT:
            self.through_jit(programs, pointers, *numbers)
            return
        key = (index := pointers[0].get_device(), *[None if each is None else each.dtype for each in pointers])
        launch = self._launches.get(key)
        if launch is None:
            _check_pointers(self.function, pointers)
            launch = self._launches[key] = self._on_gpu(pointers[0].device, key[1:])
        launch(programs, stream_of(index), *[None if each is None else each.data_ptr() for each in pointers], *numbers)

    def by_address(self, device: torch.device, *dtypes: torch.dtype | None) -> Callable[..., None]:
        """A cheaper `launch(programs, stream, *addresses, *numbers)`, for pointers of these dtypes.

        The stream comes from `stream_of`. The caller keeps the tensors alive until the launch.
        """
        if _THROUGH_JIT:
            return self.by_tensors(device, dtypes)
        return self._on_gpu(device, dtypes)

    def expect(self, device: torch.device, *dtypes: torch.dtype | None) -> None:
        """A launch with pointers of these dtypes will follow, so its kernel may compile together with others."""
        if NVIDIA:
            self.variant(target_of(device), dtypes).expect()

    def by_tensors(self, device: torch.device, dtypes: _Dtypes) -> Callable[..., None]:
        """What `by_address` gives where a launch needs tensors."""

        def launch(programs: int, stream: int | None, *arguments: Any) -> None:
            pointers = tuple(kind and _pointer(arguments[index], kind, device) for index, kind in enumerate(dtypes))
            self(programs, pointers, *arguments[len(dtypes) :])

        return launch

    def variant(self, target: Target, dtypes: _Dtypes) -> Variant:
        return Variant(self.function, dtypes, self.constants, self._options_for(target.vendor), target.architecture)

    def through_jit(self, programs: int, pointers: tuple[Any, ...], *numbers: float) -> Any:
        """Triton's own way, for ROCm, Ascend and the interpreter. On ROCm it returns the compiled kernel."""
        _check_pointers(self.function, pointers)
        if ASCEND:
            return looped.launch(self.function, programs, (*pointers, *numbers), self.constants)
        vendor = target_of(pointers[0].device).vendor
        options = self._options_for(vendor)
        if vendor.compiler == "hip" and not INTERPRETED:
            _check_size(programs, vendor, options["num_warps"])
            pointers = tuple(None if at is None else Address(at.data_ptr(), at.dtype, at.device) for at in pointers)
        with contextlib.nullcontext() if INTERPRETED else triton_cache.guarded():
            return self.function[(programs,)](*pointers, *numbers, **self.constants, **options)

    def _options_for(self, vendor: Vendor) -> dict[str, int]:
        if vendor.registers and "BN" in self.constants:  # The kernels over tiles of features.
            return {"maxnreg": vendor.registers} | self.options
        return self.options

    def _on_gpu(self, device: torch.device, dtypes: _Dtypes) -> Callable[..., None]:
        target = target_of(device)
        if NVIDIA:
            return launcher(self.variant(target, dtypes).binary, device.index)
        trailing = [self.constants[name] for name in self.function.arg_names[-len(self.constants) :]]
        compiled: Any = None

        def on_rocm(programs: int, stream: int | None, *arguments: Any) -> None:
            nonlocal compiled
            if compiled is not None and stream is not None:
                _check_size(programs, target.vendor, self.options["num_warps"])
                settings = (compiled.function, compiled.packed_metadata, None, None, None)
                compiled.run(programs, 1, 1, stream, *settings, *arguments, *trailing)
            elif programs:
                pointers = tuple(kind and Address(arguments[index], kind, device) for index, kind in enumerate(dtypes))
                with torch.cuda.device(device):
                    compiled = self.through_jit(programs, pointers, *arguments[len(dtypes) :])

        return on_rocm


def stream_of(device_index: int | None) -> int | None:
    """The current stream, or None if a launch there takes the long way."""
    if device_index is None or ASCEND or device_index != current_device():
        return None
    return current_stream(device_index)


def _check_pointers(function: Any, pointers: tuple[Any, ...]) -> None:
    for name, pointer in zip(function.arg_names, pointers, strict=False):
        if pointer is not None and (pointer.data_ptr() % 16 or pointer.device != pointers[0].device):
            raise ValueError(f"`{name}` of {function.__name__} must be 16-byte aligned, and on {pointers[0].device}")


def _pointer(address: int, dtype: torch.dtype, device: torch.device) -> Tensor | Address:
    """A tensor that starts at an address, which is all that Triton takes from one."""
    if ASCEND:  # Its tensors need storage of their own kind.
        return Address(address, dtype, device)
    tensor = torch.empty(0, dtype=dtype, device=device)
    if operator.index(address):  # As on a GPU, only an absent pointer may be None.
        tensor.set_(storage_at(address, device, dtype.itemsize))
    return tensor


def _check_size(programs: int, vendor: Vendor, warps: int) -> None:
    if vendor.most_threads and (threads := programs * warps * vendor.lanes) > vendor.most_threads:
        raise ValueError(f"this layer needs a launch of {threads} threads, and the GPU takes {vendor.most_threads}")
