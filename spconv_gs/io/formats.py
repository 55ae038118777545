"""Reading and writing a cloud in the format that its file name gives."""

import contextlib
import os
import warnings
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import BinaryIO, NamedTuple

from spconv_gs.io import arrays, crs, label_files, las, pcd, ply, sweeps, text
from spconv_gs.io.atomic import replacing
from spconv_gs.io.cloud import PointCloud
from spconv_gs.io.options import Options


class _Format(NamedTuple):
    read: Callable[[Path, Options], PointCloud]
    write: Callable[[BinaryIO, Path, PointCloud], None]
    holds_crs: bool


_FORMATS = {
    **dict.fromkeys((".las", ".laz"), _Format(las.read, las.write, True)),
    ".ply": _Format(ply.read, ply.write, True),
    ".pcd": _Format(pcd.read, pcd.write, True),
    ".bin": _Format(sweeps.read, sweeps.write, False),
    ".npy": _Format(arrays.read_npy, arrays.write_npy, False),
    ".npz": _Format(arrays.read_npz, arrays.write_npz, True),
    **dict.fromkeys((".xyz", ".pts", ".asc", ".csv", ".tsv", ".txt"), _Format(text.read, text.write, False)),
}
SUFFIXES = tuple(_FORMATS)


def _format_of(path: Path) -> _Format:
    if path.suffix.lower() not in _FORMATS:
        raise ValueError(f"its name must end in one of {', '.join(SUFFIXES)}")
    return _FORMATS[path.suffix.lower()]


def read_points(
    path: str | os.PathLike[str],
    *,
    columns: Sequence[str] | str | None = None,
    delimiter: str | None = None,
    decimal: str | None = None,
    label_field: str | None = None,
    label_file: str | os.PathLike[str] | None = None,
) -> PointCloud:
    """Every point of a file, in order, non-finite ones included.

    `columns` names the columns of text, of an array or of a .bin, as a list or as "x,y,z,label". `delimiter` and
    `decimal` settle how text is read. Formats that describe themselves ignore those three. `label_field` and
    `label_file` say where the labels are, if not in the usual place.

    A file that is damaged or ambiguous raises a ValueError that names the cause. Coordinates in degrees give a warning.
    """
    path = Path(path)
    if path.is_dir():
        raise IsADirectoryError(f"{path} is a folder; give a file")
    path.stat()
    options = Options(columns.replace(",", " ").split() if isinstance(columns, str) else columns, delimiter, decimal)
    try:
        cloud = _format_of(path).read(path, options)
        if label_file is not None or (label_file := label_files.find(path)):
            cloud = label_files.attach(cloud, Path(label_file))
        if label_field is not None:
            cloud = cloud._with({}, label_field)
    except ValueError as error:
        raise ValueError(f"cannot read {path}: {error}") from error
    if cloud.crs is None and not las.has_untranslated_crs(cloud):
        cloud.crs = crs.read_beside(path)
    if sign := crs.sign_of_degrees(cloud):
        warnings.warn(
            f"{path} seems to have x and y in degrees, as {sign}. Voxels need one unit on all three axes: "
            "reproject it to metres, for example to its UTM zone",
            stacklevel=2,
        )
    return cloud


def write_points(path: str | os.PathLike[str], cloud: PointCloud) -> None:
    """Write every point in order, with every field and the coordinate system. A `.label` file gets the labels alone.

    What the format cannot hold raises a ValueError. Any failure leaves an earlier file as it was.
    """
    if not isinstance(cloud, PointCloud):
        raise TypeError(f"cloud must be a PointCloud, got {type(cloud).__name__}: make one with PointCloud(xyz)")
    path = Path(path)
    try:
        write, holds_crs = (label_files.write, True) if path.suffix.lower() == ".label" else _format_of(path)[1:]
        with contextlib.nullcontext() if holds_crs else crs.writing_beside(path, cloud.crs), replacing(path) as file:
            write(file, path, cloud)
    except ValueError as error:
        raise ValueError(f"cannot write {path}: {error}") from error
    if write not in (las.write, label_files.write) and las.has_untranslated_crs(cloud):
        warnings.warn(
            f"{path} has no coordinate system: the source's has no EPSG code, so only LAS or LAZ can carry it",
            stacklevel=2,
        )
