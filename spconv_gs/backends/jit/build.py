"""Compiles the sources in csrc on first use, into a cache that several processes and machines may share."""

import ctypes
import hashlib
import os
import platform
import shutil
import subprocess
import sys
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

from spconv_gs.backends.jit import host
from spconv_gs.backends.jit.cache import VARIABLE, UnsafeFolder, cache_folder, made_once

_SOURCE_SUFFIXES = (".cpp", ".cu", ".cuh", ".h")


class BuildError(RuntimeError):
    pass


class CompilerError(BuildError):
    """The compiler did not start, or refused the sources."""


def sources_of(name: str) -> Path:
    """A wheel holds them inside the package, and a checkout beside it."""
    package = Path(__file__).parents[2]
    return next((root for root in (package, package.parent) if (root / "csrc").is_dir()), package) / "csrc" / name


def code_in(folder: Path) -> list[Path]:
    return sorted(path for path in folder.iterdir() if path.suffix in _SOURCE_SUFFIXES)


def cxx_command() -> list[str]:
    if named := os.environ.get("CXX"):
        command = [named] if shutil.which(named) else host.words_of(named)
        if not command or not shutil.which(command[0]):
            raise BuildError(f"CXX names {named!r}, which was not found: install it, or unset CXX")
        if Path(command[0]).stem.lower() in ("cl", "clang-cl"):
            raise BuildError(
                f"CXX names {named!r}, which does not take GCC's options: name g++ or clang++, or unset CXX"
            )
        return command
    if found := host.compiler():
        return found
    raise BuildError(f"it needs a C++17 compiler: {host.HOW_TO_GET_A_COMPILER}")


class Library(NamedTuple):
    """The flags must name the instruction set outright, as only they tell one machine's build from another's."""

    label: str
    # Every source and header beside these counts toward the build's identity.
    sources: Sequence[Path]
    compiler: Sequence[str]
    flags: Sequence[str]

    def path(self) -> Path:
        """It runs no compiler, not even for its version. The size of its program tells releases apart."""
        sizes = [os.path.getsize(program) for word in self.compiler if (program := shutil.which(word))]
        system = sys.platform, platform.machine(), platform.libc_ver()
        digest = hashlib.sha256(repr((*self.compiler, sizes, *self.flags, system)).encode())
        for source in code_in(self.sources[0].parent):
            digest.update(source.name.encode() + source.read_bytes())
        return cache_folder() / f"{self.label}-{digest.hexdigest()[:20]}{host.LIBRARY_SUFFIX}"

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


def version_of(compiler: str) -> str:
    return _run([compiler, "--version"])


def _run(command: list[str]) -> str:
    try:
        result = subprocess.run(command, capture_output=True, text=True, errors="replace", check=False)
    except OSError as error:
        raise CompilerError(f"{command[0]} cannot be run ({error})") from error
    if result.returncode:
        raise CompilerError(f"{command[0]} failed: {result.stderr.strip()[-1500:]}")
    return result.stdout
