"""Stands in for a module's forward method, and sends each call to a program or to the module's own code."""

import contextlib
import functools
import threading
import weakref
from collections import Counter
from collections.abc import Callable, Hashable, Iterator
from contextvars import ContextVar
from typing import Any

import torch
from torch import nn
from torch.compiler import is_compiling

from spconv_gs._torch import transformed
from spconv_gs.custom_ops.grids import LEAST_ROWS
from spconv_gs.inference.call import Call, Untraceable
from spconv_gs.inference.executor import Executor
from spconv_gs.inference.nodes import name_of
from spconv_gs.inference.tracing import Pins, trace

MOST_TRACES = 8

_all_eager = ContextVar("spconv_gs_all_eager", default=False)


class Runner:
    def __init__(self, module: nn.Module, own_forward: Callable[..., Any] | None) -> None:
        """`own_forward` is one that the module had in place of its class's."""
        self._module, self._own_forward = weakref.ref(module), own_forward
        self._lock = threading.RLock()
        self.forget()

    def forget(self) -> None:
        self._pins: dict[Hashable, Pins] = {}
        # A string says why there is none.
        self._executors: dict[Hashable, Executor | str] = {}
        self._eager: Counter[str] = Counter()

    def __reduce__(self) -> tuple[Any, ...]:
        return Runner, (self._module(), self._own_forward)

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        module: Any = self._module()
        if is_compiling() or _all_eager.get():
            return _forward_of(module)(*args, **kwargs)
        if transformed():
            raise RuntimeError("an optimized model gives no tangents and cannot run under torch.func: use the original")
        try:
            call = Call(args, kwargs)
        except Untraceable as refusal:
            return self._eagerly(str(refusal), args, kwargs)
        if torch.is_grad_enabled() and any(tensor.requires_grad for tensor in call.tensors):
            raise RuntimeError(
                "an optimized model gives no gradients, but its input requires one: "
                "call it under torch.no_grad(), or use the original model"
            )
        reason = f"fewer than {LEAST_ROWS} voxels"
        if call.rows >= LEAST_ROWS:
            with self._lock, torch.no_grad():
                key, executor = self._executor_for(call)
                try:
                    if isinstance(executor, Executor):
                        # The trace holds autocast's conversions already.
                        with _without_autocast(call.device.type):
                            return executor(call)
                except ValueError as error:
                    # The module's own code either raises its clear error or copes, as with a level of one voxel.
                    reason = str(error).partition(", but")[0]
            if isinstance(executor, str):
                result = self._eagerly(executor, args, kwargs)
                # Only now is it known that the fault was not the input's.
                if len(self._executors) < MOST_TRACES:
                    self._executors[key] = executor
                return result
        token = _all_eager.set(True)
        try:
            return self._eagerly(reason, args, kwargs)
        finally:
            _all_eager.reset(token)

    def _eagerly(self, reason: str, args: Any, kwargs: Any) -> Any:
        with torch.no_grad():
            result = _forward_of(self._module())(*args, **kwargs)
        self._eager[reason] += 1
        return result

    def _executor_for(self, call: Call) -> tuple[Hashable, Executor | str]:
        pins = self._pins.get(call.key, Pins())
        key = call.key, pins.of(call)
        found = self._executors.get(key)
        if found is not None:
            return key, found
        if len(self._executors) >= MOST_TRACES:
            return key, f"it was called with more than {MOST_TRACES} kinds of arguments"
        try:
            with torch.inference_mode(False), torch.no_grad():
                pins, executor = self._traced(call, pins)
        except Untraceable as reason:
            return key, str(reason)
        self._pins[call.key], key = pins, (call.key, pins.of(call))
        self._executors[key] = executor
        return key, executor

    def _traced(self, call: Call, pins: Pins) -> tuple[Pins, Executor]:
        """With as little as possible taken as constant."""
        try:
            program = trace(self._module(), _forward_of, call, pins)  # type: ignore[arg-type]
        except Untraceable as reason:
            if reason.__cause__ is None or pins.shape or call.grid is None or call.grid.shape is None:
                raise
            return self._traced(call, pins._replace(shape=True))
        counts_samples = any(name_of(node) == "spconv_gs.count_samples" for node in program.operations)
        if counts_samples and not pins.batch_size and call.grid is not None and call.grid.given_batch_size is None:
            return self._traced(call, pins._replace(batch_size=True))
        with _without_autocast(call.device.type):
            return pins, Executor(program, call)

    def report(self) -> Iterator[str]:
        for executor in self._executors.values():
            if isinstance(executor, Executor):
                yield from executor.report()
        for reason, count in self._eager.items():
            yield f"{count} calls ran its own code eagerly: {reason}"


def _forward_of(module: Any) -> Callable[..., Any]:
    return module.forward._own_forward or functools.partial(type(module).forward, module)


def _without_autocast(kind: str) -> Any:
    return torch.autocast(kind, enabled=False) if torch.is_autocast_enabled(kind) else contextlib.nullcontext()
