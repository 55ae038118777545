"""Small models that between them have every step, with what the runtime takes and must give for a cloud."""

import types
from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import nn

import spconv_gs as sg
import spconv_gs.compat.minkowski as ME
import spconv_gs.compat.pytorch as spconv
from helpers import DEVICE, cloud
from networks import CompatUNet, NativeUNet, scene, settled
from spconv_gs.compat.spconv.pytorch.utils import PointToVoxel

SHAPE = (9, 16, 12)
RANGE, VOXEL = (0, -4, -1, 6, 4, 1.25), (0.5, 0.5, 0.25)


class Backbone(nn.Module):
    """As OpenPCDet's are written."""

    def __init__(self):
        super().__init__()
        self.first = spconv.SparseSequential(spconv.SubMConv3d(4, 16, 3), nn.BatchNorm1d(16), nn.ReLU())
        self.second = spconv.SparseSequential(spconv.SparseConv3d(16, 8, (3, 1, 3), 2, (0, 0, 1)), nn.SiLU())

    def forward(self, batch):
        x = spconv.SparseConvTensor(batch["voxel_features"], batch["voxel_coords"].int(), SHAPE, batch["batch_size"])
        if x.features.shape[0] > 0:
            x = self.first(x)
        batch.update(encoded=self.second(x), stride=2, scales={"first": x})
        return batch


def with_head_input(batch):
    dense = batch["encoded"].dense()
    samples, channels, depth, height, width = dense.shape
    return {"bev": dense.view(samples, channels * depth, height, width), "encoded": batch["encoded"]}


class Assorted(nn.Module):
    def __init__(self):
        super().__init__()
        self.norm, self.gain = sg.nn.BatchNorm(4), nn.Parameter(torch.randn(6))
        self.grouped = sg.nn.SubMConv2d(4, 6, (2, 3), dilation=2, groups=2)
        self.depthwise = sg.nn.SubMConv2d(6, 6, 3, groups=6)
        self.peak, self.mean = sg.nn.MaxPool2d(2, 2), sg.nn.AvgPool2d(3, 2, 1)
        self.up = sg.nn.ConvTranspose2d(18, 3, 2, stride=2)

    def forward(self, x):
        x = self.depthwise(self.grouped(self.norm(x)))
        y = self.mean(self.peak(x))
        scaled = y.with_features(y.features * self.gain.exp())
        return types.SimpleNamespace(fine=x.features, up=[self.up(sg.cat([y, scaled, y + scaled]))])


class Minkowski(nn.Module):
    def __init__(self):
        super().__init__()
        self.first = ME.MinkowskiConvolution(4, 8, (3, 1, 3), dimension=3)
        self.down = nn.Sequential(ME.MinkowskiConvolution(8, 8, 2, 2, dimension=3), ME.MinkowskiBatchNorm(8))
        self.up = ME.MinkowskiConvolutionTranspose(8, 8, 2, 2, dimension=3)
        self.last = ME.MinkowskiConvolution(16, 3, 1, bias=True, dimension=3)

    def forward(self, x):
        coarse = self.down(x := self.first(x))
        return self.last(ME.cat(self.up(coarse), x)), coarse


class Labeller(nn.Sequential):
    def __init__(self):
        down, up = sg.nn.Conv3d(8, 8, 2, 2), sg.nn.InverseConv3d(8, 3, 2, 2)
        super().__init__(sg.nn.SubMConv3d(2, 8, (1, 3, 1)), down, sg.nn.ReLU(), up)


class Case(NamedTuple):
    model: Callable
    # From a number of rows and a dtype to the model's argument, the runtime's inputs, and a voxelizer's outputs.
    cloud: Callable
    # From the model's result to the runtime's outputs.
    expected: Callable
    options: dict = {}  # noqa: RUF012


def sparse(api, **options):
    def make(rows, dtype):
        x = scene(api, rows, **options)
        features = x.features.to(dtype)
        if api == "native":
            return x.with_features(features), (features, x.coords), {}
        return x.replace_feature(features), (features, x.indices), {}

    return make


def batch(rows, dtype):
    features, coords = torch.randn(rows, 4, device=DEVICE).to(dtype), cloud(rows, SHAPE, seed=rows)
    return (
        {"voxel_features": features, "voxel_coords": coords.float(), "batch_size": 2, "name": "a"},
        (features, coords),
        {},
    )


def of_minkowski(rows, dtype):
    features, coords = torch.randn(rows, 4, device=DEVICE).to(dtype), cloud(rows, SHAPE, shift=-5, seed=rows)
    return ME.SparseTensor(features, coords), (features, coords), {}


def scan(rows):
    """Some lie on the voxels' boundaries, and many in one voxel."""
    points = torch.rand(rows, 4, device=DEVICE) * torch.tensor([7, 9, 2.5, 100], device=DEVICE)
    points[:, :3] += torch.tensor([-0.5, -4.5, -1.1], device=DEVICE)
    points[::5, :3] = (points[::5, :3] * 10).round() / 10
    points[::7, :3] = points[::7, :3] * 0.01 + 0.1
    return points


def voxelized(rows, dtype):
    points = scan(rows)
    x, point_rows = sg.voxelize(points[:, :3], points[:, 2:], (0.7, 0.9, 0.3))
    return x.with_features(x.features.to(dtype)), (points,), {"point_rows": point_rows.int(), "coords": x.coords}


def cropped(rows, dtype):
    points = scan(rows)
    points[1:2] = torch.nan
    voxels, coords, counts, point_rows = PointToVoxel(VOXEL, RANGE, 4, 10000, 3, DEVICE).generate_voxel_with_id(points)
    features, coords = (voxels.sum(1) / counts[:, None]).to(dtype), nn.functional.pad(coords, (1, 0))
    return (
        {"voxel_features": features, "voxel_coords": coords, "batch_size": 1},
        (points,),
        {"point_rows": point_rows.int()},
    )


def of_head(result):
    encoded = result["encoded"]
    return {
        "bev": encoded.dense().flatten(1, 2),
        "encoded.features": encoded.features,
        "encoded.coords": encoded.indices,
    }


CASES = {
    "native": Case(NativeUNet, sparse("native"), lambda y: {"features": y.features}),
    "spconv": Case(CompatUNet, sparse("compat", shape=(20, 16)), lambda y: {"features": y.features}),
    "assorted": Case(
        Assorted,
        sparse("native"),
        lambda y: {"fine": y.fine, "up.0.features": y.up[0].features, "up.0.coords": y.up[0].coords},
    ),
    "minkowski": Case(
        Minkowski, of_minkowski, lambda y: {"0.features": y[0].F, "1.features": y[1].F, "1.coords": y[1].C}
    ),
    "backbone": Case(
        Backbone,
        batch,
        lambda y: {
            "encoded.features": y["encoded"].features,
            "encoded.coords": y["encoded"].indices,
            "scales.first.features": y["scales"]["first"].features,
        },
    ),
    "head": Case(Backbone, batch, of_head, {"outputs": with_head_input}),
    "points": Case(
        Labeller,
        voxelized,
        lambda y: {"features": y.features},
        {"voxelizer": sg.Voxelizer((0.7, 0.9, 0.3), 300, columns=4)},
    ),
    "cropped points": Case(
        Backbone, cropped, of_head, {"outputs": with_head_input, "voxelizer": sg.Voxelizer(VOXEL, 300, RANGE, 3)}
    ),
}
MOST = 250


class Exported:
    def __init__(self, name, folder, dtype=torch.float32, **options):
        self.case, self.dtype, self.path = CASES[name], dtype, folder / f"{name}.sg"
        self.model = settled(self.case.model()).to(dtype)
        example = self.case.cloud(120, dtype)[0]
        sg.export(self.model, example, self.path, **{"max_voxels": MOST} | self.case.options | options)

    def cloud(self, rows):
        """The runtime's inputs, and what it must give."""
        argument, inputs, others = self.case.cloud(rows, self.dtype)
        with torch.no_grad():
            return inputs, self.case.expected(self.model(argument)) | others

    def check(self, context, rows):
        inputs, expected = self.cloud(rows)
        assert_same(context(*inputs), expected)


def assert_same(got, expected, for_fp32=3e-5):
    assert got.keys() == expected.keys()
    for name, want in expected.items():
        own, want = got[name].cpu(), want.cpu().as_subclass(torch.Tensor)
        assert (own.dtype, own.shape) == (want.dtype, want.shape), name
        tolerance = {torch.int32: 0, torch.float32: for_fp32, torch.float16: 4e-3, torch.bfloat16: 4e-2}[want.dtype]
        error = float((own.double() - want.double()).norm() / want.double().norm())
        assert error <= tolerance, f"{name} is off by {error}"
