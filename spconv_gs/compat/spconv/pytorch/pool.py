"""spconv's pools."""

from typing import ClassVar

import torch
from torch import Tensor

from kernel_maps.geometry import PerAxis
from spconv_gs.compat.spconv.core import ConvAlgo
from spconv_gs.compat.spconv.pytorch.core import SparseConvTensor, check_tensor
from spconv_gs.compat.spconv.pytorch.modules import SparseModule
from spconv_gs.compat.spconv.pytorch.windowed import WindowedModule
from spconv_gs.functional.pool import global_pool, pool


class _Pool(WindowedModule):
    def __init__(
        self,
        ndim: int,
        kernel_size: PerAxis = 3,
        stride: PerAxis | None = 1,
        padding: PerAxis = 0,
        dilation: PerAxis = 1,
        indice_key: str | None = None,
        subm: bool = False,
        algo: ConvAlgo | None = None,
        record_voxel_count: bool = False,
        name: str | None = None,
    ) -> None:
        window = (kernel_size, kernel_size if stride is None else stride, padding, dilation)
        super().__init__(ndim, window, indice_key, algo, record_voxel_count and not subm, name)
        self.subm = subm
        self._place_window()

    def extra_repr(self) -> str:
        return f"{self._geometry}, indice_key={self.indice_key!r}"


class _OfFixedAxes(_Pool):
    _ndim: ClassVar[int]

    def __init__(
        self,
        kernel_size: PerAxis,
        stride: PerAxis | None = None,
        padding: PerAxis = 0,
        dilation: PerAxis = 1,
        indice_key: str | None = None,
        algo: ConvAlgo | None = None,
        record_voxel_count: bool = False,
        name: str | None = None,
        *,
        subm: bool = False,
    ) -> None:
        window = (kernel_size, stride, padding, dilation)
        super().__init__(self._ndim, *window, indice_key, subm, algo, record_voxel_count, name)


class SparseMaxPool(_Pool):
    """Never below zero, and each tie takes the whole gradient: checkpoints were trained this way."""

    def forward(self, input: SparseConvTensor) -> SparseConvTensor:
        check_tensor(input, self)
        x = input._native()
        y = pool(x, self._geometry, "max", every_tie=True)
        # Since torch 2.14, `clamp` gives no gradient to a value at its bound. It is one kernel, and `export` knows it.
        floored = y.features.masked_fill(y.features < 0, 0) if torch.is_grad_enabled() else y.features.clamp(min=0)
        return self._output(input, x._grid, floored, y._grid)


class SparseAvgPool(_Pool):
    def forward(self, input: SparseConvTensor) -> SparseConvTensor:
        check_tensor(input, self)
        x = input._native()
        y = pool(x, self._geometry, "mean")
        return self._output(input, x._grid, y.features, y._grid)


class SparseGlobalMaxPool(SparseModule):
    def forward(self, input: SparseConvTensor) -> Tensor:
        check_tensor(input, self)
        return global_pool(input._native(), "max")


class SparseGlobalAvgPool(SparseModule):
    def forward(self, input: SparseConvTensor) -> Tensor:
        check_tensor(input, self)
        return global_pool(input._native(), "mean")


class SparseMaxPool1d(_OfFixedAxes, SparseMaxPool):
    _ndim = 1


class SparseMaxPool2d(_OfFixedAxes, SparseMaxPool):
    _ndim = 2


class SparseMaxPool3d(_OfFixedAxes, SparseMaxPool):
    _ndim = 3


class SparseMaxPool4d(_OfFixedAxes, SparseMaxPool):
    _ndim = 4


class SparseAvgPool1d(_OfFixedAxes, SparseAvgPool):
    _ndim = 1


class SparseAvgPool2d(_OfFixedAxes, SparseAvgPool):
    _ndim = 2


class SparseAvgPool3d(_OfFixedAxes, SparseAvgPool):
    _ndim = 3


class SparseAvgPool4d(_OfFixedAxes, SparseAvgPool):
    _ndim = 4
