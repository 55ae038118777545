"""Records a model for export, with a name for each tensor of its result."""

import itertools
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import torch
from torch import Tensor, nn

from spconv_gs.exporting.network import Unexportable
from spconv_gs.inference import Optimized, unoptimize
from spconv_gs.inference.adapters import adapter_for
from spconv_gs.inference.copying import independent_copy
from spconv_gs.inference.results import agree, copied
from spconv_gs.inference.steps import Convolution, Grid, Pool, Step, StepList
from spconv_gs.inference.tracing import Refused, Trace
from spconv_gs.inference.values import Value, Values, resolved

# What each API calls a sparse tensor's coordinates. MinkowskiEngine's `coords` is a name from before 0.5.
_COORDS = ("C", "indices", "coords")


class Traced:
    def __init__(self, model: nn.Module, arguments: tuple[Any, ...], select: Callable[[Any], Any] | None) -> None:
        self.name = type(model := model.model if isinstance(model, Optimized) else model).__name__
        model = unoptimize(independent_copy(model)).requires_grad_(False).eval()

        def forward(*given: Any) -> tuple[tuple[Any, ...], ...]:
            shown = tuple(_coords_of(each) for each in given if _is_sparse(each))
            result = model(*given)
            return tuple(_named(result if select is None else select(result))), shown

        # This also fills any cache that the model keeps, which a trace would take for a change.
        self._own_result = dict(forward(*copied(arguments))[0])
        try:
            trace = Trace(model, forward, (arguments, ()))
        except Refused as refusal:
            raise self.refusal(str(refusal)) from None
        values = trace.signature.bind((copied(arguments), ()), trace.weights)
        assert values is not None
        self._steps, self.weights, self.values, self._tolerance = trace.steps, trace.weights, values, trace.tolerance
        # The second are the coordinates of sparse arguments, as their API shows them.
        outputs, self.shown_coords = trace.outputs.result
        self.outputs: dict[str, Value] = dict(outputs)
        for step, reader in reversed([*itertools.pairwise(self._steps)]):
            step.place = step.place or reader.place  # A map has none of its own.
        layers = [value for step in self._steps for value in step.writes if value.is_tensor]
        self.device = layers[-1].device if layers else torch.device("cpu")

    def refusal(self, cause: str) -> Unexportable:
        return Unexportable(f"cannot export this {self.name}: {cause}")

    def features_and_coords(self) -> tuple[Value, Value]:
        """The two arguments that the first sparse layer's input is made of."""
        if not any(isinstance(step, Convolution) and step.map for step in self._steps):
            raise self.refusal("its outputs come from no sparse convolution")
        layer = next(step for step in self._steps if isinstance(step, Convolution | Pool) and step.map)
        root = next(step for step in self._steps if isinstance(step, Grid))
        sources = {value: {value} for value in self.values if value.is_tensor and value not in self.weights}
        for step in self._steps:
            read = {source for value in step.reads for source in sources.get(value, ())}
            sources |= {value: read for value in step.writes if value.is_tensor}
        coords = [*sources.get(root.source, ())]
        features = [value for value in sources.get(layer.features, ()) if value not in coords]
        if len(features) != 1 or len(coords) != 1 or len(features[0].shape) != 2:
            raise self.refusal("its first sparse tensor must be made of two arguments: features and coordinates")
        if coords[0].shape[1:] != root.out_coords.shape[1:]:
            raise self.refusal("the coordinates that it takes must be [voxels, 1 + axes], with the sample first")
        return features[0], coords[0]

    def run(self, visit: Callable[[Step, Values], None]) -> None:
        """On the example, with a visit after each step."""

        def run_and_visit(step: Step, values: Values) -> None:
            step.run(values)
            visit(step, values)

        # Each step knows whether it was recorded under autocast.
        with torch.autocast(self.device.type, enabled=False):
            values = StepList(self._steps, self.outputs.values()).run(self.values, run_and_visit)
        if not agree(resolved(self.outputs, values), self._own_result, self._tolerance):
            raise self.refusal("its trace gave another result than its own code, which does what a trace cannot see")


def _is_sparse(given: Any) -> bool:
    return not isinstance(given, Tensor) and hasattr(type(given), "features") and adapter_for(type(given)) is not None


def _coords_of(sparse: Any) -> Tensor:
    return next(getattr(sparse, name) for name in _COORDS if hasattr(type(sparse), name))


def _named(result: Any, *path: Any) -> Iterator[tuple[str, Tensor]]:
    """What is no tensor is the same in every run, or the caller's own."""
    if isinstance(result, Tensor):
        yield ".".join(map(str, path)) or "output", result
    elif _is_sparse(result):
        yield from _named({"features": result.features, "coords": _coords_of(result)}, *path)
    elif isinstance(result, Mapping):
        for key, part in result.items():
            yield from _named(part, *path, key)
    elif isinstance(result, list | tuple):
        yield from _named(dict(zip(getattr(result, "_fields", range(len(result))), result, strict=True)), *path)
    elif (adapter := adapter_for(result.__class__)) and adapter.fill:
        yield from _named(vars(result), *path)
