"""Pooling layers."""

from typing import ClassVar

from torch import Tensor, nn

from kernel_maps.geometry import Geometry, PerAxis
from spconv_gs.functional.pool import Reduction, global_pool, pool, unpool
from spconv_gs.tensor import SparseTensor


class _Windowed(nn.Module):
    _ndim: ClassVar[int]

    def __init__(
        self,
        kernel_size: PerAxis,
        stride: PerAxis | None = None,
        padding: PerAxis = 0,
        dilation: PerAxis = 1,
        *,
        floor: bool = False,
    ) -> None:
        super().__init__()
        stride = kernel_size if stride is None else stride
        self._geometry = Geometry.of("regular", self._ndim, kernel_size, stride, padding, dilation, floor=floor)
        self.kernel_size, self.stride, self.padding, self.dilation = self._geometry[1:5]

    def extra_repr(self) -> str:
        return str(self._geometry)


class _Pool(_Windowed):
    """Reduces the occupied sites of each window, with the outputs of `Conv`. Empty sites do not count as zeros."""

    _reduction: ClassVar[Reduction]

    def forward(self, x: SparseTensor) -> SparseTensor:
        return pool(x, self._geometry, self._reduction)


class _Unpool(_Windowed):
    """Undoes the latest regular convolution or pool: each fine voxel gets the mean of the windows that held it."""

    def forward(self, x: SparseTensor) -> SparseTensor:
        return unpool(x, self._geometry)


class _GlobalPool(nn.Module):
    """A dense [batch, channels] over the rows of each sample. An empty sample gives zeros."""

    _reduction: ClassVar[Reduction]

    def forward(self, x: SparseTensor) -> Tensor:
        return global_pool(x, self._reduction)


class GlobalMaxPool(_GlobalPool):
    _reduction = "max"


class MaxPool1d(_Pool):
    _ndim, _reduction = 1, "max"


class MaxPool2d(_Pool):
    _ndim, _reduction = 2, "max"


class MaxPool3d(_Pool):
    _ndim, _reduction = 3, "max"


class MaxPool4d(_Pool):
    _ndim, _reduction = 4, "max"


class GlobalAvgPool(_GlobalPool):
    _reduction = "mean"


class AvgPool1d(_Pool):
    _ndim, _reduction = 1, "mean"


class AvgPool2d(_Pool):
    _ndim, _reduction = 2, "mean"


class AvgPool3d(_Pool):
    _ndim, _reduction = 3, "mean"


class AvgPool4d(_Pool):
    _ndim, _reduction = 4, "mean"


class GlobalSumPool(_GlobalPool):
    _reduction = "sum"


class SumPool1d(_Pool):
    _ndim, _reduction = 1, "sum"


class SumPool2d(_Pool):
    _ndim, _reduction = 2, "sum"


class SumPool3d(_Pool):
    _ndim, _reduction = 3, "sum"


class SumPool4d(_Pool):
    _ndim, _reduction = 4, "sum"


class Unpool1d(_Unpool):
    _ndim = 1


class Unpool2d(_Unpool):
    _ndim = 2


class Unpool3d(_Unpool):
    _ndim = 3


class Unpool4d(_Unpool):
    _ndim = 4
