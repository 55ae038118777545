"""Builds csrc/runtime as a user would, and calls it through ctypes."""

import ctypes
import functools
import os
import re
import subprocess
from ctypes import POINTER, byref, c_char_p, c_int32, c_int64, c_size_t, c_void_p
from pathlib import Path

import torch
from filelock import FileLock

ROOT = Path(__file__).parents[2]
BUILDS = Path(os.environ.get("SPCONV_GS_TEST_BUILDS", ROOT / "build/runtime"))
HEADER = (ROOT / "csrc/runtime/include/spconv_gs.h").read_text()
STATUSES = re.findall(r"SG_(\w+) = \d+", HEADER[: HEADER.index("} sg_status")])
DTYPES = (torch.int32, torch.float32, torch.float16, torch.bfloat16)


def call(*command, **options):
    done = subprocess.run(list(map(str, command)), capture_output=True, text=True, errors="replace", **options)
    assert done.returncode == 0, (done.stdout + done.stderr)[-6000:]
    return done.stdout


@functools.cache
def installed(name, *settings):
    """The prefix of one build."""
    folder, prefix = BUILDS / name, BUILDS / f"{name}-installed"
    folder.mkdir(parents=True, exist_ok=True)
    # The workers of one test run share the folder.
    with FileLock(folder / "build.lock"):
        call("cmake", "-S", ROOT / "csrc/runtime", "-B", folder, f"-DCMAKE_INSTALL_PREFIX={prefix}", *settings)
        call("cmake", "--build", folder, "--parallel", min(os.cpu_count(), 8), "--target", "install")
    return prefix


class Tensor(ctypes.Structure):
    _fields_ = (
        ("name", c_char_p),
        *((name, c_int32) for name in ("dtype", "level", "dimensions")),
        ("shape", c_int64 * 8),
        ("bytes", c_size_t),
    )


class Description(ctypes.Structure):
    _fields_ = (
        *((name, c_int32) for name in ("architecture", "input_count", "output_count", "level_count")),
        *((name, POINTER(Tensor)) for name in ("inputs", "outputs")),
        ("capacities", POINTER(c_int64)),
    )


@functools.cache
def library():
    path = os.environ.get("SPCONV_GS_TEST_RUNTIME") or next(installed("native").glob("lib*/libspconv_gs_runtime.so"))
    loaded = ctypes.CDLL(str(path))
    loaded.sg_last_error.restype, loaded.sg_context_rows.restype = c_char_p, c_int64
    loaded.sg_plan_describe.restype = POINTER(Description)
    return loaded


class Failed(Exception):
    """Its text starts with the status."""


def check(status):
    if status:
        raise Failed(f"{STATUSES[status]}: {library().sg_last_error().decode()}")


class Plan:
    def __init__(self, source, device=0):
        self.handle = c_void_p()
        if isinstance(source, bytes):
            check(library().sg_plan_from_memory(source, c_size_t(len(source)), device, byref(self.handle)))
        else:
            check(library().sg_plan_load(bytes(source), device, byref(self.handle)))
        told = library().sg_plan_describe(self.handle).contents
        self.architecture, self.capacities = told.architecture, told.capacities[: told.level_count]
        self.inputs, self.outputs = (
            {each.name.decode(): (DTYPES[each.dtype], each.level, each.shape[: each.dimensions]) for each in tensors}
            for tensors in (told.inputs[: told.input_count], told.outputs[: told.output_count])
        )

    def __del__(self):
        library().sg_plan_free(self.handle)


class Context:
    def __init__(self, plan, threads=1, device="cpu"):
        """`device` is where its inputs and outputs lie."""
        self.handle, self._inputs, self._outputs, self._device = c_void_p(), plan.inputs, plan.outputs, device
        check(library().sg_context_create(plan.handle, threads, byref(self.handle)))
        self.buffers = {
            name: torch.full(shape, -7, dtype=dtype, device=device) for name, (dtype, _, shape) in plan.outputs.items()
        }
        self.addresses = pointers(self.buffers.values())

    def __call__(self, *inputs, stream=None):
        inputs = [each.to(self._device).contiguous() for each in inputs]
        assert [(each.dtype, [*each.shape[1:]]) for each in inputs] == [(d, s[1:]) for d, _, s in self._inputs.values()]
        check(
            library().sg_context_run(
                self.handle, c_int64(len(inputs[0])), pointers(inputs), self.addresses, c_void_p(stream)
            )
        )
        check(library().sg_context_wait(self.handle))
        return {
            name: self.buffers[name][: None if level < 0 else self.rows(level)].clone()
            for name, (_, level, _) in self._outputs.items()
        }

    def rows(self, level):
        return library().sg_context_rows(self.handle, level)

    def __del__(self):
        library().sg_context_free(self.handle)


def pointers(tensors):
    addresses = [None if tensor is None else tensor.data_ptr() for tensor in tensors]
    return (c_void_p * len(addresses))(*addresses)
