"""Refusing, before any work, to replace files."""

import os
import tempfile
from collections.abc import Hashable, Iterable, Sequence
from pathlib import Path

from spconv_gs.io import companions
from spconv_gs.io.atomic import check_replaceable


def identity(path: Path) -> Hashable:
    """The same for every name of a file, be it a link or in another letter case."""
    try:
        status = path.stat()
    except OSError:
        return os.path.realpath(path)
    return status.st_dev, status.st_ino


def with_companions(clouds: Iterable[Path]) -> list[Path]:
    """With the files that may hold their labels and reference systems."""
    return [
        each
        for path in clouds
        for each in (path, prj_of(path), path.with_suffix(".prj"), path.with_suffix(".labels"))
        + (companions.of_scan(path),) * (path.suffix.lower() == ".bin")
    ]


def prj_of(cloud: Path) -> Path:
    return cloud.with_name(cloud.name + ".prj")


def check(targets: Sequence[Path], inputs: Iterable[Path], overwrite: bool) -> None:
    protected = set(map(identity, inputs))
    for path in targets:
        if identity(path) in protected:
            raise ValueError(
                f"{path} is one of the input files, and writing it would replace the labels, points or weights in it; "
                "choose another output"
            )
        check_replaceable(path)
    if not overwrite and (existing := [path for path in targets if os.path.lexists(path)]):
        more = f", as do {len(existing) - 1} more of the files to be written" * (len(existing) > 1)
        raise ValueError(f"{existing[0]} exists{more}: choose another output, or pass --overwrite")
    for folder in {next(each for each in path.absolute().parents if each.exists()) for path in targets}:
        try:
            tempfile.TemporaryFile(dir=folder).close()
        except OSError as error:
            raise ValueError(f"cannot write into {folder}: {error.strerror}") from error
