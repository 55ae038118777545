"""Takes a traced module's result apart into the program's outputs, and rebuilds it from each call's values."""

from collections.abc import Hashable
from typing import Any, NamedTuple

from torch import SymInt, Tensor
from torch.utils import _pytree

from kernel_maps.geometry import Geometry
from spconv_gs.ancestry import Origin
from spconv_gs.compat.pytorch.core import SparseConvTensor
from spconv_gs.compat.pytorch.voxels import IndiceData, Voxels
from spconv_gs.grid import Grid
from spconv_gs.inference.call import PLAIN_VALUES, Call, Untraceable, is_sparse
from spconv_gs.tensor import SparseTensor, on_grid

# A key of the traced input's `indice_dict`, which stands for the real input's keys.
INPUT_KEYS = ("the input's keys",)


class _Output(NamedTuple):
    place: int


class _Grid(NamedTuple):
    coords: _Output
    shape: list[Any] | None
    batch_size: Any
    origins: list[tuple[int, Geometry]]


class _Sparse(NamedTuple):
    features: _Output
    # Grids are numbered from the input's, which is 0.
    grid: int
    # For spconv's tensors alone.
    keys: dict[Hashable, tuple[int, Geometry] | None] | None


class Recipe:
    def __init__(self, result: Any, input_grid: Grid | None) -> None:
        self.outputs: list[Any] = []
        self._grids: list[_Grid] = []
        self._numbers = {} if input_grid is None else {input_grid: 0}
        leaves, self._structure = _pytree.tree_flatten(result, is_sparse)
        self._leaves = [self._sparse(leaf) if is_sparse(leaf) else self._value(leaf) for leaf in leaves]
        self._numbers.clear()

    def _value(self, value: Any) -> Any:
        if type(value) in PLAIN_VALUES:
            return value
        if not isinstance(value, Tensor | SymInt):
            raise Untraceable(f"it returns a value of type {type(value).__name__}")
        self.outputs.append(value)
        return _Output(len(self.outputs) - 1)

    def _sparse(self, x: Any) -> _Sparse:
        keys: Any = None
        if type(x) is SparseConvTensor:
            if added := x._added_attributes():
                raise Untraceable(f"it returns a sparse tensor with the attribute {added[0]!r}")
            keys = {key: data and (self._grid(data.grid), data.geometry) for key, data in x.indice_dict.items()}
        elif type(x) is not SparseTensor:
            raise Untraceable(f"it returns a value of type {type(x).__name__}")
        return _Sparse(self._value(x.features), self._grid(x._native()._grid), keys)

    def _grid(self, grid: Grid) -> int:
        if grid not in self._numbers:
            origins = [(self._grid(parent), geometry) for parent, geometry in grid.origins]
            shape = None if grid.shape is None else [self._value(size) for size in grid.shape]
            self._grids.append(_Grid(self._value(grid.coords), shape, self._value(grid.given_batch_size), origins))
            self._numbers[grid] = len(self._grids)
        return self._numbers[grid]

    def rebuild(self, call: Call, outputs: list[Any]) -> Any:
        def value(part: Any) -> Any:
            return outputs[part.place] if type(part) is _Output else part

        grids: list[Any] = [call.grid]
        for coords, shape, batch_size, origins in self._grids:
            sizes = None if shape is None else tuple(map(value, shape))
            made_by = (Origin(grids[number], geometry) for number, geometry in origins)
            grids.append(Grid.of_checked(value(coords), sizes, value(batch_size), *made_by))
        leaves = [
            _rebuilt(leaf, value(leaf.features), grids, call) if type(leaf) is _Sparse else value(leaf)
            for leaf in self._leaves
        ]
        return _pytree.tree_unflatten(leaves, self._structure)


def _rebuilt(leaf: _Sparse, features: Tensor, grids: list[Grid], call: Call) -> Any:
    def voxels(number: int) -> Voxels:
        given = number == 0 and type(call.sparse) is SparseConvTensor
        return call.sparse._voxels if given else Voxels(None, grids[number])

    if leaf.keys is None:
        return on_grid(features, grids[leaf.grid])
    keys = dict(call.sparse.indice_dict) if INPUT_KEYS in leaf.keys else {}
    keys |= {key: IndiceData(voxels(data[0]), grids[data[0]], data[1]) for key, data in leaf.keys.items() if data}
    return SparseConvTensor._assembled(features, grids[leaf.grid], voxels(leaf.grid), keys)
