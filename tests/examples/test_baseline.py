"""The naive GEMM gives the right numbers: on the GPU if there is one, or else with its threads run in turn."""

from pathlib import Path

import numpy as np
import pytest
import torch

import kernel_maps
import oracle
from helpers import DEVICE, UNSPLIT_TOLERANCE, assert_close, cloud, needs_gpu
from spconv_gs.benchmarks import baseline as benchmark_baseline
from spconv_gs.benchmarks import naive

pytestmark = pytest.mark.skipif(DEVICE.type == "npu", reason="HIP does not run on an NPU")


@pytest.fixture(scope="module")
def baseline():
    on_cpu = ["g++", "-x", "c++", "-fPIC", f"-I{Path(__file__).with_name('hip_on_cpu')}"]
    return naive.NaiveConv(naive.compiler_for(naive.architecture()) if DEVICE.type == "cuda" else on_cpu)


@pytest.mark.parametrize("rows", [1, 70])
def test_it_matches_the_oracle(baseline, rows):
    coords, features, weight = cloud(rows), torch.randn(rows, 5), torch.randn(19, 3, 3, 3, 5)
    pairs = naive.Pairs.of(kernel_maps.build(coords, 3, submanifold=True))
    want = oracle.submanifold(coords, features.double(), weight.double(), oracle.cube(3))
    assert_close(baseline(features.to(DEVICE), weight.to(DEVICE), pairs), want, UNSPLIT_TOLERANCE[torch.float32])


def test_wrong_results_are_not_timed(baseline):
    assert min(benchmark_baseline.compare(baseline, cloud(70), 16, 1)) > 0

    def wrong_when_sparse(features, weight, pairs):
        return baseline(features, weight, pairs) * (1 if pairs.gather is None else 1.001)

    with pytest.raises(SystemExit, match="the tiled kernels and the baseline differ"):
        benchmark_baseline.compare(wrong_when_sparse, cloud(70), 16, 1)


def test_a_missing_compiler_is_named():
    with pytest.raises(OSError, match="needs no-such-hipcc on the PATH"):
        naive.NaiveConv(["no-such-hipcc"])


@needs_gpu
def test_the_benchmark(tmp_path, capsys):
    np.savez(tmp_path / "scan.npz", xyz=np.random.default_rng(0).uniform(0, [20, 20, 1], (3000, 3)))
    benchmark_baseline.main([str(tmp_path / "scan.npz"), "--channels", "32", "--runs", "1"])
    assert len(capsys.readouterr().out.splitlines()[3].split()) == 7
