"""Labels and coordinate systems that are kept in files of their own."""

import contextlib
import io
import os
from collections.abc import Iterator, Sequence
from pathlib import Path

import numpy as np

from spconv_gs.io import arrays, extras, fields
from spconv_gs.io.atomic import check_replaceable, replacing
from spconv_gs.io.cloud import PointCloud

# The kinds of file that a companion of their stem belongs to, the likeliest first.
_WITH_LABELS = (".txt", ".xyz", ".pts", ".asc", ".csv", ".tsv")
_DRAWINGS = (".shp", ".shx", ".dbf", ".dxf", ".dwg", ".dgn")
_IMAGES = (".tif", ".tiff", ".jpg", ".jpeg", ".jp2", ".png", ".ecw", ".sid", ".img")
_WITH_PRJ = (*_DRAWINGS, *_IMAGES, ".bil", ".flt", ".sdat", ".grd", ".dem", ".asc", "")
# White space that tells a .prj written here from a user's own.
_PRJ_END = b" \n"


def _beside(path: Path, suffix: str, owners: Sequence[str]) -> Path | None:
    rivals = (path.with_suffix(spelling) for owner in owners for spelling in (owner, owner.upper()))
    is_own = path.with_suffix(suffix).is_file() and next(filter(Path.is_file, rivals), path).samefile(path)
    return path.with_suffix(suffix) if is_own else None


def of_scan(scan: Path) -> Path:
    """Where SemanticKITTI keeps a scan's labels."""
    return scan.absolute().parent.parent / "labels" / (scan.stem + ".label")


def label_file(path: Path) -> Path | None:
    """SemanticKITTI's file for a .bin, or Semantic3D's for any other."""
    if path.suffix.lower() != ".bin":
        return _beside(path, ".labels", _WITH_LABELS)
    scan = path.absolute().parent.parent / "velodyne" / path.name
    return of_scan(path) if of_scan(path).is_file() and (not scan.exists() or scan.samefile(path)) else None


def attach_labels(cloud: PointCloud, path: Path) -> PointCloud:
    suffix = path.suffix.lower()
    path.open("rb").close()
    with extras.explained(f"its labels {path} are cut short or damaged"):
        if suffix in (".label", ".bin"):  # The second is nuScenes-lidarseg's.
            values = np.fromfile(path, np.uint8).view("<u4" if suffix == ".label" else np.uint8)
        elif suffix == ".npy":
            values = arrays.load(path)["xyz"].reshape(-1)
        else:
            values = np.loadtxt(io.StringIO(extras.decode(path.read_bytes()), None)).reshape(-1)
    if len(values) != len(cloud):
        raise ValueError(f"{path} holds {len(values)} labels but the cloud holds {len(cloud)} points")
    if suffix == ".label":
        cloud, values = cloud.with_attributes({"instance": (values >> 16).astype(np.uint16)}), values.astype(np.uint16)
    return cloud.with_labels(values, "label")


def write_labels(path: Path, cloud: PointCloud, may_replace: bool = True) -> None:
    """SemanticKITTI's layout: the class in the low 16 bits, and the instance in the high."""
    labels, instances = cloud.labels, cloud.attributes.get("instance", np.zeros(len(cloud)))
    if labels is None or not (fields.fits(labels, np.uint16) and fields.fits(instances, np.uint16)):
        raise ValueError("a .label file needs labels, and holds them and instances from 0 to 65535")
    content = np.stack([labels, instances], 1).astype("<u2").tobytes()
    if may_replace or not path.exists():
        with replacing(path) as file:
            file.write(content)
    elif path.read_bytes() != content:
        raise ValueError(f"{path} holds other labels. To replace them, first write the cloud to that name")


def read_prj(path: Path) -> str | None:
    prj = own if (own := Path(f"{path}.prj")).is_file() else _beside(path, ".prj", _WITH_PRJ)
    return (extras.decode(prj.read_bytes()).strip() or None) if prj else None


@contextlib.contextmanager
def writing_prj(path: Path, crs: str | None, may_replace: bool) -> Iterator[None]:
    """Changes the .prj only if the block succeeds. One that was written with an earlier `path` is a part of that."""
    prj, crs = Path(f"{path}.prj"), (crs or "").strip() or None
    with contextlib.ExitStack() as stack:
        if is_changed := crs != (read_prj(path) if prj.exists() else None):
            is_part = path.exists() and prj.is_file() and not prj.is_symlink() and prj.read_bytes().endswith(_PRJ_END)
            if os.path.lexists(prj) and not is_part and not may_replace:
                raise ValueError(f"{prj} states another coordinate system; remove it, or pass `replace_prj=True`")
            check_replaceable(prj)
        if is_changed and crs:
            (file := stack.enter_context(replacing(prj))).write(crs.encode() + _PRJ_END)
            file.flush()
        yield
    if is_changed and not crs:
        prj.unlink()
