"""How a text file separates its cells and spells its numbers. Python's `csv` does the splitting."""

import contextlib
import csv
import functools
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
_LINE = re.compile(".*\n|.+")
# A line with plain spaces between its cells, in which other spaces group thousands.
_SPACED = re.compile(r'\s*(?:"[^"]*"|[^ \t"])+[ \t]+\S')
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


class Dialect(NamedTuple):
    delimiter: str
    decimal: str = "."
    # Whether the other mark may group thousands.
    groups: bool = True
    comment: re.Pattern[str] = COMMENT

    @property
    def separator(self) -> str:
        """pandas takes one byte."""
        return self.delimiter if self.delimiter.isascii() else ","

    def plain(self, width: int, x: int) -> str:
        """A pattern for a line that is surely a point, and that pandas splits as `cells` does."""
        mark = re.escape(self.delimiter)
        gap, cell = mark, rf'(?:[^{mark}"\n]*| *"[^"\n]*")'
        if self.delimiter == " ":
            gap, cell = r"[ \t]+", r'(?:[^ \t"\n]+|"[^"\n]*")'
        cells = [r'(?=[ "+-]*(?:[.0-9]|nan))' * (index == x) + cell for index in range(width)]
        start = f"(?!{self.comment.pattern})" * (x > 0)
        return f"{start} *{gap.join(cells)}[ {mark}]*" if self.delimiter.isascii() else "(?!)"

    def _reader(self, lines: Iterable[str], strict: bool = False) -> Any:
        if self.delimiter == " ":
            lines = (re.sub(r"\t" if _SPACED.match(line) else r"[^\S\n]", " ", line).rstrip() + "\n" for line in lines)
        return csv.reader(lines, delimiter=self.delimiter, skipinitialspace=True, strict=strict)

    def cells(self, line: str) -> list[str]:
        with extras.explained(f"the line {line[:40]!r} cannot be split", csv.Error):
            return [cell.strip() for cell in next(self._reader([line]))] or [""]

    def rows(self, content: str, plain: str = "(?!)", first: int = 1) -> Iterator[Row]:
        """From line `first` on, a run of `plain` lines comes as one row without cells."""
        number, start, runs = 1, 0, re.compile(f"(?:{plain}\n){{1,{HEAD_ROWS}}}")
        while start < len(content):
            run = number >= first and runs.match(content, start)
            text = run[0] if run else self._row(line[0] for line in _LINE.finditer(content, start))
            yield number, text, [] if run else self.cells(text)
            number, start = number + text.count("\n"), start + len(text)

    def _row(self, lines: Iterator[str]) -> str:
        """A row goes on past a line break only inside proper quotes, so a stray quote swallows no points."""
        if '"' in (line := next(lines)) and not COMMENT.match(line):
            lines, again = itertools.tee(itertools.chain([line], lines))
            with contextlib.suppress(csv.Error):
                next(reader := self._reader(lines, strict=True))
                return "".join(itertools.islice(again, reader.line_num))
        return line

    def head(self, content: str) -> list[Row]:
        return list(itertools.islice((row for row in self.rows(content) if not EMPTY.fullmatch(row[1])), HEAD_ROWS))

    @functools.lru_cache(16 * HEAD_ROWS)  # noqa: B019
    def number(self, cell: str) -> float | None:
        if self.groups and _GROUPED[self.decimal].fullmatch(cell := cell.replace("\N{MINUS SIGN}", "-")):
            cell = re.sub(rf"[^-\d{self.decimal}]", "", cell)
        try:
            return None if cell[-1:] == "," else float(cell.translate(_AS_PYTHON[self.decimal]))
        except ValueError:
            return None

    def is_value(self, cell: str) -> bool:
        return cell.lower() in BLANKS or self.number(cell) is not None

    def numeric(self, cells: Iterable[str]) -> tuple[bool, ...]:
        return tuple(self.number(cell) is not None for cell in cells)


def sniff(content: str, options: Options, comment: re.Pattern[str]) -> Dialect | None:
    """The dialect that makes points of the most rows, or None if there is no point among them."""
    points: dict[Dialect, list[list[str]]] = {}
    for delimiter in options.delimiter or [each for each in DELIMITERS if each == " " or each in content]:
        rows = [cells for _, text, cells in Dialect(delimiter).head(content) if not comment.match(text)]
        for dialect in (Dialect(delimiter, mark, comment=comment) for mark in options.decimal or ".,"):
            points[dialect] = [row for row in rows if len(row) >= 3 and sum(dialect.numeric(row)) >= 3]
    merits = {}
    for dialect, rows in points.items():
        cells = list(filter(None, itertools.chain(*rows)))
        # "1,25 300,5" is two numbers, and does not have 25 300 between commas. After that, few words decide.
        straddling = sum(map(bool, map(_STRADDLING.fullmatch, cells))) if dialect.delimiter == "," else 0
        merits[dialect] = len(rows), -straddling, -dialect.numeric(cells).count(False)
    if not points[best := max(merits, key=merits.__getitem__)]:
        return None
    # Tabs that only align the columns leave blanks where the position should be.
    spaced = best._replace(delimiter=" ")
    is_padded = merits.get(spaced) == merits[best] and not all(all(row[:3]) for row in points[best])
    if is_padded and len(set(map(len, points[spaced]))) == 1:
        best = spaced
    # Thousands are grouped only if the head shows it, or else a first "1,234" further down would pass for them.
    ungrouped, other = best._replace(groups=False), best._replace(decimal="," if best.decimal == "." else ".")
    grouped = [row for row in points[best] if ungrouped.numeric(row) != best.numeric(row)]
    if options.decimal or any(other.numeric(row) != best.numeric(row) for row in grouped):
        return best
    if not grouped:
        return ungrouped
    # "1,234" is a number either way. Unless a number has the other mark, this one is taken as the decimal one.
    numbers = [cell for row in points[best] for cell in row if best.number(cell) is not None]
    commas, dots = ([cell for cell in numbers if mark in cell] for mark in ",.")
    if commas and dots:
        raise ValueError(f"it has both {commas[0]!r} and {dots[0]!r}: say which is the decimal mark with `decimal`")
    return best._replace(decimal="," if commas else ".")


def check_ending(content: str, dialect: Dialect, first: int = 1) -> None:
    """With no final line break, only a lack of digits or of a quote can show a cut. Points start at line `first`."""
    line = content[content.rfind("\n") + 1 :]
    if line[-1:].isspace() or dialect.comment.match(line) or EMPTY.fullmatch(line) or content.count("\n") < first - 1:
        return
    tail = content.split("\n", first - 1)[-1].rsplit("\n", HEAD_ROWS)[-HEAD_ROWS:]
    *earlier, (_, text, final) = dialect.rows("\n".join(tail))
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
