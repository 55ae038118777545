"""`spconv.ops` of 1.x, which counts the pairs of every offset and takes filters as [*kernel, in, out]."""

from typing import Any

from torch import Tensor

from kernel_maps.geometry import PerAxis
from spconv_gs.compat.spconv.core import ConvAlgo
from spconv_gs.compat.spconv.pytorch import ops
from spconv_gs.compat.spconv.pytorch.ops import get_conv_output_size, get_deconv_output_size, indice_maxpool
from spconv_gs.compat.spconv.pytorch.pairs import pair_counts, refuse_off_centre
from spconv_gs.compat.spconv.pytorch.voxels import geometry_of

__all__ = [
    "ConvAlgo",
    "get_conv_output_size",
    "get_deconv_output_size",
    "get_indice_pairs",
    "indice_conv",
    "indice_maxpool",
]


def get_indice_pairs(
    indices: Tensor,
    batch_size: int,
    spatial_shape: Any,
    ksize: PerAxis = 3,
    stride: PerAxis = 1,
    padding: PerAxis = 0,
    dilation: PerAxis = 1,
    out_padding: PerAxis = 0,
    subm: bool = False,
    transpose: bool = False,
    grid: Any = None,
    use_hash: bool = False,
) -> tuple[Tensor, Tensor, Tensor]:
    window = (ksize, stride, padding, dilation, out_padding, subm, transpose)
    refuse_off_centre(geometry_of(len(spatial_shape), *window))
    outputs, pairs, _ = ops.get_indice_pairs(indices, batch_size, spatial_shape, ConvAlgo.Native, *window)
    return outputs, pairs, pair_counts(pairs)


def indice_conv(
    features: Tensor,
    filters: Tensor,
    indice_pairs: Tensor,
    indice_pair_num: Tensor,
    num_activate_out: int,
    inverse: bool = False,
    subm: bool = False,
    algo: Any = None,
) -> Tensor:
    matrices, counts = filters.flatten(0, -3), indice_pair_num.tolist()
    return ops.products_over_pairs(features, matrices, indice_pairs, counts, num_activate_out, inverse, subm)
