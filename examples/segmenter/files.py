"""Finding clouds, and reading what the network needs of them."""

import os
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

import spconv_gs as sg

# Files of these kinds are often something else: notes, poses or an index.
_GENERAL = (".txt", ".csv", ".tsv", ".asc", ".npy", ".npz")
_NEVER_CLOUDS = (".", "readme", "licen")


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
        if any(each.parent.name == "velodyne" for each in inside):  # KITTI's text files are poses and calibrations.
            inside = [each for each in inside if each.suffix.lower() != ".txt"]
        if not inside:
            raise ValueError(f"{path} holds no point clouds: no file ends in {', '.join(sg.io.SUFFIXES)}")
        general = [each.suffix.lower() in _GENERAL for each in inside]
        found += [Found(each, False, kind and not all(general)) for each, kind in zip(inside, general, strict=True)]
    return found


def _clouds_under(folder: Path, outside: Path | None) -> Iterator[Path]:
    # Data sets are often assembled from links.
    for parent, subfolders, names in os.walk(folder, followlinks=True):
        subfolders[:] = [name for name in subfolders if name[0] != "." and Path(parent, name).resolve() != outside]
        # SemanticKITTI keeps other .bin files beside its scans.
        has_scans = Path(parent) == folder or Path(parent).name == "velodyne"
        for name in names:
            lower = name.lower()
            is_other_bin = lower.endswith(".bin") and not has_scans and not lower.endswith(".pcd.bin")
            if lower.endswith(sg.io.SUFFIXES) and not (is_other_bin or lower.startswith(_NEVER_CLOUDS)):
                yield Path(parent, name)
