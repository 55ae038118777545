"""Where a text file's points start, and what its columns are."""

import collections
import itertools
import re
import warnings
from collections.abc import Sequence
from typing import NamedTuple

from spconv_gs.io import fields
from spconv_gs.io.options import Options
from spconv_gs.io.text_dialect import COMMENT, DELIMITERS, Dialect, is_blank, sniff

Line = tuple[int, str]  # its number, and its text
COUNT = re.compile(r'\s*"?(\d+)"?[\s,;]*')
# Leica's PTS has no header, and tells its columns by their number.
PTS_COLUMNS = {4: ["intensity"], 6: [*fields.COLOURS], 7: ["intensity", *fields.COLOURS]}
_TITLE_LINES = 20
_NAME_THEM = "name its columns with `columns`"


class Layout(NamedTuple):
    dialect: Dialect
    names: list[str]
    # The columns that are kept as text: words, and integers too long for float64.
    worded: frozenset[int]
    first_line: int


def is_filled(line: str) -> bool:
    return bool(line.strip(' \t\r\n,;|"\x1a'))


def find(head: Sequence[Line], options: Options, is_pts: bool) -> Layout:
    """From the first lines of the file that are not empty."""
    if head and head[0][1].lower().split()[:1] == ["ncols"]:
        raise ValueError("it is a raster in Esri's ASCII format, not a list of points")
    body = [(number, line) for number, line in head if not COMMENT.match(line) and not COUNT.fullmatch(line)]
    dialect = sniff([line for _, line in body], options)
    if dialect is None:
        return _without_points(head, body, options)
    first = _first_point(head, body, dialect)
    rows = [dialect.cells(line) for number, line in body if number >= first]
    rows = [row for row in rows if any(dialect.number(cell) is not None for cell in row)]
    # Lines may end in a delimiter.
    width = collections.Counter(len(row) for row in rows).most_common(1)[0][0]
    filled = width
    while all(len(row) < filled or not row[filled - 1] for row in rows):
        filled -= 1
    columns = list(zip(*(row for row in rows if len(row) == width), strict=True))
    if options.columns:
        names = fields.chosen(options.columns, min(max(len(options.columns), filled), width))
    elif header := _header([line for line in head if line[0] < first], dialect, filled, width):
        names = header
    else:
        _check_unnamed(columns[:filled], dialect)
        names = [*fields.AXES, *PTS_COLUMNS[filled]] if is_pts and filled in PTS_COLUMNS else fields.numbered(filled)
    axes = fields.axis_names(names)
    worded = [index for index, name in enumerate(names) if name not in axes and _is_worded(columns[index], dialect)]
    return Layout(dialect, names, frozenset(worded), first)


def _without_points(head: Sequence[Line], body: Sequence[Line], options: Options) -> Layout:
    """A file that has nothing but its header, or a count, is an empty cloud."""
    dialect = Dialect(options.delimiter or " ", ".")
    headers = [names for _, line in head for names in _readings(line, dialect) if _names_axes(names) == 3]
    ends_in_header = not body or any(names in headers for names in _readings(body[-1][1], dialect))
    if ends_in_header and (headers or any(COUNT.fullmatch(line) for _, line in head)):
        return Layout(dialect, max(headers, key=len, default=list(fields.AXES)), frozenset(), head[-1][0] + 1)
    if not head:
        raise ValueError("it is empty")
    number, line = (body or head)[-1]
    raise ValueError(
        f"none of its first lines has three numbers; line {number} is {line.strip()[:80]!r}. If it is a cloud, and is "
        "not cut short, say how to read it with `delimiter` and `decimal`"
    )


def _first_point(head: Sequence[Line], body: Sequence[Line], dialect: Dialect) -> int:
    """The first line that is like most others, or is mostly numbers: a damaged point must not pass for a title."""
    patterns = [(number, tuple(dialect.numeric(line))) for number, line in body]
    usual = collections.Counter(pattern for _, pattern in patterns[::-1] if sum(pattern) >= 3).most_common(1)[0][0]
    last = max(number for number, pattern in patterns if pattern == usual)
    header = next((n for n, line in head[:_TITLE_LINES] if n < last and _is_header(line, dialect)), 0)
    for (number, pattern), (_, line) in zip(patterns, body, strict=True):
        if number <= header:
            continue
        if not header and _is_numbering(line, body[-1][1], dialect):
            warnings.warn(
                f"line {number}, {line.strip()!r}, is taken for column numbers; if it is a point, add a header",
                stacklevel=5,
            )
            continue
        is_aligned = len(pattern) == len(usual) and (header > 0 or pattern[0] == usual[0])
        has_numbers = any(pattern) if header else sum(pattern) >= 2 and 2 * sum(pattern) > sum(usual)
        starts_as_point = sum(pattern[:3]) == 3 and any(dialect.decimal in cell for cell in dialect.cells(line)[:3])
        if pattern == usual or (is_aligned and has_numbers) or starts_as_point or (len(pattern) > 1 and all(pattern)):
            return number
    return last


def _is_header(line: str, dialect: Dialect) -> bool:
    return sum(dialect.numeric(line)) < 3 and _names_axes(_readings(line, dialect)[0]) == 3


def _is_numbering(line: str, point: str, dialect: Dialect) -> bool:
    """pandas heads unnamed columns with 0, 1, 2, and would have written a point among floats as 0.0, 1.0, 2.0."""
    cells = [cell for cell in dialect.cells(line) if cell]
    has_floats = sum(dialect.decimal in cell for cell in dialect.cells(point)) >= 3
    return has_floats and cells == [str(index) for index in range(len(cells))]


def _readings(line: str, dialect: Dialect) -> list[list[str]]:
    """A header may have another delimiter than the points, as `//X,Y,Z` above spaces has."""
    line = line.strip("\r\n ").lstrip("#/% ")
    readings = []
    for delimiter in (dialect.delimiter, *DELIMITERS):
        # A unit belongs to the name before it.
        joined = re.sub(r" +(?=[(\[])", "", line) if delimiter == " " else line
        names = [name.strip("'") for name in Dialect(delimiter, ".").cells(joined)]
        while names and not names[-1]:
            names.pop()
        readings.append([name or f"column_{number}" for number, name in enumerate(names, 1)])
    return readings


def _names_axes(names: Sequence[str]) -> int:
    return sum(bool(fields.matches(names, axis)) for axis in fields.AXES)


def _header(above: Sequence[Line], dialect: Dialect, filled: int, width: int) -> list[str] | None:
    """The names, from the nearest line that has them. Other lines are titles, unless they look like a header."""
    candidates = [(number, names) for number, line in reversed(above) for names in _readings(line, dialect)]
    for _, names in candidates:
        if filled <= len(names) <= width and _names_axes(names) == 3:
            return names
    for number, names in candidates:
        usual = sum(map(fields.is_usual, names))
        if _names_axes(names) == 3 and 2 * usual > len(names):
            commas = " If commas are both its delimiter and its decimal mark, save it again with semicolons."
            raise ValueError(
                f"line {number} names {len(names)} columns, but its points have {filled}: {_NAME_THEM}."
                + commas * (dialect.delimiter == "," and filled > len(names))
            )
    for number, line in above[-1:]:
        names = _readings(line, dialect)[0]
        # A title may happen to have as many words or commas, but not names like these.
        is_named = sum(map(fields.is_usual, names)) > 1 or all(len(name) == 1 and name.isalpha() for name in names)
        is_tabled = dialect.delimiter != " " and filled > 3 and not any(dialect.numeric(line))
        if len(names) == filled and (is_named or is_tabled):
            raise ValueError(f"line {number} does not say which of {names} are x, y and z: {_NAME_THEM}")
    return None


def _check_unnamed(columns: Sequence[Sequence[str]], dialect: Dialect) -> None:
    """Refuse to take the first three columns for the position where there is a sign that they are not."""
    whole = [all(re.fullmatch(r"[-+]?\d+", cell) for cell in column) for column in columns]
    if any(all(dialect.number(cell) is None for cell in column) for column in columns[:3]):
        raise ValueError(f"it has no header, and its first three columns are not all numbers: {_NAME_THEM}")
    if len(columns) > 3 and len(columns[0]) > 2 and whole[0] and not any(whole[1:4]):
        numbers = list(map(int, columns[0]))
        if all(earlier < later for earlier, later in itertools.pairwise(numbers)):
            raise ValueError(f"it has no header, and its first column may number the points: {_NAME_THEM}")
    is_split = (
        len(columns) >= 6 and all(whole) and all(cell.isdecimal() for column in columns[1:6:2] for cell in column)
    )
    if dialect.delimiter == "," and is_split:
        raise ValueError(
            "it has no header and only integers between commas, some of which may be decimal commas. If they are, save "
            f"it again with semicolons; if not, {_NAME_THEM}"
        )


def _is_worded(column: Sequence[str], dialect: Dialect) -> bool:
    cells = [cell for cell in column if not is_blank(cell)]
    # A stray word among numbers is damage, which reading them will report.
    words = sum(dialect.number(cell) is None for cell in cells)
    return words > len(cells) / 4 or not cells or any(re.fullmatch(r"-?\d{16,}", cell) for cell in cells)
