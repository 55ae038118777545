"""Finds the sparse backbones of a running program, and optimizes them in place."""

import functools
import sys
import weakref
from collections.abc import Callable, Iterable
from typing import Any

from torch import nn

from spconv_gs._torch import IS_REPLICA, running_modules
from spconv_gs.compiling import is_compiling
from spconv_gs.inference.runner import Runner, add_runner, has_several_layers, is_wrapper


class BackboneFinder:
    """A backbone is the module that makes the sparse tensor which its layers get. Its second call is optimized."""

    def __init__(self, is_sparse: Callable[[Any], bool]) -> None:
        self._is_sparse = is_sparse
        self._seen, self._left = weakref.WeakSet[nn.Module](), set[str]()

    def notice(self, layer: nn.Module) -> None:
        """`layer` is running."""
        # A replica lasts for one call.
        if layer in self._seen or IS_REPLICA in vars(layer):
            return
        self._seen.add(layer)
        if (backbone := self._backbone_around(layer)) is not None:
            self._seen.update(backbone.modules())
            name = type(backbone).__name__
            if has_several_layers(backbone):
                add_runner(backbone)
                print(f"spconv_gs: optimizing {name} in place", file=sys.stderr)
            elif name not in self._left:
                self._left.add(name)
                print(f"spconv_gs: leaving {name} as it is: one layer gains nothing from a graph", file=sys.stderr)

    def _backbone_around(self, layer: nn.Module) -> nn.Module | None:
        """None if the layer is called alone or is optimized already."""
        callers = [(module, arguments) for module, arguments in running_modules() if module is not layer]
        if any(isinstance(module.forward, Runner) and layer in module.modules() for module, _ in callers):
            return None
        found = None
        for module, arguments in callers:
            if layer not in module.modules() or is_wrapper(module):
                break
            found = module
            if not any(map(self._is_sparse, arguments)):
                break
        return found


def watch_layers(layers: Iterable[type[nn.Module]], tensors: tuple[type, ...]) -> None:
    """Optimize the backbones in which these classes' `forward` runs, on these types of sparse tensor."""
    finder = BackboneFinder(lambda argument: isinstance(argument, tensors))
    for layer in layers:
        if not hasattr(layer.forward, "finder"):
            layer.forward = _watched(layer.forward, finder)


def _watched(plain: Callable[..., Any], finder: BackboneFinder) -> Callable[..., Any]:
    @functools.wraps(plain)
    def forward(self: nn.Module, *args: Any, **kwargs: Any) -> Any:
        if not is_compiling():
            finder.notice(self)
        return plain(self, *args, **kwargs)

    vars(forward)["finder"] = finder
    return forward
