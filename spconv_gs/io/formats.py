"""Reading and writing a cloud in the format that its file name gives."""

import contextlib
import os
import warnings
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import BinaryIO, NamedTuple

from spconv_gs.io import arrays, companions, crs, fields, las, las_writer, pcd, ply, sweeps, text
from spconv_gs.io.atomic import replacing
from spconv_gs.io.cloud import Options, PointCloud


class _Format(NamedTuple):
    read: Callable[[Path, Options], PointCloud]
    write: Callable[[BinaryIO, Path, PointCloud, bool], None]
    # For a format that holds more than fields, such as a coordinate system: its key in `PointCloud._kept`.
    key: str | None = None


_FORMATS = {
    **dict.fromkeys((".las", ".laz"), _Format(las.read, las_writer.write, "las")),
    ".ply": _Format(ply.read, ply.write, "ply"),
    ".pcd": _Format(pcd.read, pcd.write, "pcd"),
    ".bin": _Format(sweeps.read, sweeps.write),
    ".npy": _Format(arrays.read_npy, arrays.write_npy),
    ".npz": _Format(arrays.read_npz, arrays.write_npz, "npz"),
    **dict.fromkeys((".xyz", ".pts", ".asc", ".csv", ".tsv", ".txt"), _Format(text.read, text.write)),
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
    encoding: str | None = None,
    ambiguous_rows: str | None = None,
    label_field: str | None = None,
    label_file: str | os.PathLike[str] | None = None,
) -> PointCloud:
    """Every point of a file, in order, non-finite ones included.

    `columns` names the columns of text, of an array or of a .bin, as a list or as "x,y,z,label". `delimiter`,
    `decimal`, `encoding` and `ambiguous_rows` ("keep" or "skip") settle how text is read. Formats that describe
    themselves ignore those five. `label_field` and `label_file` say where the labels are, if not in the usual place.

    A file that is damaged or ambiguous raises a ValueError that names the cause. Coordinates in degrees give a warning.
    """
    path = Path(path)
    path.open("rb").close()
    names = columns.replace(",", " ").split() if isinstance(columns, str) else columns
    try:
        cloud = _format_of(path).read(path, Options(names, delimiter, decimal, encoding, ambiguous_rows))
        # Every LAS file has a classification, used or not.
        unused = {"classification"} if "las" in cloud._kept and not cloud.attributes["classification"].any() else set()
        has_labels = set(fields.matches(cloud.attributes, label_field or "label")) - unused
        if label_file := label_file or (None if has_labels else companions.label_file(path)):
            cloud = companions.attach_labels(cloud, Path(label_file))
        if label_field is not None:
            cloud = cloud._with({}, label_field)
    except ValueError as error:
        raise ValueError(f"cannot read {path}: {error}") from error
    if cloud.crs is None and not cloud._has_own_keys():
        cloud.crs = companions.read_prj(path)
    if sign := crs.sign_of_degrees(cloud.xyz, cloud.crs):
        warnings.warn(
            f"{path} seems to have x and y in degrees, as {sign}. Voxels need one unit on all three axes: "
            "reproject it to metres, for example to its UTM zone",
            stacklevel=2,
        )
    return cloud


def write_points(
    path: str | os.PathLike[str], cloud: PointCloud, *, lossy: bool = False, replace_prj: bool = False
) -> None:
    """Write every point in order, with every field and the coordinate system. A `.label` file gets the labels alone.

    What the format cannot hold raises a ValueError. With `lossy`, `cloud.extras` may be left out, and LAS may round
    positions. With `replace_prj`, a `NAME.csv.prj` that came from elsewhere may change. Any failure leaves an earlier
    file as it was.
    """
    if not isinstance(cloud, PointCloud):
        raise TypeError(f"cloud must be a PointCloud, got {type(cloud).__name__}: make one with PointCloud(xyz)")
    path = Path(path)
    try:
        if path.suffix.lower() == ".label":
            return companions.write_labels(path, cloud)
        _, write, key = _format_of(path)
        if cloud.extras and key not in cloud._kept and not lossy:
            raise ValueError(
                f"it would lose {' and '.join(cloud.extras)}, which only the source's format can hold. "
                "Write that format, or pass `lossy=True`"
            )
        prj = contextlib.nullcontext() if key else companions.writing_prj(path, cloud.crs, replace_prj)
        with prj, replacing(path) as file:
            write(file, path, cloud, lossy)
    except ValueError as error:
        raise ValueError(f"cannot write {path}: {error}") from error
