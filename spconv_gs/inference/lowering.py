"""From recorded calls to the closed set of steps, wherever one of those does the same."""

from collections.abc import Iterable
from typing import Any

from spconv_gs.backends.base import Activation
from spconv_gs.custom_ops.cache import decode
from spconv_gs.inference import steps
from spconv_gs.inference.affine import Affine, batch_norm
from spconv_gs.inference.calls import Call
from spconv_gs.inference.steps import Step
from spconv_gs.inference.values import Value, leaves


def lowered(recorded: list[Step]) -> list[Step]:
    lowering = _Lowering()
    for call in recorded:
        step = lowering.step_for(call) if isinstance(call, Call) and call.grad is None else None
        lowering.steps.append(step or call)
        lowering.steps[-1].place = call.place
    return lowering.steps


def needed(all_steps: list[Step], results: Iterable[Value], draws: bool) -> list[Step]:
    """Those that lead to a result or a check, or that change something. If any `draws`, each might."""
    wanted, kept = set(results), []
    for step in reversed(all_steps):
        has_effect = isinstance(step, Call) and (step.mutates or (draws and any(out.is_tensor for out in step.outs)))
        if has_effect or step.checks or updates_statistics(step) or not wanted.isdisjoint(step.writes):
            wanted.update(step.reads)
            kept.append(step)
    return kept[::-1]


def updates_statistics(step: Step) -> list[Value]:
    if isinstance(step, Call):
        held = (*step.args[1:3], step.counter) if step.name == "batch_norm" and step.argument(5, "training") else ()
    else:
        terms = [term for term in getattr(step, "terms", ()) if term.momentum is not None]
        held = leaves([(term.mean, term.variance, term.batches) for term in terms])  # type: ignore[assignment]
    return [value for value in held if value is not None]


class _Lowering:
    def __init__(self) -> None:
        self.steps: list[Step] = []
        # By their coordinates.
        self._grids: dict[Value, steps.Grid] = {}
        self._maps: dict[Any, Value] = {}

    def step_for(self, call: Call) -> Step | None:
        name, args = call.name.removesuffix("_"), call.args
        if name == "spconv_gs.dense":
            return steps.Dense(call.outs[0], *args)
        if name == "spconv_gs.count_samples" and (grid := self._grids.get(args[0])) and grid.geometry is None:
            # Those that the grid was given are there before any graph has run.
            call.args, call.reason = (grid.source,), ""
        if name == "batch_norm":
            call.function = batch_norm
        if call.reason is not None or not call.outs[0].paddable:
            return None
        if name.startswith("spconv_gs."):
            return self._engine(name.removeprefix("spconv_gs."), call.outs[0], args)
        out = call.outs[0]
        return (
            step_on_features(call, name, out)
            if len(out.shape) == 2 and out.rows and out.dtype.is_floating_point
            else None
        )

    def _engine(self, name: str, out: Value, args: Any) -> Step | None:
        if name == "grid":
            self._grids[out] = steps.Grid(Value(), out, args[0], None, *args[1:3])
            return self._grids[out]
        coords = args[:1] if name == "generate" else args[3:5] if name == "conv" else args[1:3]
        if name in ("reduce_samples", "spread") or not all(each in self._grids for each in coords):
            return None
        grids = [self._grids[each].out for each in coords]
        if name == "generate":
            self._grids[out] = steps.Grid(Value(), out, grids[0], decode(tuple(args[1])), dtype=args[3])
            return self._grids[out]
        if name == "conv":
            features, weight, bias, _, _, geometry, groups, reverse, _ = args
            over, terms = self._map(grids, geometry, reverse, out), [] if bias is None else [Affine(bias=bias)]
            return steps.Convolution(out, features, terms, weight=weight, map=over, groups=groups, reverse=reverse)
        if name == "max_pool":
            return steps.Pool(out, args[0], self._map(grids, args[3], False, out), False, "max", args[4])
        return steps.Pool(out, args[0], self._map(grids, args[3], args[4], out), *args[4:6])

    def _map(self, grids: list[Value], geometry: list[int], reverse: bool, features: Value) -> Value:
        key = (*(grids[::-1] if reverse else grids), decode(tuple(geometry)), reverse, features.dtype)
        if key not in self._maps:
            self._maps[key] = Value()
            self.steps.append(steps.Map(self._maps[key], *key))  # type: ignore[arg-type]
        return self._maps[key]


def step_on_features(call: Call, name: str, out: Value) -> Step | None:
    def alike(value: Any) -> bool:
        return type(value) is Value and (value.shape, value.dtype) == (out.shape, out.dtype) and not value.rows_fixed

    first: Any = call.args[0] if call.args else None
    if name == "linear" and first is not None and len((weight := call.argument(1, "weight")).shape) == 2:
        bias = call.argument(2, "bias")
        if all(weight.shape) and (bias is None or bias.shape == out.shape[1:]):
            return steps.Convolution(out, first, [] if bias is None else [Affine(bias=bias)], weight=weight)
    if name in ("cat", "concat") and all(part.dtype == out.dtype for part in call.reads):
        return steps.Join(out, call.reads)
    if name in ("add", "mul") and len(call.args) == 2 and not call.kwargs:
        features, other = call.args if alike(first) else call.args[::-1]
        if name == "add" and alike(features) and alike(other):
            return steps.Elementwise(out, features, [], residual=other)
        if alike(features) and _per_channel(other):
            return steps.Elementwise(out, features, [Affine(weight=other) if name == "mul" else Affine(bias=other)])
    if not alike(first):
        return None
    if name == "batch_norm":
        weight, bias, training, momentum, eps = (
            call.kwargs[key] for key in ("weight", "bias", "training", "momentum", "eps")
        )
        term = Affine(weight, bias, *call.args[1:3], float(eps), float(momentum) if training else None, call.counter)  # type: ignore[call-arg]
        return steps.Elementwise(out, first, [term])
    if name in ("relu", "leaky_relu", "gelu", "silu") and call.kwargs.get("approximate", "none") == "none":
        slope = call.argument(1, "negative_slope", 0.01) if name == "leaky_relu" else 0
        return steps.Elementwise(out, first, [], activation=Activation(name, float(slope)))  # type: ignore[arg-type]
    return None


def _per_channel(term: Any) -> bool:
    if type(term) is not Value:
        return type(term) in (int, float)
    return term.of_weights and term.dtype.is_floating_point and set(term.shape[:-1]) <= {1}
