"""Finding the clouds in folders, and telling a damaged one from a file that is something else."""

import os
import re
import warnings
import zipfile
import zlib
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np

import spconv_gs as sg
from spconv_gs.io import extras

# They go with a cloud, so nobody expects them to be labelled.
_COMPANIONS = (".prj", ".label", ".labels", ".lax")
_NUMBER = r"[-+]?[\d.]+(?:[eE][-+]?\d+)?"
_GAP = r'[\s,;|"]+'
_POINT = re.compile(rf"^\W*(?:{_NUMBER}{_GAP}{_NUMBER}|x\W+y\b)|{_NUMBER}(?:{_GAP}{_NUMBER}){{2}}", re.IGNORECASE)
_HEAD_BYTES, _LINE_LENGTH = 1 << 16, 200


class Found(NamedTuple):
    path: Path
    is_named: bool = True


def find(paths: Sequence[Path]) -> list[Found]:
    """The files named, and the clouds anywhere under the folders named. A warning names what else is there."""
    found: list[Found] = []
    for path in paths:
        if not path.exists():
            raise ValueError(f"{path} does not exist")
        if not path.is_dir():
            found.append(Found(path))
            continue
        inside = sorted(_entries(path, frozenset()))
        is_kitti = any(each.parent.name == "velodyne" for each in inside)
        clouds = [Found(each, False) for each in inside if _is_cloud(each, path, is_kitti)]
        if not clouds:
            raise ValueError(f"{path} holds no point clouds: no file ends in {', '.join(sg.io.SUFFIXES)}")
        others = set(inside) - {each.path for each in clouds}
        mention([each for each in sorted(others) if each.suffix.lower() not in _COMPANIONS], "as hidden or no clouds")
        found += clouds
    return found


def mention(paths: Sequence[Path], reason: str) -> None:
    """Warn that these are passed over, with the first few of each format by name."""
    for suffix in sorted({path.suffix.lower() for path in paths}):
        alike = [str(path) for path in paths if path.suffix.lower() == suffix]
        more = f" and {len(alike) - 5} more" * (len(alike) > 5)
        warnings.warn(f"passing over {', '.join(alike[:5])}{more}, {reason}", stacklevel=1)


def _entries(folder: Path, above: frozenset[Path]) -> Iterator[Path]:
    """Files, and hidden folders. Links are followed, as data sets are often assembled from them, but not in circles."""
    if (real := folder.resolve()) in above:
        return
    for entry in os.scandir(folder):
        if entry.is_dir() and entry.name[0] != ".":
            yield from _entries(Path(entry), above | {real})
        else:
            yield Path(entry)


def _is_cloud(path: Path, folder: Path, is_kitti: bool) -> bool:
    name = path.name.lower()
    # SemanticKITTI keeps other .bin files beside its scans, and its text files are poses and calibrations.
    if name.endswith(".bin") and not name.endswith(".pcd.bin"):
        return name[0] != "." and (path.parent == folder or path.parent.name == "velodyne")
    return name[0] != "." and name.endswith(sg.io.SUFFIXES) and not (is_kitti and name.endswith(".txt"))


def passes_over(found: Found, error: Exception) -> bool:
    """Whether a file that cannot be read plainly is no cloud, like notes or an index. It then gets a warning."""
    suffix = found.path.suffix.lower()
    if found.is_named or not isinstance(error, ValueError):
        return False
    is_other = _is_other_text(found.path) if suffix in (".txt", ".csv", ".tsv", ".asc") else _is_other_array(found.path)
    if is_other:
        mention([found.path], "as it holds no points")
    return is_other


def _is_other_text(path: Path) -> bool:
    with path.open("rb") as file:
        head = extras.decode(file.read(_HEAD_BYTES))
    lines = [line[:_LINE_LENGTH] for line in head.splitlines() if line.strip()]
    is_binary, is_esri_raster = re.search(r"[\x00-\x08\x0e-\x1f]", head), head.lower().startswith("ncols")
    return is_esri_raster or (not is_binary and sum(bool(_POINT.search(line)) for line in lines) < len(lines) / 4)


def _is_other_array(path: Path) -> bool:
    """Whole, and with no table in it."""
    if path.suffix.lower() not in (".npy", ".npz"):
        return False
    try:
        with path.open("rb") as file:
            loaded = np.load(file)
            arrays = {"": loaded} if isinstance(loaded, np.ndarray) else dict(loaded)
    except (ValueError, OSError, EOFError, zipfile.BadZipFile, zlib.error):
        return False
    return not any(
        name.lower() == "x" or np.ndim(each) > 1 or np.asarray(each).dtype.names for name, each in arrays.items()
    )
