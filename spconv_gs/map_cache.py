"""The one cache of maps. Eager layers reach it through a grid, and operators through their coordinates."""

from torch import Tensor

from kernel_maps.geometry import Geometry, Shape
from kernel_maps.map_tables import MapTables
from kernel_maps.row_map import RowMap
from kernel_maps.sites import Sites
from spconv_gs._torch import jit_trace
from spconv_gs.autograd.function import untransformed
from spconv_gs.autograd.profiling import recorded
from spconv_gs.autograd.samples import Samples
from spconv_gs.backends.base import Backend
from spconv_gs.edits import Watch


class Level:
    """Coordinates and their maps. It points only at levels made from it, so no cycle waits for the collector."""

    # Users get a copy, so that an edit in place cannot reach a table that backward has yet to build.
    shown: Watch | None = None
    _samples: Samples | None = None
    _row_map: RowMap | None = None

    def __init__(self, coords: Tensor, shape: Shape | None, batch_size: int | None, sites: Sites | None = None) -> None:
        """Without `sites`, the first map checks the coordinates against `shape` and `batch_size`."""
        self.coords, self.shape, self._batch_size, self._sites = coords, shape, batch_size, sites
        (rows, columns), device = coords.shape, coords.device
        self.layout = device, device.type, rows, columns - 1
        # A submanifold layer leads to no other level.
        self.maps_out: dict[Geometry, tuple[MapTables, Level | None]] = {}
        # The latest map from another level alone, or a lasting target would keep every source alive.
        self._maps_in: dict[Geometry, MapTables] = {}

    def check_usable(self) -> None:
        if self.shown is not None:
            self.shown.refuse_edits()
        if jit_trace():
            refuse_jit_trace()

    def sites(self, backend: Backend) -> Sites:
        self.check_usable()
        if self._sites is None:
            with untransformed(), recorded("index_voxels"):
                self._sites = backend.sites.index(self.coords, self.shape, self._batch_size)
        return self._sites

    def samples(self, batch_size: int, backend: Backend) -> Samples:
        self.sites(backend).streams.join()
        if self._samples is None or self._samples.batch_size != batch_size:
            with untransformed():
                self._samples = Samples(self.coords[:, 0], batch_size)
        return self._samples

    def row_map(self) -> RowMap:
        if self._row_map is None:
            device, _, rows, axes = self.layout
            with untransformed():
                self._row_map = RowMap(rows, axes, device)
        return self._row_map

    def convolved(self, geometry: Geometry, backend: Backend) -> tuple[MapTables, "Level | None"]:
        """The map of a convolution or pool over this level, and the level of its output if that is another."""
        tables, child = self.maps_out.get(geometry) or (None, None)
        if tables is None or (child is not None and child.shown is not None and child.shown.edited):
            shape, inputs = geometry.output_shape(self.shape), self.sites(backend)
            with untransformed():
                tables = MapTables.generate(inputs, geometry, shape)
            child = None if tables.outputs is inputs else Level(tables.outputs.coords, shape, None, tables.outputs)
            self.maps_out[geometry] = tables, child
        else:
            self.check_usable()
        if child is not None:
            child._maps_in[geometry] = tables
        return tables, child

    def map_from(self, source: "Level", geometry: Geometry, backend: Backend) -> MapTables:
        """The map of a convolution from `source` onto this level."""
        inputs, outputs, tables = source.sites(backend), self.sites(backend), self._maps_in.get(geometry)
        if tables is None or tables.inputs is not inputs:
            tables = self._maps_in[geometry] = MapTables.between(inputs, outputs, geometry)
        return tables

    def build_like(self, other: "Level", backend: Backend) -> None:
        """Build the maps that `other` and the levels made from it hold."""
        pending = [(self, other)]
        for level, model in pending:
            for geometry, (model_tables, model_child) in model.maps_out.items():
                tables, child = level.convolved(geometry, backend)
                tables.build_like(model_tables)
                if model_child is not None:
                    pending.append((child or level, model_child))


class TracedLevel(Level):
    """Its coordinates come from an operator, which knows their bounds. Once the graph has run, it is like any other."""

    def __init__(self, coords: Tensor, shape: Shape | None, batch_size: int | None) -> None:
        Level.__init__(self, coords, shape, batch_size)
        # By the encoded geometry.
        self.children: dict[tuple[int, ...], TracedLevel] = {}


def refuse_jit_trace() -> None:
    if jit_trace():
        raise RuntimeError(
            "torch.jit.trace cannot record sparse layers: it would keep this cloud's maps for every other"
        )
