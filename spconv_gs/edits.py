"""Notices edits to the coordinates that users hold.

Torch's version counter misses `.data`, NumPy views and inference mode, so the values are compared with the engine's.
On a GPU that would stall every layer. There the storage is marked as copy-on-write, with no second owner: torch clears
the mark, and copies nothing, when it hands out the address for writing. Only then are the values compared.
"""

import functools
import operator
import threading
import weakref

import numpy as np
import torch
from torch import Tensor

from spconv_gs._torch import FakeTensor, is_copy_on_write, lazy_clone, version
from spconv_gs.autograd.function import untransformed, unwrapped_coords
from spconv_gs.compiling import is_compiling

_is_markable = operator.attrgetter("is_cuda")
# A storage may be marked again for another watch, so this attribute of it tells the markings apart.
_MARK = "_spconv_gs_mark"
_marking = threading.Lock()
_shown: weakref.WeakValueDictionary[tuple[torch.device, int], "Watch"] = weakref.WeakValueDictionary()


class Watch:
    """Tells whether `tensor` has been edited since it had the values of `original`, which no user can reach."""

    __slots__ = ("__weakref__", "_has_values", "_mark", "_original", "_version", "tensor")

    def __init__(self, tensor: Tensor, original: Tensor) -> None:
        self.tensor = tensor = unwrapped_coords(tensor)
        self._original: Tensor | None = original
        self._version = version(tensor)
        self._has_values = not (isinstance(tensor, FakeTensor) or tensor.is_meta or is_compiling())
        self._mark = _mark(tensor) if self._has_values else None

    @property
    def sees_edits(self) -> bool:
        """With neither values nor a version to go by, it always answers that there was one."""
        return self._has_values or self._version is not None

    @property
    def edited(self) -> bool:
        tensor, mark = self.tensor, self._mark
        if mark is not None and is_copy_on_write(tensor) and getattr(tensor.untyped_storage(), _MARK, None) is mark:
            return False
        if self._original is None or (self._version is not None and version(tensor) != self._version):
            return True
        if not self._has_values or is_compiling():
            return self._version is None
        if _equal(tensor, self._original):
            self._mark = _mark(tensor)
        else:
            self._original = None
        return self._original is None

    def refuse_edits(self) -> None:
        if self.edited:
            raise RuntimeError(
                "this tensor's coords were edited in place, so its maps would be stale. "
                "Make a new SparseTensor from the edited coordinates"
            )


def copy_for_users(coords: Tensor) -> Tensor:
    # With a version counter, most edits need no comparison.
    with torch.inference_mode(False), untransformed():
        return coords.clone()


def show(coords: Tensor) -> Watch:
    """A copy of the engine's coordinates, which must not be edited."""
    watch = Watch(copy_for_users(coords), coords)
    if watch._has_values and len(coords):
        _shown[coords.device, coords.data_ptr()] = watch
    return watch


def refuse_edits_of_shown(coords: Tensor) -> None:
    """For a compiled model, which is given the engine's coordinates alone."""
    if (watch := _shown.get((coords.device, coords.data_ptr()))) is not None:
        watch.refuse_edits()


def _mark(tensor: Tensor) -> object | None:
    """None where writes could pass unseen, as in memory that another library owns."""
    if not (_is_markable(tensor) and (storage := tensor.untyped_storage()).resizable()):
        return None
    with _marking:
        _wrap_record_stream()
        if not (is_copy_on_write(tensor) and hasattr(storage, _MARK)):
            try:
                lazy_clone(tensor)
            except RuntimeError:  # Its allocator keeps a context of its own.
                return None
            setattr(storage, _MARK, object())
        return getattr(storage, _MARK)


@functools.cache
def _wrap_record_stream() -> None:
    """Torch's allocator takes marked memory for another's, and would silently ignore the call."""
    plain = Tensor.record_stream

    @functools.wraps(plain)
    def record_stream(self: Tensor, s: torch.Stream) -> None:
        if is_compiling() or not (is_copy_on_write(self) and hasattr(self.untyped_storage(), _MARK)):
            return plain(self, s)
        with _marking:
            self.data_ptr()
            plain(self, s)
            lazy_clone(self)

    Tensor.record_stream = record_stream  # type: ignore[method-assign, assignment]


def _equal(tensor: Tensor, original: Tensor) -> bool:
    with untransformed():
        if tensor.is_cpu:  # NumPy takes a third of the time.
            return np.array_equal(np.from_dlpack(tensor), np.from_dlpack(original))
        return tensor.equal(original)
