"""`flex_gemm.ops`."""

from spconv_gs.compat.flex_gemm.ops import grid_sample, spconv

__all__ = ["grid_sample", "spconv"]
