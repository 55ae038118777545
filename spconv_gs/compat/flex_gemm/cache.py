"""What a program keeps between FlexGEMM's calls on the same voxels."""

from typing import Any, NoReturn

from torch import Tensor

from kernel_maps.geometry import Geometry
from spconv_gs.compat.spconv.pytorch.voxels import Voxels, new_voxels


class NeighborCache:
    """Holds the grids, and so their maps. Given other coordinates, or edited ones, it moves on to those."""

    __slots__ = ("geometry", "inputs", "outputs")

    def __init__(self, geometry: Geometry, inputs: Voxels | None = None, outputs: Voxels | None = None) -> None:
        self.geometry, self.inputs, self.outputs = geometry, inputs, outputs

    def __getitem__(self, key: str) -> NoReturn:
        raise KeyError(f"spconv_gs does not provide a neighbor cache's {key!r}. The nearest is kernel_maps.build")

    def __reduce__(self) -> tuple[Any, ...]:
        return NeighborCache, (self.geometry,)


def cache_for(given: NeighborCache | None, geometry: Geometry) -> NeighborCache:
    if given is None:
        return NeighborCache(geometry)
    if type(given) is not NeighborCache:
        raise TypeError(f"neighbor_cache must be None or come from an earlier call, got {type(given).__name__}")
    if given.geometry != geometry:
        raise ValueError(
            f"this neighbor_cache was made by a {given.geometry.kind} convolution with {given.geometry}, "
            f"and the call is a {geometry.kind} one with {geometry}: keep a cache for each"
        )
    return given


def voxels_at(coords: Tensor, known: Voxels | None = None) -> Voxels:
    if known is not None and known.holds(coords):
        return known
    if not isinstance(coords, Tensor) or coords.ndim != 2 or coords.shape[1] != 4:
        raise ValueError(f"coords must be a tensor [rows, 4], the sample first, got {getattr(coords, 'shape', coords)}")
    return new_voxels(coords)


def bounds_of(shape: Any) -> tuple[list[int], int]:
    """The grid's shape and the batch size."""
    if len(shape) != 5:
        raise ValueError(f"shape must be [samples, channels, W, H, D], got {list(shape)}")
    batch_size, _, *sizes = shape
    return sizes, batch_size
