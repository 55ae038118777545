"""Features at continuous coordinates."""

from typing import Any

import torch
from torch import Tensor

from kernel_maps.geometry import PerAxis
from spconv_gs import pytree
from spconv_gs.compat.minkowski.coordinates import CoordinateMapKey, Points
from spconv_gs.compat.minkowski.interpolation import corner_pairs, corners_of
from spconv_gs.compat.minkowski.manager import CoordinateManager
from spconv_gs.compat.minkowski.modes import SparseTensorQuantizationMode as Mode
from spconv_gs.compat.minkowski.quantization import merged_features, merged_onto, weighted_sums
from spconv_gs.compat.minkowski.rows import Opaque, Rows, placed
from spconv_gs.compat.minkowski.tensor import SparseTensor, on_voxels


class TensorField(Rows):
    __slots__ = ()
    _sites: Points

    def __init__(
        self,
        features: Tensor,
        coordinates: Tensor | None = None,
        tensor_stride: PerAxis = 1,
        coordinate_field_map_key: Any = None,
        coordinate_manager: CoordinateManager | None = None,
        quantization_mode: Mode = Mode.UNWEIGHTED_AVERAGE,
        allocator_type: Any = None,
        minkowski_algorithm: Any = None,
        requires_grad: bool | None = None,
        device: torch.device | str | int | None = None,
        *,
        _rest: Opaque | None = None,
    ) -> None:
        if _rest is not None:
            self._rest, self._F = _rest, features
            return
        key, self.quantization_mode = coordinate_field_map_key, _merging(quantization_mode)
        features, coordinates, manager = placed(
            features, coordinates, key, coordinate_manager, minkowski_algorithm, device
        )
        self._sites = manager._field(key if coordinates is None else manager.insert_field(coordinates, tensor_stride))
        self._F, self._manager = features, manager
        if requires_grad is not None:
            features.requires_grad_(requires_grad)

    def _with_features(self, features: Tensor) -> "TensorField":
        other = object.__new__(TensorField)
        other._F, other._sites, other._manager = features, self._sites, self._manager
        other.quantization_mode = self.quantization_mode
        return other

    @property
    def coordinate_field_map_key(self) -> CoordinateMapKey:
        return self._sites.key

    @property
    def decomposition_permutations(self) -> list[Tensor]:
        return self._manager.origin_field_map(self._sites.key)[1]

    def sparse(
        self,
        tensor_stride: PerAxis = 1,
        coordinate_map_key: CoordinateMapKey | None = None,
        quantization_mode: Mode | None = None,
    ) -> SparseTensor:
        """Merges the points of each voxel. On the voxels of a key, one without points gets zeros."""
        mode, manager, key = _merging(quantization_mode or self.quantization_mode), self._manager, coordinate_map_key
        if key is None:
            key, merged = manager.field_to_sparse_insert_and_map(self._sites.key, tensor_stride)
            return on_voxels(merged_features(self._F, merged, mode), manager._find(key), manager)
        voxels, (rows, points) = manager._find(key), manager.field_to_sparse_map(self._sites.key, key)
        return on_voxels(merged_onto(self._F[points], rows, voxels.grid.rows, mode), voxels, manager)

    def splat(self) -> SparseTensor:
        """Shares each point among the voxels around it, with the weights of multilinear interpolation."""
        positions = self._sites.positions
        voxels, _ = self._manager._insert(corners_of(positions, (1,) * self.D).transpose(0, 1).flatten(0, 1), 1)
        rows, points, weights = corner_pairs(voxels, positions)
        return on_voxels(weighted_sums(self._F, points, rows, weights, voxels.grid.rows), voxels, self._manager)

    def inverse_mapping(self, sparse_tensor_map_key: CoordinateMapKey) -> Tensor:
        """The row of each point's voxel."""
        manager, key = self._manager, sparse_tensor_map_key
        if manager.exists_field_to_sparse(self._sites.key, key):
            return manager.get_field_to_sparse_map(self._sites.key, key).inverse_mapping
        rows = manager._rows_of(self._sites.positions.float(), manager._find(key))
        if (rows < 0).any():
            raise ValueError(
                f"some points of the field lie in no voxel of {key}: use interpolate, which gives them zeros"
            )
        return rows


def _merging(mode: Mode) -> Mode:
    if Mode(mode) in (Mode.NO_QUANTIZATION, Mode.SPLAT_LINEAR_INTERPOLATION):
        raise ValueError(f"a field's quantization_mode must merge points, got {Mode(mode).name}. There is also splat()")
    return Mode(mode)


pytree.pass_for_a_dataclass(TensorField, "_rest")
