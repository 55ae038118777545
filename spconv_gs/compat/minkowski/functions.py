"""The autograd functions that programs call themselves, through `apply`."""

from collections.abc import Sequence

from torch import Tensor

from spconv_gs.compat.minkowski.coordinates import CoordinateMapKey
from spconv_gs.compat.minkowski.interpolation import interpolated
from spconv_gs.compat.minkowski.manager import CoordinateManager
from spconv_gs.compat.minkowski.modes import SparseTensorQuantizationMode
from spconv_gs.compat.minkowski.quantization import averages, merged_onto, weighted_sums
from spconv_gs.matching import selected


def spmm(
    rows: Tensor,
    cols: Tensor,
    vals: Tensor,
    size: Sequence[int],
    mat: Tensor,
    is_sorted: bool = False,
    cuda_spmm_alg: int = 1,
) -> Tensor:
    """The product of a sparse matrix, given by its entries, with `mat`."""
    return weighted_sums(mat, cols, rows, vals, size[0])


class MinkowskiSPMMFunction:
    @staticmethod
    def apply(rows: Tensor, cols: Tensor, vals: Tensor, size: Sequence[int], mat: Tensor, algorithm: int = 1) -> Tensor:
        return spmm(rows, cols, vals.detach(), size, mat)


class MinkowskiSPMMAverageFunction:
    @staticmethod
    def apply(rows: Tensor, cols: Tensor, size: Sequence[int], mat: Tensor, algorithm: int = 1) -> Tensor:
        return averages(selected(mat, cols.long()), rows.long(), size[0])


class MinkowskiDirectMaxPoolingFunction:
    @staticmethod
    def apply(in_map: Tensor, out_map: Tensor, in_feat: Tensor, out_nrows: int, is_sorted: bool = False) -> Tensor:
        return merged_onto(selected(in_feat, in_map.long()), out_map, out_nrows, SparseTensorQuantizationMode.MAX_POOL)


class MinkowskiInterpolationFunction:
    @staticmethod
    def apply(
        features: Tensor, tfield: Tensor, key: CoordinateMapKey, manager: CoordinateManager
    ) -> tuple[Tensor, ...]:
        return interpolated(features, manager._find(key), tfield)
