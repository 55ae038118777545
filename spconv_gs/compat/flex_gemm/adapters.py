"""Tells `optimize` of FlexGEMM's cache, and of the program's own modules that call its convolutions."""

from typing import Any

from torch import Tensor

from spconv_gs._torch import running_modules
from spconv_gs.compat.backbones import BackboneFinder
from spconv_gs.compat.flex_gemm.cache import NeighborCache
from spconv_gs.compat.flex_gemm.ops import spconv
from spconv_gs.compiling import is_compiling
from spconv_gs.inference.adapters import CONVOLUTIONS, RECORDS, TYPES, Adapter


def optimize_backbones() -> None:
    """FlexGEMM has no layers, so the innermost running module counts as one."""
    finder = BackboneFinder(_holds_coords)

    def notice() -> None:
        if not is_compiling() and (running := next(running_modules(), None)) is not None:
            if type(layer := running[0]) not in CONVOLUTIONS:
                CONVOLUTIONS.append(type(layer))
            finder.notice(layer)

    spconv.on_call = spconv.on_call or notice


def _holds_coords(argument: Any) -> bool:
    if isinstance(argument, tuple | list):
        return any(map(_holds_coords, argument))
    if isinstance(argument, Tensor):
        return argument.shape[1:] == (4,) and not argument.is_floating_point()
    return hasattr(argument, "coords")


# TRELLIS.2 keeps its features, coordinates and caches in a class of its own.
RECORDS.append(lambda kind: hasattr(kind, "register_spatial_cache"))
TYPES[NeighborCache] = Adapter(
    lambda cache: (cache.geometry, cache.inputs, cache.outputs), NeighborCache, is_cache=True
)
