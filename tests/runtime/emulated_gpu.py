"""Puts graph_driver.cpp in the place of NVIDIA's driver, for the rest of the process."""

import contextlib
import ctypes
import functools
import json
import struct
import sys
import tempfile
from pathlib import Path
from unittest import mock

import torch
import triton
from c_runtime import BUILDS, call
from exported_models import MOST, Exported

from compile_ahead import Launch, bound
from spconv_gs.backends.launcher import ABSENT
from spconv_gs.exporting import gpu

HERE = Path(__file__).parent
_folder = tempfile.TemporaryDirectory()
_Kernel = ctypes.CFUNCTYPE(None, ctypes.c_char_p, ctypes.c_int, ctypes.c_void_p, ctypes.c_int)


@functools.cache
def driver_path():
    """It is built against the driver's own header, which comes with Triton."""
    path, source = BUILDS / "driver/libcuda.so.1", HERE / "graph_driver.cpp"
    if not path.exists() or path.stat().st_mtime < source.stat().st_mtime:
        path.parent.mkdir(parents=True, exist_ok=True)
        headers = Path(triton.__file__).parent / "backends/nvidia/include"
        call("g++", "-std=c++17", "-shared", "-fPIC", f"-I{headers}", f"-Wl,-soname,{path.name}", source, "-o", path)
    return path


@functools.cache
def driver():
    return ctypes.CDLL(str(driver_path()))


def variable(name):
    return ctypes.c_int.in_dll(driver(), name)


def describing():
    return mock.patch.object(gpu, "RECORDER", [sys.executable, str(HERE / "described_kernels.py")])


@functools.cache
def exported(name, dtype, max_voxels=MOST):
    """For sm_87. Tests share them, as each takes a process."""
    with describing():
        return Exported(name, Path(tempfile.mkdtemp(dir=_folder.name)), dtype, target="sm_87", max_voxels=max_voxels)


@functools.cache
def _interpreted(text):
    *fields, codes = json.loads(text.partition(b" ")[2])
    launcher, dtypes = bound(Launch(*fields))
    return launcher.by_tensors(torch.device("cpu"), dtypes), codes


def interpret(text, programs, parameters):
    (launch, codes), starts = _interpreted(text), iter(range(0, len(parameters), 8))
    launch(
        programs,
        None,
        *[None if code == ABSENT else struct.unpack_from(code, parameters, next(starts))[0] for code in codes],
    )


@contextlib.contextmanager
def running(architecture, kernel=interpret):
    """`kernel(text or name, programs, parameters)` gets every launch."""
    errors = []

    def run(text, programs, parameters, size):
        try:
            kernel(text, programs, ctypes.string_at(parameters, size))
        except Exception as error:  # ctypes would only print it.
            errors.append(error)

    callback, slot = _Kernel(run), ctypes.c_void_p.in_dll(driver(), "run_kernel")
    variable("architecture").value, slot.value = architecture, ctypes.cast(callback, ctypes.c_void_p).value
    try:
        yield
    finally:
        slot.value = None
        if errors:
            raise errors[0]
