"""Records launches in the interpreter, and repeats them in another process for a GPU that need not be there."""

import contextlib
import importlib
import json
import os
import re
import subprocess
import sys
import tempfile
from types import SimpleNamespace
from typing import NamedTuple
from unittest import mock

import torch
import triton
from triton.backends.compiler import GPUTarget

from hardware import pretending, unchecked
from spconv_gs.backends import vendors
from spconv_gs.backends.jit.launch import Launcher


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
    seen, launch = {}, Launcher.__call__

    def record(self, programs, pointers, *numbers):
        if programs:
            seen[Launch.of(self, pointers)] = programs, numbers
        if self.function.fn.__module__.endswith(("hash_kernels", "static_maps")):
            launch(self, programs, pointers, *numbers)
        elif "places" in (names := self.function.arg_names) and pointers[names.index("places")] is not None:
            pointers[names.index("places")].zero_()  # Torch indexes with them.

    with unchecked(), mock.patch.object(Launcher, "__call__", record):
        yield seen


def target_named(architecture):
    return vendors.Target(vendors.gpu_vendor(architecture), architecture, 100)


def compile_for(architecture, launches):
    """What each launch compiles to."""
    environment = {name: value for name, value in os.environ.items() if name != "TRITON_INTERPRET"}
    command, given = [sys.executable, __file__, architecture], json.dumps(list(launches.items()))
    result = subprocess.run(command, input=given, env=environment, capture_output=True, text=True)
    assert result.returncode == 0, result.stderr
    return dict(zip(launches, (SimpleNamespace(**facts) for facts in json.loads(result.stdout)), strict=True))


def _absent_driver(target):
    """It loads anything and runs nothing."""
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


def _repeat(launch, programs, numbers):
    function = getattr(importlib.import_module(launch.module), launch.name)
    constants = {name: tuple(value) if isinstance(value, list) else value for name, value in launch.constants}
    pointers = tuple(kind and torch.empty(1, dtype=getattr(torch, kind)) for kind in launch.pointers)
    return Launcher(function, *launch.options, **constants).through_jit(programs, pointers, *numbers)


def _facts(compiled):
    if "hsaco" in compiled.asm:
        binary, assembly = compiled.asm["hsaco"], compiled.asm["amdgcn"]
        usage = re.findall(r"\.(?:vgpr_spill_count|private_segment_fixed_size):\s*(\d+)", assembly)
        lanes = int(re.search(r"\.wavefront_size:\s*(\d+)", assembly)[1])
    else:
        binary, assembly, lanes = compiled.asm["cubin"], compiled.asm["ptx"], 32
        with tempfile.NamedTemporaryFile(suffix=".cubin") as file:
            file.write(binary)
            file.flush()
            report = subprocess.check_output([triton.knobs.nvidia.cuobjdump.path, "-res-usage", file.name], text=True)
        usage = re.findall(r"(?:STACK|LOCAL):(\d+)", report)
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
        triton.runtime.driver.set_active(_absent_driver(target))
        json.dump([_facts(_repeat(Launch(*fields), *rest)) for fields, rest in json.load(sys.stdin)], sys.stdout)
