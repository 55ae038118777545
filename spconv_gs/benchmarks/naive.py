"""Builds naive_gemm.hip, and runs it as a dense product or as a sparse convolution, in fp32."""

import ctypes
import itertools
import os
import shutil
import subprocess
import tempfile
from pathlib import Path
from typing import NamedTuple

import torch
from torch import Tensor

from kernel_maps import KernelMap

SOURCE = Path(__file__).with_name("naive_gemm.hip")


class Pairs(NamedTuple):
    """Every offset's pairs, one offset after another. Without indices, each row is paired with itself."""

    gather: Tensor | None
    scatter: Tensor | None
    starts: list[int]

    @classmethod
    def of(cls, kernel_map: KernelMap) -> "Pairs":
        sources, targets = zip(*map(kernel_map.pairs, range(kernel_map.num_offsets)), strict=True)
        return cls(torch.cat(sources).int(), torch.cat(targets).int(), [0, *itertools.accumulate(map(len, sources))])


def compiler_for(architecture: str) -> list[str]:
    """The command for an architecture such as gfx90a or sm_90."""
    if architecture.startswith("gfx"):
        return ["hipcc", f"--offload-arch={architecture}", "-fPIC"]
    return ["nvcc", f"-arch={architecture}", "-x", "cu", "-Xcompiler", "-fPIC"]


def architecture() -> str:
    properties = torch.cuda.get_device_properties(torch.cuda.current_device())
    return properties.gcnArchName if torch.version.hip else f"sm_{properties.major}{properties.minor}"


def build(compiler: list[str], library: Path) -> None:
    if not shutil.which(compiler[0]):
        raise OSError(f"the baseline needs {compiler[0]} on the PATH")
    command = [*compiler, "-O3", "-std=c++17", "-shared", str(SOURCE), "-o", str(library)]
    # Left to guess, hipcc hands the job to nvcc on a machine that has both.
    environment = os.environ | {"HIP_PLATFORM": "amd"}
    if (result := subprocess.run(command, capture_output=True, text=True, check=False, env=environment)).returncode:
        raise OSError(f"{compiler[0]} failed: {result.stderr.strip()}")


class NaiveConv:
    def __init__(self, compiler: list[str]) -> None:
        with tempfile.TemporaryDirectory() as folder:
            build(compiler, library := Path(folder, "naive_gemm.so"))
            self._run = ctypes.CDLL(str(library)).naive_conv
        self._run.argtypes = [*[ctypes.c_void_p] * 6, *[ctypes.c_int] * 3, ctypes.c_void_p]
        self._run.restype = ctypes.c_char_p

    def __call__(self, features: Tensor, weight: Tensor, pairs: Pairs) -> Tensor:
        """As many rows come out as go in. `weight` is [out, *kernel, in], and both are contiguous."""
        out, starts = features.new_zeros(len(features), len(weight)), torch.tensor(pairs.starts)
        tensors = (weight, features, pairs.gather, out, pairs.scatter, starts)
        addresses = [None if tensor is None else tensor.data_ptr() for tensor in tensors]
        stream = torch.cuda.current_stream().cuda_stream if features.is_cuda else None
        if error := self._run(*addresses, len(starts) - 1, len(weight), features.shape[1], stream):
            raise RuntimeError(f"the baseline could not be launched: {error.decode()}")
        return out
