"""MinkowskiEngine's sparse tensor."""

from typing import Any

import torch
from torch import Tensor

from kernel_maps.geometry import PerAxis
from spconv_gs import pytree
from spconv_gs.compat.minkowski.coordinates import CoordinateMapKey, Voxels
from spconv_gs.compat.minkowski.interpolation import interpolated
from spconv_gs.compat.minkowski.manager import CoordinateManager
from spconv_gs.compat.minkowski.modes import SparseTensorQuantizationMode as Mode
from spconv_gs.compat.minkowski.quantization import Merged, merged_features, unmerged
from spconv_gs.compat.minkowski.rows import Opaque, Operation, Rows, check_rows, placed
from spconv_gs.grid import Grid
from spconv_gs.matching import selected
from spconv_gs.tensor import SparseTensor as NativeTensor
from spconv_gs.tensor import checked_features, on_grid

_FIRST_ROW = Mode.RANDOM_SUBSAMPLE


class SparseTensor(Rows):
    """Rows that share a voxel are merged. RANDOM_SUBSAMPLE keeps the first."""

    __slots__ = ()
    _sites: Voxels
    _merged: Merged | None = None

    def __init__(
        self,
        features: Tensor,
        coordinates: Tensor | None = None,
        tensor_stride: PerAxis = 1,
        coordinate_map_key: Any = None,
        coordinate_manager: Any = None,
        quantization_mode: Mode = _FIRST_ROW,
        allocator_type: Any = None,
        minkowski_algorithm: Any = None,
        requires_grad: bool | None = None,
        device: torch.device | str | int | None = None,
        *,
        _rest: Opaque | None = None,
    ) -> None:
        if quantization_mode is not _FIRST_ROW:
            self.quantization_mode = Mode(quantization_mode)
        key, manager = coordinate_map_key, coordinate_manager
        # Models call this after every operation of their own.
        if (
            type(key) is CoordinateMapKey
            and type(manager) is CoordinateManager
            and coordinates is device is None
            and type(features) is Tensor
            and features.ndim == 2
        ):
            self._sites = manager._voxels.get(key._name) or manager._find(key)
        elif _rest is not None:
            self._rest, manager = _rest, _rest.tensor._manager
        else:
            features, coordinates, manager = placed(features, coordinates, key, manager, minkowski_algorithm, device)
            if coordinates is None:
                self._sites = manager._find(key)
            else:
                dtype = features.dtype if features.is_floating_point() else torch.float32
                self._sites, merged = manager._insert(coordinates, tensor_stride, "", dtype)
                if merged is not None:
                    self._merged, features = merged, merged_features(features, merged, self.quantization_mode)
                elif self.quantization_mode is not Mode.NO_QUANTIZATION:
                    # As there, a first layer that works in place must not write to the caller's features.
                    features = features.clone()
        self._F, self._manager = features, manager
        if requires_grad is not None:
            features.requires_grad_(requires_grad)

    def _with_features(self, features: Tensor) -> "SparseTensor":
        other = object.__new__(SparseTensor)
        other._F, other._sites, other._manager = features, self._sites, self._manager
        return other

    def _on(self, voxels: Voxels, features: Tensor) -> "SparseTensor":
        return on_voxels(features, voxels, self._manager)

    def _native(self, grid: Grid | None = None) -> NativeTensor:
        grid = grid or self._sites.grid
        return on_grid(checked_features(self._F, grid), grid)

    @property
    def coordinate_map_key(self) -> CoordinateMapKey:
        return self._sites.key

    @property
    def unique_index(self) -> Tensor:
        """For each voxel, the first of the rows that this tensor was made from."""
        return (self._merged or unmerged(self._F)).unique_index

    @property
    def inverse_mapping(self) -> Tensor:
        """The voxel of each row that this tensor was made from."""
        return (self._merged or unmerged(self._F)).inverse_mapping

    @property
    def decomposition_permutations(self) -> list[Tensor]:
        return self._manager.origin_map(self._sites.key)[1]

    def _combined(self, other: Any, operation: Operation) -> "SparseTensor":
        if not isinstance(other, SparseTensor) or other._sites.name == self._sites.name:
            return super()._combined(other, operation)
        self._check_manager(other, "arithmetic")
        union, (mine, theirs) = self._manager._union([self._sites, other._sites])
        dtype = torch.result_type(self._F, other._F)
        first = self._F.new_zeros(union.grid.rows, self._F.shape[1], dtype=dtype).index_copy(0, mine, self._F.to(dtype))
        # Voxels that the second term lacks keep the first one's features, also in a product.
        return self._on(union, first.index_copy(0, theirs, operation(first.index_select(0, theirs), other._F)))

    def dense(
        self, shape: Any = None, min_coordinate: Any = None, contract_stride: bool = True
    ) -> tuple[Tensor, Tensor, Any]:
        """[batch, channels, *axes], the least coordinates, and the tensor stride.

        Without `min_coordinate` the result starts at 0 on each axis, though the least coordinates are returned.
        """
        if shape is not None and len(shape) != self.D + 2:
            raise ValueError(f"shape must be [batch, channels] and then {self.D} axes, got {tuple(shape)}")
        if self._F.shape[0] == 0:
            if shape is None:
                raise ValueError("dense() of an empty tensor needs a shape")
            zeros = self._F.new_zeros(shape[0], self._F.shape[1], *shape[2:])
            return zeros, zeros.new_zeros(self.D, dtype=torch.int32), self.tensor_stride
        samples, positions = self.C[:, :1], self.C[:, 1:]
        if min_coordinate is None:
            if ((least := positions.amin(0, keepdim=True)) < 0).any():
                raise ValueError(
                    f"the coordinates start at {least[0].tolist()}, below 0: give dense() a min_coordinate"
                )
        else:
            positions = positions - (least := self._corner("min_coordinate", min_coordinate))
        positions = self._contracted(positions) if contract_stride else positions
        sizes = (positions.amax(0) + 1).tolist() if shape is None else list(shape[2:])
        dense = NativeTensor(self._F, torch.cat([samples, positions], 1), sizes, shape and shape[0]).dense()
        return dense, least, self._stride()

    def sparse(
        self, min_coords: Any = None, max_coords: Any = None, contract_coords: bool = True
    ) -> tuple[Tensor, Tensor, Tensor]:
        """As torch's sparse tensor [batch, *axes, channels], with its least coordinates and the tensor stride."""
        samples, positions = self.C[:, :1], self.C[:, 1:]
        least = positions.amin(0, keepdim=True) if min_coords is None else self._corner("min_coords", min_coords)
        most = positions.amax(0, keepdim=True) if max_coords is None else self._corner("max_coords", max_coords)
        positions, most = positions - least, most - least
        if contract_coords:
            positions, least, most = map(self._contracted, (positions, least, most))
        size = int(samples.max()) + 1, *(most[0] + 1).tolist(), self._F.shape[1]
        indices = torch.cat([samples, positions], 1).T
        return torch.sparse_coo_tensor(indices, self._F, size, check_invariants=True), least, self._stride()

    def _stride(self) -> Tensor:
        return torch.tensor(self._sites.stride, dtype=torch.int32, device="cpu")

    def _contracted(self, positions: Tensor) -> Tensor:
        return positions // positions.new_tensor([max(stride, 1) for stride in self._sites.stride])

    def _corner(self, name: str, given: Any) -> Tensor:
        corner = torch.as_tensor(given, dtype=torch.int32, device=self.device)
        if corner.numel() != self.D and corner.ndim:
            raise ValueError(f"{name} must have one value for each of {self.D} axes, got {corner.tolist()}")
        corner = corner.reshape(1, -1).expand(1, self.D)
        if (self._contracted(corner) * corner.new_tensor(self._sites.stride) != corner).any():
            raise ValueError(
                f"{name} {corner[0].tolist()} must be a multiple of the tensor stride {self.tensor_stride}"
            )
        return corner

    def features_at_coordinates(self, query_coordinates: Tensor) -> Tensor:
        """By multilinear interpolation, in which absent voxels count as zeros."""
        return interpolated(self._F, self._sites, query_coordinates)[0]

    def interpolate(self, X: Any) -> Any:
        check_rows(X, "interpolate")
        return X._with_features(self.features_at_coordinates(X.C))

    def slice(self, X: Any) -> Any:
        """A field that has, for each row that `X` was made from, the features of its voxel."""
        from spconv_gs.compat.minkowski.field import TensorField  # It makes sparse tensors in turn.

        check_rows(X, "slice")
        if isinstance(X, TensorField):
            X._check_manager(self, "slice")
            return X._with_features(selected(self._F, X.inverse_mapping(self._sites.key)))
        rows = X.inverse_mapping
        features = selected(X._features_of(self, "slice"), rows)
        return TensorField(
            features, self.C[rows], coordinate_manager=self._manager, quantization_mode=self.quantization_mode
        )

    def cat_slice(self, X: Any) -> Any:
        """As `slice`, followed by the channels of `X`."""
        sliced = self.slice(X)
        theirs = selected(X._F, X.inverse_mapping) if isinstance(X, SparseTensor) else X._F
        return sliced._with_features(torch.cat([sliced._F, theirs], 1))


def on_voxels(features: Tensor, voxels: Voxels, manager: CoordinateManager) -> SparseTensor:
    tensor = object.__new__(SparseTensor)
    tensor._F, tensor._sites, tensor._manager = features, voxels, manager
    return tensor


def check_tensor(x: object, user: object) -> None:
    if not isinstance(x, SparseTensor):
        raise TypeError(f"{type(user).__name__} takes a SparseTensor, got {type(x).__name__}")


pytree.pass_for_a_dataclass(SparseTensor, "_rest")
