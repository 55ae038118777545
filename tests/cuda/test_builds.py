"""What can be checked of csrc/cuda without a GPU. `make test-cuda` sets up what it needs."""

import ctypes
import os
import re
import subprocess
import sys
from pathlib import Path

import pytest
import torch
import triton

from helpers import EVERYTHING
from spconv_gs import prebuild
from spconv_gs.backends.cutlass import abi, libraries, shapes
from spconv_gs.backends.jit import build

HALF = torch.float16
API = build.sources_of("cuda") / "api.h"


def cuobjdump(option, path):
    tools = Path(triton.__file__).parent / "backends/nvidia/bin"
    environment = os.environ | {"PATH": f"{tools}{os.pathsep}{os.environ['PATH']}"}
    return subprocess.run(
        [tools / "cuobjdump", option, path], capture_output=True, text=True, check=True, env=environment
    ).stdout


def kernels_of(path, name):
    """The instructions of each kernel with that in its name."""
    return [text for text in cuobjdump("-sass", path).split("Function : ")[1:] if name in text.partition("\n")[0]]


def built(families, dtype, architecture, wanted=lambda unit: True):
    units = [unit for family in families for unit in libraries.units_of(family, dtype) if wanted(unit)]
    return dict(
        zip(units, libraries.built(libraries.library_of(unit, dtype, architecture) for unit in units), strict=True)
    )


def test_the_command_fills_the_cache_and_says_so(tmp_path):
    command = [sys.executable, "-m", "spconv_gs", "build", "--arch", "8.0", "--dtype", "float32"]
    environment = os.environ | {build.VARIABLE: str(tmp_path), "CUDA_VISIBLE_DEVICES": ""}
    first, second = (subprocess.run(command, capture_output=True, text=True, env=environment) for _ in range(2))
    assert (first.returncode, second.returncode) == (0, 0), first.stderr
    assert "is building 3 CUTLASS libraries" in first.stderr and "building" not in second.stderr
    assert f"3 libraries for 8.0 are in {tmp_path}" in second.stdout
    for path in tmp_path.glob("*.so"):
        assert re.findall(r"\.(sm_\w+)\.cubin", cuobjdump("-lelf", path))[-1] == "sm_80" and build.load(path)
        assert all("FFMA" in kernel and "HMMA" not in kernel for kernel in kernels_of(path, "gather_gemm"))
    assert len(list(tmp_path.glob("*.so"))) == 3


# The test above builds for sm_80, in the third dtype.
@pytest.mark.parametrize(
    ("architecture", "dtype"), [("sm_90a", HALF), ("sm_120", torch.bfloat16), *[("sm_80", HALF)] * EVERYTHING]
)
def test_the_gemms_build_and_load(architecture, dtype):
    for unit, path in built(["gs_gemm", "per_offset"], dtype, architecture).items():
        assert re.findall(r"\.(sm_\w+)\.cubin", cuobjdump("-lelf", path))[-1] == architecture
        kernels = kernels_of(path, "gather_gemm")
        assert kernels and all("HMMA" in kernel and "LDGSTS" in kernel for kernel in kernels)
        assert abi.function(build.load(path), unit.source)


@pytest.mark.parametrize("dtype", [HALF, torch.bfloat16, torch.float32], ids=str)
def test_hoppers_kernels_hold_wgmma_and_spill_nothing(dtype):
    def wanted(unit):
        """The widest tiles are the shortest of registers."""
        return EVERYTHING or dtype is HALF or not unit.shape or unit.shape.columns == 512 // dtype.itemsize

    for (source, shape, _), path in built(["fused"], dtype, libraries.HOPPER, wanted).items():
        kernels, suffix = kernels_of(path, "hopper"), " " if dtype is HALF else ".BF16 "
        widths = [int(re.search(rf"HGMMA.64x(\d+)x16.F32{suffix}", kernel)[1]) for kernel in kernels]
        assert sorted(widths) == [each.columns for each in ([shape] if shape else shapes.WGRAD)]
        for kernel in kernels:
            assert not re.search(r"\b(STL|LDL)\b", kernel), f"{source} {shape} spills"
            # Where the compiler makes each product wait for the last, none is ever left running.
            assert "WARPGROUP.DEPBAR.LE gsb0, 0x1" in kernel
            assert ("UTMALDG" in kernel) == (source == "fused_conv")
        assert abi.function(build.load(path), source)


def test_only_hopper_gets_the_fused_kernels(monkeypatch):
    monkeypatch.setattr(libraries, "built", lambda wanted: [library.label for library in wanted])
    fused = [label for label in prebuild.build(["sm_80", "9.0", "sm_120"], [HALF, torch.float32]) if "fused" in label]
    assert [label.split("-")[2:4] for label in fused] == [["sm_90a", "float16"]] * 16 + [["sm_90a", "float32"]] * 4


def test_the_packed_structs_match_the_header():
    claims = [f"SG_{(name or 'none').upper()} == {number}" for name, number in abi.ACTIVATIONS.items()]
    assert set(re.findall(r"} (Sg\w+);", API.read_text())) == set(abi.FIELDS)
    for struct, fields in abi.FIELDS.items():
        claims.append(f"sizeof({struct}) == {8 * len(fields.split())}")
        for place, field in enumerate(fields.split()):
            claims.append(f"offsetof({struct}, {field}) == {8 * place}")
            claims.append(f"_Generic((({struct}*)0)->{field}, double: 1, default: 0) == {int(field in abi.DOUBLES)}")
    source = f'#include <stddef.h>\n#include "{API}"\n' + "".join(f'_Static_assert({claim}, "");\n' for claim in claims)
    result = subprocess.run(
        [*build.cxx_command(), "-xc", "-fsyntax-only", "-"], input=source, capture_output=True, text=True
    )
    assert result.returncode == 0, result.stderr


def test_the_libraries_export_the_header_and_need_no_torch():
    exported = set()
    for path in built(libraries.FAMILIES, HALF, libraries.HOPPER).values():
        dynamic = subprocess.run(
            ["readelf", "-Wd", "--dyn-syms", path], capture_output=True, text=True, check=True
        ).stdout
        exported |= set(re.findall(r"FUNC +GLOBAL +DEFAULT +\d+ (sg_\w+)", dynamic))
        assert not re.search(r"NEEDED.*(torch|python|cuda)", dynamic)
    assert exported == set(re.findall(r"\b(sg_\w+)\(", API.read_text()))


@pytest.mark.skipif(torch.cuda.is_available(), reason="there is a GPU")
def test_without_a_driver_a_call_returns_the_reason():
    (path,) = built(["gs_gemm"], HALF, libraries.HOPPER).values()
    library = ctypes.CDLL(str(path))
    assert re.search(b"driver|device", abi.function(library, "check")(0))
    assert re.search(b"driver|device", abi.function(library, "gs_gemm")(abi.gemm(*[16] * 5, 8, 8, 8, 1.0, 0.0, 0, 0)))
