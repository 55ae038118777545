"""One pass of a program's captured part, over buffers with room for more rows than the cloud has."""

import contextlib
import math
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor
from torch.fx import Node

from kernel_maps.geometry import Geometry
from kernel_maps.map_tables import MapTables
from kernel_maps.segments import accumulator_dtype
from kernel_maps.sites import owned_coords
from spconv_gs import backends
from spconv_gs.autograd import pool
from spconv_gs.backends.gpu_maps.hashed_sites import HashedSites
from spconv_gs.backends.gpu_maps.sorting import expect_reuse
from spconv_gs.backends.gpu_maps.static_maps import StaticMaps
from spconv_gs.backends.gpu_maps.tiles import tiles_of
from spconv_gs.custom_ops.cache import decode
from spconv_gs.inference.fusion import FusedConv
from spconv_gs.inference.nodes import arguments_of, name_of
from spconv_gs.inference.partition import GIVEN, Partition, dims_of, is_reversed, reduces_rows
from spconv_gs.inference.program import call_target

_NEUTRAL = {"sum": 0.0, "mean": 0.0, "amax": -math.inf, "max": -math.inf, "amin": math.inf, "min": math.inf}


class PaddedPass:
    """Maps depend on coordinates alone, so with a `side` stream they run ahead of the layers, as in an earlier pass."""

    def __init__(
        self,
        partition: Partition,
        reservation: StaticMaps,
        earlier: "PaddedPass | None" = None,
        side: torch.cuda.Stream | None = None,
    ) -> None:
        self._partition, self._reservation, self._side = partition, reservation, side
        self._earlier_maps = {} if earlier is None else earlier._maps
        self._sites: dict[int, HashedSites] = {}
        self._maps: dict[tuple[int, int, Geometry], MapTables] = {}
        self._built: set[Any] = set()

    def __call__(self, node: Node, args: Any, kwargs: Any) -> Any:
        name, partition = name_of(node).removeprefix("spconv_gs."), self._partition
        if node in partition.level_of:
            return self._coords(partition.level_of[node], args[0])
        if isinstance(node.target, FusedConv):
            return node.target.over(self._map(node, node.target.geometry), args[0], args[3])
        if name in ("sum_pool", "max_pool"):
            return self._pool(node, *args)
        if name == "spread":
            return args[0].index_select(0, args[1][:, 0].clamp(0, args[2] - 1))
        if name == "reduce_samples":
            return self._reduce_samples(node, *args)
        if node.args and reduces_rows(node) and node.args[0] in partition.rows_of:
            return self._reduce_rows(node, args, kwargs)
        return call_target(node, args, kwargs)

    @contextlib.contextmanager
    def _aside(self, after_layers: bool = False) -> Iterator[None]:
        if self._side is None:
            yield
            return
        main = torch.cuda.current_stream()
        if after_layers:
            self._side.wait_stream(main)
        with torch.cuda.stream(self._side):
            yield
        main.wait_stream(self._side)

    def _coords(self, number: int, given: Tensor) -> Tensor:
        if number not in self._sites:
            _, source, geometry, halvings = self._partition.levels[number]
            if geometry is None:
                coords = owned_coords(given)
                with self._aside(after_layers=True):
                    made = self._reservation.index(number, coords, halvings, None if source == GIVEN else source)
            else:
                with self._aside():
                    made = [self._reservation.generate(number, self._sites[source], geometry.reach)]
            self._sites.update(enumerate(made, number))
        return self._sites[number].coords

    def _map(self, node: Node, encoded: list[int]) -> MapTables:
        inputs, outputs = (self._partition.level_of[grid] for grid in node.args[1:3])  # type: ignore[index]
        key, reverse = (inputs, outputs, decode(tuple(encoded))), is_reversed(node)
        if key not in self._maps:
            self._maps[key] = MapTables(self._sites[inputs], self._sites[outputs], key[2])
        if (key, reverse) not in self._built:
            self._built.add((key, reverse))
            with self._aside():
                table, earlier = self._maps[key].gather(reverse).table, self._earlier_maps.get(key)
                expect_reuse(table)
                for arrange in [] if earlier is None else earlier.gather(reverse).table.arrangers:
                    arrange(table)
                # On the way up most of a row's offsets are empty, and here the sort that skips them costs no time.
                if reverse and isinstance(node.target, FusedConv):
                    tiles_of(table)
        return self._maps[key]

    def _pool(
        self, node: Node, features: Tensor, inputs: Tensor, outputs: Tensor, geometry: list[int], *_: Any
    ) -> Tensor:
        tables, reverse = self._map(node, geometry), is_reversed(node)
        backend = backends.choose(features.device, features.dtype)
        if name_of(node) == "spconv_gs.max_pool":
            return pool.window_peaks(features, backend, tables)[0]
        scale = pool.mean_scale(tables, reverse, features.dtype) if arguments_of(node)["weighting"] == "mean" else None
        return pool.window_sums(features, backend, tables, reverse, scale)

    def _real_rows(self, node: Node, values: Tensor) -> tuple[Tensor, Tensor]:
        """How many of the rows of an operation's first argument are real, and which."""
        count = self._reservation.rows(self._partition.rows_of[node.all_input_nodes[0]])
        return count, (torch.arange(len(values), device=values.device) < count).view(-1, *[1] * (values.ndim - 1))

    def _reduce_rows(self, node: Node, args: Any, kwargs: Any) -> Any:
        values, name = args[0], name_of(node)
        count, real = self._real_rows(node, values)
        masked = values.where(real, _NEUTRAL[name])
        if name != "mean":
            return call_target(node, (masked, *args[1:]), kwargs)
        given, dims = arguments_of(node), dims_of(node)
        dtype = given["dtype"] or values.dtype
        total = masked.sum(dims, bool(given.get("keepdim")), dtype=accumulator_dtype(dtype))
        return (total / (count * math.prod(values.shape[dim] for dim in dims if dim))).to(dtype)

    def _reduce_samples(self, node: Node, values: Tensor, coords: Tensor, batch_size: int, reduction: str) -> Tensor:
        sample = coords[:, :1].where(self._real_rows(node, values)[1], -1)
        results = []
        for members in (sample == number for number in range(batch_size)):
            masked = values.where(members, _NEUTRAL[reduction])
            results.append(masked.sum(0) if reduction == "sum" else masked.amax(0).where(members.any(), 0))
        return torch.stack(results)
