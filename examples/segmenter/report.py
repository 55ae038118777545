"""Scores over points, and a picture of prediction beside truth."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from matplotlib.figure import Figure
from matplotlib.patches import Patch
from tqdm import tqdm

from segmenter import files, prediction
from segmenter.classes import IGNORED, Scheme
from segmenter.network import Segmenter
from segmenter.viewer import View
from spconv_gs.io.atomic import replacing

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


def evaluate(
    model: Segmenter, paths: Sequence[Path], options: dict[str, Any], block_voxels: int, picture: Path, synthetic: bool
) -> tuple[Scores, View]:
    """Score every cloud, and draw the first that has labels."""
    classes = len(model.scheme.classes)
    confusion = np.zeros((classes, classes), np.int64)
    for path in tqdm(paths, desc="validate", unit="file"):
        cloud = files.read(path, labelled=True, **options)
        assert cloud.codes is not None
        truth, predicted = model.scheme.decode(cloud.codes), prediction.predict(model, cloud, block_voxels)
        counts = Scores.of(truth, predicted, classes).confusion
        if counts.any() and not confusion.any():
            _draw(cloud.xyz, predicted, truth, model.scheme, path.name + " (synthetic)" * synthetic, picture)
            view = View.of(path.name, cloud.xyz, predicted, model.scheme)
        confusion += counts
    if not confusion.any():
        raise ValueError(f"no validation point has one of the `{model.scheme.name}` classes, so there is no score")
    return Scores(confusion), view


def _draw(xyz: np.ndarray, predicted: np.ndarray, truth: np.ndarray, scheme: Scheme, title: str, path: Path) -> None:
    shown = np.flatnonzero(predicted != IGNORED)
    shown = shown[:: -(-len(shown) // _DRAWN_POINTS)]
    shown = shown[np.argsort(xyz[shown, 2])]
    x, y = (xyz[shown, :2] - xyz[shown, :2].min(0)).T
    colours = scheme.colours()
    wrong = (predicted != truth)[shown] & (truth[shown] != IGNORED)
    figure = Figure((17, 6.6), layout="constrained")
    panels = figure.subplots(1, 3, sharex=True, sharey=True, squeeze=False)[0]
    # Dots that about fill the picture, however many there are.
    dots: dict[str, Any] = {"s": np.clip(3e5 / len(shown), 1, 30), "linewidths": 0}
    panels[0].scatter(x, y, c=colours[predicted[shown]], **dots)
    panels[1].scatter(x, y, c=colours[truth[shown]], **dots)
    panels[2].scatter(x, y, c="whitesmoke", **dots)
    panels[2].scatter(x[wrong], y[wrong], c=colours[predicted[shown][wrong]], **dots)
    for panel, name in zip(panels, ("Prediction", "Truth", "Mistakes, as predicted"), strict=True):
        panel.set(title=name, aspect="equal", xmargin=0.01, ymargin=0.01)
    names = [*(entry.name for entry in scheme.classes), "ignored"]
    key = [Patch(color=colour, label=name) for name, colour in zip(names, colours, strict=True)]
    figure.legend(handles=key, loc="outside lower center", ncols=10, frameon=False)
    figure.suptitle(f"{title}, from above")
    with replacing(path) as file:
        figure.savefig(file, format="png", dpi=110)
