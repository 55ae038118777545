"""The native CPU back end. Its kernels are in csrc/cpu."""
