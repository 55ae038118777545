"""Tensors at made-up addresses, which stand for a GPU's. Those with real memory are constants, or pinned."""

import bisect
from typing import Any

import torch
from torch import Tensor

from spconv_gs import _torch
from spconv_gs.exporting.file import Kind
from spconv_gs.exporting.gpu.commands import Recording
from spconv_gs.exporting.memory import Buffer
from spconv_gs.exporting.network import Unexportable
from spconv_gs.inference.values import leaves

# No memory lies there, and no size or pair of sizes looks like it, so a kernel's parameters show which words are such.
_FIRST_ADDRESS, _BUFFER_BITS = 0x5A47 << 48, 36
_EMPTY = {"empty", "empty_like", "empty_strided", "new_empty", "new_empty_strided"}
_FILLED = {"zeros": 0, "zeros_like": 0, "new_zeros": 0, "zero_": 0, "ones": 1, "new_ones": 1}
_FILLED_WITH_LAST = {"full", "full_like", "new_full", "fill_"}
_VIEWS = {"_unsafe_view", "_reshape_alias"}


class Tensors(_torch.DispatchMode):
    def __init__(self, recording: Recording) -> None:
        super().__init__()
        self._recording = recording
        self.buffers: list[Buffer] = []
        # Whole storages, as bytes, by their addresses in ascending order.
        self._real: list[Tensor] = []

    def note(self, tensor: Tensor) -> None:
        """A kernel may be given its address."""
        storage = tensor.untyped_storage()
        if storage.nbytes() and self.owner_of(storage.data_ptr()) is None:
            with _torch.no_dispatch_modes():
                bisect.insort(self._real, torch.empty(0, dtype=torch.uint8).set_(storage), key=Tensor.data_ptr)

    def owner_of(self, address: int) -> tuple[Buffer | Tensor, int] | None:
        """With the offset into it."""
        number, offset = divmod(address - _FIRST_ADDRESS, 1 << _BUFFER_BITS)
        if 0 <= number < len(self.buffers):
            return self.buffers[number], offset
        if at := bisect.bisect(self._real, address, key=Tensor.data_ptr):
            real = self._real[at - 1]
            if (offset := address - real.data_ptr()) < real.numel():
                return real, offset
        return None

    def __torch_dispatch__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name, kwargs = function.__name__.partition(".")[0], kwargs or {}
        operands = [leaf for leaf in leaves((args, kwargs)) if isinstance(leaf, Tensor)]
        if name in _EMPTY:
            return self._allocated(function(*args, **kwargs))
        if name.endswith("_") and not _is_made_up(args[0]) and not any(map(_is_made_up, operands)):
            return function(*args, **kwargs)
        if name in _FILLED or (name in _FILLED_WITH_LAST and not isinstance(args[-1], Tensor)):
            out = args[0] if name.endswith("_") else self._allocated(function(*args, **kwargs))
            return self._fill(out, _FILLED.get(name, args[-1]))
        if function.is_view or name in _VIEWS or not any(map(_is_made_up, operands)):
            result = function(*args, **kwargs)
            for tensor in leaves(result):
                if isinstance(tensor, Tensor):
                    self.note(tensor)
            return result
        if name == "copy_" and _alike(*args[:2]):
            addresses = [args[1].data_ptr(), args[0].data_ptr()]
            self._recording.current.add(Kind.COPY, (args[0].nbytes,), addresses)
            return args[0]
        raise Unexportable(f"on a GPU this step needs torch's `{name}`, which the runtime does not have")

    def _allocated(self, like: Tensor) -> Tensor:
        if like.is_meta:
            return like
        if (size := like.untyped_storage().nbytes()) >= 1 << _BUFFER_BITS:
            raise Unexportable(f"a tensor would take {size} bytes: lower max_voxels")
        self.buffers.append(Buffer(size))
        storage = _torch.storage_at(_FIRST_ADDRESS + (len(self.buffers) - 1 << _BUFFER_BITS), like.device, size)
        return like.new_empty(0).set_(storage, 0, like.shape, like.stride())

    def _fill(self, out: Tensor, value: Any) -> Tensor:
        words = torch.full((8 // out.itemsize,), value, dtype=out.dtype).view(torch.int32).tolist()
        # A whole buffer has room up to the next word.
        whole = out.nbytes == out.untyped_storage().nbytes()
        if words[0] != words[1] or not out.is_contiguous() or not (whole or (out.data_ptr() | out.nbytes) % 4 == 0):
            raise Unexportable("on a GPU this step needs torch's `fill_`, which the runtime does not have")
        if out.nbytes:
            self._recording.current.add(Kind.FILL, (-(-out.nbytes // 4), words[0] % 2**32), [out.data_ptr()])
        return out


def holds_addresses(constant: Tensor) -> bool:
    """A weight may have such a word by chance, but its others are then no small numbers."""
    words = constant[: len(constant) // 8 * 8].view(torch.int64)
    made_up = words >> 48 == _FIRST_ADDRESS >> 48
    return bool(made_up.any() and (made_up | (words >> 48 == 0)).all())


def _is_made_up(tensor: Tensor) -> bool:
    return tensor.untyped_storage().data_ptr() >= _FIRST_ADDRESS


def _alike(out: Tensor, source: Tensor) -> bool:
    return (out.dtype, out.shape) == (source.dtype, source.shape) and out.is_contiguous() and source.is_contiguous()
