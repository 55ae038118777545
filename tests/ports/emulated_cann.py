"""Stands in for CANN beneath Triton-Ascend, whose own launch path and lowering run unchanged.

The last stage builds the lowered IR for this CPU instead of for an NPU. Programs run one after another.
"""

import ctypes
import functools
import re
import subprocess
import tempfile
import types
from pathlib import Path

import emulated_npu  # noqa: F401
import triton
from triton.backends.compiler import GPUTarget

# Fewer than most launches have programs, so that each core takes several.
CORES = 3
LLVM = 19
_PASSES = (
    "convert-elementwise-to-linalg",
    "linalg-fuse-elementwise-ops",
    "empty-tensor-to-alloc-tensor",
    "one-shot-bufferize=allow-return-allocs-from-loops",
    "convert-linalg-to-loops",
    "buffer-deallocation-pipeline",
    "convert-bufferization-to-memref",
    "expand-strided-metadata",
    "lower-affine",
    "convert-scf-to-cf",
    "arith-expand=include-bf16",
    "convert-math-to-libm",
    "convert-math-to-llvm",
    "finalize-memref-to-llvm=use-generic-functions",
    "convert-to-llvm",
    "reconcile-unrealized-casts",
)
# The one function that the kernels take from CANN's library: a running sum of int32, from its name, input and size.
_CUMSUM_CALL = r"%(\w+) = (?:func\.)?call @triton_cumsum\w*\((%\w+), %c0_i32, %false\) : \(tensor<(\d+)xi32>.*"
_CUMSUM = r"""
%first\1 = arith.constant 0 : index
%step\1 = arith.constant 1 : index
%size\1 = arith.constant \3 : index
%\1, %total\1 = scf.for %at = %first\1 to %size\1 step %step\1 iter_args(%sums = \2, %sum = %c0_i32)
    -> (tensor<\3xi32>, i32) {
  %item = tensor.extract %sums[%at] : tensor<\3xi32>
  %next = arith.addi %sum, %item : i32
  %updated = tensor.insert %next into %sums[%at] : tensor<\3xi32>
  scf.yield %updated, %next : tensor<\3xi32>, i32
}"""
_SCALARS = {"i32": ctypes.c_int32, "i64": ctypes.c_int64, "fp32": ctypes.c_float}

compiler = triton.backends.backends["ascend"].compiler
# The source of every kernel that has been loaded.
kernels = []


class OutOfBounds(AssertionError):
    pass


def _tool(name, *arguments, source=None):
    result = subprocess.run([f"{name}-{LLVM}", *arguments], input=source, capture_output=True, check=False)
    assert result.returncode == 0, result.stderr.decode()[:2000]
    return result.stdout


def _library(*arguments, source=None):
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "library.so")
        _tool("clang", "-O1", "-march=native", "-w", "-shared", "-fPIC", *arguments, "-lm", "-o", path, source=source)
        return path.read_bytes()


def _load(binary, mode=ctypes.RTLD_LOCAL):
    with tempfile.NamedTemporaryFile(suffix=".so") as file:
        file.write(binary)
        file.flush()
        return ctypes.CDLL(file.name, mode)


@functools.cache
def _runtime():
    runtime = _load(_library(Path(__file__).with_name("npu_runtime.c")), ctypes.RTLD_GLOBAL)
    runtime.touched_guard.restype = ctypes.c_void_p
    return runtime


def _build_for_cpu(linalg, metadata, options):
    linalg, _ = compiler.add_stages.__globals__["_parse_linalg_metadata"](linalg, metadata)
    # These are hints to the NPU's scheduler.
    linalg = re.sub(r"^\s*annotation\.mark .*\n", "", linalg, flags=re.MULTILINE)
    linalg = re.sub(r"^\s*func\.func private @triton_cumsum.*\n", "", linalg, flags=re.MULTILINE)
    linalg = re.sub(_CUMSUM_CALL, _CUMSUM, linalg)
    lowered = _tool("mlir-opt", *(f"--{name}" for name in _PASSES), source=linalg.encode())
    return _library("-x", "ir", "-", source=_tool("mlir-translate", "--mlir-to-llvmir", source=lowered))


def _load_binary(name, binary, shared, device):
    _runtime()
    library = _load(binary)
    return library, library[name.split()[0]], 0, 0


def _buffer(address):
    """A memref of one axis: two pointers, an offset, a size that nothing reads, and a stride."""
    return map(ctypes.c_int64, (address, address, 0, 0, 1))


class _Launcher:
    def __init__(self, source, metadata):
        self._name, self._signature, self._constants = source.name, source.signature, source.constants
        kernels.append(source)

    def __call__(self, x, y, z, stream, function, packed, launch_metadata, enter_hook, exit_hook, *values):
        # The first two are a lock and a workspace.
        arguments = [*_buffer(0), *_buffer(0)]
        for (name, kind), value in zip(self._signature.items(), values, strict=True):
            if name not in self._constants:
                arguments += _buffer(value.data_ptr()) if kind[0] == "*" else [_SCALARS[kind](value)]
        _runtime().watch_guards()
        for program in range(x):
            function(*arguments, *map(ctypes.c_int32, (x, y, z, program, 0, 0)))
        if address := _runtime().touched_guard():
            pointers = {n: v.data_ptr() for n, v in zip(self._signature, values, strict=True) if hasattr(v, "data_ptr")}
            name = min(pointers, key=lambda name: abs(pointers[name] - address))
            raise OutOfBounds(f"{self._name} touched a guard page, {address - pointers[name]} bytes from {name}")


compiler.add_stages.__globals__["linalg_to_bin_enable_npu_compile_A2_A3"] = _build_for_cpu
triton.runtime.driver.set_active(
    types.SimpleNamespace(
        get_current_device=lambda: 0,
        get_current_stream=lambda device: 0,
        get_current_target=lambda: GPUTarget("npu", "Ascend910B3", 0),
        launcher_cls=_Launcher,
        utils=types.SimpleNamespace(
            load_binary=_load_binary, get_device_properties=lambda device: {"max_shared_mem": 1, "num_aicore": CORES}
        ),
    )
)
