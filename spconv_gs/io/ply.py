"""PLY. Open3D decodes the points; its writer drops fields, so NumPy lays them out."""

import warnings
from pathlib import Path
from typing import BinaryIO, NamedTuple

import numpy as np

from spconv_gs.io import crs, fields, through_open3d
from spconv_gs.io.cloud import PointCloud, all_fields, from_fields
from spconv_gs.io.options import Options

# In the order in which they are tried for a type that PLY lacks. Open3D knows "uint16", but not "ushort".
_WRITTEN = {
    "u1": "uchar",
    "i4": "int",
    "u4": "uint",
    "f8": "double",
    "f4": "float",
    "i1": "char",
    "i2": "short",
    "u2": "uint16",
}
_TYPES = {name: code for code, written in _WRITTEN.items() for name in (written, np.dtype(code).name)}
_TYPES["ushort"] = "u2"
# A type of the same size, for each that Open3D would drop.
_STAND_INS = {"i1": "u1", "i2": "u2", "u4": "i4"}


class _Element(NamedTuple):
    name: str
    rows: int
    properties: list[list[str]]


def _read_header(file: BinaryIO) -> tuple[str, list[str], list[_Element]]:
    lines = through_open3d.header_lines(file)
    if next(lines).strip().lower() != "ply":
        raise ValueError("it does not start with `ply`, so it is no PLY file")
    encoding, comments, elements = "", [], []
    while (line := next(lines)).strip() != "end_header":
        match line.split():
            case ["format", "ascii" | "binary_little_endian" | "binary_big_endian" as encoding, _]:
                pass
            case ["comment" | "obj_info" as keyword, *_]:
                comments.append(line[len(keyword) + 1 :])
            case ["element", name, rows] if rows.isdecimal():
                elements.append(_Element(name, int(rows), []))
            case ["property", "list", length, item, _] as words if elements and {length, item} <= set(_TYPES):
                elements[-1].properties.append(words[1:])
            case ["property", kind, first, *rest] if elements and kind in _TYPES:
                elements[-1].properties.append([kind, " ".join([first, *rest])])
            case _:
                raise ValueError(f"it is cut short or damaged: PLY has no header line like {line[:80]!r}")
    if not encoding:
        raise ValueError("its header has no `format` line")
    return encoding, comments, elements


def read(path: Path, options: Options) -> PointCloud:
    with path.open("rb") as file:
        encoding, comments, elements = _read_header(file)
        vertex = next((element for element in elements if element.name.lower() == "vertex"), None)
        if vertex is None:
            raise ValueError(f"it has no element `vertex`, only {[element.name for element in elements]}")
        scalars = [words for words in vertex.properties if words[0] != "list"]
        names, types = [name for _, name in scalars], [_TYPES[kind] for kind, _ in scalars]
        axes, is_text = fields.axis_names(names), encoding == "ascii"
        if lists := [words[-1] for words in vertex.properties if words[0] == "list"]:
            warnings.warn(f"{path}: the lists {lists} of its vertices are left out", stacklevel=3)
        filled = [element for element in elements if element.rows]
        if not vertex.rows:
            columns = [np.zeros(0, code) for code in types]
        else:
            if is_text and filled[0] is vertex and not lists:
                through_open3d.check_text(file, vertex.rows, len(names), len(filled) > 1)
            else:
                least = len(names) if is_text else sum(np.dtype(code).itemsize for code in types)
                through_open3d.check_binary(file, vertex.rows, least, len(filled) > 1 or bool(lists))
            header, aliases = _neutral_header(encoding, filled, vertex, axes)
            decoded = through_open3d.decode("ply", header, file, aliases, vertex.rows)
            columns = [
                through_open3d.as_declared(name, values, code, name in axes) if is_text else values.view(code)
                for name, code, values in zip(names, types, decoded, strict=True)
            ]
    system, others = crs.from_comments(comments)
    return from_fields(fields.named(names, columns), system, comments=others)


def _neutral_header(
    encoding: str, elements: list[_Element], vertex: _Element, axes: list[str]
) -> tuple[list[str], list[str]]:
    """The header for Open3D, and its names for the vertices' scalars."""
    header, aliases, position_type = ["ply", f"format {encoding} 1.0"], [], None
    for element in elements:
        header.append(f"element {'vertex' if element is vertex else element.name} {element.rows}")
        for index, (*kind, name) in enumerate(element.properties):
            alias = f"field{index}"
            if kind[0] != "list":
                code = "f8" if encoding == "ascii" else _TYPES[kind[0]]
                kind = [_WRITTEN[_STAND_INS.get(code, code)]]
                # It wants a position, but of one type: an axis of another goes as a plain field.
                if element is vertex and name in axes and position_type in (None, code):
                    alias, position_type = fields.AXES[axes.index(name)], code
                aliases += [alias] * (element is vertex)
            header.append(f"property {' '.join(kind)} {alias}")
    return [*header, "end_header"], aliases


def write(file: BinaryIO, path: Path, cloud: PointCloud) -> None:
    flat = fields.flattened((through_open3d.one_word(name), values) for name, values in all_fields(cloud).items())
    columns = {name: fields.stored(name, values, list(_WRITTEN)) for name, values in flat.items()}
    header = [
        "ply",
        "format binary_little_endian 1.0",
        *(f"comment {line}" for line in [*cloud._kept.get("comments", []), *crs.to_comments(cloud.crs)]),
        f"element vertex {len(cloud)}",
        *(f"property {_WRITTEN[values.dtype.str[1:]]} {name}" for name, values in columns.items()),
        "end_header",
    ]
    file.write(through_open3d.header_bytes(header))
    file.write(fields.records(columns).data)
