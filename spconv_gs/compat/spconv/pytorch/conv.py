"""spconv's convolutions, with the quirks that trained weights depend on."""

import inspect
import warnings
from typing import Any, ClassVar

import torch
from torch import Tensor, nn

from kernel_maps.geometry import PerAxis, per_axis
from spconv_gs._torch import weight_and_bias
from spconv_gs.compat.spconv.core import ConvAlgo
from spconv_gs.compat.spconv.pytorch.checkpoints import axes, layout_of, layouts_that_fit, rearranged
from spconv_gs.compat.spconv.pytorch.core import SparseConvTensor, check_tensor
from spconv_gs.compat.spconv.pytorch.modules import SparseModule
from spconv_gs.compat.spconv.pytorch.voxels import IndiceData, keys_on
from spconv_gs.compat.spconv.pytorch.windowed import WindowedModule
from spconv_gs.functional.conv import conv, pointwise
from spconv_gs.grid import Grid
from spconv_gs.nn.conv import initialise, weight_shape
from spconv_gs.nn.layouts import MarksLayout
from spconv_gs.nn.upcoming import Upcoming


class SparseConvolution(MarksLayout, WindowedModule):
    _weight_layout: ClassVar[str] = "KRSC"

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
        shape = weight_shape(in_channels, out_channels, self._geometry, groups)
        self.weight_shape = [shape[axis] for axis in axes(self._weight_layout, len(shape))]
        self.weight = nn.Parameter(torch.empty(self.weight_shape, device=device, dtype=dtype))
        self.bias: nn.Parameter | None
        self.register_parameter("bias", nn.Parameter(self.weight.new_empty(out_channels)) if bias else None)
        self.reset_parameters()

    def _place_window(self) -> None:
        super()._place_window()
        geometry = self._geometry
        keeps_sites = self.subm or (max(geometry.stride) == 1 and not any(geometry.padding))
        self.conv1x1 = geometry.offsets == 1 and keeps_sites and self.groups == 1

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
            output = self._undone(input, grid, weight, bias)
        else:
            geometry, key = self._geometry, self.indice_key
            features, result = conv(input._features, grid, weight, bias, geometry, self.groups)
            if result is not grid or voxels.kept is not grid:
                output = self._output(input, grid, features, result)
            else:
                output, known = input.replace_feature(features), input.indice_dict.get(key)
                if key is not None and (known is None or known.grid is not grid or known.geometry is not geometry):
                    output.indice_dict = keys_on(voxels, input.indice_dict)
                    self._keyed(output, voxels, grid)
        return output if add_input is None else output + add_input

    def _announce(self, upcoming: Upcoming) -> None:
        windowed = (each for each in upcoming.modules if isinstance(each, WindowedModule) and not each.subm)
        keyed = (each for each in windowed if each.indice_key == self.indice_key and not getattr(each, "inverse", 0))
        channels, offsets_first = (self.in_channels, self.out_channels), self._weight_layout == "RSCK"
        if self.conv1x1:
            upcoming.convolution(self, None, channels, offsets_first=True)
        elif (first := next(keyed, None) if self.inverse else self) is not None:
            upcoming.convolution(self, first._geometry, channels, self.groups, self.inverse, None, offsets_first)

    def _undone(self, x: SparseConvTensor, grid: Grid, weight: Tensor, bias: Tensor | None) -> SparseConvTensor:
        partner = self._partner(x, grid)
        features, _ = conv(x._features, grid, weight, bias, partner.geometry, self.groups, True, partner.grid)
        return x._moved(features, partner.grid, partner.restored())

    def _load_from_state_dict(self, state_dict: dict[str, Any], prefix: str, *args: Any, **kwargs: Any) -> None:
        stored = state_dict.get(key := f"{prefix}weight")
        # mmdetection3d puts a conversion of its own in the base class.
        if isinstance(stored, Tensor) and "_load_from_state_dict" not in vars(SparseModule):
            state_dict[key] = self._in_own_layout(key, stored, kwargs["error_msgs"] if kwargs else args[-1])
        super()._load_from_state_dict(state_dict, prefix, *args, **kwargs)

    def _in_own_layout(self, key: str, stored: Tensor, errors: list[str]) -> Tensor:
        shape, own = weight_shape(self.in_channels, self.out_channels, self._geometry, self.groups), self._weight_layout
        # In every version such a layer reads the flat values. A subclass that reads them itself goes by the shape.
        code = getattr(inspect.unwrap(type(self).forward), "__code__", None)
        if self.conv1x1 and "weight" not in getattr(code, "co_names", ()):
            fits = layouts_that_fit(stored.shape, shape)
            return stored.reshape([shape[axis] for axis in axes(own, len(shape))]) if fits else stored
        native = self.algo is ConvAlgo.Native or self._geometry.offsets > 32
        layout = layout_of(key, stored.shape, shape, own, native, errors)
        return stored if layout in (None, own) else rearranged(stored, layout, own)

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
