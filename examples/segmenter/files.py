"""Finding clouds, reading what the network needs of them, and naming and writing the labelled copies."""

import os
import tempfile
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

import spconv_gs as sg

# Files of these kinds are often something else: notes, poses or an index.
_GENERAL = (".txt", ".csv", ".tsv", ".asc", ".npy", ".npz")
_NEVER_CLOUDS = (".", "readme", "licen")
_LAS = (".las", ".laz")
OUTPUT_SUFFIXES = (*(suffix for suffix in sg.io.SUFFIXES if suffix != ".bin"), ".label")


class Cloud(NamedTuple):
    xyz: np.ndarray
    intensity: np.ndarray
    # Which of its pulse's returns each point is, and how many there were.
    return_number: np.ndarray
    returns: np.ndarray
    codes: np.ndarray | None

    @classmethod
    def of(cls, points: sg.io.PointCloud, labelled: bool = False) -> "Cloud":
        def field(name: str, default: int) -> np.ndarray:
            # A LAS file holds what did not fit a standard field under the first of these names.
            values = points.attributes.get(f"source_{name}", points.attributes.get(name))
            if values is None:
                return np.full(len(points), default, np.uint8)
            if values.dtype.kind not in "biuf" or values.size != len(points):
                raise ValueError(f"its field {name!r} must hold one number a point")
            return values.reshape(-1)

        intensity = field("intensity", 0)
        # Some scanners count from -2048, or in negative decibels.
        if (intensity < 0).any():
            intensity = intensity.astype(np.float64) - intensity[np.isfinite(intensity)].min(initial=0)
        returns = field("return_number", 1), field("number_of_returns", 1)
        return cls(points.xyz, intensity, *returns, points.labels if labelled else None)


class Found(NamedTuple):
    path: Path
    is_named: bool = True
    # It lies among files that are surely clouds, and is of a kind that may be something else.
    is_doubtful: bool = False


def read(path: Path, labelled: bool = False, **options: Any) -> Cloud:
    return Cloud.of(sg.io.read_points(path, **options), labelled)


def find(paths: Sequence[Path], outside: Path | None = None) -> list[Found]:
    """The files named, and the clouds anywhere under the folders named, but for those in the subfolder `outside`."""
    found: list[Found] = []
    for path in paths:
        if not path.exists():
            raise ValueError(f"{path} does not exist")
        if not path.is_dir():
            found.append(Found(path))
            continue
        inside = sorted(_clouds_under(path, outside and outside.resolve()))
        if not inside:
            raise ValueError(f"{path} holds no point clouds: no file ends in {', '.join(sg.io.SUFFIXES)}")
        general = [each.suffix.lower() in _GENERAL for each in inside]
        found += [Found(each, False, kind and not all(general)) for each, kind in zip(inside, general, strict=True)]
    return found


def _clouds_under(folder: Path, outside: Path | None) -> Iterator[Path]:
    # Data sets are often assembled from links.
    for parent, subfolders, names in os.walk(folder, followlinks=True):
        subfolders[:] = [name for name in subfolders if name[0] != "." and Path(parent, name).resolve() != outside]
        # KITTI keeps poses as text, and other .bin files, beside its scans.
        unwanted = (".txt",) if "velodyne" in subfolders else ()
        has_scans = Path(parent) == folder or Path(parent).name == "velodyne"
        for name in names:
            lower = name.lower()
            is_other_bin = lower.endswith(".bin") and not has_scans and not lower.endswith(".pcd.bin")
            if lower.endswith(sg.io.SUFFIXES) and not (is_other_bin or lower.endswith(unwanted)):
                yield from [] if lower.startswith(_NEVER_CLOUDS) else [Path(parent, name)]


def plan_outputs(source: Path, target: Path, suffix: str | None) -> list[tuple[Found, Path]]:
    """Each input with its output; a folder is mirrored, with scans' labels under `predictions`."""
    inputs, sources = find([source], outside=target), dict[Path, Path]()
    protected = {each.resolve() for found in inputs for each in (found.path, _label_path(found.path))}
    jobs = []
    for found in inputs:
        path, out = found.path, target
        if source.is_dir() or target.is_dir():
            out = target / (path.relative_to(source) if source.is_dir() else path.name)
            out = out.with_suffix(suffix or (".label" if out.suffix.lower() == ".bin" else out.suffix))
            out = out.parent.with_name("predictions") / out.name if out.parent.name == "velodyne" else out
        if out.suffix.lower() not in ([suffix] if suffix else OUTPUT_SUFFIXES):
            raise ValueError(f"the output for {path} must end in {suffix or ', '.join(OUTPUT_SUFFIXES)}, got {out}")
        if out.resolve() in protected:
            raise ValueError(f"writing {out} would replace the labels of the input; choose another output")
        if (other := sources.setdefault(out, path)) != path:
            raise ValueError(f"{other} and {path} would both be written to {out}")
        jobs.append((found, out))
    check_writable(jobs[0][1])
    return jobs


def write_labels(points: sg.io.PointCloud, source: Path, target: Path, codes: np.ndarray, field: str | None) -> None:
    """A copy with the codes in `field`. Labels that were there before stay, as `original_` and the field's name."""
    if target.suffix.lower() == ".label":
        sg.io.write_points(target, sg.io.PointCloud(points.xyz, {"label": codes}))
        return
    field = field or ("classification" if source.suffix.lower() in _LAS else points.label_field or "label")
    if field in list(points.attributes) and f"original_{field}" not in points.attributes:
        earlier = points.attributes[field]
        if (earlier != earlier[:1]).any():
            points = points.with_attributes({f"original_{field}": earlier})
    sg.io.write_points(target, points.with_labels(codes, field))


def check_writable(path: Path) -> None:
    if path.is_dir():
        raise ValueError(f"{path} is a folder; give a file name")
    path.parent.mkdir(parents=True, exist_ok=True)
    tempfile.TemporaryFile(dir=path.parent).close()


def _label_path(scan: Path) -> Path:
    return scan.absolute().parent.parent / "labels" / (scan.stem + ".label")
