"""NumPy's NPY and NPZ, never unpickled."""

import math
import zipfile
from collections.abc import Sequence
from pathlib import Path
from typing import BinaryIO

import numpy as np

from spconv_gs.io import fields
from spconv_gs.io.cloud import PointCloud, all_fields, from_fields

_POSITIONS = ("xyz", "points", "coord", "coords", "coordinates", "positions", "pos", "vertices")
_MOST_COLUMNS = 64


def load(path: Path) -> dict[str, np.ndarray]:
    """An NPY is like an NPZ that has only `xyz`."""
    try:
        if path.suffix.lower() == ".npy":  # Mapped first, so that a false shape does not size an allocation.
            return {"xyz": np.array(np.lib.format.open_memmap(path, "r"))}
        with path.open("rb") as file, np.lib.npyio.NpzFile(file, allow_pickle=False) as archive:
            return {name: np.asarray(archive[name]) for name in archive.files}
    except Exception as error:  # Damage surfaces as an error of zipfile, zlib, tokenize, mmap or NumPy.
        if "object" in str(error).lower() and "pickled" not in str(error):
            raise ValueError("it holds Python objects, which could run code; save plain arrays instead") from error
        cause = "" if "pickled" in str(error) else f": {error}"
        raise ValueError(f"it is cut short or is no NumPy file{cause}") from error


def read(path: Path, columns: Sequence[str] | None, **_: object) -> PointCloud:
    arrays = load(path)
    crs = str(arrays.pop("crs")) if "crs" in arrays and arrays["crs"].dtype.kind == "U" else None
    tables = [name for name, array in arrays.items() if array.ndim > 1 or array.dtype.names or len(arrays) == 1]
    usual = [name for wanted in _POSITIONS for name in fields.matches(tables, wanted)]
    if not usual and fields.has_axes(arrays):
        shape = arrays[fields.axis_names(arrays)[0]].shape
        found = {name: arrays.pop(name).reshape(-1) for name in fields.axis_names(arrays)}
    elif usual or len(tables) == 1:
        table = arrays.pop((usual or tables)[0])
        found, shape = _columns(table, columns), table.shape if table.dtype.names else table.shape[:-1]
    else:
        raise ValueError(f"it has no array named xyz, points, or x, y and z, only {list(arrays)}")
    points = math.prod(shape)
    for name, array in list(arrays.items()):
        if name not in found and not array.dtype.names and array.shape[: len(shape)] == shape:
            found[name] = arrays.pop(name).reshape(points, *array.shape[len(shape) :])
    for name in [] if fields.matches(found, "label") else fields.matches(arrays, "label"):
        if arrays[name].size > 1 and arrays[name].dtype.kind in "iuf":
            raise ValueError(f"its array {name!r} holds {arrays[name].size} labels, but there are {points} points")
    return from_fields(found.items(), crs, npz=arrays, extras=[f"the array {name!r}" for name in arrays])


def _columns(table: np.ndarray, given: Sequence[str] | None) -> dict[str, np.ndarray]:
    if names := table.dtype.names:
        columns = [table.reshape(-1)[name].copy() for name in names]
    elif table.ndim > 1 and table.shape[-1] >= 3 and (table.shape[-1] <= _MOST_COLUMNS or given):
        columns = list(table.reshape(-1, table.shape[-1]).T.copy())
    else:
        raise ValueError(
            f"its array has shape {table.shape}, where a row for each point and 3 to {_MOST_COLUMNS} columns are "
            "needed: transpose it, or name the columns with `columns`"
        )
    return fields.named(zip(fields.column_names(len(columns), given or names), columns, strict=True))


def _plain(columns: dict[str, np.ndarray]) -> dict[str, np.ndarray]:
    for name, values in columns.items():
        if values.dtype.hasobject and not all(isinstance(cell, str) for cell in values.flat):
            raise ValueError(f"the field {name!r} holds Python objects; convert it to numbers or text")
    return {name: values.astype(str) if values.dtype.hasobject else values for name, values in columns.items()}


def write(file: BinaryIO, path: Path, cloud: PointCloud, lossy: bool) -> None:
    if path.suffix.lower() == ".npy":
        return np.save(file, fields.records(_plain(all_fields(cloud))) if cloud.attributes else cloud.xyz)
    crs = {} if cloud.crs is None else {"crs": np.array(cloud.crs)}
    if taken := set(cloud.attributes) & {"xyz", *crs}:
        raise ValueError(f"the field {min(taken)!r} has a name that NPZ needs for the cloud itself")
    # Not `savez`, whose own arguments a field may be named after.
    with zipfile.ZipFile(file, "w") as archive:
        for name, values in _plain({"xyz": cloud.xyz, **cloud._kept.get("npz", {}), **cloud.attributes, **crs}).items():
            with archive.open(f"{name}.npy", "w", force_zip64=True) as member:
                np.save(member, values, allow_pickle=False)
