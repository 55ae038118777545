"""Training on augmented crops."""

import functools
import math
from collections.abc import Sequence
from pathlib import Path

import torch
from torch import Tensor
from tqdm import trange

from segmenter import features, files
from segmenter.classes import IGNORED
from segmenter.network import Segmenter

_CROPS_PER_STEP = 4
_CACHED_CLOUDS = 32
_LEARNING_RATE = 0.01

Sample = tuple[Tensor, Tensor, Tensor]  # positions, features, labels


def fit(model: Segmenter, paths: Sequence[Path], steps: int, points: int) -> None:
    usable = list(paths)

    @functools.lru_cache(_CACHED_CLOUDS)
    def load(path: Path) -> Sample:
        cloud = files.read(path, labelled=True)
        assert cloud.codes is not None
        xyz, described, finite = features.describe(cloud, model.voxel_size)
        return xyz, described, torch.from_numpy(model.scheme.decode(cloud.codes[finite]))

    def draw() -> Sample:
        while usable:
            path = usable[int(torch.randint(len(usable), ()))]
            if bool((load(path)[2] != IGNORED).any()):
                return _augment(_crop(load(path), -(-points // _CROPS_PER_STEP)), model.voxel_size)
            progress.write(f"Skipping {path}: no point has one of the `{model.scheme.name}` classes")
            usable.remove(path)
        raise ValueError(f"no training file has a point in the `{model.scheme.name}` classes")

    model.train()
    optimizer = torch.optim.AdamW(model.parameters(), _LEARNING_RATE, weight_decay=0.05)
    schedule = torch.optim.lr_scheduler.LambdaLR(optimizer, lambda step: _rate(step / steps))
    progress = trange(steps, desc="train", unit="step", mininterval=1)
    for _ in progress:
        crops = [draw() for _ in range(_CROPS_PER_STEP)]
        batch = torch.repeat_interleave(torch.tensor([len(crop[0]) for crop in crops])).to(model.device)
        xyz, described, labels = (torch.cat(parts).to(model.device) for parts in zip(*crops, strict=True))
        loss = torch.nn.functional.cross_entropy(model(xyz, described, batch), labels, ignore_index=IGNORED)
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        schedule.step()
        progress.set_postfix(loss=f"{loss.item():.3f}", refresh=False)


def _rate(done: float) -> float:
    """A short warm-up, then a cosine."""
    return min(0.1 + done * 18, 1) * (1 + math.cos(math.pi * done)) / 2


def _crop(sample: Sample, points: int) -> Sample:
    """The points nearest, in plan, to a random labelled one, which becomes the origin."""
    xyz, described, labels = sample
    labelled = (labels != IGNORED).nonzero()[:, 0]
    xyz = xyz - xyz[labelled[torch.randint(len(labelled), ())]]
    nearest = xyz[:, :2].square().sum(1).topk(min(points, len(xyz)), largest=False, sorted=False).indices.sort().values
    return xyz[nearest], described[nearest], labels[nearest]


def _augment(sample: Sample, voxel_size: float) -> Sample:
    """Turn, mirror, scale and shift the crop, and vary its brightness."""
    xyz, described, labels = sample
    angle, mirror, scale, brightness = torch.rand(4).tolist()
    cos, sin, sign = math.cos(angle * math.tau), math.sin(angle * math.tau), math.copysign(1, mirror - 0.5)
    turn = xyz.new_tensor([[cos * sign, sin * sign, 0], [-sin, cos, 0], [0, 0, 1]]) * (0.85 + 0.3 * scale)
    described[:, features.INTENSITY] *= 0.8 + 0.4 * brightness
    return xyz @ turn + torch.rand(3) * 64 * voxel_size, described, labels
