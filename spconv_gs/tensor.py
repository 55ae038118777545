"""Features on a grid of voxels."""

import operator
import sys
from collections.abc import Callable, Sequence
from numbers import Integral
from typing import Any, SupportsIndex

import torch
from torch import Tensor
from torch.compiler import is_dynamo_compiling

from kernel_maps.box import MAX_COORDINATE
from kernel_maps.geometry import MAX_DIMENSIONS, PerAxis, Shape, per_axis
from kernel_maps.segments import sum_rows
from spconv_gs import _torch, ancestry, matching, pytree, serialization
from spconv_gs.arithmetic import Arithmetic
from spconv_gs.autograd.dense import densified
from spconv_gs.compiling import is_compiling
from spconv_gs.conversions import Conversions
from spconv_gs.custom_ops import grids as operators
from spconv_gs.grid import Grid, traced_sizes
from spconv_gs.indices import plain


class SparseTensor(Conversions, Arithmetic):
    """`features` [rows, channels] at `coords` [rows, 1 + D], whose column 0 is the sample.

    Without `shape` the grid is unbounded and coordinates may be negative. `batch_size` defaults to the
    largest sample plus one. The coordinates are copied; the features are not.
    """

    __slots__ = ("_features", "_grid")

    def __init__(
        self,
        features: Tensor,
        coords: Tensor | None = None,
        shape: PerAxis | None = None,
        batch_size: int | None = None,
        *,
        _grid: Grid | None = None,
    ) -> None:
        self._grid: Grid = Grid.from_coords(coords, shape, batch_size) if _grid is None else _grid  # type: ignore[arg-type]
        self._features = checked_features(features, self._grid)

    @classmethod
    def from_dense(cls, dense: Tensor) -> "SparseTensor":
        """The sites of `dense` [batch, channels, *shape] where any channel is not zero."""
        if not 3 <= dense.ndim <= MAX_DIMENSIONS + 2:
            raise ValueError(
                f"a dense tensor must be [batch, channels, *shape] with 1 to {MAX_DIMENSIONS} axes, "
                f"got shape {tuple(dense.shape)}"
            )
        channels_last = dense.movedim(1, -1)
        coords = (channels_last != 0).any(-1).nonzero()
        return cls(channels_last[coords.unbind(1)], coords.int(), dense.shape[2:], dense.shape[0])

    @property
    def features(self) -> Tensor:
        return self._features

    @features.setter
    def features(self, features: Tensor) -> None:
        """The voxels follow them to another device."""
        grid = self._grid.to(features.device) if isinstance(features, Tensor) else self._grid
        self._features, self._grid = checked_features(features, grid), grid

    @property
    def coords(self) -> Tensor:
        return self._grid.shown_coords()

    @property
    def shape(self) -> Shape | None:
        """The size of the grid along each axis, or None if it is unbounded."""
        shape = self._grid.shape
        # Lightning's summary of a model lists the `shape` of whatever has one, and would fail on None.
        if shape is None and not is_compiling() and sys._getframe(1).f_code.co_name == "parse_batch_shape":
            return ("?",) * self._grid.ndim  # type: ignore[return-value]
        return shape

    @property
    def batch_size(self) -> int:
        return self._grid.batch_size

    @property
    def stride(self) -> tuple[Any, ...]:
        """The size of a voxel on each axis, in those of the coordinates that it came from. It may be a `Fraction`."""
        return ancestry.stride_of(self._grid)

    @property
    def device(self) -> torch.device:
        return self._grid.device

    def with_features(self, features: Tensor) -> "SparseTensor":
        """Other features on the same voxels, sharing their maps."""
        other = object.__new__(SparseTensor)
        other._features, other._grid = checked_features(features, self._grid), self._grid
        return other

    def dense(self, shape: PerAxis | None = None) -> Tensor:
        """A contiguous [batch, channels, *shape] tensor, in which duplicates are summed."""
        shape = self.shape if shape is None else shape
        if shape is None:
            raise ValueError("dense() needs a shape, and this tensor has none: pass one here or to SparseTensor")
        if is_compiling():
            sizes = traced_sizes([shape] * self._grid.ndim if isinstance(shape, int) else shape)
            return operators.dense(self._features, self._grid.coords, self.batch_size, sizes)
        size = per_axis("shape", shape, self._grid.ndim, 1, MAX_COORDINATE)
        return densified(self._features, self._grid.coords, self.batch_size, size)

    def to(self, *args: Any, **kwargs: Any) -> "SparseTensor":
        """As `Tensor.to`. A dtype applies to the features alone."""
        features = self._features.to(*args, **kwargs)
        return on_grid(features, self._grid.to(features.device, kwargs.get("non_blocking", False)))

    def pin_memory(self) -> "SparseTensor":
        """The hook behind `DataLoader(pin_memory=True)`."""
        return on_grid(self._features.pin_memory(), self._grid.pinned())

    def _combined(self, function: Callable[[Any, Any], Any], other: "SparseTensor") -> "SparseTensor":
        """A sum or difference lies on the union of the voxels, this tensor's sites first. The rest need the same ones.

        An inverse layer leads back to the inputs of both.
        """
        grid = self._grid
        if function is operator.matmul:
            return NotImplemented
        if function is not operator.add and function is not operator.sub:
            features = other._rows_on(grid, "a product, quotient or power")
            if features.shape[1] != 1 and self._features.shape[1] != 1:
                check_channels(other, "a product, quotient or power with this tensor", self._features.shape[1])
            return on_grid(function(self._features, features), ancestry.with_ancestry_of((grid, other._grid)))
        grid.check_alike(other._grid, "adding")
        check_channels(other, "adding to this tensor", self._features.shape[1])
        if grid is other._grid:
            return on_grid(function(self._features, other._features), grid)
        if grid.has_voxels_of(other._grid):
            return on_grid(function(self._features, other._features), ancestry.shared(grid, other._grid))
        if grid.has_distinct_sites() and other._grid.has_distinct_sites():
            first, second = united([self, other])
            return on_grid(function(first._features, second._features), first._grid)
        grid, row_of = ancestry.union(grid, other._grid)
        features = torch.cat([self._features, other._features if function is operator.add else -other._features])
        return on_grid(sum_rows(features, row_of, grid.rows).to(features.dtype), grid)

    def __len__(self) -> int:
        return self._features.shape[0]

    def __bool__(self) -> bool:
        """True even without voxels, so that `if residual:` asks only whether there is one."""
        return True

    # Python would otherwise iterate by `__getitem__`.
    __iter__ = None

    def __getitem__(self, index: Any) -> "SparseTensor":
        """`x[rows]` or `x[rows, channels]`, each a mask, indices or a slice. It keeps the ancestry, as `prune` does."""
        rows, *channels = index if isinstance(index, tuple) and index else (index,)
        if isinstance(rows, Tensor) and rows.dtype == torch.bool and rows.shape[1:] == (1,):
            rows = rows[:, 0]
        if len(channels) > 1 or not all(map(_selects_along_one_axis, (rows, *channels))):
            raise IndexError(
                "a sparse tensor takes x[rows] or x[rows, channels], each a slice or a one-dimensional mask or list "
                "of indices. x.unbind() gives its samples, and x.features[...] single rows or channels"
            )
        x = self.with_features(self._features[:, channels[0]]) if channels else self
        if rows is ... or (isinstance(rows, slice) and rows == slice(None)):
            return x
        if isinstance(rows, Tensor) and rows.dtype == torch.bool:
            return x.prune(rows)
        rows = torch.arange(x._features.shape[0], device=x.device)[rows if is_compiling() else plain(rows)]
        return on_grid(matching.selected(x._features, rows), x._grid.select(rows))

    def rows_by_sample(self) -> tuple[Tensor, ...]:
        """For each sample, the numbers of its rows, ascending."""
        if is_dynamo_compiling():  # The number of results depends on the data, so the graph must break.
            return torch.compiler.disable(SparseTensor.rows_by_sample)(self)
        return self._grid.rows_by_sample(self.batch_size)

    def unbind(self) -> tuple["SparseTensor", ...]:
        """Each sample as a batch of one, with its row order and its ancestry. `collate` joins them again."""
        if is_dynamo_compiling():
            return torch.compiler.disable(SparseTensor.unbind)(self)
        if not (rows := self.rows_by_sample()):
            return ()
        parts = self._features.index_select(0, torch.cat(rows)).split([len(part) for part in rows])
        return tuple(map(on_grid, parts, self._grid.split(rows, {})))

    def prune(self, keep: Tensor) -> "SparseTensor":
        """The rows where the mask `keep` is true. An inverse layer still leads from them to the finer grid."""
        if not isinstance(keep, Tensor) or keep.dtype != torch.bool:
            raise TypeError(f"keep must be a tensor of bools, got {getattr(keep, 'dtype', type(keep).__name__)}")
        if keep.ndim != 1:
            raise ValueError(f"keep must have one entry for each of {self._grid.rows} rows, got {tuple(keep.shape)}")
        rows = operators.kept_rows(self._grid.coords, keep)
        return on_grid(self._features.index_select(0, rows), self._grid.select(rows))

    # What layers that also take spconv's tensors ask of either kind.
    _with_features = with_features

    def _native(self) -> "SparseTensor":
        return self

    def _rows_on(self, grid: Grid, user: str) -> Tensor:
        """The features, in the row order of `grid`, which must have the same voxels."""
        if grid.level is self._grid.level:
            return self._features
        return matching.in_order_of(self._features, self._grid, grid, user)

    def __reduce_ex__(self, protocol: SupportsIndex) -> Any:
        if type(self) is not SparseTensor:
            return super().__reduce_ex__(protocol)
        return serialization.reduced("SparseTensor", self._features, self._grid)

    def __repr__(self) -> str:
        rows, channels = self._features.shape
        return f"SparseTensor({rows} voxels, {channels} channels, shape={self.shape}, {self.dtype}, {self.device})"


def _selects_along_one_axis(index: Any) -> bool:
    if isinstance(index, (list, range)):  # Torch 2.7 cannot trace a union.
        return not index or isinstance(index[0], Integral)
    return index is ... or isinstance(index, slice) or getattr(index, "ndim", 0) == 1


def on_grid(features: Tensor, grid: Grid) -> SparseTensor:
    """Join features to a grid that they are known to fit."""
    tensor = object.__new__(SparseTensor)
    tensor._features, tensor._grid = features, grid
    return tensor


def voxels_of(chosen: Any) -> Any:
    """The grid of a sparse tensor. Coordinates and None stay as they are."""
    return chosen._grid if isinstance(chosen, SparseTensor) else chosen


def check_sparse(x: object, user: str) -> None:
    if not isinstance(x, SparseTensor):
        raise TypeError(f"{user} takes a SparseTensor, got {type(x).__name__}")


def check_channels(x: SparseTensor, user: str, channels: int) -> None:
    check_sparse(x, user)
    if x._features.shape[1] != channels:
        raise ValueError(f"{user} takes {channels} channels but the features have {x._features.shape[1]}")


def cat(tensors: Sequence[SparseTensor], *, union: bool = False) -> SparseTensor:
    """Join the channels of tensors that have the same voxels, in the first one's row order.

    With `union` they may have any voxels, and each gives zeros where it has none.
    """
    _check_all(tensors, "cat")
    tensors = united(tensors) if union else tensors
    grids, parts = [grid := tensors[0]._grid], [tensors[0]._features]
    for tensor in tensors[1:]:
        parts.append(tensor._rows_on(grid, "cat without union=True"))
        if tensor._grid is not grid:
            grids.append(tensor._grid)
    return on_grid(torch.cat(parts, 1), ancestry.with_ancestry_of(grids) if len(grids) > 1 else grid)


def united(tensors: Sequence[SparseTensor]) -> list[SparseTensor]:
    """Each tensor on the voxels that their sum would have, with zeros where it had none."""
    _check_all(tensors, "union")
    if all(x._grid is tensors[0]._grid for x in tensors):
        return list(tensors)
    grid, rows = matching.union([x._grid for x in tensors])
    placed = zip(tensors, rows, strict=True)
    return [on_grid(matching.placed(x._features, x._grid, row_of, grid), grid) for x, row_of in placed]


def _check_all(tensors: Sequence[SparseTensor], user: str) -> None:
    if isinstance(tensors, SparseTensor):
        raise TypeError(f"{user} takes a list of SparseTensors, got one alone")
    if not tensors:
        raise ValueError(f"{user} needs at least one tensor")
    for tensor in tensors:
        check_sparse(tensor, user)


def checked_features(features: Tensor, grid: Grid) -> Tensor:
    if type(features) is Tensor and not is_dynamo_compiling():
        size = features.shape
        if len(size) == 2 and size[0] == grid.rows and features.device == grid.device:
            return features
    if not isinstance(features, Tensor):
        raise TypeError(f"features must be a torch.Tensor, got {type(features).__name__}")
    size = features.shape
    if len(size) != 2:
        raise ValueError(f"features must be [rows, channels], got shape {tuple(size)}")
    if is_compiling():
        rows = grid.level.coords.shape[0]
        _torch.check(size[0] == rows, lambda: "features and coords must have equal numbers of rows")
    elif size[0] != grid.rows:
        raise ValueError(f"features have {size[0]} rows but coords have {grid.rows}")
    if features.device != grid.device:
        raise ValueError(f"features are on device {features.device} but coords are on {grid.device}")
    return features


serialization.READERS["SparseTensor"] = lambda features, grid: SparseTensor(features, _grid=grid)
pytree.pass_for_a_dataclass(SparseTensor, "_grid")
pytree.register(
    SparseTensor,
    "spconv_gs.SparseTensor",
    lambda x: (x.features, x.coords, x._grid.shape, x._grid.given_batch_size),
    SparseTensor.with_features,
    "coords",
)
