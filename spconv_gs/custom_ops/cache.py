"""What operators are given: coordinates, which lead to their maps for as long as they live, and encoded geometries."""

import functools
import math
import weakref
from typing import Any

import torch
from torch import Tensor

from kernel_maps.geometry import MAX_DIMENSIONS, Geometry, Kind, Shape
from kernel_maps.map_tables import MapTables
from spconv_gs import backends
from spconv_gs._torch import version
from spconv_gs.map_cache import Level

_KINDS: tuple[Kind, ...] = ("submanifold", "regular", "transposed")
_HAS_TAPS = 2
# A level's coordinates never share storage with a tensor that it is filed under, or neither would be freed.
_levels: weakref.WeakKeyDictionary[torch.UntypedStorage, dict[Any, Level]] = weakref.WeakKeyDictionary()


def file_under(coords: Tensor, level: Level) -> Tensor:
    _levels.setdefault(coords.untyped_storage(), {})[_state(coords)] = level
    return coords


def level_of(coords: Tensor, shape: Shape | None = None, batch_size: int | None = None) -> Level:
    """Only for the engine's own coordinates: a compiler refills other buffers without leaving a trace."""
    level = _levels.get(coords.untyped_storage(), {}).get(_state(coords))
    if level is None:
        level = Level(coords.clone(memory_format=torch.contiguous_format), shape, batch_size)
        file_under(coords, level)
    return level


def map_between(inputs: Tensor, outputs: Tensor, geometry: list[int], dtype: torch.dtype) -> MapTables:
    return level_of(outputs).map_from(level_of(inputs), decode(tuple(geometry)), backends.choose(inputs.device, dtype))


def _state(coords: Tensor) -> Any:
    return coords.storage_offset(), coords.shape, version(coords)


def encode(geometry: Geometry) -> list[int]:
    """Exported programs store this list, so its meaning is permanent.

    The second number holds flags: bit 0 is `floor`, and bit 1 says that the number of taps and the taps come next.
    The rest describes a box. Kernels of other forms will set another bit, and may lay out the rest as they need.
    """
    kind, size, stride, padding, dilation, output_padding, floor, taps = geometry
    form = [int(floor)] if taps is None else [int(floor) + _HAS_TAPS, len(taps), *taps]
    return [_KINDS.index(kind), *form, *size, *stride, *padding, *dilation, *output_padding]


@functools.cache
def decode(numbers: tuple[int, ...]) -> Geometry:
    damaged = ValueError(f"the stored kernel {list(numbers)} is damaged, or of a form that needs a later spconv_gs")
    if len(numbers) < 3 or not 0 <= numbers[0] < len(_KINDS) or not 0 <= numbers[1] <= _HAS_TAPS + 1:
        raise damaged
    taps = numbers[3 : 3 + max(numbers[2], 0)] if numbers[1] & _HAS_TAPS else None
    box = numbers[2 if taps is None else 3 + len(taps) :]
    axes, extra = divmod(len(box), 5)
    if extra or not 1 <= axes <= MAX_DIMENSIONS:
        raise damaged
    size, stride, padding, dilation, ends = (box[start : start + axes] for start in range(0, len(box), axes))
    if taps is not None and not 0 < len({tap for tap in taps if 0 <= tap < math.prod(size)}) == len(taps):
        raise damaged
    return Geometry(_KINDS[numbers[0]], size, stride, padding, dilation, ends, bool(numbers[1] & 1), taps)
