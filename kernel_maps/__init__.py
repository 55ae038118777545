"""Kernel maps for sparse convolution: coordinates in, per-offset row pairs out."""

from kernel_maps.kernel_map import KernelMap, build

__all__ = ["KernelMap", "build"]
