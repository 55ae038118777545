"""Fits a small U-Net to one labelled scan, and exports it for label_scan.cpp.

Without a scan it makes up a street to learn from, and writes another, `street.bin`, beside the model.
"""

import argparse
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

import spconv_gs as sg

VOXEL_SIZE = 0.2
# SemanticKITTI's numbers. Those of moving things, from 252 on, are left out.
CAR, ROAD, BUILDING, CLASSES = 10, 40, 50, 100


def block(layer: nn.Module, channels: int) -> nn.Module:
    return nn.Sequential(layer, sg.nn.BatchNorm(channels), sg.nn.ReLU())


class UNet(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.stem = block(sg.nn.SubMConv3d(2, 16, 3), 16)
        self.coarse = nn.Sequential(
            block(sg.nn.Conv3d(16, 32, 2, stride=2), 32),
            block(sg.nn.SubMConv3d(32, 32, 3), 32),
            block(sg.nn.InverseConv3d(32, 16, 2, stride=2), 16),
        )
        self.head = nn.Sequential(block(sg.nn.SubMConv3d(32, 32, 3), 32), sg.nn.Linear(32, CLASSES))

    def forward(self, x: sg.SparseTensor) -> sg.SparseTensor:
        x = self.stem(x)
        return self.head(sg.cat([self.coarse(x), x]))


def street(seed: int) -> tuple[Tensor, Tensor]:
    """Points with their labels: a road between two walls, with the roofs of some cars."""
    torch.manual_seed(seed)
    # Each with its label, its corner, its size and its number of points.
    boxes: list[Any] = [(ROAD, (-15, -5, -1.75), (30, 10, 0.05), 4000)]
    boxes += [(BUILDING, (-15, side, -1.7), (30, 0.1, 4), 1500) for side in (-6, 6)]
    boxes += [
        (CAR, (float(x), float(y), -0.6), (4, 2, 0.4), 300) for x, y in (torch.rand(4, 2) - 0.6) * torch.tensor([24, 7])
    ]
    xyz = torch.cat(
        [torch.tensor(corner) + torch.rand(count, 3) * torch.tensor(size) for _, corner, size, count in boxes]
    )
    labels = torch.cat([torch.full((count,), label) for label, *_, count in boxes])
    return torch.cat([xyz, torch.rand(len(xyz), 1)], 1), labels


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("out", type=Path)
    parser.add_argument("--scan", nargs=2, type=Path, metavar=("BIN", "LABEL"), help="a frame of SemanticKITTI")
    parser.add_argument("--target", default="cpu", help="cpu, cuda, or an architecture such as sm_87")
    parser.add_argument("--steps", type=int, default=40)
    given = parser.parse_args()

    if given.scan:
        points = torch.from_numpy(np.fromfile(given.scan[0], np.float32).reshape(-1, 4))
        labels = torch.from_numpy(np.fromfile(given.scan[1], np.int32) & 0xFFFF).long()
        labels[labels >= CLASSES] = 0
    else:
        given.out.parent.mkdir(parents=True, exist_ok=True)
        street(1)[0].numpy().tofile(given.out.with_name("street.bin"))
        points, labels = street(0)
    # The features are the points' last two columns: the height and the remission.
    x, _, targets = sg.voxelize(points[:, :3], points[:, 2:], VOXEL_SIZE, labels=labels)

    model = UNet()
    optimizer = torch.optim.Adam(model.parameters(), 0.02)
    for _ in range(given.steps):
        optimizer.zero_grad()
        nn.functional.cross_entropy(model(x).features, targets).backward()
        optimizer.step()

    sg.export(
        model,
        x,
        given.out,
        max_voxels=60_000,
        target=given.target,
        outputs=lambda y: {"logits": y.features},
        voxelizer=sg.Voxelizer(VOXEL_SIZE, max_points=150_000, columns=4),
    )
    print(f"Wrote {given.out}")


if __name__ == "__main__":
    main()
