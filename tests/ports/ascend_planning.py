"""Takes a kernel through Ascend's own compiler as far as it goes without CANN: to a plan of its on-chip memory."""

import math
import os
import re
import subprocess
import tempfile
import threading
from pathlib import Path
from typing import NamedTuple

import ascendnpuir
from triton._C.libtriton import ir
from triton.backends.compiler import GPUTarget
from triton.compiler import make_backend
from triton.compiler.errors import MLIRCompilationError

from spconv_gs.backends.jit.looped import retrying_crashes

TOOLS = Path(ascendnpuir.__file__).with_name("bin")
# The options that Triton-Ascend sets for each generation.
CHIPS = {
    "Ascend910B3": {},
    "Ascend950PR_9589": {
        "compile_on_910_95": True,
        "enable_select_analysis": True,
        "multibuffer": False,
        "enable_auto_bind_sub_block": False,
    },
}
# Python 3.11 cannot parse on two threads at once.
_PARSER = threading.Lock()
_SPACES = {"ub": "UB", "cbuf": "L1", "cc": "L0C"}


class MemoryPlan(NamedTuple):
    # The share of each on-chip space that it takes.
    peaks: dict
    uses_cube: bool


class Unplanned(AssertionError):
    pass


def lowered(source, chip):
    backend, context = make_backend(GPUTarget("npu", chip, 0)), ir.context()
    options, stages = backend.parse_options(CHIPS[chip]), {}
    ir.load_dialects(context)
    backend.add_stages(stages, options)
    with _PARSER:
        module = source.make_ir(options, backend.get_codegen_implementation(), backend.get_module_map(), context)
    metadata = dict(vars(options), target=backend.target)
    try:
        return stages["ttadapter"](stages["ttir"](module, metadata), metadata), options
    except subprocess.CalledProcessError as error:
        raise MLIRCompilationError("ttadapter", error.stderr.decode()[:1000]) from error


def plan(source, chip):
    try:
        linalg, options = retrying_crashes(lambda: lowered(source, chip))
    except MLIRCompilationError as error:
        raise Unplanned(f"{source.name} {source.constants}: {error}") from None
    flags = {
        "target": chip,
        "enable-auto-multi-buffer": options.multibuffer,
        "enable-auto-bind-sub-block": options.enable_auto_bind_sub_block,
        **dict.fromkeys(("enable-hfusion-compile", "enable-hivm-compile", "enable-triton-kernel-compile"), True),
    }
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "kernel.mlir").write_text(re.sub(r', mix_mode\s*=\s*"\w*"', "", linalg))
        command = [
            "timeout",
            "120",
            TOOLS / "bishengir-compile",
            "kernel.mlir",
            f"--save-temps={folder}",
            "-o",
            "kernel",
        ]
        command += [f"--{name}={value}" for name, value in flags.items()]
        environment = os.environ | {"PATH": f"{TOOLS}{os.pathsep}{os.environ['PATH']}"}
        result = subprocess.run(command, cwd=folder, env=environment, capture_output=True, text=True)
        # It always fails in the end, for want of CANN's `hivmc`.
        errors = [line for line in result.stderr.splitlines() if "error:" in line and "hivmc" not in line]
        planned = Path(folder, "module.hivm.opt.mlir")
        if errors or not planned.exists():
            raise Unplanned(
                f"{source.name} {source.constants} on {chip}: {errors or result.stderr[:500] or 'timed out'}"
            )
        return _read(planned.read_text())


def _read(hivm):
    limits = dict(re.findall(r'"(\w+)_SIZE", (\d+)', hivm))
    constants, peaks = {}, {}
    for line in hivm.splitlines():
        if constant := re.match(r"\s*(%\w+) = (?:arith.constant |llvm.mlir.constant\()(\d+) : i64", line):
            constants[constant[1]] = int(constant[2])
        elif buffer := re.search(r"pointer_cast\((.*?)\).*: memref<((?:\d+x)*)[a-z]+(\d+), .*<(ub|cbuf|cc)>", line):
            starts, shape, bits, space = buffer.groups()
            size = math.prod(map(int, re.findall(r"\d+", shape))) * int(bits)
            end = size + 8 * max(constants.get(start, 0) for start in starts.split(", "))
            peaks[space] = max(peaks.get(space, 0), end / int(limits[_SPACES[space]]))
    return MemoryPlan(peaks, bool(re.search("mmad|mma_tile", hivm)))
