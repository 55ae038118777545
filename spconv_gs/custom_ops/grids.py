"""Operators that make and compare grids."""

import functools
from typing import Any

import torch
from torch import Tensor

from kernel_maps.box import Box
from kernel_maps.segments import group_by_first_appearance
from kernel_maps.sites import check_layout, owned_coords
from spconv_gs import backends
from spconv_gs.autograd.dense import at_sites, densified
from spconv_gs.autograd.function import untransformed
from spconv_gs.custom_ops.cache import decode, file_under, level_of
from spconv_gs.custom_ops.library import eager_or_traced, operator
from spconv_gs.edits import refuse_edits_of_shown
from spconv_gs.map_cache import Level

# Torch's batch norm treats 0 and 1 rows apart, so a graph must know that neither occurs.
LEAST_ROWS = 2


def _check_level(rows: int) -> None:
    if rows < LEAST_ROWS:
        raise ValueError(
            f"a compiled or exported model needs at least {LEAST_ROWS} voxels at every level, but one has {rows}. "
            "Run this cloud through the eager model"
        )


def _unknown_rows() -> Any:
    return torch.library.get_ctx().new_dynamic_size(min=LEAST_ROWS)


@operator
def grid(coords: Tensor, shape: list[int] | None, batch_size: int | None, owned: bool) -> Tensor:
    """The engine's copy of `coords`. `owned` says that they are already one, whose maps may be kept."""
    bounds = None if shape is None else tuple(shape)
    if owned:
        refuse_edits_of_shown(coords)
    level = level_of(coords, bounds, batch_size) if owned else Level(owned_coords(coords), bounds, batch_size)
    if not owned and coords.device.type == "cpu":
        Box.around(coords).check(bounds, batch_size)
    return file_under(level.coords.clone(), level)


@grid.register_fake
def _(coords: Tensor, shape: list[int] | None, batch_size: int | None, owned: bool) -> Tensor:
    return coords.new_empty(coords.shape, dtype=check_layout(coords))


@operator
def generate(coords: Tensor, geometry: list[int], shape: list[int] | None, dtype: torch.dtype) -> Tensor:
    """The output sites of a layer over a grid of `shape`. `dtype` is the features', and chooses the back end."""
    return _generated(coords, geometry, shape, dtype)


@operator
def generate_by_taps(coords: Tensor, geometry: list[int], shape: list[int] | None, dtype: torch.dtype) -> Tensor:
    """The same where chosen taps decide the sites, which no back end can find without a read-back."""
    return _generated(coords, geometry, shape, dtype)


def _generated(coords: Tensor, geometry: list[int], shape: list[int] | None, dtype: torch.dtype) -> Tensor:
    window = decode(tuple(geometry))
    output_shape = window.output_shape(None if shape is None else tuple(shape))
    sites = level_of(coords).sites(backends.choose(coords.device, dtype)).reached(window, output_shape)
    _check_level(sites.rows)
    if sites.coords.dtype != coords.dtype:
        raise ValueError(f"coordinates grow to {sites.box.high[1:]}, beyond int32: give a compiled model int64 coords")
    return file_under(sites.coords.clone(), Level(sites.coords, output_shape, None, sites))


@generate.register_fake
@generate_by_taps.register_fake
def _(coords: Tensor, geometry: list[int], shape: list[int] | None, dtype: torch.dtype) -> Tensor:
    return coords.new_empty(_unknown_rows(), coords.shape[1])


def _kept_rows(coords: Tensor, keep: Tensor) -> Tensor:
    """The rows where the mask `keep` is true."""
    if len(keep) != len(coords):
        raise ValueError(f"keep must have one entry for each of {len(coords)} rows, got {tuple(keep.shape)}")
    return keep.nonzero()[:, 0].to(coords.device)


@operator
def select(coords: Tensor, keep: Tensor) -> Tensor:
    rows = _kept_rows(coords, keep)
    _check_level(len(rows))
    return rows


@select.register_fake
def _(coords: Tensor, keep: Tensor) -> Tensor:
    return coords.new_empty(_unknown_rows(), dtype=torch.int64)


@operator
def count_samples(coords: Tensor) -> int:
    return Box.around(coords).check().high[0] + 1


@count_samples.register_fake
def _(coords: Tensor) -> Any:
    return torch.library.get_ctx().new_dynamic_size(min=1)


def _united(first: Tensor, second: Tensor) -> tuple[Tensor, Tensor]:
    """The sites of two sets of coordinates, and the row there of each of their rows."""
    coords, _, keys = _keyed([first, second])
    sites, row_of = group_by_first_appearance(keys)
    return coords[sites], row_of


def _keyed(parts: list[Tensor]) -> tuple[Tensor, Box, Tensor]:
    with untransformed():
        coords = torch.cat(parts)
        box = Box.around(coords).check()
        return coords, box, box.keys(coords)


@operator
def union(first: Tensor, second: Tensor) -> tuple[Tensor, Tensor]:
    """As `_united`, except that equal coordinates keep their rows, duplicates included."""
    if first.shape == second.shape and bool((first == second).all()):
        coords = first.to(torch.promote_types(first.dtype, second.dtype), copy=True)
        row_of = torch.arange(len(first), device=first.device).repeat(2)
    else:
        coords, row_of = _united(first, second)
    _check_level(len(coords))
    return coords, row_of


@union.register_fake
def _(first: Tensor, second: Tensor) -> tuple[Tensor, Tensor]:
    coords = first.new_empty(_unknown_rows(), first.shape[1], dtype=torch.promote_types(first.dtype, second.dtype))
    return coords, first.new_empty(first.shape[0] + second.shape[0], dtype=torch.int64)


def _enclosing(parts: list[Tensor]) -> Tensor:
    """The part that has the sites of all, or else those sites in ascending order. The parts' order has no effect."""
    coords, box, keys = _keyed(parts)
    sites, keyed = keys.unique(), zip(parts, keys.split(list(map(len, parts))), strict=True)
    whole = [(part, its_keys) for part, its_keys in keyed if len(its_keys.unique()) == len(sites)]
    return functools.reduce(_preferred, whole)[0] if whole else box.coords(sites).to(coords.dtype)


def _preferred(first: tuple[Tensor, Tensor], second: tuple[Tensor, Tensor]) -> tuple[Tensor, Tensor]:
    """Of coordinates and their keys, the longer, or else the one that is lower where they first differ."""
    if len(first[1]) != len(second[1]):
        return max(first, second, key=lambda pair: len(pair[1]))
    steps = first[1] - second[1]
    return second if bool((steps[steps != 0][:1] > 0).any()) else first


@operator
def enclose(parts: list[Tensor]) -> Tensor:
    coords = _enclosing(parts)
    _check_level(len(coords))
    return coords.to(_widest(parts), copy=True)


@enclose.register_fake
def _(parts: list[Tensor]) -> Tensor:
    return parts[0].new_empty(_unknown_rows(), parts[0].shape[1], dtype=_widest(parts))


def _widest(parts: list[Tensor]) -> torch.dtype:
    return functools.reduce(torch.promote_types, [part.dtype for part in parts])


@operator
def dense(features: Tensor, coords: Tensor, batch_size: int, shape: list[int]) -> Tensor:
    with torch.no_grad():
        return densified(features, coords, batch_size, tuple(shape))


@dense.register_fake
def _(features: Tensor, coords: Tensor, batch_size: int, shape: list[int]) -> Tensor:
    return features.new_empty(batch_size, features.shape[1], *shape)


dense.register_autograd(
    lambda ctx, gradient: (at_sites(gradient, ctx.saved_tensors[0]), None, None, None),
    setup_context=lambda ctx, inputs, output: ctx.save_for_backward(inputs[1]),
)

kept_rows = eager_or_traced(_kept_rows, select)
united = eager_or_traced(_united, union)
enclosing = eager_or_traced(_enclosing, enclose)
