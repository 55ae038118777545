"""spconv's layers over lists of tensors."""

from collections.abc import Sequence
from typing import Any

from torch import nn

from spconv_gs._torch import children
from spconv_gs.compat.spconv.pytorch.core import SparseConvTensor
from spconv_gs.compat.spconv.pytorch.functional import sparse_add
from spconv_gs.compat.spconv.pytorch.modules import SparseModule
from spconv_gs.tensor import cat


class JoinTable(SparseModule):
    def forward(self, input: Sequence[SparseConvTensor]) -> SparseConvTensor:
        return input[0]._from_native(cat([tensor._native() for tensor in input]))


class AddTable(SparseModule):
    def forward(self, input: Sequence[SparseConvTensor]) -> SparseConvTensor:
        return sparse_add(*input)


class AddTableMisaligned(AddTable):
    pass


class ConcatTable(SparseModule):
    def add(self, module: nn.Module) -> "ConcatTable":
        self.add_module(str(len(children(self))), module)
        return self

    def forward(self, input: Any) -> list[Any]:
        return [module(input) for module in children(self).values() if module is not None]
