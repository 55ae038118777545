"""What spconv's convolutions and pools share."""

import functools
import weakref
from typing import Any

import torch

from kernel_maps.geometry import Geometry, PerAxis, per_axis
from spconv_gs._torch import buffers
from spconv_gs.compat.spconv.core import ConvAlgo
from spconv_gs.compat.spconv.pytorch.core import SparseConvTensor
from spconv_gs.compat.spconv.pytorch.modules import SparseModule
from spconv_gs.compat.spconv.pytorch.voxels import IndiceData, Voxels, geometry_of
from spconv_gs.convert import VOXEL_COUNT
from spconv_gs.grid import Grid

# Each with its least value.
_PER_AXIS = {"kernel_size": 1, "stride": 1, "padding": 0, "dilation": 1, "output_padding": 0}


@functools.cache
def _interned(geometry: Geometry) -> Geometry:
    """Each call compares its geometry with its key's, which costs the host least by identity."""
    return geometry


class _Axes(list[int]):
    """Tells its layer of an edit such as `layer.stride[0] = 2`, so that no call has to look for one."""

    # `optimize` would compare a dict of each in every call.
    __slots__ = ("_layer",)

    def __init__(self, values: Any, layer: "WindowedModule | None" = None) -> None:
        super().__init__(values)
        self._layer = None if layer is None else weakref.ref(layer)

    def __setitem__(self, index: Any, value: Any) -> None:
        before = self[:]
        super().__setitem__(index, value)
        try:
            if self._layer is not None and (layer := self._layer()) is not None:
                layer._place_window()
        except (TypeError, ValueError):
            super().__setitem__(slice(None), before)
            raise

    def reverse(self) -> None:
        self[:] = self[::-1]

    def sort(self, **options: Any) -> None:
        self[:] = sorted(self, **options)

    def __reduce_ex__(self, protocol: Any) -> tuple[Any, ...]:
        return list, (self[:],)


class WindowedModule(SparseModule):
    _geometry: Geometry
    subm = transposed = False
    output_padding: Any = 0

    def __init__(
        self,
        ndim: int,
        window: tuple[PerAxis, PerAxis, PerAxis, PerAxis],
        indice_key: str | None,
        algo: ConvAlgo | None,
        record_voxel_count: bool,
        name: str | None,
    ) -> None:
        super().__init__(name)
        self.ndim, self.indice_key, self.algo, self.record_voxel_count = ndim, indice_key, algo, record_voxel_count
        self.kernel_size, self.stride, self.padding, self.dilation = (
            list(per_axis(label, value, ndim, _PER_AXIS[label]))
            for label, value in zip(_PER_AXIS, window, strict=False)
        )
        if record_voxel_count:
            self.register_buffer(VOXEL_COUNT, torch.zeros(1, dtype=torch.int32))

    def _place_window(self) -> None:
        window = (self.kernel_size, self.stride, self.padding, self.dilation, self.output_padding)
        self._geometry = _interned(geometry_of(self.ndim, *window, self.subm, self.transposed))

    def __setattr__(self, name: str, value: Any) -> None:
        """spconv reads its window at each call, so programs may assign it."""
        if name == "act_type" and getattr(value, "name", None) != "None_":
            raise ValueError("act_type is not offered: keep the activation as a layer, which sg.optimize will fuse")
        if name in _PER_AXIS:
            numbers = per_axis(name, value, self.ndim, _PER_AXIS[name])
            value = numbers if isinstance(value, tuple) else _Axes(numbers, self)
        super().__setattr__(name, value)
        if (name in _PER_AXIS or name in ("subm", "transposed")) and "_geometry" in vars(self):
            self._place_window()

    def __getstate__(self) -> dict[str, Any]:
        return {name: value[:] if type(value) is _Axes else value for name, value in super().__getstate__().items()}

    def __setstate__(self, state: dict[str, Any]) -> None:
        if "_geometry" not in state:
            raise TypeError(
                f"this {type(self).__name__} was pickled by spconv itself. Save the model's state_dict() there, "
                "and load that here"
            )
        lists = {name: _Axes(state[name], self) for name in _PER_AXIS if isinstance(state.get(name), list)}
        super().__setstate__(state | lists | {"_geometry": _interned(state["_geometry"])})

    def _load_from_state_dict(self, state_dict: dict[str, Any], prefix: str, *args: Any, **kwargs: Any) -> None:
        if VOXEL_COUNT in buffers(self):
            state_dict.setdefault(prefix + VOXEL_COUNT, torch.zeros(1, dtype=torch.int32))
        super()._load_from_state_dict(state_dict, prefix, *args, **kwargs)

    def get_max_num_voxels(self) -> torch.Tensor | None:
        return buffers(self).get(VOXEL_COUNT)

    def _output(self, x: SparseConvTensor, source: Grid, features: torch.Tensor, grid: Grid) -> SparseConvTensor:
        """The result of taking `x`, which lies on `source`, to other voxels."""
        if self.record_voxel_count and (most := self.get_max_num_voxels()) is not None:
            most.clamp_(min=grid.rows)
        y = x._moved(features, grid, Voxels(None, grid))
        return y if self.indice_key is None else self._keyed(y, x._voxels, source)

    def _keyed(self, y: SparseConvTensor, voxels: Voxels, source: Grid) -> SparseConvTensor:
        """Enters this layer and its input into a result, which has an `indice_dict` of its own."""
        first = y.indice_dict.get(self.indice_key)
        if first is not None and first.geometry != self._geometry:
            raise self._key_in_use(first.geometry)
        y.indice_dict[self.indice_key] = IndiceData(voxels, source, self._geometry)
        return y

    def _key_in_use(self, first: Geometry) -> ValueError:
        own = self._geometry
        reused = first.kind == own.kind == "submanifold" and first.offsets <= own.offsets
        return ValueError(
            f"indice_key {self.indice_key!r} belongs to a {first.kind} layer with {first}, and this {own.kind} one has "
            f"{own}: give it a key of its own"
            + reused
            * ". spconv 1.x ran it over the first layer's map, as `spconv.SubMConv3d` does here for its checkpoints"
        )
