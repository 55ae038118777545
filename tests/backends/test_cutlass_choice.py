"""When the CUTLASS back end is chosen, and what is said when it cannot run. None of this needs a GPU or nvcc."""

import contextlib
import functools
import warnings

import pytest
import torch

import spconv_gs as sg
from hardware import nvidia_gpu
from spconv_gs import __main__ as command
from spconv_gs import backends
from spconv_gs.backends import registry
from spconv_gs.backends.cutlass import backend, libraries, toolchain
from spconv_gs.backends.jit.build import BuildError

GPU, HALF = torch.device("cuda", 0), torch.float16


@pytest.fixture
def installed(monkeypatch, tmp_path):
    """The extra, as far as its version, and a program in place of nvcc."""

    def install(cutlass=(4, 2, 0), release="13.0", compiles="exit 1"):
        header = tmp_path / "source/include/cutlass/version.h"
        header.parent.mkdir(parents=True, exist_ok=True)
        parts = zip(("MAJOR", "MINOR", "PATCH"), cutlass, strict=True)
        header.write_text("".join(f"#define CUTLASS_{part} {number}\n" for part, number in parts))
        monkeypatch.setattr(toolchain, "_folders_of", lambda name: [tmp_path] * (name == "cutlass_library"))
        nvcc = tmp_path / "nvcc"
        nvcc.write_text(f'#!/bin/sh\n[ "$1" = --version ] && echo "release {release}," && exit\n{compiles}\n')
        nvcc.chmod(0o755)
        monkeypatch.setenv("CUDACXX", str(nvcc))
        monkeypatch.setenv("SPCONV_GS_CACHE", str(tmp_path / "cache"))

    return install


@pytest.fixture
def gpu(monkeypatch):
    """Call it with a compute capability, for a GPU on which Triton runs."""
    # On a real GPU, other tests have loaded the real libraries.
    monkeypatch.setattr(libraries, "library", functools.cache(libraries.library.__wrapped__))
    monkeypatch.setattr(backend, "_faults", {})
    with contextlib.ExitStack() as stack:
        yield lambda major: stack.enter_context(nvidia_gpu(major))


@pytest.mark.parametrize(
    ("major", "dtype", "asked", "layers", "gemm"),
    [
        (9, HALF, "auto", "cutlass:fused", "cutlass"),
        (9, torch.float32, "auto", "cutlass:fused", "cutlass"),
        (9, torch.float64, "auto", "reference:per_offset", "reference"),
        (9, HALF, "auto:per_offset", "triton:per_offset", "cutlass"),
        (9, HALF, "triton", "triton:fused", "triton"),
        (8, HALF, "auto", "triton:fused", "cutlass"),
        (9, HALF, "cutlass", "cutlass:fused", "cutlass"),
        (9, torch.float32, "cutlass", "cutlass:fused", "cutlass"),
        (12, HALF, "cutlass", "cutlass:per_offset", "cutlass"),
    ],
)
def test_the_choice(gpu, installed, monkeypatch, major, dtype, asked, layers, gemm):
    gpu(major), installed()
    monkeypatch.setattr(libraries, "load_family", lambda *_: None)
    with sg.use_backend(*asked.split(":")):
        chosen = backends.choose(GPU, dtype)
        assert (f"{chosen.name}:{chosen.dataflow}", backends.for_gemm(GPU, dtype).name) == (layers, gemm)


def test_without_the_extra_triton_runs_and_asking_says_why(gpu, monkeypatch):
    gpu(9)
    monkeypatch.setattr(toolchain, "_folders_of", lambda name: [])
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        assert backends.choose(GPU, HALF).name == backends.for_gemm(GPU, HALF).name == "triton"
    for choose in (backends.choose, backends.for_gemm):
        with sg.use_backend("cutlass"), pytest.raises(RuntimeError, match="install the extra `cutlass`"):
            choose(GPU, HALF)


@pytest.mark.parametrize(
    ("fault", "message"),
    [
        ({"cutlass": (3, 8, 0)}, "needs CUTLASS 4.2 or later, and .* holds 3.8.0"),
        ({"release": "11.8"}, "needs nvcc 12.3 or later"),
        ({"compiles": "echo unsupported GNU version >&2; exit 1"}, "nvcc failed: unsupported GNU version"),
        ({"compiles": 'for last; do :; done; echo junk > "$last"'}, "cannot be loaded .* delete it"),
    ],
)
def test_a_broken_toolchain_warns_once_and_triton_runs(gpu, installed, fault, message):
    gpu(9), installed(**fault)
    with pytest.warns(
        UserWarning, match=f"uses Triton in place of its cutlass back end on cuda:0: .*{message}"
    ) as caught:
        assert {backends.for_gemm(GPU, HALF).name for _ in range(2)} == {"triton"}
    assert len(caught) == 1
    with pytest.raises(BuildError, match=message):
        libraries.library(libraries.FAMILIES["fused"][0], HALF, GPU)


def test_a_missing_nvcc_is_named(installed, monkeypatch):
    installed()
    monkeypatch.setenv("CUDACXX", "no-such-nvcc")
    with pytest.raises(BuildError, match="CUDACXX names 'no-such-nvcc', which was not found"):
        toolchain.find()
    monkeypatch.delenv("CUDACXX")
    monkeypatch.setattr("shutil.which", lambda name: None)
    with pytest.raises(BuildError, match="it needs nvcc"):
        toolchain.find()


@pytest.mark.parametrize(("device", "hip"), [("cpu", None), ("cuda", "7.0")])
def test_only_nvidia_gets_it(monkeypatch, device, hip):
    monkeypatch.setattr(torch.version, "hip", hip)
    with pytest.raises(registry.Unavailable, match="it runs on NVIDIA GPUs alone"):
        registry.load("cutlass", registry.Request(torch.device(device), HALF))


@pytest.mark.parametrize("architecture", ["sm_75", "hopper", "9"])
def test_the_build_command_refuses_an_unknown_architecture(installed, capsys, architecture):
    installed()
    assert command.main(["build", "--arch", architecture]) == 1
    assert "names no architecture from sm_80 on" in capsys.readouterr().err
