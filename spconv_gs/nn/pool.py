"""Pooling layers."""

from typing import Any, ClassVar, Literal

from torch import Tensor, nn

from kernel_maps.geometry import PerAxis, per_axis
from kernel_maps.segments import accumulator_dtype
from spconv_gs.functional.pool import Reduction, global_pool, pool
from spconv_gs.nn.window import Windowed, check_flags, geometry_of
from spconv_gs.tensor import SparseTensor, check_sparse, voxels_of


class _Windowed(Windowed):
    _ndim: ClassVar[int]

    def __init__(
        self,
        kernel_size: PerAxis,
        stride: PerAxis | None = None,
        padding: PerAxis = 0,
        dilation: PerAxis = 1,
        *,
        ceil_mode: bool = False,
        floor: bool = False,
    ) -> None:
        super().__init__()
        window = (kernel_size, kernel_size if stride is None else stride, padding, dilation)
        self._geometry = geometry_of("regular", self._ndim, *window, floor=floor, ceil_mode=ceil_mode)

    def extra_repr(self) -> str:
        return str(self._geometry)


class _Pool(_Windowed):
    """Reduces the occupied sites of each window, with the outputs of `Conv`. Empty sites do not count as zeros."""

    _reduction: ClassVar[Reduction]

    def forward(self, x: SparseTensor, onto: SparseTensor | Tensor | None = None) -> SparseTensor:
        """`onto` chooses the outputs, as for `Conv`. A window that holds no voxel gives zeros."""
        return pool(x, self._geometry, self._reduction, onto=voxels_of(onto))


class _MaxPool(_Pool):
    _reduction = "max"

    def __init__(
        self,
        kernel_size: PerAxis,
        stride: PerAxis | None = None,
        padding: PerAxis = 0,
        dilation: PerAxis = 1,
        return_indices: bool = False,
        ceil_mode: bool = False,
        *,
        floor: bool = False,
    ) -> None:
        if return_indices:
            raise ValueError(f"return_indices is not offered: Unpool{self._ndim}d and inverse layers need no indices")
        super().__init__(kernel_size, stride, padding, dilation, ceil_mode=ceil_mode, floor=floor)


class _AvgPool(_Pool):
    """The sum over each window, divided by the number of its occupied sites or by `divisor_override`."""

    _reduction = "mean"
    divisor_override: int | None = None

    def __init__(
        self,
        kernel_size: PerAxis,
        stride: PerAxis | None = None,
        padding: PerAxis = 0,
        ceil_mode: bool = False,
        count_include_pad: bool = False,
        divisor_override: int | None = None,
        *,
        dilation: PerAxis = 1,
        floor: bool = False,
    ) -> None:
        super().__init__(kernel_size, stride, padding, dilation, ceil_mode=ceil_mode, floor=floor)
        check_flags(count_include_pad=count_include_pad)
        if divisor_override is not None:
            (self.divisor_override,) = per_axis("divisor_override", divisor_override, 1, 1)
        elif count_include_pad and any(self.padding):
            raise ValueError(
                "count_include_pad=True would count padding, and a sparse pool counts occupied sites alone. "
                f"To count every cell, pass divisor_override={self._geometry.offsets}"
            )

    def forward(self, x: SparseTensor, onto: SparseTensor | Tensor | None = None) -> SparseTensor:
        if self.divisor_override is None:
            return super().forward(x, onto)
        check_sparse(x, "pooling")
        wide = x.with_features(x.features.to(accumulator_dtype(x.dtype)))
        sums = pool(wide, self._geometry, "sum", onto=voxels_of(onto))
        return sums.with_features((sums.features / self.divisor_override).to(x.dtype))

    def extra_repr(self) -> str:
        return super().extra_repr() + f", divisor_override={self.divisor_override}" * bool(self.divisor_override)


class _Unpool(_Windowed):
    """Undoes the latest regular convolution or pool: a fine voxel gets the mean or sum of its windows."""

    reduce: Literal["mean", "sum"] = "mean"

    def __init__(self, *window: Any, reduce: Literal["mean", "sum"] = "mean", **options: Any) -> None:
        super().__init__(*window, **options)
        if reduce not in ("mean", "sum"):
            raise ValueError(f"reduce must be 'mean' or 'sum', got {reduce!r}")
        self.reduce = reduce

    def forward(self, x: SparseTensor, onto: SparseTensor | Tensor | None = None) -> SparseTensor:
        """`onto` chooses other sites of the finer grid, and then `x` may come from anywhere."""
        return pool(x, self._geometry, self.reduce, inverse=True, onto=voxels_of(onto))

    def extra_repr(self) -> str:
        return super().extra_repr() + ", reduce='sum'" * (self.reduce == "sum")


class _GlobalPool(nn.Module):
    """A dense [batch, channels] over the rows of each sample. An empty sample gives zeros."""

    _reduction: ClassVar[Reduction]

    def forward(self, x: SparseTensor) -> Tensor:
        return global_pool(x, self._reduction)


class GlobalMaxPool(_GlobalPool):
    _reduction = "max"


class MaxPool1d(_MaxPool):
    _ndim = 1


class MaxPool2d(_MaxPool):
    _ndim = 2


class MaxPool3d(_MaxPool):
    _ndim = 3


class MaxPool4d(_MaxPool):
    _ndim = 4


class GlobalAvgPool(_GlobalPool):
    _reduction = "mean"


class AvgPool1d(_AvgPool):
    _ndim = 1


class AvgPool2d(_AvgPool):
    _ndim = 2


class AvgPool3d(_AvgPool):
    _ndim = 3


class AvgPool4d(_AvgPool):
    _ndim = 4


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
