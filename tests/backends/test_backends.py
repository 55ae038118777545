"""The choice of back end, the report, the epilogue, and what the kernels compile to."""

import os
import subprocess
import sys

import pytest
import torch

import oracle
import spconv_gs as sg
from compile_ahead import compile_for, recording, target_named
from epilogues import check_elementwise
from hardware import pretending, unchecked
from helpers import DEVICE, TOLERANCE, assert_close, cloud, has_cutlass, has_hopper, make_layer, sparse
from oracle import cube
from spconv_gs import __main__ as report
from spconv_gs import backends, planning
from spconv_gs.backends.base import Activation, Epilogue
from spconv_gs.backends.reference import Reference


def chosen(dtype=torch.float32, device=DEVICE):
    backend = backends.choose(device, dtype)
    return backend.name, backend.dataflow


def python(*arguments, **options):
    """Outside the interpreter, as a user runs it."""
    environment = {name: value for name, value in os.environ.items() if name != "TRITON_INTERPRET"}
    return subprocess.run([sys.executable, *arguments], capture_output=True, text=True, env=environment, **options)


@pytest.fixture
def replanned():
    """For tests that change what a plan is made from."""
    with unchecked():
        yield


@pytest.fixture
def launches():
    with recording() as seen:
        yield seen


def test_automatic_choice():
    assert chosen() == ("cutlass" if has_hopper else "triton" if DEVICE.type == "cuda" else "cpu", "fused")
    assert chosen(torch.float64)[0] == "reference"


def test_use_backend_nests_and_overrides_the_variable(monkeypatch):
    monkeypatch.setenv("SPCONV_GS_BACKEND", "triton:per_offset")
    with sg.use_backend("reference", dataflow="fused"):
        with pytest.raises(ZeroDivisionError), sg.use_backend("triton"):
            assert chosen() == ("triton", "fused")
            raise ZeroDivisionError
        assert chosen() == ("reference", "fused")
    assert chosen() == ("triton", "per_offset")


def test_unknown_names_are_refused(monkeypatch):
    with (
        pytest.raises(ValueError, match="unknown dataflow 'tiled'; choose from fused"),
        sg.use_backend("triton", "tiled"),
    ):
        pass
    monkeypatch.setenv("SPCONV_GS_BACKEND", "cuda")
    with pytest.raises(ValueError, match="SPCONV_GS_BACKEND names the unknown back end 'cuda'"):
        make_layer("SubMConv", 2, 2, cube(3))(sparse(cloud(3), 2))


def test_a_forced_back_end_raises_with_the_reason():
    with sg.use_backend("triton"), pytest.raises(RuntimeError, match=r"triton back end cannot run.*not torch\.float64"):
        make_layer("SubMConv", 2, 2, cube(3), torch.float64)(sparse(cloud(3), 2, torch.float64))


def test_falling_back_on_an_accelerator_warns():
    with pytest.warns(UserWarning, match="reference back end on mps: it has no kernels for mps"):
        assert chosen(device=torch.device("mps"))[0] == "reference"


def test_the_package_works_without_triton():
    result = python(
        "-c", "import sys; sys.modules['triton'] = None; from spconv_gs.__main__ import main; sys.exit(main([]))"
    )
    assert result.returncode == 0 and "triton: unavailable: Triton cannot be imported" in result.stdout


def test_the_report():
    result = python("-m", "spconv_gs")
    assert result.returncode == 0 and "triton: unavailable: it needs a GPU" in result.stdout
    assert result.stdout.count("self-check passed") == 4 + (4 + has_cutlass + has_hopper) * torch.cuda.device_count()


def test_the_report_catches_a_wrong_kernel(monkeypatch, capsys, replanned):
    right = Reference._conv
    monkeypatch.setattr(Reference, "_conv", lambda *arguments: right(*arguments) * 1.05)
    monkeypatch.setattr(backends, "NAMES", ("reference",))
    assert report.main([]) == 1
    assert "self-check FAILED" in capsys.readouterr().out


@pytest.mark.parametrize(
    ("in_channels", "out_channels", "groups", "activation", "function"),
    [
        (4, 16, 1, Activation("relu"), torch.nn.ReLU()),
        (16, 19, 1, Activation("leaky_relu", 0.2), torch.nn.LeakyReLU(0.2)),
        (16, 16, 1, Activation("gelu"), torch.nn.GELU()),
        (1, 1, 6, Activation("silu"), torch.nn.SiLU()),
    ],
)
def test_the_epilogue(engine, in_channels, out_channels, groups, activation, function):
    x, layer = (
        sparse(cloud(40, (30,)), in_channels * groups),
        make_layer("SubMConv", in_channels * groups, out_channels * groups, cube(3, ndim=1), groups=groups),
    )
    backend = backends.choose(DEVICE, torch.float32)
    table = x._grid.convolved(layer._geometry, backend)[0].gather(False).table
    scale, bias, residual = (torch.randn(*rows, out_channels * groups, device=DEVICE) for rows in ((), (), (40,)))
    plan = planning.plan_for(x.features, layer.weight, groups)
    got = plan.conv(
        x.features.detach(), layer.weight.detach(), table, False, Epilogue(scale, bias, residual, activation)
    )
    sums = oracle.submanifold(x.coords, x.features.cpu().double(), layer.weight.cpu().double(), cube(3, ndim=1), groups)
    assert_close(got, function(sums.to(DEVICE) * scale + bias + residual), TOLERANCE[torch.float32])


@pytest.mark.parametrize(
    ("rows", "channels", "dtype", "activation"),
    [
        (70, 72, torch.float16, Activation("relu")),
        (130, 3, torch.float32, Activation("gelu")),
        (33, 64, torch.bfloat16, Activation("silu")),
        (0, 8, torch.float32, None),
        (5, 0, torch.float32, None),
    ],
    ids=str,
)
def test_the_epilogue_alone(rows, channels, dtype, activation):
    with sg.use_backend("triton"):
        check_elementwise(rows, channels, dtype, activation)


def train_step(rows, dtype=torch.float16):
    kinds = [("SubMConv", 4, 96, 3), ("Conv", 96, 256, 2), ("SubMConv", 256, 256, 3), ("InverseConv", 256, 32, 2)]
    layers = [make_layer(kind, i, o, cube(size, 2, ndim=2), dtype) for kind, i, o, size in kinds]
    layers += [
        make_layer("SubMConv", 32, 32, cube(3, ndim=2), dtype, groups=32),
        sg.nn.FusedBlock(sg.nn.MaxPool2d(2), sg.nn.BatchNorm(32), sg.nn.GELU()).to(DEVICE),
        sg.nn.AvgPool2d(2),
        sg.nn.MaxPool2d(12),
    ]
    torch.nn.Sequential(*layers)(sparse(cloud(rows, (40, 40)), 4, dtype)).features.sum().backward()


def test_a_new_voxel_count_needs_no_new_kernel(launches):
    with sg.use_backend("triton"):
        train_step(300)
        known = set(launches)
        for rows in (3, 16, 1024):
            train_step(rows)
    assert set(launches) == known


def test_kernels_compile_for_hopper(launches):
    """`make test-ports` does the same for other GPUs."""
    with pretending(target_named("sm_90")), sg.use_backend("triton"):
        train_step(50)
        layers = (sg.nn.Conv2d(4, 16, 3, 2), sg.nn.BatchNorm(16), sg.nn.SiLU(), sg.nn.ConvTranspose2d(16, 16, 2, 2))
        with torch.no_grad():
            sg.optimize(torch.nn.Sequential(*layers).to(DEVICE).half())(sparse(cloud(9, (9, 9)), 4, torch.float16))
    kernels = compile_for("sm_90", launches)
    assert max(kernel.shared for kernel in kernels.values()) <= 227 * 1024
    gemms = [kernel for launch, kernel in kernels.items() if launch.name in ("fused_conv", "_partial_sums")]
    assert gemms and all(kernel.matrix and kernel.copies_ahead for kernel in gemms)
