"""Pools over whole samples, and the broadcast back."""

import operator
from typing import Any

import torch
from torch import Tensor

from spconv_gs.compat.minkowski.modes import BroadcastMode, PoolingMode
from spconv_gs.compat.minkowski.pooling import reduction_of
from spconv_gs.compat.minkowski.rows import Rows, check_rows
from spconv_gs.compat.minkowski.tensor import SparseTensor, on_voxels
from spconv_gs.compat.minkowski.windowed import MinkowskiModuleBase, Onto
from spconv_gs.compiling import is_compiling
from spconv_gs.functional.pool import broadcast, global_pool
from spconv_gs.grid import Grid
from spconv_gs.tensor import SparseTensor as NativeTensor
from spconv_gs.tensor import checked_features, on_grid


def _in_batch(x: Rows) -> tuple[NativeTensor, Tensor | None]:
    """`x` with the manager's batch size, and the numbers of the manager's samples if it skips any."""
    grid = x._sites.grid if isinstance(x, SparseTensor) else Grid.from_coords(x._sites.cells((1,) * x.D), None, None)
    origin = x._manager._origin().grid
    # In a trace the origin's rows come after the graph, so only checks may depend on them.
    batch_size = grid.batch_size if is_compiling() else origin.batch_size
    skips = origin.rows != batch_size
    if skips:
        batch_size = origin.batch_size
    if grid.batch_size > batch_size or (skips and not torch.isin(grid.coords[:, 0], origin.coords[:, 0]).all()):
        raise ValueError(
            "this tensor has a sample that the first coordinates of its manager lack. "
            "With a shared manager, call clear_global_coordinate_manager() for each batch"
        )
    return on_grid(checked_features(x._F, grid), Grid(grid.level, batch_size)), origin.coords[
        :, 0
    ].long() if skips else None


class MinkowskiGlobalPooling(MinkowskiModuleBase):
    """One row for each sample, in ascending order. It also takes a field."""

    _MODE = PoolingMode.GLOBAL_AVG_POOLING_PYTORCH_INDEX

    def __init__(self, mode: PoolingMode | None = None) -> None:
        super().__init__()
        self.pooling_mode = self._MODE if mode is None else mode
        reduction_of(self.pooling_mode, "GLOBAL")

    def forward(self, input: Rows, coordinates: Onto = None) -> SparseTensor:
        check_rows(input, type(self).__name__)
        origin = input._manager._origin()
        if coordinates is not None and getattr(coordinates, "coordinate_key", coordinates) != origin.key:
            raise ValueError("a global pool's outputs are the manager's origin(): leave coordinates out")
        x, numbers = _in_batch(input)
        pooled = global_pool(x, reduction_of(self.pooling_mode, "GLOBAL"))
        return on_voxels(pooled if numbers is None else pooled[numbers], origin, input._manager)

    def extra_repr(self) -> str:
        return f"mode={PoolingMode(self.pooling_mode).name}"


class MinkowskiGlobalAvgPooling(MinkowskiGlobalPooling):
    pass


class MinkowskiGlobalSumPooling(MinkowskiGlobalPooling):
    _MODE = PoolingMode.GLOBAL_SUM_POOLING_PYTORCH_INDEX


class MinkowskiGlobalMaxPooling(MinkowskiGlobalPooling):
    _MODE = PoolingMode.GLOBAL_MAX_POOLING_PYTORCH_INDEX


class MinkowskiBroadcast(MinkowskiModuleBase):
    """Gives each voxel its sample's row of a global pool's result."""

    def forward(self, input: Rows, input_glob: Rows) -> Any:
        check_rows(input, type(self).__name__)
        check_rows(input_glob, type(self).__name__)
        (x, numbers), values = _in_batch(input), input_glob._F
        if values.shape[0] != (samples := x.batch_size if numbers is None else numbers.shape[0]):
            raise ValueError(f"a broadcast needs one row for each of {samples} samples, got {values.shape[0]}")
        if numbers is not None:
            values = values.new_zeros(x.batch_size, values.shape[1]).index_copy(0, numbers, values)
        return input._with_features(self._combined(input._F, broadcast(values, x).features))

    def _combined(self, features: Tensor, spread: Tensor) -> Tensor:
        return spread


class MinkowskiBroadcastConcatenation(MinkowskiBroadcast):
    def _combined(self, features: Tensor, spread: Tensor) -> Tensor:
        return torch.cat([features, spread], 1)


class MinkowskiBroadcastBase(MinkowskiBroadcast):
    def __init__(self, operation_type: BroadcastMode) -> None:
        super().__init__()
        self.operation_type = BroadcastMode(operation_type)

    def _combined(self, features: Tensor, spread: Tensor) -> Tensor:
        adds = self.operation_type == BroadcastMode.ELEMENTWISE_ADDITON
        return (operator.add if adds else operator.mul)(features, spread)


class MinkowskiBroadcastAddition(MinkowskiBroadcastBase):
    def __init__(self) -> None:
        super().__init__(BroadcastMode.ELEMENTWISE_ADDITON)


class MinkowskiBroadcastMultiplication(MinkowskiBroadcastBase):
    def __init__(self) -> None:
        super().__init__(BroadcastMode.ELEMENTWISE_MULTIPLICATION)
