"""Norms whose statistics run over voxels."""

from typing import Any

import torch
from torch import nn

from kernel_maps.segments import accumulator_dtype
from spconv_gs._torch import children
from spconv_gs.compat.minkowski.rows import Rows, check_rows
from spconv_gs.compat.minkowski.tensor import SparseTensor, check_tensor
from spconv_gs.compat.minkowski.windowed import MinkowskiModuleBase
from spconv_gs.functional.pool import samples_of
from spconv_gs.nn.norm import batch_norm
from spconv_gs.tensor import check_channels


class MinkowskiBatchNorm(nn.Module):
    def __init__(
        self,
        num_features: int,
        eps: float = 1e-5,
        momentum: float | None = 0.1,
        affine: bool = True,
        track_running_stats: bool = True,
    ) -> None:
        super().__init__()
        self.bn: nn.Module = nn.BatchNorm1d(num_features, eps, momentum, affine, track_running_stats)

    def forward(self, input: Rows) -> Any:
        if not isinstance(input, Rows):
            check_rows(input, type(self).__name__)
        return input._with_features(batch_norm(children(self)["bn"], input._F))


class MinkowskiSyncBatchNorm(MinkowskiBatchNorm):
    def __init__(
        self,
        num_features: int,
        eps: float = 1e-5,
        momentum: float | None = 0.1,
        affine: bool = True,
        track_running_stats: bool = True,
        process_group: Any = None,
    ) -> None:
        nn.Module.__init__(self)
        self.bn = nn.SyncBatchNorm(num_features, eps, momentum, affine, track_running_stats, process_group)

    @classmethod
    def convert_sync_batchnorm(cls, module: nn.Module, process_group: Any = None) -> nn.Module:
        """Replaces each MinkowskiBatchNorm. Torch's own norms elsewhere in the model stay."""
        if isinstance(module, MinkowskiBatchNorm):
            synced = cls(1).train(module.training)
            synced.bn = nn.SyncBatchNorm.convert_sync_batchnorm(module.bn, process_group)
            return synced
        for name, child in module.named_children():
            module.add_module(name, cls.convert_sync_batchnorm(child, process_group))
        return module


class _InstanceNorm(MinkowskiModuleBase):
    eps: float

    def __init__(self, num_features: int) -> None:
        super().__init__()
        self.num_features = num_features
        self.weight, self.bias = nn.Parameter(torch.ones(1, num_features)), nn.Parameter(torch.zeros(1, num_features))

    def reset_parameters(self) -> None:
        nn.init.ones_(self.weight)
        nn.init.zeros_(self.bias)

    def forward(self, input: SparseTensor) -> SparseTensor:
        check_tensor(input, self)
        check_channels(x := input._native(), type(self).__name__, self.num_features)
        samples, features = samples_of(x, type(self).__name__).occupied, x.features.to(accumulator_dtype(x.dtype))
        centred = features - samples.spread(samples.mean(features))
        normalised = centred * samples.spread((samples.mean(centred * centred) + self.eps).rsqrt())
        return input._with_features((normalised * self.weight + self.bias).to(x.dtype))

    def extra_repr(self) -> str:
        return f"nchannels={self.num_features}"


class MinkowskiInstanceNorm(_InstanceNorm):
    eps = 1e-8


class MinkowskiStableInstanceNorm(_InstanceNorm):
    eps = 1e-6
