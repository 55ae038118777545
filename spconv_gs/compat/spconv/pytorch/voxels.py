"""Ties spconv's mutable indices, shape and batch size to an immutable grid."""

from collections.abc import Hashable, Iterator
from typing import Any

import torch
from torch import Tensor
from torch.compiler import is_dynamo_compiling

from kernel_maps.geometry import Geometry, PerAxis, per_axis
from spconv_gs.compat.missing import Missing
from spconv_gs.compat.spconv.core import ConvAlgo
from spconv_gs.compat.spconv.pytorch.pairs import listed_pairs, output_grid, pair_counts, pair_table, refuse_off_centre
from spconv_gs.compiling import is_compiling
from spconv_gs.edits import Watch, copy_for_users
from spconv_gs.grid import Grid, traced_sizes


def sizes_of(shape: Any) -> list[int]:
    return traced_sizes(shape) if is_compiling() else list(map(int, shape))


def geometry_of(
    ndim: int,
    size: PerAxis,
    stride: PerAxis,
    padding: PerAxis,
    dilation: PerAxis,
    output_padding: PerAxis = 0,
    subm: bool = False,
    transposed: bool = False,
) -> Geometry:
    if subm:
        return Geometry.of("submanifold", ndim, size, dilation=dilation)
    geometry = Geometry.of("transposed" if transposed else "regular", ndim, size, stride, padding, dilation)
    if not transposed:
        return geometry
    # spconv's output shape leaves dilation out, which crops a dilated layer.
    axes = zip(per_axis("output_padding", output_padding, ndim, 0), geometry.size, geometry.spans, strict=True)
    return geometry._replace(output_padding=tuple(pad + k - 1 - span for pad, k, span in axes))


class Voxels:
    """Indices and their grid, shared by the tensors that share those indices. Each is made from the other on demand."""

    __slots__ = ("_batch_size", "_indices", "_shape", "_watch", "kept")

    def __init__(self, indices: Tensor | None, grid: Grid | None = None) -> None:
        self._indices = indices
        # Indices that were shown inside a compiled graph have none, and count as edited.
        self._watch: Watch | None = None
        # Out of date after an edit: `grid` and `describes` look for one.
        self.kept = grid
        self._shape = None if grid is None else list(grid.shape or ())
        self._batch_size = None if grid is None else grid.batch_size

    @property
    def indices(self) -> Tensor:
        if self._indices is None:
            assert self.kept is not None and self._shape is not None
            coords = self.kept.coords
            narrow = coords.dtype != torch.int32 and (is_compiling() or max(self._shape) <= 2**31)
            shown = coords.int() if narrow else coords
            if is_dynamo_compiling():
                self._indices = shown.clone()
            else:
                self._indices = copy_for_users(shown)
                self._watch = Watch(self._indices, coords)
        return self._indices

    def holds(self, indices: Tensor) -> bool:
        return self._indices is not None and self._indices is indices

    def describes(self, grid: Grid) -> bool:
        if self.kept is not grid or self._indices is None:
            return self.kept is grid
        return not (is_dynamo_compiling() or self._watch is None or self._watch.edited)

    def grid(self, shape: Any, batch_size: Any) -> Grid:
        """The grid of the indices as they are now."""
        grid, indices = self.kept, self._indices
        if type(shape) is not list:
            shape = sizes_of(shape)
        if indices is not None and is_dynamo_compiling():
            # Dynamo cannot see edits in place, so indices that the program holds are read afresh.
            return Grid.from_coords(indices, shape, batch_size)
        if (
            grid is None
            or shape != self._shape
            or batch_size != self._batch_size
            or (indices is not None and (self._watch is None or self._watch.edited))
        ):
            indices = self.indices
            grid = Grid.from_coords(indices, shape, batch_size)
            watch = None if is_dynamo_compiling() else Watch(indices, grid.level.coords)
            if watch is not None and watch.sees_edits:
                self.kept, self._watch, self._shape, self._batch_size = grid, watch, shape[:], grid.batch_size
        return grid

    def __reduce__(self) -> tuple[Any, ...]:
        return Voxels, (self.indices,)


class IndiceData:
    """What an `indice_key` remembers: a layer's input and geometry. Maps are never looked up by key.

    spconv's attributes follow from those whenever they are read, and so do the five items of 1.x's tuple.
    """

    __slots__ = ("geometry", "grid", "voxels")
    voxels: Voxels
    grid: Grid
    geometry: Geometry

    algo = ConvAlgo.Native
    voxel_num = in_voxel_num = out_voxel_num = None
    masks, pair_mask_fwd_splits, pair_mask_bwd_splits, mask_argsort_fwd_splits, mask_argsort_bwd_splits = (
        Missing("The nearest are pair_fwd and pair_bwd") for _ in range(5)
    )

    # Stored files call this, and no `__init__`.
    def __new__(cls, voxels: Voxels, grid: Grid, geometry: Geometry) -> "IndiceData":
        data = object.__new__(cls)
        data.voxels, data.grid, data.geometry = voxels, grid, geometry
        return data

    def __reduce__(self) -> tuple[Any, ...]:
        return IndiceData, (self.voxels, self.grid, self.geometry)

    def restored(self) -> Voxels:
        """The layer's input voxels, even if their indices have been edited since."""
        return self.voxels if self.voxels.describes(self.grid) else Voxels(None, self.grid)

    is_subm = property(lambda self: self.geometry.kind == "submanifold")
    ksize = property(lambda self: list(self.geometry.size))
    stride = property(lambda self: list(self.geometry.stride))
    padding = property(lambda self: list(self.geometry.padding))
    dilation = property(lambda self: list(self.geometry.dilation))
    spatial_shape = property(lambda self: list(self.grid.shape))
    out_spatial_shape = property(lambda self: list(self.geometry.output_shape(self.grid.shape, False)))
    indices = property(lambda self: self.restored().indices)
    indice_pairs = property(lambda self: listed_pairs(self.grid, self.geometry))
    indice_pair_num = property(lambda self: pair_counts(self.indice_pairs, first_half=self.is_subm))

    @property
    def out_indices(self) -> Tensor:
        return self.indices if self.is_subm else Voxels(None, output_grid(self.grid, self.geometry)).indices

    @property
    def pair_fwd(self) -> Tensor:
        in_rows, out_rows = self.indice_pairs
        return pair_table(in_rows, out_rows, output_grid(self.grid, self.geometry).rows)

    @property
    def pair_bwd(self) -> Tensor:
        in_rows, out_rows = self.indice_pairs
        return pair_table(out_rows, in_rows, self.grid.rows)

    def __iter__(self) -> Iterator[Any]:
        refuse_off_centre(self.geometry)
        pairs = self.indice_pairs
        return iter((self.out_indices, self.indices, pairs, pair_counts(pairs), self.spatial_shape))

    def __getitem__(self, item: int | slice) -> Any:
        return tuple(self)[item]


class IndiceDict(dict[Hashable, IndiceData]):
    """Also knows its tensor's voxels, so that a tensor rebuilt from its parts keeps its maps."""

    voxels: Voxels | None = None


def keys_on(voxels: Voxels | None, entries: Any) -> IndiceDict:
    keys = IndiceDict(entries)
    keys.voxels = voxels
    return keys


def key_data(grid: Grid, geometry: Geometry) -> IndiceData:
    return IndiceData(Voxels(None, grid), grid, geometry)


def new_voxels(indices: Tensor) -> Voxels:
    if not isinstance(indices, Tensor):
        raise TypeError(f"indices must be a torch.Tensor, got {type(indices).__name__}")
    if indices.is_floating_point():
        raise TypeError(f"indices must be integers (int32 or int64), got {indices.dtype}")
    if indices.ndim != 2:
        raise ValueError(f"indices must be [rows, 1 + D], got shape {tuple(indices.shape)}")
    return Voxels(indices)
