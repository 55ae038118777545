"""Delimited text: XYZ, PTS, CSV and the like."""

import codecs
import contextlib
import csv
import io
import itertools
import math
import warnings
from collections.abc import Sequence
from pathlib import Path
from typing import BinaryIO

import numpy as np

from spconv_gs.io import fields, text_layout
from spconv_gs.io.cloud import PointCloud, all_fields, from_fields
from spconv_gs.io.options import Options
from spconv_gs.io.text_dialect import COMMENT, Dialect, is_blank
from spconv_gs.io.text_layout import COUNT, PTS_COLUMNS, Layout, Line

_HEAD_LINES = 500
_CHUNK_LINES = 1 << 15
_LONGEST_LINE = 1 << 16


def read(path: Path, options: Options) -> PointCloud:
    with path.open("rb") as raw:
        encoding = "utf-16" if raw.read(2) in (codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE) else "utf-8-sig"
    with path.open(encoding=encoding, errors="surrogateescape") as file:
        numbered = enumerate(iter(lambda: file.readline(_LONGEST_LINE), ""), 1)
        head = list(itertools.islice((line for line in numbered if text_layout.is_filled(line[1])), _HEAD_LINES))
        if any("\0" in line or len(line) == _LONGEST_LINE for _, line in head):
            raise ValueError("it is not lines of text, in UTF-8 or in UTF-16 with a byte-order mark")
        layout = text_layout.find(head, options, path.suffix.lower() == ".pts")
        above = [line for number, line in head if number < layout.first_line]
        promised = [int(count[1]) for count in map(COUNT.fullmatch, above) if count][-1:]
        chunks = [_parse([line for line in head if line[0] >= layout.first_line], layout, promised)]
        number, last = head[-1][0] + 1, head[-1][1]
        while lines := list(itertools.islice(file, _CHUNK_LINES)):
            chunks.append(_parse_plain(lines, layout) or _parse(list(enumerate(lines, number)), layout, promised))
            number, last = number + len(lines), lines[-1]
    columns = [np.concatenate(parts) for parts in zip(*chunks, strict=True)]
    if promised and sum(promised) != len(columns[0]):
        cut = "it is cut short: " * (sum(promised) > len(columns[0]))
        raise ValueError(f"{cut}its count line promises {sum(promised)} points, but it holds {len(columns[0])}")
    if _ends_mid_number(last, [line for number, line in head[:-1] if number >= layout.first_line], layout.dialect):
        warnings.warn(f"{path} may be cut short: its last number has fewer digits than the others", stacklevel=3)
    return from_fields(fields.named(layout.names, (_narrowed(column, layout.dialect) for column in columns)))


def _ends_mid_number(last: str, earlier: list[str], dialect: Dialect) -> bool:
    """Without a count line, only numbers of a fixed number of decimals can tell."""
    if not last[-1].isdigit() and last[-1] != dialect.decimal:
        return False
    *usual, found = (len(dialect.cells(line)[-1].partition(dialect.decimal)[2]) for line in [*earlier, last])
    return len(usual) > 2 and len(set(usual)) == 1 and found < usual[0]


def _parse_plain(lines: list[str], layout: Layout) -> list[np.ndarray] | None:
    """NumPy's fast reader, for lines that are all plain numbers; None if they need a closer look."""
    delimiter, decimal, _ = layout.dialect
    if layout.worded or not text_layout.is_filled(lines[0]):
        return None
    if decimal == ",":
        if delimiter == "," or any("." in line for line in lines):
            return None
        lines = [line.replace(",", ".") for line in lines]
    try:
        rows = np.loadtxt(
            lines, delimiter=None if delimiter == " " else delimiter, comments=None, quotechar='"', ndmin=2
        )
    except ValueError:
        return None
    return list(rows.T) if rows.shape[1] == len(layout.names) else None


def _parse(lines: Sequence[Line], layout: Layout, promised: list[int]) -> list[np.ndarray]:
    """Cell by cell. Count lines, one for each scan of a PTS file, are added to `promised`."""
    dialect, width = layout.dialect, len(layout.names)
    columns: list[list[float | str]] = [[] for _ in range(width)]
    for number, line in lines:
        if promised and (count := COUNT.fullmatch(line)):
            promised.append(int(count[1]))
            continue
        if COMMENT.match(line) or not text_layout.is_filled(line):
            continue
        cells = dialect.cells(line)
        if cells[:width] == layout.names:  # Files were joined, each with its header.
            continue
        if len(cells) < width or any(cells[width:]):
            cause = "is cut short" if len(cells) < width else "is too long"
            raise ValueError(f"line {number} {cause}: it has {len(cells)} value(s), not {width}: {line.strip()[:80]!r}")
        for index, (column, cell) in enumerate(zip(columns, cells, strict=False)):
            value = cell if index in layout.worded else dialect.number(cell)
            if value is None and not is_blank(cell):
                hint = f". The decimal mark is taken to be {dialect.decimal!r}; `decimal` sets it"
                raise ValueError(
                    f"line {number} has {cell[:40]!r} for {layout.names[index]!r}, which is not a number"
                    + hint * bool(set(cell) & set(".,"))
                )
            column.append(math.nan if value is None else value)
    return [np.array(column, str if index in layout.worded else float) for index, column in enumerate(columns)]


def _narrowed(column: np.ndarray, dialect: Dialect) -> np.ndarray:
    """As integers if they all are, and as numbers if what was kept as text turns out to be."""
    if column.dtype.kind == "f":
        return column.astype(np.int64) if fields.fits(column, np.int64) else column
    for dtype in (np.int64, np.uint64):
        with contextlib.suppress(ValueError, OverflowError):
            if all(str(value) == cell for value, cell in zip(column[:100].astype(dtype), column, strict=False)):
                return column.astype(dtype)
    if all(is_blank(cell) or (len(cell) < 16 and dialect.number(cell) is not None) for cell in column):
        return np.array([dialect.number(cell) for cell in column], float)
    return column


def write(file: BinaryIO, path: Path, cloud: PointCloud) -> None:
    suffix, columns = path.suffix.lower(), fields.flattened(all_fields(cloud).items())
    for name, values in columns.items():
        if values.dtype.kind not in "biuf" and any("\n" in cell or "\r" in cell for cell in values.astype(str)):
            raise ValueError(f"the field {name!r} holds line breaks; .npz can keep them")
    text = io.TextIOWrapper(file, "utf-8", "surrogateescape", newline="")
    try:
        writer = csv.writer(text, delimiter={".csv": ",", ".tsv": "\t"}.get(suffix, " "), lineterminator="\n")
        implied = [*fields.AXES, *(PTS_COLUMNS.get(len(columns), []) if suffix == ".pts" else [])]
        if suffix in (".csv", ".tsv", ".txt"):
            writer.writerow(columns)
        elif list(columns) != implied or not len(cloud):
            # These formats have no header. CloudCompare reads one in this form, and others take it for a comment.
            text.write("//")
            writer.writerow(columns)
        if suffix == ".pts":
            writer.writerow([len(cloud)])
        for start in range(0, len(cloud), _CHUNK_LINES):
            chunk = [
                _spelled(values[start : start + _CHUNK_LINES], writer.dialect.delimiter) for values in columns.values()
            ]
            writer.writerows(zip(*chunk, strict=True))
    finally:
        text.detach()


def _spelled(values: np.ndarray, delimiter: str) -> list[object]:
    """Floats get the fewest digits that read back the same."""
    if values.dtype.kind in "biu" or values.dtype == np.float64:
        return list((values.astype(np.uint8) if values.dtype == bool else values).tolist())
    cells = values.astype(str)
    return list((np.where(cells == "", "NA", cells) if delimiter == " " else cells).tolist())
