"""The closed set of steps: grid, map, convolution, pool, join, elementwise and dense.

`run` works on a cloud's exact rows, and under autograd and `torch.export` too. `padded` runs the same steps in a graph.
"""

import dataclasses
import functools
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from kernel_maps.geometry import Geometry
from kernel_maps.row_map import RowMap
from spconv_gs import backends, planning
from spconv_gs import grid as grids
from spconv_gs.autograd.conv import conv_forward, convolve
from spconv_gs.autograd.dense import densified
from spconv_gs.autograd.norm import Step as NormArguments
from spconv_gs.autograd.norm import norm_step
from spconv_gs.autograd.pool import MaxPool, SumPool
from spconv_gs.backends.base import Activation, ElementwiseKernel, Epilogue, Norm, NormProblem, Pass, Plan, Running
from spconv_gs.compiling import is_compiling
from spconv_gs.custom_ops import conv as custom_conv
from spconv_gs.custom_ops import grids as custom_grids
from spconv_gs.custom_ops import pool as custom_pool
from spconv_gs.custom_ops.cache import encode
from spconv_gs.functional.maps import eager_map, traced_map
from spconv_gs.inference.affine import Affine, folded
from spconv_gs.inference.values import Value, Values, mapped, resolved, values_in


@dataclass(eq=False)
class Step:
    # The user's line, or the layer.
    place: str = field(default="", kw_only=True)

    @property
    def checks(self) -> bool:
        """Whether it may find that the trace does not hold for a call."""
        return False

    @property
    def reads(self) -> list[Value]:
        return values_in([getattr(self, name) for name in self._operand_names])

    def replace_reads(self, others: dict[Value, Value]) -> None:
        for name in self._operand_names:
            setattr(self, name, mapped(lambda leaf: others.get(leaf, leaf), getattr(self, name)))

    @property
    def _operand_names(self) -> list[str]:
        return [each.name for each in dataclasses.fields(self) if not each.name.startswith("out")]

    @property
    def writes(self) -> list[Value]:
        return [self.out]  # type: ignore[attr-defined]

    def run(self, values: Values) -> None:
        raise NotImplementedError


@dataclass(eq=False)
class Grid(Step):
    """The voxels at the coordinates `source`, or with a geometry those that it reaches from the grid `source`."""

    out: Value
    out_coords: Value
    source: Value
    geometry: Geometry | None = None
    shape: Any = None
    batch_size: Any = None
    # That of the features, which chooses the back end.
    dtype: Any = None

    @property
    def writes(self) -> list[Value]:
        counted = [] if self.geometry is None else [self.out_coords.rows.count]  # type: ignore[union-attr]
        return [self.out, self.out_coords, *counted]

    def run(self, values: Values) -> None:
        source = values[self.source]
        if self.geometry is None:
            grid = grids.Grid.from_coords(source, *resolved((self.shape, self.batch_size), values))
        elif is_compiling():
            grid = traced_map(source, self.geometry, self.dtype, False, None)[2]
        else:
            grid = source.convolved(self.geometry, backends.choose(source.device, self.dtype))[1]
        values.update(zip(self.writes, (grid, grid.coords, grid.rows), strict=False))


@dataclass(eq=False)
class Map(Step):
    """From the rows of the grid `source` to those of `target`. With `reverse`, as in an inverse layer."""

    out: Value
    source: Value
    target: Value
    geometry: Geometry
    reverse: bool
    dtype: torch.dtype

    def run(self, values: Values) -> None:
        source, onto = values[self.source], None if self.geometry.kind == "submanifold" else values[self.target]
        if is_compiling():
            found: Any = *traced_map(source, self.geometry, self.dtype, self.reverse, onto)[:2], encode(self.geometry)
        else:
            found = eager_map(source, self.geometry, backends.choose(source.device, self.dtype), self.reverse, onto)[0]
        values[self.out] = found


@dataclass(eq=False)
class Elementwise(Step):
    """`activation(terms(features) + residual)`. As recorded it has one of those parts, and fusion adds the rest."""

    out: Value
    features: Value
    terms: list[Affine]
    residual: Value | None = None
    activation: Activation | None = None

    def run(self, values: Values) -> None:
        if torch.is_grad_enabled() or is_compiling() or self.kernel is None:
            values[self.out] = self.finish(values[self.features], self.terms, values)
        else:
            self.launch(values)

    def launch(self, values: Values, scale_and_bias: Any = None) -> None:
        assert self.kernel is not None
        values[self.out] = self.kernel(values[self.features], self.epilogue(values, scale_and_bias) or Epilogue())

    @property
    def has_kernels(self) -> bool:
        """A step in float64 has none, and stays torch's."""
        return backends.has_kernels(self.out.device, self.out.dtype)

    @functools.cached_property
    def kernel(self) -> ElementwiseKernel | None:
        out = self.out
        return backends.choose(out.device, out.dtype).plan_elementwise(out.dtype) if self.has_kernels else None

    @property
    def has_bias(self) -> bool:
        if not self.terms:
            return False
        first = self.terms[0]
        return first.eps is None and first.weight is None and getattr(first.bias, "shape", 0) == self.out.shape[1:]

    def epilogue(self, values: Values, scale_and_bias: Any = None) -> Epilogue | None:
        if scale_and_bias is None:
            only_bias = self.has_bias and len(self.terms) == 1
            scale_and_bias = (
                (None, values[self.terms[0].bias]) if only_bias else folded(resolved(self.terms, values), self.out)
            )
        epilogue = Epilogue(*scale_and_bias, self.residual and values[self.residual], self.activation)  # type: ignore[call-arg]
        return epilogue if self.terms or self.residual or self.activation else None

    def finish(self, x: Tensor, terms: list[Affine], values: Values) -> Tensor:
        if len(terms) == 1 and (step := self._norm_step(x.shape[0], values, None)):
            return norm_step(x, None, None, *step)
        for term in resolved(terms, values):
            x = term.apply(x)
        x = x if self.residual is None else x + values[self.residual]
        return x if self.activation is None else self.activation(x)

    def _norm_step(self, rows: Any, values: Values, call: Any) -> Any:
        """The arguments of the fused block, for training with a batch norm as the last term."""
        weight, bias, mean, variance, eps, momentum, batches = self.terms[-1]
        if eps is None or not torch.is_grad_enabled() or is_compiling() or rows < 2 or self.norm is None:
            return None
        held = values.get
        running = mean and Running(held(mean), held(variance), held(batches), momentum)  # type: ignore[arg-type]
        return held(weight), held(bias), held(self.residual), NormArguments(self.norm, eps, running, call)  # type: ignore[arg-type]

    @functools.cached_property
    def norm(self) -> Norm | None:
        """The back end's kernels for the last term, which is a batch norm, and all that follows it."""
        (*terms, _, momentum, batches), out = self.terms[-1], self.out
        if momentum is not None and (terms[2] is None) != (batches is None):
            return None
        dtypes = tuple(term and term.dtype for term in (*terms, batches))
        problem = NormProblem(
            out.device, out.shape[1], self.activation, out.dtype, dtypes, momentum is not None, counted=True
        )
        return backends.choose(out.device, out.dtype).plan_norm(problem)


@dataclass(eq=False, kw_only=True)
class Convolution(Elementwise):
    """The same, after a product with `weight` over a map. Without one it is row by row, as in a `Linear`."""

    weight: Value
    map: Value | None = None
    groups: int = 1
    reverse: bool = False

    def __post_init__(self) -> None:
        self._plan: Plan | None = None

    def run(self, values: Values) -> None:
        features, weight, terms, dtype = values[self.features], values[self.weight], self.terms, self.out.dtype
        tables: Any = self.map and values[self.map]
        has_bias = self.has_bias
        bias = values[terms[0].bias] if has_bias else None
        if tables is None and not is_compiling() and self.has_kernels:
            features, weight, tables = features.to(dtype), weight[:, None], RowMap(len(features), 1, features.device)
        if tables is None:
            x = functional.linear(features.to(dtype), weight.to(dtype), None if bias is None else bias.to(dtype))
        elif is_compiling():
            x = custom_conv.conv(features, weight, bias, *tables, self.groups, self.reverse, False)
        else:
            call = self.plan(features, weight), tables, self.reverse, False
            if not torch.is_grad_enabled():
                values[self.out] = conv_forward(features, weight, call, self.epilogue(values))
                return
            rows = tables.gather(self.reverse).table.rows
            if len(terms) == has_bias + 1 and (step := self._norm_step(rows, values, call)):
                values[self.out] = norm_step(features, weight, bias, *step)
                return
            x = convolve(features, weight, bias, call)
        values[self.out] = self.finish(x, terms[has_bias:], values)

    def plan(self, features: Tensor, weight: Tensor) -> Plan:
        self._plan = self._plan or planning.plan_for(features, weight, self.groups)
        return self._plan

    @property
    def scratch_bytes(self) -> int:
        """Of its weight gradient, once it has run."""
        return 0 if self._plan is None else self._plan.kernels[Pass.WEIGHT_GRADIENT].scratch_bytes

    @property
    def has_kernels(self) -> bool:
        return self.map is not None or super().has_kernels


@dataclass(eq=False)
class Pool(Step):
    out: Value
    features: Value
    map: Value
    reverse: bool
    # "sum", "mean" or "max".
    reduction: str
    every_tie: bool = False

    def run(self, values: Values) -> None:
        x, tables, peaks = values[self.features], values[self.map], self.reduction == "max"
        if is_compiling():
            options = (self.every_tie,) if peaks else (self.reverse, self.reduction)
            values[self.out] = (custom_pool.max_pool if peaks else custom_pool.sum_pool)(x, *tables, *options)
        elif peaks:
            values[self.out] = MaxPool(backends.choose(x.device, x.dtype), tables, self.every_tie)(x)
        else:
            values[self.out] = SumPool(
                backends.choose(x.device, x.dtype), tables, self.reverse, self.reduction == "mean"
            )(x)


@dataclass(eq=False)
class Join(Step):
    """The channels of each part in turn."""

    out: Value
    parts: list[Value]

    def run(self, values: Values) -> None:
        values[self.out] = torch.cat([values[part] for part in self.parts], 1)


@dataclass(eq=False)
class Dense(Step):
    out: Value
    features: Value
    coords: Value
    batch_size: Any
    shape: list[Any]

    @property
    def writes(self) -> list[Value]:
        return [self.out, self.out.rows.count]  # type: ignore[union-attr]

    def run(self, values: Values) -> None:
        features, coords, samples, shape = resolved((self.features, self.coords, self.batch_size, self.shape), values)
        dense = (
            custom_grids.dense(features, coords, samples, shape)
            if is_compiling()
            else densified(features, coords, samples, tuple(shape))
        )
        values.update(zip(self.writes, (dense, samples), strict=True))


class StepList:
    """Runs steps in order, and frees each value after its last use unless it is to be kept."""

    def __init__(self, steps: list[Step], keep: Iterable[Value]) -> None:
        self.steps, self._with_last_uses = steps, []
        seen = set(keep)
        for step in reversed(steps):
            last_used = [value for value in dict.fromkeys((*step.reads, *step.writes)) if value not in seen]
            seen.update(last_used)
            self._with_last_uses.append((step, last_used))
        self._with_last_uses.reverse()

    def run(self, values: Values, run: Callable[[Step, Values], None] | None = None) -> Values:
        for step, last_used in self._with_last_uses:
            step.run(values) if run is None else run(step, values)
            for value in last_used:
                values.pop(value, None)
        return values
