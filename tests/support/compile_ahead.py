"""Records launches in the interpreter, and repeats them in another process for a GPU that need not be there."""

import contextlib
import importlib
import json
import os
import re
import struct
import subprocess
import sys
import tempfile
from pathlib import Path
from types import SimpleNamespace
from typing import NamedTuple
from unittest import mock

import torch
import triton
from triton.backends.compiler import GPUTarget

from hardware import pretending, unchecked
from spconv_gs.backends import vendors
from spconv_gs.backends.jit import launch as jit_launch
from spconv_gs.backends.jit import releases
from spconv_gs.backends.jit.launch import Launcher
from spconv_gs.backends.launcher import launcher as from_binary
from stand_in_driver import last_launch, standing_in

_CUOBJDUMP = Path(triton.__file__).parent / "backends/nvidia/bin/cuobjdump"


class Launch(NamedTuple):
    module: str
    name: str
    pointers: tuple
    constants: tuple
    options: tuple

    @classmethod
    def of(cls, launcher, pointers):
        types = tuple(None if pointer is None else str(pointer.dtype).removeprefix("torch.") for pointer in pointers)
        source = launcher.function.fn
        settings = (tuple(launcher.constants.items()), tuple(launcher.options.values()))
        return cls(source.__module__, source.__name__, types, *settings)


@contextlib.contextmanager
def recording():
    """Every distinct launch, with its programs and numbers. Only the kernels that find sites really run."""
    seen, launch, by_address = {}, Launcher.__call__, Launcher.by_address

    def record(self, programs, pointers, *numbers):
        if programs:
            seen[Launch.of(self, pointers)] = programs, numbers
        names = self.function.arg_names
        if self.function.fn.__name__ == "search":  # It would take most of the time, and no launch depends on a table.
            pointers[names.index("entries")].fill_(-1)
        elif self.function.fn.__module__.endswith(("hash_kernels", "running_sums", "static_maps")):
            launch(self, programs, pointers, *numbers)
        elif self.function.fn.__name__ == "_count_pairs":
            pointers[names.index("counts")].zero_()  # Their running sum does run.
        elif "places" in names and pointers[names.index("places")] is not None:
            pointers[names.index("places")].zero_()  # Torch indexes with them.

    def by_tensors(self, device, *dtypes):
        by_address(self, device, *dtypes)
        return self.by_tensors(device, dtypes)

    with unchecked(), mock.patch.multiple(Launcher, __call__=record, by_address=by_tensors):
        yield seen


def target_named(architecture, release=releases.RELEASE):
    return vendors.Target(vendors.gpu_vendor(architecture), architecture, 100, release)


def compiling_environment(triton_folder=None):
    """For a process whose Triton compiles, and is the one in that folder."""
    environment = {name: value for name, value in os.environ.items() if name != "TRITON_INTERPRET"}
    return environment | {"PYTHONPATH": os.pathsep.join(filter(None, [triton_folder, *sys.path]))}


def compile_for(architecture, launches, triton_folder=None):
    """What each launch compiles to."""
    command, given = [sys.executable, __file__, architecture], json.dumps(list(launches.items()))
    environment = compiling_environment(triton_folder)
    result = subprocess.run(command, input=given, env=environment, capture_output=True, text=True)
    # Where a loop cannot be pipelined, an older Triton prints an error and goes on.
    assert result.returncode == 0 and "error:" not in result.stderr, result.stderr
    return dict(zip(launches, (SimpleNamespace(**facts) for facts in json.loads(result.stdout)), strict=True))


def _absent_driver(target):
    """For Triton's own way to launch. It loads anything and runs nothing."""
    name, vendor = target.architecture, target.vendor
    architecture = int(name[3:]) if vendor.compiler == "cuda" else name
    return SimpleNamespace(
        get_current_device=lambda: 0,
        get_current_stream=lambda device: 0,
        get_current_target=lambda: GPUTarget(vendor.compiler, architecture, vendor.lanes),
        launcher_cls=lambda source, metadata: lambda *arguments: None,
        utils=SimpleNamespace(
            load_binary=lambda *arguments: (0, 0, 0, 0, 1024),
            get_device_properties=lambda device: {"max_shared_mem": 2**30},
        ),
    )


def bound(launch):
    """Its launcher, and its pointers' dtypes."""
    function = getattr(importlib.import_module(launch.module), launch.name)
    constants = {name: tuple(value) if isinstance(value, list) else value for name, value in launch.constants}
    dtypes = tuple(kind and getattr(torch, kind) for kind in launch.pointers)
    return Launcher(function, *launch.options, **constants), dtypes


def through_jit(target, launcher, dtypes, programs, numbers):
    triton.runtime.driver.set_active(_absent_driver(target))
    return launcher.through_jit(programs, tuple(kind and torch.empty(1, dtype=kind) for kind in dtypes), *numbers)


def _on_nvidia(target, launcher, dtypes, programs, numbers):
    """The driver must get the bytes that the kernel's own parameter list asks for."""
    variant = launcher.variant(target, dtypes)
    compiled, addresses = variant.compiled(), [kind and (index + 1) << 40 for index, kind in enumerate(dtypes)]
    with standing_in():
        from_binary(lambda: variant.described(compiled), 0)(programs, 7, *addresses, *numbers)
    declared = re.findall(r"^\s*\.param \.(\w+)", compiled.asm["ptx"], re.MULTILINE)
    scratch = [0] * ((releases.RELEASE >= (3, 3)) + (releases.RELEASE >= (3, 5)))
    values = [*filter(None, addresses), *numbers, *scratch]
    # PTX may declare a float as 32 plain bits.
    codes = [
        "q" if kind.endswith("64") else "f" if isinstance(value, float) else "i"
        for kind, value in zip(declared, values, strict=True)
    ]
    assert last_launch().parameters == struct.pack("".join(codes), *values)
    assert last_launch().block[0] == int(re.search(r"\.(?:req|max)ntid (\d+)", compiled.asm["ptx"])[1])
    usage = re.findall(r"(?:STACK|LOCAL):(\d+)", _resources(compiled.asm["cubin"]))
    return _facts(compiled, compiled.asm["cubin"], compiled.asm["ptx"], usage, 32)


def _resources(cubin):
    with tempfile.NamedTemporaryFile(suffix=".cubin") as file:
        file.write(cubin)
        file.flush()
        return subprocess.check_output([_CUOBJDUMP, "-res-usage", file.name], text=True)


def _on_amd(*launch):
    compiled = through_jit(*launch)
    assembly = compiled.asm["amdgcn"]
    usage = re.findall(r"\.(?:vgpr_spill_count|private_segment_fixed_size):\s*(\d+)", assembly)
    lanes = int(re.search(r"\.wavefront_size:\s*(\d+)", assembly)[1])
    return _facts(compiled, compiled.asm["hsaco"], assembly, usage, lanes)


def _facts(compiled, binary, assembly, usage, lanes):
    assert binary.startswith(b"\x7fELF") and len(usage) == 2
    return {
        "shared": compiled.metadata.shared,
        "spilled": sum(map(int, usage)),
        "lanes": lanes,
        "matrix": sorted(set(re.findall(r"\b(?:v_mfma\w+|v_wmma\w+|w?g?mma\.\w+|tcgen05\.mma)", assembly))),
        "copies_ahead": "cp.async" in assembly,
        "narrow_offsets": "tt.pointer_range" in compiled.asm["ttir"],
    }


if __name__ == "__main__":
    with pretending(target := target_named(sys.argv[1])):
        if target.vendor.compiler == "hip":
            jit_launch.NVIDIA = False
        else:  # Any use of it fails.
            triton.runtime.driver.set_active(SimpleNamespace())
        facts_of = _on_nvidia if target.vendor.compiler == "cuda" else _on_amd
        given = json.load(sys.stdin)
        json.dump([facts_of(target, *bound(Launch(*fields)), *rest) for fields, rest in given], sys.stdout)
