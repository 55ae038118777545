"""Compiles the sources in csrc on first use, into a cache that several processes and machines may share."""

import ctypes
import functools
import hashlib
import os
import platform
import shlex
import shutil
import subprocess
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

from spconv_gs.backends.jit.cache import VARIABLE, UnsafeFolder, cache_folder, made_once

_SOURCE_SUFFIXES = (".cpp", ".cu", ".cuh", ".h")


class BuildError(RuntimeError):
    pass


def sources_of(name: str) -> Path:
    """A wheel holds them inside the package, and a checkout beside it."""
    package = Path(__file__).parents[2]
    return next((root for root in (package, package.parent) if (root / "csrc").is_dir()), package) / "csrc" / name


def code_in(folder: Path) -> list[Path]:
    return sorted(path for path in folder.iterdir() if path.suffix in _SOURCE_SUFFIXES)


def cxx_command() -> list[str]:
    if named := os.environ.get("CXX"):
        command = shlex.split(named)
        if not command or not shutil.which(command[0]):
            raise BuildError(f"CXX names {named!r}, which was not found: install it, or unset CXX")
        return command
    for name in ("c++", "g++", "clang++"):
        if shutil.which(name):
            return [name]
    raise BuildError("it needs a C++17 compiler: install g++ or clang++, or name one in CXX")


class Library(NamedTuple):
    """The flags must name the instruction set outright, as only they tell one machine's build from another's."""

    label: str
    # Every source and header beside these counts toward the build's identity.
    sources: Sequence[Path]
    compiler: Sequence[str]
    flags: Sequence[str]

    def path(self) -> Path:
        identity = [version_of(*self.compiler), *self.compiler, *self.flags, platform.machine(), *platform.libc_ver()]
        digest = hashlib.sha256("\0".join(identity).encode())
        for source in code_in(self.sources[0].parent):
            digest.update(source.name.encode() + source.read_bytes())
        return cache_folder() / f"{self.label}-{digest.hexdigest()[:20]}.so"

    def built(self) -> Path:
        path, command = self.path(), [*self.compiler, *self.flags, *map(str, self.sources)]
        try:
            return made_once(path, lambda output: _run([*command, "-o", str(output)]))
        except UnsafeFolder as refusal:
            raise BuildError(f"{refusal}, or name another in {VARIABLE}") from None
        except OSError as error:
            damage = f"{path.name} is damaged, and " * os.path.exists(path)
            reason = f"{damage}the cache {path.parent} cannot be written ({error}): name another in {VARIABLE}"
            raise BuildError(reason) from error


def load(path: Path) -> ctypes.CDLL:
    try:
        return ctypes.CDLL(str(path))
    except OSError as error:
        raise BuildError(f"its library cannot be loaded ({error}): delete it to build it again") from error


def library(label: str, folder: Path, compiler: Sequence[str], flags: Sequence[str]) -> ctypes.CDLL:
    """From all C++ sources in a folder."""
    return load(Library(label, sorted(folder.glob("*.cpp")), compiler, flags).built())


@functools.cache
def version_of(*compiler: str) -> str:
    return _run([*compiler, "--version"])


def _run(command: list[str]) -> str:
    try:
        result = subprocess.run(command, capture_output=True, text=True, errors="replace", check=False)
    except OSError as error:
        raise BuildError(f"{command[0]} cannot be run ({error})") from error
    if result.returncode:
        raise BuildError(f"{command[0]} failed: {result.stderr.strip()[-1500:]}")
    return result.stdout
