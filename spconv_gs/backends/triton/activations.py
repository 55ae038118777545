"""Activations and their derivatives, in fp32. Each keeps a NaN."""

from typing import Any

import triton
import triton.language as tl

from spconv_gs.backends.base import Activation

_ROOT_OF_HALF = tl.constexpr(0.5**0.5)
_NORMAL_PEAK = tl.constexpr(0.3989422804014327)


def constants_of(activation: Activation | None) -> dict[str, Any]:
    name, slope = activation or ("none", 0.0)
    return {"ACTIVATION": name, "SLOPE": slope}


@triton.jit
def activate(x: tl.tensor, ACTIVATION: tl.constexpr, SLOPE: tl.constexpr) -> tl.tensor:
    if ACTIVATION == "relu":
        x = tl.where(x < 0, 0.0, x)
    elif ACTIVATION == "leaky_relu":
        x = tl.where(x < 0, x * SLOPE, x)
    elif ACTIVATION == "gelu":
        x *= 0.5 + 0.5 * tl.erf(x * _ROOT_OF_HALF)
    elif ACTIVATION == "silu":
        x /= 1 + tl.exp(-x)
    return x


@triton.jit
def pull_back(gradient: tl.tensor, x: tl.tensor, ACTIVATION: tl.constexpr, SLOPE: tl.constexpr) -> tl.tensor:
    """The gradient before the activation of `x`, from the one after it."""
    if ACTIVATION == "relu":
        gradient = tl.where(x <= 0, 0.0, gradient)
    elif ACTIVATION == "leaky_relu":
        gradient = tl.where(x > 0, gradient, gradient * SLOPE)
    elif ACTIVATION == "gelu":
        gradient *= 0.5 + 0.5 * tl.erf(x * _ROOT_OF_HALF) + x * _NORMAL_PEAK * tl.exp(-0.5 * x * x)
    elif ACTIVATION == "silu":
        gate = 1 / (1 + tl.exp(-x))
        gradient *= gate * (1 + x * (1 - gate))
    return gradient
