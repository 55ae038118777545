"""Making the drop-ins answer to their libraries' names."""

import importlib
import importlib.util
import os
import sys
from importlib.machinery import ModuleSpec
from pathlib import Path
from types import ModuleType
from typing import Any

from spconv_gs.compat.missing import module_error, submodules

DROP_INS = {
    "spconv": "spconv_gs.compat.spconv",
    "MinkowskiEngine": "spconv_gs.compat.minkowski",
    "flex_gemm": "spconv_gs.compat.flex_gemm",
}
# Tells the processes that a program starts that it runs with --optimize.
OPTIMIZES = "SPCONV_GS_OPTIMIZES"
_STAND_INS = Path(__file__).parent / "standins"


def install(*names: str) -> None:
    """Answer imports of these libraries from now on, in this process and in the Python processes that it starts.

    A name given replaces an installed package. The default is spconv, and those of the others that are not installed.
    """
    for name in names:
        if not isinstance(name, str) or name not in DROP_INS:
            raise ValueError(f"there is no drop-in named {name!r}: install() takes {', '.join(map(repr, DROP_INS))}")
    names = names or tuple(name for name in DROP_INS if name == "spconv" or not is_installed(name))
    for name in names:
        if (loaded := sys.modules.get(name)) is not None and not _is_ours(source := getattr(loaded, "__file__", None)):
            raise RuntimeError(f"{name} is already imported, from {source}: call install() before anything imports it")
    _FINDER.names.update(names)
    sys.meta_path[:] = [_FINDER, *(finder for finder in sys.meta_path if finder is not _FINDER)]
    for name in names:
        _put_on_path(_STAND_INS / name)
        if DROP_INS[name] in sys.modules:
            _load(name)
    if "spconv" in names and not is_installed("cumm"):
        _put_on_path(_STAND_INS / "cumm")


def is_installed(name: str) -> bool:
    """Whether an import would find the library itself. A mere folder of that name, such as a clone, is none."""
    if (loaded := sys.modules.get(name)) is not None:
        return not _is_ours(getattr(loaded, "__file__", None))
    spec = importlib.util.find_spec(name)
    return spec is not None and spec.origin is not None and not _is_ours(spec.origin)


def replace_stand_in(name: str) -> None:
    install(name)
    _load(name)


def alias_submodules(package: ModuleType, alias: str) -> None:
    """The modules themselves, or an import by the other name would make second copies of their classes."""
    sys.modules.update({f"{alias}.{name}": module for name, module in submodules(package).items()})


def _load(name: str) -> None:
    package = sys.modules[name] = importlib.import_module(DROP_INS[name])
    alias_submodules(package, name)
    sys.modules.update(vars(package).get("TOP_LEVEL_ALIASES", {}))
    if os.environ.get(OPTIMIZES):
        package.adapters.optimize_backbones()


class _Finder:
    """Imports a drop-in only when the program does, and explains a module that it lacks."""

    def __init__(self) -> None:
        self.names: set[str] = set()

    def find_spec(self, name: str, path: Any = None, target: Any = None) -> ModuleSpec | None:
        library = name.partition(".")[0]
        if library not in self.names:
            return None
        if name == library:
            return ModuleSpec(name, self, origin=__file__)  # type: ignore[arg-type]
        # `importlib.util.find_spec` only asks, and takes None for an answer.
        if sys._getframe(2).f_globals is vars(importlib.util):
            return None
        raise module_error(name, DROP_INS[library])

    def create_module(self, spec: ModuleSpec) -> None:
        return None

    def exec_module(self, module: ModuleType) -> None:
        _load(module.__name__)


_FINDER = _Finder()


def _is_ours(source: str | None) -> bool:
    return source is not None and _STAND_INS.parent in Path(source).parents


def _put_on_path(folder: Path) -> None:
    # A spawned worker takes `sys.path`, and a subprocess the variable.
    if str(folder) not in sys.path:
        sys.path.insert(0, str(folder))
    inherited = [entry for entry in os.environ.get("PYTHONPATH", "").split(os.pathsep) if entry]
    if str(folder) not in inherited:
        os.environ["PYTHONPATH"] = os.pathsep.join([str(folder), *inherited])
