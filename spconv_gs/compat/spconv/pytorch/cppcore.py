"""The arrays that spconv's voxelisers take and give."""

import numpy as np
import torch

__all__ = ["torch_tensor_to_tv"]


class TensorView:
    """The part of a `cumm.tensorview` array that callers use. It holds a torch tensor only on a GPU."""

    def __init__(self, array: np.ndarray | torch.Tensor) -> None:
        self._array = array
        self.shape = list(array.shape)

    def cpu(self) -> "TensorView":
        return torch_tensor_to_tv(torch.as_tensor(self._array).cpu())

    def cuda(self) -> "TensorView":
        return TensorView(torch.as_tensor(self._array).cuda())

    def numpy(self) -> np.ndarray:
        return self.numpy_view().copy()

    def numpy_view(self) -> np.ndarray:
        if not isinstance(self._array, np.ndarray):
            raise TypeError(f"this array is on device {self._array.device}: call cpu() first")
        return self._array


def torch_tensor_to_tv(ten: torch.Tensor) -> TensorView:
    return TensorView(ten.detach().numpy() if ten.is_cpu else ten.detach())
