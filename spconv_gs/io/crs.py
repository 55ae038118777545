"""Coordinate systems in formats that have no record for one, and telling degrees from lengths."""

import contextlib
import re
from collections.abc import Iterator, Sequence
from pathlib import Path

import numpy as np

from spconv_gs.io.atomic import replacing
from spconv_gs.io.cloud import PointCloud

_PREFIX = "crs: "
# Readers of PLY and PCD keep a header line in a small buffer.
_LINE = 200
# A degree is 111 km, so terrain in degrees is thousands of times higher than wide.
_TOO_STEEP = 50


def to_comments(crs: str | None) -> list[str]:
    line = re.sub(r"\s*\n\s*", "", crs or "")
    return [_PREFIX + line[start : start + _LINE] for start in range(0, len(line), _LINE)]


def from_comments(comments: Sequence[str]) -> tuple[str | None, list[str]]:
    """The coordinate system, and the other comments."""
    crs = "".join(comment.removeprefix(_PREFIX) for comment in comments if comment.startswith(_PREFIX))
    return crs or None, [comment for comment in comments if not comment.startswith(_PREFIX)]


def _own_prj(path: Path) -> Path:
    # Not `with_suffix`: that file may belong to a shapefile, so it is only read.
    return path.with_name(path.name + ".prj")


def read_beside(path: Path) -> str | None:
    for prj in (_own_prj(path), path.with_suffix(".prj")):
        if prj.is_file():
            return prj.read_text("utf-8-sig", "replace").strip() or None
    return None


@contextlib.contextmanager
def writing_beside(path: Path, crs: str | None) -> Iterator[None]:
    """The .prj file changes only if the block succeeds."""
    if crs is None:
        yield
        _own_prj(path).unlink(missing_ok=True)
        return
    with replacing(_own_prj(path)) as file:
        file.write(crs.encode())
        file.flush()
        yield


def sign_of_degrees(cloud: PointCloud) -> str | None:
    """Why x and y seem to be longitude and latitude, if they do."""
    sample = cloud.xyz[:: len(cloud) // 100_000 + 1]
    sample = sample[np.isfinite(sample).all(1)]
    if len(sample) < 2 or np.abs(sample[:, :2]).max() > 360:
        return None
    if cloud.crs and re.search(r"GEOG(CS|CRS)\[", cloud.crs) and not re.search(r"PROJ(CS|CRS)\[", cloud.crs):
        return "its coordinate system is geographic"
    width, depth, height = np.ptp(sample, axis=0)
    across = max(width, depth)
    if min(width, depth) > 0 and across < 5 and height > _TOO_STEEP * across:
        return f"it is {across:.2g} across and {height:.3g} high"
    return None
