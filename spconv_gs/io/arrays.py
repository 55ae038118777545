"""NumPy's NPY and NPZ, never unpickled."""

import contextlib
import zipfile
from collections.abc import Iterator
from pathlib import Path
from typing import BinaryIO

import numpy as np

from spconv_gs.io import fields
from spconv_gs.io.cloud import Options, PointCloud, all_fields, from_fields

_POSITIONS = ("xyz", "points", "coord", "coords", "coordinates", "positions", "pos", "vertices")
_MOST_COLUMNS = 64


@contextlib.contextmanager
def _loading() -> Iterator[None]:
    try:
        yield
    except Exception as error:  # Damage surfaces as an error of zipfile, zlib, tokenize, mmap or NumPy.
        if "object" in str(error).lower() and "pickled" not in str(error):
            raise ValueError("it holds Python objects, which could run code; save plain arrays instead") from error
        cause = "" if "pickled" in str(error) else f": {error}"
        raise ValueError(f"it is cut short or is no NumPy file{cause}") from error


def load_npy(path: Path) -> np.ndarray:
    with _loading():
        # Mapped first, so that a false shape does not size an allocation.
        return np.array(np.lib.format.open_memmap(path, "r"))


def read_npy(path: Path, options: Options) -> PointCloud:
    return from_fields(_columns(load_npy(path), options))


def read_npz(path: Path, options: Options) -> PointCloud:
    with _loading(), path.open("rb") as file, np.lib.npyio.NpzFile(file, allow_pickle=False) as archive:
        arrays = {name: np.asarray(archive[name]) for name in archive.files}
    crs = str(arrays.pop("crs")) if "crs" in arrays and arrays["crs"].dtype.kind == "U" else None
    tables = [name for name, array in arrays.items() if array.ndim > 1 or array.dtype.names]
    usual = [name for wanted in _POSITIONS for name in fields.matches(tables, wanted)]
    if not usual and all(fields.matches(arrays, axis) for axis in fields.AXES):
        columns = {name: arrays.pop(name) for name in fields.axis_names(list(arrays))}
        shape = next(iter(columns.values())).shape
        columns = {name: values.reshape(-1) for name, values in columns.items()}
    elif usual or len(tables) == 1:
        table = arrays.pop((usual or tables)[0])
        columns, shape = _columns(table, options), table.shape if table.dtype.names else table.shape[:-1]
    else:
        raise ValueError(f"it has no array named xyz, points, or x, y and z, only {list(arrays)}")
    points = len(next(iter(columns.values())))
    for name in [name for name, array in arrays.items() if name not in columns and not array.dtype.names]:
        if arrays[name].shape[: len(shape)] == shape:
            columns[name] = arrays[name].reshape(points, *arrays.pop(name).shape[len(shape) :])
    if not fields.matches(columns, "label"):
        for name in fields.matches(arrays, "label"):
            if arrays[name].size > 1 and arrays[name].dtype.kind in "iuf":
                raise ValueError(f"its array {name!r} holds {arrays[name].size} labels, but there are {points} points")
    return from_fields(columns, crs, npz=arrays, extras=[f"the array {name!r}" for name in arrays])


def _columns(table: np.ndarray, options: Options) -> dict[str, np.ndarray]:
    if table.dtype.names:
        table = table.reshape(-1)
        names, columns = list(table.dtype.names or ()), [table[name].copy() for name in table.dtype.names or ()]
    else:
        if table.ndim < 2 or table.shape[-1] < 3 or (table.shape[-1] > _MOST_COLUMNS and not options.columns):
            raise ValueError(
                f"its array has shape {table.shape}, where a row for each point and 3 to {_MOST_COLUMNS} columns are "
                "needed: transpose it, or name the columns with `columns`"
            )
        columns = list(table.reshape(-1, table.shape[-1]).T.copy())
        names = fields.numbered(len(columns))
    names = fields.chosen(options.columns, len(columns)) if options.columns else names
    return fields.named(zip(names, columns, strict=True))


def _plain(columns: dict[str, np.ndarray]) -> dict[str, np.ndarray]:
    for name, values in columns.items():
        if values.dtype.hasobject and not all(isinstance(cell, str) for cell in values.flat):
            raise ValueError(f"the field {name!r} holds Python objects; convert it to numbers or text")
    return {name: values.astype(str) if values.dtype.hasobject else values for name, values in columns.items()}


def write_npy(file: BinaryIO, path: Path, cloud: PointCloud, lossy: bool) -> None:
    np.save(file, fields.records(_plain(all_fields(cloud))) if cloud.attributes else cloud.xyz, allow_pickle=False)


def write_npz(file: BinaryIO, path: Path, cloud: PointCloud, lossy: bool) -> None:
    crs = {} if cloud.crs is None else {"crs": np.array(cloud.crs)}
    if taken := set(cloud.attributes) & {"xyz", *crs}:
        raise ValueError(f"the field {min(taken)!r} has a name that NPZ needs for the cloud itself")
    arrays = _plain({"xyz": cloud.xyz, **cloud._kept.get("npz", {}), **cloud.attributes, **crs})
    # Not `savez`, whose own arguments a field may be named after.
    with zipfile.ZipFile(file, "w") as archive:
        for name, values in arrays.items():
            with archive.open(f"{name}.npy", "w", force_zip64=True) as member:
                np.save(member, values, allow_pickle=False)
