"""spconv's sums of tensors on different voxels, and its layers over pairs."""

from collections.abc import Callable
from typing import Any

from torch import Tensor

from spconv_gs.compat.spconv.pytorch import ops
from spconv_gs.compat.spconv.pytorch.core import SparseConvTensor
from spconv_gs.compat.spconv.pytorch.ops import indice_maxpool

__all__ = [
    "indice_conv",
    "indice_inverse_conv",
    "indice_maxpool",
    "indice_subm_conv",
    "sparse_add",
    "sparse_add_hash_based",
]


def sparse_add(*tens: SparseConvTensor) -> SparseConvTensor:
    """The sum on the union of the voxels, with the keys of the largest operand."""
    if not tens:
        raise ValueError("sparse_add needs at least one tensor")
    largest, *others = sorted(tens, key=lambda tensor: -len(tensor.features))
    return sum(others, largest)


def of_kind(conv: Callable[..., Tensor], inverse: bool = False, subm: bool = False) -> Callable[..., Tensor]:
    """An `indice_conv` of `ops`, without its two flags."""

    def convolve(features: Tensor, filters: Tensor, pairs: Tensor, counts: Tensor, rows: int, *others: Any) -> Tensor:
        return conv(features, filters, pairs, counts, rows, inverse, subm, *others)

    return convolve


sparse_add_hash_based = sparse_add
indice_conv = of_kind(ops.indice_conv)
indice_inverse_conv = of_kind(ops.indice_conv, inverse=True)
indice_subm_conv = of_kind(ops.indice_conv, subm=True)
