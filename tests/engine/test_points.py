"""From points to voxels, and back."""

import pytest
import torch

import spconv_gs as sg
from helpers import DEVICE, assert_close
from spconv_gs.compat.pytorch.utils import PointToVoxel, gather_features_by_pc_voxel_id

UTM = torch.tensor([500_000, 5_400_000, 0], dtype=torch.float64)


def test_devoxelize_needs_the_sample_of_each_point():
    x = sg.collate([sg.voxelize(torch.zeros(1, 3), torch.tensor([[value]]), 1.0)[0] for value in (1.0, 2.0)]).to(DEVICE)
    points, batch = torch.zeros(2, 3, device=DEVICE), torch.arange(2, device=DEVICE)
    assert sg.devoxelize(x, points, 1.0, batch).tolist() == [[1], [2]]
    with pytest.raises(ValueError, match="holds 2 samples, so devoxelize needs `batch`"):
        sg.devoxelize(x, points, 1.0)
    with pytest.raises(ValueError, match="sample 2, outside batch_size 2"):
        sg.devoxelize(x, points, 1.0, batch + 1)


@pytest.mark.parametrize(
    ("dtype", "origin", "size", "axis"),
    [
        (torch.float32, UTM, 0.05, 0),
        (torch.float32, -UTM, 0.5, 1),
        (torch.float32, UTM, (1, 1, 0.01), 1),
        (torch.float16, torch.tensor([0, 0, 70]), 0.1, 2),
        (torch.bfloat16, torch.tensor([9, 0, 0]), 0.5, 0),
        (torch.float64, torch.tensor([0, 1e15, 0]), 1, 1),
        (torch.int64, torch.tensor([0, 0, 2**60]), 1, 2),
    ],
)
def test_points_too_coarse_for_their_voxels_are_refused(dtype, origin, size, axis):
    near = torch.rand(100, 3, dtype=torch.float64) / 2
    x, _ = sg.voxelize(near.to(DEVICE, dtype), near.to(DEVICE), size)
    far = (near + origin).to(DEVICE, dtype)
    for call in (lambda: sg.voxelize(far, x.features.new_ones(100, 1), size), lambda: sg.devoxelize(x, far, size)):
        with pytest.raises(ValueError, match=f"on axis {axis}, where .* too coarse for voxels"):
            call()


def test_points_that_are_fine_enough_are_taken():
    for value, size, cell in ((5_400_001.0, 8, 675_000), (2**52 + 1, 1, 2**52 + 1), (-65_000.05, 0.1, -650_001)):
        points = torch.tensor([[value]], device=DEVICE)
        assert sg.voxelize(points, points, size, reduce="first")[0].coords.tolist() == [[0, cell]]


def test_the_compat_voxeliser_refuses_what_would_merge():
    with pytest.raises(ValueError, match="more on an axis than int32 indices hold"):
        PointToVoxel([1.0], [0, 1e10], 1, 9, 9)
    in_utm = PointToVoxel([0.05] * 3, [*UTM, *(UTM + 9)], 3, 9, 9)
    wide = PointToVoxel([0.05] * 3, [-1e7, 0, 0, 1, 1, 1], 3, 9, 9)
    near = PointToVoxel([0.05] * 3, [0, 0, 0, 1e7, 1, 1], 3, 9, 9)
    for voxeliser, points in ((in_utm, UTM + torch.rand(9, 3)), (wide, torch.rand(9, 3) - torch.tensor([9, 0, 0]))):
        with pytest.raises(ValueError, match=r"too coarse for voxels of 0\.05"):
            voxeliser(points)
    assert near(torch.tensor([[0.06, 0, 0], [-1e9, 0, 0], [torch.nan, 0, 0]]))[1].tolist() == [[0, 0, 1]]


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
def test_a_million_points_in_one_voxel(dtype):
    points, tenth = torch.zeros(10**6, 1, device=DEVICE), torch.full((10**6, 1), 0.1, dtype=dtype, device=DEVICE)
    x, inverse = sg.voxelize(points, tenth, 1.0)
    assert_close(x.features, tenth[:1], 2e-7)
    x.features.requires_grad_()
    for read in (
        sg.devoxelize(x, points, 1.0),
        sg.devoxelize(x, points, 1.0, mode="trilinear"),
        gather_features_by_pc_voxel_id(x.features, inverse),
    ):
        assert_close(
            torch.autograd.grad(read, x.features, tenth)[0], tenth[:1].double() * 10**6, torch.finfo(dtype).eps
        )


@pytest.mark.parametrize("reduce", ["mean", "max", "first"])
@pytest.mark.parametrize("mode", ["nearest", "trilinear"])
@pytest.mark.filterwarnings("ignore:There is a performance drop")
def test_under_torch_func(reduce, mode):
    def there_and_back(features, points):
        x, inverse = sg.voxelize(points * 2, features, 1.0, torch.arange(30, device=DEVICE) % 2, reduce=reduce)
        return (sg.devoxelize(x, points, 0.5, x.coords[inverse, 0], mode=mode) * x.features[inverse]).sum()

    inputs = torch.randn(30, 2, device=DEVICE), torch.rand(30, 2, device=DEVICE)
    leaves = [each.clone().requires_grad_() for each in inputs]
    want = torch.autograd.grad(there_and_back(*leaves), leaves, materialize_grads=True)
    torch.testing.assert_close(torch.func.grad(there_and_back, (0, 1))(*inputs), want)
    slope = torch.func.jvp(there_and_back, inputs, inputs)[1]
    torch.testing.assert_close(
        slope, sum((a * b).sum() for a, b in zip(want, inputs, strict=True)), rtol=1e-4, atol=1e-4
    )
    both = torch.func.vmap(there_and_back, (0, None))(torch.stack([inputs[0], inputs[0] * 2]), inputs[1])
    torch.testing.assert_close(both, there_and_back(*inputs) * both.new_tensor([1, 4]))


@pytest.mark.parametrize("ignored", [None, -1])
@pytest.mark.parametrize("points", [0, 1, 150])
def test_sums_counts_and_labels(points, ignored):
    xyz, features = torch.rand(points, 2, device=DEVICE) * 6 - 3, torch.randn(points, 2, device=DEVICE)
    labels = torch.randint(-1, 2, (points, 2), device=DEVICE, dtype=torch.int8)
    options = dict(reduce="sum", labels=labels, ignore_label=ignored, return_counts=True)
    x, inverse, winners, counts = sg.voxelize(xyz, features, 1.0, **options)
    assert winners.shape == (len(x), 2) and winners.dtype == torch.int8
    for row in range(len(x)):
        own = inverse == row
        torch.testing.assert_close(x.features[row], features[own].sum(0))
        votes = [[label for label in column if label != ignored] or [ignored] for column in labels[own].T.tolist()]
        assert winners[row].tolist() == [max(sorted(column), key=column.count) for column in votes]
        assert counts[row] == own.sum()
    assert torch.equal(sg.voxelize(xyz, features, 1.0, labels=labels[:, 0], ignore_label=ignored)[2], winners[:, 0])
    assert ignored or torch.equal(sg.voxelize(xyz, labels, 1.0, reduce="majority")[0].features, winners)


def test_bad_labels_are_refused():
    points = torch.rand(4, 2)
    with pytest.raises(TypeError, match="majority is taken over integers"):
        sg.voxelize(points, points, 1.0, labels=points[:, 0])
    with pytest.raises(ValueError, match="labels has 3 rows but points has 4"):
        sg.voxelize(points, points, 1.0, labels=torch.arange(3))
    with pytest.raises(ValueError, match="none were given"):
        sg.voxelize(points, points, 1.0, ignore_label=0)
