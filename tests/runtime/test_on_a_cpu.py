"""The runtime's results and errors on a CPU."""

import ctypes
import struct
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import faults
import numpy as np
import pytest
import torch
from c_runtime import Context, Failed, Plan, check, library, pointers
from exported_models import CASES, MOST, Exported, assert_same, scan
from torch import nn

import spconv_gs as sg
import spconv_gs.compat.minkowski as ME
import spconv_gs.compat.pytorch as spconv
from helpers import DEVICE, cloud
from networks import settled

STORED = Path(__file__).parent / "stored"


def on_cpu(name, folder, threads=1, **options):
    exported = Exported(name, folder, target="cpu", **options)
    context = Context(Plan(exported.path), threads)
    return exported, context


@pytest.mark.parametrize("name", CASES)
def test_the_results_are_the_models(name, tmp_path):
    exported, context = on_cpu(name, tmp_path, threads=3)
    for rows in (100, MOST, 9, 129):
        exported.check(context, rows)


@pytest.mark.parametrize(
    ("case", "make"),
    [
        ("spconv", lambda: spconv.SparseSequential(spconv.SubMConv2d(4, 4, 3), spconv.SparseMaxPool2d(3, 2, 1))),
        (
            "spconv",
            lambda: spconv.SparseSequential(spconv.SparseConvTranspose2d(4, 4, 3, 2), spconv.SparseAvgPool2d(2)),
        ),
        ("native", lambda: nn.Sequential(sg.nn.Conv2d(4, 4, 3, 2, floor=True), sg.nn.SumPool2d(2), sg.nn.Unpool2d(2))),
        ("minkowski", lambda: after_convolution(ME.MinkowskiMaxPooling(3, 2, dimension=3))),
        ("minkowski", lambda: after_convolution(ME.MinkowskiAvgPooling(2, 2, dimension=3))),
        ("minkowski", lambda: after_convolution(ME.MinkowskiSumPooling(3, 1, dimension=3))),
    ],
)
def test_the_pools_of_each_api(case, make, tmp_path):
    model, (example, _, _), (x, inputs, _) = settled(make()), *(CASES[case].cloud(n, torch.float32) for n in (90, 70))
    sg.export(model, example, tmp_path / "a.sg", max_voxels=100, target="cpu", outputs=lambda y: y.features)
    with torch.no_grad():
        assert_same(Context(Plan(tmp_path / "a.sg"))(*inputs), {"output": model(x).features})


def after_convolution(pool):
    return nn.Sequential(ME.MinkowskiConvolution(4, 4, 3, 2, dimension=3), pool)


class Arithmetic(nn.Module):
    def __init__(self, then):
        super().__init__()
        self.conv, self.gain, self.then = sg.nn.SubMConv2d(4, 4, 3), nn.Parameter(torch.rand(4) + 1), then

    def forward(self, x):
        return self.then(self.conv(x.with_features(self.then(x.features, self.gain))).features, self.gain)


@pytest.mark.parametrize(
    "then",
    [
        lambda y, gain: (y - gain) / gain.sqrt(),
        lambda y, gain: 1 - y / 255,
        lambda y, gain: torch.mm(y @ gain.outer(gain[1:]).sin(), gain.outer(gain[:3]).cos().T).add_(gain),
        lambda y, gain: (gain[None] - y).div_(gain),
        lambda y, gain: gain.flip(0) * y + gain.cumsum(0),
        lambda y, gain: y * y.new_tensor([1, 2, 3, 4]) + torch.arange(4).to(y),
    ],
)
def test_arithmetic_with_constants(then, tmp_path):
    model = settled(Arithmetic(then))
    (example, _, _), (x, inputs, _) = (CASES["native"].cloud(rows, torch.float32) for rows in (90, 70))
    sg.export(model, example, tmp_path / "a.sg", max_voxels=100, target="cpu")
    with torch.no_grad():
        assert_same(Context(Plan(tmp_path / "a.sg"))(*inputs), {"output": model(x)})


def test_one_voxel(tmp_path):
    exported, context = on_cpu("minkowski", tmp_path)
    exported.check(context, 1)


def test_the_description(tmp_path):
    plan = Plan(Exported("head", tmp_path, target="cpu", max_voxels=[200, 90]).path)
    assert (plan.architecture, plan.capacities) == (0, [200, 90])
    assert plan.inputs == {"features": (torch.float32, 0, [200, 4]), "coords": (torch.int32, 0, [200, 4])}
    assert plan.outputs == {
        "bev": (torch.float32, -1, [2, 32, 8, 6]),
        "encoded.features": (torch.float32, 1, [90, 8]),
        "encoded.coords": (torch.int32, 1, [90, 4]),
    }


def test_minkunet_on_a_real_scan(data, tmp_path):
    points = torch.from_numpy(np.load(data / "scans/kitti.npz")["xyz"][:6000]).float()
    points = torch.cat([points, torch.rand(len(points), 1)], 1)
    x, rows = sg.voxelize(points[:, :3], points, 0.1)
    model = settled(sg.models.MinkUNet(4, 20, "14A")).cpu()
    sg.export(model, x, tmp_path / "unet.sg", max_voxels=8000, voxelizer=sg.Voxelizer(0.1, 8000))
    with torch.no_grad():
        expected = {"features": model(x).features, "coords": x.coords, "point_rows": rows.int()}
    assert_same(Context(Plan(tmp_path / "unet.sg"), 2)(points), expected)


def test_bad_voxels(tmp_path):
    faults.check_voxels(*on_cpu("head", tmp_path, max_voxels=faults.CAPACITIES))


def test_bad_points(tmp_path):
    faults.check_points(*on_cpu("points", tmp_path))
    faults.refused(on_cpu("cropped points", tmp_path)[1], "NO_VOXELS: level 1", scan(9) + 100)


def test_unbounded_coordinates_have_limits(tmp_path):
    x = sg.SparseTensor(torch.randn(30, 4, device=DEVICE), cloud(30))
    sg.export(sg.nn.ConvTranspose3d(4, 2, 2, 2).to(DEVICE), x, tmp_path / "a.sg", max_voxels=40, target="cpu")
    context, features = Context(Plan(tmp_path / "a.sg")), torch.randn(2, 4)
    for far, message in (((2**30, 0, 0), "at level 1 .* beyond int32"), ((2**30,) * 3, r"at level 0 .* 2\^62 cells")):
        faults.refused(context, f"BAD_COORDINATES: {message}", features, torch.tensor([[0] * 4, [0, *far]]).int())


def test_contexts_and_plans_run_at_once_and_outlive_their_plan(tmp_path):
    models = [Exported(name, tmp_path, target="cpu") for name in ("native", "head")]
    plans = [Plan(each.path) for each in models]
    jobs = [(Context(plans[at], 2), [models[at].cloud(rows) for rows in (200, 50)]) for at in (0, 0, 1)]
    del plans

    def work(job):
        for inputs, expected in job[1] * 30:
            assert_same(job[0](*inputs), expected)

    with ThreadPoolExecutor(len(jobs)) as pool:
        list(pool.map(work, jobs))


def test_bad_arguments(tmp_path):
    exported, context = on_cpu("head", tmp_path)
    inputs, expected = exported.cloud(30)
    inputs = [each.cpu() for each in inputs]

    def run(rows, given, wanted):
        check(library().sg_context_run(context.handle, ctypes.c_int64(rows), given, wanted, None))

    unaligned = (ctypes.c_void_p * 2)(inputs[0].data_ptr() + 2, inputs[1].data_ptr())
    for arguments, message in (
        ((-1, pointers(inputs), context.addresses), "`rows` cannot be negative"),
        ((30, None, context.addresses), "`inputs` is NULL"),
        ((30, pointers(inputs), None), "`outputs` is NULL"),
        ((30, pointers([inputs[0], None]), context.addresses), "`coords` is NULL"),
        ((30, unaligned, context.addresses), "`features` is not aligned"),
    ):
        with pytest.raises(Failed, match=f"BAD_ARGUMENT: {message}"):
            run(*arguments)
    with pytest.raises(Failed, match="BAD_ARGUMENT: `threads`"):
        Context(Plan(exported.path), -1)
    run(30, pointers(inputs), pointers([context.buffers["bev"], None, None]))
    assert_same({"bev": context.buffers["bev"]}, {"bev": expected["bev"]})
    assert [context.rows(level) for level in (-1, 0, 1, 2)] == [-1, 30, len(expected["encoded.coords"]), -1]


def test_bad_files(tmp_path):
    whole = Exported("native", tmp_path, target="cpu").path.read_bytes()
    for content, message in (
        (b"", "DAMAGED_FILE: the file is cut short"),
        (whole[:-1], f"DAMAGED_FILE: the file is cut short: it has {len(whole) - 1} bytes, and should have"),
        (whole + b"\0", "DAMAGED_FILE: the file is too long"),
        (whole[:-300] + bytes([whole[-300] ^ 1]) + whole[-299:], "DAMAGED_FILE: .* checksum"),
        (b"PK\3\4" + whole, "DAMAGED_FILE: this is not a file that spconv_gs.export wrote"),
        (whole[:8] + struct.pack("<I", 2) + whole[12:], "NEWER_FORMAT: the file has format 2, .* up to format 1"),
    ):
        (tmp_path / "bad.sg").write_bytes(content)
        for source in (content, tmp_path / "bad.sg"):
            with pytest.raises(Failed, match=message):
                Plan(source)
    for path, message in ((tmp_path / "absent.sg", "absent.sg: No such file"), (tmp_path, "not a regular file")):
        with pytest.raises(Failed, match=f"UNREADABLE_FILE: .*{message}"):
            Plan(path)


@pytest.mark.parametrize("path", sorted(STORED.glob("*.sg")), ids=lambda path: path.stem)
def test_stored_files_give_what_they_did(path):
    """Each is named after its format and its case. The inputs and the model's own results lie beside it."""
    plan, arrays = (
        Plan(path),
        {name: torch.from_numpy(each) for name, each in np.load(path.with_suffix(".npz")).items()},
    )
    inputs = [arrays.pop(f"input {name}") for name in plan.inputs]
    assert_same(Context(plan)(*inputs), arrays)
