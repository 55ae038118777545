"""Delimited text: XYZ, PTS, CSV and the like."""

import array
import contextlib
import csv
import io
import itertools
import re
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import BinaryIO

import numpy as np

from spconv_gs.io import extras, fields, text_layout
from spconv_gs.io.cloud import Options, PointCloud, all_fields, from_fields
from spconv_gs.io.text_dialect import BLANKS, COUNT, EMPTY, HEAD_ROWS, Dialect, Lines, Row, check_last_number
from spconv_gs.io.text_layout import PTS_COLUMNS, Layout, is_numbering

_CHUNK_ROWS = 256
# Integers that float64 would change, among cells that each lie between two NULs.
_LONG, _PADDED = (re.compile(rf"\0\s*[-+]?{digits}\s*\0") for digits in (r"\d{16,}([.,]0*)?", r"0\d+"))
_MARKED = re.compile(r"\0#\d")
# What a spreadsheet would run. It is written after an apostrophe, which reading takes off again.
_FORMULA = re.compile(r"'*\s*([=@]|[-+](?![\d.]*$))")


def read(path: Path, options: Options) -> PointCloud:
    for option, choices in (("decimal", (".", ",")), ("ambiguous_rows", ("keep", "skip"))):
        if getattr(options, option) not in (None, *choices):
            raise ValueError(f"`{option}` must be one of {choices}, got {getattr(options, option)!r}")
    if options.delimiter is not None and len(options.delimiter) != 1:
        raise ValueError(f"`delimiter` must be one character, got {options.delimiter!r}")
    content = extras.decode(path.read_bytes(), options.encoding).encode()
    if b"\0" in content:
        raise ValueError("it is not lines of text. If it is UTF-16 without a byte-order mark, give its `encoding`")

    def lines() -> Iterable[str]:
        return io.TextIOWrapper(io.BytesIO(content), "utf-8")

    layout = text_layout.find(lines, options, path.suffix.lower() == ".pts")
    names = [_unescaped(name) for name in layout.names]
    axes = fields.axis_names(names)
    if (columns := _read_plain(content, lines, layout, options.ambiguous_rows)) is None:
        numbers, parts = _joined(_points(layout.dialect.rows(lines()), layout, options.ambiguous_rows), layout)
        columns = [_column(name, parts.pop(0), name in axes, layout.dialect, numbers) for name in names]
    for index, (name, values) in enumerate(zip(names, columns, strict=True)):
        if name not in axes and values.dtype.kind == "f" and fields.fits(values, np.int64):
            columns[index] = values.astype(np.int64)
    return from_fields(fields.named(zip(names, columns, strict=True)))


def _read_plain(content: bytes, lines: Lines, layout: Layout, ambiguous: str | None) -> list[np.ndarray] | None:
    """NumPy's faster reader, for a file that has only plain numbers from its first point on, and a final line break."""
    delimiter, decimal, _ = layout.dialect
    inexact = re.compile(rb"[\s%b][-+]?(?:0\d|\d{16})" % re.escape(delimiter.encode()))
    if decimal != "." or not content[-1:].isspace() or inexact.search(content) or inexact.match(b" " + content[:20]):
        return None
    with contextlib.suppress(ValueError, StopIteration):
        body = itertools.islice(lines(), layout.first - 1, None)
        table = np.loadtxt(itertools.chain([next(body)], body), float, None, delimiter.strip(" ") or None, ndmin=2)
        top = layout.dialect.rows(itertools.islice(lines(), layout.first))
        if table.shape[1] == len(layout.names) and len(list(_points(top, layout, ambiguous, len(table) - 1))) == 1:
            return [column.copy() for column in table.T]
    return None


def _joined(points: Iterator[Row], layout: Layout) -> tuple[Sequence[int], list[list[str]]]:
    """The points' line numbers, and for each column its cells, which take least memory when joined."""
    numbers, parts, tail = array.array("q"), [list[str]() for _ in layout.names], list[Row]()
    while chunk := list(itertools.islice(points, _CHUNK_ROWS)):
        starts, _, rows = zip(*chunk, strict=True)
        numbers.extend(starts)
        for part, cells in zip(parts, zip(*rows, strict=True), strict=True):
            part.append("\0".join(cells))
        tail = tail[-_CHUNK_ROWS:] + chunk
    if tail and not (text := tail[-1][1])[-1].isspace() and len(layout.dialect.cells(text)) == len(parts):
        if text.count('"') % 2 and len(layout.dialect.cells(f"{text}{layout.dialect.delimiter}0")) == len(parts):
            raise ValueError("it is cut short: it ends inside quotes. If it is whole, end it with a line break")
        if text[-1] != '"' and re.fullmatch(r"[-+.,\d\s]*|.*\d[eE][-+]?\d*", tail[-1][2][-1]):
            check_last_number([cells for _, _, cells in tail], layout.dialect.decimal)
    return numbers, parts


def _points(rows: Iterable[Row], layout: Layout, ambiguous: str | None, held: int = 0) -> Iterator[Row]:
    """The rows that are points, with a cell for each column. Count lines, one for each scan of a PTS, are checked."""
    dialect, names, start, first, comment = layout
    width, axes = len(names), [names.index(axis) for axis in fields.axis_names(names)]
    promised, doubt = list[int](), ""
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
            elif not is_whole and not is_empty:
                cause = "is cut short" if len(cells) < width else "is too long"
                raise ValueError(f"line {number} {cause}: it has {len(cells)} value(s), not {width}: {text[:80]!r}")
            cells = (cells + [""] * width)[:width]
            may_be_heading = number < first and ({cells[axis] for axis in axes} <= {"", "-"} or is_numbering(cells))
            if (is_empty or is_marked or may_be_heading) and ambiguous != "keep":
                doubt = doubt or f"line {number}, {text.strip()[:80]!r}," * (ambiguous is None)
                # Empty rows count only before a point, since a spreadsheet may end in them.
                if is_empty or ambiguous == "skip":
                    continue
        if doubt:
            raise ValueError(f"{doubt} is ambiguous: if it is a point, set `ambiguous_rows` to 'keep', or else 'skip'")
        held += 1
        yield number, text, cells
    if promised and sum(promised) != held:
        cut = "it is cut short: " * (sum(promised) > held)
        raise ValueError(f"{cut}its count line promises {sum(promised)} points, but it holds {held}")


def _column(name: str, parts: list[str], is_axis: bool, dialect: Dialect, lines: Sequence[int]) -> np.ndarray:
    """As floats, or else as integers or text where floats would change it. A stray word among numbers is damage."""
    joined = "\0".join(["", *parts, ""])
    is_padded = not is_axis and not fields.is_usual(name) and _PADDED.search(joined)
    if is_padded or (not is_axis and _LONG.search(joined)):
        cells = joined.split("\0")[1:-1]
        for dtype in () if is_padded or "_" in joined else (np.int64, np.uint64):
            with contextlib.suppress(ValueError, OverflowError):
                if dtype is np.int64 or "-" not in joined:
                    return np.array(list(map(int, cells)), dtype)
        return _words(cells)
    if not dialect.is_foreign(joined):
        with contextlib.suppress(ValueError):
            return np.concatenate([np.array(part.replace(",", ".").split("\0"), float) for part in parts])
    cells = [cell.strip() for cell in joined.split("\0")[1:-1]]
    found = list(map(dialect.number, cells))
    filled = np.flatnonzero([cell.lower() not in BLANKS for cell in cells])
    is_word = np.array([found[index] is None for index in filled], bool)
    if not is_word.any():
        return np.array(found, float)
    if not is_axis and (max(is_word.mean(), is_word[:HEAD_ROWS].mean()) > 1 / 4 or _MARKED.search(joined)):
        return _words(cells)
    index = filled[is_word.argmax()]
    hint = f". The decimal mark is taken to be {dialect.decimal!r}; `decimal` sets it" * bool({*cells[index]} & {*".,"})
    raise ValueError(f"line {lines[index]} has {cells[index][:40]!r} for {name!r}, which is not a number{hint}")


def _words(cells: list[str]) -> np.ndarray:
    """NumPy's strings all take the room of the longest."""
    words = [_unescaped(cell.strip()) for cell in cells]
    return np.array(words, str if max(map(len, words)) <= 32 + 2 * sum(map(len, words)) / len(words) else object)


def _unescaped(cell: str) -> str:
    return cell[1:] if cell[:1] == "'" and _FORMULA.match(cell) else cell


def write(file: BinaryIO, path: Path, cloud: PointCloud, lossy: bool) -> None:
    suffix, columns = path.suffix.lower(), fields.flattened(all_fields(cloud).items())
    delimiter = {".csv": ",", ".tsv": "\t"}.get(suffix, " ")
    text = io.TextIOWrapper(file, "utf-8", newline="")
    try:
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
    finally:
        text.detach()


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
