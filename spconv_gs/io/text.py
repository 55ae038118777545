"""Delimited text: XYZ, PTS, CSV and the like."""

import array
import codecs
import collections
import contextlib
import csv
import io
import itertools
import re
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any, BinaryIO

import numpy as np

from spconv_gs.io import extras, fields, text_layout
from spconv_gs.io.cloud import PointCloud, all_fields, check_count, from_fields
from spconv_gs.io.text_dialect import BLANKS, COUNT, EMPTY, HEAD_ROWS, Dialect, Options, Row, check_ending, lines_of
from spconv_gs.io.text_layout import PTS_COLUMNS, Layout

_CHUNK_ROWS = 256
_NEWLINES = io.IncrementalNewlineDecoder(None, translate=True)
# Integers that float64 would change, among cells that each lie between two NULs.
_LONG, _PADDED = (re.compile(rf"\0\s*[-+]?{digits}\s*\0") for digits in (r"\d{16,}([.,]0*)?", r"0\d+"))
# For `bytes.translate`: a padded integer becomes " 00" or " 01", once signs are deleted.
_SHAPES = bytes(49 if byte in b"123456789" else byte if byte in b"0.eE" else 32 for byte in range(256))
_SWAPPED_MARKS = bytes.maketrans(b",.", b".,")
# Integers are read faster than floats. Before 2.3, NumPy would take 1.5 for the integer 1.
_INTEGER = "i8" if np.lib.NumpyVersion(np.__version__) >= "2.3.0" else "f8"
_COMMENT_OR_COUNT = re.compile(rb"(\n[ \t]*(?:[#/].*|\d+(?= *\n)))")
_MARKED = re.compile(r"\0#\d")
# What a spreadsheet would run. It is written after an apostrophe, which reading takes off again.
_FORMULA = re.compile(r"'*\s*([=@]|[-+](?![\d.]*$))")


def read(path: Path, **given: Any) -> PointCloud:
    options = Options(**given)
    for option, choices in (("decimal", (".", ",")), ("ambiguous_rows", ("keep", "skip"))):
        if given[option] not in (None, *choices):
            raise ValueError(f"`{option}` must be one of {choices}, got {given[option]!r}")
    if options.delimiter is not None and len(options.delimiter) != 1:
        raise ValueError(f"`delimiter` must be one character, got {options.delimiter!r}")
    with extras.explained("it is damaged, or needs another `encoding`", LookupError):
        content = _NEWLINES.decode(extras.decode(path.read_bytes(), options.encoding), final=True).encode()
    if b"\0" in content:
        raise ValueError("it is not lines of text. If it is UTF-16 without a byte-order mark, give its `encoding`")
    layout = text_layout.find(content, options, path.suffix.lower() == ".pts")
    if not content[-1:].isspace():
        points = itertools.islice(lines_of(content), layout.first - 1, None)
        check_ending(collections.deque(points, HEAD_ROWS), layout.dialect)
    columns = _read_numbers(content, layout) or _read_cells(content, layout)
    for index, values in enumerate(columns):
        if index not in layout.axes and values.dtype.kind == "f" and fields.fits(values, np.int64):
            columns[index] = values.astype(np.int64)
    return from_fields(zip(map(_unescaped, layout.names), columns, strict=True))


def _read_numbers(content: bytes, layout: Layout) -> list[np.ndarray] | None:
    """For a file whose points have only numbers. Its other lines must hold no point, and their counts must be right."""
    *top, first = itertools.islice(io.BytesIO(content), layout.first)
    # A spreadsheet may end in empty rows.
    end = content.find(b"\n", len(content.rstrip(b"\n\t ,;"))) + 1 or len(content)
    parts = [content[sum(map(len, top)) : end]]
    if b"#" in parts[0] or b"/" in parts[0] or any(COUNT.fullmatch(line.decode()) for line in top):
        parts = _COMMENT_OR_COUNT.split(parts[0])
    others = layout.dialect.rows(lines_of(b"".join([*top, first, *parts[1::2], b"\n", content[end:]])))
    with contextlib.suppress(ValueError):
        columns = _load(b"".join(parts[::2]), layout.dialect, layout.dialect.cells(first.decode()))
        if len(columns) == len(layout.names) and len(list(_points(others, layout, len(columns[0]) - 1))) == 1:
            return columns
    return None


def _load(body: bytes, dialect: Dialect, first: list[str]) -> list[np.ndarray]:
    """The columns from NumPy's faster reader, or none if it would change a number."""
    marks = _SWAPPED_MARKS if dialect.decimal == "," else None
    body, delimiter = body.translate(marks), dialect.delimiter.encode().translate(marks).strip(b" ")
    if not body.strip() or re.search(rb" 0[01]", shapes := (b" " + body).translate(_SHAPES, b"+-")):
        return []
    for after in (delimiter, delimiter, b"\n") if delimiter and b"  " in shapes else ():  # An empty cell is NaN.
        body = body.replace(delimiter + after, delimiter + b"nan" + after)
    separator = delimiter.decode() or None
    for whole in dict.fromkeys((_INTEGER, "f8")):
        with contextlib.suppress(ValueError):
            types = ",".join(whole if cell.isdecimal() else "f8" for cell in first)
            table = np.loadtxt(lines_of(body), types, None, separator, unpack=True, ndmin=1, quotechar='"')
            is_exact = all(column.dtype != float or not (np.abs(column) >= 1e15).any() for column in table)
            return [column.copy() for column in table if is_exact]
    return []


def _read_cells(content: bytes, layout: Layout) -> list[np.ndarray]:
    """A column's cells take least memory when joined."""
    points = _points(layout.dialect.rows(lines_of(content)), layout)
    numbers, parts = array.array("q"), [list[str]() for _ in layout.names]
    while chunk := list(itertools.islice(points, _CHUNK_ROWS)):
        starts, _, rows = zip(*chunk, strict=True)
        numbers.extend(starts)
        for part, cells in zip(parts, zip(*rows, strict=True), strict=True):
            part.append("\0".join(cells))
    return [_column(parts.pop(0), index, layout, numbers) for index in range(len(layout.names))]


def _points(rows: Iterable[Row], layout: Layout, held: int = 0) -> Iterator[Row]:
    """The rows that are points, with a cell for each column. Count lines, one for each scan of a PTS, are checked."""
    dialect, names, axes, start, first, doubtful, ambiguous = layout
    width, comment, promised, doubt = len(names), dialect.comment, list[int](), ""
    for number, text, cells in rows:
        is_plain = number >= first and len(cells) == width and cells[axes[0]][-1:].isdigit() and cells != names
        if not is_plain or comment.match(text):
            cells, is_empty = [cell.strip() for cell in cells], EMPTY.fullmatch(text)
            is_whole = len(cells) >= width and not any(cells[width:])
            if (number < first or promised) and (count := COUNT.fullmatch(text)):
                promised = [*promised * (number >= first), int(count[1])]
                continue
            # Files may have been joined, each with its header.
            if number < start or cells[:width] == names or (is_empty and len(cells) < 3):
                continue
            if is_marked := comment.match(text):
                if 0 in axes or not is_whole or not all(dialect.is_value(cells[axis]) for axis in axes):
                    continue
            elif not is_whole and not is_empty and (number not in doubtful or ambiguous == "keep"):
                cause = "is cut short" if len(cells) < width else "is too long"
                raise ValueError(f"line {number} {cause}: it has {len(cells)} value(s), not {width}: {text[:80]!r}")
            cells = (cells + [""] * width)[:width]
            may_be_heading = number in doubtful or (number < first and {cells[i] for i in axes} <= {"", "-"})
            if (is_empty or is_marked or may_be_heading) and ambiguous != "keep":
                doubt = doubt or f"line {number}, {text.strip()[:80]!r}," * (ambiguous is None)
                # Empty rows count only before a point, since a spreadsheet may end in them.
                if is_empty or ambiguous == "skip":
                    continue
        if doubt:
            raise ValueError(f"{doubt} is ambiguous: if it is a point, set `ambiguous_rows` to 'keep', or else 'skip'")
        held += 1
        yield number, text, cells
    if promised:
        check_count(sum(promised), held, "count line")


def _column(parts: list[str], index: int, layout: Layout, lines: Sequence[int]) -> np.ndarray:
    """As floats, or else as integers or text where floats would change it. A stray word among numbers is damage."""
    name, is_axis, dialect = layout.names[index], index in layout.axes, layout.dialect
    joined = "\0".join(["", *parts, ""])
    is_padded = not is_axis and not fields.is_usual(name) and _PADDED.search(joined)
    if is_padded or (not is_axis and _LONG.search(joined)):
        cells = joined.split("\0")[1:-1]
        for dtype in () if is_padded or "_" in joined else (np.int64, np.uint64):
            with contextlib.suppress(ValueError, OverflowError):
                if dtype is np.int64 or "-" not in joined:
                    return np.array(list(map(int, cells)), dtype)
        return _words(cells)
    values = np.concatenate([np.zeros(0), *map(dialect.numbers, parts)])
    cells = joined.split("\0")[1:-1] if np.isnan(values).any() else []
    missing = set(itertools.compress(cells, np.isnan(values)))
    if not (words := {cell for cell in missing if not dialect.is_value(cell.strip())}):
        return values
    is_word = np.array([cell in words for cell in cells if cell.strip().lower() not in BLANKS])
    if not is_axis and (max(is_word.mean(), is_word[:HEAD_ROWS].mean()) > 1 / 4 or _MARKED.search(joined)):
        return _words(cells)
    line, word = next((line, cell.strip()) for line, cell in zip(lines, cells, strict=True) if cell in words)
    hint = f". The decimal mark is taken to be {dialect.decimal!r}; `decimal` sets it" * bool({*word} & {*".,"})
    raise ValueError(f"line {line} has {word[:40]!r} for {name!r}, which is not a number{hint}")


def _words(cells: list[str]) -> np.ndarray:
    """NumPy's strings all take the room of the longest."""
    words = [_unescaped(cell.strip()) for cell in cells]
    return np.array(words, str if max(map(len, words)) <= 32 + 2 * sum(map(len, words)) / len(words) else object)


def _unescaped(cell: str) -> str:
    return cell[1:] if cell[:1] == "'" and _FORMULA.match(cell) else cell


def write(file: BinaryIO, path: Path, cloud: PointCloud, lossy: bool) -> None:
    suffix, columns = path.suffix.lower(), fields.flattened(all_fields(cloud).items())
    delimiter = {".csv": ",", ".tsv": "\t"}.get(suffix, " ")
    text = codecs.getwriter("utf-8")(file)
    writer = csv.writer(text, delimiter=delimiter, lineterminator="\n")
    implied = [*fields.AXES, *(PTS_COLUMNS.get(len(columns), []) if suffix == ".pts" else [])]
    is_headless = suffix in (".xyz", ".asc", ".pts")
    if not is_headless or list(columns) != implied or not len(cloud):
        # Where a format has no header, CloudCompare reads one in this form, and others take it for a comment.
        text.write("//" * is_headless)
        writer.writerow(_spelled(np.array(list(columns)), delimiter))
    if suffix == ".pts":
        writer.writerow([len(cloud)])
    for start in range(0, len(cloud), _CHUNK_ROWS):
        chunk = [_spelled(values[start : start + _CHUNK_ROWS], delimiter) for values in columns.values()]
        writer.writerows(zip(*chunk, strict=True))


def _spelled(values: np.ndarray, delimiter: str) -> list[object]:
    """Floats get the fewest digits that read back the same."""
    if values.dtype.kind in "biu" or values.dtype == np.float64:
        return list((values.astype(np.uint8) if values.dtype == bool else values).tolist())
    cells = values.astype(str).tolist()
    if values.dtype.kind == "f":
        return list(cells)
    if broken := next(filter(re.compile("[\r\n\t\0]" if delimiter == " " else "[\r\0]").search, cells), None):
        raise ValueError(f"this kind of text cannot hold the control characters in {broken[:40]!r}; .npz can")
    return ["'" + cell if _FORMULA.match(cell) else cell or "NA" * (delimiter == " ") for cell in cells]
