"""Where a text file's points start, and what its columns are."""

import collections
import itertools
import re
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from spconv_gs.io import fields
from spconv_gs.io.text_dialect import BLANKS, COMMENT, COUNT, DELIMITERS, Dialect, Options, Row, sniff

# Leica's PTS has no header, and tells its columns by their number.
_PTS_FIELDS = ((), ("intensity",), fields.COLOURS, ("intensity", *fields.COLOURS))
PTS_COLUMNS = {3 + len(others): [*fields.AXES, *others] for others in _PTS_FIELDS}
# The later ones are for a file whose points all start with an id like #1.
_COMMENTS = (COMMENT, re.compile(r"\s*(//|#\s)"), re.compile("(?!)"))
# What programs write for a number that they lack. Below a header, it must not pass for a unit.
_NO_NUMBER = re.compile(r"(?i)[?*.]+|#.*[!?]|missing|no.?data|undefined|\\N|<NA>|-?nan\(.*|-?1\.#.*")
_DATE = re.compile(r"((19|20)\d\d [01]?\d [0-3]?\d|[0-3]?\d [0-3]?\d (19|20)\d\d)( \d\d?)*")
_TITLE_ROWS = 20
_NAME_THEM = "name its columns with `columns`"


class Layout(NamedTuple):
    dialect: Dialect
    names: list[str]
    axes: list[int]
    start: int  # the first line below the header and the titles
    first: int  # the line of the first row that is surely a point
    doubtful: Sequence[int] = ()  # lines with numbers that may be a title or a header
    ambiguous_rows: str | None = None


def find(content: str, options: Options, is_pts: bool) -> Layout:
    if not (dialect := next(filter(None, (sniff(content, options, each) for each in _COMMENTS)), None)):
        return _without_points(Dialect(options.delimiter or " ").head(content))
    head = dialect.head(content)
    if head[0][1].lower().split()[0] == "ncols":
        raise ValueError("it is a raster in Esri's ASCII format, not a list of points")
    body = [row for row in head if not dialect.comment.match(row[1]) and not COUNT.fullmatch(row[1])]
    first, doubtful = _first_point(head, body, dialect)
    rows = [cells for number, _, cells in body if number >= first and any(dialect.numeric(cells))]
    # Lines may end in a delimiter.
    width = collections.Counter(map(len, rows)).most_common(1)[0][0]
    filled = max(index for row in rows for index, cell in enumerate(row[:width], 1) if cell)
    if options.columns:
        names = fields.column_names(min(max(len(options.columns), filled), width), options.columns)
    elif not (names := _header([row for row in head if row[0] < first], dialect, filled, width)):
        _check_unnamed(list(zip(*(row[:filled] for row in rows if len(row) == width), strict=True)), dialect)
        names = fields.column_names(filled, PTS_COLUMNS.get(filled) if is_pts else None)
    axes, start, is_named = [names.index(axis) for axis in fields.axis_names(names)], 1, False
    for (number, text, cells), (following, _, _) in itertools.pairwise(row for row in head if row[0] <= first):
        is_header = any(map(fields.has_axes, _readings(text, dialect.delimiter)))
        place = [cells[axis] for axis in axes] if len(cells) >= len(names) and not any(cells[len(names) :]) else []
        is_point = place and all(dialect.is_value(cell) or _NO_NUMBER.fullmatch(cell) for cell in place)
        is_indexed = cells[:1] == [""] and number in doubtful
        if is_header or is_indexed or not (is_point or number in doubtful or dialect.comment.match(text)):
            # An empty row below a title is a spacer, but below a header it may be a point.
            is_named |= is_header or is_indexed
            start = number + 1 if is_named else following
    return Layout(dialect, names, axes, start, first, doubtful, options.ambiguous_rows)


def _without_points(head: Sequence[Row]) -> Layout:
    """A file that has nothing but its header, or a count, is an empty cloud."""
    if not head:
        raise ValueError("it is empty")
    body = [row for row in head if not COMMENT.match(row[1]) and not COUNT.fullmatch(row[1])]
    number, text, _ = (body or head)[-1]
    headers = [names for row in body[-1:] or head for names in _readings(row[1], ",") if fields.has_axes(names)]
    if headers or (not body and any(COUNT.fullmatch(row[1]) for row in head)):
        names, end = max(headers, key=len, default=list(fields.AXES)), head[-1][0] + 1
        return Layout(Dialect(" "), names, [names.index(axis) for axis in fields.axis_names(names)], end, end)
    raise ValueError(
        f"none of its first lines has three numbers; line {number} is {text.strip()[:80]!r}. If it is a cloud, and is "
        "not cut short, say how to read it with `delimiter` and `decimal`"
    )


def _first_point(head: Sequence[Row], body: Sequence[Row], dialect: Dialect) -> tuple[int, list[int]]:
    """The first row that is like most others, or is mostly numbers: a damaged point must not pass for a title."""
    patterns = {number: dialect.numeric(cells) for number, _, cells in body}
    usual = collections.Counter(each for each in reversed(patterns.values()) if sum(each) >= 3).most_common(1)[0][0]
    last = max(number for number, pattern in patterns.items() if pattern == usual)
    # Three numbers above a header are a date, unless they have decimals.
    sure = {n for n, _, cells in body if sum(patterns[n][:3]) == 3 and dialect.decimal in "".join(cells[:3])}
    titles = (row for row in head[:_TITLE_ROWS] if row[0] < min([last, *sure]) and sum(dialect.numeric(row[2])) < 3)
    header = next((number for number, text, _ in titles if fields.has_axes(_readings(text, dialect.delimiter)[0])), 0)
    doubtful = []
    for number, _, cells in (row for row in body if row[0] > header):
        pattern = patterns[number]
        is_aligned = len(pattern) == len(usual) and (header > 0 or pattern[0] == usual[0])
        has_numbers = any(pattern) if header else sum(pattern) >= 2 and 2 * sum(pattern) > sum(usual)
        if not header and _are_numerals(cells, [row[2] for row in body if row[0] in sure and row[0] > number], dialect):
            doubtful.append(number)
        elif pattern == usual or (is_aligned and has_numbers) or number in sure or (len(pattern) > 1 and all(pattern)):
            return number, doubtful
        elif header and sum(pattern) + (dialect.decimal in "".join(cells)) >= 3:
            doubtful.append(number)  # A subtitle, or a point with a stray word.
    return last, doubtful


def _are_numerals(cells: Sequence[str], points: Sequence[Sequence[str]], dialect: Dialect) -> bool:
    """Whether whole numbers may be a date, a header's 0, 1, 2 or some other title, given the `points` with decimals."""
    text = " ".join(cells).strip()
    if len(cells) < 3 or not re.fullmatch(r"[0-9]+( [0-9]+){2,}", text):
        return False
    if not points:  # Among whole numbers, a date shows only in a zero like that of 05.
        return bool(_DATE.fullmatch(text) and re.search(r"\b0\d", text))
    row, below = np.array(text.split(), float), np.array([list(map(dialect.number, each[:3])) for each in points])
    # A stray point at the origin is common.
    is_far = len(below) > 2 and row[:3].any() and np.abs(row[:3] - below[0]).max() > 10 * np.ptp(below, 0).max()
    return bool(is_far or _DATE.fullmatch(text) or (row == range(len(row))).all())


def _readings(text: str, delimiter: str) -> list[list[str]]:
    """A header may have another delimiter than the points, as `//X,Y,Z` above spaces has."""
    text, readings = text.strip("\n ").lstrip("#/% "), []
    for each in (delimiter, *DELIMITERS):
        # A unit belongs to the name before it.
        line = (re.sub(r" +(?=[(\[])", "", text) if each == " " else text).replace("\n", " ")
        names = [re.sub(r"^'(.*)'$", r"\1", name) for name in Dialect(each).cells(line)]
        while names and not names[-1]:
            names.pop()
        readings.append([name or f"column_{number}" for number, name in enumerate(names, 1)])
    return readings


def _header(above: Sequence[Row], dialect: Dialect, filled: int, width: int) -> list[str]:
    """The names, from the nearest row that has them. Other rows are titles, unless they look like a header."""
    readings = [(number, names) for number, text, _ in reversed(above) for names in _readings(text, dialect.delimiter)]
    candidates = [(number, names) for number, names in readings if fields.has_axes(names)]
    for _, names in candidates:
        if filled <= len(names) <= width:
            return names
    for number, names in candidates:
        if 2 * sum(map(fields.is_usual, names)) > len(names):
            commas = " If commas are both its delimiter and its decimal mark, save it again with semicolons."
            raise ValueError(
                f"line {number} names {len(names)} columns, but its points have {filled}: {_NAME_THEM}."
                + commas * (dialect.delimiter == "," and filled > len(names))
            )
    for number, text, cells in [row for row in above if {cell.lower() for cell in row[2]} - BLANKS][-1:]:
        names = _readings(text, dialect.delimiter)[0]
        # A title may happen to have as many words or commas, but not names like these.
        is_named = sum(map(fields.is_usual, names)) > 1 or all(len(name) == 1 and name.isalpha() for name in names)
        is_tabled = dialect.delimiter != " " and filled > 3 and not any(dialect.numeric(cells))
        if len(names) == filled and (is_named or is_tabled):
            raise ValueError(f"line {number} does not say which of {names} are x, y and z: {_NAME_THEM}")
    return []


def _check_unnamed(columns: Sequence[Sequence[str]], dialect: Dialect) -> None:
    """Refuse to take the first three columns for the position where there is a sign that they are not."""
    if not all(any(dialect.numeric(column)) for column in columns[:3]):
        raise ValueError(f"it has no header, and its first three columns are not all numbers: {_NAME_THEM}")
    spelled = [all(re.fullmatch(r"[-+]?\d+", cell) for cell in column) for column in columns]
    first, *others = ([dialect.number(cell) or 0.0 for cell in column] for column in columns[:4])
    whole = [all(value.is_integer() for value in values) for values in (first, *others)]
    # Ids are whole numbers before fractions, a shuffled count, or small numbers before map coordinates.
    is_apart = (spelled[0] and not any(spelled[1:3])) or not any(whole[1:])
    is_shuffled = max(first) - min(first) + 1 == len(set(first)) == len(first) > 4 and first != sorted(first)
    is_small = 10 * max(map(abs, first)) < np.abs(others[:2]).min() and len(set(first)) == len(first)
    if len(columns) > 3 and whole[0] and 2 * len(set(first)) > len(first) > 1 and (is_apart or is_shuffled or is_small):
        raise ValueError(f"it has no header, and its first column may number the points: {_NAME_THEM}")
    is_split = len(columns) >= 6 and all(spelled) and all("".join(column).isdecimal() for column in columns[1:6:2])
    if dialect.delimiter == "," and is_split:
        raise ValueError(
            "it has no header and only integers between commas, some of which may be decimal commas. If they are, save "
            f"it again with semicolons; if not, {_NAME_THEM}"
        )
