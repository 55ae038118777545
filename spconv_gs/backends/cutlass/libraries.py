"""The libraries that csrc/cuda compiles to. Each holds few kernels, so that a model builds only those it needs."""

import ctypes
import functools
import os
import sys
import threading
from collections.abc import Iterable
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Literal, NamedTuple

import torch

from spconv_gs.backends.cutlass import abi, shapes, toolchain
from spconv_gs.backends.cutlass.shapes import Shape
from spconv_gs.backends.jit import build, cache, expected, host

HOPPER = "sm_90a"
# Each nvcc takes up to a gigabyte.
_MOST_JOBS = 16
# What the smallest library takes to build.
_SECONDS = 3
_FLAGS = [
    "-std=c++17",
    "-O3",
    "-DNDEBUG",
    "--expt-relaxed-constexpr",
    "-shared",
    "-Xcompiler=-fPIC,-fvisibility=hidden",
]


# A convolution that is not a forward pass with at most a ReLU.
Variant = Literal["transposed", "any_activation"] | None
_VARIANTS: tuple[Variant, ...] = (None, "transposed", "any_activation")


class Unit(NamedTuple):
    """A source, which defines the function `sg_<source>`, and for Hopper's convolution a tile and a variant."""

    source: str
    shape: Shape | None = None
    variant: Variant = None

    @property
    def size(self) -> float:
        return self.shape.rows * self.shape.columns / 128**2 if self.shape else 2


FAMILIES = {
    "fused": (
        *(Unit("fused_conv", shape, variant) for variant in _VARIANTS for shape in shapes.CONV),
        Unit("fused_wgrad"),
    ),
    "per_offset": (Unit("offset_conv"), Unit("offset_wgrad")),
    "gs_gemm": (Unit("gs_gemm"),),
}
# Every layer announces its libraries, and naming one reads all the sources.
_loaded: set[tuple[Unit, torch.dtype, torch.device]] = set()


def architecture_of(device: torch.device) -> str:
    return architecture_with(*torch.cuda.get_device_capability(device))


def architecture_with(major: int, minor: int) -> str:
    return HOPPER if (major, minor) == (9, 0) else f"sm_{major}{minor}"


def exists(family: str, architecture: str) -> bool:
    return family != "fused" or architecture == HOPPER


def units_of(family: str, dtype: torch.dtype) -> tuple[Unit, ...]:
    if family == "fused" and dtype is torch.float32:
        return tuple(Unit("fused_conv", shape, variant) for variant in _VARIANTS[::2] for shape in shapes.SPLIT_CONV)
    return FAMILIES[family]


def library_of(unit: Unit, dtype: torch.dtype, architecture: str) -> build.Library:
    nvcc, headers, version = toolchain.find()
    element, (source, shape, variant) = str(dtype).removeprefix("torch."), unit
    flags = [*_FLAGS, f"-I{headers}", f"-gencode=arch={architecture.replace('sm', 'compute')},code={architecture}"]
    # The nvcc of NVIDIA's wheels does not look where they keep the runtime.
    flags.append(f"-L{Path(nvcc).parents[1] / 'lib'}")
    defines = {"element": element, **(shape._asdict() if shape else {})}
    defines |= {each: int(each == variant) for each in _VARIANTS if each and source == "fused_conv"}
    flags += [f"-DSG_{name.upper()}={value}" for name, value in defines.items()]
    name = f"{source}-{shape.rows}x{shape.columns}" + f"-{variant}" * bool(variant) if shape else source
    label = f"cutlass-{version}-{architecture}-{element}-{name}"
    return build.Library(label, [build.sources_of("cuda") / f"{source}.cu"], [nvcc], flags)


def built(libraries: Iterable[build.Library]) -> list[Path]:
    libraries = list(libraries)
    if missing := sum(not cache.is_intact(library.path()) for library in libraries):
        _announce(f"{missing} CUTLASS {'library' if missing == 1 else 'libraries'}", cache.cache_folder())
    with ThreadPoolExecutor(min(host.processors(), _MOST_JOBS)) as pool:
        return list(pool.map(build.Library.built, libraries))


def expect(unit: Unit, dtype: torch.dtype, device: torch.device) -> None:
    """Have it built along with the next kernel that a launch waits for."""
    if (unit, dtype, device) not in _loaded and not os.path.exists(path := _library_for(unit, dtype, device).path()):
        expected.add(path, expected.Job(lambda _: _built(unit, dtype, device), _SECONDS + unit.size))


@functools.cache
def library(unit: Unit, dtype: torch.dtype, device: torch.device) -> ctypes.CDLL:
    """Raises a `BuildError` if it cannot be built, or cannot run on the device."""
    if not os.path.exists(_library_for(unit, dtype, device).path()):
        expect(unit, dtype, device)
        expected.compile_all()
    found = build.load(_built(unit, dtype, device))
    if error := abi.function(found, "check")(device.index):
        advice = f"if {toolchain.find().nvcc} is newer than the driver, name another in CUDACXX"
        raise build.BuildError(f"its library cannot start on {device} ({error.decode()}); {advice}")
    _loaded.add((unit, dtype, device))
    return found


def load_family(family: str, dtype: torch.dtype, device: torch.device) -> None:
    built(_library_for(unit, dtype, device) for unit in units_of(family, dtype))
    for unit in units_of(family, dtype):
        library(unit, dtype, device)


def function_of(unit: Unit, dtype: torch.dtype, device: torch.device) -> abi.Function:
    return abi.function(library(unit, dtype, device), unit.source)


def _library_for(unit: Unit, dtype: torch.dtype, device: torch.device) -> build.Library:
    return library_of(unit, dtype, architecture_of(device))


def _built(unit: Unit, dtype: torch.dtype, device: torch.device) -> Path:
    if not cache.is_intact((wanted := _library_for(unit, dtype, device)).path()):
        with _announcing:
            _announce_once("the CUTLASS libraries that this model needs", cache.cache_folder())
    return wanted.built()


def _announce(what: str, folder: Path) -> None:
    toolchain.check_nvcc()
    print(f"spconv_gs is building {what} into {folder}, once", file=sys.stderr, flush=True)


_announce_once, _announcing = functools.cache(_announce), threading.Lock()
