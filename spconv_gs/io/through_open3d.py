"""Decoding the body of a PLY or PCD file with Open3D.

Open3D drops fields of some types, merges or renames others, and leaves memory unset where one is missing. So it is
given a copy of the body under a header of neutral names and of types that it keeps.
"""

import contextlib
import io
import itertools
import re
import shutil
import tempfile
import threading
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any, BinaryIO

import numpy as np

from spconv_gs.io import extras, fields

_LISTENING = threading.Lock()
_LONGEST_HEADER = 10_000
_NUMBER = rb"(?:[-+]?(?:(?:\d+(?:\.\d*)?|\.\d+)(?:e[-+]?\d+)?|nan|inf(?:inity)?))"


def header_lines(file: BinaryIO) -> Iterator[str]:
    """Until the caller has seen the last one, which leaves `file` at the body."""
    for line in itertools.islice(iter(lambda: file.readline(1 << 16), b""), _LONGEST_HEADER):
        if line.strip():
            yield line.decode("utf-8-sig", "surrogateescape").lstrip().rstrip("\r\n")
    raise ValueError("its header has no end: it is cut short, or is another kind of file")


def header_bytes(lines: Sequence[str]) -> bytes:
    return "".join(line + "\n" for line in lines).encode(errors="surrogateescape")


def one_word(name: str) -> str:
    return "_".join(name.split())


def check_binary(file: BinaryIO, points: int, point_bytes: int, more_follows: bool = False) -> None:
    start = file.tell()
    held = (file.seek(0, 2) - start) // point_bytes
    if held < points:
        raise ValueError(f"it is cut short: its header promises {points} points, but it holds {held}")
    file.seek(start + points * point_bytes)
    # PCL pads its files with zeros.
    if held > points and not more_follows and file.read(1 << 16).strip(b"\0\r\n"):
        raise ValueError(f"its header counts {points} points, but it holds {held}")
    file.seek(start)


def check_text(file: BinaryIO, points: int, width: int, more_follows: bool = False, longest: int = 1 << 30) -> None:
    """Open3D would read a word as 0, pass over a short line, and leave missing points unset."""
    start, held = file.tell(), 0
    row = re.compile(rb"\s*%b(?:\s+%b){%d}\s*" % (_NUMBER, _NUMBER, width - 1), re.IGNORECASE)
    for held, line in enumerate(filter(bytes.strip, file), 1):
        if held > points and more_follows:
            break
        if not row.fullmatch(line):
            shown = line[:80].decode(errors="replace").strip()
            raise ValueError(f"it is cut short or damaged: point {held} of {points} is not {width} numbers: {shown!r}")
        if len(line) > longest:
            raise ValueError(f"point {held} takes more than the {longest} characters that Open3D reads; save as binary")
    if held < points:
        raise ValueError(f"it is cut short: its header promises {points} points, but it holds {held}")
    if held > points and not more_follows:
        raise ValueError(f"its header counts {points} points, but it holds {held}")
    file.seek(start)


def decode(kind: str, header: Sequence[str], body: BinaryIO, names: Sequence[str], points: int) -> list[np.ndarray]:
    """The columns that `header` calls `names`."""
    open3d = extras.load("open3d", f"Reading {kind.upper()}")
    with tempfile.TemporaryDirectory() as folder:
        copy = Path(folder, f"points.{kind}")
        with copy.open("wb") as file:
            file.write(header_bytes(header))
            shutil.copyfileobj(body, file)
            # Its PLY reader cannot end a number at the end of the file.
            file.write(b"\n" * ("format ascii 1.0" in header))
        found = _read(open3d, copy)
    if "positions" in found:
        found |= dict(zip(fields.AXES, found["positions"].T, strict=True))
    if any(len(found.get(name, ())) != points for name in names):
        raise ValueError(f"it is cut short or damaged: Open3D cannot decode what its header promises ({points} points)")
    return [found[name].flatten() for name in names]


def _read(open3d: Any, path: Path) -> dict[str, np.ndarray]:
    """Nothing if it fails. Open3D only prints a warning then, and returns no points or half-filled arrays."""
    printed, verbosity = io.StringIO(), open3d.utility.VerbosityContextManager(open3d.utility.VerbosityLevel.Warning)
    try:
        with _LISTENING, contextlib.redirect_stdout(printed), verbosity:
            cloud = open3d.t.io.read_point_cloud(str(path))
    except (RuntimeError, MemoryError):
        return {}
    lines = printed.getvalue().splitlines(keepends=True)
    # What other threads printed meanwhile.
    print(*(line for line in lines if "[Open3D" not in line), sep="", end="")
    if any("[Open3D" in line and "failed" in line.lower() for line in lines):
        return {}
    return {name: tensor.numpy() for name, tensor in cloud.point.items()}


def as_declared(name: str, values: np.ndarray, dtype: str, is_axis: bool) -> np.ndarray:
    """A column of text, decoded as float64, in its own type. A position keeps all its digits, whatever its type."""
    if is_axis:
        return values
    if dtype[0] != "f" and not fields.fits(values, dtype):
        raise ValueError(f"its field {name!r} holds values that are not of its declared type, {np.dtype(dtype)}")
    return values.astype(dtype)
