"""PCL's PCD."""

import io
import math
import struct
from pathlib import Path
from typing import BinaryIO

import numpy as np

from spconv_gs.io import bodies, extras, fields
from spconv_gs.io.cloud import PointCloud, all_fields, check_count

_PADDING = "_"
_USUAL = (("TYPE", "F"), ("SIZE", "4"), ("COUNT", "1"))
_NO_VIEWPOINT = [0.0, 0, 0, 1, 0, 0, 0]
# LZF repeats at most 264 bytes with 3.
_MOST_GROWTH = 88
# The bytes of a packed colour, from the lowest.
_PACKED = {"rgb": ("blue", "green", "red"), "rgba": ("blue", "green", "red", "alpha")}


def _read_header(file: BinaryIO) -> tuple[dict[str, list[str]], list[str]]:
    entries: dict[str, list[str]] = {}
    comments, lines = [], bodies.header_lines(file)
    while "DATA" not in entries:
        if (line := next(lines)).startswith("#"):
            comments += [] if ".PCD" in line else [line[1:].removeprefix(" ")]
        else:
            key, *values = line.split() or [""]
            entries[key.upper()] = values
    return entries, comments


def read(path: Path, **unused: object) -> PointCloud:
    entries, comments = _read_header(file := io.BytesIO(path.read_bytes()))
    with extras.explained("its header is damaged, or lacks POINTS or a SIZE and TYPE for all FIELDS", LookupError):
        names, rows = entries.get("FIELDS") or entries["COLUMNS"], int(entries.get("HEIGHT", ["1"])[0])
        listed = zip(*(entries.get(key, [usual] * len(names)) for key, usual in _USUAL), names, strict=True)
        layout = [("", kind.lower() + size, (int(count),) * (int(count) != 1)) for kind, size, count, _ in listed]
        points = int(entries["POINTS"][0]) if "POINTS" in entries else int(entries["WIDTH"][0]) * rows
        viewpoint = list(map(float, entries.get("VIEWPOINT", []))) or _NO_VIEWPOINT
    if any(dtype not in fields.NUMBER_TYPES or not 0 < math.prod(shape) < 1 << 16 for _, dtype, shape in layout):
        raise ValueError("its header is damaged: a field has a TYPE, SIZE or COUNT that PCD does not have")
    axes, found = fields.axis_names(names), []
    decoded = _decode(file, " ".join(entries["DATA"]).lower(), layout, points)
    for name, (_, dtype, _), values in zip(names, layout, decoded, strict=True):
        values = values if name in axes else bodies.as_declared(name, dtype, values)
        if name.lower() in _PACKED and values.itemsize == 4 and values.ndim == 1:
            channels = dict(zip(_PACKED[name.lower()], values.view(np.uint8).reshape(-1, 4).T, strict=False))
            found += [(colour, channels[colour].copy()) for colour in (*fields.COLOURS, "alpha") if colour in channels]
        elif name != _PADDING:
            found.append((name, values))
    own = ["the viewpoint"] * (viewpoint != _NO_VIEWPOINT)
    return bodies.cloud_of(found, comments, pcd=(rows, viewpoint), extras=own)


def _decode(file: BinaryIO, encoding: str, layout: bodies.Layout, points: int) -> list[np.ndarray]:
    if encoding not in ("ascii", "binary", "binary_compressed") or points < 0:
        raise ValueError(f"its header is damaged: it has DATA {encoding} and POINTS {points}")
    if encoding != "binary_compressed" or not points:
        return bodies.read_rows(file, encoding == "ascii", layout, points)
    (packed, plain), row = struct.unpack("<II", file.read(8).ljust(8, b"\xff")), np.dtype(layout)
    if len(content := file.read(packed)) < packed:
        raise ValueError("it is cut short: it ends inside its compressed points")
    check_count(points, plain // row.itemsize)
    body = extras.load("lzf", "Compressed PCD").decompress(content, min(plain, packed * _MOST_GROWTH))
    if len(body or b"") != points * row.itemsize:
        raise ValueError("its compressed points are damaged")
    # It holds field after field.
    return [np.frombuffer(body, dtype, points, points * start) for dtype, start, *_ in (row.fields or {}).values()]


def write(file: BinaryIO, path: Path, cloud: PointCloud, lossy: bool) -> None:
    given = _with_packed_colour(fields.in_colour_depth(all_fields(cloud), np.uint8))
    # PCL's point types take positions as float32 only.
    if fields.fits(cloud.xyz, np.float32):
        given |= {axis: given[axis].astype(np.float32) for axis in fields.AXES}
    columns = fields.named((bodies.one_word(name), fields.stored(name, values)) for name, values in given.items())
    # A cloud that is organised as an image has several rows.
    rows, viewpoint = cloud._kept.get("pcd", (1, _NO_VIEWPOINT))
    rows = rows if rows > 0 and len(cloud) % rows == 0 else 1
    header = [
        *(f"# {line}" for line in [".PCD v0.7 - Point Cloud Data file format", *bodies.comments(cloud)]),
        "VERSION 0.7",
        "FIELDS " + " ".join(columns),
        "SIZE " + " ".join(str(values.itemsize) for values in columns.values()),
        "TYPE " + " ".join(values.dtype.kind.upper() for values in columns.values()),
        "COUNT " + " ".join(str(math.prod(values.shape[1:])) for values in columns.values()),
        f"WIDTH {len(cloud) // rows}",
        f"HEIGHT {rows}",
        "VIEWPOINT " + " ".join(str(value).removesuffix(".0") for value in viewpoint),
        f"POINTS {len(cloud)}",
        "DATA binary\n",
    ]
    file.write("\n".join(header).encode())
    file.write(fields.records(columns).data)


def _with_packed_colour(columns: dict[str, np.ndarray]) -> dict[str, np.ndarray]:
    """Viewers look for 8-bit colour in one field: `rgb` as the bits of a float, or `rgba` as an integer."""
    for packed, dtype in (("rgba", "<u4"), ("rgb", "<f4")):
        names = [name for colour in _PACKED[packed] for name in columns if fields.plain(name) == colour]
        is_whole = len(names) == len(packed) and all((columns[n].dtype, columns[n].ndim) == ("u1", 1) for n in names)
        if is_whole and packed not in columns:
            channels = np.zeros((len(columns["x"]), 4), np.uint8)
            channels[:, : len(names)] = np.stack([columns[name] for name in names], 1)
            changed = {names[2]: (packed, channels.view(dtype)[:, 0])}
            return dict(changed.get(each[0], each) for each in columns.items() if each[0] not in {*names} - {*changed})
    return columns
