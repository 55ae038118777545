"""Writing a file so that a failure leaves the earlier one whole."""

import contextlib
import glob
import os
import uuid
from collections.abc import Iterator
from pathlib import Path
from typing import BinaryIO

from spconv_gs.io import extras


@contextlib.contextmanager
def replacing(path: Path) -> Iterator[BinaryIO]:
    """A file that takes the place of `path` only once it is whole and on disk."""
    safer, filelock = (extras.load(name, "Writing a file") for name in ("safer", "filelock"))
    check_replaceable(path := path.resolve())
    # A partial file is locked for as long as its writer lives.
    for left in path.parent.glob(f".{glob.escape(path.name[:40])}.{'[0-9a-f]' * 8}.partial"):
        with contextlib.suppress(OSError), left.open("r+b") as file:
            if filelock.lock_descriptor(file.fileno(), blocking=False):
                file.close()  # Windows deletes no open file.
                left.unlink()
    partial = path.with_name(f".{path.name[:40]}.{uuid.uuid4().hex[:8]}.partial")
    with safer.open(path, "wb", temp_file=partial, make_parents=True) as file:
        with contextlib.suppress(OSError):  # Some network file systems have no locks.
            filelock.lock_descriptor(file.fileno(), blocking=False)
        yield file
        file.flush()
        os.fsync(file.fileno())


def check_replaceable(path: Path) -> None:
    if path.is_dir():
        raise IsADirectoryError(f"{path} is a folder; give a file name")
    # A rename needs only the folder's permission, and root has access to any file.
    if path.exists() and not (path.stat().st_mode & 0o222 and os.access(path, os.W_OK)):
        raise PermissionError(f"{path} is read-only; choose another name, or make it writable")
