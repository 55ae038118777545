"""Rows into a dense tensor."""

import functools

from torch import Tensor

from kernel_maps.box import Box
from kernel_maps.geometry import Shape
from kernel_maps.segments import sum_rows
from spconv_gs import backends
from spconv_gs.autograd.function import LinearMap, untransformed
from spconv_gs.backends.base import torch_dense


def densified(features: Tensor, coords: Tensor, batch_size: int, shape: Shape) -> Tensor:
    sizes = (batch_size, *shape)
    with untransformed():
        Box.around(coords).check(shape, batch_size)
        whole = Box((0,) * len(sizes), tuple(size - 1 for size in sizes)).check()
        keys, site_of_row = whole.keys(coords).unique(return_inverse=True)
        if repeats := len(keys) < len(coords):
            coords = coords.new_empty(len(keys), len(sizes)).index_copy_(0, site_of_row, coords)
    if repeats:
        features = sum_rows(features, site_of_row, len(keys)).to(features.dtype)
    # Only a GPU has a kernel for it. A back end that is forced for another device must not refuse it.
    on_gpu = features.is_cuda and not backends.requested().startswith("cpu")
    if not (on_gpu and features.numel() and backends.has_kernels(features.device, features.dtype)):
        return torch_dense(features, coords, sizes)
    scatter = functools.partial(backends.choose(features.device, features.dtype).dense, sizes=sizes)
    return LinearMap.call(features, scatter, at_sites, coords.clone() if coords.is_inference() else coords)


def at_sites(dense: Tensor, coords: Tensor) -> Tensor:
    return dense.movedim(1, -1)[coords.long().unbind(1)]
