"""One pass over the labelled files, so that a bad one stops a run at its start."""

import collections
import warnings
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from tqdm import tqdm

import spconv_gs as sg
from segmenter import voxel_size
from segmenter.classes import Scheme
from segmenter.files import Cloud, Found
from segmenter.ranks import Ranks

_SIZE_CHECKS = 4


class Surveyed(NamedTuple):
    path: Path
    points: int
    # Finite points of each label code.
    counts: dict[int, int]

    def labelled(self, scheme: Scheme) -> int:
        return sum(self.counts.get(code, 0) for entry in scheme.classes for code in entry.codes)


def survey(found: Sequence[Found], size: float, options: dict[str, Any], ranks: Ranks) -> list[Surveyed]:
    """The files that have labels. The ranks share the reading."""
    surveyed = {}
    for index in tqdm(range(ranks.rank, len(found), ranks.size), "check", unit="file", delay=1, disable=ranks.rank > 0):
        path, is_named, is_doubtful = found[index]
        try:
            points = sg.io.read_points(path, **options)
        except ValueError as error:
            if not is_doubtful:
                raise
            warnings.warn(f"skipping a file: {error}", stacklevel=1)
            continue
        if points.label_field is None:
            if is_named or len(found) == 1 or path.suffix.lower() == ".bin":
                raise ValueError(_without_labels(path, points))
            warnings.warn(f"skipping a file: {_without_labels(path, points)}", stacklevel=1)
            continue
        try:
            codes = np.asarray(Cloud.of(points, labelled=True).codes)[np.isfinite(points.xyz).all(1)]
        except ValueError as error:
            raise ValueError(f"{path}: {error}") from error
        if index % -(-len(found) // _SIZE_CHECKS) == 0:
            voxel_size.warn_if_wrong(path, points.xyz, size)
        values, counts = np.unique(codes, return_counts=True)
        surveyed[index] = Surveyed(path, len(points), dict(zip(values.tolist(), counts.tolist(), strict=True)))
    surveyed = dict(collections.ChainMap(*ranks.gather(surveyed)))
    if found and not surveyed:
        raise ValueError(f"none of the {len(found)} files from {found[0].path} on has labels")
    return [surveyed[index] for index in sorted(surveyed)]


def _without_labels(path: Path, points: sg.io.PointCloud) -> str:
    if path.suffix.lower() == ".bin":
        return f"{path} has no labels: expected ../labels/{path.stem}.label"
    return f"{path} has no labels among its fields {list(points.attributes)}: name them with --label-field or --columns"


def code_counts(surveyed: Sequence[Surveyed]) -> dict[int, int]:
    total: collections.Counter[int] = collections.Counter()
    for each in surveyed:
        total.update(each.counts)
    return dict(sorted(total.items()))


def usable(surveyed: Sequence[Surveyed], scheme: Scheme) -> list[Surveyed]:
    """The files that have a point in one of the classes."""
    counts, kept = code_counts(surveyed), [each for each in surveyed if each.labelled(scheme)]
    advice = f"The files have the codes {str(list(counts)[:30])[1:-1]}: to learn those, pass --classes auto"
    if not kept:
        raise ValueError(f"no training file has a point in the `{scheme.name}` classes. {advice}")
    for path in (each.path for each in surveyed if not each.labelled(scheme)):
        warnings.warn(f"skipping {path}: no point has one of the `{scheme.name}` classes", stacklevel=1)
    if (share := sum(each.labelled(scheme) for each in kept) / sum(counts.values())) < 0.5:
        warnings.warn(f"only {share:.0%} of the points are in the `{scheme.name}` classes. {advice}", stacklevel=1)
    return kept
