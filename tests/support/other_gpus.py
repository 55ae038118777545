"""Run a script, or `-m module`, on a Hopper GPU with the kernels of another NVIDIA GPU, such as sm_86."""

import contextlib
import os
import runpy
import subprocess
import sys
import tempfile
from pathlib import Path
from unittest import mock

import torch
import triton

from hardware import pretending
from spconv_gs import backends
from spconv_gs.backends import vendors
from spconv_gs.backends.jit.binaries import Variant

_PTXAS = Path(triton.__file__).parent / "backends/nvidia/bin/ptxas"


@contextlib.contextmanager
def acting_as(architecture, checked=True):
    """The kernels have that GPU's tiles and PTX, and as few of their programs share a processor as would there.

    Hopper lacks Blackwell's instructions, so those tiles get Ada's.
    """
    if torch.cuda.get_device_capability() != (9, 0):
        raise RuntimeError(f"only a GPU of compute capability 9.0 can act as {architecture}")
    vendor, own = vendors.gpu_vendor(architecture), vendors.target_of(torch.device("cuda", 0))
    target, found = own._replace(vendor=vendor, architecture=f"sm_{min(int(architecture[3:]), 89)}"), {}

    def binary(variant):
        if (name := variant._file_name()) not in found:
            found[name] = crowded(for_hopper(variant), vendor.shared)
        return found[name]

    with (
        pretending(target, proven=not checked),
        mock.patch.multiple(Variant, binary=binary, expect=lambda variant: None),
        mock.patch.dict(os.environ, {backends.VARIABLE: "triton"}),
    ):
        yield


def for_hopper(variant):
    compiled = variant.compiled()
    with tempfile.TemporaryDirectory() as folder:
        (source := Path(folder, "kernel.ptx")).write_text(compiled.asm["ptx"])
        subprocess.run([_PTXAS, "--gpu-name=sm_90", source, "-o", cubin := source.with_suffix(".cubin")], check=True)
        return variant.described(compiled)._replace(cubin=cubin.read_bytes())


def crowded(binary, shared):
    """It asks for so much shared memory that Hopper holds no more programs than a processor with `shared` bytes."""
    programs = shared // (binary.shared + vendors.SHARED_FOR_DRIVER)
    if not programs:
        raise RuntimeError(f"the kernel {binary.name} needs {binary.shared} bytes of shared memory, of {shared}")
    too_many = vendors.HOPPER.shared // (programs + 1) - vendors.SHARED_FOR_DRIVER
    return binary._replace(shared=max(binary.shared, too_many + 128))


if __name__ == "__main__":
    if len(sys.argv) < 3:
        sys.exit(__doc__)
    with acting_as(sys.argv[1]):
        is_module = sys.argv[2] == "-m"
        del sys.argv[: 2 + is_module]
        (runpy.run_module if is_module else runpy.run_path)(sys.argv[0], run_name="__main__")
