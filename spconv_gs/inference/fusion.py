"""Rewrites a program so that each convolution finishes the elementwise work that follows it."""

import operator
from collections import Counter
from typing import Any

import torch
from torch import Tensor
from torch.fx import Node

from kernel_maps.map_tables import MapTables
from kernel_maps.segments import accumulator_dtype
from spconv_gs.autograd.conv import conv_forward
from spconv_gs.backends.base import Activation, Epilogue
from spconv_gs.custom_ops.cache import map_between
from spconv_gs.custom_ops.grids import LEAST_ROWS
from spconv_gs.inference.nodes import arguments_of, expression_of, is_repeatable, name_of, sizes_of, value_of
from spconv_gs.inference.program import Program, call_target, substituted
from spconv_gs.planning import plan_for

_COPIES = {"alias", "clone", "contiguous", "detach", "to", "_to_copy", "type_as"}


class FusedConv:
    """A convolution with its constants and its epilogue bound."""

    __name__ = "fused_conv"

    def __init__(self, weight: Tensor, route: dict[str, Any], epilogue: Epilogue) -> None:
        self.weight, self.epilogue = weight, epilogue
        self.geometry, self.groups, self.reverse = route["geometry"], route["groups"], route["reverse"]

    def __call__(self, features: Tensor, inputs: Tensor, outputs: Tensor, residual: Tensor | None) -> Tensor:
        rows = (inputs if self.reverse else outputs).shape[0]
        if residual is not None and residual.shape[0] != rows:
            raise ValueError(f"a residual of {residual.shape[0]} rows is added to {rows}")
        return self.over(map_between(inputs, outputs, self.geometry, features.dtype), features, residual)

    def over(self, tables: MapTables, features: Tensor, residual: Tensor | None) -> Tensor:
        route = (plan_for(features, self.weight, self.groups), tables, self.reverse, False)
        return conv_forward(features, self.weight, route, self.epilogue._replace(residual=residual))


def fuse(program: Program) -> Counter[str]:
    """Returns how many convolutions there are, and how many steps of each kind were folded away."""
    _drop_settled_checks(program)
    _fold_constants(program)
    counts: Counter[str] = Counter()
    for node in program.operations:
        if name_of(node) == "linear":
            _fold_into_linear(program, node, counts)
    for node in program.operations:
        if name_of(node) == "spconv_gs.conv":
            _fold_into_conv(program, node, counts)
    for node in reversed(program.operations):
        # A grid that nothing uses still checks its coordinates.
        if not node.users and not name_of(node).startswith("_assert") and name_of(node) != "spconv_gs.grid":
            program.graph.erase_node(node)
    for node in [node for node in program.constants if not node.users]:
        del program.constants[node]
        node.op = "placeholder"
    return counts


def _drop_settled_checks(program: Program) -> None:
    """Those of dtypes, and of the bounds that the operators keep themselves."""
    for node in program.operations:
        name = name_of(node)
        if name == "_assert_scalar":
            test: Any = node.args[0]
            settled = isinstance(test, Node) and test.target is operator.ge and _is_own_bound(*test.args)
        else:
            settled = name == "_assert_tensor_metadata" or name.startswith("sym_constrain_range")
        if settled:
            program.graph.erase_node(node)


def _is_own_bound(size: Any, least: Any) -> bool:
    if not (isinstance(size, Node) and isinstance(least, int) and least <= LEAST_ROWS):
        return False
    source: Any = size.args[0] if name_of(size) == "sym_size" else size
    return name_of(source) in ("spconv_gs.given_size", "spconv_gs.generate", "spconv_gs.select")


def _fold_constants(program: Program) -> None:
    returned = {node for node in program.outputs if isinstance(node, Node)}
    for node in program.operations:
        if node not in returned and is_repeatable(node) and all(n in program.constants for n in node.all_input_nodes):
            program.constants[node] = call_target(node, *substituted((node.args, node.kwargs), program.constants))
            node.args, node.kwargs = (), {}


class _Chain:
    """Follows a value through operations that are its only use, keeping their effect as `value * scale + bias`."""

    def __init__(self, program: Program, start: Node, bias: Tensor | None) -> None:
        self._constants, self.last = program.constants, start
        self._channels, self._dtype = sizes_of(start)[-1], accumulator_dtype(value_of(start).dtype)
        self.scale: Tensor | None = None
        self.bias = None if bias is None else bias.to(self._dtype)

    def _next(self) -> tuple[Node, Node] | None:
        """The operation that alone reads the value, and its result, which is of the same size and dtype."""
        while len(self.last.users) == 1:
            step = result = next(iter(self.last.users))
            if name_of(step) == "_native_batch_norm_legit_no_training" and len(step.users) == 1:
                result = next(iter(step.users))
            if step.op != "call_function" or not _alike(result, self.last):
                break
            if name_of(step) not in _COPIES and not (name_of(step) == "dropout" and not arguments_of(step)["train"]):
                return step, result
            if step.args[0] is not self.last:
                break
            self.last = result
        return None

    def take_affine(self) -> bool:
        found = self._next()
        terms = found and self._affine_terms(found[0])
        if not found or not terms:
            return False
        scale, bias = terms
        if scale is not None:
            self.scale = scale if self.scale is None else self.scale * scale
            self.bias = None if self.bias is None else self.bias * scale
        if bias is not None:
            self.bias = bias if self.bias is None else self.bias + bias
        self.last = found[1]
        return True

    def _affine_terms(self, step: Node) -> tuple[Tensor | None, Tensor | None] | None:
        name = name_of(step)
        if any(node is not self.last and node not in self._constants for node in step.all_input_nodes):
            return None
        if name == "_native_batch_norm_legit_no_training":
            weight, bias, mean, variance = (self._per_channel(term) for term in step.args[1:5])
            assert mean is not None and variance is not None
            scale = (variance + arguments_of(step)["eps"]).rsqrt() * (1 if weight is None else weight)
            return scale, (0 if bias is None else bias) - mean * scale
        if name in ("add", "mul") and not step.kwargs and len(step.args) == 2:
            term = self._per_channel(step.args[step.args[0] is self.last])
            if term is not None:
                return (term, None) if name == "mul" else (None, term)
        return None

    def _per_channel(self, term: Any) -> Tensor | None:
        value = self._constants.get(term) if isinstance(term, Node) else term
        if value is None or (isinstance(value, Tensor) and value.shape[:-1].numel() != 1):
            return None
        values = torch.as_tensor(value, dtype=self._dtype, device=value_of(self.last).device)
        return values.reshape(-1).expand(self._channels).clone()

    def take_residual(self) -> Node | None:
        found = self._next()
        if not found or name_of(step := found[0]) != "add" or step.kwargs or len(step.args) != 2:
            return None
        other = step.args[step.args[0] is self.last]
        if not isinstance(other, Node) or other is self.last or not _alike(other, self.last):
            return None
        self.last = step
        return other

    def take_activation(self) -> Activation | None:
        found = self._next()
        if not found or (name := name_of(step := found[0])) not in ("relu", "leaky_relu", "gelu", "silu"):
            return None
        options = arguments_of(step)
        if options.get("approximate", "none") != "none":
            return None
        self.last = step
        return Activation(name, float(options.get("negative_slope", 0)))  # type: ignore[arg-type]


def _alike(first: Node, second: Node) -> bool:
    a, b = value_of(first), value_of(second)
    if not isinstance(a, Tensor) or (a.dtype, a.device) != (b.dtype, b.device):
        return False
    return list(map(expression_of, a.shape)) == list(map(expression_of, b.shape))


def _parameters(program: Program, node: Node) -> tuple[Tensor, Tensor | None] | None:
    given = arguments_of(node)
    if given["weight"] in program.constants and (given["bias"] is None or given["bias"] in program.constants):
        return program.constants[given["weight"]], program.constants.get(given["bias"])
    return None


def _replace(program: Program, first: Node, last: Node, target: Any, args: tuple[Any, ...]) -> None:
    with program.graph.inserting_after(last):
        node = program.graph.call_function(target, args)
    node.meta = first.meta | {"val": value_of(last)}
    last.replace_all_uses_with(node)
    # At once, so that no other chain takes these operations too.
    dead = [last]
    for each in dead:
        if not each.users and each is not first:
            dead += [source for source in each.all_input_nodes if source > first]
            program.graph.erase_node(each)
    program.graph.erase_node(first)


def _fold_into_linear(program: Program, node: Node, counts: Counter[str]) -> None:
    parameters = _parameters(program, node)
    if parameters is None or len(sizes_of(node)) != 2:
        return
    weight, bias = parameters
    chain, folded = _Chain(program, node, bias), 0
    while chain.take_affine():
        folded += 1
    weight = weight if chain.scale is None else (weight * chain.scale[:, None]).to(weight.dtype)
    terms = [weight] if chain.bias is None else [weight, chain.bias.to(weight.dtype)]
    # In half precision a large scale can overflow the weight, though not the result.
    if folded and all(term.isfinite().all() for term in terms):
        with program.graph.inserting_before(node):
            holders = [program.graph.placeholder("folded") for _ in terms]
        program.constants.update(zip(holders, terms, strict=True))
        _replace(program, node, chain.last, node.target, (node.args[0], *holders))
        counts["norms"] += folded


def _fold_into_conv(program: Program, node: Node, counts: Counter[str]) -> None:
    parameters, route = _parameters(program, node), arguments_of(node)
    if parameters is None:
        return
    chain = _Chain(program, node, parameters[1])
    while chain.take_affine():
        counts["norms"] += 1
    residual, activation = chain.take_residual(), chain.take_activation()
    counts.update(convolutions=1, residuals=int(residual is not None), activations=int(activation is not None))
    weight = parameters[0].detach().to(value_of(node).dtype).contiguous()
    fused = FusedConv(weight, route, Epilogue(chain.scale, chain.bias, None, activation))
    _replace(program, node, chain.last, fused, (route["features"], route["inputs"], route["outputs"], residual))
