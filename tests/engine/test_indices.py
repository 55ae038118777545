"""After `collate`, indices from `voxelize` and their copies read their own sample, or they were refused."""

import collections
import copy
import io
from pathlib import Path

import numpy as np
import pytest
import torch
from torch.utils.data import DataLoader

import spconv_gs as sg
from helpers import DEVICE, WHOLE_GRAPHS

SIZES = [[(1, 1), (1, 1)], [(30, 3), (0, 1), (9, 2)], [(300, 9), (900, 20)]]
each_size = pytest.mark.parametrize("sizes", SIZES)
REMEDY = r"Pass sg.row_indices\(field, len\(x.features\)\) if they are its rows"


def scan(points, extent):
    """Each point's feature names its voxel and its scan."""
    xyz = torch.rand(points, 2) * extent
    named = xyz.floor() @ torch.tensor([[100.0], [1]]) + torch.randint(1000, ()) * 10_000
    return *sg.voxelize(xyz, named, 1.0, reduce="first"), named


def saved(values):
    torch.save(values, file := io.BytesIO())
    return torch.load(io.BytesIO(file.getvalue()), weights_only=True)


def every(step, values):
    return torch.arange(len(values)) % step == 0


def assigned(values):
    target = torch.full(values.shape, -1)
    target[every(1, values)] = values
    return target


# Each takes a tensor with a row for each point.
COPIES = {
    "itself": lambda t: t,
    "clone": torch.clone,
    "deepcopy": copy.deepcopy,
    "copy": copy.copy,
    "saved": saved,
    "int32": lambda t: t.to(torch.int32).contiguous().cpu(),
    "view": lambda t: t.data.unsqueeze(1)[:5, 0],
    "in place": lambda t: t.clone().unsqueeze_(0).squeeze_(0).share_memory_(),
    "small selection": lambda t: t[every(100, t)],
    "shuffled": lambda t: t.flip(0).roll(3, 0).index_select(0, torch.arange(len(t) // 2)),
    "chunk": lambda t: t.tensor_split(3)[0],
    "device": lambda t: t.to(DEVICE).cpu(),
}


@each_size
def test_copies_read_their_own_sample(sizes):
    scans = [scan(*size) for size in sizes]
    for name, treat in COPIES.items():
        x, inverse, named = sg.collate([(x, treat(inverse), treat(named)) for x, inverse, named in scans])
        assert type(inverse) is torch.Tensor and x.features[inverse].tolist() == named.tolist(), name


def test_sorted_indices_are_shifted_and_their_positions_are_not():
    first, second = scan(30, 3)[:2], scan(9, 2)[:2]
    _, (rows, counts) = sg.collate([(x, inverse.unique(return_counts=True)) for x, inverse in (first, second)])
    assert rows.tolist() == list(range(len(rows)))
    assert counts.tolist() == first[1].bincount().tolist() + second[1].bincount().tolist()


@each_size
def test_computed_indices_are_refused(sizes):
    scans = [scan(*size) for size in sizes]
    for treat in (
        lambda i: i + 0,
        lambda i: torch.where(every(2, i), i, -1)[:3],
        lambda i: torch.cat([i, i]),
        lambda i: i.clone().add_(1),
        lambda i: torch.add(i, 0, out=torch.empty(len(i), dtype=torch.long)),
        assigned,
    ):
        with pytest.raises(ValueError, match=f"computed from row indices into a sample. {REMEDY}"):
            sg.collate([(x, inverse, treat(inverse)) for x, inverse, _ in scans])


OUTSIDE = [torch.Tensor.numpy, np.asarray, lambda i: torch.tensor(i.tolist()).long(), lambda i: i.double().long()]


@each_size
@pytest.mark.parametrize("leave", OUTSIDE)
def test_indices_that_left_torch_are_refused(sizes, leave):
    for select, beside in ((slice(None), False), (slice(None), True), (slice(None, None, 100), True)):
        samples = [saved(scan(*size)[:2]) for size in sizes]
        samples = [(x.with_features(x.features + 1), leave(i.clone())[select], i if beside else 0) for x, i in samples]
        with pytest.raises(ValueError, match=f"would all read sample 0. {REMEDY}"):
            sg.collate(samples)


@pytest.mark.parametrize("treat", [lambda indices: tuple(indices.tolist()), torch.tensor])
@pytest.mark.filterwarnings("ignore:To copy construct")
def test_the_smallest_copies_are_refused(treat):
    with pytest.raises(ValueError, match=REMEDY):
        sg.collate([(x, treat(inverse)) for x, inverse, _ in (scan(1, 1), scan(1, 1))])


def test_a_selection_that_a_constructor_copied_is_refused():
    with pytest.raises(ValueError, match=REMEDY):
        sg.collate([(x, torch.as_tensor(i[3:5], dtype=torch.int32)) for x, i, _ in (scan(30, 3), scan(9, 2))])


def test_all_the_indices_are_recognised_beside_a_tensor_that_was_made_anew():
    samples = [(sg.SparseTensor(x.features, x.coords), np.asarray(i)) for x, i, _ in (scan(30, 3), scan(9, 2))]
    with pytest.raises(ValueError, match=REMEDY):
        sg.collate(samples)


@each_size
def test_labels_are_joined_as_they_are(sizes):
    samples = []
    for x, inverse, _ in (scan(*size) for size in sizes):
        rows, labels = len(x.features), torch.randint(3, inverse.shape)
        of_voxels = torch.zeros(inverse.max() + 1 if rows else 0, dtype=torch.long).scatter_(0, inverse, labels)
        of_voxels[inverse] = labels
        made = [of_voxels[inverse], inverse.bincount(), inverse.argsort(), torch.zeros_like(inverse)]
        samples.append((x, inverse, labels, of_voxels, torch.arange(rows), torch.ones(2).long(), *made))
    for column, joined in list(enumerate(sg.collate(samples)))[2:]:
        assert torch.equal(joined, torch.cat([sample[column] for sample in samples])), column
    anew = [(sg.SparseTensor(x.features, x.coords), ids) for x, _, _, _, ids, *_ in samples]
    assert torch.equal(sg.collate(anew)[1], sg.collate(samples)[4])


def test_labels_need_no_indices_beside_them():
    clouds = scan(300, 9)[0], scan(900, 20)[0]
    samples = [(x, torch.arange(len(x.features)) % 3, torch.arange(500) % 3, torch.tensor([0])) for x in clouds]
    assert sg.collate(samples)[2].tolist() == samples[0][2].tolist() * 2


def test_labels_after_indices_went_through_numpy():
    samples = []
    for x, inverse, _ in (scan(300, 9), scan(900, 20)):
        of_voxels, boxes = np.arange(len(x.features)) % 3, np.array([2, 0])
        samples.append((x, inverse, of_voxels, of_voxels[inverse.numpy()], boxes + 10**6, sg.row_indices(boxes, None)))
    _, inverse, of_voxels, of_points, _, boxes = sg.collate(samples)
    assert torch.equal(of_voxels[inverse], of_points) and boxes.tolist() == [2, 0, 2, 0]


@pytest.mark.parametrize("workers", [0, 1])
@pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")
def test_indices_in_nested_samples_through_a_loader(workers):
    scans = scan(50, 4), scan(0, 1), scan(300, 9), scan(7, 2)
    samples = [{"some": [inverse[every(3, named)], named[every(3, named)]], "x": x} for x, inverse, named in scans]
    halves = DataLoader(samples, 2, collate_fn=sg.collate, num_workers=workers, pin_memory=DEVICE.type == "cuda")
    singly = list(DataLoader(samples, None, num_workers=workers))
    for batch in (*halves, sg.collate(singly), sg.collate([sg.collate(samples[:3]), samples[3]])):
        assert torch.equal(batch["x"].features[batch["some"][0]], batch["some"][1])


def test_marking_indices():
    sample, scans = collections.namedtuple("Sample", "x inverse named"), [scan(300, 9), scan(20, 3)]
    batch = sg.collate([sample(x, sg.row_indices(i.numpy(), len(x.features))[::2], f[::2]) for x, i, f in scans])
    assert torch.equal(batch.x.features[batch.inverse], batch.named)
    assert sg.collate([sg.row_indices([0, -1], 2), sg.row_indices([-1, 2], 3)]).tolist() == [0, -1, -1, 4]
    assert f"{sg.row_indices([7], 9)[0]:03d}" == "007"
    with pytest.raises(ValueError, match="If they still hold after the voxels changed"):
        sg.collate([(x.prune(x.coords[:, 1] > 0), inverse) for x, inverse, _ in scans])
    with pytest.raises(ValueError, match="but not in sample 1"):
        sg.collate([scans[0][1], scans[1][1].numpy()])
    with pytest.raises(ValueError, match="sample 0 point into 2 rows, but reach 2"):
        sg.collate([sg.row_indices([2], 2)])
    with pytest.raises(ValueError, match="rows must be a number of rows or None, got -2"):
        sg.row_indices([0], -2)


def test_samples_that_were_stored_with_a_mark_on_plain_tensors():
    samples = torch.load(Path(__file__).parents[1] / "stored" / "ed09846" / "samples.pt", weights_only=True)
    x, inverse = sg.collate([(x, inverse[1:]) for x, inverse in samples])
    assert x.features[inverse].tolist() == [[1], [2]]


def test_a_compiled_function_takes_indices():
    x, inverse, named = scan(20, 3)
    read = torch.compile(lambda features, rows: (features * 2)[rows.int()], backend="aot_eager", fullgraph=WHOLE_GRAPHS)
    assert torch.equal(read(x.features, inverse), named * 2)
