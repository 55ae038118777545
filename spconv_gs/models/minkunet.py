"""The residual U-Net of Choy, Gwak and Savarese, "4D Spatio-Temporal ConvNets" (2019)."""

from collections import OrderedDict
from typing import Any

import torch

from kernel_maps.geometry import MAX_DIMENSIONS, per_axis
from spconv_gs import nn
from spconv_gs.nn.conv import _Convolution
from spconv_gs.tensor import SparseTensor, cat

_STEM_WIDTH = 32
_ENCODER_WIDTHS = (32, 64, 128, 256)
_BLOCKS = {
    "14": (1,) * 8,
    "18": (2,) * 8,
    "34": (2, 3, 4, 6, 2, 2, 2, 2),
    "50": (2, 3, 4, 6, 2, 2, 2, 2),
    "101": (2, 3, 4, 23, 2, 2, 2, 2),
}
_DECODER_WIDTHS = {
    **dict.fromkeys(("14", "18", "34", "34C", "50", "101"), (256, 128, 96, 96)),
    **dict.fromkeys(("14A", "18A"), (128, 128, 96, 96)),
    **dict.fromkeys(("14B", "18B"), (128, 128, 128, 128)),
    **dict.fromkeys(("14D", "18D"), (384, 384, 384, 384)),
    "14C": (192, 192, 128, 128),
    "34A": (256, 128, 64, 64),
    "34B": (256, 128, 64, 32),
}


def _normed(layer: torch.nn.Module, channels: int) -> nn.FusedBlock:
    return nn.FusedBlock(OrderedDict(conv=layer, norm=nn.BatchNorm(channels), activation=nn.ReLU()))


def _convolution(kind: str, ndim: int, in_channels: int, channels: int, size: int, stride: int = 1) -> nn.FusedBlock:
    return _normed(getattr(nn, f"{kind}{ndim}d")(in_channels, channels, size, stride, bias=False), channels)


def _shortcut(in_channels: int, channels: int) -> torch.nn.Module:
    if in_channels == channels:
        return torch.nn.Identity()
    return nn.FusedBlock(nn.Linear(in_channels, channels, bias=False), nn.BatchNorm(channels))


class _Block(torch.nn.Module):
    expansion = 1

    def __init__(self, in_channels: int, channels: int, ndim: int) -> None:
        super().__init__()
        self.first = _convolution("SubMConv", ndim, in_channels, channels, 3)
        self.second = _convolution("SubMConv", ndim, channels, channels, 3)
        self.shortcut = _shortcut(in_channels, channels)

    def forward(self, x: SparseTensor) -> SparseTensor:
        return self.second(self.first(x), self.shortcut(x))


class _Bottleneck(torch.nn.Module):
    expansion = 4

    def __init__(self, in_channels: int, channels: int, ndim: int) -> None:
        super().__init__()
        wide = channels * self.expansion
        self.first = _normed(nn.Linear(in_channels, channels, bias=False), channels)
        self.second = _convolution("SubMConv", ndim, channels, channels, 3)
        self.third = _normed(nn.Linear(channels, wide, bias=False), wide)
        self.shortcut = _shortcut(in_channels, wide)

    def forward(self, x: SparseTensor) -> SparseTensor:
        return self.third(self.second(self.first(x)), self.shortcut(x))


class MinkUNet(torch.nn.Module):
    """Logits for each voxel, in the input's row order. With `num_classes=None`, the features before the head.

    In `variant`, such as "18" or "34C", the number sets the depth and the letter the decoder's widths.
    """

    def __init__(
        self, in_channels: int, num_classes: int | None, variant: str = "34C", *, ndim: int = 3, stem_size: int = 5
    ) -> None:
        super().__init__()
        if variant not in _DECODER_WIDTHS:
            raise ValueError(f"variant must be one of {sorted(_DECODER_WIDTHS)}, got {variant!r}")
        (ndim,) = per_axis("ndim", ndim, 1, 1, MAX_DIMENSIONS)
        depth = variant.rstrip("ABCD")
        counts, block = iter(_BLOCKS[depth]), _Block if int(depth) < 50 else _Bottleneck

        def stage(in_channels: int, width: int) -> torch.nn.Module:
            inputs = [in_channels] + [width * block.expansion] * (next(counts) - 1)
            return torch.nn.Sequential(*(block(channels, width, ndim) for channels in inputs))

        self.stem = _convolution("SubMConv", ndim, in_channels, _STEM_WIDTH, stem_size)
        self.down, self.encoder = torch.nn.ModuleList(), torch.nn.ModuleList()
        self.up, self.decoder = torch.nn.ModuleList(), torch.nn.ModuleList()
        channels, skips = _STEM_WIDTH, []
        for width in _ENCODER_WIDTHS:
            skips.append(channels)
            self.down.append(_convolution("Conv", ndim, channels, channels, 2, 2))
            self.encoder.append(stage(channels, width))
            channels = width * block.expansion
        for width in _DECODER_WIDTHS[variant]:
            self.up.append(_convolution("InverseConv", ndim, channels, width, 2, 2))
            self.decoder.append(stage(width + skips.pop(), width))
            channels = width * block.expansion
        self.head = torch.nn.Identity() if num_classes is None else nn.Linear(channels, num_classes)
        # As the authors do: He's initialisation, by fan-out.
        for layer in self.modules():
            if isinstance(layer, _Convolution) and not layer.transposed:
                torch.nn.init.kaiming_normal_(layer.torch_weight, mode="fan_out", nonlinearity="relu")

    @property
    def feature_channels(self) -> list[int]:
        """Of each tensor that `forward_features` returns."""
        stages: list[Any] = [self.encoder[-1], *self.decoder]
        return [stage[-1].second.norm.num_features * stage[-1].expansion for stage in stages]

    def forward(self, x: SparseTensor) -> SparseTensor:
        x, skips = self._encoded(x)
        for up, stage in zip(self.up, self.decoder, strict=True):
            x = stage(cat([up(x), skips.pop()]))
        return self.head(x)

    def forward_features(self, x: SparseTensor) -> list[SparseTensor]:
        """The features at strides 16, 8, 4, 2 and 1, on the way up and without the head."""
        x, skips = self._encoded(x)
        levels = [x]
        for up, stage in zip(self.up, self.decoder, strict=True):
            levels.append(stage(cat([up(levels[-1]), skips.pop()])))
        return levels

    def _encoded(self, x: SparseTensor) -> tuple[SparseTensor, list[SparseTensor]]:
        x, skips = self.stem(x), []
        for down, stage in zip(self.down, self.encoder, strict=True):
            skips.append(x)
            x = stage(down(x))
        return x, skips
