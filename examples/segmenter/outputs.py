"""Naming and writing the labelled copies."""

import tempfile
from pathlib import Path

import numpy as np

import spconv_gs as sg
from segmenter.files import Found, find

_LAS = (".las", ".laz")
_COLOURS = ("red", "green", "blue")
SUFFIXES = (*(suffix for suffix in sg.io.SUFFIXES if suffix != ".bin"), ".label")


def plan(source: Path, target: Path, suffix: str | None, paints: bool) -> list[tuple[Found, Path]]:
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
        if out.suffix.lower() not in ([suffix] if suffix else SUFFIXES):
            raise ValueError(f"the output for {path} must end in {suffix or ', '.join(SUFFIXES)}, got {out}")
        if paints and out.suffix.lower() in (*_LAS, ".label"):
            raise ValueError(
                f"--paint is not for {out.suffix} files, which viewers colour by class; write .ply or .pcd"
            )
        if out.resolve() in protected:
            raise ValueError(f"writing {out} would replace the labels of the input; choose another output")
        if (other := sources.setdefault(out, path)) != path:
            raise ValueError(f"{other} and {path} would both be written to {out}")
        jobs.append((found, out))
    check_writable(jobs[0][1])
    return jobs


def write(
    points: sg.io.PointCloud, source: Path, target: Path, codes: np.ndarray, field: str | None, paint: np.ndarray | None
) -> None:
    """A copy with the codes in `field`, and with the colours `paint` [points, 3] if given."""
    if target.suffix.lower() == ".label":
        sg.io.write_points(target, sg.io.PointCloud(points.xyz, {"label": codes}))
        return
    field = field or ("classification" if source.suffix.lower() in _LAS else points.label_field or "label")
    points = _keeping(points, field).with_labels(codes, field)
    if paint is not None:
        for name, values in zip(_COLOURS, paint.T, strict=True):
            points = _keeping(points, name).with_attributes({name: values})
    sg.io.write_points(target, points)


def _keeping(points: sg.io.PointCloud, field: str) -> sg.io.PointCloud:
    """With a copy of a field that is about to be replaced, unless it tells no two points apart."""
    if field not in list(points.attributes) or f"original_{field}" in points.attributes:
        return points
    earlier = points.attributes[field]
    return points.with_attributes({f"original_{field}": earlier}) if (earlier != earlier[:1]).any() else points


def check_writable(path: Path) -> None:
    if path.is_dir():
        raise ValueError(f"{path} is a folder; give a file name")
    path.parent.mkdir(parents=True, exist_ok=True)
    tempfile.TemporaryFile(dir=path.parent).close()


def _label_path(scan: Path) -> Path:
    return scan.absolute().parent.parent / "labels" / (scan.stem + ".label")
