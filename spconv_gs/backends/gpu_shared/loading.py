"""Copies a call's inputs into a graph's buffers, which the GPU waits for."""

from collections.abc import Callable

from torch import Tensor

from spconv_gs._torch import is_copy_on_write
from spconv_gs.backends.jit.launch import NVIDIA, stream_of
from spconv_gs.backends.launcher import copier


def loader(buffer: Tensor) -> Callable[[Tensor], object]:
    """As `StaticMaps.loader`. The driver's copy spares the host torch's slicing and dispatch."""

    def through_torch(tensor: Tensor) -> Tensor:
        return (buffer[: tensor.shape[0]] if buffer.ndim else buffer).copy_(tensor)

    if not (NVIDIA and buffer.is_cuda) or buffer.is_complex():
        return through_torch
    index, most = buffer.get_device(), buffer.nbytes
    copy, kind = copier(buffer.data_ptr(), index), (buffer.dtype, index, buffer.shape[1:])

    def load(tensor: Tensor) -> object:
        # Asking for its address would make a lazy copy a real one.
        is_plain = tensor.is_contiguous() and not is_copy_on_write(tensor)
        fits = (tensor.dtype, tensor.get_device(), tensor.shape[1:]) == kind and 0 < (size := tensor.nbytes) <= most
        if is_plain and fits and (stream := stream_of(index)) is not None:
            return copy(tensor.data_ptr(), size, stream)
        return through_torch(tensor)

    return load
