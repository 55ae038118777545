"""Calls with a constant operand. The engine leaves them to torch, and an export makes steps of them."""

from typing import Any

import torch

from spconv_gs.inference.affine import Affine
from spconv_gs.inference.calls import Call
from spconv_gs.inference.values import Value, Values, resolved


def gives_constant(call: Call, varying: list[Value]) -> bool:
    """Whether it takes only the dtype and the device from what varies."""
    return call.name in ("new_tensor", "new_zeros", "new_ones", "new_full") and varying == [call.args[0]]


def term_of(call: Call, features: Value, values: Values) -> Affine | None:
    """For arithmetic with a constant for each channel, however that was worked out."""
    name = call.name.removesuffix("_")
    if name not in ("add", "sub", "mul", "div", "truediv") or len(call.args) != 2 or call.kwargs:
        return None
    left, right = call.args[::-1] if call.function.__name__.startswith("__r") else call.args
    constant = torch.as_tensor(resolved(right if left is features else left, values), dtype=torch.float64)
    if set(constant.shape[:-1]) - {1} or features.shape != call.outs[0].shape:
        return None
    if name in ("add", "mul"):
        return Affine(bias=constant) if name == "add" else Affine(weight=constant)
    if name == "sub":
        return Affine(bias=-constant) if left is features else Affine(weight=-1, bias=constant)
    return Affine(weight=1 / constant) if left is features else None


def weight_of(call: Call, varying: list[Value], values: Values) -> Any:
    """For a `Linear` that is written as a product of matrices."""
    if call.name not in ("mm", "matmul") or len(call.args) != 2 or call.kwargs or varying != [call.args[0]]:
        return None
    return values[call.args[1]].T
