"""Finds nvcc and CUTLASS's headers."""

import importlib.util
import os
import re
import shutil
from pathlib import Path
from typing import NamedTuple

from packaging.version import Version

from spconv_gs.backends.jit import host
from spconv_gs.backends.jit.build import BuildError, version_of

_LEAST_NVCC = Version("12.3")
_LEAST_CUTLASS = Version("4.2")


class Toolchain(NamedTuple):
    nvcc: str
    headers: Path
    cutlass_version: str


def is_wanted() -> bool:
    """Whether the extra is installed. Only then is it a fault that nothing can be built."""
    return bool(_folders_of("cutlass_library"))


def find() -> Toolchain:
    if host.WINDOWS:
        raise BuildError("it builds on Linux alone: uninstall nvidia-cutlass")
    headers = _headers()
    numbers = re.findall(r"#define CUTLASS_(?:MAJOR|MINOR|PATCH) (\d+)", (headers / "cutlass/version.h").read_text())
    if Version(version := ".".join(numbers)) < _LEAST_CUTLASS:
        raise BuildError(f"it needs CUTLASS {_LEAST_CUTLASS} or later, and {headers} holds {version}")
    return Toolchain(_nvcc(), headers, version)


def check_nvcc() -> None:
    """It runs nvcc, so it is only for when something must be built."""
    release = re.search(r"release (\d+\.\d+)", version_of(nvcc := _nvcc()))
    if not release or Version(release[1]) < _LEAST_NVCC:
        raise BuildError(f"it needs nvcc {_LEAST_NVCC} or later, and {nvcc} is not: name another in CUDACXX")


def _headers() -> Path:
    for folder in _folders_of("cutlass_library"):
        if (folder / "source/include/cutlass/version.h").exists():
            return folder / "source/include"
    raise BuildError("it needs CUTLASS's headers: install the extra `cutlass`")


def _nvcc() -> str:
    if named := os.environ.get("CUDACXX"):
        if not (found := shutil.which(named)):
            raise BuildError(f"CUDACXX names {named!r}, which was not found: install it, or unset CUDACXX")
        return os.path.abspath(found)
    homes = [home for name in ("CUDA_HOME", "CUDA_PATH") if (home := os.environ.get(name))]
    wheels = [str(path) for folder in _folders_of("nvidia") for path in sorted(folder.glob("cu*/bin/nvcc"))]
    for candidate in [*(f"{home}/bin/nvcc" for home in homes), "nvcc", "/usr/local/cuda/bin/nvcc", *wheels]:
        if found := shutil.which(candidate):
            return found
    raise BuildError("it needs nvcc: install the CUDA toolkit, or name its nvcc in CUDACXX")


def _folders_of(package: str) -> list[Path]:
    """Without importing it."""
    spec = importlib.util.find_spec(package)
    return [Path(folder) for folder in (spec and spec.submodule_search_locations) or ()]
