"""One pass over the labelled files, so that a bad one stops a run at its start."""

import collections
import hashlib
import warnings
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np
from tqdm import tqdm

import spconv_gs as sg
from spconv_gs.segmentation import folders, overwriting
from spconv_gs.segmentation.classes import Scheme
from spconv_gs.segmentation.files import Reader
from spconv_gs.segmentation.folders import Found
from spconv_gs.segmentation.ranks import Ranks
from spconv_gs.segmentation.units import Units
from spconv_gs.segmentation.voxel_size import VoxelSize


class Surveyed(NamedTuple):
    path: Path
    points: int
    # Points of each label code, among those that the network sees.
    counts: dict[int, int]
    # The count, mean and variance of each channel of the chosen fields.
    moments: dict[str, tuple[int, float, float]]
    units: Units
    # Of its positions and labels.
    digest: str

    def labelled(self, scheme: Scheme) -> int:
        return sum(self.counts.get(code, 0) for code in scheme.codes)


def survey(found: Sequence[Found], size: VoxelSize, reader: Reader, ranks: Ranks) -> list[Surveyed]:
    """The files that have labels, each once. The ranks share the reading."""
    found = list({overwriting.identity(each.path): each for each in found}.values())
    surveyed = {}
    for index in tqdm(range(ranks.rank, len(found), ranks.size), "check", unit="file", delay=1, disable=ranks.rank > 0):
        path, is_named = found[index]
        try:
            points = reader.points(path)
        except ValueError as error:
            if folders.passes_over(found[index], error):
                continue
            raise
        if points.label_field is not None:
            surveyed[index] = _measure(path, points, size, reader)
        elif is_named or len(found) == 1 or path.suffix.lower() == ".bin":
            raise ValueError(_without_labels(path, points))
        else:
            warnings.warn(f"skipping a file: {_without_labels(path, points)}", stacklevel=1)
    surveyed = dict(collections.ChainMap(*ranks.gather(surveyed)))
    if found and not surveyed:
        raise ValueError(f"none of the {len(found)} files from {found[0].path} on has labels")
    return [surveyed[index] for index in sorted(surveyed)]


def _measure(path: Path, points: sg.io.PointCloud, size: VoxelSize, reader: Reader) -> Surveyed:
    for name in reader.fields:
        if points.attributes.get(name) is points.attributes[str(points.label_field)]:
            raise ValueError(f"{path}: the field {name!r} holds the labels, so it cannot be one of --features")
    if (earlier := f"original_{points.label_field}") in points.attributes:
        warnings.warn(
            f"some files are outputs of `predict`, whose labels are a model's own unless they were corrected since: "
            f"--label-field {earlier} takes those from before",
            stacklevel=1,
        )
    cloud = reader.cloud(path, points, labelled=True)
    assert cloud.codes is not None
    size.check(path, cloud)
    seen, moments = np.isfinite(cloud.xyz).all(1), {}
    for name, values in cloud.channels.items():
        known = values[seen & np.isfinite(values)].astype(np.float64)
        moments[name] = (len(known), float(known.mean()), float(known.var())) if len(known) else (0, 0.0, 0.0)
    codes, counts = (each.tolist() for each in np.unique(cloud.codes[seen], return_counts=True))
    digest = hashlib.sha256(points.xyz.data)
    digest.update(cloud.codes.data)
    return Surveyed(path, len(points), dict(zip(codes, counts, strict=True)), moments, cloud.units, digest.hexdigest())


def _without_labels(path: Path, points: sg.io.PointCloud) -> str:
    if path.suffix.lower() == ".bin":
        return f"{path} has no labels: expected ../labels/{path.stem}.label"
    return f"{path} has no labels among its fields {list(points.attributes)}: name them with --label-field or --columns"


def apart_from(sources: Sequence[Surveyed], val: Sequence[Surveyed]) -> list[Surveyed]:
    """Without the validation files and their copies."""
    held_out = {each.digest for each in val}
    if not (kept := [each for each in sources if each.digest not in held_out]):
        raise ValueError(
            "every training file is also a validation file, or a copy of one, so none is left to train on. Give --val "
            "other files, or leave it out: `score` scores a model on any files"
        )
    return kept


def code_counts(surveyed: Sequence[Surveyed]) -> dict[int, int]:
    total: collections.Counter[int] = collections.Counter()
    for each in surveyed:
        total.update(each.counts)
    return dict(sorted(total.items()))


def scales(surveyed: Sequence[Surveyed]) -> dict[str, tuple[float, float]]:
    """The mean and the standard deviation of each channel, over all the files."""
    first, result = surveyed[0], {}
    if other := next((each for each in surveyed if each.moments.keys() != first.moments.keys()), None):
        raise ValueError(
            f"{other.path} gives the features {list(other.moments)}, and {first.path} {list(first.moments)}"
        )
    for name in first.moments:
        counts, means, variances = np.array([each.moments[name] for each in surveyed]).T
        if not counts.any():
            raise ValueError(f"no training point has a value for the feature {name!r}")
        mean = np.average(means, weights=counts)
        result[name] = float(mean), float(np.average(variances + (means - mean) ** 2, weights=counts) ** 0.5) or 1.0
    return result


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
