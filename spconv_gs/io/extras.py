"""Libraries that are imported on demand, and their errors."""

import contextlib
import importlib
from collections.abc import Iterator
from typing import Any

_PACKAGES = dict(bs4="beautifulsoup4", lzf="python-neo-lzf")
_PACKAGES |= dict.fromkeys(("laspy", "lazrs", "pyproj"), "laspy lazrs pyproj")
_ENCODINGS = ("utf-8", "cp1252", "latin-1")


def load(module: str, purpose: str) -> Any:
    try:
        return importlib.import_module(module)
    except (ImportError, OSError) as error:
        remedy = f"fails to import: {error}"
        if isinstance(error, ModuleNotFoundError) and error.name == module:
            remedy = f"is not installed. Run: pip install {_PACKAGES.get(module, module)}"
        elif module == "open3d" and ".so" in str(error):
            remedy += ". On Debian or Ubuntu, run: apt install libusb-1.0-0 libgl1 libegl1 libgomp1"
        raise ImportError(f"{purpose} needs {module}, which {remedy}") from error


@contextlib.contextmanager
def explained(cause: object, *kinds: type[Exception]) -> Iterator[None]:
    """Raises a ValueError, or an error of `kinds`, again as a ValueError that starts with `cause`."""
    kinds += (ValueError,)
    try:
        yield
    except kinds as error:
        raise ValueError(f"{cause}: {error}") from error


def decode(content: bytes, encoding: str | None = None) -> str:
    """Without an `encoding`: what a byte-order mark says, UTF-8, or else Western European."""
    if encoding or not content:
        return content.decode(encoding or "utf-8").removeprefix("\N{BYTE ORDER MARK}")
    return str(load("bs4", "Reading text").UnicodeDammit(content, user_encodings=_ENCODINGS).unicode_markup)
