"""Initialising kernels."""

from typing import Any

import torch
from torch import Tensor, nn


def kaiming_normal_(tensor: Tensor, a: float = 0, mode: Any = "fan_in", nonlinearity: Any = "leaky_relu") -> Tensor:
    """Of a kernel [offsets, in, out]. One with two axes counts as [out, in], as in MinkowskiEngine."""
    in_torchs_layout = tensor.permute(2, 1, 0) if tensor.ndim == 3 else tensor
    values = nn.init.kaiming_normal_(tensor.new_empty(in_torchs_layout.shape), a, mode, nonlinearity)
    with torch.no_grad():
        # In the order of their drawing, so that one seed gives MinkowskiEngine's values.
        return tensor.copy_(values.view(tensor.shape))
