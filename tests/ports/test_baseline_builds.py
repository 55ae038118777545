"""The naive GEMM's one source builds for both vendors."""

import shutil

import pytest

from spconv_gs.benchmarks import naive

needs_nvcc = pytest.mark.skipif(not shutil.which("nvcc"), reason="needs nvcc")


@pytest.mark.parametrize(
    ("architecture", "mark"),
    [("gfx90a", b"amdgcn-amd-amdhsa--gfx90a"), pytest.param("sm_90", b"-arch sm_90", marks=needs_nvcc)],
)
def test_it_builds(architecture, mark, tmp_path):
    naive.build(naive.compiler_for(architecture), library := tmp_path / "naive.so")
    assert all(part in library.read_bytes() for part in (mark, b"gather_gemm_scatter", b"naive_conv"))
