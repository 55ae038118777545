"""spconv's sums of tensors on different voxels."""

from spconv_gs.compat.spconv.pytorch.core import SparseConvTensor

__all__ = ["sparse_add", "sparse_add_hash_based"]


def sparse_add(*tens: SparseConvTensor) -> SparseConvTensor:
    """The sum on the union of the voxels, with the keys of the largest operand."""
    if not tens:
        raise ValueError("sparse_add needs at least one tensor")
    largest, *others = sorted(tens, key=lambda tensor: -len(tensor.features))
    return sum(others, largest)


sparse_add_hash_based = sparse_add
