"""Layers that act on each row alone, of a sparse tensor or a field."""

from typing import Any

import torch
from torch import nn

from spconv_gs._torch import children
from spconv_gs.compat.minkowski.rows import Rows, check_rows
from spconv_gs.compat.minkowski.windowed import MinkowskiModuleBase


class MinkowskiLinear(nn.Module):
    def __init__(self, in_features: int, out_features: int, bias: bool = True) -> None:
        super().__init__()
        self.linear = nn.Linear(in_features, out_features, bias)

    def forward(self, input: Rows) -> Any:
        check_rows(input, type(self).__name__)
        return input._with_features(children(self)["linear"](input._F))


class MinkowskiSinusoidal(MinkowskiModuleBase):
    def __init__(self, in_channel: int, out_channel: int) -> None:
        super().__init__()
        self.in_channel, self.out_channel = in_channel, out_channel
        self.kernel, self.bias, self.coef = (nn.Parameter(torch.rand(rows, out_channel)) for rows in (in_channel, 1, 1))

    def forward(self, input: Rows) -> Any:
        check_rows(input, type(self).__name__)
        return input._with_features(self.coef * (input._F @ self.kernel + self.bias).sin())


class MinkowskiNonlinearityBase(MinkowskiModuleBase):
    """Holds a `MODULE` of torch, made from its arguments."""

    MODULE: Any = None

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__()
        self.module = self.MODULE(*args, **kwargs)

    def forward(self, input: Rows) -> Any:
        if not isinstance(input, Rows):
            check_rows(input, type(self).__name__)
        return input._with_features(children(self)["module"](input._F))


_IN_TORCH = """ELU Hardshrink Hardsigmoid Hardtanh Hardswish LeakyReLU LogSigmoid PReLU ReLU ReLU6 RReLU SELU CELU GELU
Sigmoid SiLU Softplus Softshrink Softsign Tanh Tanhshrink Threshold Softmin Softmax LogSoftmax Dropout AlphaDropout"""
ACTIVATIONS: dict[str, Any] = {
    f"Minkowski{name}": type(f"Minkowski{name}", (MinkowskiNonlinearityBase,), {"MODULE": getattr(nn, name)})
    for name in _IN_TORCH.split()
}
globals().update(ACTIVATIONS)
