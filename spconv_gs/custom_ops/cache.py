"""Keeps the maps of coordinates that pass from operator to operator, for as long as those coordinates live."""

import functools
import weakref
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.autograd import forward_ad

from kernel_maps.geometry import Geometry, Kind, Shape
from kernel_maps.map_tables import MapTables
from kernel_maps.sites import Sites
from spconv_gs import backends
from spconv_gs.autograd.samples import Samples

_KINDS: tuple[Kind, ...] = ("submanifold", "regular", "transposed")


class Entry:
    """Its coordinates never share storage with a tensor that it is filed under, or neither would be freed."""

    def __init__(self, coords: Tensor, shape: Shape | None, batch_size: int | None, sites: Sites | None = None) -> None:
        self.coords, self.shape, self.batch_size, self._sites = coords, shape, batch_size, sites
        self._maps_in: dict[Geometry, MapTables] = {}
        self._samples: Samples | None = None

    def sites(self, dtype: torch.dtype) -> Sites:
        if self._sites is None:
            builder = backends.choose(self.coords.device, dtype).sites
            self._sites = builder.index(self.coords, self.shape, self.batch_size)
        return self._sites

    def samples(self, batch_size: int, dtype: torch.dtype) -> Samples:
        self.sites(dtype).box.check(None, batch_size)
        if self._samples is None or self._samples.batch_size != batch_size:
            self._samples = Samples(self.coords[:, 0], batch_size)
        return self._samples

    def map_from(self, source: "Entry", geometry: Geometry, dtype: torch.dtype) -> MapTables:
        inputs, tables = source.sites(dtype), self._maps_in.get(geometry)
        if tables is None or tables.inputs is not inputs:
            tables = self._maps_in[geometry] = MapTables.between(inputs, self.sites(dtype), geometry)
        return tables


_entries: weakref.WeakKeyDictionary[torch.UntypedStorage, dict[Any, Entry]] = weakref.WeakKeyDictionary()


def file_under(coords: Tensor, entry: Entry) -> Tensor:
    _entries.setdefault(coords.untyped_storage(), {})[_state(coords)] = entry
    return coords


def entry_of(coords: Tensor, shape: Shape | None = None, batch_size: int | None = None) -> Entry:
    """Only for the engine's own coordinates: a compiler refills other buffers without leaving a trace."""
    entry = _entries.get(coords.untyped_storage(), {}).get(_state(coords))
    if entry is None:
        entry = Entry(coords.clone(memory_format=torch.contiguous_format), shape, batch_size)
        file_under(coords, entry)
    return entry


def map_between(inputs: Tensor, outputs: Tensor, geometry: list[int], dtype: torch.dtype) -> MapTables:
    return entry_of(outputs).map_from(entry_of(inputs), decode(tuple(geometry)), dtype)


def _state(coords: Tensor) -> Any:
    return coords.storage_offset(), coords.shape, None if coords.is_inference() else coords._version


def encode(geometry: Geometry) -> list[int]:
    """Exported programs store this list, so its layout is permanent."""
    kind, size, stride, padding, dilation, output_padding, floor = geometry
    return [_KINDS.index(kind), int(floor), *size, *stride, *padding, *dilation, *output_padding]


@functools.cache
def decode(numbers: tuple[int, ...]) -> Geometry:
    axes = (len(numbers) - 2) // 5
    size, stride, padding, dilation, extra = (numbers[start : start + axes] for start in range(2, len(numbers), axes))
    return Geometry(_KINDS[numbers[0]], size, stride, padding, dilation, extra, bool(numbers[1]))


def operator(function: Callable[..., Any]) -> Any:
    @functools.wraps(function)
    def without_tangents(*arguments: Any) -> Any:
        # Torch takes no formula for an operator's tangent, and drops it without a word.
        if forward_ad._current_level >= 0:
            raise RuntimeError("a compiled or exported sparse model has no forward-mode gradients: use the eager model")
        return function(*arguments)

    # The cache and the read-backs live on the host, which a compiler's own CUDA graphs would skip.
    unsafe = getattr(torch.Tag, "cudagraph_unsafe", None)
    options: dict[str, Any] = {} if unsafe is None else {"tags": (unsafe,)}
    return torch.library.custom_op(f"spconv_gs::{function.__name__}", without_tangents, mutates_args=(), **options)
