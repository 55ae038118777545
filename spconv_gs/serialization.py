"""The one name of ours that a pickle holds: `rebuild`, called on tensors and plain values, as `weights_only` allows."""

from collections.abc import Callable
from typing import Any

import torch

from kernel_maps.geometry import Geometry
from spconv_gs.custom_ops.cache import decode

VERSION = 1

# For each kind of object, what makes one from its parts. Stored files fix these names and arguments.
READERS: dict[str, Callable[..., Any]] = {}


def rebuild(version: int, kind: str, *parts: Any) -> Any:
    if version != VERSION:
        raise ValueError(
            f"this file holds a {kind} in format {version}, and this spconv_gs reads format {VERSION}: upgrade it"
        )
    if kind not in READERS:
        raise ValueError(f"this file holds a {kind}, which this spconv_gs does not have: upgrade it")
    return READERS[kind](*parts)


def reduced(kind: str, *parts: Any) -> tuple[Any, ...]:
    """What `__reduce__` returns."""
    return rebuild, (VERSION, kind, *parts)


def stored_geometry(numbers: list[int]) -> Geometry:
    """Checked, as kernels will trust it. spconv's transposed layers may have any output padding."""
    geometry = decode(tuple(numbers))
    Geometry.of(geometry.kind, len(geometry.size), *geometry[1:5], floor=geometry.floor)
    return geometry


torch.serialization.add_safe_globals([rebuild])
