"""A U-Net over voxels, small enough to train on a CPU, with a head that labels each point."""

import itertools

import torch
from torch import Tensor, nn

import spconv_gs as sg
from spconv_gs.segmentation import features
from spconv_gs.segmentation.classes import Scheme

_WIDTHS = (16, 24, 32, 48, 64)
# How far the network sees beyond a column, in columns: 47 voxels, of which the deepest level gives 32.
REACH = 3


def _normed(conv: nn.Module, channels: int) -> nn.Module:
    return nn.Sequential(conv, sg.nn.BatchNorm(channels), sg.nn.ReLU())


def _smooth(in_channels: int, channels: int) -> nn.Module:
    return _normed(sg.nn.SubMConv3d(in_channels, channels, 3, bias=False), channels)


class Segmenter(nn.Module):
    width = _WIDTHS[0]
    # Whether the voxel size is known to be in metres.
    has_unit = True

    def __init__(self, scheme: Scheme, voxel_size: float, chosen: features.Chosen | None = None) -> None:
        super().__init__()
        self.scheme, self.voxel_size, self.chosen = scheme, voxel_size, chosen or features.Chosen()
        width, channels = self.width, features.FIXED_CHANNELS + len(self.chosen.scales) + 2
        self.stem = _smooth(channels, width)
        self.down, self.up, self.merge = nn.ModuleList(), nn.ModuleList(), nn.ModuleList()
        for fine, coarse in itertools.pairwise(_WIDTHS):
            halve = _normed(sg.nn.Conv3d(fine, coarse, 2, stride=2, bias=False), coarse)
            self.down.append(nn.Sequential(halve, _smooth(coarse, coarse)))
            self.up.insert(0, _normed(sg.nn.InverseConv3d(coarse, fine, 2, stride=2, bias=False), fine))
            self.merge.insert(0, _smooth(fine, fine))
        self.head = nn.Sequential(nn.Linear(width + channels, 32), nn.ReLU(), nn.Linear(32, len(scheme.classes)))

    def forward(self, xyz: Tensor, described: Tensor, batch: Tensor | None = None) -> Tensor:
        """Logits for each point."""
        own = self.point_features(xyz, described)
        x, inverse = sg.voxelize(xyz, own, self.voxel_size, batch)
        context = self.context(x)
        # Torch sums the gradient of each of these gathers in a fixed order on one kind of device only.
        return self.classify(context[inverse] if inverse.is_cuda else context.index_select(0, inverse), own)

    def point_features(self, xyz: Tensor, described: Tensor) -> Tensor:
        # A tensor as divisor, as in `voxelize`: a GPU multiplies by a scalar's reciprocal, which rounds otherwise.
        height_in_voxel = (xyz[:, 2:] / xyz.new_full((1,), self.voxel_size) % 1 - 0.5).float()
        return torch.cat([described, height_in_voxel, torch.ones_like(height_in_voxel)], 1)

    def context(self, x: sg.SparseTensor) -> Tensor:
        """What the U-Net makes of each voxel's surroundings."""
        x, skips = self.stem(x), []
        for down in self.down:
            skips.append(x)
            x = down(x)
        for up, merge in zip(self.up, self.merge, strict=True):
            x = merge(up(x) + skips.pop())
        return x.features

    def classify(self, context: Tensor, own: Tensor) -> Tensor:
        # One voxel may hold both ground and the grass on it, so the head sees each point's own features too.
        return self.head(torch.cat([context, own], 1))

    @property
    def device(self) -> torch.device:
        return next(self.parameters()).device
