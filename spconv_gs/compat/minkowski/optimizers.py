"""Resuming from an optimizer's state that was stored beside contiguous kernels.

Torch's fused steps take a parameter and its state to have the same strides. On a CPU they do not check, and are wrong.
"""

import weakref
from typing import Any

import torch
from torch import Tensor
from torch.optim import Optimizer

from spconv_gs.compiling import is_compiling

# The state that each optimizer had at its latest step. `load_state_dict` puts another dict in its place.
_states: weakref.WeakKeyDictionary[Optimizer, Any] = weakref.WeakKeyDictionary()


def match_strides(optimizer: Optimizer, *_: Any) -> None:
    """A hook before each step. It changes no value."""
    if is_compiling() or _states.get(optimizer) is optimizer.state:
        return
    _states[optimizer] = optimizer.state
    for parameter, state in optimizer.state.items():
        if _is_kernel(parameter) and isinstance(state, dict):
            for name, held in state.items():
                if type(held) is Tensor and held.shape == parameter.shape and held.is_contiguous():
                    state[name] = torch.empty_like(parameter, dtype=held.dtype, device=held.device).copy_(held)


def _is_kernel(parameter: Any) -> bool:
    if type(parameter) is not torch.nn.Parameter or parameter.ndim not in (2, 3) or parameter.layout != torch.strided:
        return False
    return parameter.movedim(-1, 0).is_contiguous() and not parameter.is_contiguous()
