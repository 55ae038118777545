"""A first training step compiles the kernels of its backward pass together with those of its forward pass."""

import threading
import warnings
from types import SimpleNamespace

import pytest
import torch
import triton

import spconv_gs as sg
from compile_ahead import Launch, recording
from helpers import DEVICE, cloud, sparse
from spconv_gs.backends.jit import binaries, cache, expected
from spconv_gs.backends.jit.launch import Launcher

# They depend on the map alone, so a network has few.
OF_THE_MAP = {"_count_pairs", "_compact_pairs", "_divide_pairs"}


def loss_of(channels, activation, with_residual, autocast):
    layers = sg.nn.SubMConv2d(channels, channels, 3, bias=False), sg.nn.BatchNorm(channels), *activation
    dtype = torch.float32 if autocast else torch.float16
    block, x = sg.nn.FusedBlock(*layers).to(DEVICE, dtype), sparse(cloud(30, (9, 9)), channels, torch.float16)
    with sg.use_backend("triton"), torch.autocast(DEVICE.type, torch.float16, enabled=autocast):
        return block(x, x if with_residual else None).features.sum()


@pytest.fixture
def announced(monkeypatch):
    found, by_address = set(), Launcher.by_address

    def record(self, device, *dtypes, soon=False):
        if soon:
            found.add(Launch.of(self, [dtype and SimpleNamespace(dtype=dtype) for dtype in dtypes]))
        return by_address(self, device, *dtypes)

    monkeypatch.setattr(Launcher, "by_address", record)
    return found


@pytest.mark.parametrize("activation", [(), (sg.nn.ReLU(),), (sg.nn.GELU(),)], ids=str)
@pytest.mark.parametrize(("with_residual", "autocast"), [(False, False), (True, True)])
def test_the_forward_pass_announces_what_training_launches_and_no_more(announced, activation, with_residual, autocast):
    with recording() as launches:
        loss = loss_of(16, activation, with_residual, autocast)
        before, forward = set(announced), set(launches)
        loss.backward()
    assert {launch.name for launch in set(launches) - forward - before} == OF_THE_MAP
    assert before <= set(launches)


def test_inference_announces_nothing(announced):
    with recording() as launches, torch.no_grad():
        loss_of(16, (), True, False)
    assert launches and not announced


def test_jobs_run_side_by_side_and_leave_no_error_or_filter_behind(monkeypatch):
    monkeypatch.setattr("os.sched_getaffinity", lambda process: {0, 1})
    meeting, met, filters = threading.Barrier(2, timeout=60), [], list(warnings.filters)

    def job():
        met.append(meeting.wait())
        warnings.simplefilter("ignore")
        raise RuntimeError("it does not compile")

    expected.add(job)
    expected.compile_all(job), expected.compile_all(job)
    assert sorted(met) == [0, 1] and warnings.filters == filters


@pytest.mark.skipif(DEVICE.type != "cuda" or torch.version.hip is not None, reason="needs an NVIDIA GPU")
def test_a_backward_pass_finds_its_kernels_compiled(monkeypatch, tmp_path):
    compiled = []
    monkeypatch.setenv(cache.VARIABLE, str(tmp_path))
    monkeypatch.setattr(binaries, "_found", {})
    monkeypatch.setattr(triton.knobs.compilation, "listener", lambda src, **_: compiled.append(src.name))
    loss = loss_of(56, (sg.nn.SiLU(),), True, True)
    assert {"_partial_sums", "_add_shares", "row_gradients"} < set(compiled)
    compiled.clear()
    loss.backward()
    assert set(compiled) <= OF_THE_MAP
