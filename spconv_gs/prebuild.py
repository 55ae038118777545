"""Fills the build cache ahead of time. It needs no GPU."""

import re
from collections.abc import Sequence
from pathlib import Path

import torch

from spconv_gs.backends.cutlass import libraries
from spconv_gs.backends.jit.build import BuildError


def architectures_here() -> list[str]:
    """Without an NVIDIA GPU, Hopper's, as only there do layers choose CUTLASS by default."""
    count = torch.cuda.device_count() if torch.cuda.is_available() and torch.version.hip is None else 0
    found = {libraries.architecture_of(torch.device("cuda", index)) for index in range(count)}
    return sorted(found) or [libraries.HOPPER]


def build(architectures: Sequence[str], dtypes: Sequence[torch.dtype]) -> list[Path]:
    return libraries.built(
        libraries.library_of(unit, dtype, architecture)
        for architecture in dict.fromkeys(map(_normalised, architectures))
        for dtype in dict.fromkeys(dtypes)
        for family in libraries.FAMILIES
        if libraries.exists(family, architecture)
        for unit in libraries.units_of(family, dtype)
    )


def _normalised(name: str) -> str:
    match = re.fullmatch(r"(?:sm_)?(\d+)\.?(\d)a?", name)
    if not match or int(match[1]) < 8:
        raise BuildError(f"{name!r} names no architecture from sm_80 on; write it as sm_90 or 9.0")
    return libraries.architecture_with(int(match[1]), int(match[2]))
