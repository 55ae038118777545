"""Whether new tensors get a coordinate manager of their own, or share one."""

from types import SimpleNamespace
from typing import Any

from spconv_gs.compat.minkowski.manager import CoordinateManager
from spconv_gs.compat.minkowski.modes import SparseTensorOperationMode
from spconv_gs.compiling import is_recording
from spconv_gs.inference.values import Untraceable

_shared = SimpleNamespace(mode=SparseTensorOperationMode.SEPARATE_COORDINATE_MANAGER, manager=None)


def set_sparse_tensor_operation_mode(operation_mode: SparseTensorOperationMode) -> None:
    _shared.mode = SparseTensorOperationMode(operation_mode)


def sparse_tensor_operation_mode() -> SparseTensorOperationMode:
    return _shared.mode


def global_coordinate_manager() -> CoordinateManager | None:
    _refuse_recording()
    return _shared.manager


def set_global_coordinate_manager(coordinate_manager: CoordinateManager | None) -> None:
    _refuse_recording()
    _shared.manager = coordinate_manager


def clear_global_coordinate_manager() -> None:
    set_global_coordinate_manager(None)


def default_manager(axes: int, algorithm: Any) -> CoordinateManager:
    if _shared.mode is SparseTensorOperationMode.SEPARATE_COORDINATE_MANAGER:
        return CoordinateManager(axes, minkowski_algorithm=algorithm)
    _shared.manager = global_coordinate_manager() or CoordinateManager(axes, minkowski_algorithm=algorithm)
    return _shared.manager


def _refuse_recording() -> None:
    if is_recording():
        raise Untraceable("it uses the global coordinate manager: make the SparseTensor outside it")
