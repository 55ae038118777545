"""PLY. Lists, and elements other than the vertices, are kept to be written again."""

import itertools
from collections.abc import Iterator
from pathlib import Path
from typing import BinaryIO, NamedTuple

import numpy as np

from spconv_gs.io import bodies, fields
from spconv_gs.io.cloud import Options, PointCloud, all_fields, from_fields

# In the order in which they are tried for a type that PLY lacks. Open3D knows "uint16", but not "ushort".
_WRITTEN = dict(u1="uchar", i4="int", u4="uint", f8="double", f4="float", i1="char", i2="short", u2="uint16")
_TYPES = {name: code for code, written in _WRITTEN.items() for name in (written, np.dtype(code).name)}
_TYPES["ushort"] = "u2"


class _Element(NamedTuple):
    name: str
    rows: int
    properties: list[tuple[str, str, str]]  # the name, the type, and for a list the type of its length
    # Its rows, in structured arrays: one for each run of rows whose lists have the same lengths.
    runs: list[np.ndarray]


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
                elements[-1].properties.append((name, _TYPES[item], _TYPES[length]))
            case ["property", kind, first, *rest] if elements and kind in _TYPES:
                elements[-1].properties.append((" ".join([first, *rest]), _TYPES[kind], ""))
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
        scalars = [(f"f{index}", *each[:2]) for index, each in enumerate(vertex.properties) if not each[2]]
        axes, found = fields.axis_names([name for _, name, _ in scalars]), []
        elements = [each for each in elements if each is vertex or (each.rows and each.properties)]
        _read_body(file, encoding, elements)
    for key, name, dtype in scalars:
        values = np.concatenate([run[key] for run in vertex.runs] or [np.zeros(0)])
        found.append((name, values if name in axes else bodies.as_declared(name, values, dtype)))
    own = [f"the list {name!r}" for name, _, is_list in vertex.properties if is_list]
    others = [element for element in elements if element is not vertex]
    kept = vertex.rows, vertex if own else None, others
    own += [f"the element {element.name!r}" for element in others]
    crs, comments = bodies.split_comments(comments)
    return from_fields(fields.named(found), crs, comments=comments, ply=kept, extras=own)


def _read_body(file: BinaryIO, encoding: str, elements: list[_Element]) -> None:
    is_text, order = encoding == "ascii", ">" if "big" in encoding else "<"
    body = np.zeros(0) if is_text else np.fromfile(file, np.uint8)
    for element in elements:
        is_last, (_, rows, properties, runs) = element is elements[-1], element
        lines = list(itertools.islice(filter(bytes.strip, file), None if is_last else min(rows, 1 << 60)))
        layout: bodies.Layout = [("", order + dtype, ()) for _, dtype, _ in properties]
        if any(length for _, _, length in properties):
            body = np.array(b" ".join(lines).split(), np.float64).view(np.uint8) if is_text else body
            runs += _runs(body, element, "" if is_text else order)
            if (is_last or is_text) and body[sum(run.nbytes for run in runs) :].tobytes().strip(b"\0\r\n"):
                raise ValueError(f"it holds more than the {rows} rows of {element.name!r} in its header")
        elif is_text:
            runs.append(bodies.text_rows(lines, layout, rows))
        else:
            runs.append(bodies.binary_rows(body, layout, rows, is_last))
        body = body[sum(run.nbytes for run in runs) :]


def _runs(body: np.ndarray, element: _Element, order: str) -> Iterator[np.ndarray]:
    """Without a byte order, `body` holds text that was read as float64."""
    left, ahead = element.rows, 1
    while left:
        layout: bodies.Layout = []
        try:
            for index, (_, dtype, length) in enumerate(element.properties):
                layout += [(f"n{index}", order + length if order else "f8", ())] * bool(length)
                shape = (int(np.frombuffer(body, layout, 1)[0][-1]),) if length else ()
                layout += [(f"f{index}", order + dtype if order else "f8", shape)]
            rows = np.frombuffer(body, layout, max(1, min(left, ahead, len(body) // np.dtype(layout).itemsize)))
        except (ValueError, OverflowError) as error:
            raise ValueError(f"it is cut short or damaged: it lacks rows of {element.name!r}") from error
        differs = np.any([rows[key] != rows[key][0] for key, _, _ in layout if key[0] == "n"], 0)
        run = rows[: differs.argmax() or None]
        body, left, ahead = body[run.nbytes :], left - len(run), 2 * len(run) + 16
        yield run


def _stored(element: _Element, run: np.ndarray, only_lists: bool) -> dict[str, np.ndarray]:
    """In the declared types, under names that no field can have."""
    return {
        f"{key} {index}": bodies.as_declared(name, run[f"{key}{index}"], code)
        for index, (name, dtype, length) in enumerate(element.properties)
        for key, code in (("n", length), ("f", dtype))
        if code and (length or not only_lists)
    }


def write(file: BinaryIO, path: Path, cloud: PointCloud, lossy: bool) -> None:
    count, listed, others = cloud._kept.get("ply", (len(cloud), None, []))
    if count != len(cloud) and cloud.extras:
        raise ValueError(f"{cloud.extras[0]} belongs to {count} vertices, not {len(cloud)}; make a new PointCloud")
    given = all_fields(cloud) if "ply" in cloud._kept else fields.in_colour_depth(all_fields(cloud), np.uint8)
    flat = fields.flattened((bodies.one_word(name), values) for name, values in given.items())
    columns = {name: fields.stored(name, values, list(_WRITTEN)) for name, values in flat.items()}
    properties = [(name, values.dtype.str[1:], "") for name, values in columns.items()]
    properties += [each for each in listed.properties if each[2]] if listed else []
    header = ["ply", "format binary_little_endian 1.0", *(f"comment {line}" for line in bodies.comments(cloud))]
    for element in [_Element("vertex", len(cloud), properties, []), *others]:
        header.append(f"element {element.name} {element.rows}")
        for name, dtype, length in element.properties:
            header.append(f"property {length and f'list {_WRITTEN[length]} '}{_WRITTEN[dtype]} {name}")
    file.write("\n".join([*header, "end_header\n"]).encode())
    for run in listed.runs if listed else [cloud.xyz]:
        part = {name: values[: len(run)] for name, values in columns.items()}
        columns = {name: values[len(run) :] for name, values in columns.items()}
        file.write(fields.records(part | (_stored(listed, run, True) if listed else {})).data)
    for element in others:
        file.writelines(fields.records(_stored(element, run, False)).data for run in element.runs)
