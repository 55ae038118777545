"""Tells `optimize` of spconv's tensor and layers."""

from typing import Any

from torch import Tensor

from spconv_gs.compat.backbones import watch_layers
from spconv_gs.compat.spconv import conv as version_1
from spconv_gs.compat.spconv.pytorch.conv import SparseConvolution
from spconv_gs.compat.spconv.pytorch.core import SparseConvTensor
from spconv_gs.compat.spconv.pytorch.voxels import IndiceData, IndiceDict, Voxels, key_data, sizes_of
from spconv_gs.inference.adapters import CONVOLUTIONS, TYPES, Adapter, Sizes


def optimize_backbones() -> None:
    watch_layers([SparseConvolution, version_1.SparseConvolution], (SparseConvTensor,))


def _parts(x: SparseConvTensor) -> tuple[Any, ...]:
    added = tuple(vars(x).items())
    return x._features, x._voxels, Sizes(sizes_of(x.spatial_shape)), x.batch_size, x.indice_dict, x._carried, added


def _filled(x: SparseConvTensor, features: Tensor, voxels: Voxels, shape: Sizes, batch_size: int, *others: Any) -> Any:
    x._features, x._voxels, x.spatial_shape, x.batch_size = features, voxels, list(shape), batch_size
    x.indice_dict, x._carried, added = others
    vars(x).clear()
    vars(x).update(added)
    return x


def _filled_keys(keys: IndiceDict, voxels: Voxels | None, *entries: Any) -> IndiceDict:
    keys.clear()
    keys.update(entries)
    keys.voxels = voxels
    return keys


CONVOLUTIONS.append(SparseConvolution)
# In 1.x, layers write to the tensor that they get, and to its keys.
TYPES[SparseConvTensor] = Adapter(
    _parts,
    lambda *parts: _filled(object.__new__(SparseConvTensor), *parts),
    fill=_filled,
    peek=lambda x: (x._features, x._voxels.indices, *map(int, x.spatial_shape)),
)
# Indices that the model holds may have been edited, and count for more than their grid.
TYPES[Voxels] = Adapter(
    lambda voxels: (voxels._indices, voxels.kept if voxels._indices is None else None),
    Voxels,
    split_argument=lambda voxels: (voxels.indices,),
    join_argument=Voxels,
    contents=lambda voxels: (voxels.indices,),
)
TYPES[IndiceDict] = Adapter(
    lambda keys: (keys.voxels, *keys.items()),
    lambda *parts: _filled_keys(IndiceDict(), *parts),
    is_cache=True,
    fill=_filled_keys,
)
TYPES[IndiceData] = Adapter(lambda data: (data.grid, data.geometry), key_data)
