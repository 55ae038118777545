"""From a layer's operands to a back end's plan. On one scan the host is the bottleneck, so plans are cached."""

import math
from collections.abc import Hashable

import torch
from torch import Tensor

from spconv_gs import backends
from spconv_gs._torch import fp32_setting
from spconv_gs.backends.base import Plan, Precision, Problem

# Callers file a plan under whatever they can look up most cheaply, so one plan has several keys.
cache: dict[Hashable, Plan] = {}
# spconv's `constants.SPCONV_ALLOW_TF32`.
tf32_requested = False


def fp32_precision() -> Precision:
    """How fp32 is multiplied, as torch's switches and spconv's say. Where they disagree, accuracy wins."""
    if fp32_setting is None:
        convolutions, products = torch.backends.cudnn.allow_tf32, torch.backends.cuda.matmul.allow_tf32
    else:
        convolutions, products = fp32_setting("cuda", "conv") == "tf32", fp32_setting("cuda", "matmul") == "tf32"
    if not convolutions:
        return "bf16x6"
    return "tf32" if products or tf32_requested else "bf16x3"


def plan(problem: Problem) -> Plan:
    """On the back end that is requested now. Each choice is logged once."""
    key = backends.requested(), problem
    if key not in cache:
        if problem.output_dtype is not problem.input_dtype:
            raise ValueError(f"every back end gives outputs of its inputs' dtype, so none can run {problem}")
        cache[key] = Plan(backends.choose(problem.device, problem.input_dtype), problem)
        backends.logger.info("%s", cache[key])
    return cache[key]


def plan_for(features: Tensor, weight: Tensor, groups: int = 1) -> Plan:
    """For a weight [out, *kernel, in / groups], and features in the dtype to compute in."""
    device, dtype, size = features.device, features.dtype, weight.shape
    precision = fp32_precision() if dtype is torch.float32 else "ieee"
    key = backends.requested(), precision, device, dtype, size, weight.dtype, groups
    found = cache.get(key)
    if found is None:
        sizes = (math.prod(size[1:-1]), groups, size[-1], size[0] // groups)
        found = cache[key] = plan(Problem(device, dtype, weight.dtype, dtype, *sizes, precision))
    return found
