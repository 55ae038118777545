"""Tells `optimize` of MinkowskiEngine's tensors, manager and layers. Pickles hold the same parts, which fixes them."""

from typing import Any

from torch import Tensor

from spconv_gs.compat.backbones import watch_layers
from spconv_gs.compat.minkowski.conv import Convolution
from spconv_gs.compat.minkowski.coordinates import CoordinateMapKey, Points, Voxels
from spconv_gs.compat.minkowski.field import TensorField
from spconv_gs.compat.minkowski.manager import CoordinateManager
from spconv_gs.compat.minkowski.rows import Rows
from spconv_gs.compat.minkowski.tensor import SparseTensor
from spconv_gs.inference.adapters import CONVOLUTIONS, TYPES, Adapter


def optimize_backbones() -> None:
    watch_layers([Convolution], (SparseTensor, TensorField))


def _rows_adapter(kind: type[Rows], peek: Any = None) -> Adapter:
    def join(features: Tensor, sites: Any, manager: CoordinateManager, *others: Any) -> Rows:
        x = object.__new__(kind)
        x._F, x._sites, x._manager = features, sites, manager
        vars(x).update(others)
        return x

    return Adapter(
        lambda x: (x._F, x._sites, x._manager, *vars(x).items()),
        join,
        contents=lambda x: (x._F, x.C, x._sites.name, x._manager),
        peek=peek,
    )


def _manager(axes: int, algorithm: Any, *tables: Any) -> CoordinateManager:
    manager = CoordinateManager(axes, minkowski_algorithm=algorithm)
    manager._voxels, manager._points, manager._merges = tables
    return manager


def _key(columns: int, name: Any) -> CoordinateMapKey:
    return CoordinateMapKey(columns) if name is None else CoordinateMapKey(*name)


CONVOLUTIONS.append(Convolution)
TYPES[SparseTensor] = _rows_adapter(SparseTensor, lambda x: (x._F, x._sites.grid.coords))
TYPES[TensorField] = _rows_adapter(TensorField)
# Its tables are plain dicts. So a trace depends only on the entries that it reads, and repeats its writes to them.
TYPES[CoordinateManager] = Adapter(
    lambda manager: (manager.D, manager.minkowski_algorithm, manager._voxels, manager._points, manager._merges),
    _manager,
)
TYPES[Voxels] = Adapter(lambda voxels: (voxels.name, voxels.unit, voxels.grid), Voxels)
TYPES[Points] = Adapter(lambda points: (points.name, points.positions), Points)
TYPES[CoordinateMapKey] = Adapter(lambda key: (key._columns, key._name), _key)
