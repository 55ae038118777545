"""Building a batch's maps before the network asks for them."""

from typing import Any, TypeVar

from spconv_gs import backends

Sparse = TypeVar("Sparse")


def build_maps(x: Sparse, like: Any) -> Sparse:
    """Build for `x`, on the current stream, the maps that were used on `like`, an earlier input. Returns `x`.

    Layers on another stream wait for them by themselves. Either tensor may be native or spconv's kind.
    """
    for tensor in (x, like):
        if not hasattr(tensor, "_native"):
            raise TypeError(f"build_maps takes sparse tensors, got {type(tensor).__name__}")
    new, old = x._native(), like._native()  # type: ignore[attr-defined]
    new._grid.check_alike(old._grid, "build_maps")
    new._grid.level.build_like(old._grid.level, backends.choose(new.device, new.dtype))
    return x
