"""From points to distinct voxels, for arrays and tensors."""

from typing import Any

import numpy as np
import torch
from torch import Tensor

from kernel_maps.box import row_keys
from kernel_maps.segments import group_by_first_appearance
from spconv_gs.compat.minkowski.coordinates import as_int32
from spconv_gs.compat.minkowski.utils.collation import as_tensor

_FNV_OFFSET_BASIS, _FNV_PRIME = 0xCBF29CE484222325, np.uint64(0x100000001B3)


def unique_coordinate_map(coordinates: Tensor, tensor_stride: Any = 1) -> tuple[Tensor, Tensor]:
    """The first row of each distinct coordinate, and each row's place among those. Any columns will do."""
    return group_by_first_appearance(row_keys(coordinates))


def sparse_quantize(
    coordinates: Any,
    features: Any = None,
    labels: Any = None,
    ignore_label: int = -100,
    return_index: bool = False,
    return_inverse: bool = False,
    return_maps_only: bool = False,
    quantization_size: Any = None,
    device: torch.device | str = "cpu",
) -> Any:
    """The voxels, and then whichever were asked for: first features, labels, first rows, and each point's voxel.

    Coordinates and rows come back as tensors, unless an array of coordinates came with labels.
    """
    for name, given in (("features", features), ("labels", labels)):
        if given is not None and len(given) != len(coordinates):
            raise ValueError(f"there are {len(coordinates)} coordinates but {len(given)} {name}")
    cells = _cells(coordinates, quantization_size).to(device)
    first, inverse = unique_coordinate_map(cells)
    if return_maps_only and labels is None:
        return (first, inverse) if return_inverse else first
    results = {"coordinates": cells[first]}
    if labels is not None:
        results["labels"] = _labels(as_tensor(labels).to(cells.device), first, inverse, ignore_label)
    results |= {"index": first} if return_index else {}
    results |= {"inverse": inverse} if return_inverse else {}
    found: list[Any] = list(results.values())
    if labels is not None and isinstance(coordinates, np.ndarray):
        found = [each.int().cpu().numpy() for each in found]
    if features is not None:
        found.insert(1, features[first.to(features.device) if isinstance(features, Tensor) else first.cpu().numpy()])
    return found[0] if len(found) == 1 else tuple(found)


def _cells(points: Any, size: Any) -> Tensor:
    """Divides in the library and precision that MinkowskiEngine does, as that decides a point on a boundary."""
    if not isinstance(points, Tensor | np.ndarray) or points.ndim != 2:
        raise TypeError("coordinates must be an array or a tensor of [rows, D]")
    if size is not None and not np.isscalar(size):
        sizes = torch.as_tensor(size)
        if sizes.shape not in ((), points.shape[1:]):
            raise ValueError(f"quantization_size must be one number or {points.shape[1]}, got {sizes.tolist()}")
        size = sizes.float().to(points.device) if isinstance(points, Tensor) else np.asarray(size)
    if size is not None and not (np.isscalar(size) and size == 1):
        points = points / size
    return as_int32(as_tensor(points))


def _labels(labels: Tensor, first: Tensor, inverse: Tensor, ignore_label: int) -> Tensor:
    """Each voxel's first label, with `ignore_label` for conflicts just where MinkowskiEngine puts it."""
    if labels.numel() != len(inverse):
        raise ValueError(f"labels must have one number for each point, got shape {tuple(labels.shape)}")
    labels = labels.reshape(-1).long()
    kept = labels[first]
    conflicts = inverse[(labels != kept[inverse]) & (kept[inverse] != ignore_label)]
    # It takes the voxel's number for a point's. That is another voxel once an earlier point has been merged.
    return kept.index_fill_(0, inverse[conflicts], ignore_label)


def fnv_hash_vec(arr: np.ndarray) -> np.ndarray:
    """The 64-bit FNV-1 hash of each row, a column at a time."""
    hashes = np.full(len(arr), _FNV_OFFSET_BASIS, np.uint64)
    for column in arr.astype(np.uint64).T:
        hashes = hashes * _FNV_PRIME ^ column
    return hashes


def ravel_hash_vec(arr: np.ndarray) -> np.ndarray:
    """Each row's place in the bounding box, with the last column fastest."""
    places = np.zeros(len(arr), np.uint64)
    for column in (arr - arr.min(0)).astype(np.uint64).T:
        places = places * (column.max() + np.uint64(1)) + column
    return places
