"""Delimited text: XYZ, PTS, CSV and the like, through pandas."""

import codecs
import contextlib
import csv
import io
import itertools
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any, BinaryIO

import numpy as np

from spconv_gs.io import extras, fields, text_layout
from spconv_gs.io.cloud import PointCloud, all_fields, check_count, from_fields
from spconv_gs.io.text_dialect import BLANKS, COUNT, EMPTY, HEAD_ROWS, Dialect, Options, check_ending
from spconv_gs.io.text_layout import PTS_COLUMNS, Layout

pd = extras.load("pandas", "Text")
# Before 3.1, pandas gets the last digit of a float wrong unless it is asked not to.
_EXACT = {"float_precision": "round_trip"} if np.lib.NumpyVersion(pd.__version__) < "3.1.0" else {}
_CHUNK_ROWS = 1 << 14
_NEWLINES = io.IncrementalNewlineDecoder(None, translate=True)
# Integers that a float would change.
_LONG, _PADDED = re.compile(r"[-+]?\d{16,}([.,]0*)?"), re.compile(r"[-+]?0\d+")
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
        content = _NEWLINES.decode(extras.decode(path.read_bytes(), options.encoding), final=True)
    if "\0" in content:
        raise ValueError("it is not lines of text. If it is UTF-16 without a byte-order mark, give its `encoding`")
    layout = text_layout.find(content, options, path.suffix.lower() == ".pts")
    check_ending(content, layout.dialect, layout.first)
    body, lines = _points(content, layout)
    del content
    columns = _columns(body, layout, lines) if lines else [np.zeros(0, np.int64) for _ in layout.names]
    return from_fields(zip(map(_unescaped, layout.names), columns, strict=True))


def _points(content: str, layout: Layout) -> tuple[bytes, list[range]]:
    """The rows that are points, and their lines. pandas would pad a row that is cut short, so it gets no others."""
    dialect, names, axes, start, first, doubtful, ambiguous = layout
    width, body, lines, promised, doubt = len(names), io.BytesIO(), [], list[int](), ""
    for number, text, cells in dialect.rows(content, dialect.plain(width, axes[0]), first):
        if cells:
            is_whole, is_empty = len(cells) >= width and not any(cells[width:]), EMPTY.fullmatch(text)
            # A PTS has a count line for each scan.
            if (number < first or promised) and (count := COUNT.fullmatch(text)):
                promised = [*promised * (number >= first), int(count[1])]
                continue
            # Files may have been joined, each with its header.
            if number < start or cells[:width] == names or (is_empty and len(cells) < 3):
                continue
            if is_marked := dialect.comment.match(text):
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
            text = dialect.separator.join('"' + cell.replace('"', '""') + '"' for cell in cells) + "\n"
        if doubt:
            raise ValueError(f"{doubt} is ambiguous: if it is a point, set `ambiguous_rows` to 'keep', or else 'skip'")
        body.write(text.encode())
        lines.append(range(number, number + (1 if cells else text.count("\n"))))
    if promised:
        check_count(sum(promised), sum(map(len, lines)), "count line")
    return body.getvalue(), lines


def _table(body: bytes, dialect: Dialect, **options: Any) -> dict[int, np.ndarray]:
    options |= dict(sep=dialect.separator.replace(" ", r"\s+"), decimal=dialect.decimal, skipinitialspace=True)
    chunks = pd.read_csv(io.BytesIO(body), header=None, chunksize=_CHUNK_ROWS, low_memory=False, **options, **_EXACT)
    # Or else a chunk of True and False would become numbers beside one of numbers.
    table = pd.concat(chunk.astype(dict.fromkeys(chunk.select_dtypes(bool), object)) for chunk in chunks)
    return {index: np.array(values) for index, values in table.items()}


def _columns(body: bytes, layout: Layout, lines: list[range]) -> Iterator[np.ndarray]:
    """As pandas reads them. Where it finds no numbers, or may have changed an integer, the cells decide."""
    dialect, names, axes, *_ = layout
    table = _table(body, dialect, usecols=range(len(names)), na_values=["", "nan", "NaN"], keep_default_na=False)
    doubted = [index for index, values in table.items() if values.dtype.kind not in "iuf"]
    doubted += [index for index, values in table.items() if values.dtype == float and (np.abs(values) >= 1e15).any()]
    ids = [index for index, name in enumerate(names) if index not in axes and not fields.is_usual(name)]
    # A zero before a digit, outside fractions and exponents.
    if ids and re.search(rf"0(?<![\d{dialect.decimal}]0)(?<![eE][-+]0)\d".encode(), body):
        doubted += ids
    cells = _table(body, dialect, usecols=set(doubted), dtype=object, na_filter=False) if doubted else {}
    for index, values in table.items():
        values = _column(cells[index], values, index, layout, lines) if index in cells else values
        is_whole = index not in axes and values.dtype.kind == "f" and fields.fits(values, np.int64)
        yield values.astype(np.int64) if is_whole else values


def _column(column: np.ndarray, parsed: np.ndarray, index: int, layout: Layout, lines: list[range]) -> np.ndarray:
    """As floats, or else as integers or text where floats would change it. A stray word among numbers is damage."""
    name, is_axis, dialect = layout.names[index], index in layout.axes, layout.dialect
    rows, distinct = pd.factorize(column)
    cells = [cell.strip() for cell in distinct]
    if not is_axis and not fields.is_usual(name) and any(map(_PADDED.fullmatch, cells)):
        return _words(cells, rows)
    if not is_axis and any(map(_LONG.fullmatch, cells)):
        for dtype in (np.int64, np.uint64):
            with contextlib.suppress(ValueError, OverflowError):
                return np.array([cell.replace("_", "?") for cell in cells]).astype(dtype)[rows]
        return _words(cells, rows)
    if parsed.dtype.kind in "iuf":
        return parsed
    values = list(map(dialect.number, cells))
    is_filled = np.array([cell.lower() not in BLANKS for cell in cells])[rows]
    if not (is_word := np.array([value is None for value in values])[rows] & is_filled).any():
        return np.array(values, float)[rows]
    share = max(is_word[is_filled].mean(), is_word[is_filled][:HEAD_ROWS].mean())
    if not is_axis and (share > 1 / 4 or any(re.match(r"#\d", cell) for cell in cells)):
        return _words(cells, rows)
    line, word = list(itertools.chain(*lines))[is_word.argmax()], cells[rows[is_word.argmax()]]
    hint = f". The decimal mark is taken to be {dialect.decimal!r}; `decimal` sets it" * bool({*word} & {*".,"})
    raise ValueError(f"line {line} has {word[:40]!r} for {name!r}, which is not a number{hint}")


def _words(cells: list[str], rows: np.ndarray) -> np.ndarray:
    """NumPy's strings all take the room of the longest."""
    words, lengths = list(map(_unescaped, cells)), np.array(list(map(len, cells)))[rows]
    return np.array(words, str if lengths.max() <= 32 + 2 * lengths.mean() else object)[rows]


def _unescaped(cell: str) -> str:
    return cell[1:] if cell[:1] == "'" and _FORMULA.match(cell) else cell


def write(file: BinaryIO, path: Path, cloud: PointCloud, lossy: bool) -> None:
    suffix, columns = path.suffix.lower(), fields.flattened(all_fields(cloud).items())
    delimiter = {".csv": ",", ".tsv": "\t"}.get(suffix, " ")
    text = codecs.getwriter("utf-8")(file)
    writer = csv.writer(text, delimiter=delimiter, lineterminator="\n")
    implied = PTS_COLUMNS.get(len(columns)) if suffix == ".pts" else list(fields.AXES)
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
