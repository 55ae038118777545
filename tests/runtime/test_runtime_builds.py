"""The library as a C++ project meets it: the example, the sanitizers, and a build for aarch64."""

import os
import re
import shutil
import sys

import emulated_gpu
import numpy as np
import pytest
import torch
from c_runtime import BUILDS, HEADER, ROOT, call, installed
from exported_models import CASES, Exported
from filelock import FileLock

from helpers import DEVICE, EVERYTHING, needs_gpu

EXAMPLE = ROOT / "examples/label_scan"
SANITIZERS = "-O0 -g1 -fsanitize=address,undefined -fno-sanitize-recover=all -D_GLIBCXX_ASSERTIONS"
QUICKLY = "-DCMAKE_BUILD_TYPE=None", "-DCMAKE_UNITY_BUILD=ON", "-DCMAKE_UNITY_BUILD_BATCH_SIZE=0"
FUZZED, RUNS = (200_000, 10_000) if EVERYTHING else (3000, 200)


def built_example(name, *settings):
    prefix, folder = installed(name, *settings), BUILDS / f"{name}-example"
    call("cmake", "-S", EXAMPLE, "-B", folder, f"-DCMAKE_PREFIX_PATH={prefix}", *settings)
    call("cmake", "--build", folder)
    return folder / "label_scan"


@pytest.fixture(scope="module")
def street(tmp_path_factory):
    """A folder with a model and a scan, and the scan's true labels."""
    from label_scan import export_unet

    folder = tmp_path_factory.mktemp("street")
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(sys, "argv", ["export_unet.py", str(folder / "unet.sg"), "--steps", "25"])
        export_unet.main()
    return folder, export_unet.street(1)[1].numpy()


def accuracy(street, *command):
    folder, truth = street
    call(*command, folder / "unet.sg", folder / "street.bin", folder / "street.label", env={})
    return (np.fromfile(folder / "street.label", np.uint32) == truth).mean()


def test_the_example_labels_a_scan(street):
    assert accuracy(street, built_example("native")) > 0.95


@pytest.mark.skipif(not shutil.which("qemu-aarch64"), reason="needs aarch64-linux-gnu-g++ and qemu-aarch64")
def test_the_example_on_aarch64(street):
    system = "-DCMAKE_SYSTEM_NAME=Linux", "-DCMAKE_SYSTEM_PROCESSOR=aarch64", *QUICKLY
    program = built_example("aarch64", *system, "-DCMAKE_CXX_COMPILER=aarch64-linux-gnu-g++")
    folder, truth = street
    # Unoptimized and emulated, so only the cars.
    np.fromfile(folder / "street.bin", np.float32)[-4 * 1200 :].tofile(folder / "cars.bin")
    for at, command in enumerate(
        ([built_example("native")], [shutil.which("qemu-aarch64"), "-L", "/usr/aarch64-linux-gnu", program])
    ):
        call(*command, folder / "unet.sg", folder / "cars.bin", folder / f"{at}.label")
    own, emulated = (np.fromfile(folder / f"{at}.label", np.uint32) for at in range(2))
    assert (own == emulated).mean() > 0.995 and (own == truth[-1200:]).mean() > 0.8


def test_the_library_exports_the_header_and_needs_only_the_system():
    prefix = installed("native")
    dynamic = call("readelf", "-Wd", "--dyn-syms", next(prefix.glob("lib*/libspconv_gs_runtime.so")))
    assert set(re.findall(r"DEFAULT +\d+ (\w+)", dynamic)) == set(re.findall(r"\b(sg_\w+)\(", HEADER))
    needed = re.findall(r"NEEDED.*\[(?:lib|)([\w+]+)", dynamic)
    assert "c" in needed and set(needed) <= {"c", "m", "dl", "pthread", "stdc++", "gcc_s", "ld"}
    call("gcc", "-std=c99", "-pedantic", "-Werror", "-fsyntax-only", "-xc", prefix / "include/spconv_gs.h")


def built_stress(prefix, *flags):
    (library,), program = prefix.glob("lib*/libspconv_gs_runtime.so"), prefix / "stress"
    flags = [*flags, f"-I{prefix}/include", "-pthread", f"-Wl,-rpath,{library.parent}"]
    with FileLock(prefix / "stress.lock"):
        call("g++", "-std=c++17", *flags, ROOT / "tests/runtime/stress.cpp", library, "-o", program)
    return program


@pytest.fixture(scope="module")
def stress():
    program = built_stress(installed("sanitized", f"-DCMAKE_CXX_FLAGS={SANITIZERS}", *QUICKLY), *SANITIZERS.split())
    # NVIDIA's driver maps memory where the sanitizer would keep a gap.
    options = "allocator_may_return_null=1:max_allocation_size_mb=256:quarantine_size_mb=16:protect_shadow_gap=0"
    return lambda *arguments, **variables: call(
        program, *arguments, env=os.environ | {"ASAN_OPTIONS": options} | variables
    )


def outcomes(printed):
    return {name: int(count) for name, count in map(str.split, printed.splitlines())}


def test_damaged_files_for_the_cpu(stress, tmp_path):
    paths = [Exported(name, tmp_path, target="cpu").path for name in CASES]
    found = outcomes(stress("fuzz", FUZZED, os.environ.get("SPCONV_GS_TEST_SEED", 0), *paths))
    assert min(found["refused"], found["failed"], found["ran"]) > FUZZED / 100, found


@pytest.mark.skipif(DEVICE.type == "cuda", reason="it needs a machine without NVIDIA's driver")
def test_damaged_files_for_a_gpu_and_no_driver(stress, tmp_path, street):
    path = emulated_gpu.exported("cropped points", torch.float16).path
    found = outcomes(stress("fuzz", FUZZED, 0, path, LD_LIBRARY_PATH=emulated_gpu.driver_path().parent))
    assert min(found["refused"], found["failed"]) > FUZZED / 100, found
    with pytest.raises(AssertionError, match="error: the file is for an NVIDIA GPU, and there is no driver"):
        call(built_example("native"), path, street[0] / "street.bin", tmp_path / "a.label")


@pytest.mark.parametrize("name", ["head", "cropped points"])
def test_memory_stays_flat(stress, name, tmp_path):
    path = Exported(name, tmp_path, target="cpu", max_voxels=[250, 400]).path
    sizes = list(map(int, stress("runs", RUNS, path).split()))
    # A context holds the maps of its latest cloud, which take up to 50 kB here.
    assert len(sizes) == 10 and max(sizes) - min(sizes) < 100_000


@needs_gpu
def test_many_runs_on_a_gpu(stress, tmp_path):
    """The host's memory is flat and clean, and NVIDIA's sanitizer finds no fault in the kernels."""
    checked = ["compute-sanitizer", "--error-exitcode=1", built_stress(installed("native"))]
    for name, dtype in (("head", torch.float16), ("cropped points", torch.float32)):
        path = Exported(name, tmp_path, dtype, max_voxels=[250, 400]).path
        sizes = list(map(int, stress("runs", RUNS, path).split()))
        assert len(sizes) == 10 and max(sizes) - min(sizes) < 100_000
        assert "ERROR SUMMARY: 0 errors" in call(*checked, "runs", 200, path)
