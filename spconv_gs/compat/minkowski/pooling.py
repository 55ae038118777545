"""Pools over windows."""

from typing import Any

from torch import Tensor

from kernel_maps.geometry import MAX_OFFSETS, PerAxis
from spconv_gs.compat.minkowski.coordinates import Voxels
from spconv_gs.compat.minkowski.kernels import KernelGenerator, Window, between
from spconv_gs.compat.minkowski.large_pools import large_pool, large_unpool
from spconv_gs.compat.minkowski.modes import PoolingMode
from spconv_gs.compat.minkowski.tensor import SparseTensor, check_tensor
from spconv_gs.compat.minkowski.windowed import Onto, Windowed
from spconv_gs.functional.pool import Reduction, pool

_REDUCTIONS: dict[str, Reduction] = {"SUM": "sum", "AVG": "mean", "MAX": "max"}


def reduction_of(mode: PoolingMode, scope: str) -> Reduction:
    given, reduction, *_ = PoolingMode(mode).name.split("_")
    if given != scope:
        raise ValueError(f"this pool needs a {scope} PoolingMode, got {PoolingMode(mode).name}")
    return _REDUCTIONS[reduction]


class MinkowskiPoolingBase(Windowed):
    def __init__(
        self,
        kernel_size: PerAxis,
        stride: PerAxis = 1,
        dilation: PerAxis = 1,
        kernel_generator: KernelGenerator | None = None,
        is_transpose: bool = False,
        pooling_mode: PoolingMode = PoolingMode.LOCAL_AVG_POOLING,
        dimension: int | None = None,
    ) -> None:
        super().__init__((kernel_size, stride, dilation), kernel_generator, is_transpose, dimension)
        self.pooling_mode = pooling_mode

    def forward(self, input: SparseTensor, coordinates: Onto = None) -> SparseTensor:
        check_tensor(input, self)
        window, source, transposed = self.kernel_generator.window(), input._sites, self.is_transpose
        target = self._outputs(input, window, coordinates, transposed and self.kernel_generator.expand_coordinates, 1)
        if not (any(source.stride) and any(target.stride)):
            raise ValueError("a local pool needs a tensor stride, and that of a global pool's result is 0")
        if transposed:
            return input._on(target, _unpooled(input, target, window))
        return input._on(target, _pooled(input, target, window, reduction_of(self.pooling_mode, "LOCAL")))


def _pooled(x: SparseTensor, coarse: Voxels, window: Window, reduction: Reduction) -> Tensor:
    if window.offsets > MAX_OFFSETS:
        return large_pool(x._F, x._sites, coarse, window, reduction)
    grid, geometry = between(x._sites, coarse, window, False, True)
    return pool(x._native(grid), geometry, reduction, onto=coarse.grid).features


def _unpooled(x: SparseTensor, fine: Voxels, window: Window) -> Tensor:
    if window.offsets > MAX_OFFSETS:
        return large_unpool(x._F, fine, x._sites, window)
    grid, geometry = between(fine, x._sites, window, True, True)
    return pool(x._native(), geometry, "sum", inverse=True, onto=grid).features


class _Local(MinkowskiPoolingBase):
    _MODE: PoolingMode

    def __init__(
        self,
        kernel_size: PerAxis = -1,
        stride: PerAxis = 1,
        dilation: PerAxis = 1,
        kernel_generator: KernelGenerator | None = None,
        dimension: int | None = None,
    ) -> None:
        super().__init__(kernel_size, stride, dilation, kernel_generator, False, self._MODE, dimension)


class MinkowskiAvgPooling(_Local):
    """The mean over the voxels that exist."""

    _MODE = PoolingMode.LOCAL_AVG_POOLING


class MinkowskiSumPooling(_Local):
    _MODE = PoolingMode.LOCAL_SUM_POOLING


class MinkowskiMaxPooling(_Local):
    _MODE = PoolingMode.LOCAL_MAX_POOLING


class MinkowskiPoolingTranspose(MinkowskiPoolingBase):
    """Each finer voxel gets the sum over the windows that hold it."""

    def __init__(
        self,
        kernel_size: PerAxis,
        stride: PerAxis,
        dilation: PerAxis = 1,
        kernel_generator: KernelGenerator | None = None,
        expand_coordinates: bool = False,
        dimension: Any = None,
    ) -> None:
        super().__init__(kernel_size, stride, dilation, kernel_generator, True, dimension=dimension)
        if kernel_generator is None:
            self.kernel_generator.expand_coordinates = expand_coordinates
