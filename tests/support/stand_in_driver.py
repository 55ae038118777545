"""Puts stand_in_driver.cpp in the place of NVIDIA's driver."""

import contextlib
import ctypes
import functools
from pathlib import Path
from unittest import mock

import triton

from spconv_gs.backends import launcher
from spconv_gs.backends.jit import build


class Record(ctypes.Structure):
    _fields_ = (
        *((name, ctypes.c_int64 * 3) for name in ("grid", "block")),
        *((name, ctypes.c_int64) for name in ("shared", "stream", "device", "prefers_shared", "size")),
        ("bytes", ctypes.c_ubyte * 512),
    )

    @property
    def parameters(self):
        return bytes(self.bytes[: self.size])


@functools.cache
def library():
    """It is built against the driver's own header, which comes with Triton."""
    headers = Path(triton.__file__).parent / "backends/nvidia/include"
    flags = ["-std=c++17", "-shared", "-fPIC", f"-I{headers}"]
    source = Path(__file__).with_suffix(".cpp")
    driver = build.load(build.Library("driver", [source], build.cxx_command(), flags).built())
    driver.last_launch.restype = ctypes.POINTER(Record)
    return driver


def variable(name):
    return ctypes.c_int.in_dll(library(), name)


def last_launch():
    """Of this thread."""
    return library().last_launch().contents


@contextlib.contextmanager
def standing_in():
    # The real driver's handles must outlive this, and never meet these.
    loaded, driver = functools.cache(launcher._loaded.__wrapped__), library()
    with mock.patch.multiple(launcher, _driver=lambda: driver, _loaded=loaded):
        try:
            yield driver
        finally:
            driver.cuCtxSetCurrent(None)
            for name in ("loads", "launches", "failure", "capturing", "microseconds"):
                variable(name).value = 0
