"""Layers that act on each row alone, with the arguments of their namesakes in torch.nn."""

from typing import Any

from torch import nn

from spconv_gs.tensor import check_channels, check_sparse, on_grid


class _OnFeatures(nn.Module):
    """Runs the torch layer that follows it among a class's bases on the features."""

    def forward(self, x: Any) -> Any:
        check_sparse(x, type(self).__name__)
        return on_grid(super().forward(x.features), x._grid)


class Linear(_OnFeatures, nn.Linear):
    def forward(self, x: Any) -> Any:
        check_channels(x, "Linear", self.in_features)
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


class LayerNorm(_OnFeatures, nn.LayerNorm):
    pass


class Dropout(_OnFeatures, nn.Dropout):
    pass
