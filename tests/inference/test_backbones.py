"""Models as people write them are captured, with a graph on each side of what cannot be."""

import logging
import subprocess
import sys

import numpy as np
import pytest
import torch
from torch import nn

import spconv_gs as sg
import spconv_gs.compat.pytorch as spconv
from helpers import DEVICE, cloud
from networks import SHAPE, CompatBlock, settled
from optimizing import check, is_traced, replays
from spconv_gs._torch import IS_REPLICA
from spconv_gs.compat.spconv.adapters import optimize_backbones
from spconv_gs.compat.spconv.pytorch.conv import SparseConvolution


def stage(layer):
    return spconv.SparseSequential(layer, nn.BatchNorm1d(layer.out_channels), nn.ReLU())


class Detector(nn.Module):
    def __init__(self):
        super().__init__()
        self.shape = np.array(SHAPE[::-1])[::-1] + np.array([1, 0])
        self.stem = stage(spconv.SubMConv2d(4, 16, 3, indice_key="a"))
        self.down = stage(spconv.SparseConv2d(16, 16, 3, 2, 1, bias=False))

    def forward(self, batch):
        x = spconv.SparseConvTensor(batch["features"], batch["coords"].int(), self.shape, batch["batch_size"])
        x = self.stem(x) if batch.get("gain") is None else self.stem(x.replace_feature(x.features * batch["gain"]))
        batch.update(out=self.down(x), scales={"first": x}, stride=2)
        del batch["features"]
        return batch


def batch_of(rows, **others):
    features, coords = torch.randn(rows, 4, device=DEVICE), cloud(rows, SHAPE, seed=rows)
    return {"features": features, "coords": coords.float(), "batch_size": np.int64(2), **others}


def test_a_detector_reads_and_writes_its_dict(triton):
    net = settled(Detector())
    fast = sg.optimize(net)
    for rows in (50, 40, 45):
        batch = batch_of(rows, frame=f"frame {rows}", boxes=torch.rand(rows % 7), **{f"key {rows}": (rows,)})
        assert check(net, fast, batch) is batch
    check(net, fast, batch_of(40, gain=2.0))
    assert is_traced(fast) and replays(fast) == [3, 1]


class Segmenter(Detector):
    def forward(self, given):
        sample = torch.arange(len(given["counts"]), device=DEVICE).repeat_interleave(given["counts"])
        shape = (given["cells"].max(0).values + 9).tolist()
        coords = torch.cat([sample[:, None].int(), given["cells"].int()], 1).contiguous()
        y = self.down(self.stem(spconv.SparseConvTensor(given["features"], coords, shape, sample[-1].tolist() + 1)))
        return y.features, y.spatial_shape, y.batch_size


def test_a_shape_and_a_batch_size_may_come_from_the_data(triton):
    net = settled(Segmenter())
    fast = sg.optimize(net)
    for counts, extent in [([30, 20], (21, 18)), ([40], (9, 30)), ([10, 15, 20], (14, 14))]:
        cells, features = cloud(sum(counts), extent, 1)[:, 1:].long(), torch.randn(sum(counts), 4, device=DEVICE)
        check(net, fast, {"counts": torch.tensor(counts, device=DEVICE), "cells": cells, "features": features})
    assert is_traced(fast) and replays(fast) == [3]


class Flattening(Detector):
    def __init__(self):
        super().__init__()
        self.out = stage(spconv.SubMConv1d(16, 16, 3))

    def forward(self, batch):
        fine = self.stem(spconv.SparseConvTensor(batch["features"], batch["coords"].int(), self.shape, 2))
        coarse = self.down(fine)
        coarse.indices[:, 1:] *= 2
        columns, inverse = torch.cat([fine.indices, coarse.indices])[:, [0, 2]].unique(dim=0, return_inverse=True)
        sums = fine.features.new_zeros(columns.shape[0], 16)
        sums.index_add_(0, inverse, torch.cat([fine.features, coarse.features]))
        return self.out(spconv.SparseConvTensor(sums, columns, self.shape[1:], 2)), coarse


def test_what_cannot_be_captured_ends_one_graph_and_is_reported_once(triton, caplog):
    net = settled(Flattening())
    fast = sg.optimize(net)
    with caplog.at_level(logging.WARNING, "spconv_gs"):
        for rows in (50, 30, 40):
            check(net, fast, batch_of(rows))
    assert is_traced(fast) and replays(fast) == [3, 3]
    (warning,) = caplog.messages
    assert f"{__file__}:" in warning and "`unique` runs eagerly" in warning and "move it before" in warning


class Interrupted(Detector):
    def __init__(self, between):
        super().__init__()
        self.between, self.block = between, CompatBlock(16, "b")
        self.up = spconv.SparseInverseConv2d(16, 4, 3, indice_key="down")
        self.down[0].indice_key = "down"

    def forward(self, batch):
        x = self.down(self.stem(spconv.SparseConvTensor(batch["features"], batch["coords"].int(), self.shape, 2)))
        return self.up(self.block(x.replace_feature(self.between(x.features))))


def masked(features):
    view = features[:, :3]
    features[features > 0.5] = -1
    return features + view.sum(1, keepdim=True)


@pytest.mark.parametrize("between", [lambda features: features.softmax(0), masked])
def test_grids_reach_the_next_graph(triton, between):
    net = settled(Interrupted(between))
    fast = sg.optimize(net)
    for rows in (40, 30):
        check(net, fast, batch_of(rows))
    assert is_traced(fast) and replays(fast) == [2, 2]


PROGRAM = """
import torch, spconv.pytorch as spconv
from torch import nn

class Backbone(nn.Module):
    def __init__(self):
        super().__init__()
        layers = spconv.SubMConv2d(4, 8, 3), nn.BatchNorm1d(8), nn.ReLU(), spconv.SparseConv2d(8, 8, 2, 2)
        self.layers = spconv.SparseSequential(*layers)

    def forward(self, features, coords):
        return self.layers(spconv.SparseConvTensor(features, coords, [8, 8], 1)).dense()

class Model(nn.Module):
    def __init__(self):
        super().__init__()
        self.backbone, self.head = Backbone(), nn.Conv2d(8, 1, 1)

    def forward(self, *inputs):
        loss = self.head(self.backbone(*inputs)).square().mean()
        print(loss.item())
        return loss

torch.manual_seed(0)
model = Model()
optimizer = torch.optim.SGD(model.parameters(), 0.1)
for step in range(4):
    coords = (torch.rand(1, 8, 8) < 0.5).nonzero().int()
    model(torch.randn(len(coords), 4), coords).backward()
    optimizer.step()
import spconv_gs
print(spconv_gs.report(model))
"""


class Outer(nn.Module):
    def __init__(self):
        super().__init__()
        self.backbone, self.head = Detector(), Head()

    def forward(self, batch):
        return self.head(self.backbone(batch))


class Head(nn.Module):
    def __init__(self):
        super().__init__()
        self.layer = spconv.SubMConv2d(16, 2, 3)

    def forward(self, batch):
        return self.layer(batch["out"])


def test_a_single_layer_or_a_replica_is_no_backbone(monkeypatch, capsys):
    monkeypatch.setattr(SparseConvolution, "forward", SparseConvolution.forward)
    optimize_backbones()
    net, replica = settled(Outer()), settled(Outer())
    for module in replica.modules():
        setattr(module, IS_REPLICA, True)
    for each in (net, replica):
        each(batch_of(30))
    optimizing, leaving = capsys.readouterr().err.splitlines()
    assert "optimizing Detector" in optimizing and "leaving Head" in leaving and "forward" not in vars(net.head)


def test_the_command_optimizes_the_backbone_of_a_program(tmp_path):
    (program := tmp_path / "train.py").write_text(PROGRAM)
    plain, fast = (
        subprocess.run(
            [sys.executable, "-m", "spconv_gs.compat", *options, program], capture_output=True, text=True, check=True
        )
        for options in ([], ["--optimize"])
    )
    (*want, said), (*got, folded, _) = plain.stdout.splitlines(), fast.stdout.splitlines()
    assert list(map(float, got)) == pytest.approx(list(map(float, want)), 1e-4) and said == "not optimized"
    assert folded.startswith("backbone: 2 convolutions; folded in: 1 norms")
    assert fast.stderr.count("optimizing") == fast.stderr.count("optimizing Backbone in place") == 1
