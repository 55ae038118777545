"""Whole networks."""

from spconv_gs.models.minkunet import MinkUNet

__all__ = ["MinkUNet"]
