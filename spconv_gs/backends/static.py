"""What a back end offers to a CUDA graph, in which nothing is read back and every buffer has a fixed size."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from kernel_maps.box import Box
from kernel_maps.geometry import Geometry, Shape
from kernel_maps.map_tables import MapTables
from kernel_maps.table import Table
from spconv_gs.backends.base import Problem
from spconv_gs.backends.gpu_maps.map_history import MOST_HALVINGS


class Fold(NamedTuple):
    """A layer's bias and its batch norm, to be written as one fp32 `scale` and `shift`. All are contiguous."""

    layer_bias: Tensor | None
    weight: Tensor | None
    bias: Tensor | None
    mean: Tensor
    variance: Tensor
    eps: float
    scale: Tensor
    shift: Tensor


class BuiltMap(MapTables, ABC):
    """A map in a graph's memory, for layers outside that graph. It holds until the graph runs again."""

    # The same object for every cloud, as are the tables' addresses.
    memory: Any
    # Of its inputs and of its outputs.
    rows: tuple[int, int]
    # The rows again, as int64 on the device.
    counted: tuple[Tensor, Tensor]

    @property
    @abstractmethod
    def pair_bytes(self) -> int:
        """The most that it takes to list its pairs for a weight gradient."""

    @abstractmethod
    def padded(self) -> "BuiltMap":
        """The same with all its capacity for rows, for layers in a graph."""


class Copies(ABC):
    """One launch between buffers and a call's tensors. It looks those up as it runs, so it can be part of a graph.

    Hence the host must have waited for later work on the GPU before it names the next tensors.
    """

    @abstractmethod
    def plan(self, buffers: Sequence[Tensor]) -> list[Tensor]:
        """Returns them, or copies of those with gaps. Their memory must last until the launch."""

    @abstractmethod
    def from_tensor(self, tensor: Tensor) -> Tensor:
        """Into the first rows of the only buffer. Returns what must last until the launch."""

    @abstractmethod
    def to_new_tensors(self, rows: Sequence[int | None]) -> list[Tensor]:
        """Of so many rows of each buffer, which lie one after another, or of all of it for None."""

    @abstractmethod
    def launch(self) -> None: ...


class StaticMaps(ABC):
    """Numbered levels, each with a capacity of rows. Their true counts stay on the device.

    Rows beyond a count are padding: no table points at them, and their own entries are empty. The host describes a
    cloud, runs a pass from `start`, waits for its `finish`, and reads what was found. Every pass asks for the same.
    """

    MOST_HALVINGS = MOST_HALVINGS

    @staticmethod
    @abstractmethod
    def plan_folding(folds: list[Fold]) -> Callable[[], None]:
        """What writes them all, from their tensors as they are by then."""

    @staticmethod
    @abstractmethod
    def join(parts: list[Tensor], dtype: torch.dtype, out: Tensor | None = None) -> Tensor:
        """The channels of each part in turn, in `dtype`. Some may lie at their places in `out` already."""

    @staticmethod
    @abstractmethod
    def loader(buffer: Tensor) -> Callable[[Tensor], object]:
        """What copies a tensor into its first rows."""

    @staticmethod
    @abstractmethod
    def copies(most: int, device: torch.device) -> Copies:
        """For up to so many buffers. It cannot be made during a capture."""

    @staticmethod
    @abstractmethod
    def shares(table: Table) -> Tensor:
        """For each row, 1 over the number of its sources, in fp32."""

    @abstractmethod
    def describe_rows(self, level: int, rows: int) -> None: ...

    @abstractmethod
    def describe_shape(self, level: int, shape: Shape) -> None: ...

    @abstractmethod
    def start(self) -> None: ...

    @abstractmethod
    def index(self, level: int, coords: Tensor, halvings: int, rows_of: int | None, duplicates: bool) -> None:
        """The sites of `coords`, and in the next levels those of their halvings. `rows_of` has as many rows.

        With `duplicates`, some rows may share a site.
        """

    @abstractmethod
    def generate(self, level: int, source: int, geometry: Geometry) -> None: ...

    @abstractmethod
    def holds(self, level: int) -> bool: ...

    @abstractmethod
    def coords(self, level: int) -> Tensor: ...

    @abstractmethod
    def rows(self, level: int) -> Tensor: ...

    @abstractmethod
    def tables(
        self, source: int, target: int, geometry: Geometry, reverse: bool, convolved: bool, pooled: bool
    ) -> MapTables:
        """With all that its convolutions or pools will need, so that they build nothing."""

    @abstractmethod
    def tables_to_train(
        self,
        source: int,
        target: int,
        geometry: Geometry,
        reverse: bool,
        layers: list[Problem],
        pooled: bool,
        backward: bool,
    ) -> Callable[[list[int]], BuiltMap]:
        """For all passes of layers that run outside the graph. The result takes the rows that were found.

        Without `backward`, their inputs need no gradient.
        """

    @abstractmethod
    def identity(self, rows: int) -> Table:
        """One offset, at which each row reads itself."""

    @abstractmethod
    def finish(self) -> None:
        """Sends the host what was found, once the last level is there. Tables may still follow."""

    @abstractmethod
    def release(self) -> None:
        """After the last pass, whose memory is its graph's."""

    @abstractmethod
    def found_rows(self) -> list[int]: ...

    @abstractmethod
    def found(self, level: int, columns: int) -> tuple[Box, bool]:
        """The box around a level's coordinates, and whether more of them repeat than `index` was ready for."""
