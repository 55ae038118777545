"""The same code on real spconv (its CPU build, on one thread) and on the skin, in float64."""

from collections import OrderedDict

import numpy as np
import pytest
import torch
from torch import nn

import spconv_gs.compat.pytorch as ours
from helpers import assert_close, cloud
from spconv_gs.compat import utils as our_utils

theirs = pytest.importorskip("spconv.pytorch", reason="spconv is not installed")
their_utils = pytest.importorskip("spconv.pytorch.utils")
if not pytest.importorskip("spconv.cppconstants").CPU_ONLY_BUILD:
    pytest.skip("needs spconv's CPU build", allow_module_level=True)


@pytest.fixture(autouse=True)
def spconv_on_a_cpu(monkeypatch):
    """It is wrong on two threads, and its backward asks for a CUDA stream."""
    threads = torch.get_num_threads()
    torch.set_num_threads(1)
    monkeypatch.setattr(theirs.ops, "get_current_stream", lambda: 0)
    yield
    torch.set_num_threads(threads)


def normed(spconv, conv):
    return spconv.SparseSequential(OrderedDict(conv=conv, norm=nn.BatchNorm1d(conv.out_channels), act=nn.ReLU()))


def u_net(spconv):
    class Residual(spconv.SparseModule):
        def __init__(self, channels, key):
            spconv.SparseModule.__init__(self)
            self.conv = spconv.SubMConv3d(channels, channels + 1, 3, padding=1, indice_key=key)
            self.shortcut = spconv.SubMConv3d(channels, channels + 1, 1, indice_key=key)

        def forward(self, x):
            return self.conv(x) + self.shortcut(x)

    return spconv.SparseSequential(
        normed(spconv, spconv.SubMConv3d(3, 4, 5, bias=False, indice_key="stem")),
        normed(spconv, spconv.SparseConv3d(4, 5, 2, 2, bias=False, indice_key="down0")),
        Residual(5, "subm1"),
        normed(spconv, spconv.SparseConv3d(6, 6, 3, 2, (0, 1, 1), bias=False, indice_key="down1")),
        spconv.SparseInverseConv3d(6, 4, 3, indice_key="down1"),
        Residual(4, "subm1"),
        spconv.SparseInverseConv3d(5, 2, 2, indice_key="down0"),
    )


def pooled(spconv):
    pool = spconv.SparseMaxPool3d(3, 2, 1, indice_key="pool")
    return spconv.SparseSequential(spconv.SubMConv3d(3, 4, 3), pool, spconv.SparseInverseConv3d(4, 2, 3, "pool"))


NETWORKS = {
    "u-net": (3, u_net),
    "pooled": (3, pooled),
    "flattening": (3, lambda s: s.SparseConv3d(3, 4, (3, 1, 1), (2, 1, 1))),
    "size 1": (3, lambda s: s.SparseConv3d(3, 4, 1)),
    "size 1, stride 2": (3, lambda s: s.SparseConv3d(3, 4, 1, 2)),
    "dilated": (3, lambda s: s.SparseSequential(s.SubMConv3d(3, 4, 3, dilation=2), s.SparseConv3d(4, 2, 3, 1, 1, 2))),
    "transposed": (3, lambda s: s.SparseConvTranspose3d(3, 4, 3, 2, 1)),
    "transposed and cropped": (2, lambda s: s.SparseConvTranspose2d(3, 4, 3, 2, dilation=2)),
    "1-d": (1, lambda s: s.SparseSequential(s.SubMConv1d(3, 4, 3), s.SparseConv1d(4, 2, 3, 2))),
    "2-d": (2, lambda s: s.SparseSequential(s.SubMConv2d(3, 4, (3, 5)), s.SparseConv2d(4, 2, 3, 1, 1))),
    "4-d": (4, lambda s: s.SparseSequential(s.SubMConv4d(3, 4, 3), s.SparseConv4d(4, 2, 2, 2))),
}


@pytest.mark.parametrize("name", NETWORKS)
def test_outputs_gradients_and_checkpoints(name):
    ndim, make = NETWORKS[name]
    shape = [15, 12, 11, 4][:ndim]
    indices = cloud(min(400, 8**ndim * 2), shape).cpu()
    features = torch.randn(len(indices), 3, dtype=torch.float64, requires_grad=True)
    nets, results = [], []
    for spconv in (theirs, ours):
        torch.manual_seed(0)
        nets.append(net := make(spconv).double())
        y = net(spconv.SparseConvTensor(features, indices, shape, 2))
        dense = y.dense()
        gradients = torch.autograd.grad((dense * torch.randn_like(dense)).sum(), [features, *net.parameters()])
        results.append((sorted(y.indices.tolist()), list(y.spatial_shape), y.indices.dtype, [dense, *gradients]))
    assert results[0][:3] == results[1][:3]
    for want, got in zip(results[0][3], results[1][3], strict=True):
        assert_close(got, want, 1e-9)
    for source, target in (nets, nets[::-1]):
        assert not any(target.load_state_dict(source.state_dict()))


def listed(data, counts):
    """Each offset's pairs as coordinates, since rows may come in any order."""
    ends = data.indices.tolist(), data.out_indices.tolist()
    pairs = data.indice_pairs.permute(1, 2, 0).tolist()
    return [sorted((ends[0][i], ends[1][o]) for i, o in rows[:n]) for rows, n in zip(pairs, counts, strict=True)]


@pytest.mark.parametrize(
    ("kind", "window"),
    [("SubMConv", (3, 1, [2, 2], 2)), ("SparseConv", ([3, 2], 2, 1)), ("SparseConvTranspose", (3, 2, 1))],
)
def test_entries_of_indice_dict_and_layers_over_their_pairs(kind, window):
    indices, features = cloud(60, (9, 8)).cpu(), torch.randn(60, 3, dtype=torch.float64)
    found = []
    for spconv in (theirs, ours):
        torch.manual_seed(0)
        layer = getattr(spconv, f"{kind}2d")(3, 4, *window, bias=False, indice_key="key").double()
        y = layer(spconv.SparseConvTensor(features, indices, [9, 8], 2))
        data = y.indice_dict["key"]
        names = ("ksize", "stride", "padding", "dilation", "spatial_shape", "out_spatial_shape", "is_subm")
        pairs, counts = data.indice_pairs, data.indice_pair_num
        assert torch.equal(data.out_indices, y.indices) and isinstance(data, spconv.core.IndiceData)
        found.append(([getattr(data, name) for name in names], pairs.shape, pairs.dtype, counts.tolist(), counts.dtype))
        found[-1] += (listed(data, (pairs[0] >= 0).sum(1)),)

        window_of_layer = (layer.kernel_size, layer.stride, layer.padding, layer.dilation, layer.output_padding)
        outputs, *made = spconv.ops.get_indice_pairs(
            indices, 2, [9, 8], spconv.ConvAlgo.Native, *window_of_layer, layer.subm, layer.transposed
        )
        assert torch.equal(outputs, y.indices) and all(map(torch.equal, made, (pairs, counts)))
        conv = ours.functional.indice_subm_conv if layer.subm else ours.functional.indice_conv
        assert_close(conv(features, layer.weight, pairs, counts, len(outputs), None), y.features, 1e-12)
    assert found[0] == found[1]


def test_one_key_for_two_kernels_is_refused_in_a_chain_alone():
    for spconv in (theirs, ours):
        x = spconv.SparseConvTensor(torch.randn(9, 1), cloud(9, (5, 5)).cpu(), [5, 5], 2)
        first, second = (spconv.SubMConv2d(1, 1, size, indice_key="key") for size in ((1, 3), (3, 1)))
        assert [layer(x).indice_dict["key"].ksize for layer in (first, second)] == [[1, 3], [3, 1]]
        with pytest.raises(ValueError, match="indice_key"):
            second(first(x))


@pytest.mark.parametrize(("most_voxels", "most_points"), [(20_000, 5), (300, 2)])
@pytest.mark.parametrize("size", [(0.05, 0.05, 0.1), (0.3, 0.3, 4)])
def test_voxelisers(size, most_voxels, most_points):
    points = (torch.randn(8000, 4) * torch.tensor([0.5, 0.5, 0.4, 1])).round(decimals=2)
    points[:3, 0] = torch.tensor([torch.nan, -1, 1])
    bounds = [-1, -1.2, -3, 1, 1.2, 1]
    arguments = (list(size), bounds, 4, most_voxels, most_points)
    want = their_utils.PointToVoxel(*arguments).generate_voxel_with_id(points)
    got = ours.utils.PointToVoxel(*arguments).generate_voxel_with_id(points)
    assert [part.dtype for part in got] == [part.dtype for part in want] and all(map(torch.equal, got, want))
    gathered = [utils.gather_features_by_pc_voxel_id(got[0], got[3], -7) for utils in (their_utils, ours.utils)]
    assert torch.equal(*gathered)

    tensorview = pytest.importorskip("cumm.tensorview")
    views = our_utils.Point2VoxelCPU3d(*arguments).point_to_voxel(tensorview.from_numpy(points.numpy()))
    old = our_utils.VoxelGeneratorV2(size, np.array(bounds), most_points, most_voxels).generate(points.numpy())
    for view, key, right in zip(views, ("voxels", "coordinates", "num_points_per_voxel"), want, strict=False):
        assert np.array_equal(view.numpy(), right) and np.array_equal(old[key], right)
