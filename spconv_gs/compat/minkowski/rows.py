"""What a sparse tensor and a field have in common: rows of features, at coordinates that a manager holds."""

import operator
from collections.abc import Callable
from typing import Any, TypeVar

import torch
from torch import Tensor

from spconv_gs.compat.minkowski.coordinates import CoordinateMapKey, check_coordinates
from spconv_gs.compat.minkowski.manager import CoordinateManager
from spconv_gs.compat.minkowski.modes import SparseTensorQuantizationMode
from spconv_gs.compat.minkowski.sharing import default_manager
from spconv_gs.compat.missing import Missing
from spconv_gs.compiling import is_compiling

Same = TypeVar("Same", bound="Rows")
Operation = Callable[[Any, Any], Any]


class Opaque:
    """Keeps a tensor from what walks containers."""

    def __init__(self, tensor: "Rows") -> None:
        self.tensor = tensor


class Rows:
    # Every layer makes a new tensor, and slots make that cheap. What few tensors have lies in the dict.
    __slots__ = ("_F", "__dict__", "__weakref__", "_manager", "_sites")
    _F: Tensor
    _manager: CoordinateManager
    # `Voxels` or `Points`.
    _sites: Any
    _C: Tensor | None = None
    quantization_mode = SparseTensorQuantizationMode.RANDOM_SUBSAMPLE

    coords = Missing("That is MinkowskiEngine 0.4's name for C")
    feats = Missing("That is MinkowskiEngine 0.4's name for F")
    coords_key = Missing("That is MinkowskiEngine 0.4's name for coordinate_map_key")
    coords_man = Missing("That is MinkowskiEngine 0.4's name for coordinate_manager")

    def _with_features(self: Same, features: Tensor) -> Same:
        raise NotImplementedError

    @property
    def F(self) -> Tensor:
        return self._F

    @property
    def features(self) -> Tensor:
        return self._F

    @features.setter
    def features(self, features: Tensor) -> None:
        self._F = features

    @property
    def C(self) -> Tensor:
        """This tensor's own copy: no layer sees an edit of it."""
        coordinates = self._sites.coordinates() if self._C is None else self._C
        if not is_compiling():
            self._C = coordinates
        return coordinates

    coordinates = C

    @property
    def coordinate_manager(self) -> CoordinateManager:
        return self._manager

    @property
    def coordinate_key(self) -> CoordinateMapKey:
        return self._sites.key

    @property
    def tensor_stride(self) -> list[int]:
        return list(self._sites.stride)

    @property
    def D(self) -> int:
        return len(self._sites.stride)

    dimension = _D = D

    @property
    def decomposition_permutations(self) -> list[Tensor]:
        """The rows of each sample."""
        raise NotImplementedError

    @property
    def _batchwise_row_indices(self) -> list[Tensor]:
        return self.decomposition_permutations

    @property
    def decomposed_coordinates_and_features(self) -> tuple[list[Tensor], list[Tensor]]:
        samples, positions = self.decomposition_permutations, self.C[:, 1:]
        return [positions[rows] for rows in samples], [self._F[rows] for rows in samples]

    @property
    def decomposed_coordinates(self) -> list[Tensor]:
        positions = self.C[:, 1:]
        return [positions[rows] for rows in self.decomposition_permutations]

    @property
    def decomposed_features(self) -> list[Tensor]:
        return [self._F[rows] for rows in self.decomposition_permutations]

    def coordinates_at(self, batch_index: int) -> Tensor:
        return self.C[self.decomposition_permutations[batch_index], 1:]

    def features_at(self, batch_index: int) -> Tensor:
        return self._F[self.decomposition_permutations[batch_index]]

    def coordinates_and_features_at(self, batch_index: int) -> tuple[Tensor, Tensor]:
        rows = self.decomposition_permutations[batch_index]
        return self.C[rows, 1:], self._F[rows]

    shape = property(operator.attrgetter("_F.shape"))
    device = property(operator.attrgetter("_F.device"))
    dtype = property(operator.attrgetter("_F.dtype"))
    requires_grad = property(operator.attrgetter("_F.requires_grad"))

    def __len__(self) -> int:
        return len(self._F)

    def size(self) -> torch.Size:
        return self._F.size()

    def get_device(self) -> int:
        return self._F.get_device()

    def requires_grad_(self, requires_grad: bool = True) -> None:
        self._F.requires_grad_(requires_grad)

    # Unlike torch's, these three change the tensor itself.
    def float(self: Same) -> Same:
        self._F = self._F.float()
        return self

    def double(self: Same) -> Same:
        self._F = self._F.double()
        return self

    def detach(self: Same) -> Same:
        self._F = self._F.detach()
        return self

    def _combined(self: Same, other: Any, operation: Operation) -> Same:
        if isinstance(other, Rows):
            return self._with_features(operation(self._F, self._features_of(other, "arithmetic")))
        return self._with_features(operation(self._F, other))

    def _updated(self: Same, other: Any, operation: Operation) -> Same:
        """In place, as in MinkowskiEngine, so whoever shares the features sees it."""
        self._F = operation(
            self._F, self._features_of(other, "arithmetic in place") if isinstance(other, Rows) else other
        )
        return self

    def _features_of(self, other: "Rows", user: str) -> Tensor:
        """Once they are known to lie on this tensor's rows."""
        if other._sites is not self._sites:
            self._check_manager(other, user)
            if type(other._sites) is not type(self._sites) or other._sites.name != self._sites.name:
                kinds = " and ".join(f"a {type(x).__name__} with {x.coordinate_key}" for x in (self, other))
                raise ValueError(f"{user} needs tensors with the same coordinate_map_key, got {kinds}")
        return other._F

    def _check_manager(self, other: "Rows", user: str) -> None:
        if other._manager is not self._manager:
            raise ValueError(
                f"{user} needs tensors of one coordinate manager: make one with the other's coordinate_manager"
            )

    def __add__(self: Same, other: Any) -> Same:
        return self._combined(other, operator.add)

    def __sub__(self: Same, other: Any) -> Same:
        return self._combined(other, operator.sub)

    def __mul__(self: Same, other: Any) -> Same:
        return self._combined(other, operator.mul)

    def __truediv__(self: Same, other: Any) -> Same:
        return self._combined(other, operator.truediv)

    def __iadd__(self: Same, other: Any) -> Same:
        return self._updated(other, operator.iadd)

    def __isub__(self: Same, other: Any) -> Same:
        return self._updated(other, operator.isub)

    def __imul__(self: Same, other: Any) -> Same:
        return self._updated(other, operator.imul)

    def __repr__(self) -> str:
        return f"{type(self).__name__}(\n  coordinates={self.C}\n  features={self._F}\n  {self.coordinate_key})"

    @property
    def _rest(self) -> Opaque:
        """All but the features, for the tools that take this class for a dataclass."""
        return Opaque(self)

    @_rest.setter
    def _rest(self, rest: Opaque) -> None:
        self._manager, self._sites = rest.tensor._manager, rest.tensor._sites
        vars(self).update(vars(rest.tensor))


def check_rows(x: object, user: str) -> None:
    if not isinstance(x, Rows):
        raise TypeError(f"{user} takes a SparseTensor or a TensorField, got {type(x).__name__}")


def check_features(features: Any) -> None:
    if not isinstance(features, Tensor):
        raise TypeError(f"features must be a torch.Tensor, got {type(features).__name__}")
    if features.ndim != 2:
        raise ValueError(f"features must be [rows, channels], got shape {tuple(features.shape)}")


def placed(
    features: Tensor, coordinates: Any, key: Any, manager: CoordinateManager | None, algorithm: Any, device: Any
) -> tuple[Tensor, Any, CoordinateManager]:
    """The arguments of either constructor, checked and on their device."""
    check_features(features)
    features = features if device is None else features.to(device)
    if (coordinates is None) == (key is None) or (key is not None and manager is None):
        raise ValueError("give either coordinates, or a coordinate map key together with its coordinate_manager")
    if not isinstance(manager, CoordinateManager | None):
        raise TypeError(f"coordinate_manager must be a CoordinateManager, got {type(manager).__name__}")
    if not isinstance(key, CoordinateMapKey | None):
        raise TypeError(f"a coordinate map key must be a CoordinateMapKey, got {type(key).__name__}")
    if coordinates is not None:
        axes = check_coordinates(coordinates)
        coordinates = coordinates if device is None else coordinates.to(device)
        if features.shape[0] != coordinates.shape[0]:
            raise ValueError(f"features have {features.shape[0]} rows but coordinates have {coordinates.shape[0]}")
        if features.device != coordinates.device:
            raise ValueError(f"features are on device {features.device} but coordinates are on {coordinates.device}")
        manager = manager or default_manager(axes, algorithm)
    assert manager is not None
    return features, coordinates, manager
