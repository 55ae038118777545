"""The arrays that `Point2VoxelCPU3d` takes."""

from spconv_gs.compat.spconv.utils import TensorView

Tensor = from_numpy = TensorView
