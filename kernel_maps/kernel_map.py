"""The public view of a kernel map."""

from typing import TYPE_CHECKING

import torch
from torch import Tensor

from kernel_maps.box import MAX_COORDINATE
from kernel_maps.geometry import Geometry, Kind, PerAxis, Taps, per_axis
from kernel_maps.map_tables import MapTables
from kernel_maps.sites import owned_coords
from kernel_maps.sorted_sites import SortedSites

if TYPE_CHECKING:
    from scipy.sparse import csr_matrix


class KernelMap:
    """Offset `k` contributes `Y[out_rows] += X[in_rows] @ W[k]`. Made by `build`."""

    def __init__(self, tables: MapTables, reverse: bool = False) -> None:
        self._tables = tables
        self._reverse = reverse
        self._inputs, self._outputs = (tables.inputs, tables.outputs)[:: -1 if reverse else 1]

    @property
    def out_coords(self) -> Tensor:
        """The output sites, [outputs, 1 + D]. A copy, so that editing it cannot change the map."""
        return self._outputs.coords.clone()

    @property
    def num_offsets(self) -> int:
        return self._tables.geometry.offsets

    def pairs(self, k: int) -> tuple[Tensor, Tensor]:
        """The int64 input rows and output rows of offset `k`, by ascending output and then input.

        A box's offsets are counted with the last axis fastest. A row repeats only where coordinates do.
        """
        if not 0 <= k < self.num_offsets:
            raise IndexError(f"offset {k} is outside this map's {self.num_offsets} offsets")
        # The forward table reads the sum of duplicate inputs; the reverse table lists each of them.
        from_inputs = self._tables.inputs.has_duplicates and self._tables.geometry.kind != "submanifold"
        sources, targets = self._tables.gather(from_inputs).table.pairs[k]
        if from_inputs == self._reverse:
            return sources.clone(), targets.clone()
        out_rows, order = sources.sort(stable=True)
        return targets[order], out_rows

    def inverse(self) -> "KernelMap":
        """The map of the inverse convolution: the same pairs, from the outputs back to the inputs."""
        return KernelMap(self._tables, not self._reverse)

    def to_scipy(self) -> "csr_matrix":
        """The adjacency matrix, [outputs, inputs], holding `k + 1` for a pair of offset `k`."""
        try:
            from scipy.sparse import csr_matrix
        except ImportError as error:
            raise ImportError("to_scipy needs SciPy: pip install scipy") from error
        pairs = [torch.stack(self.pairs(k)).cpu() for k in range(self.num_offsets)]
        values = torch.cat([torch.full_like(rows[0], k + 1) for k, rows in enumerate(pairs)])
        in_rows, out_rows = torch.cat(pairs, 1).numpy()
        shape = (self._outputs.rows, self._inputs.rows)
        return csr_matrix((values.numpy(), (out_rows, in_rows)), shape=shape)

    def __repr__(self) -> str:
        kind = "inverse " * self._reverse + self._tables.geometry.kind
        return f"KernelMap({kind}, {self._inputs.rows} -> {self._outputs.rows} rows, {self._tables.geometry})"


def build(
    coords: Tensor,
    kernel_size: PerAxis,
    stride: PerAxis = 1,
    padding: PerAxis = 0,
    dilation: PerAxis = 1,
    submanifold: bool = False,
    transposed: bool = False,
    shape: PerAxis | None = None,
    taps: Taps = None,
) -> KernelMap:
    """The map of one convolution over `coords` ([rows, 1 + D], the sample first), on their device.

    Output `o` exists where some input equals `o * stride - padding + tap * dilation`; `transposed` swaps
    the two roles, and `submanifold` centres the window on each input row. `shape` bounds the inputs, and
    through the rule of dense convolution the outputs. `taps` keeps some of the window's offsets: "cross", or the
    position of each.
    """
    if submanifold and transposed:
        raise ValueError("a map is submanifold or transposed, not both")
    coords = owned_coords(coords)
    ndim = coords.shape[1] - 1
    kind: Kind = "submanifold" if submanifold else "transposed" if transposed else "regular"
    geometry = Geometry.of(kind, ndim, kernel_size, stride, padding, dilation, taps=taps)
    bounds = None if shape is None else per_axis("shape", shape, ndim, 1, MAX_COORDINATE)
    return KernelMap(
        MapTables.generate(SortedSites.index(coords, bounds, None), geometry, geometry.output_shape(bounds))
    )
