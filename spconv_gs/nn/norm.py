"""Norms whose statistics run over voxels."""

from typing import Any

import torch
from torch import nn
from torch.nn import SyncBatchNorm

from kernel_maps.segments import accumulator_dtype
from spconv_gs.functional.pool import samples_of
from spconv_gs.tensor import SparseTensor, check_channels, on_grid


class BatchNorm(nn.Module):
    """Normalises each channel over all voxels of the batch, with the arguments of `torch.nn.BatchNorm1d`.

    That plain layer is its child `bn`, where `convert_sync_batchnorm` can replace it.
    """

    def __init__(self, num_features: int, *args: Any, **kwargs: Any) -> None:
        super().__init__()
        self.bn = nn.BatchNorm1d(num_features, *args, **kwargs)

    def forward(self, x: SparseTensor) -> SparseTensor:
        bn = self.bn
        check_channels(x, "BatchNorm", bn.num_features)
        return on_grid(across_ranks(bn, x._features) if type(bn) is SyncBatchNorm else bn(x._features), x._grid)


def across_ranks(bn: nn.Module, features: torch.Tensor) -> torch.Tensor:
    """A rank with no rows sends its statistics in the dtype of its input, where the others send at least float32."""
    if features.shape[0] or not bn.training:
        return bn(features)
    return bn(features.to(accumulator_dtype(features.dtype))).to(features.dtype)


class GroupNorm(nn.GroupNorm):
    """Normalises each group of channels over the voxels of one sample."""

    def forward(self, x: Any) -> Any:
        check_channels(x, type(self).__name__, self.num_channels)
        samples, size = samples_of(x, type(self).__name__), self.num_channels // self.num_groups

        def group_mean(values: torch.Tensor) -> torch.Tensor:
            means = samples.mean(values).unflatten(1, (self.num_groups, size))
            return means.mean(2, keepdim=True).expand_as(means).flatten(1)

        features = x.features.to(accumulator_dtype(x.dtype))
        centred = features - samples.spread(group_mean(features))
        y = centred * samples.spread((group_mean(centred * centred) + self.eps).rsqrt())
        y = y if self.weight is None else y * self.weight
        return on_grid((y if self.bias is None else y + self.bias).to(x.dtype), x._grid)


class InstanceNorm(GroupNorm):
    """Normalises each channel over the voxels of one sample."""

    def __init__(self, num_features: int, eps: float = 1e-5, *, affine: bool = False, **placement: Any) -> None:
        super().__init__(num_features, num_features, eps, affine, **placement)
