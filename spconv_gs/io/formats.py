"""Reading and writing a cloud in the format that its file name gives."""

import contextlib
import importlib
import os
import warnings
from collections.abc import Sequence
from pathlib import Path
from types import ModuleType

from spconv_gs.io import companions, crs, fields
from spconv_gs.io.atomic import replacing
from spconv_gs.io.cloud import OWN_KEYS, PointCloud
from spconv_gs.io.extras import explained

# Each of these modules has a `read` and a `write`. It is imported, with its libraries, when it is first needed.
_MODULES = dict(las="las", laz="las", ply="ply", pcd="pcd", bin="sweeps", npy="arrays", npz="arrays")
_MODULES |= dict.fromkeys(("xyz", "pts", "asc", "csv", "tsv", "txt"), "text")
SUFFIXES = tuple(f".{name}" for name in _MODULES)
# The formats that hold more than fields, such as a coordinate system, with their keys in `PointCloud._kept`.
KEPT_AS = {".las": "las", ".laz": "las", ".ply": "ply", ".pcd": "pcd", ".npz": "npz"}


def _module_of(path: Path) -> ModuleType:
    if path.suffix.lower() not in SUFFIXES:
        raise ValueError(f"its name must end in one of {', '.join(SUFFIXES)}")
    return importlib.import_module(f"spconv_gs.io.{_MODULES[path.suffix.lower()[1:]]}")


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
    spelling = dict(delimiter=delimiter, decimal=decimal, encoding=encoding, ambiguous_rows=ambiguous_rows)
    with explained(f"cannot read {path}"):
        cloud: PointCloud = _module_of(path).read(path, columns=names, **spelling)
        # Every LAS file has a classification, used or not.
        unused = {"classification"} if "las" in cloud._kept and not cloud.attributes["classification"].any() else set()
        has_labels = set(fields.matches(cloud.attributes, label_field or "label")) - unused
        if label_file := label_file or (None if has_labels else companions.label_file(path)):
            cloud = companions.attach_labels(cloud, Path(label_file))
        cloud = cloud._with({}, label_field or cloud.label_field)
    if cloud.crs is None and OWN_KEYS not in cloud.extras:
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
    with explained(f"cannot write {path}"):
        if path.suffix.lower() == ".label":
            return companions.write_labels(path, cloud)
        module, key = _module_of(path), KEPT_AS.get(path.suffix.lower())
        if cloud.extras and key not in cloud._kept and not lossy:
            raise ValueError(
                f"it would lose {' and '.join(cloud.extras)}, which only the source's format can hold. "
                "Write that format, or pass `lossy=True`"
            )
        prj = contextlib.nullcontext() if key else companions.writing_prj(path, cloud.crs, replace_prj)
        with prj, replacing(path) as file:
            module.write(file, path, cloud, lossy)
