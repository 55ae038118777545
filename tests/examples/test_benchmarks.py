"""The benchmarks run, count the right work, and refuse to time unequal results."""

import runpy

import numpy as np
import pytest
import torch

import spconv_gs as sg
from helpers import DEVICE, needs_gpu
from processes import ROOT
from spconv_gs.__main__ import main
from spconv_gs.benchmarks import dense as benchmark_dense
from spconv_gs.benchmarks import measure, peer
from spconv_gs.benchmarks import network as benchmark_network
from spconv_gs.benchmarks import sweep as benchmark_sweep


def test_the_dense_benchmark(tmp_path, capsys):
    main(["benchmark", "dense", "--size", "8", "--channels", "16", "--runs", "1", "--out", str(tmp_path / "plot.png")])
    rows = [line.split() for line in capsys.readouterr().out.splitlines() if " ms " in line]
    assert (rows[0][:2], rows[-1][:2]) == (["0.1%", "1"], ["100%", "512"])
    assert (tmp_path / "plot.png").read_bytes().startswith(b"\x89PNG")


@pytest.mark.parametrize(
    "name", ["segmentation", *(path.stem for path in sorted(ROOT.glob("examples/benchmark_*.py")))]
)
def test_each_script_is_a_command(name, monkeypatch, capsys):
    words = name.split("_")
    monkeypatch.setattr("sys.argv", [name, "--help"])
    with pytest.raises(SystemExit, match="0"):
        runpy.run_path(str(ROOT / f"examples/{name}.py"), run_name="__main__")
    of_script = capsys.readouterr().out
    with pytest.raises(SystemExit, match="0"):
        main([*words, "--help"])
    assert of_script == capsys.readouterr().out and of_script.startswith(f"usage: spconv-gs {' '.join(words)} [-h]")


def test_unequal_results_are_not_timed(monkeypatch):
    monkeypatch.setattr(sg.nn.SubMConv3d, "forward", lambda self, x: x)
    with pytest.raises(SystemExit, match="sparse and dense differ"):
        benchmark_dense.compare(8, 16, 50, 1)


def test_peak_memory_sees_a_temporary():
    assert measure.peak_mb(lambda: torch.ones(2**20, device=DEVICE).sum()) == pytest.approx(4, abs=0.1)


def test_work_counts_existing_pairs():
    x = sg.SparseTensor(torch.ones(3, 4), torch.tensor([[0, 0, 0, 0], [0, 0, 0, 1], [0, 5, 5, 5]]))
    work = benchmark_network.work_of(sg.nn.SubMConv3d(4, 8, 3), x, measure.Ceilings(1000, 1e30))
    assert work == (2 * 5 * 4 * 8, pytest.approx(320))


@pytest.fixture
def scan(tmp_path):
    np.savez(tmp_path / "scan.npz", xyz=np.random.default_rng(0).uniform(0, [20, 20, 1], (300, 3)))
    return str(tmp_path / "scan.npz")


def test_the_network_benchmark(scan, capsys):
    threads = torch.get_num_threads()
    benchmark_network.main([scan, "--channels", "16", "--variant", "14A", "--runs", "1"])
    torch.set_num_threads(threads)
    rows = [line for line in capsys.readouterr().out.splitlines() if ", forward" in line]
    assert len(rows) == (4 if DEVICE.type == "cpu" else 8) and len(rows[2].split()) == (10 if peer.INSTALLED else 8)


def test_a_scan_too_small_to_train_on_is_refused(scan):
    with pytest.raises(SystemExit, match="last level has one voxel"):
        benchmark_network.main([scan, "--voxel-size", "2"])


def test_the_sweep_marks_a_slow_pass_and_a_slow_width():
    assert list(benchmark_sweep.marks_of([100, 110, 130], [120, 120, 120])) == []
    assert list(benchmark_sweep.marks_of([100, 600, 200], [120, 700, 90])) == [
        "input gradient 6.0x the fastest pass",
        "weight gradient 2.2x the wider layer's",
    ]


@needs_gpu
def test_the_sweep(scan, capsys):
    benchmark_sweep.main([scan, "--channels", "16", "--only-widths", "--precisions", "fp32", "tf32"])
    assert capsys.readouterr().out.count("SubMConv3d(16, 16, 3, 1)") == 2 and not torch.backends.cuda.matmul.allow_tf32
