"""Finding the voxels of one grid in another, eagerly and as operators."""

import torch
from torch import Tensor

from spconv_gs import backends
from spconv_gs.autograd.function import untransformed
from spconv_gs.backends.base import Backend
from spconv_gs.custom_ops.cache import level_of
from spconv_gs.custom_ops.library import operator
from spconv_gs.map_cache import Level


def searcher(device: torch.device) -> Backend:
    """The back end for work on coordinates alone, whatever the features' dtype."""
    return backends.choose(device, torch.float32)


def rows_around(level: Level, queries: Level, size: int) -> Tensor:
    backend = searcher(level.coords.device)
    sites, wanted = level.sites(backend), queries.sites(backend)
    with untransformed():
        return sites.rows_around(wanted, size)


@operator
def lookup(coords: Tensor, queries: Tensor, size: int) -> Tensor:
    """[size^D, queries]: the first row of `coords` at each site of the cube that starts at a query, or -1."""
    return rows_around(level_of(coords), level_of(queries), size).contiguous()


@lookup.register_fake
def _(coords: Tensor, queries: Tensor, size: int) -> Tensor:
    return queries.new_empty(size ** (queries.shape[1] - 1), queries.shape[0], dtype=torch.int64)


def reordered(features: Tensor, level: Level, onto: Level, user: str) -> Tensor:
    """The features of `level` in the row order of `onto`, once the two are known to have the same voxels."""
    level.check_usable()
    onto.check_usable()
    if level.coords.shape == onto.coords.shape:
        if bool((level.coords == onto.coords).all()):
            return features
        rows, backend = rows_around(level, onto, 1)[0], searcher(features.device)
        if level.sites(backend).has_duplicates or onto.sites(backend).has_duplicates:
            raise ValueError(
                f"{user} cannot match the rows of tensors that have duplicate coordinates, unless those are in the "
                "same order. sg.coarsen(x, 1) merges duplicates"
            )
        if bool((rows >= 0).all()):
            return features.index_select(0, rows)
    raise ValueError(
        f"{user} needs the same voxels, but the coordinates differ ({len(onto.coords)} and {len(level.coords)} rows). "
        "sg.take reads one tensor at another's voxels, and sg.union puts tensors on the voxels of all"
    )


@operator
def same_rows(features: Tensor, coords: Tensor, onto: Tensor, user: str) -> Tensor:
    if not torch.equal(coords, onto):
        features = reordered(features, level_of(coords), level_of(onto), user)
    return features.clone(memory_format=torch.contiguous_format)


@same_rows.register_fake
def _(features: Tensor, coords: Tensor, onto: Tensor, user: str) -> Tensor:
    return features.new_empty(onto.shape[0], features.shape[1])


same_rows.register_autograd(
    lambda ctx, gradient: (same_rows(gradient, *ctx.saved_tensors, "a gradient"), None, None, None),
    setup_context=lambda ctx, inputs, output: ctx.save_for_backward(inputs[2], inputs[1]),
)
