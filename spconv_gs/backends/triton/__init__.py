"""Triton kernels: map building, convolution and the weight gradient."""
