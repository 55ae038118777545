"""The training loop, on one rank or several."""

import math
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from tqdm import tqdm

from spconv_gs.segmentation import checkpoint, crops
from spconv_gs.segmentation.classes import IGNORED
from spconv_gs.segmentation.files import Reader
from spconv_gs.segmentation.network import Segmenter
from spconv_gs.segmentation.ranks import Ranks
from spconv_gs.segmentation.survey import Surveyed

_LEARNING_RATE, _FINE_TUNING_RATE = 0.01, 0.002


class Run(NamedTuple):
    sources: list[Surveyed]
    reader: Reader
    steps: int
    points: int
    seed: int
    # The digest of the model file that is fine-tuned.
    start: str | None
    # Where the run is saved as it goes, and how often.
    saved: Path
    save_every: int

    def settings(self) -> dict[str, Any]:
        """What a saved run must share with this one to be the same run."""
        return {
            "--train": [[each.path.name, each.points] for each in self.sources],
            "points or labels": [each.digest for each in self.sources],
            "--units": sorted({each.units[:2] for each in self.sources if not each.units.are_metres}),
            "--steps": self.steps,
            "--points": self.points,
            "--seed": self.seed,
            "--init": self.start,
        }


def fit(model: Segmenter, run: Run, ranks: Ranks, resumes: bool) -> None:
    peak_rate = _FINE_TUNING_RATE if run.start else _LEARNING_RATE
    optimizer = torch.optim.AdamW(model.parameters(), peak_rate, weight_decay=0.05)
    first = checkpoint.resume(run.saved, model, optimizer, run.settings()) if resumes and run.saved.exists() else 0
    if len(set(ranks.gather(first))) > 1:
        raise ValueError(f"the ranks see different versions of {run.saved}: put --out in a folder that they all share")
    if first:
        ranks.say(f"Resuming after step {first}, from {run.saved}")
    shared = ranks.share(model.train())
    steps = range(first, run.steps)
    batches = crops.batches(model, run.sources, run.reader, steps, run.points, run.seed % 2**64, ranks.rank)
    progress = tqdm(steps, "train", run.steps, unit="step", initial=first, mininterval=1, disable=ranks.rank > 0)
    for step, batch in zip(progress, batches, strict=True):
        optimizer.param_groups[0]["lr"] = peak_rate * _rate(step / run.steps)
        loss = loss_of(shared, batch, ranks)
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        progress.set_postfix(loss=f"{loss.item():.3f}", refresh=False)
        if ranks.rank == 0 and (step + 1) % run.save_every == 0:
            state = {"step": step + 1, "optimizer": optimizer.state_dict(), "settings": run.settings()}
            checkpoint.save(model, run.saved, state)


def loss_of(model: nn.Module, batch: list[crops.Crop], ranks: Ranks) -> Tensor:
    """Its mean over the ranks, which DDP takes, is the mean over all their labelled points."""
    samples = torch.repeat_interleave(torch.tensor([len(crop.xyz) for crop in batch])).to(ranks.device)
    xyz, described, labels = (torch.cat(parts).to(ranks.device) for parts in zip(*batch, strict=True))
    total = nn.functional.cross_entropy(model(xyz, described, samples), labels, ignore_index=IGNORED, reduction="sum")
    return total / ranks.mean((labels != IGNORED).sum().float()).clamp(min=1 / ranks.size)


def _rate(done: float) -> float:
    """A short warm-up, then a cosine."""
    return min(0.1 + done * 18, 1) * (1 + math.cos(math.pi * done)) / 2
