"""Initialising kernels."""

from typing import Any

import torch
from torch import Tensor, nn


def kaiming_normal_(tensor: Tensor, a: float = 0, mode: Any = "fan_in", nonlinearity: Any = "leaky_relu") -> Tensor:
    """Of a kernel [offsets, in, out]. One with two axes counts as [out, in], as in MinkowskiEngine."""
    if tensor.ndim != 3 or mode.lower() not in ("fan_in", "fan_out"):  # Torch names the modes in its error.
        return nn.init.kaiming_normal_(tensor, a, mode, nonlinearity)
    offsets, in_channels, out_channels = tensor.shape
    fan = offsets * (in_channels if mode.lower() == "fan_in" else out_channels)
    with torch.no_grad():
        return tensor.normal_(0, nn.init.calculate_gain(nonlinearity, a) / fan**0.5)
