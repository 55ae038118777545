"""FlexGEMM's convolutions. Of its switches, only `SERIALIZATION_MODE` could change a result."""

import functools
from collections.abc import Callable
from typing import Any

from torch import Tensor
from torch.compiler import is_dynamo_compiling

from kernel_maps.geometry import Geometry, PerAxis, Shape, per_axis
from spconv_gs.compat.flex_gemm.cache import NeighborCache, bounds_of, cache_for, voxels_at
from spconv_gs.compat.spconv.pytorch.pairs import output_grid
from spconv_gs.compiling import is_compiling
from spconv_gs.functional.conv import conv
from spconv_gs.grid import Grid

__all__ = [
    "Algorithm",
    "SerializationMode",
    "SparseConv3dNeighborCache",
    "SparseConv3dOutCoordAlgorithm",
    "SubMConv3dNeighborCache",
    "set_algorithm",
    "set_hashmap_ratio",
    "sparse_conv3d",
    "sparse_submanifold_conv3d",
]


class Algorithm:
    EXPLICIT_GEMM = "explicit_gemm"
    IMPLICIT_GEMM = "implicit_gemm"
    IMPLICIT_GEMM_SPLITK = "implicit_gemm_splitk"
    MASKED_IMPLICIT_GEMM = "masked_implicit_gemm"
    MASKED_IMPLICIT_GEMM_SPLITK = "masked_implicit_gemm_splitk"


class SerializationMode:
    BXYZ, Z_ORDER, HILBERT = range(3)


class SparseConv3dOutCoordAlgorithm:
    HASHMAP, EXPAND_UNIQUE = range(2)


ALGORITHM = Algorithm.MASKED_IMPLICIT_GEMM_SPLITK
HASHMAP_RATIO = 2.0
OUT_COORD_HASHMAP_RATIO = 1.1
OUT_COORD_ALGO = SparseConv3dOutCoordAlgorithm.HASHMAP
SERIALIZATION_MODE = SerializationMode.BXYZ
SubMConv3dNeighborCache = SparseConv3dNeighborCache = NeighborCache

_ALGORITHMS = tuple(value for name, value in vars(Algorithm).items() if name.isupper())
# Each convolution calls it under --optimize.
on_call: Callable[[], None] | None = None


def set_algorithm(algorithm: str) -> None:
    global ALGORITHM
    if algorithm not in _ALGORITHMS:
        raise ValueError(f"algorithm must be one of {', '.join(_ALGORITHMS)}, got {algorithm!r}")
    ALGORITHM = algorithm


def set_hashmap_ratio(ratio: float) -> None:
    global HASHMAP_RATIO
    HASHMAP_RATIO = ratio


def sparse_submanifold_conv3d(
    feats: Tensor,
    coords: Tensor,
    shape: Any,
    weight: Tensor,
    bias: Tensor | None = None,
    neighbor_cache: NeighborCache | None = None,
    dilation: PerAxis = (1, 1, 1),
) -> tuple[Tensor, NeighborCache]:
    """`shape` is [samples, channels, W, H, D], and `weight` [out, *kernel, in]."""
    if type(dilation) is not tuple:
        dilation = per_axis("dilation", dilation, 3, 1)
    geometry = (_submanifold if is_dynamo_compiling() else _known_submanifold)(weight.shape, dilation)
    cache, grid = _inputs(coords, shape, neighbor_cache, geometry)
    return conv(feats, grid, weight, bias, geometry, 1)[0], cache


def sparse_conv3d(
    feats: Tensor,
    coords: Tensor,
    shape: Any,
    weight: Tensor,
    bias: Tensor | None = None,
    neighbor_cache: NeighborCache | None = None,
    out_coords: Tensor | None = None,
    stride: PerAxis = (1, 1, 1),
    padding: PerAxis = (0, 0, 0),
    dilation: PerAxis = (1, 1, 1),
) -> tuple[Tensor, Tensor, NeighborCache]:
    """Without `out_coords`, the outputs lie wherever a window holds an input, in ascending order."""
    geometry = Geometry.of("regular", 3, _kernel_size(weight.shape), stride, padding, dilation)
    cache, grid = _inputs(coords, shape, neighbor_cache, geometry)
    if out_coords is None:
        out_coords = _ascending(output_grid(grid, geometry))
    cache.outputs = voxels_at(out_coords, cache.outputs)
    outputs = cache.outputs.grid(geometry.output_shape(grid.shape, not is_compiling()), grid.batch_size)
    return conv(feats, grid, weight, bias, geometry, 1, onto=outputs)[0], out_coords, cache


def _inputs(coords: Tensor, shape: Any, given: NeighborCache | None, geometry: Geometry) -> tuple[NeighborCache, Grid]:
    if on_call is not None:
        on_call()
    cache = cache_for(given, geometry)
    cache.inputs = voxels_at(coords, cache.inputs)
    return cache, cache.inputs.grid(*bounds_of(shape))


def _kernel_size(weight_shape: Shape) -> Shape:
    if len(weight_shape) != 5:
        raise ValueError(f"weight must be [out, Kw, Kh, Kd, in], got shape {tuple(weight_shape)}")
    return tuple(weight_shape[1:4])


def _submanifold(weight_shape: Shape, dilation: Shape) -> Geometry:
    geometry = Geometry.of("submanifold", 3, _kernel_size(weight_shape), dilation=dilation)
    if geometry.offsets % 2 == 0:
        raise ValueError(f"FlexGEMM's submanifold kernels have odd sizes, got {geometry.size}")
    return geometry


_known_submanifold = functools.cache(_submanifold)


def _ascending(grid: Grid) -> Tensor:
    if SERIALIZATION_MODE != SerializationMode.BXYZ:
        raise ValueError("outputs come in the order of SerializationMode.BXYZ alone: pass out_coords for another")
    coords = grid.coords
    keys = coords[:, 0].long()
    for axis, size in enumerate(grid.shape or (), 1):
        keys = keys * size + coords[:, axis]
    return coords[keys.argsort()]
