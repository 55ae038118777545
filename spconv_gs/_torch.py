"""Every private name of torch that the package uses. A release that moves one needs a change here alone.

Those that a layer calls are the C functions themselves, as a wrapper would cost the host more than they do.
"""

from typing import Any

import torch
from torch.utils import _pytree as pytree

_C: Any = torch._C

# A build without CUDA lacks these.
current_device: Any = getattr(_C, "_cuda_getDevice", None)
current_stream: Any = getattr(_C, "_cuda_getCurrentRawStream", None)
is_capturing: Any = getattr(_C, "_cuda_isCurrentStreamCapturing", None)
storage_at = _C._construct_storage_from_data_pointer

dispatch_modes = _C._len_torch_dispatch_stack

__all__ = ["pytree"]
