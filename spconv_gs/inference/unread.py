"""Stand-ins for what a model may only pass on, such as a frame's name in a dict that it copies."""

import enum
from typing import Any, NoReturn

import numpy as np
import torch
from torch import Tensor

from spconv_gs.inference.adapters import adapter_for
from spconv_gs.inference.values import Untraceable

# Code tells these apart with `is`, which no stand-in would notice.
_SINGLETONS = (type(None), bool, enum.Enum, torch.dtype, np.dtype)
_USES = """eq ne lt le gt ge hash bool len iter contains getitem setitem delitem setattr delattr str repr format int
    float index round neg abs array add radd sub rsub mul rmul truediv rtruediv floordiv rfloordiv mod rmod pow rpow"""


class Unread:
    """Any use ends the recording, and the next one gets the object itself."""

    def __init__(self, given: Any, used: set[int]) -> None:
        object.__setattr__(self, "held", (given, used))

    def __getattribute__(self, name: str) -> Any:
        return type(object.__getattribute__(self, "held")[0]) if name == "__class__" else _use(self)


class UnreadSizes(Unread):
    """For an array of integers, which may be listed, as a sparse tensor does with its shape."""

    def __init__(self, given: Any, used: set[int], numbers: list[Any]) -> None:
        super().__init__(given, used)
        object.__setattr__(self, "tolist", numbers.copy)

    def __getattribute__(self, name: str) -> Any:
        return (object if name == "tolist" else Unread).__getattribute__(self, name)


def _use(unread: Unread, *_: Any) -> NoReturn:
    given, used = object.__getattribute__(unread, "held")
    used.add(id(given))
    raise Untraceable("it uses an entry")


for _name in _USES.split():
    setattr(Unread, f"__{_name}__", _use)


def may_go_unread(given: Any) -> bool:
    """Tensors and what holds them by name are followed as they are."""
    followed = isinstance(given, (*_SINGLETONS, Tensor, tuple, dict)) or adapter_for(type(given))
    return not (followed or callable(given) or type(given) is object)
