"""When a kernel is missing, those of the whole pass compile with it."""

import contextlib
import os
import threading
from types import SimpleNamespace

import pytest
import torch

import spconv_gs as sg
import spconv_gs.compat.minkowski as ME
import spconv_gs.compat.pytorch as spconv
from compile_ahead import Launch, recording
from helpers import DEVICE, cloud
from processes import finish
from spconv_gs import planning
from spconv_gs.backends.gpu_maps import map_history
from spconv_gs.backends.jit import binaries, cache, expected
from spconv_gs.backends.jit.launch import Launcher
from spconv_gs.backends.triton.backend import Triton
from spconv_gs.nn import upcoming

# Whether these run depends on the size of the cloud, or on how often a map is used.
PERHAPS = {"_sort_keys", "_merge_runs", "_arrange", "_schedule_by_weight", "_count_pairs"}


class Residual(sg.nn.FusedBlock):
    def forward(self, x):
        return super().forward(x, super().forward(x))


def native(features, coords):
    layers = [
        sg.nn.SubMConv2d(3, 16, 7, bias=False),
        sg.nn.FusedBlock(sg.nn.Conv2d(16, 24, 3, 2), sg.nn.BatchNorm(24)),
        Residual(sg.nn.SubMConv2d(24, 24, 3, taps="cross"), sg.nn.BatchNorm(24), sg.nn.ReLU()),
        sg.nn.SubMConv2d(24, 24, 2, groups=24),
        sg.nn.InverseConv2d(24, 10, 3, 2),
        sg.nn.FusedBlock(sg.nn.Linear(10, 16), sg.nn.BatchNorm(16)),
        sg.nn.ConvTranspose2d(16, 16, 2, 2, groups=2),
    ]
    return torch.nn.Sequential(*layers), lambda model: model(sg.SparseTensor(features, coords.long())).features


def for_spconv(features, coords):
    layers = [
        spconv.SubMConv2d(3, 16, 3),
        spconv.SparseConv2d(16, 8, 2, 2, bias=False, indice_key="down"),
        spconv.SubMConv2d(8, 40, 1),
        spconv.SparseInverseConv2d(40, 8, 2, indice_key="down"),
    ]
    x = spconv.SparseConvTensor(features, coords.int(), [10, 10], 9)
    return spconv.SparseSequential(*layers), lambda model: model(x).features


def for_minkowski(features, coords):
    layers = [
        ME.MinkowskiConvolution(3, 16, 3, bias=True, dimension=2),
        ME.MinkowskiConvolution(16, 8, 3, 2, dimension=2),
        ME.MinkowskiConvolutionTranspose(8, 16, 2, 2, dimension=2),
    ]
    return torch.nn.Sequential(*layers), lambda model: model(ME.SparseTensor(features, coords.int())).F


@contextlib.contextmanager
def compiling(monkeypatch):
    """The name of each kernel that a launch would wait for. In the end, little may have compiled in vain."""
    announced, waits = set(), []

    def expect(self, device, *dtypes):
        announced.add(Launch.of(self, [dtype and SimpleNamespace(dtype=dtype) for dtype in dtypes]))

    with recording() as launches, monkeypatch.context() as patch:
        record, compiled = Launcher.__call__, set()

        def launch(self, programs, pointers, *numbers):
            if programs and (missing := Launch.of(self, pointers)) not in compiled:
                waits.append(missing.name)
                upcoming.announce(DEVICE.type)
                compiled.update(announced, [missing])
            record(self, programs, pointers, *numbers)

        patch.setattr(map_history, "_predictions", {})
        patch.setattr(Launcher, "__call__", launch)
        patch.setattr(Launcher, "expect", expect)
        yield waits
    assert {each.name for each in announced - set(launches)} <= PERHAPS


@pytest.mark.parametrize("make", [native, for_spconv, for_minkowski])
@pytest.mark.parametrize("autocast", [False, True])
def test_a_pass_waits_once_for_all_its_kernels(monkeypatch, make, autocast):
    coords = cloud(30, (9, 9))
    model, call = make(torch.randn(len(coords), 3, device=DEVICE), coords)
    with compiling(monkeypatch) as waits, sg.use_backend("triton"):
        with torch.autocast(DEVICE.type, torch.float16, enabled=autocast):
            loss = call(model.to(DEVICE)).sum()
        # MinkowskiEngine's tensor is indexed before any layer is called.
        assert len(waits) == 1 + (make is for_minkowski), waits
        waits.clear()
        loss.backward()
        assert len(waits) == 1, waits


@pytest.mark.parametrize(("bias", "momentum"), [(False, 0.1), (True, 0.1), (False, None)])
def test_a_norm_that_takes_its_layers_sums_waits_no_second_time(monkeypatch, bias, momentum):
    def summing(self, problem, which, plain=Triton.kernel):
        def run(*operands, sums=None):
            if sums is not None:
                sums.append(torch.zeros(1, 2, problem.out_channels, device=DEVICE))
            return kernel.run(*operands)

        return (kernel := plain(self, problem, which))._replace(run=run, sums_columns=True)

    monkeypatch.setattr(Triton, "kernel", summing)
    monkeypatch.setattr(planning, "cache", {})
    block = sg.nn.FusedBlock(sg.nn.SubMConv2d(16, 16, 3, bias=bias), sg.nn.BatchNorm(16, momentum=momentum))
    coords = cloud(30, (9, 9))
    with compiling(monkeypatch) as waits, sg.use_backend("triton"):
        block.to(DEVICE)(sg.SparseTensor(torch.randn(len(coords), 16, device=DEVICE), coords))
    assert len(waits) == 1, waits


def test_a_layer_that_cannot_run_is_left_to_its_own_call(monkeypatch):
    class Model(torch.nn.Module):
        def forward(self, x):
            return self.used(x)

    model, coords = Model(), cloud(30, (9, 9))
    model.used, model.wide = (sg.nn.SubMConv2d(8, 8, 3).to(DEVICE) for _ in range(2))
    model.wide.in_channels = model.wide.out_channels = 2**20
    model.elsewhere = sg.nn.SubMConv2d(8, 24, 3, device="meta")
    torch.nn.utils.parametrizations.spectral_norm(model.wide).parametrizations.weight.forward = None
    with compiling(monkeypatch) as waits, sg.use_backend("triton"):
        model(sg.SparseTensor(torch.randn(len(coords), 8, device=DEVICE), coords))
    assert len(waits) == 1


@pytest.fixture
def two_processors(monkeypatch):
    monkeypatch.setattr(expected.host, "processors", lambda: 2)
    monkeypatch.setattr(expected, "_jobs", {})


def test_jobs_run_side_by_side_and_the_longest_first(two_processors):
    meeting, ran = threading.Barrier(2, timeout=60), []

    def job(seconds):
        ran.append(seconds)
        meeting.wait()
        raise RuntimeError("it does not compile")

    for seconds in (1, 4, 2, 3):
        expected.add(seconds, expected.Job(lambda _, seconds=seconds: job(seconds), seconds))
    expected.compile_all(), expected.compile_all()
    assert (sorted(ran[:2]), sorted(ran[2:])) == ([3, 4], [1, 2])


WORKERS = """
import subprocess, sys, torch
from spconv_gs.backends import vendors
from spconv_gs.backends.gpu_maps import merge_sort, running_sums
from spconv_gs.backends.jit import binaries, cache
from spconv_gs.backends.jit.launch import Launcher

sys.path.insert(0, sys.argv[1])
target, started, popen = vendors.Target(vendors.HOPPER, "sm_90", 132), [], subprocess.Popen
subprocess.Popen = lambda *given, **named: started.append(popen(*given, **named)) or started[-1]
broken = Launcher(running_sums._accumulate_lines, BLOCK=3).variant(target, (torch.int32,))
merge = merge_sort._merge.variant(target, (torch.int32,) * 4)
broken.expect(), running_sums._accumulate.variant(target, (torch.int32,)).expect()
from_worker = merge.binary()
assert started and all(each.args[0] == sys.executable and each.poll() is not None for each in started)
assert len(list(cache.cache_folder().glob("kernels/*.cubin"))) == 2
assert merge.described(merge.compiled()) == from_worker
try:
    broken.binary()
except Exception as error:
    print(error.__cause__ or error)
"""


def test_workers_need_no_torch_give_the_same_code_and_end(tmp_path):
    """Only this process has torch to import. A kernel that they cannot compile fails at its own launch."""
    (tmp_path / "torch.py").write_text("raise ImportError")
    caches = {cache.VARIABLE: str(tmp_path / "ours"), "TRITON_CACHE_DIR": str(tmp_path / "tritons")}
    assert "power of 2" in finish("-c", WORKERS, tmp_path, log=tmp_path / "log", TRITON_INTERPRET="0", **caches)


@pytest.mark.skipif(DEVICE.type != "cuda" or torch.version.hip is not None, reason="needs an NVIDIA GPU")
def test_a_first_call_gives_the_bits_of_the_next(monkeypatch, tmp_path):
    monkeypatch.setenv(cache.VARIABLE, str(tmp_path))
    monkeypatch.setattr(binaries, "_found", {})
    coords = cloud(150, (9, 9))
    model, call = for_spconv(torch.randn(len(coords), 3, device=DEVICE), coords)
    first, second = (call(model.to(DEVICE)) for _ in range(2))
    assert torch.equal(first, second) and len(os.listdir(tmp_path / "kernels")) > 10
