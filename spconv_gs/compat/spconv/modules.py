"""`spconv.modules` of 1.x."""

from typing import Any

from spconv_gs.compat.spconv.pytorch import modules
from spconv_gs.compat.spconv.pytorch.core import SparseConvTensor
from spconv_gs.compat.spconv.pytorch.modules import SparseModule, is_sparse_conv, is_spconv_module

__all__ = ["SparseModule", "SparseSequential", "is_sparse_conv", "is_spconv_module"]


class SparseSequential(modules.SparseSequential):
    """A plain layer changes the features of the tensor that it gets, even the caller's: models were trained so."""

    def forward(self, input: Any) -> Any:
        for module in self:
            if isinstance(input, SparseConvTensor) and not is_spconv_module(module):
                input._features = modules.on_features(module, input._features)
            else:
                input = module(input)
        return input
