"""The kernels as Triton-Ascend lowers them, run on the CPU through the public layers, on tensors of type `npu`."""

import contextlib
import copy
import sys
from unittest import mock

import emulated_cann
import emulated_npu
import pytest
import torch
import triton
import triton.language as tl
import workloads
from triton.compiler.errors import MLIRCompilationError

import hardware_report
import spconv_gs as sg
from helpers import DEVICE, KINDS, assert_close, check_layer, cloud, make_layer, sparse
from oracle import cube
from spconv_gs import backends
from spconv_gs.backends.ascend import backend as ascend
from spconv_gs.backends.jit.formulations import readable
from spconv_gs.backends.jit.launch import Launcher, kernel
from spconv_gs.backends.jit.looped import MOST_RETRIES
from spconv_gs.backends.selfcheck import probes, verdicts


@pytest.fixture(params=["start", "end"])
def either_guard(request, monkeypatch):
    monkeypatch.setattr(emulated_npu, "guarded_side", request.param)


@pytest.fixture(params=backends.DATAFLOWS)
def dataflow(request):
    with sg.use_backend("triton", request.param):
        yield


@pytest.mark.filterwarnings("error:spconv_gs")
def test_npu_tensors_go_to_triton_ascend_with_autocast():
    layer, x = make_layer("SubMConv", 4, 16, cube(3)), sparse(cloud(40), 4)
    with torch.autocast("npu", torch.float16):
        y = layer(x).features
    y.sum().backward()
    assert (y.device.type, y.dtype, layer.weight.grad.dtype) == ("npu", torch.float16, torch.float32)
    assert backends.choose(DEVICE, torch.float16).name == "triton-ascend" and "torch_npu" not in sys.modules


@pytest.mark.parametrize("family", probes.FAMILIES)
def test_the_self_check_passes(family, either_guard, monkeypatch, tmp_path):
    monkeypatch.setattr(verdicts, "cache_folder", lambda: tmp_path)
    assert verdicts.fault_of(family, probes.Probe(ascend.Ascend(), DEVICE, torch.float16)) is None


def test_the_report_knows_the_npu():
    assert "an emulated NPU" in hardware_report.describe() and "triton" in hardware_report.describe()
    assert hardware_report.main(["--self-check"]) == 0


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("dtype", workloads.DTYPES, ids=str)
def test_layers_match_the_oracle(either_guard, dataflow, kind, dtype):
    check_layer(kind, cloud(150, duplicates=5), cube(3, 2, 1), (19, 40), dtype)


@pytest.mark.parametrize("rows", [1, 127, 128, 256])
@pytest.mark.parametrize(("channels", "groups"), [((32, 32), 1), ((40, 40), 2), ((40, 40), 40)], ids=str)
def test_tables_with_and_without_padding(either_guard, dataflow, rows, channels, groups):
    check_layer("SubMConv", cloud(rows), cube(3), channels, torch.float16, groups=groups)


def test_a_gather_from_no_rows(either_guard, dataflow):
    layer, pool = make_layer("Conv", 16, 16, cube(2, 2)), sg.nn.MaxPool3d(2)
    # The only voxel lies beyond the last whole window.
    x = sparse(torch.tensor([[0, 2, 2, 2]], device=DEVICE), 16, shape=3)
    (layer(x).features.sum() + pool(x).features.sum()).backward()
    assert x.features.grad.tolist() == [[0] * 16]


def test_a_result_can_be_edited_in_place(dataflow):
    x = sparse(cloud(20), 16)
    layer = make_layer("SubMConv", 16, 16, cube(3))
    got, want = (torch.autograd.grad(f(layer(x).features).sum(), x.features)[0] for f in (torch.relu_, torch.relu))
    assert torch.equal(got, want)


def results_of(model, x, dtype):
    model = copy.deepcopy(model).to(x.device, x.dtype)
    # Inference gets this batch's statistics, without which little of the input would reach the logits.
    for module in model.modules():
        module.momentum = 1.0
    (logits, *gradients), inferred = workloads.train(model, x, dtype), workloads.infer(model, x, dtype)
    return [each.detach().cpu().double() for each in (*inferred, logits, torch.cat([g.flatten() for g in gradients]))]


@pytest.mark.parametrize("network", [workloads.minkunet, workloads.other_layers])
@pytest.mark.parametrize(
    ("flow", "dtype", "side"),
    [("fused", torch.float16, "start"), ("fused", torch.float32, "end"), ("per_offset", torch.float32, "start")],
    ids=str,
)
def test_networks_train_and_infer(monkeypatch, network, flow, dtype, side):
    """No further from float64 than the reference is in the same precision, give or take."""
    monkeypatch.setattr(emulated_npu, "guarded_side", side)
    model, x = network(), workloads.scan(200)
    with sg.use_backend("triton", flow):
        found = results_of(model, x, dtype)
    with sg.use_backend("reference"):
        monkeypatch.setattr(sg, "optimize", lambda model: model)
        rounded, exact = (
            results_of(model, x.to("cpu"), dtype),
            results_of(model, x.to("cpu", torch.float64), torch.float64),
        )
    for got, baseline, want in zip(found, rounded, exact, strict=True):
        assert_close(got, want, 3 * (baseline - want).norm() / want.norm())


@kernel
def _take(source: tl.tensor, rows: tl.tensor, out: tl.tensor, CLAMPED: tl.constexpr) -> None:
    place, channel = tl.program_id(0) * 2 + tl.arange(0, 2)[:, None], tl.arange(0, 8)[None, :]
    row = tl.load(rows + place)
    at = source + (readable(row) if CLAMPED else row) * 8 + channel
    tl.store(out + place * 8 + channel, tl.load(at, row >= 0, 0.0))


def test_the_guards_catch_a_masked_gather(monkeypatch):
    monkeypatch.setattr(emulated_npu, "guarded_side", "start")
    pointers = torch.ones(1, 8).to(DEVICE), torch.tensor([0, -1]).int().to(DEVICE), torch.empty(2, 8, device=DEVICE)
    Launcher(_take, CLAMPED=True)(1, pointers)
    assert pointers[2].sum(1).tolist() == [8, 0]
    with pytest.raises(emulated_cann.OutOfBounds, match=r"_take touched a guard page, -\d+ bytes from source"):
        Launcher(_take, CLAMPED=False)(1, pointers)


@pytest.mark.parametrize(
    ("failure", "failures", "runs"),
    [("kill -KILL $$", MOST_RETRIES, MOST_RETRIES + 1), ("kill -KILL $$", 99, MOST_RETRIES + 1), ("exit 1", 99, 1)],
)
def test_only_a_crash_of_the_compiler_is_retried(monkeypatch, tmp_path, failure, failures, runs):
    stages, adapter, log = emulated_cann.compiler.add_stages.__globals__, tmp_path / "adapter", tmp_path / "log"
    real = stages["_get_triton_adapter_opt_path"]()
    adapter.write_text(f'#!/bin/sh\necho >> {log}\n[ $(wc -l < {log}) -gt {failures} ] || {failure}\n{real} "$@"')
    adapter.chmod(0o755)
    monkeypatch.setitem(stages, "_get_triton_adapter_opt_path", lambda: adapter)
    monkeypatch.setenv("TRITON_CACHE_DIR", str(tmp_path))
    source, rows, out = (
        torch.randn(2, 8).to(DEVICE),
        torch.tensor([1, 0]).int().to(DEVICE),
        torch.zeros(2, 8).to(DEVICE),
    )
    with pytest.raises(MLIRCompilationError) if failures >= runs else contextlib.nullcontext():
        Launcher(kernel(_take.fn), CLAMPED=True)(1, (source, rows, out))
    assert log.read_text() == "\n" * runs and torch.equal(out, source[rows]) == (failures < runs)


def test_more_programs_than_a_launch_holds():
    programs, source = 70_000, torch.randn(9, 8).to(DEVICE)
    rows, out = torch.randint(9, (2 * programs,)).int().to(DEVICE), torch.empty(2 * programs, 8, device=DEVICE)
    with pytest.raises(RuntimeError, match="less than 65536"):
        _take[(programs,)](source, rows, out, CLAMPED=True)
    Launcher(_take, CLAMPED=True)(programs, (source, rows, out))
    assert torch.equal(out, source[rows])


def test_limits_are_refused_with_the_cause(monkeypatch):
    with pytest.raises(ValueError, match="up to 8388608 weights for each offset, got 8392704"):
        make_layer("SubMConv", 4096, 2049, cube(1))(sparse(cloud(2), 4096))
    monkeypatch.setattr(ascend, "MOST_DIVIDED", 20)
    with pytest.raises(ValueError, match="on Ascend a layer takes up to 20 voxels, got 21"):
        sg.nn.MaxPool3d(2)(sparse(cloud(21), 4))


def test_without_cann_the_reference_runs(monkeypatch):
    monkeypatch.setattr(
        triton.runtime.driver.active, "get_current_target", mock.Mock(side_effect=OSError("no toolkit"))
    )
    with pytest.warns(UserWarning, match="reference back end on npu:1: Triton-Ascend cannot start .* needs CANN"):
        assert backends.choose(torch.device("npu:1"), torch.float16).name == "reference"
