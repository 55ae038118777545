"""`spconv.pytorch.ops`: shapes, pairs, and layers over pairs that the program holds."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from kernel_maps.geometry import Geometry, PerAxis
from kernel_maps.segments import sum_rows, take_rows
from spconv_gs.compat.spconv.core import ConvAlgo
from spconv_gs.compat.spconv.pytorch.pairs import listed_pairs, output_grid, pair_counts
from spconv_gs.compat.spconv.pytorch.voxels import Voxels, geometry_of, new_voxels, sizes_of

__all__ = [
    "ConvAlgo",
    "get_conv_output_size",
    "get_deconv_output_size",
    "get_indice_pairs",
    "indice_conv",
    "indice_maxpool",
]


def get_conv_output_size(
    input_size: Any, kernel_size: Sequence[int], stride: PerAxis, padding: PerAxis, dilation: PerAxis
) -> list[int]:
    """A kernel size of -1 spans its axis."""
    sizes = [1 if size == -1 else size for size in kernel_size]
    shape = _output_size(input_size, geometry_of(len(input_size), sizes, stride, padding, dilation))
    return [1 if size == -1 else extent for size, extent in zip(kernel_size, shape, strict=True)]


def get_deconv_output_size(
    input_size: Any, kernel_size: PerAxis, stride: PerAxis, padding: PerAxis, dilation: PerAxis, output_padding: PerAxis
) -> list[int]:
    window = (kernel_size, stride, padding, dilation, output_padding)
    return _output_size(input_size, geometry_of(len(input_size), *window, transposed=True))


def get_indice_pairs(
    indices: Tensor,
    batch_size: int,
    spatial_shape: Any,
    algo: ConvAlgo,
    ksize: PerAxis,
    stride: PerAxis,
    padding: PerAxis,
    dilation: PerAxis,
    out_padding: PerAxis,
    subm: bool = False,
    transpose: bool = False,
    num_out_act_bound: int = -1,
) -> tuple[Tensor, Tensor, Tensor]:
    """The output indices, the pairs and their counts, as an entry of `indice_dict` has them."""
    geometry = geometry_of(len(spatial_shape), ksize, stride, padding, dilation, out_padding, subm, transpose)
    grid = new_voxels(indices).grid(spatial_shape, batch_size)
    outputs, pairs = (
        indices if subm else Voxels(None, output_grid(grid, geometry)).indices,
        listed_pairs(grid, geometry),
    )
    if 0 < num_out_act_bound < len(outputs):
        raise ValueError(f"the layer has {len(outputs)} outputs, and num_out_act_bound={num_out_act_bound} drops none")
    return outputs, pairs, pair_counts(pairs, first_half=subm)


def indice_conv(
    features: Tensor,
    filters: Tensor,
    indice_pairs: Tensor,
    indice_pair_num: Tensor,
    num_activate_out: int,
    inverse: bool = False,
    subm: bool = False,
    algo: ConvAlgo = ConvAlgo.Native,
    timer: Any = None,
    bias: Tensor | None = None,
) -> Tensor:
    """With `filters` [out, *kernel, in]. It gathers, multiplies and sums in torch, so a layer is much faster."""
    counts = indice_pair_num.tolist()
    if subm:
        half = len(counts) // 2
        counts[len(counts) - half :] = counts[:half][::-1]
    matrices = filters.flatten(1, -2).permute(1, 2, 0)
    out = products_over_pairs(features, matrices, indice_pairs, counts, num_activate_out, inverse, subm)
    return out if bias is None else out + bias.to(out.dtype)


def indice_maxpool(features: Tensor, indice_pairs: Tensor, indice_pair_num: Tensor, num_activate_out: int) -> Tensor:
    """Never below zero, and each tie takes the whole gradient."""
    sources, targets = _used_pairs(indice_pairs, indice_pair_num.tolist(), (len(features), num_activate_out))
    taken = take_rows(features, sources)
    zeros = taken.new_zeros(num_activate_out, taken.shape[1])
    most = zeros.scatter_reduce(0, targets[:, None].expand_as(taken), taken.detach(), "amax")
    ties = (taken - taken.detach()).where((taken == most[targets]) & taken.isfinite(), 0)
    return most + sum_rows(ties, targets, num_activate_out).to(most.dtype)


def products_over_pairs(
    features: Tensor, matrices: Tensor, pairs: Tensor, counts: list[int], rows: int, inverse: bool, subm: bool
) -> Tensor:
    """With `matrices` [offsets, in, out]. A submanifold layer's centre joins each row to itself, whatever is listed."""
    if matrices.shape[:2] != (len(counts), features.shape[1]):
        raise ValueError(
            f"the pairs have {len(counts)} offsets and the features {features.shape[1]} channels, "
            f"but the filters have {matrices.shape[0]} and {matrices.shape[1]}"
        )
    centre = len(counts) // 2
    counts = [0 if subm and offset == centre else count for offset, count in enumerate(counts)]
    sources, targets = _used_pairs(pairs.flip(0) if inverse else pairs, counts, (len(features), rows))
    parts = zip(take_rows(features, sources).split(counts), matrices, strict=True)
    products = torch.cat([part @ matrix for part, matrix in parts])
    total = sum_rows(products, targets, rows)
    return (total + features @ matrices[centre] if subm else total).to(products.dtype)


def _used_pairs(pairs: Tensor, counts: list[int], limits: tuple[int, int]) -> tuple[Tensor, Tensor]:
    if pairs.ndim != 3 or pairs.shape[:2] != (2, len(counts)) or not 0 <= min(counts) <= max(counts) <= pairs.shape[2]:
        raise ValueError(f"indice_pairs must be [2, offsets, n] and hold the counts {counts}, got {tuple(pairs.shape)}")
    used = torch.cat([pairs[:, offset, :count] for offset, count in enumerate(counts)], 1).long()
    if bool(((used < 0) | (used >= used.new_tensor(limits)[:, None])).any()):
        raise IndexError(f"indice_pairs names a row outside the {limits[0]} inputs or the {limits[1]} outputs")
    return used[0], used[1]


def _output_size(shape: Any, geometry: Geometry) -> list[int]:
    return list(geometry.output_shape(tuple(sizes_of(shape)), False) or ())
