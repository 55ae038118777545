"""Registers an operator, and lets eager calls past it."""

import functools
from collections.abc import Callable
from typing import Any, TypeVar, cast

import torch

from spconv_gs._torch import has_tangents, spare_import_of_dynamo
from spconv_gs.compiling import is_compiling

_Eager = TypeVar("_Eager", bound=Callable[..., Any])


def operator(function: Callable[..., Any]) -> Any:
    @functools.wraps(function)
    def without_tangents(*arguments: Any) -> Any:
        # Torch takes no formula for an operator's tangent, and drops it without a word.
        if has_tangents():
            raise RuntimeError("a compiled or exported sparse model has no forward-mode gradients: use the eager model")
        return function(*arguments)

    # The cache and the read-backs live on the host, which a compiler's own CUDA graphs would skip.
    unsafe = getattr(torch.Tag, "cudagraph_unsafe", None)
    options: dict[str, Any] = {} if unsafe is None else {"tags": (unsafe,)}
    made = torch.library.custom_op(f"spconv_gs::{function.__name__}", without_tangents, mutates_args=(), **options)
    spare_import_of_dynamo(made, without_tangents)
    return made


def eager_or_traced(eager: _Eager, traced: Any) -> _Eager:
    """For an operation that has the same arguments either way."""

    def choose(*arguments: Any) -> Any:
        return traced(*arguments) if is_compiling() else eager(*arguments)

    return cast(_Eager, choose)
