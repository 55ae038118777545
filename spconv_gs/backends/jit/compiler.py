"""From a kernel's source to its cubin, in this process or in a worker's. A worker has no time to import torch."""

import ast
import contextlib
import functools
import hashlib
import importlib
import io
import marshal
import os
import pickle
import sys
import traceback
from types import FunctionType, ModuleType
from typing import Any, NamedTuple

import triton
import triton.language as tl
from triton.backends.compiler import GPUTarget

from spconv_gs.backends.jit import releases

_TENSOR_MEMORY_COLUMNS = 512


class Source(NamedTuple):
    function: Any
    # Of the arguments that a launch gives, as Triton writes them.
    types: dict[str, str]
    constants: dict[str, Any]
    options: dict[str, int]
    architecture: str

    def compiled(self) -> Any:
        """Triton's own result, with every stage. Its JIT entry would give the same for aligned pointers."""
        source = releases.source_of(self.function, self.types, self.constants)
        target = GPUTarget("cuda", int(self.architecture.removeprefix("sm_")), 32)
        return triton.compile(source, target, self.options | {"debug": releases.is_debugging()})

    def pickled(self) -> bytes:
        _Pickler(stream := io.BytesIO()).dump(self)
        return stream.getvalue()


def code_of(compiled: Any) -> tuple[bytes, str, int, int]:
    """The cubin, the kernel's name, its threads and its shared memory."""
    facts = compiled.metadata
    if releases.scratch_of(compiled):
        raise RuntimeError(f"the kernel {facts.name} needs scratch memory, which the launcher does not give")
    if (getattr(facts, "tmem_size", None) or 0) > _TENSOR_MEMORY_COLUMNS:  # Triton has compiled it to a trap.
        raise RuntimeError(f"the kernel {facts.name} needs {facts.tmem_size} columns of Blackwell's tensor memory")
    return compiled.asm["cubin"], facts.name, 32 * facts.num_warps, facts.shared


def key_of(kernel: Any) -> str:
    """Of its source, its helpers' and the constants that they name.

    Triton's own key depends on which kernel it hashed first, and may lack a helper's constants.
    """
    return _key_of(kernel.fn, kernel.src)


@functools.cache
def _key_of(function: FunctionType, source: str) -> str:
    parts = [source]
    for name, value in sorted(_globals_named(function, source).items()):
        if isinstance(value, tl.constexpr):
            parts.append(f"{name}={value.value!r}")
        elif isinstance(value, triton.JITFunction):
            parts.append(f"{name}={key_of(value)}")
    return hashlib.sha256(repr(parts).encode()).hexdigest()


def _globals_named(function: FunctionType, source: str) -> dict[str, Any]:
    named = {node.id for node in ast.walk(ast.parse(source)) if isinstance(node, ast.Name)}
    names = (named - set(function.__code__.co_varnames) | {"__name__"}) & function.__globals__.keys()
    return {name: function.__globals__[name] for name in names}


def serve() -> None:
    """A worker's life. It answers each source with its code, or with the text of an error, until its input ends."""
    answers = os.fdopen(os.dup(1), "wb")
    os.dup2(2, 1)  # Triton and its tools print.
    releases.skip_hash_of_triton()
    with contextlib.suppress(EOFError):
        while True:
            source, os.environ["TRITON_CACHE_DIR"] = pickle.load(sys.stdin.buffer)
            try:
                pickle.dump(code_of(pickle.loads(source).compiled()), answers)
            except Exception:
                pickle.dump(traceback.format_exc(), answers)
            answers.flush()


class _Pickler(pickle.Pickler):
    """It takes our kernels by value, with the globals that they name, as their modules import torch."""

    def reducer_override(self, value: Any) -> Any:
        if isinstance(value, ModuleType):
            return importlib.import_module, (value.__name__,)
        if isinstance(value, tl.constexpr):
            return tl.constexpr, (value.value,)
        if not isinstance(value, triton.JITFunction):
            return NotImplemented
        function = value.fn
        if function.__module__.startswith("triton."):
            return getattr, (sys.modules[function.__module__], function.__name__)
        code, scope = function.__code__, _globals_named(function, value.src)
        return _kernel_from, (marshal.dumps(code), scope, function.__defaults__, function.__annotations__, value.src)


def _kernel_from(code: bytes, scope: dict[str, Any], defaults: Any, annotations: dict[str, Any], text: str) -> Any:
    function = FunctionType(marshal.loads(code), scope, argdefs=defaults)
    function.__annotations__ = annotations
    if (kernel := triton.JITFunction(function)).src != text:  # Triton reads it from the file.
        raise RuntimeError(f"the source of {function.__name__} has changed since it was imported")
    return kernel
