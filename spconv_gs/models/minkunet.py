"""The residual U-Net of Choy, Gwak and Savarese, "4D Spatio-Temporal ConvNets" (2019)."""

from collections import OrderedDict

import torch

from spconv_gs import nn
from spconv_gs.tensor import SparseTensor, cat

_STEM_WIDTH = 32
_ENCODER_WIDTHS = (32, 64, 128, 256)
_BLOCKS = {"14": (1,) * 8, "18": (2,) * 8, "34": (2, 3, 4, 6, 2, 2, 2, 2)}
_DECODER_WIDTHS = {
    "14": (256, 128, 96, 96),
    "14A": (128, 128, 96, 96),
    "18": (256, 128, 96, 96),
    "18A": (128, 128, 96, 96),
    "34": (256, 128, 96, 96),
    "34A": (256, 128, 64, 64),
    "34B": (256, 128, 64, 32),
    "34C": (256, 128, 96, 96),
}


def _normed(layer: torch.nn.Module, channels: int) -> nn.FusedBlock:
    return nn.FusedBlock(OrderedDict(conv=layer, norm=nn.BatchNorm(channels), activation=nn.ReLU()))


class _Block(torch.nn.Module):
    def __init__(self, in_channels: int, channels: int) -> None:
        super().__init__()
        self.first = _normed(nn.SubMConv3d(in_channels, channels, 3, bias=False), channels)
        self.second = _normed(nn.SubMConv3d(channels, channels, 3, bias=False), channels)
        self.shortcut: torch.nn.Module = torch.nn.Identity()
        if in_channels != channels:
            self.shortcut = nn.FusedBlock(nn.Linear(in_channels, channels, bias=False), nn.BatchNorm(channels))

    def forward(self, x: SparseTensor) -> SparseTensor:
        return self.second(self.first(x), self.shortcut(x))


def _stage(in_channels: int, channels: int, blocks: int) -> torch.nn.Module:
    return torch.nn.Sequential(*(_Block(channels if block else in_channels, channels) for block in range(blocks)))


class MinkUNet(torch.nn.Module):
    """Logits for each voxel of a 3-d tensor, in its row order.

    `variant` is "14", "14A", "18", "18A", "34", "34A", "34B" or "34C": the number sets the depth and the
    letter the decoder's widths.
    """

    def __init__(self, in_channels: int, num_classes: int, variant: str = "34C") -> None:
        super().__init__()
        if variant not in _DECODER_WIDTHS:
            raise ValueError(f"variant must be one of {list(_DECODER_WIDTHS)}, got {variant!r}")
        blocks = iter(_BLOCKS[variant[:2]])
        self.stem = _normed(nn.SubMConv3d(in_channels, _STEM_WIDTH, 5, bias=False), _STEM_WIDTH)
        self.down, self.encoder = torch.nn.ModuleList(), torch.nn.ModuleList()
        self.up, self.decoder = torch.nn.ModuleList(), torch.nn.ModuleList()
        channels, skips = _STEM_WIDTH, []
        for width in _ENCODER_WIDTHS:
            skips.append(channels)
            self.down.append(_normed(nn.Conv3d(channels, channels, 2, stride=2, bias=False), channels))
            self.encoder.append(_stage(channels, width, next(blocks)))
            channels = width
        for width in _DECODER_WIDTHS[variant]:
            self.up.append(_normed(nn.InverseConv3d(channels, width, 2, stride=2, bias=False), width))
            self.decoder.append(_stage(width + skips.pop(), width, next(blocks)))
            channels = width
        self.head = nn.Linear(channels, num_classes)
        # As the authors do: He's initialisation, by fan-out.
        for layer in self.modules():
            if isinstance(layer, nn.SubMConv3d | nn.Conv3d):
                torch.nn.init.kaiming_normal_(layer.torch_weight, mode="fan_out", nonlinearity="relu")

    def forward(self, x: SparseTensor) -> SparseTensor:
        x, skips = self.stem(x), []
        for down, stage in zip(self.down, self.encoder, strict=True):
            skips.append(x)
            x = stage(down(x))
        for up, stage in zip(self.up, self.decoder, strict=True):
            x = stage(cat([up(x), skips.pop()]))
        return self.head(x)
