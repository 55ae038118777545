"""What differs between the releases of Triton, from 3.0 on."""

import os
from typing import Any

import triton
from packaging.version import Version
from triton.runtime import cache as tritons_cache

RELEASE = Version(triton.__version__).release[:2]
# Before 3.4, its settings are variables of the environment alone.
_knobs: Any = getattr(triton, "knobs", None)


def is_interpreted() -> bool:
    return _knobs.runtime.interpret if _knobs else os.environ.get("TRITON_INTERPRET") == "1"


def is_debugging() -> bool:
    return _knobs.runtime.debug if _knobs else os.environ.get("TRITON_DEBUG") == "1"


def cache_folder() -> str:
    if _knobs:
        return _knobs.cache.dir
    return os.environ.get("TRITON_CACHE_DIR", "").strip() or str(tritons_cache.default_cache_dir())


def offer_cache_manager(manager: type) -> None:
    """One that the user chose stays."""
    if _knobs:
        _knobs.cache.manager_class = _knobs.cache.manager_class or manager
    elif vars(tritons_cache)["__cache_cls"] is tritons_cache.FileCacheManager:
        vars(tritons_cache)["__cache_cls"] = manager


def skip_hash_of_triton() -> None:
    """For a process whose cache is a scratch folder. Hashing Triton's library takes as long as a kernel to compile."""
    for module in (tritons_cache, triton.compiler.compiler):
        if hasattr(module, "triton_key"):
            module.triton_key = str


def source_of(function: Any, types: dict[str, str], constants: dict[str, Any]) -> Any:
    """What `triton.compile` takes, for arguments of these types. Every pointer is aligned to 16 bytes."""
    compiler, names = triton.compiler, function.arg_names
    aligned = [names.index(name) for name, kind in types.items() if kind.startswith("*")]
    if RELEASE >= (3, 3):
        signature = {name: types.get(name, "constexpr") for name in names}
        return compiler.ASTSource(function, signature, constants, {(at,): [["tt.divisibility", 16]] for at in aligned})
    if RELEASE == (3, 2):
        attributes = triton.backends.compiler.AttrsDescriptor.from_hints(dict.fromkeys(aligned, 16))
    else:
        attributes = compiler.AttrsDescriptor(set(aligned))
    return compiler.ASTSource(function, types, constants, attributes)


def scratch_of(compiled: Any) -> int:
    """The bytes that a launch would have to bring."""
    return sum(getattr(compiled.metadata, f"{kind}_scratch_size", 0) for kind in ("global", "profile"))
