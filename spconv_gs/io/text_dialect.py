"""How a text file separates its cells and spells its numbers."""

import csv
import re
from collections.abc import Sequence
from typing import NamedTuple

from spconv_gs.io.options import Options

# A space stands for any run of white space. Among equally good delimiters, the first wins.
DELIMITERS = (";", "\t", "|", ",", " ")
# Not a spreadsheet's error, such as #N/A or #DIV/0!, in the first cell.
COMMENT = re.compile(r"\s*(//|#(?!N/A|[A-Z/0]+[!?]))")
_BLANKS = {"", "na", "n/a", "#n/a", "null", "none", "-"}
_GROUPED = {
    ".": re.compile(r"[-+]?[1-9]\d{0,2}([,'\u2019\s]\d{3})+(\.\d*)?"),
    ",": re.compile(r"[-+]?[1-9]\d{0,2}([.'\u2019\s]\d{3})+(,\d*)?"),
}


def is_blank(cell: str) -> bool:
    return cell.lower() in _BLANKS


class Dialect(NamedTuple):
    delimiter: str
    decimal: str
    # Whether the other mark may group thousands.
    groups: bool = True

    def cells(self, line: str) -> list[str]:
        if '"' not in line:
            cells = line.split(None if self.delimiter == " " else self.delimiter)
        else:
            line = " ".join(line.split()) if self.delimiter == " " else line
            try:
                cells = next(csv.reader([line], delimiter=self.delimiter, skipinitialspace=True))
            except csv.Error as error:
                raise ValueError(f"the line {line[:40]!r} cannot be split: {error}") from error
        return [cell.strip() for cell in cells]

    def number(self, cell: str) -> float | None:
        cell = cell.replace("\N{MINUS SIGN}", "-")
        if self.groups and _GROUPED[self.decimal].fullmatch(cell):
            cell = re.sub(rf"[^-\d{self.decimal}]", "", cell)
        if "_" in cell or ("." if self.decimal == "," else ",") in cell:
            return None
        try:
            return float(cell.replace(",", "."))
        except ValueError:
            return None

    def numeric(self, line: str) -> list[bool]:
        return [self.number(cell) is not None for cell in self.cells(line)]


def sniff(lines: Sequence[str], options: Options) -> Dialect | None:
    """The dialect that makes points of the most lines, or None if there is no point among them."""
    if options.decimal not in (None, ".", ","):
        raise ValueError(f"`decimal` must be '.' or ',', got {options.decimal!r}")
    if options.delimiter is not None and len(options.delimiter) != 1:
        raise ValueError(f"`delimiter` must be one character, got {options.delimiter!r}")

    def merit(dialect: Dialect) -> tuple[int, int]:
        """Lines with three numbers, and then few cells in them that are neither numbers nor blank."""
        rows = [[dialect.number(cell) is not None for cell in dialect.cells(line) if cell] for line in lines]
        rows = [row for row in rows if sum(row) >= 3]
        return len(rows), -sum(row.count(False) for row in rows)

    delimiters, decimals = options.delimiter or DELIMITERS, options.decimal or ".,"
    merits = {dialect: merit(dialect) for dialect in (Dialect(each, mark) for each in delimiters for mark in decimals)}
    best = max(merits, key=merits.__getitem__)
    if not merits[best][0]:
        return None
    rows = [line for line in lines if sum(best.numeric(line)) >= 3]
    # Tabs that only align the columns leave blanks where the position should be.
    spaced = best._replace(delimiter=" ")
    is_padded = merits.get(spaced) == merits[best] and not all(all(best.cells(row)[:3]) for row in rows)
    if is_padded and len({len(spaced.cells(row)) for row in rows}) == 1:
        best = spaced
    numbers = [cell for row in rows for cell in best.cells(row) if best.number(cell) is not None]
    # "1,234" is a number either way. Where every such cell is, its mark is taken as the decimal one.
    if best.decimal == "." and merits.get(best._replace(decimal=",")) == merits[best]:
        commas, dots = ([cell for cell in numbers if mark in cell] for mark in ",.")
        if commas and dots:
            raise ValueError(f"it has both {commas[0]!r} and {dots[0]!r}: say which is the decimal mark with `decimal`")
        best = best._replace(decimal="," if commas else ".")
    # Otherwise a first "1,234" further down would pass for thousands.
    ungrouped = best._replace(groups=False)
    return best if options.decimal or any(ungrouped.number(cell) is None for cell in numbers) else ungrouped
