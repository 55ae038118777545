"""Which hardware gets which kernels, and the self-check on hardware that the suite has not run on."""

import importlib.util
import inspect
import re
import subprocess
import sys
import warnings
from pathlib import Path
from types import SimpleNamespace
from unittest import mock

import pytest
import torch
from triton.backends.compiler import GPUTarget
from triton.runtime import driver

import spconv_gs as sg
from hardware import forget_plans, pretending
from helpers import DEVICE, assert_close, cloud, sparse
from spconv_gs import backends
from spconv_gs.backends import vendors
from spconv_gs.backends.base import Problem
from spconv_gs.backends.gpu_maps import levels, search_kernel
from spconv_gs.backends.jit import launch, releases
from spconv_gs.backends.selfcheck import probes, verdicts
from spconv_gs.backends.selfcheck.checked import Checked
from spconv_gs.backends.triton import backend as triton_backend
from spconv_gs.backends.triton import channelwise, conv_kernels, norm_kernels, targets

GPU = torch.device("cuda:0")
pytestmark = pytest.mark.skipif(DEVICE.type == "npu", reason="these need the Triton that GPUs use")


@pytest.fixture
def gpu(monkeypatch):
    """Describes a GPU as torch and Triton would."""

    def describe(major, minor, gfx=None, compiler=None):
        properties = SimpleNamespace(major=major, minor=minor, gcnArchName=gfx, multi_processor_count=100)
        target = GPUTarget(compiler or ("hip" if gfx else "cuda"), 0, 32)
        monkeypatch.setattr(torch.version, "hip", gfx and "6.4")
        monkeypatch.setattr(torch.cuda, "get_device_properties", lambda device: properties)
        monkeypatch.setattr(torch.cuda, "get_device_capability", lambda device: (major, minor))
        monkeypatch.setattr(triton_backend, "INTERPRETED", False)
        monkeypatch.setattr(driver, "_active", SimpleNamespace(get_current_target=lambda: target))
        forget_plans()

    yield describe
    forget_plans()


@pytest.mark.parametrize(
    ("description", "vendor", "architecture"),
    [
        ((7, 5), vendors.TURING, "sm_75"),
        ((8, 6), vendors.ADA, "sm_86"),
        ((8, 7), vendors.AMPERE, "sm_87"),
        ((10, 0), vendors.BLACKWELL, "sm_100"),
        ((12, 0), vendors.ADA, "sm_120"),
        ((9, 0, "gfx90a:sramecc+:xnack-"), vendors.CDNA, "gfx90a"),
        ((9, 4, "gfx942:sramecc+:xnack-"), vendors.CDNA, "gfx942"),
        ((11, 0, "gfx1100"), vendors.RDNA, "gfx1100"),
    ],
)
def test_each_gpu_gets_its_vendors_tiles_and_a_self_check(gpu, description, vendor, architecture):
    gpu(*description)
    assert vendors.target_of(GPU) == (vendor, architecture, 100, releases.RELEASE)
    problem = Problem.uniform(GPU, torch.float16, 27, 1, 256, 256)
    found = targets.conv_tile(problem), targets.wgrad_tile(problem)[0]
    if vendor.shared > 64 * 1024:
        assert [(tile.m, tile.n) for tile in found] == [(128, 128), (128, 128 if vendor.multiplies_in_shared else 256)]
    else:
        assert found == (vendor.conv, vendor.wgrad)
    chosen = backends.choose(GPU, torch.float16)
    assert type(chosen) is Checked and type(chosen._probe.backend) is triton_backend.Triton


@pytest.mark.parametrize(
    ("release", "out_channels", "columns"), [((3, 1), 256, 128), ((3, 2), 256, 256), ((3, 6), 136, 128)]
)
def test_amperes_widest_weight_gradient_needs_whole_tiles_and_a_newer_triton(release, out_channels, columns):
    with pretending(vendors.Target(vendors.AMPERE, "sm_80", 100, release)):
        assert targets.wgrad_tile(Problem.uniform(GPU, torch.float16, 27, 1, 512, out_channels))[0].n == columns


def test_a_compiled_kernel_refuses_a_launch_beyond_what_hip_takes(gpu, monkeypatch):
    gpu(9, 4, "gfx942")
    monkeypatch.setattr(launch, "NVIDIA", False)
    monkeypatch.setattr(torch.cuda, "device", mock.MagicMock())
    monkeypatch.setattr(launch.Launcher, "through_jit", first := mock.Mock())
    run = launch.Launcher(SimpleNamespace(arg_names=["x", "N"]), N=3)._on_gpu(GPU, (torch.int32,))
    run(1, 7, 16), run(2**24 - 1, 7, 32)
    with pytest.raises(ValueError, match="a launch of 4294967296 threads"):
        run(2**24, 7, 48)
    compiled = first.return_value
    settings = compiled.function, compiled.packed_metadata, None, None, None
    compiled.run.assert_called_once_with(2**24 - 1, 1, 1, 7, *settings, 32, 3)


@pytest.mark.parametrize(
    ("release", "kind"), [((3, 6), triton_backend.Triton), ((3, 5), Checked), ((3, 0), Checked), ((3, 7), Checked)]
)
def test_hopper_needs_a_self_check_only_under_another_triton(gpu, monkeypatch, release, kind):
    monkeypatch.setattr(releases, "RELEASE", release)
    gpu(9, 0)
    assert type(backends.resolve("triton", GPU, torch.float16)) is kind


def test_rocm_needs_a_newer_triton(gpu, monkeypatch):
    monkeypatch.setattr(releases, "RELEASE", (3, 5))
    gpu(9, 4, "gfx942")
    with pytest.warns(UserWarning, match=r"slow reference .* on ROCm it needs Triton 3\.6"):
        assert backends.choose(GPU, torch.float16).name == "reference"


@pytest.mark.parametrize(
    ("description", "reason"),
    [
        ((6, 1), "it needs compute capability 7.0, and this GPU has 6.1"),
        ((9, 4, "gfx942", "cuda"), "compiles for cuda, not hip; install the Triton that goes with your ROCm build"),
    ],
)
def test_a_gpu_without_a_usable_triton_gets_the_reference(gpu, description, reason):
    gpu(*description)
    with pytest.warns(UserWarning, match=f"slow reference back end on cuda:0: .*{reason}"):
        assert backends.choose(GPU, torch.float16).name == "reference"


def test_a_t4_has_kernels_for_all_but_bfloat16(gpu):
    gpu(7, 5)
    assert all(type(backends.choose(GPU, dtype)) is Checked for dtype in (torch.float16, torch.float32))
    with pytest.warns(UserWarning, match="slow reference .* has no bfloat16; use float16"):
        assert backends.choose(GPU, torch.bfloat16).name == "reference"


@pytest.mark.parametrize("device", [torch.device("cpu"), GPU])
def test_float64_warns_once_unless_the_reference_is_asked_for(gpu, device):
    gpu(9, 0)
    with pytest.warns(UserWarning, match="slow reference .*float64; convert to float32.*SPCONV_GS_BACKEND") as caught:
        backends.choose(device, torch.float64), backends.for_gemm(device, torch.float64)
        forget_plans()
        with sg.use_backend("reference"):
            backends.choose(device, torch.float64)
    assert len(caught) == 1


def test_an_npu_without_triton_ascend_gets_the_reference():
    code = (
        "import sys, torch; torch.utils.rename_privateuse1_backend('npu'); from spconv_gs import backends;"
        "print(backends.choose(torch.device('npu:0'), torch.float16).name)"
    )
    result = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True, check=True)
    assert result.stdout == "reference\n" and "install triton-ascend" in result.stderr


def test_installing_leaves_a_vendors_stack_alone():
    project = pytest.importorskip("tomllib").loads((Path(__file__).parents[2] / "pyproject.toml").read_text())[
        "project"
    ]
    groups = project["optional-dependencies"] | {"always": project["dependencies"]}
    assert [name for name, lines in groups.items() if re.search("triton|npu", " ".join(lines))] == ["triton"]


@pytest.fixture
def untried(monkeypatch, tmp_path):
    """Hardware that the suite has not run on, where the automatic choice is Triton."""
    monkeypatch.setitem(backends.REGISTRY, "triton", lambda request: triton_backend.Triton(request.dataflow))
    monkeypatch.setattr("spconv_gs.backends.cutlass.toolchain.is_wanted", lambda: False)
    monkeypatch.setattr(verdicts, "cache_folder", lambda: tmp_path)
    levels._searcher.cache_clear()
    with pretending(vendors.target_of(DEVICE), proven=False):
        yield tmp_path / "verdicts"
    levels._searcher.cache_clear()


@pytest.fixture
def sabotage(monkeypatch, tmp_path):
    def replace(module, kernel, right, wrong):
        source, path = inspect.getsource(module), tmp_path / "broken_kernels.py"
        assert right in source
        path.write_text(source.replace(right, wrong))
        spec = importlib.util.spec_from_file_location(path.stem, path)
        spec.loader.exec_module(broken := importlib.util.module_from_spec(spec))
        monkeypatch.setattr(module, kernel, getattr(broken, kernel))

    return replace


def only(monkeypatch, family):
    """The other families pass unchecked, which saves time."""
    monkeypatch.setattr(verdicts, "FAMILIES", dict.fromkeys(probes.FAMILIES, lambda probe: []))
    verdicts.FAMILIES[family] = probes.FAMILIES[family]


def train_step():
    torch.manual_seed(0)
    block = sg.nn.FusedBlock(sg.nn.SubMConv1d(4, 16, 3, bias=False), sg.nn.BatchNorm(16), sg.nn.ReLU())
    model = torch.nn.Sequential(block, sg.nn.AvgPool1d(2)).to(DEVICE)
    y = model(sparse(cloud(40, (30,)), 4)).features
    y = sg.gs_gemm(y, y.T, gather=[5, 2])
    return torch.cat([part.flatten() for part in (y, *torch.autograd.grad(y.square().sum(), model.parameters()))])


def assert_right(found):
    with sg.use_backend("reference"):
        assert_close(found, train_step(), 1e-5)


def test_right_kernels_pass_once_and_for_all(untried, monkeypatch):
    with warnings.catch_warnings():
        warnings.filterwarnings("error", "spconv_gs")
        assert_right(train_step())
        assert sorted(path.name.split("-")[1] for path in untried.iterdir()) == sorted(probes.FAMILIES)
        forget_plans()
        monkeypatch.setattr(verdicts, "FAMILIES", {})
        assert_right(train_step())
    fast = sg.optimize(sg.nn.SubMConv1d(4, 4, 3).to(DEVICE))
    fast(sg.SparseTensor(torch.randn(40, 4, device=DEVICE), cloud(40, (30,))))
    assert "steps ran as" in fast.report()


def test_the_check_does_not_depend_on_the_default_dtype(untried):
    torch.set_default_dtype(torch.float64)
    try:
        probe = probes.Probe(backends.choose(DEVICE, torch.float32), DEVICE, torch.float32)
        assert verdicts.fault_of("norm", probe) is None
    finally:
        torch.set_default_dtype(torch.float32)


@pytest.mark.parametrize(
    ("family", "fault", "cause"),
    [
        ("map", (search_kernel, "search", "found, 0) ^ FLIP, -1)", "found, 0) * 0, -1)"), "indices differ"),
        ("convolution", (conv_kernels, "narrow_conv", "source >= 0,\n", "source > 0,\n"), "results differ"),
        ("convolution", (conv_kernels, "narrow_conv", "tl.reshape(", "tl.misshape("), "Error: .*misshape"),
        ("channelwise", (channelwise, "_weighted_sum", "    return x\n", "    return 1.01 * x\n"), "results differ"),
        ("norm", (norm_kernels, "merge_gradients", "tl.sum(biases, 0)", "tl.max(biases, 0)"), "results differ"),
    ],
    ids=["map", "convolution", "compiler", "channelwise", "norm"],
)
def test_a_broken_kernel_gives_way_to_the_reference(untried, sabotage, monkeypatch, family, fault, cause):
    only(monkeypatch, family)
    sabotage(*fault)
    place = f"slow reference on .*{vendors.target_of(DEVICE).architecture}"
    with pytest.warns(UserWarning, match=f"{place}.* its {family} kernels failed .*{cause}") as caught:
        found = [train_step(), train_step()]
    assert sum("spconv_gs" in str(warning.message) for warning in caught) == 1
    assert_right(found[1])
    # A mismatch is remembered, and an error is not.
    assert len(list(untried.glob(f"*-{family}-*"))) == ("differ" in cause)


def test_a_failure_is_remembered_raises_when_forced_and_stays_out_of_graphs(untried, sabotage, monkeypatch):
    only(monkeypatch, "channelwise")
    sabotage(channelwise, "_maximum", "(x > peak)", "(x < peak)")
    with sg.use_backend("triton"), pytest.raises(RuntimeError, match=r"cannot run on .* channelwise kernels failed"):
        train_step()
    fast = sg.optimize(torch.nn.Sequential(sg.nn.SubMConv1d(4, 4, 3), sg.nn.MaxPool1d(2)).to(DEVICE))
    with pytest.warns(UserWarning, match=f"in an earlier run; delete {untried}"):
        fast(sg.SparseTensor(torch.randn(40, 4, device=DEVICE), cloud(40, (30,))))
    assert "no graph: it runs on the triton and reference back end" in fast.report()


def test_the_self_check_leaves_its_caller_alone(untried, monkeypatch):
    """Nor does it need a cache that it can read or write."""
    untried.write_text("in the way")
    state, probe = torch.get_rng_state(), probes.Probe(triton_backend.Triton(), DEVICE, torch.float32)
    with torch.inference_mode(), torch.autocast(DEVICE.type, torch.bfloat16), torch.device("meta"):
        assert verdicts.fault_of("norm", probe) is None
    assert torch.equal(torch.get_rng_state(), state)
    untried.unlink()
    untried.mkdir()
    verdicts._path_of("norm", probe).write_text('{"fau')
    assert verdicts.fault_of("norm", probe) is None
