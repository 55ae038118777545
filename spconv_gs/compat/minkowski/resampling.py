"""Layers that move features to other rows: pruning, union and interpolation."""

from typing import Any

import torch
from torch import Tensor

from kernel_maps.segments import sum_rows
from spconv_gs.compat.minkowski.interpolation import interpolated
from spconv_gs.compat.minkowski.tensor import SparseTensor, check_tensor
from spconv_gs.compat.minkowski.windowed import MinkowskiModuleBase


class MinkowskiPruning(MinkowskiModuleBase):
    """Keeps the rows where the mask is true, in their order."""

    def forward(self, input: SparseTensor, mask: Tensor) -> SparseTensor:
        check_tensor(input, self)
        if isinstance(mask, Tensor) and mask.dtype is torch.uint8:
            mask = mask.bool()
        if isinstance(mask, Tensor) and mask.ndim == 2 and mask.shape[1] == 1:
            mask = mask[:, 0]
        kept, source = input._native().prune(mask), input._sites
        return input._on(input._manager._add(source.stride, "pruned", source.unit, kept._grid), kept.features)


class MinkowskiUnion(MinkowskiModuleBase):
    """The sum of its inputs, on the voxels of them all."""

    def forward(self, *inputs: SparseTensor) -> SparseTensor:
        if len(inputs) < 2:
            raise ValueError(f"MinkowskiUnion takes at least two tensors as its arguments, got {len(inputs)}")
        for x in inputs:
            check_tensor(x, self)
            inputs[0]._check_manager(x, "a union")
        union, rows = inputs[0]._manager._union([x._sites for x in inputs])
        terms = torch.cat([x._native().features for x in inputs])
        return inputs[0]._on(union, sum_rows(terms, torch.cat(rows), union.grid.rows).to(terms.dtype))


class MinkowskiInterpolation(MinkowskiModuleBase):
    def __init__(self, return_kernel_map: bool = False, return_weights: bool = False) -> None:
        super().__init__()
        self.return_kernel_map, self.return_weights = return_kernel_map, return_weights

    def forward(self, input: SparseTensor, tfield: Tensor) -> Any:
        check_tensor(input, self)
        features, in_rows, out_rows, weights = interpolated(input._F, input._sites, tfield)
        others = [(in_rows, out_rows)] * self.return_kernel_map + [weights] * self.return_weights
        return (features, *others) if others else features
