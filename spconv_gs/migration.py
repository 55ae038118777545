"""Opens pickles from before `stored_classes.py`, which name our classes and hooks by their paths.

An unpickler imports this package before it looks such a name up, so those that are gone are put back where they were.
"""

import sys
from types import ModuleType
from typing import Any

from torch import Tensor, nn

from spconv_gs.compat.spconv.pytorch.windowed import WindowedModule
from spconv_gs.grid import Grid, Origin
from spconv_gs.inference import Optimized


def _dropped_hook(*_: Any) -> None:
    """Holds the place of a hook of `load_state_dict` until its module is whole."""


def _grid(coords: Tensor, shape: Any, batch_size: int | None, origin: Origin | None) -> Grid:
    return Grid.from_coords(coords, shape, batch_size, *[origin] if origin else [])


_NAMES = {
    "spconv_gs.inference": {"_forget_traces": _dropped_hook},
    "spconv_gs.compat.pytorch.windowed": {"_default_voxel_count": _dropped_hook},
}


def _drop_hooks_on_loading(cls: type[nn.Module]) -> None:
    set_state = cls.__setstate__

    def __setstate__(self: nn.Module, state: dict[str, Any]) -> None:
        set_state(self, state)
        for module in (self, *self.children()):
            # A child is still empty if it leads back here.
            for name in vars(module).keys() & {"_load_state_dict_pre_hooks", "_load_state_dict_post_hooks"}:
                for key, hook in list(getattr(module, name).items()):
                    if getattr(hook, "hook", hook) is _dropped_hook:
                        del getattr(module, name)[key]

    cls.__setstate__ = __setstate__  # type: ignore[method-assign]


def install() -> None:
    for path, names in _NAMES.items():
        module = sys.modules.setdefault(path, ModuleType(path))
        for name, value in names.items():
            vars(module).setdefault(name, value)
    Grid.of = _grid  # type: ignore[attr-defined]
    _drop_hooks_on_loading(Optimized)
    _drop_hooks_on_loading(WindowedModule)
