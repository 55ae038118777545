"""A chain of fused blocks as one step of autograd. Each pass works on one list of tensors."""

import functools
from collections.abc import Iterator
from typing import Any, NamedTuple

import torch
from torch import Tensor

from spconv_gs import _torch
from spconv_gs.autograd.conv import bias_gradient, conv_forward, gradients, weight_gradient
from spconv_gs.autograd.function import check_allocated
from spconv_gs.backends.base import Epilogue, Running
from spconv_gs.backends.static import BuiltMap
from spconv_gs.inference.padding import rows_of
from spconv_gs.inference.passes import Passes
from spconv_gs.inference.steps import Convolution, Step, StepList
from spconv_gs.inference.values import Value, Values

# The last place of the list stays empty.
_ABSENT = -1


class _Block(NamedTuple):
    """A step, and the places of its map and its tensors."""

    step: Any
    map: int
    features: int
    conv_weight: int
    conv_bias: int
    # The norm's weight and bias, and the residual.
    terms: list[int]
    running: list[int]
    out: int
    # The weight in the dtype to compute in, the convolution's result, and the statistics that normalised it.
    rounded: int
    x: int
    mean: int
    variance: int

    @property
    def operands(self) -> list[int]:
        return [self.features, self.conv_weight, self.conv_bias, *self.terms]

    @property
    def kept(self) -> tuple[int, ...]:
        """Its residual and its result, where the backward pass needs them."""
        both = (None, None) if self.terms[2] == _ABSENT else self.step.norm.problem.kept(self.terms[2], self.out)
        return tuple(_ABSENT if place is None else place for place in both)

    def call(self, tensors: list[Any], maps: list[Any]) -> Any:
        plan = self.step.plan(tensors[self.features], tensors[self.conv_weight])
        return plan, maps[self.map], self.step.reverse, False


class Chain(Step):
    """The list holds the inputs, statistics and results, then four more for each block, then the gradients."""

    def __init__(self, steps: list[Convolution]) -> None:
        self.out, self.place, made = steps[-1].out, steps[0].place, [step.out for step in steps]
        reads = dict.fromkeys(value for step in steps for value in step.reads if value not in made)
        running = {step: [step.terms[-1].mean, step.terms[-1].variance, step.terms[-1].batches] for step in steps}
        self._maps = [value for value in reads if not value.is_tensor]
        self._statistics = [value for value in reads if any(value in each for each in running.values())]
        self._inputs = [value for value in reads if value.is_tensor and value not in self._statistics]
        named = [*self._inputs, *self._statistics, *made]
        at: dict[Any, int] = {None: _ABSENT} | {value: place for place, value in enumerate(named)}
        self.blocks = [
            _Block(
                step,
                self._maps.index(step.map),  # type: ignore[arg-type]
                at[step.features],
                at[step.weight],
                at[step.terms[0].bias if step.has_bias else None],
                [at[step.terms[-1].weight], at[step.terms[-1].bias], at[step.residual]],
                [at[value] for value in running[step]],
                at[step.out],
                *range(len(named) + 4 * number, len(named) + 4 * number + 4),
            )
            for number, step in enumerate(steps)
        ]
        self._gradients = len(named) + 4 * len(steps)
        self._empty = [None] * (self._gradients + len(named) + 1 - len(self._inputs) - len(self._statistics))
        self._casts = [block for block in self.blocks if block.step.weight.dtype is not block.step.out.dtype]
        self._biases = sorted({block.conv_bias for block in self.blocks} - {_ABSENT})
        self._one_by_one = StepList(list(steps), [self.out, *reads])
        self.passes = Passes(self.out.device, *self._levels(self._gradients + len(named) + 1))

    def _levels(self, places: int) -> tuple[list[int | None], list[tuple[int, int]]]:
        numbers: dict[Any, int] = {}
        levels: list[int | None] = [None] * places
        sides = [(0, 0)] * len(self._maps)
        for block in self.blocks:
            step = block.step
            before, after = (numbers.setdefault(rows_of(value), len(numbers)) for value in (step.features, step.out))
            sides[block.map], levels[block.features] = (after, before) if step.reverse else (before, after), before
            for place in (block.x, block.out, block.terms[2], self._gradients + block.out):
                levels[place] = after
        return levels, sides

    @property
    def reads(self) -> list[Value]:
        return [*self._inputs, *self._statistics, *self._maps]

    def run(self, values: Values) -> None:
        maps, statistics = [values[value] for value in self._maps], [values[value] for value in self._statistics]
        # Hooks must see every saved tensor, and torch's own norm tells what is wrong with a single row.
        if _torch.saves_through_hooks() or not (
            all(map(_has_rows, maps)) and all(map(Tensor.is_contiguous, statistics))
        ):
            self._one_by_one.run(values)
        else:
            values[self.out] = _differentiated(self, maps, statistics, *[values[value] for value in self._inputs])

    def forward(self, inputs: tuple[Tensor, ...], statistics: list[Tensor], maps: list[Any]) -> list[Any]:
        tensors: list[Any] = [*map(Tensor.contiguous, inputs), *statistics, *self._empty]
        if self._casts:
            weights = [tensors[block.conv_weight] for block in self._casts]
            check_allocated(*weights)
            for block, weight in zip(self._casts, weights, strict=True):
                tensors[block.rounded] = torch.empty_like(weight, dtype=block.step.out.dtype)
            _torch.foreach_copy_([tensors[block.rounded] for block in self._casts], weights)
        self.passes.run(self._forward, tensors, maps)
        return tensors

    def backward(self, tensors: list[Any], maps: list[Any], gradient: Tensor, needs: Any, last: bool) -> list[Any]:
        tensors[self._gradients + self.blocks[-1].out] = gradient.contiguous()
        self.passes.run(self._backward, tensors, maps, needs, last)
        found = tensors[self._gradients : self._gradients + len(needs)]
        # The batch's mean takes any bias away again.
        if biases := [place for place in self._biases if needs[place] and found[place] is None]:
            sizes = [self._inputs[place].shape[0] for place in biases]
            zeros = tensors[biases[0]].new_zeros(sum(sizes)).split_with_sizes(sizes)
            for place, zero in zip(biases, zeros, strict=True):
                found[place] = zero
        return found

    def _forward(self, tensors: list[Any], maps: list[Any]) -> Iterator[None]:
        for block in self.blocks:
            _forward_block(block, tensors, maps)
            yield
        needed = {place for block in self.blocks for place in (block.features, *block.kept)}
        for block in self.blocks[:-1]:
            if block.out not in needed:
                tensors[block.out] = None

    def _backward(self, tensors: list[Any], maps: list[Any], needs: Any, last: bool) -> Iterator[None]:
        wanted = {place for place, needed in enumerate(needs) if needed}
        for block in self.blocks:
            if not wanted.isdisjoint(block.operands):
                wanted.add(block.out)
        for number, block in reversed([*enumerate(self.blocks)]):
            if block.out in wanted:
                _backward_block(block, tensors, maps, self._gradients, wanted, last)
            for place in (self._gradients + block.out, block.out, block.rounded, block.x, block.mean, block.variance):
                tensors[place] = None
            if all(earlier.map != block.map for earlier in self.blocks[:number]):
                maps[block.map] = None
            yield

    def differentiable(self, inputs: Any, tensors: list[Any], maps: list[Any], gradient: Tensor, needs: Any) -> Any:
        """The gradients for a second derivative: through the blocks one by one, on copies of the statistics."""
        statistics = [each.clone() for each in tensors[len(inputs) : len(inputs) + len(self._statistics)]]
        # A view of each, so that none gets what flows through another.
        inputs = [each.view_as(each) for each in inputs]
        out = self._one_by_one.run(dict(zip(self.reads, [*inputs, *statistics, *maps], strict=True)))[self.out]
        sources = [each for each, needed in zip(inputs, needs, strict=True) if needed]
        found = iter(torch.autograd.grad(out, sources, gradient, create_graph=True))
        return [next(found) if needed else None for needed in needs]


def _has_rows(tables: Any) -> bool:
    return isinstance(tables, BuiltMap) or min(tables.inputs.rows, tables.outputs.rows) > 1


def _forward_block(block: _Block, tensors: list[Any], maps: list[Any]) -> None:
    norm, (terms, running) = (
        block.step.terms[-1],
        ([tensors[at] for at in each] for each in (block.terms, block.running)),
    )
    check_allocated(*terms, *running)
    weight = tensors[block.conv_weight if tensors[block.rounded] is None else block.rounded]
    epilogue = None if block.conv_bias == _ABSENT else Epilogue(None, tensors[block.conv_bias])
    tensors[block.x] = conv_forward(tensors[block.features], weight, block.call(tensors, maps), epilogue)
    held = None if norm.mean is None else Running(*running, norm.momentum)  # type: ignore[call-arg]
    found = block.step.norm.forward(tensors[block.x], *terms, held, norm.eps)
    tensors[block.out], tensors[block.mean], tensors[block.variance] = found


def _backward_block(
    block: _Block, tensors: list[Any], maps: list[Any], first: int, wanted: set[int], last: bool
) -> None:
    """The gradient of the tensor at `place` lies at `first + place`."""

    def add(place: int, gradient: Tensor | None) -> None:
        if place in wanted:
            tensors[first + place] = gradient if tensors[first + place] is None else tensors[first + place] + gradient

    norm, eps = block.step.norm, block.step.terms[-1].eps
    operands = [
        tensors[at] for at in (first + block.out, block.x, block.mean, block.variance, *block.terms[:2], *block.kept)
    ]
    check_allocated(*operands)
    of_x, *of_terms = norm.backward(operands, eps, block.terms[2] in wanted, last)
    for place, gradient in zip(block.terms, of_terms, strict=True):
        add(place, gradient)
    if block.conv_bias in wanted and not norm.problem.batch_statistics:
        add(block.conv_bias, bias_gradient(of_x))
    # What the same features got from later blocks is added as their gradient is written.
    earlier = tensors[first + block.features]
    conv = functools.partial(conv_forward, epilogue=None if earlier is None else Epilogue(None, None, earlier))
    tensors[first + block.features], of_weight, _ = gradients(
        (conv, weight_gradient),
        block.call(tensors, maps),
        tensors[block.features],
        tensors[block.conv_weight],
        of_x,
        block.features in wanted,
        block.conv_weight in wanted,
        rounded=tensors[block.rounded],
    )
    add(block.conv_weight, of_weight)


class _Chained(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, chain: Chain, maps: list[Any], statistics: list[Tensor], *inputs: Tensor) -> Tensor:
        tensors, block = chain.forward(inputs, statistics, maps), chain.blocks[-1]
        out, tensors[block.out], tensors[: len(inputs)] = tensors[block.out], None, [None] * len(inputs)
        # Others can reach these, so torch must notice an edit.
        ctx.save_for_backward(*inputs, out if block.out in block.kept else None)
        ctx.held = chain, tensors, maps
        return out

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        (*inputs, out), (chain, tensors, maps), needs = ctx.saved_tensors, ctx.held, ctx.needs_input_grad[3:]
        if last := not _torch.graph_is_kept():
            ctx.held = None  # The maps go with the saved tensors.
        if torch.is_grad_enabled() or _torch.transformed():
            with torch.enable_grad():
                return None, None, None, *chain.differentiable(inputs, tensors, maps, gradient, needs)
        tensors = tensors if last else list(tensors)
        tensors[: len(inputs)], tensors[chain.blocks[-1].out] = map(Tensor.contiguous, inputs), out
        return None, None, None, *chain.backward(tensors, maps, gradient, needs, last)


_differentiated = _torch.bare_apply(_Chained)
