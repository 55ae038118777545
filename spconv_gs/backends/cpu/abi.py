"""csrc/cpu/api.h, for ctypes, which releases the GIL for each call."""

import ctypes
import functools
import os
import sys
import warnings
import weakref
from collections.abc import Iterator
from ctypes import Structure, c_double, c_int64, c_void_p
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from kernel_maps.geometry import MAX_DIMENSIONS
from spconv_gs.backends.cpu import targets
from spconv_gs.backends.jit import build, host

ACTIVATIONS = (None, "relu", "leaky_relu", "gelu", "silu")


def _fields(kind: Any, names: str) -> list[tuple[str, Any]]:
    return [(name, kind) for name in names.split()]


class Pool(Structure):
    _fields_ = (*_fields(c_void_p, "parallel fork_call"), ("threads", c_int64))


class Coords(Structure):
    _fields_ = (("values", c_void_p), *_fields(c_int64, "rows axes wide"))


class Box(Structure):
    _fields_ = _fields(c_int64 * (MAX_DIMENSIONS + 1), "low extent")


class Window(Structure):
    _fields_ = (*_fields(c_int64 * MAX_DIMENSIONS, "size stride padding dilation"), ("toward_fine", c_int64))


class Pairs(Structure):
    _fields_ = (*_fields(c_void_p, "sources targets starts"), *_fields(c_int64, "offsets blocks rows"))


class Epilogue(Structure):
    _fields_ = (*_fields(c_void_p, "scale bias residual"), ("activation", c_int64), ("slope", c_double))


class Weight(Structure):
    _fields_ = (("values", c_void_p), ("strides", c_int64 * 3))


class Channels(Structure):
    _fields_ = _fields(c_int64, "groups in_channels out_channels")


@functools.cache
def _built(target: str) -> ctypes.CDLL | str:
    try:
        compiler = build.cxx_command()
        flags = [*targets.flags_of(target), *host.shared_flags(compiler)]
        library = build.library(f"cpu-{target}", build.sources_of("cpu"), compiler, flags)
    except build.CompilerError as error:
        return f"{error}\nFor another compiler, {host.HOW_TO_GET_A_COMPILER}"
    except build.BuildError as error:
        return str(error)
    library.sg_sites_count.restype = c_int64
    return library


def library() -> ctypes.CDLL | str:
    """The kernels, or why there are none."""
    return _built(targets.best())


def call(name: str, *arguments: Any) -> None:
    """Tensors go as pointers and must be contiguous."""
    if getattr(library(), name)(*map(_converted, arguments)):
        raise MemoryError(f"the cpu back end ran out of memory in {name}")


class Handle:
    """Owns what the function `maker` returns through its last argument."""

    def __init__(self, maker: str, destroyer: str, *arguments: Any) -> None:
        self.pointer = c_void_p()
        call(maker, *arguments, ctypes.byref(self.pointer))
        # Not at exit, when another thread may still be using it.
        weakref.finalize(self, getattr(library(), destroyer), self.pointer).atexit = False


def _converted(argument: Any) -> Any:
    if isinstance(argument, Tensor):
        return c_void_p(argument.data_ptr())
    if isinstance(argument, Structure):
        return ctypes.byref(argument)
    return c_int64(argument) if isinstance(argument, int) else argument


_FIRST_PROCESS = os.getpid()


def pool() -> Pool:
    # OpenMP's threads do not survive a fork, and it would wait for them for ever.
    threads = torch.get_num_threads() if os.getpid() == _FIRST_PROCESS else 1
    return Pool(*(_torch_openmp() if threads > 1 else (None, None)), threads)


@functools.cache
def _torch_openmp() -> tuple[int | None, int | None]:
    """The entries to the OpenMP runtime that torch itself uses: GNU's, and that of LLVM and Intel."""
    for library in _torch_libraries():
        parallel, fork_call = (_address(library, name) for name in ("GOMP_parallel", "__kmpc_fork_call"))
        if parallel or fork_call:
            return parallel, fork_call
    warnings.warn("this torch has no OpenMP pool to share, so spconv_gs runs on one CPU thread", stacklevel=2)
    return None, None


def _torch_libraries() -> Iterator[ctypes.CDLL]:
    """A name is also sought in the libraries that one depends on, except on Windows."""
    if sys.platform == "win32":
        is_loaded = ctypes.WinDLL("kernel32").GetModuleHandleW
        is_loaded.restype = c_void_p
        yield from (ctypes.CDLL(name) for name in ("libiomp5md.dll", "libomp.dll") if is_loaded(name))
    for path in (Path(torch.__file__).parent / "lib").glob("libtorch_cpu.*"):
        yield ctypes.CDLL(str(path))


def _address(library: ctypes.CDLL, name: str) -> int | None:
    try:
        return ctypes.cast(library[name], c_void_p).value
    except AttributeError:
        return None
