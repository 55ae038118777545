"""The arrays that `Point2VoxelCPU3d` takes."""

from spconv_gs.compat.spconv.pytorch.cppcore import TensorView

Tensor = from_numpy = TensorView
