"""Has pickles name our classes by a kind that `serialization.rebuild` reads, so that the classes are free to move.

`copyreg` goes by the exact type, so a user's subclass keeps its own name.
"""

import copyreg
import importlib
from collections.abc import Callable, Iterable
from typing import Any

from kernel_maps.box import Box
from kernel_maps.geometry import Geometry
from spconv_gs import nn, serialization
from spconv_gs.compat import spconv
from spconv_gs.compat.spconv.pytorch.voxels import IndiceData, IndiceDict, Voxels
from spconv_gs.custom_ops.cache import encode
from spconv_gs.inference import Optimized
from spconv_gs.inference.runner import Runner
from spconv_gs.models import minkunet
from spconv_gs.pytree import Bounds


def _by_state(kind: str, cls: type[Any]) -> None:
    """An empty object first and then its attributes, which may lead back to it."""
    serialization.READERS[kind] = lambda: cls.__new__(cls)  # type: ignore[call-overload]
    copyreg.pickle(cls, lambda stored: (*serialization.reduced(kind), *stored.__reduce_ex__(2)[2:]))


def _by_parts(kind: str, cls: type[Any], parts: Callable[[Any], Iterable[Any]], read: Any = None) -> None:
    serialization.READERS[kind] = read or cls
    copyreg.pickle(cls, lambda stored: serialization.reduced(kind, *parts(stored)))


def _own_arguments(stored: Any) -> Any:
    return stored.__reduce__()[1]


def _of_minkowski(name: str, *parts: Any) -> Any:
    """That drop-in is imported only when it is needed, and registers its own classes."""
    readers = importlib.import_module("spconv_gs.compat.minkowski.stored").READERS
    if name not in readers:
        raise ValueError(f"this file holds a {name}, which this spconv_gs does not have: upgrade it")
    return readers[name](*parts)


def register() -> None:
    serialization.READERS["MinkowskiEngine"] = _of_minkowski
    for name in nn.__all__:
        _by_state(f"nn.{name}", getattr(nn, name))
    _by_state("models.MinkUNet", minkunet.MinkUNet)
    _by_state("block of MinkUNet", minkunet._Block)
    _by_state("bottleneck of MinkUNet", minkunet._Bottleneck)
    _by_state("optimized model", Optimized)
    _by_parts("optimized forward", Runner, _own_arguments)
    _by_parts("geometry", Geometry, lambda geometry: [encode(geometry)], serialization.stored_geometry)
    _by_parts("box", Box, tuple)
    _by_parts("bounds", Bounds, _own_arguments)

    layers = spconv.pytorch
    version_1 = (spconv.conv, spconv.modules)
    version_2 = (layers.conv, layers.cppcore, layers.modules, layers.pool, layers.spatial, layers.tables, layers.utils)
    for module in (*version_1, *version_2, spconv.utils):
        for name, cls in vars(module).items():
            if isinstance(cls, type) and cls.__module__ == module.__name__ and not name.startswith("_"):
                _by_state(f"spconv 1.{name}" if module in version_1 else f"spconv.{name}", cls)
    _by_parts("spconv.ConvAlgo", spconv.ConvAlgo, lambda algorithm: [algorithm.value])
    # What a subclass of spconv's tensor holds.
    _by_parts("spconv's voxels", Voxels, _own_arguments)
    _by_parts("spconv's key", IndiceData, _own_arguments)
    _by_state("spconv's keys", IndiceDict)
