"""Samples as data sets make them."""

import dataclasses
from pathlib import Path
from typing import NamedTuple

import numpy as np
import pytest
import torch

import spconv_gs as sg


def sample(points, objects):
    xyz = torch.rand(points, 3) * 3
    x, inverse, labels, counts = sg.voxelize(xyz, xyz, 1.0, labels=torch.randint(3, (points,)), return_counts=True)
    return {
        "x": x,
        "inverse": inverse,
        "labels": labels,
        "counts": counts,
        "points": xyz,
        "batch": sg.sample_indices(points),
        "image": torch.rand(3, 5, 6),
        "photo": np.zeros((5, 6, 3), np.uint8),
        "camera": {"pose": np.eye(4), "intrinsics": torch.eye(3), "shift": torch.ones(3)},
        "names": ["car"] * objects,
        "classes": [7] * objects,
        "masks": [torch.ones(2, 2)] * objects,
        "boxes": np.ones((objects, 7)),
        "strings": np.array(["car"] * objects),
        "path": Path("scan"),
        "nothing": None,
        "maybe": torch.ones(2) if objects else None,
    }


def test_real_samples():
    samples = [sample(30, 2), sample(50, 0)]
    batch = sg.collate([samples[0], None, samples[1]])
    assert batch["x"].batch_size == 2 and batch["nothing"] is None
    assert torch.equal(batch["batch"], batch["x"].coords[batch["inverse"], 0].long())
    assert torch.equal(sg.voxelize(batch["points"], batch["points"], 1.0, batch["batch"])[0].coords, batch["x"].coords)
    for name in ("labels", "counts", "points"):
        assert torch.equal(batch[name], torch.cat([each[name] for each in samples]))
    assert torch.equal(batch["image"][1], samples[1]["image"]) and batch["photo"].shape == (2, 5, 6, 3)
    assert [part.shape for part in batch["camera"].values()] == [(2, 4, 4), (2, 3, 3), (6,)]
    assert batch["boxes"].shape == (2, 7)
    for name in ("names", "classes", "masks", "strings", "path", "maybe"):
        assert all(got is each[name] for got, each in zip(batch[name], samples, strict=True)), name


@pytest.mark.parametrize("size", [1, 2])
def test_a_field_keeps_its_form_when_lengths_happen_to_agree(size):
    batch = sg.collate([sample(3, 2) for _ in range(size)])
    assert batch["names"] == [["car", "car"]] * size and batch["classes"] == [[7, 7]] * size
    assert batch["points"].shape == (3 * size, 3) and batch["boxes"].shape == (2 * size, 7)
    assert batch["camera"]["pose"].shape == (size, 4, 4)


def test_rules():
    rules = {"camera": "stack", "intrinsics": "join", "boxes": "list", "masks": "list", "classes": "join"}
    batch = sg.collate([sample(9, 2), sample(9, 2)], rules)
    assert [part.shape for part in batch["camera"].values()] == [(2, 4, 4), (6, 3), (2, 3)]
    assert type(batch["boxes"]) is list and len(batch["masks"][1]) == 2 and batch["classes"].tolist() == [7] * 4
    first, (second,) = sg.collate([(torch.ones(2), (torch.ones(2),))] * 3, {0: "stack"})
    assert (first.shape, second.shape) == ((3, 2), (6,))


def test_images_of_different_sizes_are_listed():
    assert [image.shape for image in sg.collate([torch.ones(3, 4, 5), torch.ones(3, 6, 5)])] == [(3, 4, 5), (3, 6, 5)]


class Pair(NamedTuple):
    rows: torch.Tensor
    shift: torch.Tensor


@dataclasses.dataclass(frozen=True)
class Record:
    rows: torch.Tensor
    shift: torch.Tensor


@pytest.mark.parametrize("kind", [Pair, Record])
def test_records_keep_their_type(kind):
    batch = sg.collate([kind(torch.ones(5), torch.ones(3))] * 2, {"shift": "stack"})
    assert type(batch) is kind and (batch.rows.shape, batch.shift.shape) == ((10,), (2, 3))


@pytest.mark.parametrize(
    ("rules", "message"),
    [
        ({"imgae": "stack"}, r"rules for \['imgae'\], which the samples do not have"),
        ({"image": "pad"}, "must be one of"),
        ({"x": "stack"}, "field 'x' holds sparse tensors"),
        ({"boxes": "stack"}, r"field 'boxes' has shapes \[\(1, 7\), \(2, 7\)\], which collate cannot stack"),
    ],
)
def test_bad_rules_are_refused(rules, message):
    with pytest.raises(ValueError, match=message):
        sg.collate([sample(9, 1), sample(9, 2)], rules)


def test_bad_samples_are_refused():
    with pytest.raises(ValueError, match="at least one sample that is not None"):
        sg.collate([None])
    with pytest.raises(ValueError, match="cannot join: give it the rule 'list'"):
        sg.collate([torch.ones(2, 5), torch.ones(2, 6)])
    with pytest.raises(ValueError, match=r"point into \[1, 1\] rows"):
        sg.collate([(sg.collate([sample(30, 0)["x"]] * 2), sg.sample_indices(4))] * 2)
