"""Our layers and MinkUNet again on spconv, with the same weights."""

import contextlib
import copy
from typing import Any
from unittest import mock

import torch
from torch import Tensor, nn

import spconv_gs as sg

try:
    import spconv.pytorch as spconv
except ImportError:
    spconv = None

INSTALLED = spconv is not None


def computing_in(precision: str) -> contextlib.AbstractContextManager[Any]:
    """spconv does not follow torch's switches."""
    if not INSTALLED:
        return contextlib.nullcontext()
    return mock.patch("spconv.constants.SPCONV_ALLOW_TF32", precision == "tf32")


def tensor_maker(coords: Tensor) -> Any:
    """spconv needs a shape, and drops the last slab of an odd one."""
    shape, batch_size = ((coords[:, 1:].amax(0) // 16 + 1) * 16).tolist(), int(coords[:, 0].max()) + 1
    return lambda features: spconv.SparseConvTensor(features, coords, shape, batch_size)


def layer(conv: Any, key: str) -> nn.Module:
    sizes = (conv.in_channels, conv.out_channels, conv.kernel_size)
    if isinstance(conv, sg.nn.Conv3d):
        twin = spconv.SparseConv3d(*sizes, conv.stride, bias=False, indice_key=key)
    else:
        kind = spconv.SubMConv3d if isinstance(conv, sg.nn.SubMConv3d) else spconv.SparseInverseConv3d
        twin = kind(*sizes, bias=False, indice_key=key)
    twin.weight = copy.deepcopy(conv.weight)
    return twin


class MinkUNet(nn.Module):
    def __init__(self, ours: sg.models.MinkUNet) -> None:
        super().__init__()
        net: Any = copy.deepcopy(ours)
        self.net = net
        net.stem.conv = layer(net.stem.conv, "stem")
        for level in range(4):
            for resample in (net.down[level], net.up[3 - level]):
                resample.conv = layer(resample.conv, f"down{level}")
            for stage, key in ((net.encoder[level], f"subm{level + 1}"), (net.decoder[3 - level], f"subm{level}")):
                for part in (part for block in stage for part in (block.first, block.second)):
                    part.conv = layer(part.conv, key)

    def forward(self, x: Any) -> Any:
        net = self.net
        x, skips = _normed(net.stem, x), []
        for down, stage in zip(net.down, net.encoder, strict=True):
            skips.append(x.features)
            x = _stage(stage, _normed(down, x))
        for up, stage in zip(net.up, net.decoder, strict=True):
            x = _normed(up, x)
            x = _stage(stage, x.replace_feature(torch.cat([x.features, skips.pop()], 1)))
        return x.replace_feature(nn.functional.linear(x.features, net.head.weight, net.head.bias))


def _normed(part: Any, x: Any, residual: Tensor | None = None) -> Any:
    y = part.conv(x)
    features = part.norm.bn(y.features)
    return y.replace_feature((features if residual is None else features + residual).relu())


def _stage(blocks: Any, x: Any) -> Any:
    for block in blocks:
        residual = x.features
        if not isinstance(block.shortcut, nn.Identity):
            residual = block.shortcut[1].bn(nn.functional.linear(residual, block.shortcut[0].weight))
        x = _normed(block.second, _normed(block.first, x), residual)
    return x
