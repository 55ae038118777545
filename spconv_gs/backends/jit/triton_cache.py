"""Holds Triton's cache to the rules of our own, for our kernels alone. Triton loads whatever it finds there."""

import contextlib
import functools
import json
import warnings
from collections.abc import Iterator
from contextvars import ContextVar
from pathlib import Path
from typing import Any

from triton.runtime.cache import FileCacheManager

from spconv_gs.backends.jit import cache, releases

_folder: ContextVar[Path | None] = ContextVar("folder", default=None)


@contextlib.contextmanager
def guarded(scratch: Path | None = None) -> Iterator[None]:
    """Around whatever may compile or load, on the thread that does. A cache manager that the user chose stays.

    A `scratch` folder takes the cache's place, for a result that is kept elsewhere.
    """
    releases.offer_cache_manager(_Manager)
    token = _folder.set(scratch or _folder_for(releases.cache_folder()))
    try:
        yield
    finally:
        _folder.reset(token)


@functools.cache
def _folder_for(tritons: str) -> Path:
    try:
        cache.prepare(Path(tritons), 0o755)
        return Path(tritons)
    except cache.UnsafeFolder as refusal:
        cache.prepare(ours := cache.cache_folder())
        cache.prepare(ours / "triton", 0o755)
        warnings.warn(f"spconv_gs keeps its Triton kernels in {ours / 'triton'}, because {refusal}", stacklevel=2)
        return ours / "triton"


class _Manager(FileCacheManager):
    """Outside `guarded`, it is Triton's own."""

    def __init__(self, key: str, override: bool = False, dump: bool = False) -> None:
        root = None if override or dump else _folder.get()
        self._guards = root is not None
        if root is not None:
            folder = root / key
            folder.mkdir(0o755, parents=True, exist_ok=True)
            self.key, self.cache_dir, self.lock_path = key, str(folder), str(folder / "lock")
        else:
            super().__init__(key, override, dump)

    def has_file(self, filename: str) -> bool:
        return cache.is_intact(Path(self.cache_dir, filename)) if self._guards else super().has_file(filename)

    def get_group(self, filename: str) -> dict[str, str] | None:
        group = super().get_group(filename)
        if not self._guards or group is None:
            return group
        # Triton leaves out the members that have gone, and then fails for want of them.
        members = json.loads(Path(self.cache_dir, f"__grp__{filename}").read_bytes())["child_paths"].values()
        return group if all(cache.is_intact(Path(member)) for member in members) else None

    def put(self, data: Any, filename: str, binary: bool = True) -> str:
        path = super().put(data, filename, binary)
        if self._guards:
            cache.seal(Path(path))
        return path
