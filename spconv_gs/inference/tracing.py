"""Records a module with torch.export, with row counts unknown, so that the trace holds for every cloud."""

import contextlib
import copy
import itertools
import operator
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.export import ExportedProgram
from torch.export.graph_signature import InputKind, OutputKind
from torch.utils import _pytree

from spconv_gs.compat.pytorch.core import SparseConvTensor
from spconv_gs.custom_ops.grids import LEAST_ROWS
from spconv_gs.inference.call import Call, Untraceable, is_sparse
from spconv_gs.inference.program import Program, Values
from spconv_gs.inference.quiet import quietly
from spconv_gs.inference.results import INPUT_KEYS, Recipe
from spconv_gs.tensor import SparseTensor

_ROWS = -1
_MODULE_INTERNALS = set(vars(nn.Module())) - {"training", "_buffers"}


@torch.library.custom_op("spconv_gs::given_size", mutates_args=())
def given_size(anchor: Tensor, axis: int) -> int:
    raise NotImplementedError("it marks an input of a trace, and never runs")


@given_size.register_fake
def _(anchor: Tensor, axis: int) -> Any:
    return torch.library.get_ctx().new_dynamic_size(min=LEAST_ROWS if axis == _ROWS else 1)


@torch.library.custom_op("spconv_gs::given_tensor", mutates_args=())
def given_tensor(anchor: Tensor, place: int, size: list[int], dtype: torch.dtype) -> Tensor:
    raise NotImplementedError("it marks an input of a trace, and never runs")


@given_tensor.register_fake
def _(anchor: Tensor, place: int, size: list[int], dtype: torch.dtype) -> Tensor:
    return anchor.new_empty(size, dtype=dtype)


class Pins(NamedTuple):
    """What a trace takes as constant, besides the call's key."""

    shape: bool = False
    batch_size: bool = False

    def of(self, call: Call) -> tuple[Any, ...]:
        grid: Any = call.grid
        return self.shape and grid.shape, self.batch_size and grid.batch_size


def trace(module: nn.Module, forward: Callable[[nn.Module], Any], call: Call, pins: Pins) -> Program:
    """`forward` gives a module's own forward method."""
    for name, part in module.named_modules():
        if name and (part._forward_hooks or part._forward_pre_hooks):
            raise Untraceable(f"{name} has a forward hook")
    # A trace leaves fake tensors wherever the code stores one, so it runs on a twin.
    shared = {id(tensor): tensor for tensor in itertools.chain(module.parameters(), module.buffers())}
    try:
        traced = _Traced(copy.deepcopy(module, shared), forward, call, pins)
        with _without_cudnn(), quietly():
            anchor = torch.zeros(1, device=call.device)
            exported = torch.export.export(traced, (anchor,), strict=False).run_decompositions({})
    except Untraceable:
        raise
    except Exception as error:  # The user's code and the tracer can each fail in any way.
        cause = str(error).strip().partition("\n")[0][:200]
        raise Untraceable(f"it cannot be traced ({type(error).__name__}: {cause})") from error
    return _program_of(exported, traced.recipes.pop())


@contextlib.contextmanager
def _without_cudnn() -> Iterator[None]:
    # Whether cuDNN takes a batch norm depends on the number of rows.
    enabled, torch.backends.cudnn.enabled = torch.backends.cudnn.enabled, False
    try:
        yield
    finally:
        torch.backends.cudnn.enabled = enabled


class _Traced(nn.Module):
    def __init__(self, module: nn.Module, forward: Callable[[nn.Module], Any], call: Call, pins: Pins) -> None:
        super().__init__()
        self.module = module
        recipes: list[Recipe] = []
        # Behind a closure, as torch.export inspects and restores attributes.
        self._context = lambda: (forward, call, pins, recipes)

    @property
    def recipes(self) -> list[Recipe]:
        return self._context()[3]

    def forward(self, anchor: Tensor) -> list[Any]:
        forward, call, pins, recipes = self._context()
        leaves = _unknown_arguments(anchor, call, pins)
        arguments = args, kwargs = _pytree.tree_unflatten(leaves, call.structure)
        grid = next((leaf._native()._grid for leaf in leaves if is_sparse(leaf)), None)
        given, held = _State(arguments), _State(_attributes(self.module))
        result = forward(self.module)(*args, **kwargs)
        if _State(arguments) != given:
            raise Untraceable("it changes its arguments")
        if _State(_attributes(self.module)) != held:
            raise Untraceable("it changes its own attributes")
        recipes.append(Recipe(result, grid))
        outputs, recipes[-1].outputs = recipes[-1].outputs, []
        return outputs


def _unknown_arguments(anchor: Tensor, call: Call, pins: Pins) -> list[Any]:
    rows = given_size(anchor, _ROWS)
    tensors = (
        given_tensor(anchor, place, [rows, *tensor.shape[1:]] if by_row else list(tensor.shape), tensor.dtype)
        for place, (tensor, by_row) in enumerate(zip(call.tensors, call.by_row, strict=True))
    )
    grid, leaves = call.grid, []
    coords, first = None if grid is None else next(tensors), None
    for leaf in call.leaves:
        if not is_sparse(leaf):
            leaves.append(next(tensors) if isinstance(leaf, Tensor) else leaf)
        elif first is not None:
            leaves.append(first._with_features(next(tensors)))
        else:
            assert grid is not None
            free = grid.shape is not None and not pins.shape
            shape = [given_size(anchor, axis) for axis in range(grid.ndim)] if free else grid.shape
            first = type(leaf)(
                next(tensors), coords, shape, grid.batch_size if pins.batch_size else grid.given_batch_size
            )
            if isinstance(first, SparseConvTensor):
                first.indice_dict[INPUT_KEYS] = None  # type: ignore[assignment]
            leaves.append(first)
    return leaves


def _attributes(module: nn.Module) -> list[dict[str, Any]]:
    return [
        {name: value for name, value in vars(part).items() if name not in _MODULE_INTERNALS}
        for part in module.modules()
    ]


class _State:
    """Nested values, compared by identity, and tensors also by their edits."""

    def __init__(self, tree: Any) -> None:
        leaves, self._structure = _pytree.tree_flatten(tree, is_sparse)
        self._objects: list[Any] = []
        for leaf in leaves:
            if isinstance(leaf, SparseConvTensor):
                self._objects += [leaf.features, leaf.indices, *leaf.spatial_shape, *leaf._added_attributes()]
            else:
                self._objects.append(leaf.features if isinstance(leaf, SparseTensor) else leaf)
        self._edits = [each._version for each in self._objects if isinstance(each, Tensor) and not each.is_inference()]

    def __eq__(self, other: Any) -> bool:
        alike = (self._structure, self._edits, len(self._objects)) == (
            other._structure,
            other._edits,
            len(other._objects),
        )
        return alike and all(map(operator.is_, self._objects, other._objects))


def _program_of(exported: ExportedProgram, recipe: Recipe) -> Program:
    graph, signature = exported.graph, exported.graph_signature
    for spec in signature.output_specs:
        if spec.kind != OutputKind.USER_OUTPUT:
            raise Untraceable(f"it changes {str(spec.target).removeprefix('module.')}")
    stored = exported.state_dict | exported.constants
    targets = {spec.arg.name: spec.target for spec in signature.input_specs if spec.kind != InputKind.USER_INPUT}
    constants: Values = {}
    tensors, sizes, rows = {}, {}, None
    for node in graph.nodes:
        if node.op == "placeholder" and node.name in targets:
            constants[node] = stored[targets[node.name]]
        elif node.op == "get_attr":
            constants[node] = operator.attrgetter(node.target)(exported.graph_module)
        elif node.target is torch.ops.spconv_gs.given_tensor.default:
            tensors[node] = node.args[1]
        elif node.target is torch.ops.spconv_gs.given_size.default and node.args[1] == _ROWS:
            rows = node
        elif node.target is torch.ops.spconv_gs.given_size.default:
            sizes[node] = node.args[1]
    return Program(graph, constants, tensors, rows, sizes, recipe)
