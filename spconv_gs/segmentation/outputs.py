"""Naming and making the labelled copies."""

import itertools
from collections.abc import Hashable, Mapping, Sequence
from pathlib import Path

import numpy as np

import spconv_gs as sg
from spconv_gs.io.fields import COLOURS
from spconv_gs.io.formats import KEPT_AS
from spconv_gs.segmentation import folders, overwriting
from spconv_gs.segmentation.files import Reader
from spconv_gs.segmentation.folders import Found
from spconv_gs.segmentation.units import LAS

SUFFIXES = (*(suffix for suffix in sg.io.SUFFIXES if suffix != ".bin"), ".label")


def plan(source: Path, target: Path, suffix: str | None) -> list[tuple[Found, Path]]:
    """Each input with its output; a folder is mirrored, with scans' labels under `predictions`."""
    inputs, jobs, sources = folders.find([source]), [], dict[Hashable, Path]()
    if _is_below(target.resolve(), source):
        outside = [found for found in inputs if not _is_below(found.path, target)]
        inputs, inside = outside, [found.path for found in set(inputs) - set(outside)]
        if not inputs:
            raise ValueError(f"{source} holds no point clouds outside the output folder {target}")
        folders.mention(sorted(inside), "in the output folder")
    for found in inputs:
        path, out = found.path, target
        if source.is_dir() or target.is_dir():
            out = target / (path.relative_to(source) if source.is_dir() else path.name)
            out = out.with_suffix(suffix or (".label" if out.suffix.lower() == ".bin" else out.suffix))
            out = out.parent.with_name("predictions") / out.name if out.parent.name == "velodyne" else out
        if out.suffix.lower() not in ([suffix] if suffix else SUFFIXES):
            raise ValueError(f"the output for {path} must end in {suffix or ', '.join(SUFFIXES)}, got {out}")
        if (other := sources.setdefault(overwriting.identity(out), path)) != path:
            raise ValueError(f"{other} and {path} would both be written to {out}")
        jobs.append((found, out))
    return jobs


def _is_below(path: Path, folder: Path) -> bool:
    return folder.resolve() in (path.parent.resolve(), *path.parent.resolve().parents)


def touched(target: Path) -> list[Path]:
    holds_crs = target.suffix.lower() in (*KEPT_AS, ".label")
    return [target] if holds_crs else [target, overwriting.prj_of(target)]


def surveys_in_the_way(
    jobs: Sequence[tuple[Found, Path]], folder: Path, field: str | None, reader: Reader
) -> list[Path]:
    """Clouds under the input folder that lie where an output is to go, and are no earlier output of the same cloud."""
    nested = [(found.path, out) for found, out in jobs if out.is_file() and _is_below(out, folder)]
    return [
        out for path, out in nested if out.suffix.lower() != ".label" and not _is_output_of(path, out, field, reader)
    ]


def _is_output_of(source: Path, target: Path, field: str | None, reader: Reader) -> bool:
    try:
        points, earlier = reader.points(source), sg.io.read_points(target)
    except ValueError:
        return False
    kept_labels = any(name == field or name.startswith("original_") for name in earlier.attributes)
    return (
        len(points) == len(earlier)
        and np.allclose(points.xyz, earlier.xyz, rtol=0, atol=1e-3, equal_nan=True)
        and (kept_labels or points.label_field is None or _is_unused(points, points.label_field, source))
    )


def label_field(points: sg.io.PointCloud, target: Path) -> str:
    """The field from which the labels of the copy will be read."""
    if target.suffix.lower() in LAS and "classification" in points.attributes:
        return _own_name(points, "classification")
    return sg.io.PointCloud(points.xyz, points.attributes).label_field or points.label_field or "label"


def _own_name(points: sg.io.PointCloud, name: str) -> str:
    """As the file spells it, if it has such a field."""
    return next((each for each, values in points.attributes.items() if values is points.attributes.get(name)), name)


def with_kept(
    codes: np.ndarray, points: sg.io.PointCloud, field: str, left_out: np.ndarray, keep: Sequence[int]
) -> tuple[np.ndarray, np.ndarray]:
    """`codes` with the input's own where a point is left out or has one of `keep`, and which points those are."""
    own = field if field in points.attributes else points.label_field
    if own is None or not (keep or left_out.any()):
        return codes, np.zeros(len(codes), bool)
    earlier = np.asarray(sg.io.PointCloud(points.xyz, points.attributes, label_field=own).labels)
    kept = (left_out | np.isin(earlier, keep)) & (earlier >= 0)
    merged = np.where(kept, earlier, codes)
    return merged.astype(np.min_scalar_type(merged.max(initial=0))), kept


def labelled_copy(
    points: sg.io.PointCloud, source: Path, field: str, codes: np.ndarray, more: Mapping[str, np.ndarray]
) -> sg.io.PointCloud:
    """With the codes in `field`, and with `more` fields. Whatever they replace stays under another name."""
    more = {_own_name(points, name): values for name, values in more.items()}
    for name in (field, *more):
        if name in list(points.attributes) and not _is_unused(points, name, source):
            names = (f"original_{name}" + f"_{number}" * (number > 1) for number in itertools.count(1))
            free = next(each for each in names if each not in points.attributes)
            points = points.with_attributes({free: points.attributes[name]})
    return points.with_labels(codes, field).with_attributes(more)


def _is_unused(points: sg.io.PointCloud, field: str, source: Path) -> bool:
    """A LAS file has these whether or not anyone filled them in."""
    is_standard = field in ("classification", *COLOURS)
    return source.suffix.lower() in LAS and is_standard and not points.attributes[field].any()
