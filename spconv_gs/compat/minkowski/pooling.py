"""Pools over windows."""

from typing import Any

from kernel_maps.geometry import PerAxis
from spconv_gs.compat.minkowski.kernels import KernelGenerator, between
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
        if transposed:
            grid, geometry = between(target, source, window, True, True)
            return input._on(target, pool(input._native(), geometry, "sum", inverse=True, onto=grid).features)
        grid, geometry = between(source, target, window, False, True)
        reduction = reduction_of(self.pooling_mode, "LOCAL")
        return input._on(target, pool(input._native(grid), geometry, reduction, onto=target.grid).features)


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
