"""Finds the sparse backbones of a running program, and optimizes them in place."""

import functools
import sys
import weakref
from typing import Any

from torch import nn

from spconv_gs._torch import IS_REPLICA, running_modules
from spconv_gs.compat.spconv.pytorch.conv import SparseConvolution
from spconv_gs.compat.spconv.pytorch.core import SparseConvTensor
from spconv_gs.compiling import is_compiling
from spconv_gs.inference.runner import Runner, add_runner, has_several_layers, is_wrapper


def optimize_backbones() -> None:
    """From its second call on. A backbone is the module that makes the sparse tensor which its layers get."""
    plain, seen, left = SparseConvolution.forward, weakref.WeakSet[nn.Module](), set[str]()

    @functools.wraps(plain)
    def forward(self: SparseConvolution, *args: Any, **kwargs: Any) -> Any:
        # A replica lasts for one call.
        if not is_compiling() and self not in seen and IS_REPLICA not in vars(self):
            seen.add(self)
            if (backbone := _backbone_around(self)) is not None:
                seen.update(backbone.modules())
                name = type(backbone).__name__
                if has_several_layers(backbone):
                    add_runner(backbone)
                    print(f"spconv_gs: optimizing {name} in place", file=sys.stderr)
                elif name not in left:
                    left.add(name)
                    print(f"spconv_gs: leaving {name} as it is: one layer gains nothing from a graph", file=sys.stderr)
        return plain(self, *args, **kwargs)

    SparseConvolution.forward = forward  # type: ignore[method-assign]


def _backbone_around(layer: nn.Module) -> nn.Module | None:
    """None if the layer is called alone or is optimized already."""
    callers = [(module, arguments) for module, arguments in running_modules() if module is not layer]
    if any(isinstance(module.forward, Runner) and layer in module.modules() for module, _ in callers):
        return None
    found = None
    for module, arguments in callers:
        if layer not in module.modules() or is_wrapper(module):
            break
        found = module
        if not any(isinstance(argument, SparseConvTensor) for argument in arguments):
            break
    return found
