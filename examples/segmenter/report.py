"""Scores over points, and a picture of prediction beside truth."""

from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np
from matplotlib.colors import to_rgba_array
from matplotlib.figure import Figure
from matplotlib.patches import Patch
from tqdm import tqdm

from segmenter import files
from segmenter.classes import IGNORED, Scheme
from segmenter.network import Segmenter

_DRAWN_POINTS = 400_000


class Scores(NamedTuple):
    confusion: np.ndarray  # [truth, prediction]

    @classmethod
    def of(cls, truth: np.ndarray, predicted: np.ndarray, classes: int) -> "Scores":
        scored = (truth != IGNORED) & (predicted != IGNORED)
        return cls(np.bincount(truth[scored] * classes + predicted[scored], minlength=classes**2).reshape(classes, -1))

    def iou(self) -> np.ndarray:
        """NaN for a class that is neither present nor predicted."""
        hits = self.confusion.diagonal()
        union = self.confusion.sum(0) + self.confusion.sum(1) - hits
        return np.where(union > 0, hits / np.maximum(union, 1), np.nan)

    def table(self, scheme: Scheme, over: str) -> str:
        rows = [f"{'class':<16}{'points':>10}{'IoU':>8}"]
        for entry, count, iou in zip(scheme.classes, self.confusion.sum(1), self.iou(), strict=True):
            rows.append(f"{entry.name:<16}{count:>10}{'absent' if np.isnan(iou) else f'{iou:.3f}':>8}")
        return "\n".join([*rows, f"mIoU {np.nanmean(self.iou()):.4f} over {self.confusion.sum()} {over}"])


def evaluate(model: Segmenter, paths: Sequence[Path], picture: Path, synthetic: bool) -> Scores:
    """Score every cloud, and draw the first that has labels."""
    classes = len(model.scheme.classes)
    confusion = np.zeros((classes, classes), np.int64)
    for path in tqdm(paths, desc="validate", unit="file"):
        cloud = files.read(path, labelled=True)
        assert cloud.codes is not None
        truth, predicted = model.scheme.decode(cloud.codes), model.predict(cloud)
        counts = Scores.of(truth, predicted, classes).confusion
        if counts.any() and not confusion.any():
            _draw(cloud.xyz, predicted, truth, model.scheme, path.name + " (synthetic)" * synthetic, picture)
        confusion += counts
    if not confusion.any():
        raise ValueError(f"no validation point has one of the `{model.scheme.name}` classes, so there is no score")
    return Scores(confusion)


def _draw(xyz: np.ndarray, predicted: np.ndarray, truth: np.ndarray, scheme: Scheme, title: str, path: Path) -> None:
    shown = np.flatnonzero(predicted != IGNORED)
    shown = shown[:: -(-len(shown) // _DRAWN_POINTS)]
    shown = shown[np.argsort(xyz[shown, 2])]
    x, y = (xyz[shown, :2] - xyz[shown, :2].min(0)).T
    colours = to_rgba_array([*(entry.colour for entry in scheme.classes), "lightgrey"])
    figure = Figure((13, 7.2), layout="constrained")
    panels = figure.subplots(1, 2, sharex=True, sharey=True, squeeze=False)[0]
    for panel, name, labels in zip(panels, ("Prediction", "Truth"), (predicted, truth), strict=True):
        panel.scatter(x, y, c=colours[labels[shown]], s=3, linewidths=0)
        panel.set(title=name, aspect="equal")
    names = [*(entry.name for entry in scheme.classes), "ignored"]
    key = [Patch(color=colour, label=name) for name, colour in zip(names, colours, strict=True)]
    figure.legend(handles=key, loc="outside lower center", ncols=10, frameon=False)
    figure.suptitle(f"{title}, from above")
    with files.replacing(path) as file:
        figure.savefig(file, format="png", dpi=110)
