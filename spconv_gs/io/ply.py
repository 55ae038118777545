"""PLY. Lists, and elements other than the vertices, are kept to be written again."""

import array
import contextlib
import itertools
import struct
from pathlib import Path
from typing import BinaryIO, NamedTuple

import numpy as np

from spconv_gs.io import bodies, fields
from spconv_gs.io.cloud import Options, PointCloud, all_fields, from_fields

# In the order in which they are tried for a type that PLY lacks. Open3D knows "uint16", but not "ushort".
_WRITTEN = dict(u1="uchar", i4="int", u4="uint", f8="double", f4="float", i1="char", i2="short", u2="uint16")
_TYPES = {name: code for code, written in _WRITTEN.items() for name in (written, np.dtype(code).name)}
_TYPES["ushort"] = "u2"
_LINES = {"": "property {} {}\n", "length": "property list {} ", "items": "{} {}\n"}


class _Element(NamedTuple):
    name: str
    rows: int
    # The name, the type, and for a list "length" and then "items", which are two columns.
    columns: list[tuple[str, str, str]]
    values: list[np.ndarray]  # of each column, row after row


def _read_header(file: BinaryIO) -> tuple[str, list[str], list[_Element]]:
    lines = bodies.header_lines(file)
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
                elements.append(_Element(name, int(rows), [], []))
            case ["property", "list", length, item, name] if elements and {length, item} <= set(_TYPES):
                elements[-1].columns.extend([(name, _TYPES[length], "length"), (name, _TYPES[item], "items")])
            case ["property", kind, first, *rest] if elements and kind in _TYPES:
                elements[-1].columns.append((" ".join([first, *rest]), _TYPES[kind], ""))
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
        axes = fields.axis_names([name for name, _, part in vertex.columns if not part])
        elements = [each for each in elements if each is vertex or (each.rows and each.columns)]
        _read_body(file, encoding, elements)
    found, lists = [], _Element("vertex", vertex.rows, [each for each in vertex.columns if each[2]], [])
    for (name, dtype, part), values in zip(vertex.columns, vertex.values, strict=True):
        if part:
            lists.values.append(values)
        else:
            found.append((name, values if name in axes else bodies.as_declared(name, dtype, values)))
    others = [element for element in elements if element is not vertex]
    own = [f"the list {name!r}" for name, _, _ in lists.columns[::2]] + [f"the element {e.name!r}" for e in others]
    return from_fields(fields.named(found), **bodies.split_comments(comments), ply=(lists, others), extras=own)


def _read_body(file: BinaryIO, encoding: str, elements: list[_Element]) -> None:
    is_text, order = encoding == "ascii", ">" if "big" in encoding else "<"
    body = np.zeros(0) if is_text else np.fromfile(file, np.uint8)
    for element in elements:
        is_last, (name, rows, columns, values) = element is elements[-1], element
        lines = list(itertools.islice(filter(bytes.strip, file), None if is_last else min(rows, 1 << 60)))
        layout: bodies.Layout = [("", order + dtype, ()) for _, dtype, _ in columns]
        if any(part for _, _, part in columns):
            bodies.check_last_line(lines)
            body = np.array(b" ".join(lines).split(), "<f8").view(np.uint8) if is_text else body
            values += _read_lists(body, element, [np.dtype("<f8" if is_text else each[1]) for each in layout], order)
            if (is_last or is_text) and body[sum(each.nbytes for each in values) :].tobytes().strip(b"\0\r\n"):
                raise ValueError(f"it holds more than the {rows} rows of {name!r} in its header")
        else:
            values += (
                bodies.from_text(lines, layout, rows) if is_text else bodies.from_bytes(body, layout, rows, is_last)
            )
        body = body[sum(each.nbytes for each in values) :]


def _read_lists(body: np.ndarray, element: _Element, types: list[np.dtype], order: str) -> list[np.ndarray]:
    # Most meshes have only triangles.
    first = _sizes(body, element._replace(rows=min(element.rows, 1)), types, order).reshape(-1)
    if 0 < element.rows * int(first.sum()) <= len(body):
        parts = np.split(body[: element.rows * int(first.sum())].reshape(element.rows, -1), first.cumsum()[:-1], 1)
        if all(
            (each == each[0]).all()
            for each, column in zip(parts, element.columns, strict=True)
            if column[2] == "length"
        ):
            return [each.reshape(-1).copy().view(dtype) for each, dtype in zip(parts, types, strict=True)]
    owners = _owners(_sizes(body, element, types, order))
    return [body[: len(owners)][owners == index].view(dtype) for index, dtype in enumerate(types)]


def _sizes(body: np.ndarray, element: _Element, types: list[np.dtype], order: str) -> np.ndarray:
    """The bytes that each row has in each column. Where a row starts depends on every length before it."""
    steps = [
        (dtype.itemsize, part == "length" and struct.Struct(order + dtype.char).unpack_from)
        for dtype, (_, _, part) in zip(types, element.columns, strict=True)
    ]
    sizes, place, count, content = array.array("I"), 0, 1, body.data
    with contextlib.suppress(struct.error, OverflowError, ValueError):
        for size, read_length in itertools.islice(itertools.cycle(steps), element.rows * len(steps)):
            sizes.append(size := size * count)
            count = int(read_length(content, place)[0]) if read_length else 1
            place += size
        if place <= len(body):
            return np.asarray(sizes).reshape(-1, len(steps))
    raise ValueError(f"it is cut short or damaged: it lacks rows of {element.name!r}")


def _owners(sizes: np.ndarray) -> np.ndarray:
    """The column that each byte belongs to."""
    return np.tile(np.arange(sizes.shape[1], dtype=np.uint16), len(sizes)).repeat(sizes.reshape(-1))


def _packed(element: _Element) -> np.ndarray:
    """Its rows in the declared types, little-endian."""
    columns = [bodies.as_declared(*each[:2], v) for each, v in zip(element.columns, element.values, strict=True)]
    lists = [index for index, (_, _, part) in enumerate(element.columns) if part == "items"]
    if not lists:
        return fields.records({str(index): values for index, values in enumerate(columns)})
    sizes = np.tile([values.itemsize for values in columns], (element.rows, 1))
    for index in lists:
        sizes[:, index] *= columns[index - 1].astype(np.int64)
    body = np.empty(len(owners := _owners(sizes)), np.uint8)
    for index, values in enumerate(columns):
        body[owners == index] = values.view(np.uint8)
    return body


def write(file: BinaryIO, path: Path, cloud: PointCloud, lossy: bool) -> None:
    lists, others = cloud._kept.get("ply", (_Element("vertex", len(cloud), [], []), []))
    if lists.rows != len(cloud) and cloud.extras:
        raise ValueError(f"{cloud.extras[0]} belongs to {lists.rows} vertices, not {len(cloud)}; make a new PointCloud")
    given = all_fields(cloud) if "ply" in cloud._kept else fields.in_colour_depth(all_fields(cloud), np.uint8)
    flat = fields.flattened((bodies.one_word(name), values) for name, values in given.items())
    stored = [fields.stored(name, values, list(_WRITTEN)) for name, values in flat.items()]
    columns = [(name, values.dtype.str[1:], "") for name, values in zip(flat, stored, strict=True)]
    elements = [_Element("vertex", len(cloud), columns + lists.columns, stored + lists.values), *others]
    header = "ply\nformat binary_little_endian 1.0\n" + "".join(f"comment {line}\n" for line in bodies.comments(cloud))
    for element in elements:
        header += f"element {element.name} {element.rows}\n"
        header += "".join(_LINES[part].format(_WRITTEN[dtype], name) for name, dtype, part in element.columns)
    file.write(f"{header}end_header\n".encode())
    file.writelines(_packed(element).data for element in elements)
