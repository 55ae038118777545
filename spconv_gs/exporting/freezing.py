"""From a trace's steps to a network's. Whatever does not depend on the cloud is worked out here, on the example."""

import copy
import dataclasses
import math
from typing import Any

import torch
from torch import Tensor

from kernel_maps.sites import MAX_ROWS
from spconv_gs.backends import DTYPES
from spconv_gs.backends.base import Activation
from spconv_gs.exporting import constants
from spconv_gs.exporting.coordinates import View, followed
from spconv_gs.exporting.counts import Counts
from spconv_gs.exporting.network import Folded, Layer, Level, Scatter, level_of, new_value
from spconv_gs.exporting.tracing import Traced
from spconv_gs.inference import steps
from spconv_gs.inference.affine import folded
from spconv_gs.inference.calls import CASTS, Call, Check
from spconv_gs.inference.lowering import step_on_features
from spconv_gs.inference.values import Value, Values, mapped, resolved, values_in

# A later level has room for the example's share of the voxels, times this.
_HEADROOM = 1.25
_CONVERSIONS = {*CASTS, "clone", "detach", "contiguous"}
_RESHAPES = {"view", "reshape", "flatten", "unflatten", "squeeze", "unsqueeze"}


class Frozen:
    """Each of the trace's values is a constant, one of the network's `own`, a view of coordinates, or a count."""

    def __init__(self, traced: Traced, max_voxels: int | tuple[int, ...], max_points: int | None) -> None:
        self._traced, self._max_voxels, self._place = traced, max_voxels, ""
        self.steps: list[Any] = []
        self.weights: Values = {}
        self.levels = [] if max_points is None else [Level(0, max_points)]
        # The step that makes each level's voxels, and the level that each map leads to.
        self.grids: dict[Level, steps.Grid] = {}
        self._targets: dict[Value | None, Level] = {}
        self._grid_levels: dict[Value, Level] = {}
        self._counts, self._first_number = Counts(), len(self.levels)
        self.given = {value for value in traced.values if value.is_tensor and value not in traced.weights}

        features, coords = traced.features_and_coords()
        self._example_rows = coords.shape[0]
        self.root = self._new_level(MAX_ROWS, coords.shape[0])
        self.features, self.coords = self._like(features, self.root), new_value(torch.int32, self.root, coords.shape[1])
        self.own, self.views = {features: self.features}, {coords: View.of(self.coords, traced.values[coords])}
        for argument in (features, coords):
            self._counts.add(argument, self.root)
        traced.run(self._visit)
        if not isinstance(max_voxels, int) and len(max_voxels) != len(self.grids):
            raise traced.refusal(f"it has {len(self.grids)} levels, and max_voxels lists {len(max_voxels)}")

    def _visit(self, step: steps.Step, values: Values) -> None:
        self._place = step.place
        if not (varying := [value for value in step.reads if self._varies(value)]):
            return
        if isinstance(step, Check):
            raise self._refusal("it branches on what differs between clouds, or takes it for a constant")
        if isinstance(step, Call):
            self._call(step, varying, values)
        elif isinstance(step, steps.Grid):
            self._grid(step, values)
        elif isinstance(step, steps.Map):
            self._check_kernel(step)
            ends = self.own[step.source], self.own[step.target]
            self.own[step.out] = out = self._add(steps.Map(Value(), *ends, step.geometry, step.reverse, step.dtype))
            self._targets[out] = self._grid_levels[ends[1]]
        elif isinstance(step, steps.Dense):
            self._dense(step, values)
        else:
            self.own[step.writes[0]] = self._layer(step, values)

    def _refusal(self, cause: str) -> Exception:
        return self._traced.refusal(self._place + cause)

    def _varies(self, value: Value) -> bool:
        return value in self.own or value in self.views or value in self._counts or value in self.given

    def _constant(self, tree: Any, values: Values, what: str) -> Any:
        if any(map(self._varies, values_in(tree))):
            raise self._refusal(f"{what} must depend on no argument")
        return resolved(tree, values)

    def _add(self, step: Any) -> Value:
        step.place = self._place
        self.steps.append(step)
        return step.out

    def _like(self, value: Value, level: Level) -> Value:
        if value.dtype not in DTYPES:
            raise self._refusal(f"the runtime computes in float32, float16 or bfloat16, not {value.dtype}")
        if not value.shape[1]:
            raise self._refusal("a tensor has no channels")
        return new_value(value.dtype, level, value.shape[1])

    def _rows(self, value: Value, dtype: torch.dtype | None = None) -> Value:
        if (own := self.own.get(value)) is None or own.rows is None:
            raise self._refusal("a layer's operands must all come from one argument with features")
        if dtype in (None, own.dtype):
            return own
        return self._add(steps.Join(new_value(dtype, level_of(own), own.shape[1]), [own]))

    def _new_level(self, most: int, rows: int) -> Level:
        number = len(self.levels) - self._first_number
        if isinstance(wanted := self._max_voxels, int):
            capacity = math.ceil(wanted * rows / self._example_rows * _HEADROOM) if number else wanted
        else:
            capacity = wanted[min(number, len(wanted) - 1)]
        self.levels.append(Level(len(self.levels), min(capacity, most, MAX_ROWS)))
        return self.levels[-1]

    def _check_kernel(self, step: Any) -> None:
        if step.geometry.taps is not None:
            raise self._refusal("the runtime's kernels are whole boxes, and this one has `taps`")

    def _grid(self, step: steps.Grid, values: Values) -> None:
        grid, root = values[step.out], self.root
        if step.geometry is None:
            if self.grids or step.source not in self.views:
                raise self._refusal("it makes a second sparse tensor from coordinates, and the runtime takes one")
            self._constant((step.shape, step.batch_size), values, "a grid's shape and batch size")
            level, source, self.root_view = root, self.coords, self.views[step.source]
            root.samples = grid.given_batch_size or root.samples
        else:
            self._check_kernel(step)
            source, reach = self.own[step.source], step.geometry.reach
            taps = math.prod(reach.windows_per_site if reach.kind == "regular" else reach.size)
            cells = math.prod(grid.shape) * root.samples if grid.shape and root.samples else MAX_ROWS
            level = self._new_level(min(self._grid_levels[source].capacity * taps, cells), grid.rows)
            self._counts.add(step.out_coords, level)
        if max(grid.shape or (0,)) > 2**31:
            raise self._refusal(f"the runtime's coordinates are int32, and a grid has the shape {grid.shape}")
        level.shape, coords = grid.shape and tuple(grid.shape), new_value(torch.int32, level, grid.coords.shape[1])
        self.grids[level] = steps.Grid(Value(), coords, source, step.geometry, level.shape)
        self.own[step.out] = out = self._add(self.grids[level])
        self._grid_levels[out], self.views[step.out_coords] = level, View.of(coords, grid.coords)

    def _layer(self, step: Any, values: Values) -> Value:
        if isinstance(step, steps.Join):
            parts = [self._rows(part) for part in step.parts]
            return self._add(steps.Join(self._like(step.out, level_of(parts[0])), parts))
        features = self._rows(step.features, step.out.dtype)
        over: Any = getattr(step, "map", None) and self.own[step.map]
        out = self._like(step.out, self._targets.get(over, level_of(features)))
        if isinstance(step, steps.Pool):
            return self._add(steps.Pool(out, features, over, step.reverse, step.reduction))
        terms = folded(self._constant(step.terms, values, "a scale or a bias"), step.out)
        scale, bias = (None if term is None else _kept(term, torch.float32) for term in terms)
        operands = out, features, list[Any](), step.residual and self._rows(step.residual, out.dtype), step.activation
        if not isinstance(step, steps.Convolution):
            return self._add(Folded(*operands, scale=scale, bias=bias))
        weight = self._constant(step.weight, values, "a weight")
        self.weights[held := new_value(out.dtype, None, *weight.shape)] = _kept(weight, out.dtype)
        product: Any = {"weight": held, "map": over, "groups": step.groups, "reverse": step.reverse}
        return self._add(Layer(*operands, scale=scale, bias=bias, **product))

    def _dense(self, step: steps.Dense, values: Values) -> None:
        features, view = self._rows(step.features), self.views.get(step.coords)
        samples, shape = self._constant((step.batch_size, step.shape), values, "the shape of a dense tensor")
        level = level_of(features)
        if view is None or not view.is_plain or level_of(view.base) is not level or level.shape != tuple(shape):
            raise self._refusal("the runtime's `dense` needs a tensor that was made with a shape, and keeps that")
        self.root.samples = min(self.root.samples or samples, samples)
        out = new_value(features.dtype, None, *step.out.shape)
        self.own[step.out] = self._add(Scatter(out, features, self.grids[level].out_coords, [samples, *shape]))

    def _call(self, call: Call, varying: list[Value], values: Values) -> None:
        name, out = call.name, call.outs[0]
        if name in ("size", "_width") or constants.gives_constant(call, varying):
            return
        if name == "spconv_gs.count_samples" and varying[0] in self.views:
            self.root.samples = self.root.samples or values[out]
        elif all(value in self._counts for value in varying) and not out.is_tensor:
            if not self._counts.follow(call, values):
                raise self._refusal("it computes with the numbers of voxels of two levels")
        elif all(value in self.views for value in varying) and (views := followed(call, self.views, values)):
            self.views |= views
            for value, view in views.items():
                self._counts.add(value, level_of(view.base))
        elif len(call.mutates) > 1:
            raise self._refusal(f"`{name}` edits a tensor in place that has several names: make a new one instead")
        elif (own := self._on_own(call, varying, values)) is not None:
            self.own[out] = own
            if own.rows is not None:
                self._counts.add(out, level_of(own))
        else:
            raise self._refusal(f"the runtime has no `{name.removeprefix('spconv_gs.')}`")

    def _on_own(self, call: Call, varying: list[Value], values: Values) -> Value | None:
        """The result of a call that the engine leaves to torch, if the runtime has a step for it."""
        name, out, first = call.name, call.outs[0], self.own.get(varying[0])
        if first is None:
            return None
        if first.rows is None:
            if name not in _CONVERSIONS | _RESHAPES or varying != [call.args[0]] or out.dtype is not first.dtype:
                return None
            dense = next(step for step in self.steps if step.out is first)
            return self._add(Scatter(new_value(out.dtype, None, *out.shape), dense.features, dense.coords, dense.sizes))
        if name in _CONVERSIONS and varying == [call.args[0]]:
            return self._rows(varying[0], self._like(out, self.root).dtype)
        if name == "clamp" and (call.args[1:], call.kwargs) == ((), {"min": 0}):  # spconv's max pool ends in one.
            return self._layer(steps.Elementwise(out, varying[0], [], activation=Activation("relu")), values)
        if len(out.shape) != 2 or out.dtype not in DTYPES or not all(value in self.own for value in varying):
            return None
        if len(varying) == 1 and (term := constants.term_of(call, varying[0], values)):
            return self._layer(steps.Elementwise(out, varying[0], [term]), values)
        if (weight := constants.weight_of(call, varying, values)) is not None:
            return self._layer(steps.Convolution(out, varying[0], [], weight=weight), values)
        # The engine makes no step of those before the first sparse layer, nor of those that mix dtypes.
        widened = {value: copy.copy(value) for value in varying}
        for value, wide in widened.items():
            wide.dtype, self.own[wide] = out.dtype, self._rows(value, out.dtype)
        args = mapped(lambda leaf: widened.get(leaf, leaf) if type(leaf) is Value else leaf, call.args)
        step = step_on_features(dataclasses.replace(call, args=args), name.removesuffix("_"), out)
        if isinstance(step, steps.Join) and out.shape[0] != step.parts[0].shape[0]:
            return None
        return None if step is None else self._layer(step, values)


def _kept(tensor: Tensor, dtype: torch.dtype) -> Tensor:
    return tensor.detach().to("cpu", dtype, copy=True, memory_format=torch.contiguous_format)
