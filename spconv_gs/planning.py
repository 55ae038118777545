"""From a layer's operands to a back end's plan. On one scan the host is the bottleneck, so plans are cached."""

import functools
import math

import torch
from torch import Tensor

from spconv_gs import backends
from spconv_gs.autograd.precision import fp32_precision
from spconv_gs.backends.base import Plan, Precision, Problem


@functools.cache
def plan(
    request: str, device: torch.device, dtype: torch.dtype, weight: torch.Size, groups: int, precision: Precision
) -> Plan:
    problem = Problem(device, dtype, math.prod(weight[1:-1]), groups, weight[-1], weight[0] // groups, precision)
    return backends.resolve(request, device, dtype).plan(problem)


def plan_for(features: Tensor, weight: Tensor, groups: int) -> Plan:
    precision = fp32_precision() if features.dtype is torch.float32 else "ieee"
    return plan(backends.requested(), features.device, features.dtype, weight.shape, groups, precision)
