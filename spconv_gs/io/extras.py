"""The optional libraries, imported on demand."""

import importlib
import re
from typing import Any

_LAS = "laspy lazrs pyproj"


def load(module: str, purpose: str) -> Any:
    try:
        return importlib.import_module(module)
    except (ImportError, OSError) as error:
        if isinstance(error, ModuleNotFoundError) and error.name == module:
            remedy = f"which is not installed. Run: pip install {_LAS if module in _LAS.split() else module}"
        elif module == "open3d" and re.search(r"lib\S+\.so", str(error)):
            remedy = (
                f"which lacks a system library ({error}). "
                "On Debian or Ubuntu, run: apt install libusb-1.0-0 libgl1 libegl1 libgomp1"
            )
        else:
            remedy = f"which fails to import: {error}"
        raise ImportError(f"{purpose} needs {module}, {remedy}") from error
