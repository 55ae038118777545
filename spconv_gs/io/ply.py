"""PLY. Lists, and elements other than the vertices, are kept to be written again."""

import array
import contextlib
import io
import itertools
import struct
from pathlib import Path
from typing import BinaryIO, NamedTuple

import numpy as np

from spconv_gs.io import bodies, fields
from spconv_gs.io.cloud import PointCloud, all_fields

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


def read(path: Path, **_: object) -> PointCloud:
    encoding, comments, elements = _read_header(file := io.BytesIO(path.read_bytes()))
    if not (vertex := next((element for element in elements if element.name.lower() == "vertex"), None)):
        raise ValueError(f"it has no element `vertex`, only {[element.name for element in elements]}")
    axes = fields.axis_names([name for name, _, part in vertex.columns if not part])
    elements = [each for each in elements if each is vertex or (each.rows and each.columns)]
    for each in elements:
        layout: bodies.Layout = [("", "<>"["big" in encoding] + dtype, ()) for _, dtype, _ in each.columns]
        if any(part for _, _, part in each.columns):
            each.values.extend(_read_lists(file, encoding == "ascii", layout, each, each is elements[-1]))
        else:
            each.values.extend(bodies.read_rows(file, encoding == "ascii", layout, each.rows, each is elements[-1]))
    found, lists = [], _Element("vertex", vertex.rows, [each for each in vertex.columns if each[2]], [])
    for (name, dtype, part), values in zip(vertex.columns, vertex.values, strict=True):
        if part:
            lists.values.append(values)
        else:
            found.append((name, values if name in axes else bodies.as_declared(name, dtype, values)))
    others = [element for element in elements if element is not vertex]
    own = [f"the list {name!r}" for name, _, _ in lists.columns[::2]] + [f"the element {e.name!r}" for e in others]
    return bodies.cloud_of(found, comments, ply=(lists, others), extras=own)


def _read_lists(
    file: io.BytesIO, is_text: bool, layout: bodies.Layout, element: _Element, is_last: bool
) -> list[np.ndarray]:
    types = ["<f8" if is_text else dtype for _, dtype, _ in layout]
    if is_text:  # Its numbers are a binary body of doubles.
        cells = b" ".join(bodies.text_lines(file, None if is_last else element.rows)).split()
        file = io.BytesIO(np.array(cells, "<f8").tobytes())
    body = np.frombuffer(file.getvalue(), np.uint8, offset=file.tell())
    # Most meshes have only triangles, so that the first row's layout repeats.
    owners, repeats = _owners(_sizes(body, element, min(element.rows, 1), types)), element.rows
    lengths = np.flatnonzero(np.array([part == "length" for _, _, part in element.columns])[owners])
    if repeats * len(owners) > len(body) or any(
        (body[at :: len(owners)][:repeats] != body[at]).any() for at in lengths
    ):
        owners, repeats = _owners(_sizes(body, element, element.rows, types)), 1
    table = body[: repeats * len(owners)].reshape(repeats, len(owners))
    file.seek(table.size, io.SEEK_CUR)
    if (is_last or is_text) and file.read().strip(bodies.PADDING):
        raise ValueError(f"it holds more than the {element.rows} rows of {element.name!r} in its header")
    return [table[:, owners == index].ravel().view(dtype) for index, dtype in enumerate(types)]


def _sizes(body: np.ndarray, element: _Element, rows: int, types: list[str]) -> np.ndarray:
    """The bytes that each row has in each column. Where a row starts depends on every length before it."""
    formats = [struct.Struct(dtype[0] + np.dtype(dtype).char) for dtype in types]
    steps = [
        (f.size, part == "length" and f.unpack_from) for f, (*_, part) in zip(formats, element.columns, strict=True)
    ]
    sizes, place, count, content = array.array("I"), 0, 1, body.data
    with contextlib.suppress(struct.error, OverflowError, ValueError):
        for size, read_length in itertools.islice(itertools.cycle(steps), rows * len(steps)):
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
