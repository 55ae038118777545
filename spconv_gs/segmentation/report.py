"""Scores over points, and a picture of prediction beside truth."""

from argparse import Namespace
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from matplotlib import rc_context
from matplotlib.figure import Figure
from matplotlib.patches import Patch
from tqdm import tqdm

from spconv_gs.io.atomic import replacing
from spconv_gs.io.extras import explained
from spconv_gs.segmentation import files, prediction, viewer
from spconv_gs.segmentation.classes import IGNORED, Scheme
from spconv_gs.segmentation.network import Segmenter
from spconv_gs.segmentation.survey import Surveyed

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


def check_scorable(clouds: Sequence[Surveyed], scheme: Scheme) -> None:
    if not any(each.labelled(scheme) for each in clouds):
        raise ValueError(f"no validation point has one of the `{scheme.name}` classes, so there is no score")


def present(
    model: Segmenter, clouds: Sequence[Surveyed], reader: files.Reader, args: Namespace, picture: Path | None, kind: str
) -> None:
    """Print the scores over all the clouds, and draw or show the first."""
    scheme, classes = model.scheme, len(model.scheme.classes)
    confusion, view = np.zeros((classes, classes), np.int64), None
    for index, path in enumerate(tqdm([each.path for each in clouds if each.labelled(scheme)], "score", unit="file")):
        cloud = files.read(path, labelled=True, reader=reader)
        assert cloud.codes is not None
        with explained(path):
            truth, predicted = scheme.decode(cloud.codes), prediction.predict(model, cloud, args.block_voxels)[0]
        confusion += Scores.of(truth, predicted, classes).confusion
        if index == 0 and picture:
            _draw(cloud.xyz, predicted, truth, scheme, f"{path.name}: {kind} points", picture)
        if index == 0 and args.show:
            view = viewer.View.of(path.name, cloud.xyz, predicted, scheme)
    print(Scores(confusion).table(scheme, f"{kind} points"))
    if picture:
        print(f"Saved prediction beside truth to {picture}")
    if view:
        viewer.show(view)


# The names of files and classes are text, whatever dollar signs they hold.
@rc_context({"text.parse_math": False, "text.usetex": False})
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
    key = figure.legend(
        [Patch(color=colour) for colour in colours],
        [""] * len(names),
        loc="outside lower center",
        ncols=10,
        frameon=False,
    )
    # Afterwards, since a legend may drop a name that starts with an underscore.
    for text, name in zip(key.get_texts(), names, strict=True):
        text.set_text(_printable(name))
    figure.suptitle(f"{_printable(title)}, from above")
    with replacing(path) as file:
        figure.savefig(file, format="png", dpi=110)


def _printable(name: str) -> str:
    """A file name or an argument may hold bytes that are not UTF-8."""
    return name.encode(errors="replace").decode()
