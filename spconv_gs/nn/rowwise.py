"""Layers that act on the features alone, with the arguments of their namesakes in torch.nn."""

from typing import Any

from torch import nn

from spconv_gs.tensor import SparseTensor, check_sparse, on_grid


class BatchNorm(nn.Module):
    """Normalises each channel over all voxels of the batch.

    The plain `BatchNorm1d` is its child `bn`, where `convert_sync_batchnorm` can replace it.
    """

    def __init__(self, num_features: int, *args: Any, **kwargs: Any) -> None:
        super().__init__()
        self.bn = nn.BatchNorm1d(num_features, *args, **kwargs)

    def forward(self, x: SparseTensor) -> SparseTensor:
        _check_channels(x, self, self.bn.num_features)
        return on_grid(self.bn(x.features), x._grid)


class _OnFeatures(nn.Module):
    """Runs the torch layer that follows it among a class's bases on the features."""

    def forward(self, x: Any) -> Any:
        check_sparse(x, type(self).__name__)
        return on_grid(super().forward(x.features), x._grid)


class Linear(_OnFeatures, nn.Linear):
    def forward(self, x: Any) -> Any:
        _check_channels(x, self, self.in_features)
        return super().forward(x)


class ELU(_OnFeatures, nn.ELU):
    pass


class GELU(_OnFeatures, nn.GELU):
    pass


class LeakyReLU(_OnFeatures, nn.LeakyReLU):
    pass


class ReLU(_OnFeatures, nn.ReLU):
    pass


class SiLU(_OnFeatures, nn.SiLU):
    pass


class Sigmoid(_OnFeatures, nn.Sigmoid):
    pass


class Tanh(_OnFeatures, nn.Tanh):
    pass


def _check_channels(x: SparseTensor, layer: nn.Module, channels: int) -> None:
    check_sparse(x, type(layer).__name__)
    if x.features.shape[1] != channels:
        raise ValueError(
            f"{type(layer).__name__} takes {channels} channels but the features have {x.features.shape[1]}"
        )
