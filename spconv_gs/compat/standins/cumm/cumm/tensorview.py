"""The arrays that `Point2VoxelCPU3d` takes."""

from spconv_gs.compat.missing import explain_missing_names
from spconv_gs.compat.spconv.pytorch.cppcore import TensorView

Tensor = from_numpy = TensorView
__all__ = ["Tensor", "from_numpy"]

explain_missing_names("cumm", "cumm", {})
