"""The CUTLASS back end. Its sources are in csrc/cuda."""
