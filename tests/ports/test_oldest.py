"""The kernels as the oldest torch's Triton compiles them. It lies apart, as the suite needs a newer interpreter."""

import importlib.metadata
import os
import re
import subprocess
import sys

import pytest
from gpu_limits import faults_of, launches_for, products_for
from packaging.version import Version

from compile_ahead import compiling_environment, target_named
from helpers import EVERYTHING
from processes import ROOT
from spconv_gs.backends.jit import cache

FOLDER = os.environ["SPCONV_GS_TEST_TRITON"]
RELEASE = Version(next(iter(importlib.metadata.distributions(name="triton", path=[FOLDER]))).version).release[:2]


def one_of_each_form(launches):
    """Kernels that differ only in their sizes or activations take the same way through a compiler."""
    forms = {}
    for launch in launches:
        constants = dict(launch.constants)
        switches = [constants.get(name) for name in ("PRECISION", "PIECES", "TRANSPOSED", "TOWARD_FINE")]
        forms[(launch.name, launch.pointers[0] == "float32", bool(constants.get("TAIL")), *switches)] = launch
    return launches if EVERYTHING else {launch: launches[launch] for launch in forms.values()}


def test_every_kernel_compiles_for_ampere():
    launches = one_of_each_form(launches_for(target_named("sm_80", RELEASE)))
    sources = "".join(path.read_text() for path in (ROOT / "spconv_gs/backends").rglob("*.py"))
    assert {launch.name for launch in launches} == set(re.findall(r"^@kernel\ndef (\w+)", sources, re.MULTILINE))
    assert list(faults_of("sm_80", launches, FOLDER, RELEASE)) == []


@pytest.mark.parametrize("architecture", ["sm_75", "sm_90"])
def test_the_products_compile_for_other_matrix_units(architecture):
    products = one_of_each_form(products_for(target_named(architecture, RELEASE)))
    assert products and list(faults_of(architecture, products, FOLDER, RELEASE)) == []


def test_kernels_compile_into_our_cache_without_a_c_compiler(tmp_path):
    code = (
        "import torch, triton\n"
        "from spconv_gs.backends.gpu_shared.padding import _resizer\n"
        "from spconv_gs.backends.vendors import HOPPER, Target\n"
        "variants = [_resizer(3, n).variant(Target(HOPPER, 'sm_90', 1), (torch.half,) * 2) for n in (4, 8, 16)]\n"
        "[variant.expect() for variant in variants]\n"
        "print(triton.__version__, *{variant.binary().name for variant in variants})"
    )
    folders = {cache.VARIABLE: str(tmp_path / "ours"), "TRITON_CACHE_DIR": str(tmp_path / "tritons")}
    environment = compiling_environment(FOLDER) | folders | {"PATH": "", "CC": "absent"}
    version, name = subprocess.check_output([sys.executable, "-c", code], env=environment, text=True).split()
    assert (Version(version).release[:2], name) == (RELEASE, "_resize_lines")
    assert os.listdir(tmp_path) == ["ours"] and len(list(tmp_path.glob("ours/kernels/*.cubin"))) == 3
