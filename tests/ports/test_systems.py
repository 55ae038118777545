"""The CPU kernels for Windows and macOS, cross-compiled. Those for Windows run under Wine."""

import os
import subprocess
from pathlib import Path

import pytest
import torch
import ziglang

from spconv_gs.backends.cpu import targets
from spconv_gs.backends.jit import build, host

SOURCES = build.sources_of("cpu")
CHECK = Path(__file__).parents[1] / "backends/native_check.cpp"
MINGW = ["x86_64-w64-mingw32-g++-posix"]
ZIG = [str(Path(ziglang.__file__).with_name("zig")), "c++", "-mcpu=baseline"]


def built(compiler, target, path):
    flags = [*targets.flags_of(target), *host.shared_flags(compiler)]
    subprocess.run([*compiler, *flags, *SOURCES.glob("*.cpp"), "-o", path], check=True)
    return path


@pytest.mark.skipif(torch.backends.cpu.get_cpu_capability() not in ("AVX2", "AVX512"), reason="needs AVX2")
@pytest.mark.parametrize("compiler", [MINGW, [*ZIG, "-target", "x86_64-windows-gnu"]], ids=["mingw", "zig"])
def test_a_dll_gives_right_results_with_no_other_beside_it(compiler, tmp_path, monkeypatch):
    monkeypatch.setattr(host, "WINDOWS", True)
    library, program = built(compiler, "avx2", tmp_path / "kernels.dll"), tmp_path / "check.exe"
    subprocess.run([*MINGW, "-std=c++17", "-static", f"-I{SOURCES}", CHECK, library, "-o", program], check=True)
    environment = os.environ | {"WINEPREFIX": str(tmp_path.parent / "wine"), "WINEDEBUG": "-all"}
    done = subprocess.run(["wine", program], env=environment, capture_output=True, text=True)
    assert done.stdout == "right with 8 lanes\n", done.stderr


@pytest.mark.parametrize("target", ["avx2", "avx512"])
def test_mingw_trusts_no_alignment_that_its_stack_lacks(target, tmp_path, monkeypatch):
    monkeypatch.setattr(host, "WINDOWS", True)
    command = ["x86_64-w64-mingw32-objdump", "-d", built(MINGW, target, tmp_path / "kernels.dll")]
    wide = [line for line in subprocess.check_output(command, text=True).splitlines() if "ymm" in line or "zmm" in line]
    assert wide and [line for line in wide if "vmovap" in line or "vmovdqa" in line] == []


def test_it_links_for_macos_on_arm(tmp_path):
    content = built([*ZIG, "-target", "aarch64-macos"], "neon", tmp_path / "kernels.dylib").read_bytes()
    assert content.startswith(bytes.fromhex("cffaedfe0c000001")) and b"_sg_conv" in content
