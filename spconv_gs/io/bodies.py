"""What PLY and PCD share: lines of header, then rows of numbers in binary or as text."""

import itertools
import sys
from collections.abc import Iterable, Iterator, Sequence
from typing import Any, BinaryIO

import numpy as np

from spconv_gs.io import extras, fields
from spconv_gs.io.cloud import PointCloud, check_count, from_fields
from spconv_gs.io.text_dialect import HEAD_ROWS, Dialect, check_ending

Layout = list[tuple[str, str, tuple[int, ...]]]  # of a structured array
PADDING = b"\0\r\n"  # PCL pads its files with zeros.
_LONGEST_HEADER = 10_000
_CRS = "crs: "
# Other readers keep a header line in a small buffer.
_CRS_LINE = 200


def header_lines(file: BinaryIO) -> Iterator[str]:
    """Until the caller has seen the last one, which leaves `file` at the body."""
    for line in itertools.islice(iter(lambda: file.readline(1 << 16), b""), _LONGEST_HEADER):
        if line.strip():
            yield extras.decode(line).lstrip().rstrip("\r\n")
    raise ValueError("its header has no end: it is cut short, or is another kind of file")


def cloud_of(columns: Iterable[tuple[str, np.ndarray]], comments: Sequence[str], **kept: Any) -> PointCloud:
    crs = "".join(comment.removeprefix(_CRS) for comment in comments if comment.startswith(_CRS))
    return from_fields(columns, crs or None, comments=[each for each in comments if not each.startswith(_CRS)], **kept)


def comments(cloud: PointCloud) -> list[str]:
    crs = "".join(line.strip() for line in (cloud.crs or "").splitlines())
    parts = [_CRS + crs[start : start + _CRS_LINE] for start in range(0, len(crs), _CRS_LINE)]
    return [*cloud._kept.get("comments", []), *parts]


def one_word(name: str) -> str:
    # In PCD, a lone underscore is padding.
    return "_".join(name.split()) if name.strip("_ \t\n") else "unnamed"


def text_lines(file: BinaryIO, count: int | None) -> list[bytes]:
    lines = list(itertools.islice(filter(bytes.strip, file), count and min(count, sys.maxsize)))
    check_ending(b"".join(lines[-HEAD_ROWS:]).decode("latin-1"), Dialect(" "))
    return lines


def read_rows(file: BinaryIO, is_text: bool, layout: Layout, count: int, is_last: bool = True) -> list[np.ndarray]:
    """By column. Text is read in float64, so that positions keep all their digits, but for 64-bit integers."""
    if is_text:
        check_count(count, len(lines := text_lines(file, None if is_last else count)))
        wide = [("", dtype if dtype[-1] == "8" else "f8", shape) for _, dtype, shape in layout]
        try:
            rows = np.loadtxt(lines, wide, comments=None, ndmin=1) if lines else np.zeros(0, wide)
        except ValueError as error:
            raise ValueError(f"it is cut short or damaged: {str(error).partition(';')[0]}") from error
    else:
        size = np.dtype(layout).itemsize
        body, rest = file.read(min(count * size, sys.maxsize)), file.read() if is_last else b""
        if len(body) < count * size or rest[: 1 << 16].strip(PADDING):
            check_count(count, (len(body) + len(rest)) // size)
        rows = np.frombuffer(body, layout)
    return [rows[name] for name in rows.dtype.names or ()]


def as_declared(name: str, dtype: str, values: np.ndarray) -> np.ndarray:
    if dtype[0] != "f" and values.dtype.kind == "f" and not fields.fits(values, dtype):
        raise ValueError(f"its field {name!r} holds values that are not of its declared type, {np.dtype(dtype)}")
    return values.astype("<" + dtype)
