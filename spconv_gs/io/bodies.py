"""What PLY and PCD share: lines of header, then rows of numbers in binary or as text."""

import itertools
from collections.abc import Iterator, Sequence
from typing import Any, BinaryIO

import numpy as np

from spconv_gs.io import extras, fields
from spconv_gs.io.cloud import PointCloud, check_count
from spconv_gs.io.text_dialect import HEAD_ROWS, Dialect, check_ending

Layout = list[tuple[str, str, tuple[int, ...]]]  # of a structured array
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


def split_comments(comments: Sequence[str]) -> dict[str, Any]:
    """The coordinate system and the other comments, for `from_fields`."""
    crs = "".join(comment.removeprefix(_CRS) for comment in comments if comment.startswith(_CRS))
    return {"crs": crs or None, "comments": [comment for comment in comments if not comment.startswith(_CRS)]}


def comments(cloud: PointCloud) -> list[str]:
    crs = "".join(line.strip() for line in (cloud.crs or "").splitlines())
    parts = [_CRS + crs[start : start + _CRS_LINE] for start in range(0, len(crs), _CRS_LINE)]
    return [*cloud._kept.get("comments", []), *parts]


def one_word(name: str) -> str:
    # In PCD, a lone underscore is padding.
    return "_".join(name.split()) if name.strip("_ \t\n") else "unnamed"


def check_last_line(lines: Sequence[bytes]) -> None:
    check_ending([line.decode("latin-1") for line in lines[-HEAD_ROWS:]], Dialect(" "))


def from_bytes(body: np.ndarray, layout: Layout, count: int, is_last: bool = True) -> list[np.ndarray]:
    size = np.dtype(layout).itemsize
    # PCL pads its files with zeros.
    if len(body) < count * size or (is_last and body[count * size :][: 1 << 16].tobytes().strip(b"\0\r\n")):
        check_count(count, len(body) // size)
    rows = body[: count * size].view(layout)
    return [rows[name] for name in rows.dtype.names or ()]


def from_text(lines: Sequence[bytes], layout: Layout, count: int) -> list[np.ndarray]:
    """Read in float64, so that positions keep all their digits, but for 64-bit integers."""
    check_count(count, len(lines))
    check_last_line(lines)
    wide = [("", dtype if dtype[-1] == "8" else "f8", shape) for _, dtype, shape in layout]
    try:
        rows = np.loadtxt(lines, wide, comments=None, ndmin=1) if lines else np.zeros(0, wide)
    except ValueError as error:
        raise ValueError(f"it is cut short or damaged: {str(error).partition(';')[0]}") from error
    return [rows[name] for name in rows.dtype.names or ()]


def as_declared(name: str, dtype: str, values: np.ndarray) -> np.ndarray:
    if dtype[0] != "f" and values.dtype.kind == "f" and not fields.fits(values, dtype):
        raise ValueError(f"its field {name!r} holds values that are not of its declared type, {np.dtype(dtype)}")
    return values.astype("<" + dtype)
