"""MinkowskiEngine's convolutions.

A `kernel` is [offsets, in, out] and contiguous, as there. The engine's own strides would spare a copy, but break
`view`, safetensors, FSDP and fused optimizers that resume.
"""

from typing import Any

import torch
from torch import Tensor, nn

from kernel_maps.geometry import MAX_OFFSETS, PerAxis
from spconv_gs._torch import parameters
from spconv_gs.compat.minkowski.kernels import KernelGenerator, between, cells_of, geometry_of
from spconv_gs.compat.minkowski.modes import ConvolutionMode
from spconv_gs.compat.minkowski.tensor import SparseTensor, check_tensor
from spconv_gs.compat.minkowski.windowed import Onto, Windowed
from spconv_gs.functional.conv import conv, pointwise
from spconv_gs.nn.upcoming import Upcoming


class Convolution(Windowed):
    """The base of the plain and the channelwise layers."""

    kernel: Tensor
    bias: Tensor | None
    in_channels: int
    out_channels: int
    use_mm, _groups = False, 1

    def _make_parameters(self, shape: tuple[int, ...], bias: bool) -> None:
        if (offsets := self.kernel_generator.kernel_volume) > MAX_OFFSETS:
            raise ValueError(f"this kernel has {offsets} offsets; the limit is {MAX_OFFSETS}")
        self.kernel = nn.Parameter(torch.empty(shape))
        self.register_parameter("bias", nn.Parameter(torch.empty(1, self.out_channels)) if bias else None)
        self.reset_parameters(self.is_transpose)

    def reset_parameters(self, is_transpose: bool = False) -> None:
        """One seed gives the values that it gives in MinkowskiEngine."""
        bound = (
            (self.out_channels if is_transpose else self.in_channels) * self.kernel_generator.kernel_volume
        ) ** -0.5
        with torch.no_grad():
            for parameter in (self.kernel, self.bias):
                if parameter is not None:
                    parameter.uniform_(-bound, bound)

    def forward(self, input: SparseTensor, coordinates: Onto = None) -> SparseTensor:
        if not isinstance(input, SparseTensor):
            check_tensor(input, self)
        held, source, generator = parameters(self), input._sites, self.kernel_generator
        # Pruning and parametrizations make them plain attributes.
        kernel, bias = (
            (held["kernel"], held["bias"]) if "kernel" in held and "bias" in held else (self.kernel, self.bias)
        )
        bias = None if bias is None else bias.view(-1)
        if self.use_mm:  # It stays on its input's voxels, in MinkowskiEngine too.
            return input._with_features(pointwise(input._F, source.grid, kernel.T, bias))
        window, groups = generator.window(), self._groups
        weight = kernel.permute(2, 0, 1) if kernel.ndim == 3 else kernel.T[..., None]
        keeps_voxels = coordinates is None and not (self.is_transpose or generator.expand_coordinates)
        if keeps_voxels and window.submanifold is not None and source.aligned:
            return input._with_features(conv(input._F, source.grid, weight, bias, window.submanifold, groups)[0])
        # MinkowskiEngine gives coordinates that come as a tensor this flag for their tensor stride.
        expand = generator.expand_coordinates
        target = self._outputs(input, window, coordinates, expand, int(expand))
        fine, coarse = (target, source) if self.is_transpose else (source, target)
        grid, geometry = between(fine, coarse, window, self.is_transpose, False)
        if not any(fine.stride):  # Every offset is then zero.
            weight = weight.sum(1, keepdim=True)
        start, end = (coarse.grid, grid) if self.is_transpose else (grid, coarse.grid)
        onto = None if geometry.kind == "submanifold" else end
        return input._on(target, conv(input._F, start, weight, bias, geometry, groups, self.is_transpose, onto)[0])

    def _announce(self, upcoming: Upcoming) -> None:
        """For voxels whose unit is their stride, as it is unless the program has given them another."""
        channels = self.in_channels, self.out_channels
        if self.use_mm:
            return upcoming.convolution(self, None, channels, offsets_first=True)
        window, ones, expands = self.kernel_generator.window(), (1,) * self.dimension, False
        geometry = window.submanifold
        if geometry is None or self.is_transpose or (expands := self.kernel_generator.expand_coordinates):
            geometry = geometry_of("regular", window, ones, window.stride, ones)
        generates = None if expands else cells_of(window.stride, ones)
        upcoming.convolution(self, geometry, channels, self._groups, self.is_transpose, generates, offsets_first=True)

    def extra_repr(self) -> str:
        return f"in={self.in_channels}, out={self.out_channels}, {super().extra_repr()}"


class MinkowskiConvolutionBase(Convolution):
    def __init__(
        self,
        in_channels: int,
        out_channels: int,
        kernel_size: PerAxis = -1,
        stride: PerAxis = 1,
        dilation: PerAxis = 1,
        bias: bool = False,
        kernel_generator: KernelGenerator | None = None,
        is_transpose: bool = False,
        expand_coordinates: bool = False,
        convolution_mode: ConvolutionMode = ConvolutionMode.DEFAULT,
        dimension: int | None = None,
    ) -> None:
        super().__init__((kernel_size, stride, dilation), kernel_generator, is_transpose, dimension)
        self.in_channels, self.out_channels, self.convolution_mode = in_channels, out_channels, convolution_mode
        generator = self.kernel_generator
        generator.expand_coordinates = expand_coordinates
        self.use_mm = generator.kernel_volume == 1 and generator.requires_strided_coordinates
        offsets = () if self.use_mm else (generator.kernel_volume,)
        self._make_parameters((*offsets, in_channels, out_channels), bias)


class _Plain(MinkowskiConvolutionBase):
    _TRANSPOSED = False

    def __init__(
        self,
        in_channels: int,
        out_channels: int,
        kernel_size: PerAxis = -1,
        stride: PerAxis = 1,
        dilation: PerAxis = 1,
        bias: bool = False,
        kernel_generator: KernelGenerator | None = None,
        expand_coordinates: bool = False,
        convolution_mode: ConvolutionMode = ConvolutionMode.DEFAULT,
        dimension: int | None = None,
    ) -> None:
        shared = in_channels, out_channels, kernel_size, stride, dilation, bias, kernel_generator
        super().__init__(*shared, self._TRANSPOSED, expand_coordinates, convolution_mode, dimension)


class MinkowskiConvolution(_Plain):
    """With a stride, its outputs are the coarser voxels that hold an input."""


class MinkowskiConvolutionTranspose(_Plain):
    """Its outputs are the manager's first voxels of the finer stride. If there are none, it generates them."""

    _TRANSPOSED = True


class MinkowskiGenerativeConvolutionTranspose(MinkowskiConvolutionBase):
    """Its outputs are all voxels that its windows reach."""

    def __init__(
        self,
        in_channels: int,
        out_channels: int,
        kernel_size: PerAxis = -1,
        stride: PerAxis = 1,
        dilation: PerAxis = 1,
        bias: bool = False,
        kernel_generator: KernelGenerator | None = None,
        convolution_mode: ConvolutionMode = ConvolutionMode.DEFAULT,
        dimension: int | None = None,
    ) -> None:
        shared = in_channels, out_channels, kernel_size, stride, dilation, bias, kernel_generator
        super().__init__(*shared, True, True, convolution_mode, dimension)


class _Channelwise(Convolution):
    """Its kernel is [offsets, channels]."""

    def __init__(self, channels: int, window: tuple[Any, Any, Any], bias: bool, generator: Any, dimension: int) -> None:
        super().__init__(window, generator, False, dimension)
        self.in_channels = self.out_channels = self._groups = channels
        self._make_parameters((self.kernel_generator.kernel_volume, channels), bias)


class MinkowskiChannelwiseConvolution(_Channelwise):
    def __init__(
        self,
        in_channels: int,
        kernel_size: PerAxis = -1,
        stride: PerAxis = 1,
        dilation: PerAxis = 1,
        bias: bool = False,
        kernel_generator: KernelGenerator | None = None,
        dimension: int = -1,
    ) -> None:
        super().__init__(in_channels, (kernel_size, stride, dilation), bias, kernel_generator, dimension)

    def forward(self, input: SparseTensor, coords: Onto = None) -> SparseTensor:
        """`coords` has no effect in MinkowskiEngine either."""
        return super().forward(input)


class MinkowskiDepthwiseConvolution(_Channelwise):
    """The channelwise layer, as the fork that ConvNeXt V2 uses spells it."""

    def __init__(
        self,
        in_channels: int,
        kernel_size: PerAxis = -1,
        stride: PerAxis = 1,
        dilation: PerAxis = 1,
        bias: bool = False,
        kernel_generator: KernelGenerator | None = None,
        convolution_mode: ConvolutionMode = ConvolutionMode.DEFAULT,
        dimension: int = -1,
        use_cuda_kernel: bool = True,
    ) -> None:
        super().__init__(in_channels, (kernel_size, stride, dilation), bias, kernel_generator, dimension)
