"""Launching on Ascend: one program for each core, which takes the kernel's own programs in turn.

A launch there holds at most 65,535 programs, and each one costs scheduling time and workspace.
"""

import functools
import inspect
import linecache
import subprocess
from collections.abc import Callable
from typing import Any, TypeVar

import torch
import triton

from spconv_gs.backends.vendors import target_of

_Result = TypeVar("_Result")
_VECTOR_CORES_PER_CUBE = 2
MOST_RETRIES = 4
_ENTRY = """def {name}({parameters}, programs: tl.int32):
    for program in range(tl.program_id(0), programs, tl.num_programs(0)):
        body(program, {names})
"""


def launch(function: Any, programs: int, arguments: tuple[Any, ...], constants: dict[str, Any]) -> None:
    device = arguments[0].device
    cores = target_of(device).processors * (1 if "PRECISION" in constants else _VECTOR_CORES_PER_CUBE)
    start = _looped(function)[(min(programs, cores),)]
    with torch.get_device_module(device).device(device):
        retrying_crashes(lambda: start(*arguments, **constants, programs=programs))


def retrying_crashes(compiling: Callable[[], _Result]) -> _Result:
    """Triton-Ascend 3.2.0 reads freed memory as it lowers some kernels, and crashes in about one such run of 70.

    Which kernels depends on how many values they compute, and which runs on the compiler's random addresses.
    """
    for _ in range(MOST_RETRIES):
        try:
            return compiling()
        except triton.compiler.errors.MLIRCompilationError as error:
            if not isinstance(error.__context__, subprocess.CalledProcessError) or error.__context__.returncode > 0:
                raise
    return compiling()


@functools.cache
def _looped(function: Any) -> Any:
    """The kernel's source, with its program as an argument. Its helpers must not ask for `tl.program_id` themselves."""
    name, parameters = function.__name__, inspect.signature(function.fn).parameters.values()
    source = function.src.replace("tl.program_id(0)", "program").replace(f"def {name}(", "def body(program, ", 1)
    body = triton.jit(_define("body", name, source, function.__globals__))
    declared = ", ".join(f"{each.name}: tl.{_spelling(each.annotation)}" for each in parameters)
    source = _ENTRY.format(name=name, parameters=declared, names=", ".join(function.arg_names))
    entry = _define(name, name, source, function.__globals__ | {"body": body})
    return triton.jit(entry, do_not_specialize=[*function.do_not_specialize, "programs"])


def _spelling(annotation: Any) -> str:
    return annotation.__name__ if isinstance(annotation, type) else annotation.name.replace("fp", "float")


def _define(name: str, kernel: str, source: str, scope: dict[str, Any]) -> Any:
    """Triton reads a function's source back through `inspect`, which finds it in `linecache`."""
    path, scope = f"<{name} of {kernel} in {scope['__name__']}>", dict(scope)
    linecache.cache[path] = len(source), None, source.splitlines(keepends=True), path
    exec(compile(source, path, "exec"), scope)
    return scope[name]
