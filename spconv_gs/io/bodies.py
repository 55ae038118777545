"""What PLY and PCD share: lines of header, then rows of numbers in binary or as text."""

import itertools
from collections.abc import Iterator, Sequence
from typing import BinaryIO

import numpy as np

from spconv_gs.io import extras, fields
from spconv_gs.io.cloud import PointCloud
from spconv_gs.io.text_dialect import check_last_number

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


def split_comments(comments: Sequence[str]) -> tuple[str | None, list[str]]:
    """The coordinate system, and the other comments."""
    crs = "".join(comment.removeprefix(_CRS) for comment in comments if comment.startswith(_CRS))
    return crs or None, [comment for comment in comments if not comment.startswith(_CRS)]


def comments(cloud: PointCloud) -> list[str]:
    crs = "".join(line.strip() for line in (cloud.crs or "").splitlines())
    parts = [_CRS + crs[start : start + _CRS_LINE] for start in range(0, len(crs), _CRS_LINE)]
    return [*cloud._kept.get("comments", []), *parts]


def one_word(name: str) -> str:
    # In PCD, a lone underscore is padding.
    return "_".join(name.split()) if name.strip("_ \t\n") else "unnamed"


def check_count(promised: int, held: int) -> None:
    if held != promised:
        cut = "it is cut short: " * (held < promised)
        raise ValueError(f"{cut}its header promises {promised} points, but it holds {held}")


def binary_rows(body: np.ndarray, layout: Layout, count: int, is_last: bool = True) -> np.ndarray:
    size = np.dtype(layout).itemsize
    # PCL pads its files with zeros.
    if len(body) < count * size or (is_last and body[count * size :][: 1 << 16].tobytes().strip(b"\0\r\n")):
        check_count(count, len(body) // size)
    return body[: count * size].view(layout)


def text_rows(lines: Sequence[bytes], layout: Layout, count: int) -> np.ndarray:
    """Read in float64, so that positions keep all their digits, but for 64-bit integers."""
    check_count(count, len(lines))
    wide = [("", dtype if dtype[-1] == "8" else "f8", shape) for _, dtype, shape in layout]
    try:
        rows = np.loadtxt(lines, wide, comments=None, ndmin=1) if lines else np.zeros(0, wide)
    except ValueError as error:
        raise ValueError(f"it is cut short or damaged: {str(error).partition(';')[0]}") from error
    if lines and not lines[-1][-1:].isspace() and not lines[-1][-1:].isalpha():
        check_last_number([line.decode().split() for line in lines[-500:]], ".")
    return rows


def as_declared(name: str, values: np.ndarray, dtype: str) -> np.ndarray:
    if dtype[0] != "f" and values.dtype.kind == "f" and not fields.fits(values, dtype):
        raise ValueError(f"its field {name!r} holds values that are not of its declared type, {np.dtype(dtype)}")
    return values.astype(dtype)
