"""The runtime on a GPU. Without one, on a stand-in for the driver, whose kernels run in Triton's interpreter."""

import contextlib
import gc
import struct
from concurrent.futures import ThreadPoolExecutor

import emulated_gpu
import faults
import pytest
import torch
from c_runtime import Context, Failed, Plan
from emulated_gpu import running, variable
from exported_models import CASES, MOST, Assorted, Exported, assert_same

import spconv_gs as sg
from helpers import DEVICE, EVERYTHING, cloud, has_hopper, needs_gpu
from networks import scene, settled
from spconv_gs.backends.cutlass import toolchain

REAL = DEVICE.type == "cuda"
emulated = pytest.mark.skipif(REAL, reason="it needs the stand-in for the driver")
# With the other tests, they have every kernel.
USUAL = [("minkowski", torch.float32), ("cropped points", torch.float16)]
EVERY = [(name, dtype) for name in CASES for dtype in (torch.float32, torch.float16)] + [
    ("head", torch.bfloat16)
] * REAL


@contextlib.contextmanager
def on_gpu(name, folder, dtype=torch.float16, **options):
    exported = Exported(name, folder, dtype, **options) if REAL else emulated_gpu.exported(name, dtype, **options)
    with contextlib.nullcontext() if REAL else running(87):
        yield exported, Context(Plan(exported.path), device=DEVICE)


@pytest.mark.parametrize(("name", "dtype"), EVERY if REAL or EVERYTHING else USUAL, ids=str)
def test_the_results_are_the_models(name, dtype, tmp_path):
    with on_gpu(name, tmp_path, dtype) as (exported, context):
        for rows in (MOST, 30):
            exported.check(context, rows)


def test_bad_voxels(tmp_path):
    with on_gpu("head", tmp_path, max_voxels=faults.CAPACITIES) as pair:
        faults.check_voxels(*pair)


def test_bad_points(tmp_path):
    with on_gpu("points", tmp_path) as pair:
        faults.check_points(*pair)


@needs_gpu
def test_contexts_run_at_once_on_their_streams_and_take_host_memory(tmp_path):
    exported = Exported("native", tmp_path)
    plan, clouds = Plan(exported.path), [exported.cloud(rows) for rows in (MOST, 40, 130)]
    torch.cuda.synchronize()

    def work(device):
        context, streams = Context(plan, device=device), [torch.cuda.Stream() for _ in range(2)]
        torch.cuda.current_stream().synchronize()
        for turn, (inputs, expected) in enumerate(clouds * 50):
            with torch.cuda.stream(stream := streams[turn % 2]):
                assert_same(context(*(each.to(device) for each in inputs), stream=stream.cuda_stream), expected)

    with ThreadPoolExecutor(3) as pool:
        list(pool.map(work, [DEVICE, DEVICE, "cpu"]))


def test_autocast(tmp_path):
    model, x = settled(Assorted()), scene("native", 90)
    with torch.no_grad(), torch.autocast(DEVICE.type, torch.float16):
        expected = CASES["assorted"].expected(model(x))
        with contextlib.nullcontext() if REAL else emulated_gpu.describing():
            sg.export(model, x, tmp_path / "a.sg", max_voxels=100, target="cuda" if REAL else "sm_87")
    with contextlib.nullcontext() if REAL else running(87):
        assert_same(Context(Plan(tmp_path / "a.sg"), device=DEVICE)(x.features, x.coords), expected, 4e-3)


def test_what_leans_on_torch_is_refused(tmp_path):
    model = torch.nn.Sequential(sg.nn.SubMConv2d(4, 4, 3), sg.nn.MaxPool2d(12, 12, 6)).to(DEVICE)
    with pytest.raises(ValueError, match=r"^cannot export for sm_87: MaxPool2d: on a GPU this step needs torch's `"):
        sg.export(model, scene("native", 90), tmp_path / "a.sg", max_voxels=100, target="sm_87")
    assert not list(tmp_path.iterdir())


@pytest.fixture
def path():
    return emulated_gpu.exported("cropped points", torch.float16).path


@emulated
class TestTheDriver:
    def test_another_gpu(self, path):
        with running(90), pytest.raises(Failed, match=r'WRONG_DEVICE: .* 8\.7, and GPU 0 has 9\.0: .* target="sm_90"'):
            Plan(path)
        with running(87), pytest.raises(Failed, match="WRONG_DEVICE: there is no GPU 1: this machine has 1"):
            Plan(path, 1)

    def test_a_run_allocates_nothing(self, path):
        with running(87):
            context, before = Context(Plan(path)), variable("allocations").value
            assert context(torch.tensor([[1.0, 0, 0, 0]]))["bev"].any()
            assert variable("allocations").value == before

    def test_any_call_may_fail_and_nothing_is_left_behind(self, path):
        gc.collect()
        objects, failures = variable("objects").value, 0
        with running(87, lambda *_: None):
            while True:
                variable("countdown").value = failures + 1
                try:
                    Context(Plan(path))
                except Failed as failure:
                    assert str(failure).startswith("DRIVER_FAILED: CUDA error 999 in cu")
                    failures += 1
                else:
                    break
                assert (variable("objects").value, emulated_gpu.driver().contexts_of_thread()) == (objects, 0)
        variable("countdown").value = 0
        assert failures > 100


@emulated
def test_real_kernels_get_the_parameters_that_they_declare(tmp_path):
    """For Hopper, with CUTLASS's kernel where its headers are installed."""
    x = sg.SparseTensor(torch.randn(50, 128).half(), cloud(50, (60,)))
    sg.export(sg.nn.SubMConv1d(128, 128, 3).half(), x, tmp_path / "a.sg", max_voxels=100, target="sm_90")
    launches, maps = [], variable("tensor_maps").value
    with running(90, lambda *launch: launches.append(launch)):
        Context(Plan(tmp_path / "a.sg"))(x.features, x.coords)
    name, _, parameters = launches[-1]
    if not toolchain.is_wanted():
        assert name == b"fused_conv"
        return
    assert b"hopper_conv" in name and variable("tensor_maps").value == maps + 1 and variable("early_launches").value
    assert struct.unpack_from("2Q", parameters)[1] == 128
    # No made-up address is left.
    assert not any(word >> 48 == 0x5A47 for (word,) in struct.iter_unpack("Q", parameters[: len(parameters) // 8 * 8]))


class Projecting(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.conv, self.linear = sg.nn.SubMConv1d(96, 128, 3), sg.nn.Linear(96, 128)

    def forward(self, x):
        return (self.linear(x) + self.conv(x)).features


@pytest.mark.skipif(not (has_hopper if REAL else toolchain.is_wanted()), reason="it needs CUTLASS, for Hopper")
@torch.no_grad()
def test_a_shortcut_is_exported_inside_its_convolution(tmp_path):
    model, x = settled(Projecting()).half(), sg.SparseTensor(torch.randn(50, 96).to(DEVICE).half(), cloud(50, (60,)))
    sg.export(model, x, tmp_path / "a.sg", max_voxels=100, target="sm_90")
    if REAL:
        got = Context(Plan(tmp_path / "a.sg"), device=DEVICE)(x.features, x.coords)
        return assert_same(got, {"output": model(x)})
    launches, maps = [], variable("tensor_maps").value
    with running(90, lambda *launch: launches.append(launch)):
        Context(Plan(tmp_path / "a.sg"))(x.features, x.coords)
    assert sum(b"conv" in name for name, *_ in launches) == 1 and variable("tensor_maps").value == maps + 2
