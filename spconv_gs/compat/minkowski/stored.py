"""Has pickles name this package's classes by a kind, as `stored_classes` does for those that are always imported."""

import copyreg
import enum
import sys
from collections.abc import Callable
from typing import Any

from torch import nn

from spconv_gs import serialization
from spconv_gs.compat.minkowski.kernels import KernelGenerator
from spconv_gs.compat.minkowski.quantization import Merged
from spconv_gs.inference.adapters import TYPES

# Stored files fix these names and arguments.
READERS: dict[str, Callable[..., Any]] = {}


def register(package: str) -> None:
    modules = [module for name, module in sys.modules.items() if name.startswith(f"{package}.")]
    for cls in {each for module in modules for each in vars(module).values() if isinstance(each, type)}:
        if cls.__module__.startswith(package) and not cls.__name__.startswith("_"):
            _register(cls)


def _register(cls: Any) -> None:
    def reduced(*parts: Any) -> tuple[Any, ...]:
        return serialization.reduced("MinkowskiEngine", cls.__name__, *parts)

    if cls is KernelGenerator or nn.Module in cls.__mro__:
        READERS[cls.__name__] = lambda: cls.__new__(cls)
        copyreg.pickle(cls, lambda stored: (*reduced(), *stored.__reduce_ex__(2)[2:]))
    elif cls in TYPES:
        READERS[cls.__name__] = TYPES[cls].join
        copyreg.pickle(cls, lambda stored: reduced(*TYPES[cls].split(stored)))
    elif cls is Merged or issubclass(cls, enum.Enum):
        READERS[cls.__name__] = cls
        copyreg.pickle(cls, lambda stored: reduced(*(stored if cls is Merged else [stored.value])))
