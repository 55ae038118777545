"""From a Triton kernel to an NVIDIA binary, by way of our cache. It needs no GPU, no driver and no C compiler."""

import functools
import hashlib
import inspect
import json
import os
import tempfile
import warnings
from pathlib import Path
from typing import Any, NamedTuple

import torch
import triton
from triton._C import libtriton

from spconv_gs.backends.jit import cache, expected, triton_cache
from spconv_gs.backends.jit.compiler import Source, code_of, key_of
from spconv_gs.backends.jit.worker import Worker
from spconv_gs.backends.launcher import ABSENT, Binary

# Part of each file's name, so that another layout of the files never reads these.
_FORMAT = 1
_CODES = {"i32": "i", "i64": "q", "fp32": "f", "constexpr": ABSENT}
# They change the code, beside those that Triton lists.
_VARIABLES = (
    "PTXAS_OPTIONS",
    "TRITON_DEBUG",
    "TRITON_DEFAULT_FP_FUSION",
    "TRITON_OVERRIDE_ARCH",
    "TRITON_PTXAS_BLACKWELL_PATH",
    "TRITON_PTXAS_PATH",
)
_found: dict[str, Binary] = {}
_unusable: set[Path] = set()


class Variant(NamedTuple):
    """All that selects a kernel's code."""

    function: Any
    dtypes: tuple[torch.dtype | None, ...]
    constants: dict[str, Any]
    options: dict[str, int]
    architecture: str

    def binary(self) -> Binary:
        if not _is_compiled(name := self._file_name()):
            self.expect()
            expected.compile_all()
        return self._fetched(name)

    def expect(self) -> None:
        """Have it compiled along with the next kernel that a launch waits for."""
        if not _is_compiled(name := self._file_name()):
            seconds = 0.3 + self.constants.get("BM", 0) * self.constants.get("BN", 0) / 128**2
            expected.add(name, expected.Job(functools.partial(self._fetched, name), seconds))

    def compiled(self) -> Any:
        """Triton's own result, with every stage."""
        return self._as_source().compiled()

    def described(self, compiled: Any) -> Binary:
        return Binary(*code_of(compiled), self._arguments())

    def _as_source(self) -> Source:
        types = self._types()
        given = {name: kind for name, kind in types.items() if kind != "constexpr"}
        absent = {name: None for name in types if name not in given}
        return Source(self.function, given, absent | self.constants, self.options, self.architecture)

    def _arguments(self) -> str:
        return "".join("P" if kind.startswith("*") else _CODES[kind] for kind in self._types().values())

    def _types(self) -> dict[str, str]:
        """Of a launch's arguments, as Triton writes them. An absent pointer is a constant."""
        declared = inspect.signature(self.function.fn).parameters.values()
        parameters = [each for each in declared if each.annotation is not triton.language.constexpr]
        pointers = [f"*{_element(dtype)}" if dtype else "constexpr" for dtype in self.dtypes]
        numbers = [_spelling(each.annotation) for each in parameters[len(pointers) :]]
        return {each.name: kind for each, kind in zip(parameters, pointers + numbers, strict=True)}

    def _file_name(self) -> str:
        """Triton's own key would hash its whole library, and run ptxas. Its release and size tell builds apart."""
        compiler = triton.__version__, os.path.getsize(libtriton.__file__)
        settings = sorted(libtriton.get_cache_invalidating_env_vars().items()), [*map(os.environ.get, _VARIABLES)]
        digest = hashlib.sha256(repr((_FORMAT, key_of(self.function), self[1:], compiler, settings)).encode())
        return f"{self.function.__name__}-{self.architecture}-{digest.hexdigest()[:20]}.cubin"

    def _fetched(self, name: str, worker: Worker | None = None) -> Binary:
        if name not in _found:
            write = functools.partial(self._write, worker)
            try:
                cache.prepare(cache.cache_folder())
                _found[name] = _read(cache.made_once(_path_of(name), write, 0o755))
            except OSError as error:
                with tempfile.TemporaryDirectory() as folder:
                    write(path := Path(folder, name))
                    _found[name] = _read(path)
                _warn_once(cache.cache_folder(), error)
        return _found[name]

    def _write(self, worker: Worker | None, path: Path) -> None:
        """The cubin, which NVIDIA's tools still read, and then its description as one line of JSON."""
        if worker is None:
            with triton_cache.guarded(path.parent):
                binary = self.described(self.compiled())
        else:
            code: tuple[bytes, str, int, int] = worker.compile(self._as_source().pickled(), path.parent)
            binary = Binary(*code, self._arguments())
        description = binary._asdict()
        path.write_bytes(description.pop("cubin") + b"\n" + json.dumps(description).encode())


def _element(dtype: torch.dtype) -> str:
    return _spelling(getattr(triton.language, str(dtype).removeprefix("torch.")))


def _spelling(kind: Any) -> str:
    return str(kind).replace("int", "i").replace("ui", "u")


def _read(path: Path) -> Binary:
    cubin, _, description = path.read_bytes().rpartition(b"\n")
    return Binary(cubin, **json.loads(description))


def _path_of(name: str) -> Path:
    return cache.cache_folder() / "kernels" / name


def _is_compiled(name: str) -> bool:
    return name in _found or os.path.exists(_path_of(name))


def _warn_once(folder: Path, error: OSError) -> None:
    if folder not in _unusable:
        _unusable.add(folder)
        remedy = f"name another cache in {cache.VARIABLE}"
        warnings.warn(f"spconv_gs compiles its kernels in every process ({error}): {remedy}", stacklevel=2)
