"""Tensors, voxelisation and batching."""

import copy
import gc
import pickle
import weakref

import numpy as np
import pytest
import torch
from torch.utils.checkpoint import checkpoint
from torch.utils.data import DataLoader

import spconv_gs as sg
from helpers import DEVICE, assert_close, cloud, make_layer, sparse
from oracle import cube


def tensor(coords, features, **bounds):
    return sg.SparseTensor(torch.tensor(features, device=DEVICE), torch.tensor(coords, device=DEVICE), **bounds)


def test_dense_sums_duplicates_and_keeps_empty_samples():
    x = tensor([[0, 2], [1, 0], [0, 2]], [[1.0, 2], [3, 4], [5, 6]], shape=[3], batch_size=3)
    x.features.requires_grad_()
    dense = x.dense()
    assert dense.is_contiguous() and dense.tolist() == [[[0, 0, 6], [0, 0, 8]], [[3, 0, 0], [4, 0, 0]], [[0] * 3] * 2]
    dense.backward(torch.arange(18.0, device=DEVICE).view(3, 2, 3))
    assert x.features.grad.tolist() == [[2, 5], [6, 9], [2, 5]]


def test_dense_needs_a_shape_that_holds_the_voxels():
    x = tensor([[1, 4]], [[1.0]])
    assert x.batch_size == 2 and x.dense([5]).shape == (2, 1, 5)
    with pytest.raises(ValueError, match="needs a shape"):
        x.dense()
    with pytest.raises(ValueError, match=r"outside shape \(4,\)"):
        x.dense([4])


@pytest.mark.parametrize("share", [0.0, 0.3])
def test_from_dense_round_trip(share):
    dense = (torch.randn(3, 2, 4, 5, 6) * (torch.rand(3, 1, 4, 5, 6) < share)).to(DEVICE)
    x = sg.SparseTensor.from_dense(dense)
    assert len(x.features) == int(dense.any(1).sum()) and torch.equal(x.dense(), dense)


def test_add_and_cat_on_the_same_voxels():
    x, y = (sparse(cloud(20, duplicates=3), 3) for _ in range(2))
    assert torch.equal((x + y).features, x.features + y.features)
    assert torch.equal(sg.cat([x, y]).features, torch.cat([x.features, y.features], 1))
    total = x
    total += y
    assert torch.equal(total.features, x.features + y.features)
    with pytest.raises(ValueError, match="unless those are in the same order"):
        sg.cat([x, sparse(x.coords.flip(0), 3)])
    with pytest.raises(ValueError, match="takes 3 channels but the features have 1"):
        x + sparse(x.coords, 1)


def test_add_on_other_voxels_is_the_union():
    x, y = (sparse(cloud(40, seed=seed), 3, shape=(7, 6, 5)) for seed in (0, 1))
    total = x + y
    assert torch.equal(total.coords[:40], x.coords) and len(total.coords.unique(dim=0)) == len(total.coords)
    assert torch.equal(total.dense(), x.dense() + y.dense())
    (total.features * total.coords[:, 1:]).sum().backward()
    assert torch.equal(y.features.grad, y.coords[:, 1:].float())


def test_a_union_of_different_levels_is_refused():
    x = sparse(cloud(40), 3)
    with pytest.raises(ValueError, match="1 x 1 x 1 and 2 x 2 x 2"):
        x + sg.nn.MaxPool3d(2)(x)
    with pytest.raises(ValueError, match=r"one shape, got None and \(9, 9, 9\)"):
        x + sparse(cloud(5), 3, shape=9)


def test_a_pruned_tensor_can_be_inverted(engine):
    x = sparse(cloud(40, (9, 8)), 4)
    down, up = (make_layer(kind, 4, 4, cube(3, 2, 1, ndim=2)) for kind in ("Conv", "InverseConv"))
    coarse = down(x)
    keep = coarse.features[:, 0] > 0
    pruned = coarse.prune(keep)
    assert torch.equal(pruned.coords, coarse.coords[keep]) and torch.equal(pruned.features, coarse.features[keep])
    got, want = up(pruned), up(coarse.with_features(coarse.features * keep[:, None]))
    assert torch.equal(got.coords, x.coords)
    assert_close(got.features, want.features, 1e-6)
    assert_close(*(torch.autograd.grad(y.features.sum(), x.features, retain_graph=True)[0] for y in (got, want)), 1e-6)
    with pytest.raises(TypeError, match=r"bools, got torch\.int64"):
        coarse.prune(keep.long())
    with pytest.raises(ValueError, match="one entry for each of"):
        coarse.prune(keep[1:])


@pytest.mark.parametrize(
    "move", [copy.deepcopy, lambda x: pickle.loads(pickle.dumps(x)), lambda x: x.to("cpu").to(DEVICE)]
)
def test_copies_keep_their_ancestry(move):
    down, up = (make_layer(kind, 4, 4, cube(2, 2)) for kind in ("Conv", "InverseConv"))
    with torch.no_grad():
        coarse = down(sparse(cloud(40), 4, batch_size=5))
        copied = move(up)(move(coarse))
        assert torch.equal(copied.features, up(coarse).features) and copied.batch_size == 5


def test_gradient_checkpointing(backend):
    net = torch.nn.Sequential(
        make_layer("Conv", 4, 4, cube(2, 2)), sg.nn.ReLU(), make_layer("InverseConv", 4, 4, cube(2, 2))
    )
    x = sparse(cloud(40), 4)
    results = [net(x), checkpoint(net, x, use_reentrant=False)]
    assert_close(*(torch.autograd.grad(y.features.square().sum(), x.features)[0] for y in results), 1e-6)


def test_maps_built_in_inference_mode_serve_training(backend):
    x, layer = sparse(cloud(20, duplicates=4), 4), make_layer("Conv", 4, 4, cube(2, 2))
    net = torch.nn.Sequential(layer, sg.nn.InstanceNorm(4), sg.nn.AvgPool3d(2))
    with torch.inference_mode():
        want = net(x).features
    got = net(x).features
    got.square().sum().backward()
    assert torch.equal(got, want) and x.features.grad.any()


def test_maps_go_with_their_tensors_without_the_collector():
    down, up = (make_layer(kind, 4, 4, cube(2, 2)) for kind in ("Conv", "InverseConv"))
    gc.disable()
    try:
        x = sparse(cloud(40), 4)
        y = up(down(x))
        y.features.sum().backward()
        watched = [weakref.ref(part) for part in (x._grid.coords, down(x)._grid.coords)]
        del x, y
        assert [reference() for reference in watched] == [None, None]
    finally:
        gc.enable()


@pytest.mark.parametrize(("reduce", "want"), [("mean", [-3, 2, 4]), ("max", [-1, 2, 4]), ("first", [-5, 2, 4])])
def test_voxelize(reduce, want):
    points = torch.tensor([[0.6, -0.1], [0.4, 0.0], [0.9, -1.9], [0.6, -0.1]], device=DEVICE)
    features = torch.tensor([[-5.0], [2], [-1], [4]], device=DEVICE, requires_grad=True)
    x, inverse = sg.voxelize(points, features, (0.5, 2), torch.tensor([0, 0, 0, 1], device=DEVICE), reduce=reduce)
    assert x.coords.tolist() == [[0, 1, -1], [0, 0, 0], [1, 1, -1]] and inverse.tolist() == [0, 1, 0, 2]
    assert x.features[:, 0].tolist() == want
    x.features.sum().backward()
    assert (
        features.grad[:, 0].tolist() == {"mean": [0.5, 1, 0.5, 1], "max": [0, 1, 1, 1], "first": [1, 1, 0, 1]}[reduce]
    )


@pytest.mark.parametrize("voxel_size", [0.05, 0.001])
def test_voxelize_keeps_the_centimetres_of_map_coordinates(voxel_size):
    points = (np.random.default_rng(0).uniform(0, [20_000, 1000, 50], (500, 3)) + np.array([7e5, 9.9e6, 0])).round(2)
    on_device = torch.from_numpy(points).to(DEVICE)
    x, inverse = sg.voxelize(on_device, on_device, voxel_size)
    assert np.array_equal(x.coords[inverse, 1:].cpu().numpy(), np.floor(points / voxel_size))


def test_voxelize_refuses_bad_points_and_takes_none():
    points = torch.zeros(3, 3, device=DEVICE)
    assert sg.voxelize(points[:0], points[:0], 1)[0].coords.shape == (0, 4)
    with pytest.raises(ValueError, match="voxel_size must be one positive number or 3, got 0"):
        sg.voxelize(points, points, 0)
    with pytest.raises(ValueError, match="features has 2 rows but points has 3"):
        sg.voxelize(points, points[:2], 1)
    for value, cause in ((torch.nan, "non-finite"), (torch.inf, "non-finite"), (1e30, r"more than 2\^61")):
        points[1, 2] = value
        with pytest.raises(ValueError, match=f"row 1, .* is {cause}"):
            sg.voxelize(points, points, 1)


@pytest.mark.parametrize("mode", ["nearest", "trilinear"])
def test_devoxelize_matches_grid_sample(backend, mode):
    x = sparse(cloud(60, (5, 5, 5), duplicates=4), 3, shape=5)
    points = (torch.rand(2, 50, 3, device=DEVICE) * 7 - 1) * 0.25
    batch = torch.arange(2, device=DEVICE).repeat_interleave(50)
    got = sg.devoxelize(x, points.flatten(0, 1), 0.25, batch, mode=mode)

    def sample(dense):
        grid = (points.flip(-1) / 0.25 / 5 * 2 - 1)[:, :, None, None]
        values = torch.nn.functional.grid_sample(dense, grid, mode.replace("tri", "bi"), align_corners=False)
        return values.flatten(2).mT.flatten(0, 1)

    occupied = sample(x.with_features(torch.ones_like(x.features)).dense().clamp(max=1))
    want = sample(x.dense()) / occupied.clamp(min=1e-12)
    assert_close(got, want, 1e-4)
    assert_close(*(torch.autograd.grad(y.square().sum(), x.features)[0] for y in (got, want)), 1e-4)


@pytest.mark.parametrize("workers", [0, 1])
@pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")
def test_collate_in_a_data_loader(workers):
    clouds = [sparse(cloud(rows, batch=1).cpu(), 2, shape=9) for rows in (5, 0, 3, 0)]
    samples = [
        {"x": x.with_features(x.features.detach()), "labels": x.coords[:, 1].numpy(), "id": (i, "scan")}
        for i, x in enumerate(clouds)
    ]
    (batch,) = DataLoader(samples, 4, collate_fn=sg.collate, num_workers=workers, pin_memory=DEVICE.type == "cuda")
    x = batch["x"]
    assert x.batch_size == 4 and x.coords[:, 0].tolist() == [0] * 5 + [2] * 3
    assert torch.equal(x.dense()[2], clouds[2].dense()[0]) and torch.equal(batch["labels"], x.coords[:, 1])
    assert batch["id"][0].tolist() == [0, 1, 2, 3] and list(batch["id"][1]) == ["scan"] * 4
    with pytest.raises(ValueError, match="samples 0 and 1 have different channel counts: 2 and 3"):
        sg.collate([clouds[0], sparse(clouds[0].coords, 3, shape=9)])


OPERATIONS = {
    "numbers": lambda x, t: 2 ** (1 - 3 / (abs(-x) * np.float32(2) + 1) / 4) - 0.5,
    "channels": lambda x, t: (t[0] * x - t[1]) / t[2] + t[3, :1],
    "rows": lambda x, t: (t[:, :1] + x) ** 2 * t,
    "itself": lambda x, t: sum([x, x * x[:, :1]]) - x / (x * x + 1),
    "matrix": lambda x, t: x @ t[:3, :2],
}


@pytest.mark.parametrize("name", OPERATIONS)
def test_arithmetic_is_that_of_the_features(name):
    x, operand = sparse(cloud(9, duplicates=2), 3), torch.rand(11, 3, device=DEVICE) + 1
    y = OPERATIONS[name](x, operand)
    assert y._grid is x._grid and torch.equal(y.features, OPERATIONS[name](x.features, operand))


def test_a_difference_lies_on_the_union():
    x, y = (sparse(cloud(30, seed=seed), 2, shape=7) for seed in range(2))
    assert torch.equal((x - y).dense(), x.dense() - y.dense())
    with pytest.raises(ValueError, match="a product, quotient or power needs the same voxels"):
        x * y


@pytest.mark.parametrize(("channels", "size"), [(3, (2, 3)), (3, (9,)), (1, (9,)), (3, (1, 9, 3))])
def test_an_operand_that_does_not_fit_is_refused(channels, size):
    with pytest.raises(ValueError, match=r"does not fit features.*sg\.broadcast"):
        sparse(cloud(9), channels) * torch.ones(size, device=DEVICE)


@pytest.mark.parametrize("rows", [slice(1, 7, 2), [4, -1, 4], np.arange(9) > 5, torch.arange(9) < 2, []], ids=str)
def test_indexing(rows):
    x = sparse(cloud(9), 3, batch_size=4)
    y = x[rows, 1:]
    assert torch.equal(y.coords, x.coords[rows]) and torch.equal(y.features, x.features[rows, 1:])
    assert len(y) == len(y.features) and y and y.batch_size == 4
    got, want = (torch.autograd.grad(f.sum(), x.features)[0] for f in (y.features, x.features[rows, 1:]))
    assert torch.equal(got, want)


def test_what_indexing_refuses():
    x = sparse(cloud(9), 3)
    assert len(x[x.features[:, :1] > 0]) == (x.features[:, 0] > 0).sum()
    for index in (0, (slice(None), 0), x.features > 0, None, (..., ..., ...)):
        with pytest.raises(IndexError, match=r"x\.unbind\(\) gives its samples"):
            x[index]
    with pytest.raises(TypeError, match="not iterable"):
        list(x)


def test_samples_keep_their_rows_and_ancestry():
    coords = cloud(40, batch=3)
    x = sparse(coords[coords[:, 0] != 1], 2, shape=8, batch_size=4)
    y, unpool = sg.nn.AvgPool3d(2)(x), sg.nn.Unpool3d(2)
    parts, whole = y.unbind(), unpool(y)
    assert [len(part) > 0 for part in parts] == [True, False, True, False] and parts[0].stride == (2, 2, 2)
    assert torch.equal(sg.collate(parts).dense(), y.dense())
    for part, rows in zip(parts, x.rows_by_sample(), strict=True):
        assert torch.equal(unpool(part).features, whole.features[rows])
        assert torch.equal(unpool(part).coords[:, 1:], x.coords[rows, 1:])
    assert torch.autograd.grad(parts[2].features.sum(), x.features)[0].any(1).tolist() == (x.coords[:, 0] == 2).tolist()
    assert sparse(cloud(0), 2).unbind() == ()


@pytest.mark.parametrize("name", ["cpu", "cutlass"])
def test_dense_works_whichever_back_end_is_forced(name):
    x = sg.SparseTensor(torch.tensor([[2.0], [3.0]]), torch.tensor([[0, 0], [0, 2]]), shape=3)
    with sg.use_backend(name):
        for device in ("cpu", DEVICE):
            assert x.to(device).dense().tolist() == [[[2.0, 0.0, 3.0]]]
