"""Models written for spconv call torch's `SyncBatchNorm` themselves, so only that class can mend its two failures."""

import functools
from typing import Any

from torch import nn

from kernel_maps.segments import accumulator_dtype
from spconv_gs.compat.spconv.pytorch.core import SparseConvTensor


def wrap_sync_batch_norm() -> None:
    """Every call that worked before goes through unchanged."""
    plain = nn.SyncBatchNorm.forward

    @functools.wraps(plain)
    def forward(self: nn.SyncBatchNorm, input: Any) -> Any:
        # `convert_sync_batchnorm` puts the plain class in the place of a `SparseBatchNorm`.
        if isinstance(input, SparseConvTensor):
            return input.replace_feature(forward(self, input.features))
        # A rank with no rows would send its statistics in the dtype of its input, where the others send float32.
        if self.training and (wide := accumulator_dtype(input.dtype)) is not input.dtype and not input.numel():
            return plain(self, input.to(wide)).to(input.dtype)
        return plain(self, input)

    nn.SyncBatchNorm.forward = forward  # type: ignore[method-assign]
