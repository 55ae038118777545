"""spconv's layer for duplicates."""

from spconv_gs.compat.spconv.pytorch.core import SparseConvTensor, check_tensor
from spconv_gs.compat.spconv.pytorch.modules import SparseModule
from spconv_gs.functional.lookup import coarsen


class RemoveDuplicate(SparseModule):
    """Keeps the first row of each site."""

    def forward(self, x: SparseConvTensor) -> SparseConvTensor:
        check_tensor(x, self)
        return x._from_native(coarsen(x._native(), 1, "first"))
