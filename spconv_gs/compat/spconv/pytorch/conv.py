"""spconv's convolutions, with the quirks that trained weights depend on."""

import warnings
from typing import Any, ClassVar

import torch
from torch import nn
from torch.compiler import is_dynamo_compiling

from kernel_maps.geometry import Geometry, PerAxis, per_axis
from spconv_gs._torch import weight_and_bias
from spconv_gs.compat.spconv.core import ConvAlgo
from spconv_gs.compat.spconv.pytorch.core import SparseConvTensor, check_tensor
from spconv_gs.compat.spconv.pytorch.voxels import IndiceData, Voxels
from spconv_gs.compat.spconv.pytorch.windowed import WindowedModule
from spconv_gs.functional.conv import conv, pointwise
from spconv_gs.grid import Grid
from spconv_gs.nn.conv import initialise, weight_shape
from spconv_gs.nn.layouts import MarksLayout


class SparseConvolution(MarksLayout, WindowedModule):
    def __init__(
        self,
        ndim: int,
        in_channels: int,
        out_channels: int,
        kernel_size: PerAxis = 3,
        stride: PerAxis = 1,
        padding: PerAxis = 0,
        dilation: PerAxis = 1,
        groups: int = 1,
        bias: bool = True,
        subm: bool = False,
        output_padding: PerAxis = 0,
        transposed: bool = False,
        inverse: bool = False,
        indice_key: str | None = None,
        algo: ConvAlgo | None = None,
        fp32_accum: bool | None = None,
        record_voxel_count: bool = False,
        *,
        large_kernel_fast_algo: bool = False,
        name: str | None = None,
        device: torch.device | str | None = None,
        dtype: torch.dtype | None = None,
    ) -> None:
        window = (kernel_size, stride, padding, dilation)
        super().__init__(ndim, window, indice_key, algo, record_voxel_count and not (subm or inverse), name)
        self.in_channels, self.out_channels, self.groups = in_channels, out_channels, groups
        self.subm, self.transposed, self.inverse, self.fp32_accum = subm, transposed, inverse, fp32_accum
        self.output_padding = list(per_axis("output_padding", output_padding, ndim, 0))
        if subm and max(self.stride) > 1:
            warnings.warn(f"a submanifold convolution keeps its sites: stride {self.stride} is ignored", stacklevel=3)
        self._place_window()
        self.weight_shape = list(weight_shape(in_channels, out_channels, self._geometry, groups))
        self.weight = nn.Parameter(torch.empty(self.weight_shape, device=device, dtype=dtype))
        self.bias: nn.Parameter | None
        self.register_parameter("bias", nn.Parameter(self.weight.new_empty(out_channels)) if bias else None)
        self.reset_parameters()

    def _place_window(self) -> None:
        ndim, size, stride, padding, dilation = self.ndim, self.kernel_size, self.stride, self.padding, self.dilation
        if self.subm:
            geometry = Geometry.of("submanifold", ndim, size, dilation=dilation)
        else:
            geometry = Geometry.of(
                "transposed" if self.transposed else "regular", ndim, size, stride, padding, dilation
            )
        if self.transposed:
            # spconv's output shape leaves dilation out, which crops a dilated layer.
            axes = zip(self.output_padding, geometry.size, geometry.spans, strict=True)
            geometry = geometry._replace(output_padding=tuple(pad + k - 1 - span for pad, k, span in axes))
        keeps_sites = self.subm or (max(geometry.stride) == 1 and not any(geometry.padding))
        self._geometry, self.conv1x1 = geometry, geometry.offsets == 1 and keeps_sites and self.groups == 1

    def reset_parameters(self) -> None:
        initialise(self.weight, self.bias)

    def is_inverseable(self) -> bool:
        return self.indice_key is not None and not self.subm

    def forward(self, input: SparseConvTensor, add_input: SparseConvTensor | None = None) -> SparseConvTensor:
        if not isinstance(input, SparseConvTensor):
            check_tensor(input, self)
        voxels = input._voxels
        grid = voxels.grid(input.spatial_shape, input.batch_size)
        weight, bias = weight_and_bias(self)
        if self.conv1x1:
            # A reshape, where a transpose would be right: checkpoints were trained this way.
            features = pointwise(input._features, grid, weight.reshape(self.in_channels, -1).T, bias)
            output = input.replace_feature(features)
        elif self.inverse:
            partner = self._partner(input, grid)
            features, _ = conv(input._features, grid, weight, bias, partner.geometry, self.groups, True, partner.grid)
            output = input._moved(features, partner.grid, partner.restored())
        else:
            features, result = conv(input._features, grid, weight, bias, self._geometry, self.groups)
            if result is not grid:
                output = self._output(input, grid, features, result)
            elif voxels.kept is grid:
                output, key = input.replace_feature(features), self.indice_key
                # Dynamo would compile again for the same input, once that had the key.
                if key not in input.indice_dict and key is not None and not is_dynamo_compiling():
                    input.indice_dict[key] = IndiceData(voxels, grid, self._geometry)
            else:
                output = input._moved(features, grid, Voxels(None, grid))
        return output if add_input is None else output + add_input

    def _partner(self, x: SparseConvTensor, grid: Grid) -> IndiceData:
        partner = x.indice_dict.get(self.indice_key)
        if partner is None:
            cause = f"no layer before it has that key; this tensor knows {list(x.indice_dict)}"
        elif partner.geometry.kind == "submanifold":
            cause = "that key belongs to a submanifold layer"
        elif partner.geometry.size != self._geometry.size:
            cause = f"it has kernel_size {self._geometry.size} and that key's layer has {partner.geometry.size}"
        elif (shape := partner.geometry.output_shape(partner.grid.shape, False)) != grid.shape:
            cause = f"that key's layer gave spatial_shape {shape}, and this tensor has {grid.shape}"
        else:
            return partner
        raise ValueError(f"the inverse convolution cannot undo indice_key {self.indice_key!r}: {cause}")

    def extra_repr(self) -> str:
        window = f"kernel_size={self.kernel_size}, stride={self.stride}, padding={self.padding}"
        options = f"dilation={self.dilation}, groups={self.groups}, bias={self.bias is not None}"
        return f"{self.in_channels}, {self.out_channels}, {window}, {options}, indice_key={self.indice_key!r}"


class _Regular(SparseConvolution):
    _ndim: ClassVar[int]
    _transposed: ClassVar[bool] = False

    def __init__(
        self,
        in_channels: int,
        out_channels: int,
        kernel_size: PerAxis,
        stride: PerAxis = 1,
        padding: PerAxis = 0,
        dilation: PerAxis = 1,
        groups: int = 1,
        bias: bool = True,
        indice_key: str | None = None,
        algo: ConvAlgo | None = None,
        fp32_accum: bool | None = None,
        record_voxel_count: bool = False,
        large_kernel_fast_algo: bool = False,
        name: str | None = None,
    ) -> None:
        shared = (self._ndim, in_channels, out_channels, kernel_size, stride, padding, dilation, groups, bias)
        super().__init__(
            *shared, False, 0, self._transposed, False, indice_key, algo, fp32_accum, record_voxel_count, name=name
        )


class _Submanifold(SparseConvolution):
    _ndim: ClassVar[int]

    def __init__(
        self,
        in_channels: int,
        out_channels: int,
        kernel_size: PerAxis,
        stride: PerAxis = 1,
        padding: PerAxis = 0,
        dilation: PerAxis = 1,
        groups: int = 1,
        bias: bool = True,
        indice_key: str | None = None,
        algo: ConvAlgo | None = None,
        fp32_accum: bool | None = None,
        large_kernel_fast_algo: bool = False,
        name: str | None = None,
    ) -> None:
        shared = (self._ndim, in_channels, out_channels, kernel_size, stride, padding, dilation, groups, bias)
        super().__init__(*shared, subm=True, indice_key=indice_key, algo=algo, fp32_accum=fp32_accum, name=name)


class _Inverse(SparseConvolution):
    _ndim: ClassVar[int]

    def __init__(
        self,
        in_channels: int,
        out_channels: int,
        kernel_size: PerAxis,
        indice_key: str,
        bias: bool = True,
        algo: ConvAlgo | None = None,
        fp32_accum: bool | None = None,
        large_kernel_fast_algo: bool = False,
        name: str | None = None,
    ) -> None:
        options: dict[str, Any] = {"indice_key": indice_key, "algo": algo, "fp32_accum": fp32_accum, "name": name}
        super().__init__(self._ndim, in_channels, out_channels, kernel_size, bias=bias, inverse=True, **options)


class SparseConv1d(_Regular):
    _ndim = 1


class SparseConv2d(_Regular):
    _ndim = 2


class SparseConv3d(_Regular):
    _ndim = 3


class SparseConv4d(_Regular):
    _ndim = 4


class SparseConvTranspose1d(_Regular):
    _ndim, _transposed = 1, True


class SparseConvTranspose2d(_Regular):
    _ndim, _transposed = 2, True


class SparseConvTranspose3d(_Regular):
    _ndim, _transposed = 3, True


class SparseConvTranspose4d(_Regular):
    _ndim, _transposed = 4, True


class SubMConv1d(_Submanifold):
    _ndim = 1


class SubMConv2d(_Submanifold):
    _ndim = 2


class SubMConv3d(_Submanifold):
    _ndim = 3


class SubMConv4d(_Submanifold):
    _ndim = 4


class SparseInverseConv1d(_Inverse):
    _ndim = 1


class SparseInverseConv2d(_Inverse):
    _ndim = 2


class SparseInverseConv3d(_Inverse):
    _ndim = 3


class SparseInverseConv4d(_Inverse):
    _ndim = 4
