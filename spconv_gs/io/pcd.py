"""PCL's PCD. Open3D decodes the points; its writer drops fields, so NumPy lays them out."""

import itertools
import math
import struct
from pathlib import Path
from typing import BinaryIO, NamedTuple

import numpy as np

from spconv_gs.io import crs, fields, through_open3d
from spconv_gs.io.cloud import PointCloud, all_fields, from_fields
from spconv_gs.io.options import Options

_TYPES = ("u1", "i1", "u2", "i2", "u4", "i4", "u8", "i8", "f4", "f8")
_PADDING = "_"
_LONGEST_LINE = 1023
# The bytes of a packed colour, from the lowest.
_PACKED = {"rgb": ("blue", "green", "red"), "rgba": ("blue", "green", "red", "alpha")}


class _Field(NamedTuple):
    name: str
    dtype: str
    width: int


class _Header(NamedTuple):
    fields: list[_Field]
    points: int
    encoding: str
    rows: int  # above 1 for a cloud that is organised as an image
    viewpoint: str
    comments: list[str]


def _read_header(file: BinaryIO) -> _Header:
    entries: dict[str, list[str]] = {}
    comments, lines = [], through_open3d.header_lines(file)
    while "DATA" not in entries:
        if (line := next(lines)).startswith("#"):
            comments += [] if ".PCD" in line else [line[1:].removeprefix(" ")]
        else:
            key, *values = line.split() or [""]
            entries[key.upper()] = values
    try:
        names = entries.get("FIELDS") or entries["COLUMNS"]
        kinds, sizes, widths = (
            entries.get(key, [default] * len(names)) for key, default in (("TYPE", "F"), ("SIZE", "4"), ("COUNT", "1"))
        )
        listed = [
            _Field(name, kind.lower() + size, int(width))
            for name, kind, size, width in zip(names, kinds, sizes, widths, strict=True)
        ]
        rows = int(entries.get("HEIGHT", ["1"])[0])
        points = int(entries["POINTS"][0]) if "POINTS" in entries else int(entries["WIDTH"][0]) * rows
        (encoding,) = map(str.lower, entries["DATA"])
    except (KeyError, IndexError, ValueError) as error:
        raise ValueError(
            "its header is damaged: it needs FIELDS with as many SIZE, TYPE and COUNT, then POINTS and DATA"
        ) from error
    if odd := [field for field in listed if field.dtype not in _TYPES or not 0 < field.width < 1 << 16]:
        raise ValueError(f"its field {odd[0].name!r} has a TYPE, SIZE or COUNT that PCD does not have")
    if encoding not in ("ascii", "binary", "binary_compressed") or points < 0:
        raise ValueError(f"its header is damaged: it has DATA {encoding} and POINTS {points}")
    return _Header(listed, points, encoding, rows, " ".join(entries.get("VIEWPOINT", [])), comments)


def read(path: Path, options: Options) -> PointCloud:
    with path.open("rb") as file:
        header = _read_header(file)
        axes = fields.axis_names([field.name for field in header.fields])
        decoded = _decode(file, header, axes) if header.points else [np.zeros(0, each.dtype) for each in header.fields]
    found: list[tuple[str, np.ndarray]] = []
    for field, values in zip(header.fields, decoded, strict=True):
        if field.name.lower() in _PACKED and values.itemsize == 4 and values.ndim == 1:
            channels = dict(zip(_PACKED[field.name.lower()], values.view(np.uint8).reshape(-1, 4).T, strict=False))
            found += [(name, channels[name].copy()) for name in (*fields.COLOURS, "alpha") if name in channels]
        elif field.name != _PADDING:
            found.append((field.name, values))
    system, others = crs.from_comments(header.comments)
    columns = fields.named([name for name, _ in found], [values for _, values in found])
    return from_fields(columns, system, comments=others, pcd=header)


def _decode(file: BinaryIO, header: _Header, axes: list[str]) -> list[np.ndarray]:
    """Open3D keeps only the first value of a field, so each value is declared as a field of its own."""
    _check_body(file, header)
    is_text = header.encoding == "ascii"
    aliases: list[str] = []
    types = []
    for field in header.fields:
        for index in range(field.width):
            is_axis = field.name in axes and index == 0
            aliases.append(fields.AXES[axes.index(field.name)] if is_axis else f"f{len(aliases):x}")
            types.append("f8" if is_text and (is_axis or field.dtype[1] != "8") else field.dtype)
    if len({types[aliases.index(axis)] for axis in fields.AXES}) > 1:
        raise ValueError("its x, y and z have different types, which Open3D cannot decode")
    lines = _header_lines(
        [_Field(*each, 1) for each in zip(aliases, types, strict=True)], header.points, header.encoding
    )
    if max(map(len, lines)) >= _LONGEST_LINE:
        raise ValueError(f"it has {len(aliases)} values a point, more than Open3D can decode")
    columns, decoded = iter(through_open3d.decode("pcd", lines, file, aliases, header.points)), []
    for field in header.fields:
        parts = list(itertools.islice(columns, field.width))
        # A compressed body stores field after field, so there the parts follow one another.
        values = np.concatenate(parts) if header.encoding == "binary_compressed" else np.stack(parts, 1)
        values = values.reshape((-1, field.width) if field.width > 1 else -1)
        is_axis = field.name in axes
        decoded.append(through_open3d.as_declared(field.name, values, field.dtype, is_axis) if is_text else values)
    return decoded


def _check_body(file: BinaryIO, header: _Header) -> None:
    point_bytes = sum(np.dtype(field.dtype).itemsize * field.width for field in header.fields)
    if header.encoding == "ascii":
        width = sum(field.width for field in header.fields)
        through_open3d.check_text(file, header.points, width, longest=_LONGEST_LINE)
    elif header.encoding == "binary":
        through_open3d.check_binary(file, header.points, point_bytes)
    else:
        start, sizes = file.tell(), file.read(8)
        if len(sizes) < 8 or file.seek(0, 2) < start + 8 + struct.unpack("<II", sizes)[0]:
            raise ValueError("it is cut short: it ends inside its compressed points")
        if (unpacked := struct.unpack("<II", sizes)[1]) != header.points * point_bytes:
            raise ValueError(f"its header promises {header.points} points, but it holds {unpacked // point_bytes}")
        file.seek(start)


def _header_lines(listed: list[_Field], points: int, encoding: str, rows: int = 1, viewpoint: str = "") -> list[str]:
    return [
        "VERSION 0.7",
        "FIELDS " + " ".join(field.name for field in listed),
        "SIZE " + " ".join(field.dtype[1] for field in listed),
        "TYPE " + " ".join(field.dtype[0].upper() for field in listed),
        "COUNT " + " ".join(str(field.width) for field in listed),
        f"WIDTH {points // rows}",
        f"HEIGHT {rows}",
        f"VIEWPOINT {viewpoint or '0 0 0 1 0 0 0'}",
        f"POINTS {points}",
        f"DATA {encoding}",
    ]


def write(file: BinaryIO, path: Path, cloud: PointCloud) -> None:
    given = _with_packed_colour(all_fields(cloud))
    # PCL's point types take positions as float32 only.
    if fields.fits(cloud.xyz, np.float32):
        given |= {axis: given[axis].astype(np.float32) for axis in fields.AXES}
    names = [through_open3d.one_word(name) for name in given]
    columns = fields.named(names, (fields.stored(name, values, _TYPES) for name, values in given.items()))
    listed = [_Field(name, values.dtype.str[1:], math.prod(values.shape[1:])) for name, values in columns.items()]
    source = cloud._kept.get("pcd")
    rows = source.rows if source and source.rows > 0 and len(cloud) % source.rows == 0 else 1
    comments = [".PCD v0.7 - Point Cloud Data file format", *cloud._kept.get("comments", [])]
    header = [f"# {line}" for line in [*comments, *crs.to_comments(cloud.crs)]]
    header += _header_lines(listed, len(cloud), "binary", rows, source.viewpoint if source else "")
    file.write(through_open3d.header_bytes(header))
    file.write(fields.records(columns).data)


def _with_packed_colour(columns: dict[str, np.ndarray]) -> dict[str, np.ndarray]:
    """Viewers look for 8-bit colour in one field: `rgb` as the bits of a float, or `rgba` as an integer."""
    for packed, dtype in (("rgba", "<u4"), ("rgb", "<f4")):
        parts = [columns.get(name) for name in _PACKED[packed]]
        if packed not in columns and all(part is not None and (part.dtype, part.ndim) == ("u1", 1) for part in parts):
            channels = np.zeros((len(columns["x"]), 4), np.uint8)
            channels[:, : len(parts)] = np.stack([columns[name] for name in _PACKED[packed]], 1)
            return {
                (packed if name == "red" else name): channels.view(dtype)[:, 0] if name == "red" else values
                for name, values in columns.items()
                if name == "red" or name not in _PACKED[packed]
            }
    return columns
