"""Finds the operations that give the right real rows when padding follows them. Only those can be captured."""

from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.fx import Node

from kernel_maps.geometry import Geometry
from spconv_gs import backends
from spconv_gs.backends.gpu_maps.map_history import MOST_HALVINGS, halving
from spconv_gs.custom_ops.cache import decode
from spconv_gs.inference.fusion import FusedConv
from spconv_gs.inference.nodes import arguments_of, expression_of, has_tag, is_repeatable, name_of, value_of
from spconv_gs.inference.program import Program

# Each sample is reduced by a pass of its own.
MOST_SAMPLES = 32
# The level that stands for the rows of the arguments.
GIVEN = 0

# These keep rows apart whenever the number of rows stays in front and every other size is fixed.
_ROW_BY_ROW = set(
    """alias clone contiguous detach to _to_copy type_as dropout getitem view reshape _unsafe_view flatten unflatten
    squeeze unsqueeze expand zeros_like ones_like full_like new_zeros new_ones new_full where masked_fill prelu gelu
    silu mish elu leaky_relu relu6 hardtanh hardswish hardsigmoid softplus log_sigmoid floor_divide""".split()  # noqa: SIM905
)
# So do these, if only their first argument has rows.
_FIRST_HAS_ROWS = set(
    "linear mm matmul layer_norm native_layer_norm rms_norm group_norm _native_batch_norm_legit_no_training".split()  # noqa: SIM905
)
ROW_REDUCTIONS = {"sum", "mean", "amax", "amin", "max", "min"}
# So do these, unless their `dim` is the rows'.
_ALONG_DIM = ROW_REDUCTIONS | set(
    """cat concat stack slice select split split_with_sizes chunk unbind softmax _softmax log_softmax _log_softmax
    argmax argmin var std linalg_vector_norm logsumexp glu""".split()  # noqa: SIM905
)
_WITHOUT_ROWS = _ROW_BY_ROW | _FIRST_HAS_ROWS | _ALONG_DIM | {"t", "transpose", "permute", "addmm", "bmm"}
_WINDOWS = {"fused_conv", "spconv_gs.sum_pool", "spconv_gs.max_pool"}


class Level(NamedTuple):
    """A `grid` or `generate` operation. Halvings of a grid are built with it, and numbered right after it."""

    node: Node
    # The level of its input.
    source: int
    geometry: Geometry | None
    halvings: int = 0


class Partition:
    def __init__(self, program: Program, by_row: list[bool], device: torch.device) -> None:
        self.levels: dict[int, Level] = {}
        self.level_of: dict[Node, int] = {}
        # For a tensor with rows, and for a number of rows: the level that counts them.
        self.rows_of = {node: GIVEN for node, place in program.tensors.items() if by_row[place]}
        self.counts: dict[Node, int] = {} if program.rows is None else {program.rows: GIVEN}
        self.captured: list[Node] = []
        # Numbers that follow from the grid's shape.
        self.on_host: list[Node] = []
        self.late: list[Node] = []
        # Why each operation is late, unless that is for one of its inputs.
        self.reasons: dict[Node, str] = {}
        self._device, self._constants = device, program.constants
        self._numbers = set(program.sizes)
        late: set[Node] = set()
        for node in program.operations:
            if late.isdisjoint(node.all_input_nodes) and self._place(node):
                continue
            late.add(node)
            self.late.append(node)
        # What is read once the captured part has run.
        self.wanted = {used for node in self.late for used in node.all_input_nodes}
        self.wanted.update(node for node in program.outputs if isinstance(node, Node))

    def _place(self, node: Node) -> bool:
        name, inputs = name_of(node), node.all_input_nodes
        if name == "sym_size" and node.args[0] in self.rows_of and node.args[1] == 0:
            self.counts[node] = self.rows_of[inputs[0]]
            return True
        if not _tensors(value_of(node)) and all(each in self._numbers or each in self.counts for each in inputs):
            if name.startswith("_assert") or not self._numbers.issuperset(inputs):
                return False
            self._numbers.add(node)
            self.on_host.append(node)
            return True
        reason = (
            self._engine_refusal(node) if name.startswith("spconv_gs.") or name in _WINDOWS else self._refusal(node)
        )
        if reason is None:
            self.captured.append(node)
        else:
            self.reasons[node] = reason
        return reason is None

    def _engine_refusal(self, node: Node) -> str | None:
        name = name_of(node).removeprefix("spconv_gs.")
        first: Any = node.args[0]
        if name == "grid":
            if first not in self.rows_of or any(each in self.counts for each in node.all_input_nodes):
                return "its coordinates or its bounds do not follow the cloud's rows"
            self._add_level(node, self.rows_of[first], None)
            self.rows_of[node] = self.rows_of[first]
            return None
        if name not in ("generate", "fused_conv", "sum_pool", "max_pool", "reduce_samples", "spread"):
            return "its weight varies" if name == "conv" else "it needs a read-back"
        dtype = arguments_of(node)["dtype"] if name == "generate" else value_of(node).dtype
        if (backend := backends.choose(self._device, dtype).name) not in backends.ON_TRITON:
            return f"it runs on the {backend} back end"
        if name == "generate":
            if first not in self.level_of:
                return "its grid is not the cloud's"
            if node not in self.level_of:
                self._add_level(node, self.level_of[first], decode(tuple(arguments_of(node)["geometry"])))
            self.rows_of[node] = self.level_of[node]
            return None
        grids: Any = node.args[1:2] if name in ("reduce_samples", "spread") else node.args[1:3]
        if not all(grid in self.level_of for grid in grids):
            return "its grid is not the cloud's"
        if name in ("reduce_samples", "spread"):
            if not isinstance(samples := node.args[2], int) or samples > MOST_SAMPLES:
                return f"it needs a fixed batch of at most {MOST_SAMPLES} samples"
            wanted, result = (None, grids[0]) if name == "spread" else (grids[0], None)
        else:
            wanted, result = grids[:: -1 if is_reversed(node) else 1]
        residual: Any = node.args[3] if name == "fused_conv" else None
        if self.rows_of.get(first) != self.rows_of.get(wanted) or (  # type: ignore[arg-type]
            residual is not None and self.rows_of.get(residual) != self.rows_of[result]  # type: ignore[index]
        ):
            return "it joins the rows of different grids"
        if result is not None:
            self.rows_of[node] = self.rows_of[result]
        return None

    def _add_level(self, node: Node, source: int, geometry: Geometry | None) -> None:
        chain = [node]
        while geometry is None and len(chain) <= MOST_HALVINGS and (half := _halving_of(chain[-1])):
            chain.append(half)
        first = GIVEN + 1 + len(self.levels)
        self.levels[first] = Level(node, source, geometry, len(chain) - 1)
        for number, each in enumerate(chain, first):
            self.level_of[each] = number
            if number > first:
                self.levels[number] = Level(each, number - 1, decode(tuple(arguments_of(each)["geometry"])))

    def _refusal(self, node: Node) -> str | None:
        name, results = name_of(node), _tensors(value_of(node))
        inputs = [each for each in node.all_input_nodes if each not in self._constants]
        stored = [self._constants[each] for each in node.all_input_nodes if each in self._constants]
        elementwise = has_tag(node, torch.Tag.pointwise)
        if not results or not is_repeatable(node) or not (elementwise or name in _WITHOUT_ROWS):
            return "it is not known to keep rows apart"
        if any(each.device != self._device for each in results + [t for t in _tensors(stored) if t.ndim]):
            return "it uses another device"
        sizing = name in ("view", "reshape", "_unsafe_view", "expand") or name.startswith("new_")
        if any(each in self._numbers or (each in self.counts and not sizing) for each in inputs):
            return "it computes with a size that varies"
        levels = {level for each in inputs if (level := self.rows_of.get(each, self.counts.get(each))) is not None}
        if not levels:
            return None
        if len(levels) > 1:
            return "it joins the rows of different grids"
        if reduces_rows(node) and node.args[0] in self.rows_of:
            return None if value_of(inputs[0]).is_floating_point() else "it reduces integers over rows"
        with_rows = [each for each in inputs if each in self.rows_of]
        if name == "_native_batch_norm_legit_no_training":
            results = results[:1]
        rows = _tensors(value_of(with_rows[0]))[0].shape[0] if with_rows else value_of(inputs[-1])
        if not all(_has_rows(result, rows) for result in results) or _mixes_rows(node, with_rows):
            return "it is not known to keep rows apart"
        self.rows_of[node] = levels.pop()
        return None


def is_reversed(node: Node) -> bool:
    """Whether a convolution or pool runs its map from the outputs to the inputs."""
    return node.target.reverse if isinstance(node.target, FusedConv) else bool(arguments_of(node).get("reverse"))


def dims_of(node: Node) -> list[int]:
    """The dimensions of its first tensor that an operation works along."""
    first: Any = node.args[0]
    ndim = value_of(first if isinstance(first, Node) else first[0]).ndim + (name_of(node) == "stack")
    dims = arguments_of(node).get("dim")
    return [dim % ndim for dim in ([dims] if isinstance(dims, int) else dims or range(ndim))]


def reduces_rows(node: Node) -> bool:
    return name_of(node) in ROW_REDUCTIONS and "other" not in arguments_of(node) and 0 in dims_of(node)


def _mixes_rows(node: Node, with_rows: list[Node]) -> bool:
    name = name_of(node)
    if has_tag(node, torch.Tag.pointwise) or name in _ROW_BY_ROW:
        return False
    if name == "slice" and dims_of(node) == [0]:
        given = arguments_of(node)
        return bool(given["start"]) or given["step"] != 1 or (given["end"] is not None and given["end"] < 2**62)
    if name in _ALONG_DIM:
        return 0 in dims_of(node)
    return name not in _FIRST_HAS_ROWS or with_rows != [node.args[0]] or node.args[0] in node.args[1:]


def _has_rows(tensor: Tensor, rows: Any) -> bool:
    sizes = list(map(expression_of, tensor.shape))
    fixed = [isinstance(size, int) for size in sizes]
    return sizes[:1] == [expression_of(rows)] and not fixed[0] and all(fixed[1:])


def _halving_of(grid: Node) -> Node | None:
    for user in grid.users:
        if name_of(user) == "spconv_gs.generate":
            given = arguments_of(user)
            geometry = decode(tuple(given["geometry"]))
            half = halving(len(geometry.size))
            if geometry._replace(floor=False) == half or (geometry.reach == half and given["shape"] is None):
                return user
    return None


def _tensors(value: Any) -> list[Tensor]:
    return [each for each in (value if isinstance(value, list | tuple) else [value]) if isinstance(each, Tensor)]
