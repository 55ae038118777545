"""One pass of a graph's steps, over buffers with a capacity of more rows than the cloud has."""

import contextlib
import math
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor

from kernel_maps.segments import accumulator_dtype
from kernel_maps.sites import check_layout
from spconv_gs import backends, planning
from spconv_gs.autograd.conv import conv_forward
from spconv_gs.autograd.pool import window_sums
from spconv_gs.backends.base import Epilogue, Pass, Plan, Shortcut
from spconv_gs.backends.static import StaticMaps
from spconv_gs.inference.calls import CASTS, Call
from spconv_gs.inference.capture import Streams
from spconv_gs.inference.layout import Layout
from spconv_gs.inference.padding import dims_of, reduces_rows, rows_of
from spconv_gs.inference.steps import Convolution, Elementwise, Grid, Join, Map, Pool, Step
from spconv_gs.inference.values import Value, Values
from spconv_gs.inference.weights import LiveWeights

_NEUTRAL = {"sum": 0.0, "mean": 0.0, "amax": -math.inf, "max": -math.inf, "amin": math.inf, "min": math.inf}


class PaddedPass:
    def __init__(
        self, layout: Layout, maps: StaticMaps, weights: LiveWeights, streams: Streams | None, duplicates: set[int]
    ) -> None:
        """`duplicates` are the levels whose rows may share a site."""
        self._duplicates = duplicates
        self._layout, self._maps, self._weights, self._streams = layout, maps, weights, streams
        self._levels = streams and streams.levels
        self._table_streams: dict[Any, torch.cuda.Stream] = {}
        self._joined: dict[Join, Tensor] = {}
        self._shortcuts: dict[Value, Shortcut] = {}
        maps.start()
        if self._levels is not None:
            self._levels.wait_stream(torch.cuda.current_stream())

    def __call__(self, step: Step, values: Values) -> None:
        if isinstance(step, Grid):
            self._grid(step, values)
        elif isinstance(step, Map):
            self._map(step, values)
        elif isinstance(step, Convolution):
            self._convolve(step, values)
        elif isinstance(step, Elementwise) and step.kernel is not None:
            step.launch(values, self._weights.folded.get(step))
        elif isinstance(step, Join):
            parts = [values[part] for part in step.parts]
            values[step.out] = self._maps.join(parts, step.out.dtype, self._joined.pop(step, None))
        elif isinstance(step, Pool) and step.reduction == "mean":
            x, tables = values[step.features], values[step.map]
            shares = self._maps.shares(tables.windows(step.reverse).table)
            values[step.out] = window_sums(x, backends.choose(x.device, x.dtype), tables, step.reverse, shares)
        elif isinstance(step, Call):
            self._call(step, values)
        else:
            step.run(values)

    def _grid(self, step: Grid, values: Values) -> None:
        layout, number = self._layout, self._layout.number_of[step.out]
        if step.geometry is None:
            rows, given = layout.levels[number].rows, values[step.source]
            coords = given.to(check_layout(given)).contiguous()
            with _on(self._levels, after_layers=coords is not given or step.source not in layout.inputs):
                counted_by = None if rows in layout.given else layout.counted_by[rows]
                self._maps.index(number, coords, layout.levels[number].halvings, counted_by, number in self._duplicates)
        elif not self._maps.holds(number):
            with _on(self._levels):
                self._maps.generate(number, layout.number_of[step.source], step.geometry.reach)
        if step is layout.last_grid:
            with _on(self._levels):
                self._maps.finish()
                if self._streams is not None and self._streams.counted is not None:
                    self._streams.counted.record()
        values[step.out_coords] = self._maps.coords(number)

    def _map(self, step: Map, values: Values) -> None:
        layout, stream = self._layout, None
        source, target = layout.number_of[step.source], layout.number_of[step.target]
        if self._streams is not None:
            # A grid and its halvings have their tables in shared buffers, which one stream must build.
            key = layout.built_with(target if step.reverse else source), step.geometry
            # Each stream keeps memory of its own.
            streams = self._streams.tables[: 1 if layout.trains else None]
            stream = self._table_streams.setdefault(key, streams[len(self._table_streams) % len(streams)])
            stream.wait_stream(self._streams.levels)
        which, layers = (source, target, step.geometry, step.reverse), layout.convolved.get(step.out, [])
        with _on(stream):
            if layout.trains:
                uses = step.out in layout.pooled, step.out in layout.differentiated
                values[step.out] = self._maps.tables_to_train(*which, layers, *uses)
            else:
                values[step.out] = self._maps.tables(*which, bool(layers), step.out in layout.pooled)

    def _convolve(self, step: Convolution, values: Values) -> None:
        features, weight = (
            values[step.features],
            self._weights.cast[step] if step in self._weights.cast else values[step.weight],
        )
        if step.map is not None:
            plan, tables = planning.plan_for(features, weight, step.groups), values[step.map]
            epilogue = self._epilogue(step, values, tables.gather(step.reverse).table.rows)
            if epilogue is not None and step.residual in self._shortcuts:
                epilogue = self._with_shortcut(plan, epilogue, self._shortcuts.pop(step.residual))
            values[step.out] = conv_forward(features, weight, (plan, tables, step.reverse, False), epilogue)
        elif not step.has_kernels:
            step.run(values)
        else:
            if features.dtype is not step.out.dtype:
                features = self._maps.join([features], step.out.dtype)
            weight, epilogue = weight.to(step.out.dtype), self._epilogue(step, values, len(features))
            if step.out in self._layout.shortcuts:
                values[step.out], self._shortcuts[step.out] = None, Shortcut(features, weight, *(epilogue or ())[:2])
            else:
                values[step.out] = self._linear(features, weight, epilogue)

    def _linear(self, features: Tensor, weight: Tensor, epilogue: Epilogue | None) -> Tensor:
        conv = planning.plan_for(features, weight[:, None], 1).conv
        return conv(features, weight[:, None], self._maps.identity(len(features)), False, epilogue)

    def _with_shortcut(self, plan: Plan, epilogue: Epilogue, shortcut: Shortcut) -> Epilogue:
        if plan.kernels[Pass.FORWARD].takes_shortcut(fused := epilogue._replace(shortcut=shortcut)):
            return fused
        features, weight, scale, bias = shortcut
        terms = None if scale is None and bias is None else Epilogue(scale, bias)
        return epilogue._replace(residual=self._linear(features, weight, terms))

    def _epilogue(self, step: Convolution, values: Values, rows: int) -> Epilogue | None:
        epilogue = step.epilogue(values, self._weights.folded.get(step))
        if step.out not in self._layout.places:
            return epilogue
        join, columns = self._layout.places[step.out]
        if join not in self._joined:
            self._joined[join] = values[step.features].new_empty(rows, join.out.shape[1], dtype=join.out.dtype)
        return (epilogue or Epilogue())._replace(into=self._joined[join][:, columns])

    def _call(self, step: Call, values: Values) -> None:
        for size in [value for value in step.reads if not value.is_tensor]:
            values[size] = len(values[step.reads[0]])
        args, kwargs = step.operands(values)
        if step.name == "spconv_gs.spread":
            values[step.outs[0]] = args[0].index_select(0, args[1][:, 0].clamp(0, args[2] - 1))
        elif step.name == "spconv_gs.reduce_samples":
            values[step.outs[0]] = self._reduce_samples(step, *args)
        elif _converts_features(step):
            values[step.outs[0]] = self._maps.join(args[:1], step.outs[0].dtype)
        elif not reduces_rows(step):
            step.apply(values, args, kwargs)
        elif step.name != "mean":
            masked = args[0].where(self._real_rows(step, args[0])[1], _NEUTRAL[step.name])
            step.apply(values, (masked, *args[1:]), kwargs)
        else:
            (count, real), (out,), dims = self._real_rows(step, args[0]), step.outs, dims_of(step)
            total = args[0].where(real, 0).sum(dims, dtype=accumulator_dtype(out.dtype)).view(out.shape)
            values[out] = (total / (count * math.prod(args[0].shape[dim] for dim in dims if dim))).to(out.dtype)

    def _real_rows(self, step: Call, tensor: Tensor) -> tuple[Tensor, Tensor]:
        """How many of the rows of a step's first argument are real, and which."""
        count = self._maps.rows(self._layout.counted_by[rows_of(step.reads[0])])
        return count, (torch.arange(len(tensor), device=tensor.device) < count).view(-1, *[1] * (tensor.ndim - 1))

    def _reduce_samples(self, step: Call, tensor: Tensor, coords: Tensor, batch_size: int, reduction: str) -> Tensor:
        sample, results = coords[:, :1].where(self._real_rows(step, tensor)[1], -1), []
        for members in (sample == number for number in range(batch_size)):
            masked = tensor.where(members, _NEUTRAL[reduction])
            results.append(masked.sum(0) if reduction == "sum" else masked.amax(0).where(members.any(), 0))
        return torch.stack(results)


def _converts_features(call: Call) -> bool:
    if call.name not in CASTS or len((out := call.outs[0]).shape) != 2 or out.rows is None:
        return False
    dtypes = {call.args[0].dtype, out.dtype}
    return len(dtypes) == 2 and dtypes.issubset(backends.DTYPES)


@contextlib.contextmanager
def _on(stream: torch.cuda.Stream | None, after_layers: bool = False) -> Iterator[None]:
    if stream is None:
        yield
        return
    main = torch.cuda.current_stream()
    if after_layers:
        stream.wait_stream(main)
    with torch.cuda.stream(stream):
        yield
    main.wait_stream(stream)
