"""Triton's kernels on Ascend's NPUs."""
