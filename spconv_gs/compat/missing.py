"""The error for a name of another library that its drop-in does not provide."""

import difflib
import functools
import opcode
import sys
from collections.abc import Iterator, Mapping
from types import ModuleType
from typing import Any, NoReturn

# By a drop-in's package: its library's name, and advice for the names that it is known to lack.
_LIBRARIES: dict[str, tuple[str, Mapping[str, str]]] = {}


class Missing:
    """An attribute that the library's class has and the drop-in's lacks."""

    def __init__(self, advice: str) -> None:
        self._advice = advice

    def __set_name__(self, owner: type, name: str) -> None:
        self._name = name

    def __get__(self, instance: object, owner: type) -> Any:
        if instance is None:  # Tools read every attribute of a class.
            return self
        raise AttributeError(f"spconv_gs does not provide {owner.__name__}.{self._name}. {self._advice}")


def explain_missing_names(package: str, library: str, advice: Mapping[str, str]) -> None:
    """For the package and its modules so far. `advice` goes by the last part of a name, and replaces the nearest."""
    _LIBRARIES[package] = library, advice
    for path, module in _modules(package).items():
        if module.__name__.startswith(package):
            vars(module).setdefault("__getattr__", functools.partial(_refuse, package, path, module.__name__))


def module_error(name: str, package: str) -> ModuleNotFoundError:
    return ModuleNotFoundError(_message(package, name, of_module=True), name=name)


def submodules(package: ModuleType) -> dict[str, ModuleType]:
    """By the names that the library gives them, after its own."""
    prefix, loaded = f"{package.__name__}.", list(sys.modules.items())
    own = {name.removeprefix(prefix): module for name, module in loaded if name.startswith(prefix)}
    aliases = vars(package).get("MODULE_ALIASES", {})
    # Errors call a module by its first name here. That is an alias only where the library has no file of our name.
    renamed = {
        name: module for name, module in aliases.items() if module.__name__.split(".")[-1] not in name.split(".")
    }
    return renamed | own | aliases


def _modules(package: str) -> dict[str, ModuleType]:
    library, top = _LIBRARIES[package][0], sys.modules[package]
    return {library: top} | {f"{library}.{name}": module for name, module in submodules(top).items()}


def _refuse(package: str, path: str, own_path: str, name: str) -> NoReturn:
    # Tools probe every module for the first kind of name. The second is still being imported.
    if name.startswith("__") or f"{own_path}.{name}" in sys.modules:
        raise AttributeError(f"module {path!r} has no attribute {name!r}")
    message, caller = _message(package, f"{path}.{name}"), sys._getframe(1)
    # `from x import y` would put its own text in the place of an AttributeError's.
    if caller.f_code.co_code[caller.f_lasti] == opcode.opmap["IMPORT_FROM"]:
        raise ImportError(message, name=path)
    raise AttributeError(message, name=name)


@functools.lru_cache(256)
def _message(package: str, missing: str, of_module: bool = False) -> str:
    path, _, name = missing.rpartition(".")
    if (advice := _LIBRARIES[package][1].get(name)) is None:
        modules = _modules(package)
        # Of equal names, the one in the same module, and then the shortest way to it.
        paths = sorted(modules, key=lambda each: (each == path, -len(each)))
        names = paths if of_module else (f"{each}.{own}" for each in paths for own in _offered(modules[each], package))
        by_last_part = {each.rpartition(".")[2].lower(): each for each in names}
        (nearest,) = difflib.get_close_matches(name.lower(), by_last_part, 1, 0)
        advice = f"The nearest is {by_last_part[nearest]}"
    return f"spconv_gs does not provide {missing}. {advice}"


def _offered(module: ModuleType, package: str) -> Iterator[str]:
    """Its public names, without those that it imports from outside the drop-in."""
    for name, value in list(vars(module).items()):
        home = value.__name__ if isinstance(value, ModuleType) else getattr(value, "__module__", package)
        listed = vars(module).get("__all__")
        if name in listed if listed else not name.startswith("_") and str(home).startswith(package):
            yield name
