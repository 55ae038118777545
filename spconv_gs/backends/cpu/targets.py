"""The instruction sets that the kernels are built for."""

import os
import platform

import torch

from spconv_gs.backends.jit import host

_COMMON = ["-std=c++17", "-O3", "-ffp-contract=fast", "-fno-math-errno", "-fno-trapping-math", "-fvisibility=hidden"]
_AVX2 = ["-mavx2", "-mfma", "-mpopcnt", "-mbmi"]
_FLAGS = {
    "avx512": [*_AVX2, "-mavx512f", "-mavx512vl", "-mavx512bw", "-mavx512dq", "-mprefer-vector-width=512"],
    "avx2": _AVX2,
    "neon": [],  # Every 64-bit Arm has it.
    "portable": [],
}


def best() -> str:
    """Torch has asked the processor already, and ATEN_CPU_CAPABILITY lowers its answer."""
    plain = "neon" if platform.machine().lower() in ("aarch64", "arm64") else "portable"
    return {"AVX512": "avx512", "AVX2": "avx2"}.get(torch.backends.cpu.get_cpu_capability(), plain)


def flags_of(target: str) -> list[str]:
    # A cached library must run on every machine that would choose the same one.
    extra = [flag for flag in host.words_of(os.environ.get("CXXFLAGS", "")) if not flag.startswith("-m")]
    return [*extra, *_COMMON, *_FLAGS[target]]
