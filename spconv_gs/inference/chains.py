"""A chain of fused blocks and joins, whose inner results nothing else reads, as one step of autograd."""

from typing import Any, Protocol

import torch
from torch import Tensor

from spconv_gs import _torch
from spconv_gs.autograd.function import check_allocated, materialized
from spconv_gs.inference.blocks import ABSENT, Block, Joined, Pass
from spconv_gs.inference.steps import Join, StepList
from spconv_gs.inference.values import Value, Values


class Replayed(Protocol):
    """A forward pass that a graph has run."""

    def result(self, chain: "Chain") -> Tensor: ...

    def gradients(self, chain: "Chain", inputs: list[Tensor], gradient: Tensor, needs: Any) -> list[Any] | None: ...

    def tensors(self, chain: "Chain") -> list[Any]: ...


class Chain:
    """Its list holds the inputs, statistics and results, then four more for each step, then the gradients."""

    def __init__(self, steps: list[Any], maps: list[Value]) -> None:
        self.out, self.maps, made = steps[-1].out, maps, [step.out for step in steps]
        reads = dict.fromkeys(value for step in steps for value in step.reads if value.is_tensor and value not in made)
        running = {value for step in steps if not isinstance(step, Join) for value in _running(step)}
        self.statistics = [value for value in reads if value in running]
        self.inputs = [value for value in reads if value not in running]
        named = [*self.inputs, *self.statistics, *made]
        at: dict[Any, int] = {None: ABSENT} | {value: place for place, value in enumerate(named)}
        self.links: list[Block | Joined] = [
            Joined(step, [at[part] for part in step.parts], at[step.out], at[made[number - 1] if number else None])
            if isinstance(step, Join)
            else Block(
                step,
                maps.index(step.map),
                at[step.features],
                at[step.weight],
                at[step.terms[0].bias if step.has_bias else None],
                [at[step.terms[-1].weight], at[step.terms[-1].bias], at[step.residual]],
                [at[value] for value in _running(step)],
                at[step.out],
                *range(len(named) + 4 * number, len(named) + 4 * number + 4),
            )
            for number, step in enumerate(steps)
        ]
        # An inner result without a residual takes one pass to make again, which is worth its memory.
        sources = {link.out: link for link in self.links[:-1] if isinstance(link, Block) and link.terms[2] == ABSENT}
        self.links = [
            link._replace(source=sources.get(link.features)) if isinstance(link, Block) else link for link in self.links
        ]
        self.blocks = [link for link in self.links if isinstance(link, Block)]
        # What each place holds, as far as its rows go.
        self.values = dict(enumerate(named)) | {block.x: block.step.out for block in self.blocks}
        self.last, self.first = at[self.out], len(named) + 4 * len(steps)
        self._empty = [None] * (self.first + len(made) + 1)
        self._casts = [block for block in self.blocks if block.step.weight.dtype is not block.step.out.dtype]
        self._biases = sorted({block.conv_bias for block in self.blocks} - {ABSENT})
        saved = {place for link in self.links for place in link.saved}
        self._saves_out = self.last in saved
        last_reader = {place: link for link in self.links for place in link.operands}
        self._freed = [
            [inner.out for inner in self.links[:-1] if inner.out not in saved and last_reader[inner.out] is link]
            for link in self.links
        ]
        # A value of the size of each tensor that the forward pass leaves.
        freed = {place for places in self._freed for place in places}
        self.kept = [link.step.out for link in (*self.blocks, *(link for link in self.links if link.out not in freed))]
        self.one_by_one = StepList(steps, [self.out, *reads, *maps])

    def run(self, values: Values, maps: list[Any], replayed: Replayed | None) -> None:
        statistics, inputs = [values[value] for value in self.statistics], [values[value] for value in self.inputs]
        values[self.out] = _differentiated(self, maps, replayed, statistics, *inputs)

    def forward(self, inputs: Any, statistics: list[Tensor], maps: list[Any], padded: bool = False) -> list[Any]:
        on = Pass([*map(Tensor.contiguous, inputs), *statistics, *self._empty], maps, padded)
        if self._casts:
            weights = [on.tensors[block.conv_weight] for block in self._casts]
            check_allocated(*weights)
            for block, weight in zip(self._casts, weights, strict=True):
                on.tensors[block.rounded] = weight.new_empty(weight.shape, dtype=block.step.out.dtype)
            _torch.foreach_copy_([on.tensors[block.rounded] for block in self._casts], weights)
        for link, freed in zip(self.links, self._freed, strict=True):
            link.forward(on)
            for place in freed:
                on.tensors[place] = None
        return on.tensors

    def backward(self, on: Pass, gradient: Tensor, needs: Any) -> list[Any]:
        """It empties the lists of tensors and maps as it goes."""
        wanted = {place for place, needed in enumerate(needs) if needed}
        for link in self.links:
            if not wanted.isdisjoint(link.operands):
                wanted.add(link.out)
        on = on._replace(first=self.first, wanted=frozenset(wanted))
        on.tensors[self.first + self.last] = gradient.contiguous()
        for number, link in reversed([*enumerate(self.links)]):
            # If it was made again, the next such result takes its memory.
            if link.out not in link.saved:
                on.tensors[link.out] = None
            if link.out in wanted:
                link.backward(on)
            for place in (self.first + link.out, *link.results):
                on.tensors[place] = None
            if link.map is not None and all(earlier.map != link.map for earlier in self.links[:number]):
                on.maps[link.map] = None
        if on.aside is not None:
            torch.cuda.current_stream().wait_stream(on.aside)
        found = on.tensors[self.first : self.first + len(needs)]
        if biases := [place for place in self._biases if needs[place] and found[place] is None]:
            sizes = [self.inputs[place].shape[0] for place in biases]
            zeros = on.tensors[biases[0]].new_zeros(sum(sizes)).split_with_sizes(sizes)
            for place, zero in zip(biases, zeros, strict=True):
                found[place] = zero
        return found

    def differentiable(self, inputs: Any, statistics: Any, maps: list[Any], gradient: Tensor, needs: Any) -> Any:
        """The gradients for a second derivative: through the steps one by one, on copies of the statistics."""
        # A view of each, so that none gets what flows through another.
        inputs, statistics = [each.view_as(each) for each in inputs], [each.clone() for each in statistics]
        values = dict(zip([*self.inputs, *self.statistics, *self.maps], [*inputs, *statistics, *maps], strict=True))
        sources = [each for each, needed in zip(inputs, needs, strict=True) if needed]
        found = iter(torch.autograd.grad(self.one_by_one.run(values)[self.out], sources, gradient, create_graph=True))
        return [next(found) if needed else None for needed in needs]


def _running(step: Any) -> list[Any]:
    norm = step.terms[-1]
    return [norm.mean, norm.variance, norm.batches]


class _Chained(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, chain: Chain, maps: Any, replayed: Any, statistics: Any, *inputs: Tensor) -> Tensor:
        if replayed is None:
            tensors = chain.forward(inputs, statistics, maps)
            out, tensors[chain.last], tensors[: len(inputs)] = tensors[chain.last], None, [None] * len(inputs)
        else:
            out, tensors = replayed.result(chain), None
        # Others can reach these, so torch must notice an edit.
        ctx.save_for_backward(*inputs, out if chain._saves_out and replayed is None else None)
        ctx.held = chain, maps, replayed, statistics, tensors
        return out

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        (*inputs, out), gradient = ctx.saved_tensors, materialized(gradient)
        (chain, maps, replayed, statistics, tensors), needs = ctx.held, ctx.needs_input_grad[4:]
        if last := not _torch.graph_is_kept():
            ctx.held = None  # The maps go with the saved tensors.
        if torch.is_grad_enabled() or _torch.transformed():
            with torch.enable_grad():
                found = chain.differentiable(inputs, statistics, maps, gradient, needs)
        elif not (last and replayed and (found := replayed.gradients(chain, inputs, gradient, needs))):
            if replayed is not None:
                tensors = replayed.tensors(chain)
            else:
                tensors = tensors if last else list(tensors)
                tensors[chain.last] = out
            tensors[: len(inputs)] = map(Tensor.contiguous, inputs)
            found = chain.backward(Pass(tensors, list(maps), last=last), gradient, needs)
        return None, None, None, None, *found


_differentiated = _torch.bare_apply(_Chained)
