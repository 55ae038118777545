"""A call's arguments, split into what a trace is made for and what may change from call to call."""

from collections.abc import Hashable
from typing import Any

import torch
from torch import Tensor
from torch.utils import _pytree

from kernel_maps.geometry import MAX_DIMENSIONS
from spconv_gs import backends
from spconv_gs.compat.pytorch.core import SparseConvTensor
from spconv_gs.grid import Grid
from spconv_gs.planning import fp32_precision
from spconv_gs.tensor import SparseTensor

PLAIN_VALUES = (type(None), bool, int, float, str, torch.dtype, torch.device)
_ALONE = _pytree.tree_structure(((0,), {}))


class Untraceable(Exception):
    """The module must run eagerly, for the reason given."""


def is_sparse(value: object) -> bool:
    return isinstance(value, SparseTensor | SparseConvTensor)


class Call:
    """It holds one cloud: sparse tensors on one grid, or else a tensor of coordinates."""

    def __init__(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        # The GPU waits for all of this, so the usual call skips the general walk.
        alone = len(args) == 1 and not kwargs and is_sparse(args[0])
        self.leaves, self.structure = ([*args], _ALONE) if alone else _pytree.tree_flatten((args, kwargs), is_sparse)
        self.sparse: Any = next(filter(is_sparse, self.leaves), None)
        self.grid: Grid | None = None if self.sparse is None else self.sparse._native()._grid
        coords = next(filter(_could_be_coords, self.leaves), None) if self.grid is None else self.grid.coords
        if coords is None:
            raise Untraceable("its arguments hold neither a sparse tensor nor coordinates")
        self.rows: int = coords.shape[0]
        self.device: torch.device = coords.device
        # The grid's coordinates, and then one for each argument that is a tensor, sparse or not.
        self.tensors: list[Tensor] = [] if self.grid is None else [coords]
        kinds = [self._take(leaf) for leaf in self.leaves]
        self.by_row = [tensor.ndim > 0 and tensor.shape[0] == self.rows for tensor in self.tensors]
        layouts = [
            (tensor.dtype, by_row, tensor.shape[by_row:])
            for tensor, by_row in zip(self.tensors, self.by_row, strict=True)
        ]
        kind = self.device.type
        autocast = torch.is_autocast_enabled(kind) and torch.get_autocast_dtype(kind)
        bounds = self.grid and (self.grid.shape is None, self.grid.given_batch_size)
        settings = (self.device, autocast, backends.requested(), fp32_precision())
        # Older releases of torch cannot hash a structure.
        self.key: Hashable = (alone or repr(self.structure), *kinds, *layouts, bounds, settings)

    def _take(self, leaf: Any) -> Any:
        if type(leaf) in PLAIN_VALUES:
            return type(leaf), leaf
        if type(leaf) in (SparseTensor, SparseConvTensor):
            if leaf is not self.sparse and (
                type(leaf) is not type(self.sparse) or leaf._native()._grid is not self.grid
            ):
                raise Untraceable("its arguments hold several clouds")
            if getattr(leaf, "voxel_num", None) is not None or getattr(leaf, "grid", None) is not None:
                raise Untraceable("its input carries `voxel_num` or `grid`")
            tensor = leaf.features
        elif type(leaf) in (Tensor, torch.nn.Parameter):
            tensor = leaf
        else:
            raise Untraceable(f"it takes an argument of type {type(leaf).__name__}")
        if tensor.device != self.device:
            raise Untraceable("its arguments lie on several devices")
        self.tensors.append(tensor)
        return type(leaf)


def _could_be_coords(value: object) -> bool:
    if not isinstance(value, Tensor) or value.dtype not in (torch.int32, torch.int64):
        return False
    return value.ndim == 2 and 2 <= value.shape[1] <= MAX_DIMENSIONS + 1
