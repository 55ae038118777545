"""A searchable set of voxels, and what any way of searching it must offer."""

from abc import ABC, abstractmethod
from functools import cached_property

import torch
from torch import Tensor

from kernel_maps.box import Box
from kernel_maps.duplicates import Duplicates
from kernel_maps.geometry import MAX_DIMENSIONS, Geometry, Shape
from kernel_maps.segments import group_by_first_appearance
from kernel_maps.streams import StreamOrder
from kernel_maps.table import ROW_ALIGNMENT, Table

# Half of int32, as the sums of duplicates are numbered after the rows.
MAX_ROWS = 2**30 - ROW_ALIGNMENT


def check_rows(rows: int) -> int:
    if rows > MAX_ROWS:
        raise ValueError(f"a grid holds at most {MAX_ROWS} voxels, got {rows}")
    return rows


def check_layout(coords: Tensor) -> torch.dtype:
    """The checks that need no look at the values. Returns the dtype that the engine keeps them in."""
    if not isinstance(coords, Tensor):
        raise TypeError(f"coords must be a torch.Tensor, got {type(coords).__name__}")
    if coords.dtype not in (torch.int32, torch.int64, torch.int16, torch.int8, torch.uint8):
        raise TypeError(
            f"coords must be integers (int32 or int64), got {coords.dtype}; voxelize turns points into voxels"
        )
    if coords.ndim != 2 or not 2 <= coords.shape[1] <= MAX_DIMENSIONS + 1:
        raise ValueError(
            f"coords must be [rows, 1 + D], the sample and then 1 to {MAX_DIMENSIONS} axes, "
            f"got shape {tuple(coords.shape)}"
        )
    return torch.int64 if coords.dtype == torch.int64 else torch.int32


def owned_coords(coords: Tensor) -> Tensor:
    """A contiguous int32 or int64 copy."""
    dtype = check_layout(coords)
    check_rows(coords.shape[0])
    if coords.dtype is dtype:  # It takes the host a third of the time.
        return coords.clone(memory_format=torch.contiguous_format)
    return coords.to(dtype, memory_format=torch.contiguous_format)


class Sites(ABC):
    """Every implementation returns the same tables and the same row order."""

    # Whether its tables hold only the pairs that exist, or an entry for each offset and row.
    lists_pairs = False

    def __init__(self, coords: Tensor, box: Box, has_duplicates: bool, streams: StreamOrder) -> None:
        self.coords = coords
        self.rows = coords.shape[0]
        self.box = box
        self.has_duplicates = has_duplicates
        self.streams = streams

    @classmethod
    @abstractmethod
    def index(cls, coords: Tensor, shape: Shape | None, batch_size: int | None) -> "Sites":
        """Check the values of coordinates from `owned_coords`, and make them searchable."""

    @abstractmethod
    def search(self, queries: "Sites", geometry: Geometry, toward_fine: bool) -> Table:
        """For each offset of the whole box and each query, the first of these rows in the query's window."""

    def windows_around(self, queries: "Sites", geometry: Geometry) -> Table:
        """For each query, the rows whose windows hold it. The table's lines need not stand for offsets."""
        return self.search(queries, geometry, False)

    @abstractmethod
    def generate(self, geometry: Geometry, output_shape: Shape | None) -> "Sites":
        """The output sites of a box within `output_shape`, ordered by the first (row, offset) that reaches each."""

    def reached(self, geometry: Geometry, output_shape: Shape | None) -> "Sites":
        """As `generate`, for any kernel and either rule for its sites."""
        self.streams.join()
        if geometry.reach.taps is None:
            return self.generate(geometry.reach, output_shape)
        box, coords = self.box.reached_by(geometry, output_shape).check(), self.coords.long()[:, None]
        stride, padding, dilation = (coords.new_tensor((0, *values)) for values in geometry[2:5])
        stride[0] = 1
        shifts = coords.new_tensor([(0, *position) for position in geometry.positions]) * dilation - padding
        if geometry.kind == "transposed":
            found = (coords * stride + shifts).flatten(0, 1)
        else:
            corners = (coords - shifts).flatten(0, 1)
            found = corners[(corners % stride == 0).all(1)] // stride
        found = found[((found >= found.new_tensor(box.low)) & (found <= found.new_tensor(box.high))).all(1)]
        first, _ = group_by_first_appearance(box.keys(found))
        check_rows(len(first))
        return self.index(found[first].to(box.dtype(self.coords.dtype)), output_shape, None)

    def rows_around(self, queries: "Sites", size: int) -> Tensor:
        """[size^D, queries]: the first of these rows at each site of the cube that starts at a query, or -1."""
        self.streams.join()
        queries.streams.join()
        cube = Geometry.of("submanifold" if size == 1 else "regular", self.coords.shape[1] - 1, size)
        return self.search(queries, cube, True).entries[:, : queries.rows].long()

    @cached_property
    def duplicates(self) -> Duplicates:
        return Duplicates(self.first_rows())

    def first_rows(self) -> Tensor:
        """For each row, the first of its site."""
        return self.rows_around(self, 1)[0]
