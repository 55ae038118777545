"""Rows into a dense tensor."""

from torch import Tensor

from kernel_maps.box import Box
from kernel_maps.geometry import Shape
from kernel_maps.segments import sum_rows
from spconv_gs.autograd.function import untransformed


def densified(features: Tensor, coords: Tensor, batch_size: int, shape: Shape) -> Tensor:
    with untransformed():
        Box.around(coords).check(shape, batch_size)
        whole = Box((0,) * coords.shape[1], tuple(n - 1 for n in (batch_size, *shape))).check()
        keys, site_of_row = whole.keys(coords).unique(return_inverse=True)
    sums = sum_rows(features, site_of_row, len(keys)).to(features.dtype)
    dense = sums.new_zeros(batch_size, sums.shape[1], whole.pitches[0])
    dense.mT[keys // whole.pitches[0], keys % whole.pitches[0]] = sums
    return dense.view(batch_size, sums.shape[1], *shape)
