"""The convolutions of spconv 1.x: its arguments, its layout of weights, and the quirks that they were trained with."""

import math
from typing import Any, ClassVar

import torch
from torch import Tensor, nn

from kernel_maps.geometry import Geometry, PerAxis
from spconv_gs._torch import weight_and_bias
from spconv_gs.compat.spconv.core import ConvAlgo
from spconv_gs.compat.spconv.pytorch import conv as version_2
from spconv_gs.compat.spconv.pytorch.core import SparseConvTensor, check_tensor
from spconv_gs.compat.spconv.pytorch.pairs import window_of_version_1
from spconv_gs.compat.spconv.pytorch.voxels import IndiceData, Voxels
from spconv_gs.functional.conv import conv, pointwise
from spconv_gs.grid import Grid


class SparseConvolution(version_2.SparseConvolution):
    """Holds `weight` as [*kernel, in, out]. All tensors that come from one input share one `indice_dict`."""

    _weight_layout = "RSCK"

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
        fused_bn: bool = False,
        use_hash: bool = False,
        algo: ConvAlgo = ConvAlgo.Native,
    ) -> None:
        shared = (ndim, in_channels, out_channels, kernel_size, stride, padding, dilation, groups, bias)
        super().__init__(*shared, subm, output_padding, transposed, inverse, indice_key, algo)
        self.fused_bn, self.use_hash = fused_bn, use_hash

    def _place_window(self) -> None:
        super()._place_window()
        # Whatever its stride.
        self.conv1x1 = self._geometry.offsets == self.groups == 1
        self._off_centre = window_of_version_1(self._geometry)

    def reset_parameters(self) -> None:
        nn.init.kaiming_uniform_(self.weight, a=math.sqrt(5))
        if self.bias is not None:
            bound = 1 / math.sqrt(self.weight.shape[:-1].numel())
            nn.init.uniform_(self.bias, -bound, bound)

    def forward(self, input: SparseConvTensor) -> SparseConvTensor:  # type: ignore[override]
        check_tensor(input, self)
        voxels, features, keys = input._voxels, input._features, input.indice_dict
        grid = voxels.grid(input.spatial_shape, input.batch_size)
        weight, bias = weight_and_bias(self)
        if self.conv1x1:
            return input.replace_feature(pointwise(features, grid, weight.reshape(self.in_channels, -1).T, bias))
        weight = weight.flatten(0, -3).permute(2, 0, 1)
        if self.inverse:
            output = self._undone(input, grid, weight, bias)
        else:
            geometry, off_centre = self._geometry, self._off_centre
            if (first := keys.get(self.indice_key)) is not None and first.geometry != geometry:
                geometry, off_centre = first.geometry, window_of_version_1(first.geometry)
                weight = self._over_first_map(weight, geometry)
            if off_centre is None:
                features, result = conv(features, grid, weight, bias, geometry, self.groups)
            else:
                features, result = self._off_centre_sums(features, grid, weight, bias, off_centre), grid
            if self.indice_key is not None and (first is None or first.grid is not grid):
                keys[self.indice_key] = IndiceData(voxels, grid, geometry)
            if voxels.kept is result:
                return input.replace_feature(features)
            output = input._moved(features, result, Voxels(None, result))
        output.indice_dict = keys
        return output

    def _over_first_map(self, weight: Tensor, first: Geometry) -> Tensor:
        """A key's first layer fixes its map. A later one puts its leading offsets' weights on that, in their order."""
        if not (self.subm and first.kind == "submanifold") or first.offsets > self._geometry.offsets:
            raise self._key_in_use(first)
        return weight[:, : first.offsets]

    def _off_centre_sums(
        self, features: Tensor, grid: Grid, weight: Tensor, bias: Tensor | None, window: Geometry
    ) -> Tensor:
        """The middle offset still joins each row to itself."""
        middle = window.offsets // 2
        others = torch.cat([weight[:, :middle], torch.zeros_like(weight[:, :1]), weight[:, middle + 1 :]], 1)
        around, _ = conv(features, grid, others, bias, window, self.groups, onto=grid)
        own, itself = weight[:, middle : middle + 1], Geometry.of("submanifold", self.ndim, 1)
        return around + conv(features, grid, own, None, itself, self.groups)[0]


class _Forward(SparseConvolution):
    _ndim: ClassVar[int]
    _kind: ClassVar[dict[str, Any]] = {}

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
        use_hash: bool = False,
        algo: ConvAlgo = ConvAlgo.Native,
    ) -> None:
        shared = (self._ndim, in_channels, out_channels, kernel_size, stride, padding, dilation, groups, bias)
        super().__init__(*shared, indice_key=indice_key, use_hash=use_hash, algo=algo, **self._kind)


class _Submanifold(_Forward):
    _kind: ClassVar[dict[str, Any]] = {"subm": True}


class _Transposed(_Forward):
    _kind: ClassVar[dict[str, Any]] = {"transposed": True}


class _Inverse(SparseConvolution):
    _ndim: ClassVar[int]

    def __init__(
        self,
        in_channels: int,
        out_channels: int,
        kernel_size: PerAxis,
        indice_key: str,
        bias: bool = True,
        algo: ConvAlgo = ConvAlgo.Native,
    ) -> None:
        sizes = (self._ndim, in_channels, out_channels, kernel_size)
        super().__init__(*sizes, bias=bias, inverse=True, indice_key=indice_key, algo=algo)


class SparseConv2d(_Forward):
    _ndim = 2


class SparseConv3d(_Forward):
    _ndim = 3


class SparseConv4d(_Forward):
    _ndim = 4


class SparseConvTranspose2d(_Transposed):
    _ndim = 2


class SparseConvTranspose3d(_Transposed):
    _ndim = 3


class SubMConv2d(_Submanifold):
    _ndim = 2


class SubMConv3d(_Submanifold):
    _ndim = 3


class SubMConv4d(_Submanifold):
    _ndim = 4


class SparseInverseConv2d(_Inverse):
    _ndim = 2


class SparseInverseConv3d(_Inverse):
    _ndim = 3
