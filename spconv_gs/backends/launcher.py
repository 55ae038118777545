"""Runs compiled kernels through NVIDIA's driver. It needs no compiler, and knows nothing of where they came from."""

import ctypes
import functools
import struct
import sys
import threading
from collections.abc import Callable
from ctypes import byref, c_char_p, c_int, c_void_p
from typing import Any, NamedTuple

import torch

from spconv_gs._torch import current_stream

# From cuda.h.
_DEVICE_MOST_SHARED, _FUNCTION_STATIC_SHARED, _FUNCTION_MOST_DYNAMIC_SHARED = 97, 1, 8
_PREFER_SHARED, _CAPTURE_RELAXED = 1, 2
_SHARED_BY_DEFAULT = 48 * 1024
# A CUlaunchConfig: the grid's first size, six more sizes, the stream, and no attributes.
_SIZES, _CONFIG = struct.Struct("6I"), "i24sP16x"
# The driver takes as many parameters as the kernel has, and Triton adds some for scratch memory.
_NULL_POINTERS = 8

ABSENT = "?"


class Binary(NamedTuple):
    """A kernel's code, and how to launch it."""

    cubin: bytes
    name: str
    threads: int
    shared: int
    # A `struct` code for each argument. The kernel has a parameter for all but the `ABSENT`, and then null pointers.
    arguments: str


def launcher(binary: Callable[[], Binary], device: int) -> Callable[..., None]:
    """`launch(programs, stream, *arguments)`, which asks for the binary when it first runs.

    The device must be the current one, or else the stream None, which stands for that device's current stream.
    """
    # Another thread may run between the packing and the driver's reading, so each has a buffer of its own.
    thread = threading.local()

    def launch(programs: int, stream: int | None, *arguments: Any) -> None:
        if stream is None:
            with torch.cuda.device(device):
                return launch(programs, current_stream(device), *arguments)
        if not programs:
            return
        try:
            pack, buffer, sizes, run, name = thread.state
        except AttributeError:
            pack = None
        if pack is None:
            pack, buffer, sizes, run, name = thread.state = _state(binary(), device)
        try:
            pack(buffer, 0, programs, sizes, stream, *arguments)
        except struct.error as error:
            raise ValueError(f"the kernel {name} cannot take {programs} programs on {arguments}: {error}") from None
        if run():
            # Another library may have taken the thread's context away. A launch that fails has run nothing.
            _enter_context(device, name)
            _check(run(), name, "cuLaunchKernelEx")

    return launch


def copier(target: int, device: int) -> Callable[[int, int, int], None]:
    """`copy(source, size, stream)` to the address `target`, within the current device."""
    function = _driver().cuMemcpyDtoDAsync_v2
    function.argtypes = [c_void_p, c_void_p, ctypes.c_size_t, c_void_p]

    def copy(source: int, size: int, stream: int) -> None:
        if function(target, source, size, stream):
            _enter_context(device, "copy")
            _check(function(target, source, size, stream), "copy", "cuMemcpyDtoDAsync")

    return copy


def _state(binary: Binary, device: int) -> tuple[Any, ...]:
    """One `pack` fills the configuration and the arguments, and `run` hands them over with nothing to convert."""
    _enter_context(device, binary.name)
    function, layout = _loaded(binary, device), _CONFIG + binary.arguments
    buffer = (ctypes.c_uint64 * (struct.calcsize(layout) // 8 + 2))()
    start = ctypes.addressof(buffer)
    places = [
        start + struct.calcsize(layout[: len(_CONFIG) + index + 1]) - struct.calcsize(code)
        for index, code in enumerate(binary.arguments)
        if code != ABSENT
    ]
    places += [start + ctypes.sizeof(buffer) - 8] * _NULL_POINTERS
    parameters = (c_void_p * len(places))(*places)
    handle = c_void_p.from_param(function)
    run = functools.partial(_driver().cuLaunchKernelEx, byref(buffer), handle, byref(parameters), None)
    sizes = _SIZES.pack(1, 1, binary.threads, 1, 1, binary.shared)
    return struct.Struct(layout).pack_into, buffer, sizes, run, binary.name


@functools.cache
def _loaded(binary: Binary, device: int) -> int | None:
    """The kernel's handle. Its module stays loaded, as a graph may hold it."""
    call = functools.partial(_call, binary.name)
    module, function, mode, most, static = c_void_p(), c_void_p(), c_int(_CAPTURE_RELAXED), c_int(), c_int()
    # Loading is not recorded, and must not end a capture on this thread or another.
    call("cuThreadExchangeStreamCaptureMode", byref(mode))
    try:
        call("cuModuleLoadData", byref(module), binary.cubin)
        call("cuModuleGetFunction", byref(function), module, binary.name.encode())
        call("cuFuncGetAttribute", byref(static), _FUNCTION_STATIC_SHARED, function)
        if (needed := binary.shared + static.value) > _SHARED_BY_DEFAULT:
            call("cuDeviceGetAttribute", byref(most), _DEVICE_MOST_SHARED, _handle_of(device, binary.name))
            if needed > most.value:
                lack = f"needs {needed} bytes of shared memory, and cuda:{device} has {most.value}"
                raise RuntimeError(f"the kernel {binary.name} {lack}")
            call("cuFuncSetCacheConfig", function, _PREFER_SHARED)
            call("cuFuncSetAttribute", function, _FUNCTION_MOST_DYNAMIC_SHARED, most.value - static.value)
    finally:
        call("cuThreadExchangeStreamCaptureMode", byref(mode))
    return function.value


def _enter_context(device: int, kernel: str) -> None:
    """A thread has none until torch first needs the driver there, which an allocation from its cache does not."""
    handle, current, context = _handle_of(device, kernel), c_int(), c_void_p()
    if _driver().cuCtxGetDevice(byref(current)) or current.value != handle:
        _call(kernel, "cuDevicePrimaryCtxRetain", byref(context), handle)
        _call(kernel, "cuCtxSetCurrent", context)


def _handle_of(device: int, kernel: str) -> int:
    _call(kernel, "cuDeviceGet", byref(handle := c_int()), device)
    return handle.value


def _call(kernel: str, function: str, *arguments: Any) -> None:
    _check(getattr(_driver(), function)(*arguments), kernel, function)


def _check(error: int, kernel: str, function: str) -> None:
    if error:
        _driver().cuGetErrorString(error, byref(text := c_char_p()))
        message = (text.value or b"unknown error").decode()
        raise RuntimeError(f"CUDA error {error} in {function} for the kernel {kernel}: {message}")


@functools.cache
def _driver() -> ctypes.CDLL:
    """Torch has started it, since there are tensors on a GPU. Calls release the GIL, as a launch may wait."""
    return ctypes.CDLL("nvcuda.dll" if sys.platform == "win32" else "libcuda.so.1")
