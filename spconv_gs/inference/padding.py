"""Which operations give the right rows when padding follows them. Only those can be part of a graph."""

import functools
from typing import Any, Protocol

import torch

from spconv_gs.inference.calls import Call
from spconv_gs.inference.values import Rows, Untraceable, Value, leaves, values_in

# Each sample is reduced by a pass of its own.
MOST_SAMPLES = 32
# One row would pass for a size that broadcasts.
LEAST_ROWS = 2
TOO_FEW_ROWS = f"fewer than {LEAST_ROWS} voxels at a level"

# Beside those that torch tags as pointwise.
_ELEMENTWISE = set(
    """truediv floordiv floor_divide mod rsub and or xor invert lshift rshift to type type_as float double half
    bfloat16 int long bool clone contiguous detach data zeros_like ones_like full_like masked_fill relu relu6
    leaky_relu gelu silu mish elu selu hardtanh hardswish hardsigmoid softplus log_sigmoid""".split()  # noqa: SIM905
)
_RESHAPING = {"view", "reshape", "expand", "new_zeros", "new_ones", "new_full"}
# These keep rows apart if only their first argument has rows.
_ROW_BY_ROW = {"linear", "mm", "matmul", "layer_norm", "rms_norm", "group_norm", "batch_norm", "prelu"}
ROW_REDUCTIONS = {"sum", "mean", "amax", "amin", "max", "min"}
# So do these, unless their `dim` is the rows'. Each has its position and its default.
_ALONG_DIM: dict[str, tuple[int, int | None]] = {
    **dict.fromkeys((*ROW_REDUCTIONS, "softmax", "log_softmax", "argmax", "argmin", "var", "std"), (1, None)),
    **dict.fromkeys(("logsumexp", "select", "narrow", "squeeze", "unsqueeze", "unflatten"), (1, None)),
    **dict.fromkeys(("cat", "concat", "stack", "unbind", "flatten"), (1, 0)),
    **dict.fromkeys(("split", "chunk"), (2, 0)),
    **dict.fromkeys(("norm", "linalg_vector_norm"), (2, None)),
    "normalize": (2, 1),
    "glu": (1, -1),
}
_WITHOUT_ROWS = {
    *_RESHAPING,
    *_ROW_BY_ROW,
    *_ALONG_DIM,
    "getitem",
    "t",
    "T",
    "mT",
    "transpose",
    "permute",
    "addmm",
    "bmm",
}
_MIXES = "it is not known to keep rows apart"


class Assumptions(Protocol):
    def same_rows(self, first: Value, second: Value) -> None: ...

    def fix(self, value: Value, rows_too: bool = False) -> None: ...

    def pinned(self, number: Any) -> Any: ...


def rows_of(value: Value) -> Rows:
    assert value.rows is not None
    return value.rows.first


def classify(call: Call, assume: Assumptions) -> str | None:
    """Why it cannot run on padded rows. If it can, its results get their rows."""
    name = call.name.removesuffix("_")
    if name.startswith("spconv_gs."):
        return _engine(call, name.removeprefix("spconv_gs."), assume)
    tensors = [value for value in call.reads if value.is_tensor]
    of_weights = bool(tensors) and all(value.of_weights for value in tensors)
    if not (of_weights or any(value.paddable for value in tensors)):
        return ""
    reason = _refusal(call, name, tensors) or _by_rows(call, name, tensors, assume)
    if reason is not None:
        return "" if of_weights else reason
    for out in call.outs:
        out.fixed, out.paddable, out.of_weights = True, not of_weights, of_weights
    return None


def _engine(call: Call, name: str, assume: Assumptions) -> str | None:
    first, (out, *_) = call.args[0], call.outs
    if name in ("grid", "generate"):
        if out.shape[0] < LEAST_ROWS:
            raise Untraceable(TOO_FEW_ROWS)
        out.rows = first.rows if name == "grid" else Rows()
        if name == "grid" and first.rows is None:
            return "its coordinates do not come from the arguments"
    elif name in ("conv", "sum_pool", "max_pool"):
        grids = call.args[3:5] if name == "conv" else call.args[1:3]
        reverse = name != "max_pool" and call.args[7 if name == "conv" else 4]
        source, target = grids[::-1] if reverse else grids
        if first.rows is None or not (source.paddable and target.paddable):
            return "its grid does not come from the arguments"
        assume.same_rows(first, source)
        out.rows = target.rows
        for parameter in values_in(call.args[1:3]) if name == "conv" else ():
            assume.fix(parameter, rows_too=True)
    elif name in ("reduce_samples", "spread"):
        call.args = (*call.args[:2], samples := assume.pinned(call.args[2]), *call.args[3:])
        if samples > MOST_SAMPLES or not call.args[1].paddable or (name != "spread" and first.rows is None):
            return f"it has over {MOST_SAMPLES} samples"
        if name == "spread":
            out.rows = call.args[1].rows
        else:
            assume.same_rows(first, call.args[1])
    else:
        return "it needs a read-back"
    assume.fix(first, rows_too=name == "spread")
    out.fixed = out.paddable = True
    return None


def _refusal(call: Call, name: str, tensors: list[Value]) -> str | None:
    if not all(out.is_tensor for out in call.outs):
        return "it needs a read-back"
    if not (name in _WITHOUT_ROWS or _is_elementwise(call, name)) or "out" in call.kwargs:
        return _MIXES
    if len({value.device for value in (*tensors, *call.outs)}) > 1:
        return "it uses another device"
    if name == "getitem" and not all(
        index is ... or type(index) in (int, type(None)) for index in leaves(call.args[1])
    ):
        return "it indexes by a tensor, a list or a size"
    if name == "getitem" and list in map(type, call.args[1] if type(call.args[1]) is tuple else [call.args[1]]):
        return "it indexes by a tensor, a list or a size"
    if call.may_index_by_a_tensor and not _is_elementwise(call, name):
        return "it takes a size or an axis from a tensor"
    if name == "batch_norm" and call.argument(5, "training") and not torch.is_grad_enabled():
        return "it takes the statistics of the batch"
    return None


def _by_rows(call: Call, name: str, tensors: list[Value], assume: Assumptions) -> str | None:
    numbers = [value for value in call.reads if not value.is_tensor]
    eager = [value for value in tensors if not (value.paddable or value.of_weights)]
    with_rows = [value for value in tensors if value.paddable and value.rows is not None]
    if not with_rows:
        return "it computes with a size that varies" if numbers else "" if eager else None
    lead, elementwise = with_rows[0], _is_elementwise(call, name)
    count, axes = lead.shape[0], len(lead.shape)
    if name in _RESHAPING:
        first_size, *_ = *leaves(call.args[1:] or call.kwargs), None
        if first_size != -1 and first_size is not rows_of(lead).count:
            return _MIXES
        numbers = numbers[first_size != -1 :]
    if numbers:
        return "it computes with a size that varies"
    if reduces_rows(call):
        return None if tensors == [lead] and lead.dtype.is_floating_point else "it reduces integers over rows"
    if not all(out.shape[:1] == (count,) for out in call.outs):
        return _MIXES
    if elementwise or name in ("cat", "concat", "stack"):
        axes = len(call.outs[0].shape) - (name == "stack")
        spanning = [value for value in tensors if len(value.shape) == axes and value.shape[0] != 1]
        if not all(value.rows is not None for value in spanning) or not set(with_rows) <= set(spanning):
            return _MIXES
    else:
        spanning = [lead]
        if eager or with_rows != [call.args[0]] or not _keeps_first_axis(call, name, axes):
            return _MIXES
    if not elementwise and name in _ALONG_DIM and 0 in dims_of(call):
        return _MIXES
    for value in spanning:
        assume.same_rows(lead, value)
    for value in eager:
        assume.fix(value, rows_too=value not in spanning)
    for out in call.outs:
        out.rows = lead.rows
    return None


def _keeps_first_axis(call: Call, name: str, axes: int) -> bool:
    if name == "getitem":
        first, *others = call.args[1] if type(call.args[1]) is tuple else [call.args[1]]
        return first == slice(None) or (first is ... and sum(index is not None for index in others) < axes)
    if name in ("layer_norm", "rms_norm"):
        return len(leaves(call.argument(1, "normalized_shape"))) < axes
    if name in ("expand", "matmul"):  # These put new axes in front.
        return len(call.outs[0].shape) <= axes and (axes > 1 or name == "expand")
    return name in _RESHAPING or name in _ALONG_DIM or (name in _ROW_BY_ROW and axes > 1)


def _is_elementwise(call: Call, name: str) -> bool:
    if name in ("max", "min", "where"):
        return len(values_in((call.args, call.kwargs))) > 1 or (len(call.args) == 3 and name == "where")
    return name in _ELEMENTWISE or _is_pointwise(name)


@functools.cache
def _is_pointwise(name: str) -> bool:
    operator = getattr(torch.ops.aten, name, None) if name.isidentifier() else None
    overloads = [getattr(operator, overload) for overload in getattr(operator, "overloads", list)()]
    tags = {tag for overload in overloads for tag in overload.tags}
    return torch.Tag.pointwise in tags and torch.Tag.nondeterministic_seeded not in tags


def dims_of(call: Call) -> list[int]:
    """The axes of its first tensor that an operation works along."""
    position, default = _ALONG_DIM[call.name.removesuffix("_")]
    axes = len(call.reads[0].shape) + (call.name in ("stack", "unsqueeze"))
    dims = call.argument(position, "dim", call.kwargs.get("axis", call.kwargs.get("start_dim", default)))
    return (
        list(range(axes)) if dims is None or type(dims) is bool else [dim % axes for dim in leaves(dims) or range(axes)]
    )


def reduces_rows(call: Call) -> bool:
    if call.name not in ROW_REDUCTIONS or len(reads := call.reads) > 1 or not reads[0].paddable:
        return False
    return reads[0].rows is not None and 0 in dims_of(call)
