"""Sparse convolution layers."""

import math
from collections.abc import Callable, Sequence
from typing import Any, ClassVar

import torch
from torch import nn

from kernel_maps.geometry import Geometry, Kind, PerAxis, Shape, Taps, per_axis
from spconv_gs._torch import weight_and_bias
from spconv_gs.functional.conv import conv
from spconv_gs.functional.maps import Onto
from spconv_gs.nn.layouts import MarksLayout
from spconv_gs.nn.upcoming import Upcoming
from spconv_gs.nn.window import Windowed, check_numbers, geometry_of, with_output_size
from spconv_gs.tensor import SparseTensor, check_sparse, on_grid, voxels_of


def weight_shape(in_channels: int, out_channels: int, geometry: Geometry, groups: int) -> Shape:
    counts = {"in_channels": in_channels, "out_channels": out_channels, "groups": groups}
    in_channels, out_channels, groups = (per_axis(name, count, 1, 1)[0] for name, count in counts.items())
    if in_channels % groups or out_channels % groups:
        raise ValueError(f"groups={groups} must divide in_channels={in_channels} and out_channels={out_channels}")
    return (out_channels, *geometry.kernel_shape, in_channels // groups)


def initialise(weight: torch.Tensor, bias: torch.Tensor | None) -> None:
    """As torch's dense convolution does. Its fan-in is all of `weight` but the first axis."""
    nn.init.kaiming_uniform_(weight, a=math.sqrt(5))
    if bias is not None:
        bound = 1 / math.sqrt(math.prod(weight.shape[1:]))
        nn.init.uniform_(bias, -bound, bound)


class _Convolution(Windowed, MarksLayout):
    """Takes torch.nn's arguments, and holds `weight` as [out, *kernel, in / groups].

    `taps` keeps a part of the window: "cross", or the position of each tap. The kernel is then one axis of those.
    """

    _kind: ClassVar[Kind]
    _ndim: ClassVar[int]
    # Whether its dense namesake is a transposed convolution.
    transposed: ClassVar[bool] = False
    padding_mode = "zeros"

    def __init__(
        self,
        in_channels: int,
        out_channels: int,
        kernel_size: PerAxis,
        stride: PerAxis = 1,
        padding: PerAxis | str = 0,
        dilation: PerAxis = 1,
        groups: int = 1,
        bias: bool = True,
        padding_mode: str = "zeros",
        device: torch.device | str | None = None,
        dtype: torch.dtype | None = None,
        *,
        floor: bool = False,
        taps: Taps = None,
    ) -> None:
        super().__init__()
        if padding_mode != "zeros":
            raise ValueError(
                f"a sparse grid is empty beyond its voxels, so padding_mode is 'zeros', got {padding_mode!r}"
            )
        check_numbers(groups=groups)
        window = (kernel_size, stride, padding, dilation)
        self._geometry = geometry_of(self._kind, self._ndim, *window, floor=floor, taps=taps)
        self.in_channels, self.out_channels, self.groups = in_channels, out_channels, groups
        size = weight_shape(in_channels, out_channels, self._geometry, groups)
        self.weight = nn.Parameter(torch.empty(size, device=device, dtype=dtype))
        self.bias: nn.Parameter | None
        self.register_parameter("bias", nn.Parameter(self.weight.new_empty(out_channels)) if bias else None)
        self.reset_parameters()

    def reset_parameters(self) -> None:
        initialise(self.weight, self.bias)

    @property
    def torch_weight(self) -> torch.Tensor:
        """A view of `weight` in the layout of torch's dense layer, which `torch.nn.init` assumes.

        That is [out, in / groups, *kernel], or [in, out / groups, *kernel] for transposed and inverse layers.
        """
        if self.transposed and 1 < self.groups < self.in_channels:
            raise ValueError(
                f"with groups={self.groups}, no view of this weight has torch's transposed layout: "
                "use layer.init_weight(torch.nn.init.kaiming_normal_, ...)"
            )
        return self._by_group().flatten(0, 1)

    def init_weight(self, initialiser: Callable[..., object], *args: Any, **kwargs: Any) -> None:
        """Fill `weight` with what `initialiser(tensor, *args, **kwargs)` would put into torch's dense layer."""
        with torch.no_grad():
            view = self._by_group()
            values = view.flatten(0, 1).clone(memory_format=torch.contiguous_format)
            initialiser(values, *args, **kwargs)
            view.copy_(values.view_as(view))

    def _convolved(self, x: SparseTensor, inverse: bool, onto: Onto) -> SparseTensor:
        if type(x) is not SparseTensor:
            check_sparse(x, "a sparse convolution")
        weight, bias = weight_and_bias(self)
        features, grid = conv(x._features, x._grid, weight, bias, self._geometry, self.groups, inverse, onto)
        return on_grid(features, grid)

    def _announce(self, upcoming: Upcoming) -> None:
        channels, inverse = (self.in_channels, self.out_channels), isinstance(self, _InverseConv)
        upcoming.convolution(self, self._geometry, channels, self.groups, inverse)

    def _by_group(self) -> torch.Tensor:
        return self.weight.unflatten(0, (self.groups, -1)).movedim(-1, 1 if self.transposed else 2)

    def extra_repr(self) -> str:
        options = f", groups={self.groups}" * (self.groups != 1) + ", bias=False" * (self.bias is None)
        return f"{self.in_channels}, {self.out_channels}, {self._geometry}{options}"


class _SubMConv(_Convolution):
    """`y[p] = bias + sum over taps j of W[j] @ x[p + (j - (size - 1) // 2) * dilation]`.

    Outputs lie at the input's sites, in its row order.
    """

    _kind = "submanifold"

    def forward(self, x: SparseTensor) -> SparseTensor:
        return self._convolved(x, False, None)


class _Conv(_Convolution):
    """`y[o] = bias + sum over taps j of W[j] @ x[o * stride - padding + j * dilation]`.

    Outputs lie wherever a window holds an input or, with `floor`, at `floor(input / stride)` alone.
    """

    _kind = "regular"

    def forward(self, x: SparseTensor, onto: SparseTensor | torch.Tensor | None = None) -> SparseTensor:
        """`onto` chooses the outputs, in the output grid's units: coordinates, or a tensor whose voxels to share."""
        return self._convolved(x, False, onto if onto is None else voxels_of(onto))


class _InverseConv(_Convolution):
    """`y[o * stride - padding + j * dilation] += W[j] @ x[o]`, on the grid that `x` came from.

    It undoes the latest regular convolution or pool, whose geometry it must repeat, and restores that layer's
    input rows in their order.
    """

    _kind, transposed = "regular", True

    def forward(self, x: SparseTensor, onto: SparseTensor | torch.Tensor | None = None) -> SparseTensor:
        """`onto` chooses other sites of the finer grid, and then `x` may come from anywhere."""
        return self._convolved(x, True, onto if onto is None else voxels_of(onto))


class _ConvTranspose(_Convolution):
    """`y[i * stride - padding + j * dilation] += W[j] @ x[i]`, generating every site that it reaches."""

    _kind, transposed = "transposed", True

    def __init__(
        self,
        in_channels: int,
        out_channels: int,
        kernel_size: PerAxis,
        stride: PerAxis = 1,
        padding: PerAxis = 0,
        output_padding: PerAxis = 0,
        groups: int = 1,
        bias: bool = True,
        dilation: PerAxis = 1,
        padding_mode: str = "zeros",
        device: torch.device | str | None = None,
        dtype: torch.dtype | None = None,
        *,
        taps: Taps = None,
    ) -> None:
        window = (kernel_size, stride, padding, dilation)
        super().__init__(in_channels, out_channels, *window, groups, bias, padding_mode, device, dtype, taps=taps)
        self._geometry = geometry_of(self._kind, self._ndim, *window, output_padding, taps=taps)

    def forward(
        self,
        x: SparseTensor,
        onto: Any = None,
        *,
        output_size: Sequence[int] | None = None,
    ) -> SparseTensor:
        """`onto` chooses the outputs, as for `Conv`. `output_size` chooses their shape, as in torch."""
        if onto is not None and isinstance(onto, (tuple, list)) and output_size is None:  # Its position in torch.
            onto, output_size = None, onto
        if output_size is None:
            return self._convolved(x, False, onto if onto is None else voxels_of(onto))
        check_sparse(x, "a sparse convolution")
        if isinstance(onto, SparseTensor):
            raise ValueError("the tensor given as onto has a shape of its own: leave output_size out")
        geometry = with_output_size(self._geometry, x._grid.shape, output_size)
        return on_grid(*conv(x._features, x._grid, *weight_and_bias(self), geometry, self.groups, False, onto))

    def reset_parameters(self) -> None:
        self.init_weight(initialise, self.bias)


class SubMConv1d(_SubMConv):
    _ndim = 1


class SubMConv2d(_SubMConv):
    _ndim = 2


class SubMConv3d(_SubMConv):
    _ndim = 3


class SubMConv4d(_SubMConv):
    _ndim = 4


class Conv1d(_Conv):
    _ndim = 1


class Conv2d(_Conv):
    _ndim = 2


class Conv3d(_Conv):
    _ndim = 3


class Conv4d(_Conv):
    _ndim = 4


class InverseConv1d(_InverseConv):
    _ndim = 1


class InverseConv2d(_InverseConv):
    _ndim = 2


class InverseConv3d(_InverseConv):
    _ndim = 3


class InverseConv4d(_InverseConv):
    _ndim = 4


class ConvTranspose1d(_ConvTranspose):
    _ndim = 1


class ConvTranspose2d(_ConvTranspose):
    _ndim = 2


class ConvTranspose3d(_ConvTranspose):
    _ndim = 3


class ConvTranspose4d(_ConvTranspose):
    _ndim = 4
