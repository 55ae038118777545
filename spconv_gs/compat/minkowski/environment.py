"""What programs ask of MinkowskiEngine's build and tell its allocator."""

from typing import Any

import torch

from spconv_gs.compat.minkowski.modes import GPUMemoryAllocatorType


def is_cuda_available() -> bool:
    return torch.cuda.is_available()


def cuda_version() -> int:
    """That of torch's build, as 12040 for 12.4, or -1."""
    if torch.version.cuda is None:
        return -1
    major, minor, *_ = map(int, torch.version.cuda.split("."))
    return 1000 * major + 10 * minor


def get_gpu_memory_info() -> tuple[int, int]:
    """Free and total bytes."""
    return torch.cuda.mem_get_info()


def set_gpu_allocator(backend: Any) -> None:
    """Memory always comes from torch's allocator."""
    GPUMemoryAllocatorType(backend)
