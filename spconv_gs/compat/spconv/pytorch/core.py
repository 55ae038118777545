"""spconv's tensor."""

import math
from collections.abc import Hashable
from typing import Any, SupportsIndex

import torch
from torch import Tensor
from torch.compiler import is_dynamo_compiling

from kernel_maps.geometry import MAX_STEP, PerAxis, per_axis
from spconv_gs import pytree, serialization
from spconv_gs.ancestry import common_parent
from spconv_gs.compat.missing import Missing
from spconv_gs.compat.spconv.core import ConvAlgo
from spconv_gs.compat.spconv.pytorch.voxels import IndiceData, Voxels, key_data, keys_on, new_voxels, sizes_of
from spconv_gs.conversions import Conversions
from spconv_gs.custom_ops.cache import encode
from spconv_gs.grid import Grid
from spconv_gs.tensor import SparseTensor, checked_features, on_grid

__all__ = ["ImplicitGemmIndiceData", "IndiceData", "SparseConvTensor", "expand_nd", "scatter_nd"]

# An entry has the attributes of both.
ImplicitGemmIndiceData = IndiceData
_FIELDS = ("_features", "_voxels", "spatial_shape", "batch_size", "indice_dict", "_carried")


class _Carried:
    """An attribute that is accepted and passed on from layer to layer, to no effect."""

    def __set_name__(self, owner: type, name: str) -> None:
        self._name = name

    def __get__(self, tensor: Any, owner: type) -> Any:
        return self if tensor is None else tensor._carried.get(self._name)

    def __set__(self, tensor: Any, value: Any) -> None:
        tensor._carried = {**tensor._carried, self._name: value}


class _Opaque:
    """Keeps a tensor from what walks containers."""

    def __init__(self, tensor: "SparseConvTensor") -> None:
        self.tensor = tensor


class SparseConvTensor(Conversions):
    """Every attribute may be assigned, and indices edited in place; they are checked when a layer uses them."""

    # Every layer makes a new tensor, and slots make that cheap.
    __slots__ = (*_FIELDS, "__dict__", "__weakref__")

    grid = _Carried()
    voxel_num = _Carried()
    benchmark = _Carried()
    benchmark_record = _Carried()
    thrust_allocator = _Carried()
    force_algo = _Carried()
    int8_scale = _Carried()
    _timer = _Carried()
    is_quantized = False
    q_scale, dequantize = (Missing("There is no int8 path") for _ in range(2))

    def __init__(
        self,
        features: Tensor,
        indices: Any = None,
        spatial_shape: Any = None,
        batch_size: Any = None,
        grid: Any = None,
        voxel_num: Any = None,
        indice_dict: dict[Hashable, IndiceData] | None = None,
        benchmark: bool = False,
        permanent_thrust_allocator: bool = False,
        enable_timer: bool = False,
        force_algo: ConvAlgo | None = None,
        *,
        _rest: _Opaque | None = None,
    ) -> None:
        if _rest is not None:
            self._rest, self._features = _rest, features
            return
        if spatial_shape is None:
            raise TypeError("SparseConvTensor takes features, indices, spatial_shape and batch_size")
        self._features = features
        self.spatial_shape = sizes_of(spatial_shape)
        self.batch_size: int = batch_size
        known = getattr(indice_dict, "voxels", None)
        self._voxels: Voxels = known if known is not None and known.holds(indices) else new_voxels(indices)
        if indices.shape[1] != len(self.spatial_shape) + 1:
            raise ValueError(
                f"indices of shape {tuple(indices.shape)} do not fit spatial_shape {self.spatial_shape}: "
                "they need one column for the sample and one for each axis"
            )
        self.indice_dict = keys_on(self._voxels, {}) if indice_dict is None else indice_dict
        self._carried: dict[str, Any] = {
            "benchmark": benchmark,
            "benchmark_record": {},
            "grid": grid,
            "voxel_num": voxel_num,
            "force_algo": force_algo,
        }

    @classmethod
    def from_dense(cls, x: Tensor) -> "SparseConvTensor":
        """From channels-last."""
        sparse = SparseTensor.from_dense(x.movedim(-1, 1))
        return cls(sparse.features, sparse.coords, x.shape[1:-1], x.shape[0])

    @property
    def features(self) -> Tensor:
        return self._features

    @features.setter
    def features(self, features: Tensor) -> None:
        self._features = features

    @property
    def indices(self) -> Tensor:
        return self._voxels.indices

    @indices.setter
    def indices(self, indices: Tensor) -> None:
        if not self._voxels.holds(indices):
            self._voxels = new_voxels(indices)
            self.indice_dict = keys_on(self._voxels, self.indice_dict)

    @property
    def device(self) -> torch.device:
        return self._features.device

    def to(self, *args: Any, **kwargs: Any) -> "SparseConvTensor":
        """As `Tensor.to`. A dtype applies to the features alone."""
        other = SparseConvTensor(self._features.to(*args, **kwargs), _rest=self._rest)
        if (device := other.device) != self.device:
            non_blocking = kwargs.get("non_blocking", False) and device.type != "cpu"
            other.indices = self.indices.to(device, non_blocking=non_blocking)
            for key, data in self.indice_dict.items():
                other.indice_dict[key] = key_data(data.grid.to(device, non_blocking), data.geometry)
        return other

    @property
    def spatial_size(self) -> int:
        return math.prod(self.spatial_shape)

    @property
    def sparity(self) -> float:
        return self._features.shape[0] / self.spatial_size / self.batch_size

    def replace_feature(self, feature: Tensor) -> "SparseConvTensor":
        other, shape = object.__new__(SparseConvTensor), self.spatial_shape
        other._features = feature
        other._voxels = self._voxels
        other.spatial_shape = shape[:] if type(shape) is list else sizes_of(shape)
        other.batch_size = self.batch_size
        other.indice_dict = self.indice_dict
        other._carried = self._carried
        return other

    _with_features = replace_feature

    def shadow_copy(self) -> "SparseConvTensor":
        return self.replace_feature(self._features)

    def select_by_index(self, valid_indices: Tensor) -> "SparseConvTensor":
        other = self.replace_feature(self._features[valid_indices])
        other.indices = self.indices[valid_indices]
        return other

    def minus(self) -> "SparseConvTensor":
        return self.replace_feature(-self._features)

    def find_indice_pair(self, key: Hashable) -> IndiceData | None:
        return self.indice_dict.get(key)

    def dense(self, channels_first: bool = True) -> Tensor:
        dense = self._native().dense()
        return dense if channels_first else dense.movedim(1, -1).contiguous()

    def __add__(self, other: "SparseConvTensor | Tensor") -> "SparseConvTensor":
        if not isinstance(other, SparseConvTensor):
            return self.replace_feature(self._features + other)
        mine, theirs = self._native(), other._native()
        summed = mine + theirs
        if summed._grid is mine._grid and self._voxels is other._voxels:
            return self.replace_feature(summed._features)
        if summed._grid.shares_level(mine._grid) or summed._grid.shares_level(theirs._grid):
            # On the same voxels, spconv keeps the first term's bounds and keys.
            return self._from_native(on_grid(summed._features, mine._grid))
        total = self._from_native(summed)
        total._take_keys_of(other)
        return total

    __radd__ = __add__

    def __iadd__(self, other: "SparseConvTensor | Tensor") -> "SparseConvTensor":
        total = self + other
        for name in _FIELDS:
            setattr(self, name, getattr(total, name))
        return self

    def __repr__(self) -> str:
        return f"SparseConvTensor[shape={self._features.shape}]"

    def __copy__(self) -> "SparseConvTensor":
        other = object.__new__(type(self))
        other._rest = self._rest
        return other

    def __reduce_ex__(self, protocol: SupportsIndex) -> Any:
        if type(self) is not SparseConvTensor:
            return super().__reduce_ex__(protocol)
        keys = {key: (data.grid, encode(data.geometry)) for key, data in self.indice_dict.items()}
        carried = self._carried | {"force_algo": getattr(self.force_algo, "value", None)}
        bounds = sizes_of(self.spatial_shape), self.batch_size and int(self.batch_size)
        return serialization.reduced(
            "SparseConvTensor", self._features, self.indices, *bounds, keys, carried, vars(self)
        )

    @property
    def _rest(self) -> _Opaque:
        return _Opaque(self)

    @_rest.setter
    def _rest(self, rest: _Opaque) -> None:
        for name in _FIELDS:
            setattr(self, name, getattr(rest.tensor, name))
        self.spatial_shape = sizes_of(self.spatial_shape)
        if not is_dynamo_compiling():
            vars(self).update(vars(rest.tensor))

    def _take_keys_of(self, other: "SparseConvTensor") -> None:
        """So that an inverse layer on a union leads back to the inputs of both terms."""
        for key, theirs in other.indice_dict.items():
            mine = self.indice_dict.setdefault(key, theirs)
            if mine is not theirs and not mine.is_subm and mine.geometry == theirs.geometry:
                self.indice_dict[key] = key_data(common_parent([mine.grid, theirs.grid]), mine.geometry)

    @classmethod
    def _assembled(
        cls, features: Tensor, grid: Grid, voxels: Voxels, keys: dict[Hashable, IndiceData]
    ) -> "SparseConvTensor":
        x = object.__new__(cls)
        x._features, x._voxels, x.indice_dict = features, voxels, keys_on(voxels, keys)
        x._carried = {"benchmark": False, "benchmark_record": {}}
        x.spatial_shape, x.batch_size = list(grid.shape or ()), grid.batch_size
        return x

    def _added_attributes(self) -> list[str]:
        return list(vars(self))

    def _native(self) -> SparseTensor:
        grid = self._voxels.grid(self.spatial_shape, self.batch_size)
        return on_grid(checked_features(self._features, grid), grid)

    def _from_native(self, x: SparseTensor) -> "SparseConvTensor":
        if self._voxels.describes(x._grid):
            return self.replace_feature(x.features)
        return self._moved(x.features, x._grid, Voxels(None, x._grid))

    def _moved(self, features: Tensor, grid: Grid, voxels: Voxels) -> "SparseConvTensor":
        other = object.__new__(SparseConvTensor)
        other._features, other._voxels, other._carried = features, voxels, self._carried
        other.spatial_shape, other.batch_size = list(grid.shape or ()), grid.batch_size
        other.indice_dict = keys_on(voxels, self.indice_dict)
        return other


def check_tensor(x: object, layer: object) -> None:
    if not isinstance(x, SparseConvTensor):
        raise TypeError(f"{type(layer).__name__} takes a SparseConvTensor, got {type(x).__name__}")


def expand_nd(ndim: int, val: PerAxis) -> list[int]:
    return list(per_axis("val", val, ndim, -MAX_STEP))


def scatter_nd(indices: Tensor, updates: Tensor, shape: list[int]) -> Tensor:
    """Zeros of `shape`, with `updates` at `indices` [..., axes]."""
    places = indices.flatten(0, -2).long()
    return updates.new_zeros(*shape).index_put(
        places.unbind(1), updates.reshape(len(places), *shape[places.shape[1] :])
    )


def _stored_tensor(
    features: Tensor,
    indices: Tensor,
    shape: list[int],
    batch_size: int,
    keys: dict[Hashable, Any],
    carried: dict[str, Any],
    added: dict[str, Any],
) -> SparseConvTensor:
    x = SparseConvTensor(features, indices, shape, batch_size)
    for key, (grid, numbers) in keys.items():
        x.indice_dict[key] = key_data(grid, serialization.stored_geometry(numbers))
    algorithm = carried["force_algo"]
    x._carried = carried | {"force_algo": None if algorithm is None else ConvAlgo(algorithm)}
    vars(x).update(added)
    return x


serialization.READERS["SparseConvTensor"] = _stored_tensor
pytree.pass_for_a_dataclass(SparseConvTensor, "_rest")
pytree.register(
    SparseConvTensor,
    "spconv_gs.compat.SparseConvTensor",
    lambda x: (x.features, x.indices, x.spatial_shape, x.batch_size),
    SparseConvTensor.replace_feature,
    "indices",
)
