"""What is particular to the native CPU back end: instruction sets, threads and forks."""

import ctypes
import os
import platform
import re
import shutil
import subprocess
import sys
import threading
import time
from pathlib import Path

import pytest
import torch

import spconv_gs as sg
from epilogues import check_elementwise
from helpers import DEVICE, check_layer, cloud, make_layer, sparse
from oracle import cube
from spconv_gs import backends
from spconv_gs.backends.base import Activation, Epilogue
from spconv_gs.backends.cpu import abi, targets
from spconv_gs.backends.jit import build

pytestmark = pytest.mark.skipif(DEVICE.type != "cpu", reason="the helpers put tensors on the GPU")
X86 = {"avx512": 16, "avx2": 8, "portable": 4}
ONE_LAYER = (
    "import torch, spconv_gs as sg\n"
    "for dtype in (torch.float32, torch.bfloat16):\n"
    "    x = sg.SparseTensor(torch.ones(2, 1, dtype=dtype), torch.tensor([[0, 0], [0, 1]]))\n"
    "    print(sg.nn.SumPool1d(2)(x).features.item())"
)


@pytest.fixture
def threads():
    before = torch.get_num_threads()
    yield torch.set_num_threads
    torch.set_num_threads(before)


@pytest.fixture(params=X86)
def target(request, monkeypatch):
    if targets.best() not in list(X86)[: list(X86).index(request.param) + 1]:
        pytest.skip(f"this processor has no {request.param}")
    monkeypatch.setattr(targets, "best", lambda: request.param)
    return request.param


def step(rows=3000):
    torch.manual_seed(0)
    net = torch.nn.Sequential(
        make_layer("SubMConv", 5, 70, cube(3)),
        make_layer("Conv", 70, 24, cube(3, 2), groups=2),
        make_layer("SubMConv", 24, 24, cube(3), groups=24),
        sg.nn.MaxPool3d(2),
        sg.nn.Unpool3d(2),
    )
    for layer in net[:3]:
        layer.bias = None  # Its gradient is torch's own sum.
    x = sparse(cloud(rows, (20, 20, 20)), 5)
    y = net(x).features
    return [y.detach(), *torch.autograd.grad(y, [x.features, *net.parameters()], y.detach())]


def test_it_is_the_default_except_in_float64():
    assert [backends.choose(DEVICE, dtype).name for dtype in (torch.float32, torch.float64)] == ["cpu", "reference"]


def test_each_x86_path(target):
    assert abi.library().sg_lanes() == X86[target]
    for channels, groups in [((3, 4), 1), ((19, 33), 1), ((48, 96), 1), ((130, 70), 2), ((6, 6), 6)]:
        for kind in ("SubMConv", "Conv"):
            check_layer(kind, cloud(300, (20, 20)), cube(3, 2, ndim=2), channels, groups=groups)
    for channels in range(34):
        check_elementwise(130, channels, torch.float32, Activation("leaky_relu", 0.2))


@pytest.mark.parametrize("dataflow", ["fused", "per_offset"])
@pytest.mark.parametrize(
    ("in_channels", "out_channels", "groups"), [(32, 96, 1), (67, 101, 2), (130, 192, 1), (97, 259, 1)]
)
def test_skipping_zeros_changes_no_bit(target, dataflow, in_channels, out_channels, groups):
    """Rows that are half zeros skip them on their own, but not when they are few among full rows."""

    def results(rows):
        x = sg.SparseTensor(features[:rows].requires_grad_(), coords[:rows])
        with sg.use_backend(f"cpu:{dataflow}"):
            y = layer(x).features
            return y[:few], torch.autograd.grad(y, x.features, upstream[:rows])[0][:few]

    layer = make_layer("SubMConv", in_channels * groups, out_channels * groups, cube(3, ndim=2), groups=groups)
    scan = cloud(300, (20, 20), 1)
    few, coords = len(scan), torch.cat([scan + torch.tensor([batch, 0, 0], dtype=scan.dtype) for batch in range(6)])
    features, upstream = torch.randn(len(coords), in_channels * groups), torch.randn(len(coords), out_channels * groups)
    for values in (features, upstream):
        values[:few].relu_()
        values[0], values[1, -1], values[2, 0] = 0, torch.nan, torch.inf
    torch.testing.assert_close(results(few), results(len(coords)), rtol=0, atol=0, equal_nan=True)


@pytest.mark.parametrize("dataflow", ["fused", "per_offset"])
@pytest.mark.parametrize(("in_channels", "out_channels", "groups"), [(1, 5, 1), (19, 33, 1), (37, 101, 2)])
@pytest.mark.parametrize("layout", ["offsets, in, out", "in, out, offsets"])
def test_a_weight_is_read_where_it_lies(monkeypatch, layout, dataflow, in_channels, out_channels, groups):
    def results():
        with sg.use_backend("cpu", dataflow):
            y = layer(x).features
        return y, *torch.autograd.grad(y, [x.features, layer.weight], y.detach())

    def call(name, *arguments, call=abi.call):
        read.extend(each.values for each in arguments if isinstance(each, abi.Weight))
        call(name, *arguments)

    x = sparse(cloud(60, (40,)), in_channels * groups)
    layer = make_layer("SubMConv", in_channels * groups, out_channels * groups, cube(3, ndim=1), groups=groups)
    want, read, order = results(), [], [["out", "offsets", "in"].index(axis) for axis in layout.split(", ")]
    stored = layer.weight.detach().permute(order).clone(memory_format=torch.contiguous_format)
    layer.weight = torch.nn.Parameter(stored.movedim((0, 1, 2), order))
    monkeypatch.setattr(abi, "call", call)
    assert all(map(torch.equal, results(), want))
    assert in_channels == 1 or not layer.weight.is_contiguous()
    assert len(read) >= 2 and set(read) == {stored.data_ptr()}


@pytest.mark.parametrize("value", [torch.nan, torch.inf])
def test_zero_times_a_weight_that_is_not_finite_is_nan(target, value):
    x, layer = sparse(cloud(50, (9, 9)), 67), make_layer("SubMConv", 67, 100, cube(3, ndim=2), bias=False)
    with torch.no_grad():
        layer.weight[99, 1, 1, 66] = value
        y = layer(x.with_features(torch.zeros_like(x.features))).features
    assert y[:, 99].isnan().all() and not y[:, :99].any()


@pytest.mark.parametrize(
    ("name", "gate"), [("gelu", lambda x: torch.special.erfc(-x / 2**0.5) / 2), ("silu", torch.sigmoid)]
)
def test_gelu_and_silu_are_accurate_in_their_tails_too(target, name, gate):
    powers, ends = torch.logspace(-30, 38, 1000), torch.tensor([0, torch.inf, -torch.inf, torch.nan])
    x = torch.cat([torch.linspace(-100, 100, 40000), powers, -powers, ends]).view(-1, 4)
    got = backends.choose(DEVICE, x.dtype).plan_elementwise(x.dtype)(x, Epilogue(activation=Activation(name)))
    want = x.double() * gate(x.double())
    torch.testing.assert_close(got.double(), want, rtol=5e-6, atol=1e-32, equal_nan=True)
    torch.testing.assert_close(got.double()[x > -2], want[x > -2], rtol=6e-7, atol=0)


def test_neon_under_an_emulator(tmp_path):
    tools = ("aarch64-linux-gnu-g++", "qemu-aarch64")
    if not all(map(shutil.which, tools)):
        pytest.skip(f"needs {' and '.join(tools)}")
    folder, program = build.sources_of("cpu"), tmp_path / "check"
    sources = [Path(__file__).with_name("native_check.cpp"), *folder.glob("*.cpp")]
    subprocess.run([tools[0], *targets.flags_of("neon"), "-static", f"-I{folder}", *sources, "-o", program], check=True)
    assert subprocess.run([tools[1], program], capture_output=True, text=True).stdout == "right with 4 lanes\n"


def test_any_number_of_threads_gives_the_same_bits(threads):
    threads(1)
    want = step()
    for count in (2, 3, 7):
        threads(count)
        assert abi.pool().threads == count and (abi.pool().parallel or abi.pool().fork_call)
        assert all(map(torch.equal, step(), want))


@pytest.mark.skipif(platform.machine() != "x86_64", reason="elsewhere, further arguments are passed in another way")
def test_it_enters_intels_openmp_as_well(threads, monkeypatch):
    """As on Windows. The stand-in for __kmpc_fork_call runs a team of two in turn."""
    work, entered = ctypes.CFUNCTYPE(None, *[ctypes.c_void_p] * 3), set()

    @ctypes.CFUNCTYPE(None, ctypes.POINTER(ctypes.c_int32), ctypes.c_int32, work, ctypes.c_void_p)
    def fork_call(place, arguments, run, data):
        entered.add((place[1], arguments))
        run(None, None, data), run(None, None, data)

    threads(2)
    want = step()
    monkeypatch.setattr(abi, "_torch_openmp", lambda: (None, ctypes.cast(fork_call, ctypes.c_void_p).value))
    assert all(map(torch.equal, step(), want)) and entered == {(2, 1)}


@pytest.mark.skipif(sys.platform != "linux", reason="counts threads in /proc")
def test_it_starts_no_threads_of_its_own(threads):
    threads(3)
    torch.ones(2**22).sum()
    before = set(os.listdir("/proc/self/task"))
    step()
    assert set(os.listdir("/proc/self/task")) <= before


def test_other_python_threads_run_during_a_kernel(threads):
    threads(1)
    x, layer = sparse(cloud(4000, (16, 16, 16), 1), 256), make_layer("SubMConv", 256, 256, cube(3))
    layer(x)
    worker, ticks = threading.Thread(target=layer, args=(x,)), [time.perf_counter()]
    worker.start()
    while worker.is_alive():
        ticks.append(time.perf_counter())
    assert torch.tensor(ticks, dtype=torch.float64).diff().max() < (ticks[-1] - ticks[0]) / 2


@pytest.mark.filterwarnings("ignore:.*fork")
def test_forked_workers_run_it_after_the_pool_has_started(threads):
    def output(_):
        with torch.no_grad():
            return layer(sg.SparseTensor(x.features, x.coords)).features

    threads(2)
    x, layer = sparse(cloud(3000, (20, 20, 20)), 16), make_layer("SubMConv", 16, 16, cube(3))
    want = output(0)
    loader = torch.utils.data.DataLoader(
        range(2), collate_fn=output, num_workers=1, multiprocessing_context="fork", timeout=60
    )
    assert [torch.equal(got, want) for got in loader] == [True, True]


def test_without_a_compiler_the_reference_runs_after_one_warning(tmp_path):
    environment = {**os.environ, "PATH": str(tmp_path), "CXX": ""}
    result = subprocess.run([sys.executable, "-c", ONE_LAYER], env=environment, capture_output=True, text=True)
    assert result.stdout.split() == ["2.0", "2.0"] and result.stderr.count("install g++ or clang++") == 1
    environment[backends.VARIABLE] = "cpu"
    result = subprocess.run([sys.executable, "-c", ONE_LAYER], env=environment, capture_output=True, text=True)
    assert result.returncode and "the cpu back end cannot run torch.float32 on cpu: it needs a C++17" in result.stderr


def test_a_warm_start_runs_no_program():
    assert not isinstance(abi.library(), str)
    watch = "import sys, torch; sys.addaudithook(lambda event, facts: event == 'subprocess.Popen' and print(facts))\n"
    result = subprocess.run([sys.executable, "-c", watch + ONE_LAYER], capture_output=True, text=True)
    assert (result.stdout, result.stderr) == ("2.0\n2.0\n", "")


def test_a_failing_compiler_is_named_with_a_remedy(monkeypatch, tmp_path):
    monkeypatch.setenv(build.VARIABLE, str(tmp_path))
    monkeypatch.setenv("CXX", "false")
    assert re.match(r"(?s)false failed.*For another compiler, .*name one in CXX", abi._built.__wrapped__("portable"))


def test_the_instruction_set_is_never_the_builders_own(monkeypatch):
    monkeypatch.setenv("CXXFLAGS", "-march=native -g")
    flags = [targets.flags_of(target) for target in X86]
    assert len(set(map(tuple, flags))) == 3 and all("-g" in each and "-march=native" not in each for each in flags)
