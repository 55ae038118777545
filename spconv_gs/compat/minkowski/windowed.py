"""What convolutions and local pools share: a window, and the choice of their outputs."""

from typing import Any

from torch import Tensor, nn

from spconv_gs.compat.minkowski.coordinates import CoordinateMapKey, Voxels
from spconv_gs.compat.minkowski.kernels import KernelGenerator, Window, check_dimension
from spconv_gs.compat.minkowski.tensor import SparseTensor

Onto = Tensor | CoordinateMapKey | SparseTensor | None


class MinkowskiModuleBase(nn.Module):
    pass


class Windowed(MinkowskiModuleBase):
    def __init__(self, window: tuple[Any, Any, Any], generator: Any, is_transpose: bool, dimension: Any) -> None:
        """`window` has the size, stride and dilation. A generator takes its place."""
        super().__init__()
        check_dimension(dimension)
        self.kernel_generator: KernelGenerator = generator or KernelGenerator(*window, dimension=dimension)
        self.is_transpose, self.dimension = is_transpose, dimension

    def _outputs(self, x: SparseTensor, window: Window, onto: Onto, expand: bool, stride_of_given: int) -> Voxels:
        manager = x._manager
        if len(window.size) != manager.D:
            raise ValueError(f"this {type(self).__name__} has dimension {len(window.size)}, and its input {manager.D}")
        if onto is None:
            return manager._outputs(x._sites, window, self.is_transpose, expand, x._F.dtype)
        if isinstance(onto, SparseTensor):
            x._check_manager(onto, "a layer onto another tensor's coordinates")
            return onto._sites
        if isinstance(onto, CoordinateMapKey):
            if not onto.is_key_set():
                onto.set_key(*self._outputs(x, window, None, expand, stride_of_given).name)
            return manager._find(onto)
        # A stride of 0 with no string would be taken for the voxels of a global pool.
        return manager._insert(onto, stride_of_given, "" if stride_of_given else "given", x._F.dtype)[0]

    def extra_repr(self) -> str:
        return self.kernel_generator.describe()
