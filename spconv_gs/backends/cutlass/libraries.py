"""The libraries that csrc/cuda compiles to. Each holds few kernels, so that a family of them builds in parallel."""

import ctypes
import functools
import sys
from collections.abc import Iterable
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import NamedTuple

import torch

from spconv_gs.backends.cutlass import abi, shapes, toolchain
from spconv_gs.backends.cutlass.shapes import Shape
from spconv_gs.backends.jit import build, cache, host

HOPPER = "sm_90a"
# Each nvcc takes up to a gigabyte.
_MOST_JOBS = 16
_FLAGS = [
    "-std=c++17",
    "-O3",
    "-DNDEBUG",
    "--expt-relaxed-constexpr",
    "-shared",
    "-Xcompiler=-fPIC,-fvisibility=hidden",
]


class Unit(NamedTuple):
    """A source, which defines the function `sg_<source>`, and for Hopper's kernels a tile."""

    source: str
    shape: Shape | None = None


FAMILIES = {
    "fused": (
        *(Unit("fused_conv", shape) for shape in shapes.CONV),
        *(Unit("fused_wgrad", shape) for shape in shapes.WGRAD),
    ),
    "per_offset": (Unit("offset_conv"), Unit("offset_wgrad")),
    "gs_gemm": (Unit("gs_gemm"),),
}


def architecture_of(device: torch.device) -> str:
    return architecture_with(*torch.cuda.get_device_capability(device))


def architecture_with(major: int, minor: int) -> str:
    return HOPPER if (major, minor) == (9, 0) else f"sm_{major}{minor}"


def exists(family: str, architecture: str) -> bool:
    return family != "fused" or architecture == HOPPER


def units_of(family: str, dtype: torch.dtype) -> tuple[Unit, ...]:
    if family == "fused" and dtype is torch.float32:
        return tuple(Unit("fused_conv", shape) for shape in shapes.SPLIT_CONV)
    return FAMILIES[family]


def library_of(unit: Unit, dtype: torch.dtype, architecture: str) -> build.Library:
    nvcc, headers, version = toolchain.find()
    element, (source, shape) = str(dtype).removeprefix("torch."), unit
    flags = [*_FLAGS, f"-I{headers}", f"-gencode=arch={architecture.replace('sm', 'compute')},code={architecture}"]
    # The nvcc of NVIDIA's wheels does not look where they keep the runtime.
    flags.append(f"-L{Path(nvcc).parents[1] / 'lib'}")
    defines = {"element": element, **(shape._asdict() if shape else {})}
    flags += [f"-DSG_{name.upper()}={value}" for name, value in defines.items()]
    name = f"{source}-{shape.rows}x{shape.columns}" if shape else source
    label = f"cutlass-{version}-{architecture}-{element}-{name}"
    return build.Library(label, [build.sources_of("cuda") / f"{source}.cu"], [nvcc], flags)


def built(libraries: Iterable[build.Library]) -> list[Path]:
    libraries = list(libraries)
    if missing := sum(not cache.is_intact(library.path()) for library in libraries):
        toolchain.check_nvcc()
        count = f"{missing} CUTLASS {'library' if missing == 1 else 'libraries'}"
        print(f"spconv_gs is building {count} into {cache.cache_folder()}, once", file=sys.stderr, flush=True)
    with ThreadPoolExecutor(min(host.processors(), _MOST_JOBS)) as pool:
        return list(pool.map(build.Library.built, libraries))


@functools.cache
def loaded(family: str, dtype: torch.dtype, device: torch.device) -> dict[Unit, ctypes.CDLL]:
    """Raises a `BuildError` if the family cannot be built, or cannot run on the device."""
    units, architecture = units_of(family, dtype), architecture_of(device)
    paths = built(library_of(unit, dtype, architecture) for unit in units)
    found = {unit: build.load(path) for unit, path in zip(units, paths, strict=True)}
    if error := abi.function(found[units[0]], "check")(device.index):
        advice = f"if {toolchain.find().nvcc} is newer than the driver, name another in CUDACXX"
        raise build.BuildError(f"its library cannot start on {device} ({error.decode()}); {advice}")
    return found


def function_of(unit: Unit, dtype: torch.dtype, device: torch.device) -> abi.Function:
    family = next(family for family in FAMILIES if unit in units_of(family, dtype))
    return abi.function(loaded(family, dtype, device)[unit], unit.source)
