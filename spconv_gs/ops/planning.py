"""From a layer's operands to a back end's plan. On one scan the host is the bottleneck, so plans are cached."""

import functools
import math

import torch
from torch import Tensor

from spconv_gs import backends
from spconv_gs.backends.base import Plan, Problem


def allows_tf32() -> bool:
    matmul = torch.backends.cuda.matmul
    # Once the newer setting has been used, torch refuses to answer through the older one.
    setting = getattr(matmul, "fp32_precision", None)
    return matmul.allow_tf32 if setting is None else setting == "tf32"


@functools.cache
def plan(request: str, device: torch.device, dtype: torch.dtype, weight: torch.Size, groups: int, tf32: bool) -> Plan:
    problem = Problem(device, dtype, math.prod(weight[1:-1]), groups, weight[-1], weight[0] // groups, tf32)
    return backends.resolve(request, device, dtype).plan(problem)


def plan_for(features: Tensor, weight: Tensor, groups: int) -> Plan:
    tf32 = features.dtype is torch.float32 and allows_tf32()
    return plan(backends.requested(), features.device, features.dtype, weight.shape, groups, tf32)
