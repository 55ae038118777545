"""Norms whose statistics run over voxels."""

from typing import Any

import torch
from torch import Tensor, nn

from kernel_maps.segments import accumulator_dtype
from spconv_gs._torch import children
from spconv_gs.autograd.batch_norm import AccurateStatistics, needs_accurate_statistics
from spconv_gs.functional.pool import samples_of
from spconv_gs.tensor import SparseTensor, check_channels, on_grid

_OF_THE_CHILD = frozenset(
    ("weight", "bias", "running_mean", "running_var", "num_batches_tracked", *nn.BatchNorm1d.__constants__)
)


class BatchNorm(nn.Module):
    """Normalises each channel over all voxels of the batch, with the arguments of `torch.nn.BatchNorm1d`.

    That plain layer is its child `bn`, where `convert_sync_batchnorm` can replace it. Its settings, parameters and
    statistics can be read and assigned here too.
    """

    def __init__(self, num_features: int, *args: Any, **kwargs: Any) -> None:
        super().__init__()
        self.bn = nn.BatchNorm1d(num_features, *args, **kwargs)

    def forward(self, x: SparseTensor) -> SparseTensor:
        bn = children(self)["bn"]
        check_channels(x, "BatchNorm", bn.num_features)
        return on_grid(batch_norm(bn, x._features), x._grid)

    def __getattr__(self, name: str) -> Any:
        return getattr(self.bn, name) if name in _OF_THE_CHILD else super().__getattr__(name)

    def __setattr__(self, name: str, value: Any) -> None:
        if name in _OF_THE_CHILD:
            setattr(self.bn, name, value)
        else:
            super().__setattr__(name, value)


def batch_norm(bn: Any, features: Tensor) -> Tensor:
    """Calls torch's layer on rows, with our statistics where its own would be wrong."""
    if needs_accurate_statistics(features) and (bn.training or getattr(bn, "running_mean", None) is None):
        with AccurateStatistics():
            return bn(features)
    return bn(features)


class GroupNorm(nn.GroupNorm):
    """Normalises each group of channels over the voxels of one sample."""

    def forward(self, x: Any) -> Any:
        check_channels(x, type(self).__name__, self.num_channels)
        samples, size = samples_of(x, type(self).__name__).occupied, self.num_channels // self.num_groups

        def group_mean(values: Tensor) -> Tensor:
            means = samples.mean(values).unflatten(1, (self.num_groups, size))
            return means.mean(2, keepdim=True).expand_as(means).flatten(1)

        features = x.features.to(accumulator_dtype(x.dtype))
        centred = features - samples.spread(group_mean(features))
        y = centred * samples.spread((group_mean(centred * centred) + self.eps).rsqrt())
        y = y if self.weight is None else y * self.weight
        return on_grid((y if self.bias is None else y + self.bias).to(x.dtype), x._grid)


class InstanceNorm(GroupNorm):
    """Normalises each channel over the voxels of one sample. It keeps no running statistics."""

    def __init__(
        self,
        num_features: int,
        eps: float = 1e-5,
        momentum: float | None = 0.1,
        affine: bool = False,
        track_running_stats: bool = False,
        device: torch.device | str | None = None,
        dtype: torch.dtype | None = None,
        **options: Any,
    ) -> None:
        if track_running_stats:
            raise ValueError(
                "InstanceNorm keeps no running statistics: leave track_running_stats out, or use BatchNorm"
            )
        super().__init__(num_features, num_features, eps, affine, device, dtype, **options)
