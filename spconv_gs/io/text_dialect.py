"""How a text file separates its cells and spells its numbers. Python's `csv` does the splitting."""

import contextlib
import csv
import functools
import io
import itertools
import re
from collections.abc import Iterable, Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np

from spconv_gs.io import extras

Row = tuple[int, str, list[str]]  # the number of its first line, its text, and its cells
# A space stands for any run of white space. Among equally good delimiters, the first wins.
DELIMITERS = (";", "\t", "|", ",", " ")
# A spreadsheet's row of totals is like a comment, but its error, such as #N/A or #DIV/0!, in the first cell is not.
COMMENT = re.compile(r'\s*(//|#(?!N/A|[A-Z/0]+[!?])|"?(?i:total|sum)(?=[":,;|\t]| +[-\d]))')
COUNT = re.compile(r'\s*"?(\d+)"?[\s,;]*')
EMPTY = re.compile(r'[\s,;|"\x1a]*')
BLANKS = {"", "na", "n/a", "#n/a", "null", "none", "-"}
HEAD_ROWS = 500
_STRADDLING = re.compile(r"\d+ \d{3}")
# By decimal mark. What `float` would wrongly take becomes a comma.
_AS_PYTHON = {".": str.maketrans("\N{MINUS SIGN}_", "-,"), ",": str.maketrans("\N{MINUS SIGN}_.,", "-,,.")}
_GROUPED = {
    ".": re.compile(r"[-+]?[1-9]\d{0,2}([,'\u2019\s]\d{3})+(\.\d*)?"),
    ",": re.compile(r"[-+]?[1-9]\d{0,2}([.'\u2019\s]\d{3})+(,\d*)?"),
}


class Options(NamedTuple):
    columns: Sequence[str] | None
    delimiter: str | None
    decimal: str | None
    encoding: str | None
    ambiguous_rows: str | None


def lines_of(content: bytes) -> Iterator[str]:
    return io.TextIOWrapper(io.BytesIO(content), "utf-8")


class Dialect(NamedTuple):
    delimiter: str
    decimal: str = "."
    # Whether the other mark may group thousands.
    groups: bool = True
    comment: re.Pattern[str] = COMMENT

    def _reader(self, lines: Iterable[str], strict: bool = False) -> Any:
        if self.delimiter == " ":
            lines = (line.replace("\t", " ").rstrip() + "\n" for line in lines)
        return csv.reader(lines, delimiter=self.delimiter, skipinitialspace=True, strict=strict)

    def cells(self, line: str) -> list[str]:
        with extras.explained(f"the line {line[:40]!r} cannot be split", csv.Error):
            return [cell.strip() for cell in next(self._reader([line]))]

    def rows(self, lines: Iterable[str]) -> Iterator[Row]:
        """A row goes on past a line break only inside proper quotes, so a stray quote swallows no points."""
        lines, again = itertools.tee(lines)
        reader, number = self._reader(lines, strict=True), 1
        for text in again:
            try:
                cells = next(reader)
            except csv.Error:
                cells = None
            if reader.line_num == number and cells is not None:
                yield number, text, cells
            else:
                taken = [text, *itertools.islice(again, reader.line_num - number)]
                if cells is None or COMMENT.match(text):
                    yield from ((number + index, line, self.cells(line)) for index, line in enumerate(taken))
                else:
                    yield number, "".join(taken), cells
            number = reader.line_num + 1

    def head(self, content: bytes) -> list[Row]:
        filled = (row for row in self.rows(lines_of(content)) if not EMPTY.fullmatch(row[1]))
        return [(n, text, [cell.strip() for cell in cells]) for n, text, cells in itertools.islice(filled, HEAD_ROWS)]

    @functools.lru_cache(16 * HEAD_ROWS)  # noqa: B019
    def number(self, cell: str) -> float | None:
        if self.groups and _GROUPED[self.decimal].fullmatch(cell := cell.replace("\N{MINUS SIGN}", "-")):
            cell = re.sub(rf"[^-\d{self.decimal}]", "", cell)
        try:
            return None if cell[-1:] == "," else float(cell.translate(_AS_PYTHON[self.decimal]))
        except ValueError:
            return None

    def numbers(self, joined: str) -> np.ndarray:
        """Of cells that are joined by NULs, with NaN for what is no number."""
        with contextlib.suppress(ValueError):
            return np.array(joined.translate(_AS_PYTHON[self.decimal]).split("\0"), float)
        return np.array([self.number(cell.strip()) for cell in joined.split("\0")], float)

    def is_value(self, cell: str) -> bool:
        return cell.lower() in BLANKS or self.number(cell) is not None

    def numeric(self, cells: Iterable[str]) -> tuple[bool, ...]:
        return tuple(self.number(cell) is not None for cell in cells)


def sniff(content: bytes, options: Options, comment: re.Pattern[str]) -> Dialect | None:
    """The dialect that makes points of the most rows, or None if there is no point among them."""
    points: dict[Dialect, list[list[str]]] = {}
    for delimiter in options.delimiter or DELIMITERS:
        rows = [cells for _, text, cells in Dialect(delimiter).head(content) if not comment.match(text)]
        for dialect in (Dialect(delimiter, mark, comment=comment) for mark in options.decimal or ".,"):
            points[dialect] = [row for row in rows if len(row) >= 3 and sum(dialect.numeric(row)) >= 3]
    merits = {}
    for dialect, rows in points.items():
        cells = list(filter(None, itertools.chain(*rows)))
        # "1,25 300,5" is two numbers, and does not have 25 300 between commas. After that, few words decide.
        straddling = sum(map(bool, map(_STRADDLING.fullmatch, cells))) if dialect.delimiter == "," else 0
        merits[dialect] = len(rows), -straddling, -dialect.numeric(cells).count(False)
    best = max(merits, key=merits.__getitem__)
    # Tabs that only align the columns leave blanks where the position should be.
    spaced = best._replace(delimiter=" ")
    is_padded = merits.get(spaced) == merits[best] and not all(all(row[:3]) for row in points[best])
    if is_padded and len(set(map(len, points[spaced]))) == 1:
        best = spaced
    numbers = [cell for row in points[best] for cell in row if best.number(cell) is not None]
    # "1,234" is a number either way. Where every such cell is, its mark is taken as the decimal one.
    if best.decimal == "." and merits.get(best._replace(decimal=",")) == merits[best]:
        commas, dots = ([cell for cell in numbers if mark in cell] for mark in ",.")
        if commas and dots:
            raise ValueError(f"it has both {commas[0]!r} and {dots[0]!r}: say which is the decimal mark with `decimal`")
        best = best._replace(decimal="," if commas else ".")
    # Otherwise a first "1,234" further down would pass for thousands.
    ungrouped = best._replace(groups=False)
    return (best if options.decimal or not all(ungrouped.numeric(numbers)) else ungrouped) if numbers else None


def check_ending(lines: Sequence[str], dialect: Dialect) -> None:
    """For the last lines of a file. With no final line break, only a lack of digits or of a quote can show a cut."""
    if not lines or lines[-1][-1].isspace() or dialect.comment.match(lines[-1]) or EMPTY.fullmatch(lines[-1]):
        return
    *earlier, (_, text, final) = dialect.rows(lines)
    if text.count('"') % 2 and len(dialect.cells(f"{text}{dialect.delimiter}0")) == len(final):
        raise ValueError("it is cut short: it ends inside quotes. If it is whole, end it with a line break")
    if text[-1] == '"' or not re.fullmatch(r"[-+.,\d\s]*|.*\d[eE][-+]?\d*", final[-1]):
        return
    points = (cells for _, text, cells in earlier if not dialect.comment.match(text) and any(dialect.numeric(cells)))
    rows = [*(cells for cells in points if len(cells) == len(final)), final]
    decimals = np.array([[len(cell.partition(dialect.decimal)[2]) for cell in row] for row in rows])
    *above, last = decimals[:, -1]
    *widths, width = (len(row[-1].strip()) for row in rows)
    lacking, shorter, are_many = min(above, default=0) - last, min(widths, default=0) - width, len(above) > 30
    if lacking > 0:
        is_fixed = len(set(above)) == 1 and (are_many or (decimals[:, :-1] == decimals[0, :-1]).all())
        is_odd = is_fixed or (not last and decimals[-1].any()) or (are_many and lacking > 2)
        is_cut = is_odd and max(len(above) + lacking, shorter) > 3
    else:  # Integers of one width, or nothing after the last delimiter.
        is_cut = are_many and shorter > 0 and not last and (not width or min(widths) == max(widths) > 2)
    if is_cut:
        raise ValueError(
            f"it is cut short: its last value, {rows[-1][-1]!r}, has fewer digits than those above it. "
            "If it is whole, end it with a line break"
        )
