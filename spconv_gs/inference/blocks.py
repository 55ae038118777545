"""Both passes of a fused block and of a join, on one list of tensors and outside autograd.

The gradient of the tensor at `place` lies at `first + place`.
"""

import contextlib
import functools
from typing import Any, NamedTuple

import torch
from torch import Tensor

from spconv_gs.autograd.conv import conv_forward, gradients, weight_gradient
from spconv_gs.autograd.function import check_allocated
from spconv_gs.backends.base import Epilogue, NormTerms, Running

# The last place of the list stays empty.
ABSENT = -1


class Pass(NamedTuple):
    tensors: list[Any]
    maps: list[Any]
    # Whether the tensors have padding after their rows.
    padded: bool = False
    first: int = 0
    # The places whose gradients are needed.
    wanted: frozenset[int] = frozenset()
    # Whether no other backward pass will follow.
    last: bool = True
    # In a graph, weight gradients run beside the rest.
    aside: torch.cuda.Stream | None = None

    def add(self, place: int, gradient: Any) -> None:
        if place in self.wanted:
            earlier = self.tensors[self.first + place]
            self.tensors[self.first + place] = gradient if earlier is None else earlier + gradient


class Block(NamedTuple):
    """A convolution step that ends in a batch norm, and the places of its map and its tensors."""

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
    # If its features are not kept, the block that makes them again for the weight's gradient.
    source: Any = None

    @property
    def operands(self) -> list[int]:
        return [self.features, self.conv_weight, self.conv_bias, *self.terms]

    @property
    def results(self) -> list[int]:
        return [self.out, self.rounded, self.x, self.mean, self.variance]

    @property
    def saved(self) -> list[int]:
        """The features, and of the residual and the result the one that the backward pass needs."""
        both = (None, None) if self.terms[2] == ABSENT else self.step.norm.problem.kept(self.terms[2], self.out)
        return [ABSENT if place is None else place for place in (None if self.source else self.features, *both)]

    def forward(self, on: Pass) -> None:
        tensors, norm = on.tensors, self.step.terms[-1]
        terms, running = ([tensors[place] for place in places] for places in (self.terms, self.running))
        check_allocated(*terms, *running)
        weight = tensors[self.conv_weight if tensors[self.rounded] is None else self.rounded]
        epilogue = None if self.conv_bias == ABSENT else Epilogue(None, tensors[self.conv_bias])
        sums: list[Tensor] | None = [] if self.step.norm.problem.batch_statistics else None
        tensors[self.x] = conv_forward(tensors[self.features], weight, self._call(on), epilogue, sums)
        held = None if norm.mean is None else Running(*running, norm.momentum)  # type: ignore[call-arg]
        found = self.step.norm.forward(tensors[self.x], *terms, held, norm.eps, self._counted(on), *sums or ())
        tensors[self.out], tensors[self.mean], tensors[self.variance] = found

    def backward(self, on: Pass) -> None:
        tensors, norm, eps, call = on.tensors, self.step.norm, self.step.terms[-1].eps, self._call(on)
        # In the other dataflow, both gradients share the table's pairs.
        aside, repeated = on.aside if call[0].backend.dataflow == "fused" else None, None
        if tensors[self.features] is None and self.conv_weight in on.wanted:
            with _on(aside):
                tensors[self.features] = self.source.repeat(on)
                repeated = None if aside is None else aside.record_event()
        places = on.first + self.out, self.x, self.mean, self.variance, *self.terms[:2], *self.saved[1:]
        check_allocated(*(operands := [tensors[place] for place in places]))
        # A padded pass has copied the gradient that it was given.
        of_x, *of_terms = norm.backward(
            operands, eps, self.terms[2] in on.wanted, on.last, self._counted(on), on.padded
        )
        for place, gradient in zip(self.terms, of_terms, strict=True):
            on.add(place, gradient)
        # A batch's own mean takes any bias away again.
        if self.conv_bias in on.wanted and not norm.problem.batch_statistics:
            gain = 1 if self.terms[0] == ABSENT else tensors[self.terms[0]]
            on.add(self.conv_bias, of_terms[1] * gain * (tensors[self.variance].float() + eps).rsqrt())
        # What the same features got from later steps is added as their gradient is written.
        earlier = tensors[on.first + self.features]
        conv = functools.partial(conv_forward, epilogue=None if earlier is None else Epilogue(None, None, earlier))
        found = functools.partial(
            gradients,
            (conv, weight_gradient),
            call,
            tensors[self.features],
            tensors[self.conv_weight],
            of_x,
            rounded=tensors[self.rounded],
        )
        if aside is not None:
            aside.wait_stream(torch.cuda.current_stream())
        tensors[on.first + self.features] = found(self.features in on.wanted, False)[0]
        with _on(aside):
            on.add(self.conv_weight, found(False, self.conv_weight in on.wanted)[1])
        if repeated is not None:  # The source's backward pass overwrites what that read.
            repeated.wait()

    def repeat(self, on: Pass) -> Tensor:
        x, *terms = (on.tensors[place] for place in (self.x, self.mean, self.variance, *self.terms[:2]))
        check_allocated(*terms)
        return self.step.norm.repeat(x, NormTerms(*terms), self.step.terms[-1].eps, self._counted(on))

    def _call(self, on: Pass) -> Any:
        plan = self.step.plan(on.tensors[self.features], on.tensors[self.conv_weight])
        return plan, on.maps[self.map], self.step.reverse, False

    def _counted(self, on: Pass) -> Tensor | None:
        return on.maps[self.map].counted[not self.step.reverse] if on.padded else None


def _on(stream: torch.cuda.Stream | None) -> Any:
    return contextlib.nullcontext() if stream is None else torch.cuda.stream(stream)


class Joined(NamedTuple):
    step: Any
    operands: list[int]
    out: int
    # The result of the step just before it, which reads its part of the gradient where that lies.
    fresh: int
    map: None = None

    @property
    def results(self) -> list[int]:
        return [self.out]

    @property
    def saved(self) -> list[int]:
        return []

    def forward(self, on: Pass) -> None:
        on.tensors[self.out] = torch.cat([on.tensors[place] for place in self.operands], 1)

    def backward(self, on: Pass) -> None:
        parts = on.tensors[on.first + self.out].split([part.shape[1] for part in self.step.parts], 1)
        for place, part in zip(self.operands, parts, strict=True):
            on.add(place, part.contiguous() if place in on.wanted and place != self.fresh else part)
