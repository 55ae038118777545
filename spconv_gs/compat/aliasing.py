"""Making a package answer to another name."""

import importlib.util
import os
import sys
from pathlib import Path
from types import ModuleType

from spconv_gs.compat import spconv

# Tells the processes that a program starts that it runs with --optimize.
OPTIMIZES = "SPCONV_GS_OPTIMIZES"
_STAND_INS = Path(spconv.__file__).parent / "standins"


def install() -> None:
    """Answer `import spconv` from now on, in this process and in the Python processes that it starts."""
    loaded = sys.modules.get("spconv")
    source = Path(getattr(loaded, "__file__", None) or "")
    if loaded is not None and _STAND_INS.parent not in source.parents:
        raise RuntimeError(f"spconv is already imported, from {source}: call install() before anything imports it")
    sys.modules["spconv"] = spconv
    alias_submodules(spconv, "spconv")
    _put_on_path(_STAND_INS / "spconv_name")
    if importlib.util.find_spec("cumm") is None:
        _put_on_path(_STAND_INS / "cumm_name")


def alias_submodules(package: ModuleType, alias: str) -> None:
    """The modules themselves, or an import by the other name would make second copies of their classes."""
    for name, module in list(sys.modules.items()):
        if name.startswith(f"{package.__name__}."):
            sys.modules[alias + name.removeprefix(package.__name__)] = module


def _put_on_path(folder: Path) -> None:
    if str(folder) not in sys.path:
        sys.path.insert(0, str(folder))
    inherited = [entry for entry in os.environ.get("PYTHONPATH", "").split(os.pathsep) if entry]
    if str(folder) not in inherited:
        os.environ["PYTHONPATH"] = os.pathsep.join([str(folder), *inherited])
