"""Reading and writing LAS, LAZ and the SemanticKITTI layout."""

import contextlib
import os
import struct
import tempfile
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import BinaryIO, NamedTuple

import laspy
import lazrs
import numpy as np

from segmenter.classes import Scheme

_LAS = (".las", ".laz")
_SCAN_POINT_BYTES = 16


class Cloud(NamedTuple):
    xyz: np.ndarray
    intensity: np.ndarray
    # Which of its pulse's returns each point is, and how many there were.
    return_number: np.ndarray
    returns: np.ndarray
    codes: np.ndarray | None


def find(paths: Sequence[Path]) -> list[Path]:
    """The files named, and the clouds anywhere under the folders named."""
    found: list[Path] = []
    for path in paths:
        if not path.exists():
            raise ValueError(f"{path} does not exist")
        inside = [path] if path.is_file() else sorted(_clouds_under(path))
        if not inside:
            raise ValueError(f"{path} holds no .las or .laz files, and no velodyne/*.bin")
        found += inside
    return found


def _clouds_under(folder: Path) -> Iterator[Path]:
    # Data sets are often assembled from links, and SemanticKITTI keeps other .bin files beside its scans.
    for parent, _, names in os.walk(folder, followlinks=True):
        wanted = (*_LAS, ".bin") if Path(parent) == folder or Path(parent).name == "velodyne" else _LAS
        yield from (Path(parent, name) for name in names if name.lower().endswith(wanted) and name[0] != ".")


def check_labelled(path: Path, scheme: Scheme) -> None:
    """What can be known without reading the points, so that a bad file stops a run at its start."""
    _check_kind(path, scheme)
    if path.suffix.lower() in _LAS:
        with _open_las(path):
            return
    labels, points = _label_path(path), _scan_points(path)
    if not labels.is_file():
        raise ValueError(f"{path} has no labels: expected {labels}")
    if labels.stat().st_size != 4 * points:
        raise ValueError(f"{labels} holds {labels.stat().st_size / 4:g} labels but {path} holds {points} points")


def read(path: Path, labelled: bool = False) -> Cloud:
    if path.suffix.lower() in _LAS:
        las = _read_las(path)
        fields = (las.intensity, las.return_number, las.number_of_returns, las.classification)
        return Cloud(las.xyz, *(np.array(field) for field in fields))
    scan = np.fromfile(path, "<f4").reshape(_scan_points(path), 4)
    codes = np.fromfile(_label_path(path), "<u4") & 0xFFFF if labelled else None
    ones = np.ones(len(scan), np.uint8)
    return Cloud(scan[:, :3].astype(np.float64), scan[:, 3], ones, ones, codes)


def plan_outputs(source: Path, target: Path, scheme: Scheme) -> list[tuple[Path, Path]]:
    """Each input with its output; a folder is mirrored, with scans' labels under `predictions`."""
    jobs = []
    for path in find([source]):
        _check_kind(path, scheme)
        is_las, out = path.suffix.lower() in _LAS, target
        if source.is_dir() or target.is_dir():
            out = target / (path.relative_to(source) if source.is_dir() else path.name)
            if not is_las:
                folder = out.parent.with_name("predictions") if out.parent.name == "velodyne" else out.parent
                out = folder / (path.stem + ".label")
        suffixes = _LAS if is_las else (".label",)
        if out.suffix.lower() not in suffixes:
            raise ValueError(f"the output for {path} must end in {' or '.join(suffixes)}, got {out}")
        if out.resolve() in (path.resolve(), _label_path(path).resolve()):
            raise ValueError(f"writing {out} would replace the labels of the input; choose another output")
        jobs.append((path, out))
    check_writable(jobs[0][1])
    return jobs


def write_labels(source: Path, target: Path, codes: np.ndarray) -> None:
    with replacing(target) as file:
        if source.suffix.lower() not in _LAS:
            file.write(codes.astype("<u4").tobytes())
            return
        las = _read_las(source)
        las.classification = codes.astype(np.uint8)
        # A COPC index describes the source's own chunks, so the copy is plain LAZ.
        for records in (las.header.vlrs, las.header.evlrs or []):
            records[:] = [record for record in records if record.user_id != "copc"]
        las.write(file, do_compress=target.suffix.lower() == ".laz")


def check_writable(path: Path) -> None:
    if path.is_dir():
        raise ValueError(f"{path} is a folder; give a file name")
    path.parent.mkdir(parents=True, exist_ok=True)
    tempfile.TemporaryFile(dir=path.parent).close()


@contextlib.contextmanager
def replacing(path: Path) -> Iterator[BinaryIO]:
    """A file that takes the place of `path` only once it is whole."""
    path.parent.mkdir(parents=True, exist_ok=True)
    partial = path.with_name(f".{path.name}.{os.getpid()}.partial")
    try:
        with partial.open("w+b") as file:
            yield file
        partial.replace(path)
    finally:
        partial.unlink(missing_ok=True)


def _check_kind(path: Path, scheme: Scheme) -> None:
    if path.suffix.lower() not in scheme.suffixes:
        raise ValueError(f"{path}: the classes `{scheme.name}` go with {' or '.join(scheme.suffixes)} files")


def _label_path(scan: Path) -> Path:
    return scan.absolute().parent.parent / "labels" / (scan.stem + ".label")


def _scan_points(path: Path) -> int:
    if path.suffix.lower() != ".bin":
        raise ValueError(f"{path} is not a .las, .laz or KITTI .bin file")
    if path.name.lower().endswith(".pcd.bin"):
        raise ValueError(f"{path} is named like a nuScenes sweep, with 5 values a point; a KITTI scan has 4")
    points, rest = divmod(path.stat().st_size, _SCAN_POINT_BYTES)
    if rest:
        raise ValueError(f"{path} is cut short or is no KITTI scan: its size is no multiple of 16 bytes")
    return points


@contextlib.contextmanager
def _open_las(path: Path) -> Iterator[laspy.LasReader]:
    try:
        with laspy.open(path) as reader:
            header = reader.header
            promised = header.offset_to_point_data + header.point_count * header.point_format.size
            if not header.are_points_compressed and promised > path.stat().st_size:
                raise EOFError(f"its header promises {header.point_count} points, more than the file holds")
            yield reader
    except (laspy.LaspyException, lazrs.LazrsError, EOFError, ValueError, struct.error) as error:
        raise ValueError(f"{path} is cut short or is no LAS/LAZ file: {error}") from error


def _read_las(path: Path) -> laspy.LasData:
    with _open_las(path) as reader:
        return reader.read()
