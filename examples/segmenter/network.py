"""A U-Net over voxels, small enough to train on a CPU, with a head that labels each point."""

import itertools

import numpy as np
import torch
from torch import Tensor, nn

import spconv_gs as sg
from segmenter import features
from segmenter.classes import IGNORED, Scheme
from segmenter.files import Cloud

_WIDTHS = (16, 24, 32, 48, 64)


def _normed(conv: nn.Module, channels: int) -> nn.Module:
    return nn.Sequential(conv, sg.nn.BatchNorm(channels), sg.nn.ReLU())


def _smooth(in_channels: int, channels: int) -> nn.Module:
    return _normed(sg.nn.SubMConv3d(in_channels, channels, 3, bias=False), channels)


class Segmenter(nn.Module):
    def __init__(self, scheme: Scheme, voxel_size: float) -> None:
        super().__init__()
        self.scheme, self.voxel_size = scheme, voxel_size
        width, channels = _WIDTHS[0], features.CHANNELS + 2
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
        height_in_voxel = (xyz[:, 2:] / self.voxel_size % 1 - 0.5).float()
        point_features = torch.cat([described, height_in_voxel, torch.ones_like(height_in_voxel)], 1)
        x, inverse = sg.voxelize(xyz, point_features, self.voxel_size, batch)
        x, skips = self.stem(x), []
        for down in self.down:
            skips.append(x)
            x = down(x)
        for up, merge in zip(self.up, self.merge, strict=True):
            x = merge(up(x) + skips.pop())
        # One voxel may hold both ground and the grass on it, so the head sees each point's own features too.
        # Torch sums the gradient of each of these gathers in a fixed order on one kind of device only.
        context = x.features[inverse] if inverse.is_cuda else x.features.index_select(0, inverse)
        return self.head(torch.cat([context, point_features], 1))

    @property
    def device(self) -> torch.device:
        return next(self.parameters()).device

    @torch.no_grad()
    def predict(self, cloud: Cloud) -> np.ndarray:
        """A class for each point of the cloud; a non-finite point is ignored."""
        self.eval()
        xyz, described, finite = features.describe(cloud, self.voxel_size)
        labels = np.full(len(finite), IGNORED)
        labels[finite] = self(xyz.to(self.device), described.to(self.device)).argmax(1).cpu().numpy()
        return labels
