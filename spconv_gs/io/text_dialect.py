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

    def cells(self, line: str) -> list[str]:
        if '"' not in line:
            cells = line.split(None if self.delimiter == " " else self.delimiter)
        else:
            line = " ".join(line.split()) if self.delimiter == " " else line
            cells = next(csv.reader([line], delimiter=self.delimiter, skipinitialspace=True))
        return [cell.strip() for cell in cells]

    def number(self, cell: str) -> float | None:
        cell = cell.replace("\N{MINUS SIGN}", "-")
        if _GROUPED[self.decimal].fullmatch(cell):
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
    # "1,234" is a number either way. Where every such cell is, its mark is taken as the decimal one.
    other = best._replace(decimal=",")
    if best != other and merits.get(other) == merits[best]:
        marked = [cell for line in lines for cell in best.cells(line) if best.number(cell) is not None]
        commas, dots = ([cell for cell in marked if mark in cell] for mark in ",.")
        if commas and dots:
            raise ValueError(f"it has both {commas[0]!r} and {dots[0]!r}: say which is the decimal mark with `decimal`")
        return other if commas else best
    return best
