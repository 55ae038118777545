"""Residual blocks."""

from spconv_gs.compat.minkowski.modules import resnet_block, senet_block

__all__ = ["resnet_block", "senet_block"]
