"""Stands in for a module's forward method, and sends each call to a trace or to the module's own code."""

import contextlib
import functools
import inspect
import sys
import threading
import traceback
from collections import Counter
from collections.abc import Callable, Hashable, Iterator
from contextvars import ContextVar
from typing import Any

import torch
from torch import nn

from spconv_gs import _torch, backends, planning
from spconv_gs.compiling import is_compiling
from spconv_gs.inference.adapters import CONVOLUTIONS
from spconv_gs.inference.arguments import Signature
from spconv_gs.inference.eager_functions import Function
from spconv_gs.inference.early_start import EarlyStart
from spconv_gs.inference.padding import TOO_FEW_ROWS
from spconv_gs.inference.results import agree, copied, needs_gradients
from spconv_gs.inference.state import is_library
from spconv_gs.inference.tracing import Allowances, Changed, Refused, Trace
from spconv_gs.inference.values import Stale, Values, log
from spconv_gs.inference.watcher import runs_users_code

MOST_TRACES = 8
# So many traces in a row may fail to hold for a second call, before the module is left to its own code.
_MOST_WASTED = 3
_AUTOCAST_DEVICES = ("cpu", "cuda")
_RAISED = "its trace raised"

_all_eager = ContextVar("spconv_gs_all_eager", default=False)


class _Eager(Exception):
    """This call runs the module's own code. Its parts may use their traces, unless the fault is the cloud's."""

    def __init__(self, reason: str, wholly: bool = False, if_it_runs: Callable[[], bool] | None = None) -> None:
        super().__init__(reason)
        self.wholly, self.if_it_runs = wholly, if_it_runs


class _NeedsGradients(Exception):
    """The call must start again, as one that trains."""


class Runner:
    def __init__(self, module: nn.Module, own_forward: Callable[..., Any] | None) -> None:
        """`own_forward` is one that the module had in place of its class's."""
        self._module, self.own_forward = module, own_forward
        self._lock = threading.RLock()
        # What has been logged. The parts of a model share it.
        self.told: set[str] = set()
        self.forget()

    def forget(self) -> None:
        # Each by the settings that it was made under.
        self._traces: dict[Hashable, list[Trace]] = {}
        self._refusals: dict[Hashable, list[tuple[Signature | None, str]]] = {}
        self._refused_once: set[str] = set()
        self._errors: dict[str, str] = {}
        self._wasted = 0
        self._allowed = Allowances()
        self._early: EarlyStart | None = None
        self._eager: Counter[str] = Counter()

    def __reduce__(self) -> tuple[Any, ...]:
        return Runner, (self._module, self.own_forward)

    @property
    def __wrapped__(self) -> Callable[..., Any]:
        """The module's own code. `inspect.signature` looks here too."""
        return self.own_forward or type(self._module).forward.__get__(self._module)

    def __getattr__(self, name: str) -> Any:
        """Tools such as torch.export take a forward for a method."""
        if name not in ("__code__", "__name__", "__qualname__"):
            raise AttributeError(name)
        return getattr(self.__wrapped__, name)

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        if is_compiling() or _all_eager.get() or _torch.transformed() or _torch.dispatch_modes():
            return self.__wrapped__(*args, **kwargs)
        modes = _torch.function_modes()
        devices = [mode.device for mode in modes if type(mode) is _torch.DeviceContext]
        if len(devices) < len(modes):
            return self.__wrapped__(*args, **kwargs)
        try:
            with self._lock:
                early, self._early = self._early, None
                try:
                    if early is not None:
                        early.start(args)
                    return self._under_settings((args, tuple(kwargs.items())), devices)
                finally:
                    if early is not None:
                        early.end()
        except _NeedsGradients:
            return self(*args, **kwargs)
        except _Eager as caught:
            reason, wholly, if_it_runs = str(caught), caught.wholly, caught.if_it_runs
        with _eagerly() if wholly else contextlib.nullcontext():
            result = self.__wrapped__(*args, **kwargs)
        # Only now is it known that the fault was not the input's.
        is_final = if_it_runs is None or if_it_runs()
        if _RAISED in reason:  # Its message may differ in every call.
            reason = self._errors.setdefault(reason.partition(_RAISED)[0], reason)
        reason = self._place() * reason.startswith("it") + reason
        if is_final and reason != TOO_FEW_ROWS:
            self._tell(reason)
        self._eager[reason] += 1
        return result

    def _under_settings(self, given: Any, devices: list[torch.device]) -> Any:
        module = self._module
        trains = torch.is_grad_enabled() and (
            any(each.requires_grad for each in module.parameters()) or needs_gradients(given) or self._holds_gradients()
        )
        autocast = {
            kind: torch.get_autocast_dtype(kind) for kind in _AUTOCAST_DEVICES if torch.is_autocast_enabled(kind)
        }
        of_torch = torch.get_default_dtype(), torch.are_deterministic_algorithms_enabled(), *devices, *autocast.items()
        settings = trains, module.training, of_torch, backends.requested(), planning.fp32_precision()
        frozen = torch.is_grad_enabled() != trains
        with torch.no_grad() if frozen else contextlib.nullcontext():
            return self._traced(given, settings, autocast, frozen)

    def _tell(self, reason: str) -> None:
        if reason not in self.told:
            self.told.add(reason)
            log.warning("optimize runs the own code of this %s: %s", type(self._module).__name__, reason)

    def _holds_gradients(self) -> bool:
        """Whether a tensor needs them that is none of its parameters, as under FSDP, or its code asks for them."""
        traces = [trace for traces in list(self._traces.values()) for trace in traces]
        return any(
            trace.sees_grad_mode or any(tensor.requires_grad for tensor in trace.weights.values()) for trace in traces
        )

    def replica(self) -> nn.Module:
        """For DataParallel, whose plain copy would run the original's forward."""
        self._tell("DataParallel copies it in every call: use DistributedDataParallel")
        return without_runner(getattr(type(self._module), _torch.REPLICATE)(self._module))

    def _traced(self, given: Any, settings: Hashable, autocast: Any, frozen: bool) -> Any:
        traces, missed = self._traces.setdefault(settings, []), None
        at_fault: set[Function] = set()
        for trace in traces[::-1]:
            if (values := trace.signature.bind(given, trace.weights)) is not None:
                early = EarlyStart.after(trace.executor.opening, given[0], values)
                try:
                    _run(trace, values, autocast)
                except Stale as stale:
                    values.clear()  # Another recording may follow.
                    missed = str(stale)
                    at_fault |= stale.functions - trace.reading_weights
                    if isinstance(stale, Changed):
                        traces.remove(trace)
                    continue
                if not trace.reused:
                    trace.reused, self._wasted = True, 0
                self._early = early
                return trace.outputs.build(values)
        for signature, reason in self._refusals.get(settings, ()):
            if signature is None or signature.bind(given) is not None:
                raise _Eager(reason)
        self._wasted += missed is not None
        kinds = sum(map(len, self._traces.values())) + sum(map(len, self._refusals.values()))
        if (self._wasted >= _MOST_WASTED or kinds >= MOST_TRACES) and self._allows_more(at_fault, traces):
            traces.clear()
        elif missed is not None and self._wasted >= _MOST_WASTED:
            self._refusals.setdefault(settings, []).append((trace.signature, missed))
            traces[:] = [trace for trace in traces if trace.reused]
            raise _Eager(missed)
        elif kinds >= MOST_TRACES:
            raise _Eager(f"it got more than {MOST_TRACES} kinds of arguments: pass what varies as tensors")
        return self._record(given, settings, autocast, frozen)

    def _allows_more(self, functions: set[Function], traces: list[Trace]) -> bool:
        """A last resort, as a constant may let more into a graph."""
        integers = zip(*(trace.integers for trace in traces), strict=False)
        differing = {place for place, seen in enumerate(integers) if len(set(seen)) > 1}
        before = self._allowed
        self._allowed = Allowances(before.functions | functions, before.integers | differing)
        return self._allowed != before

    def _record(self, given: Any, settings: Hashable, autocast: Any, frozen: bool) -> Any:
        if sys.getprofile() is not None:
            raise _Eager("a Python profiler is running, and recording needs its hook", wholly=True)
        module = with_runners(self._module)
        try:
            forward = self.own_forward or functools.partial(type(module).forward, module)
            trace = Trace(module, forward, given, self._allowed)
            if trace.trains and trace.checks_late and _torch.saves_through_hooks():
                raise Refused("it branches on what its layers give, inside a checkpoint", trace.signature)
            values = trace.signature.bind(given, trace.weights)
            assert values is not None
            # A run of the trace would move the statistics, and hold its activations during the check.
            if trace.trains:
                with trace.without_effects():
                    self._check(trace, given, trace.pop_recorded())
            _run(trace, values, autocast)
            if not trace.trains:
                self._check(trace, given, values)
        except (_Eager, torch.OutOfMemoryError):
            raise
        except Exception as error:  # The user's code can fail in any way.
            reason, signature = _cause(error), getattr(error, "signature", None)
            if reason.endswith(TOO_FEW_ROWS):
                raise _Eager(TOO_FEW_ROWS, wholly=True) from None
            refuse = functools.partial(self._refuse, settings, signature, reason)
            raise _Eager(reason, if_it_runs=refuse) from None
        self._traces[settings].append(trace)
        if frozen and self._holds_gradients():
            raise _NeedsGradients
        if lines := [line for line in trace.executor.eager_steps(between_graphs=True) if line not in self.told]:
            self.told.update(lines)
            advice = "If you can, move it before the first sparse layer or after the last"
            log.warning("optimize splits its graph around this. %s:\n  %s", advice, "\n  ".join(lines))
        return trace.outputs.build(values)

    def _refuse(self, settings: Hashable, signature: Signature | None, reason: str) -> bool:
        """A model may fill a cache in its first call, so it gets a second try, unless a checkpoint must repeat this."""
        if reason in self._refused_once or len(self._refused_once) >= MOST_TRACES or _torch.saves_through_hooks():
            self._refusals.setdefault(settings, []).append((signature, reason))
            return True
        self._refused_once.add(reason)
        return False

    def _check(self, trace: Trace, given: Any, values: Values) -> None:
        """Against the module's own code, on copies of the arguments."""
        mine, theirs = copied(given), copied(given)
        with _eagerly():
            want = self.__wrapped__(*theirs[0], **dict(theirs[1]))
        rebound = trace.signature.bind(mine)
        assert rebound is not None
        got = trace.outputs.build(values | rebound)
        if not agree((got, mine), (want, theirs), trace.tolerance):
            raise Refused(
                "its trace gave another result than its own code, which does what a trace cannot see", trace.signature
            )

    def _place(self) -> str:
        """Where the module's own code starts, unless that is a library's."""
        code = inspect.unwrap(self.__wrapped__)
        if not hasattr(code, "__code__") or is_library(code.__module__):
            return ""
        return f"{code.__code__.co_filename}:{code.__code__.co_firstlineno}: "

    def report(self) -> Iterator[str]:
        for traces in self._traces.values():
            for trace in traces:
                yield from trace.report()
        for reason, count in self._eager.items():
            yield f"{count} calls ran its own code eagerly: {reason}"


def add_runner(module: nn.Module) -> Runner:
    if not isinstance(runner := module.forward, Runner):
        runner = Runner(module, vars(module).get("forward"))
        vars(module).update({"forward": runner, _torch.REPLICATE: runner.replica})
    return runner


def without_runner(module: nn.Module) -> nn.Module:
    vars(module).pop(_torch.REPLICATE, None)
    if isinstance(runner := vars(module).get("forward"), Runner):
        del module.forward
        if runner.own_forward is not None:
            module.forward = runner.own_forward
    return module


def with_runners(model: nn.Module) -> nn.Module:
    """A part is traced only if what calls it cannot be. One layer alone gains nothing from a graph."""
    told: set[str] = getattr(model.forward, "told", set())
    for module in model.modules():
        if (module is model or has_several_layers(module)) and not is_wrapper(module):
            add_runner(module).told = told
    return model


def has_several_layers(module: nn.Module) -> bool:
    return sum(isinstance(part, tuple(CONVOLUTIONS)) for part in module.modules()) > 1


def is_wrapper(module: nn.Module) -> bool:
    """One such as DistributedDataParallel does more than its Python code shows."""
    return str(type(module).forward.__module__).startswith(("torch.nn.parallel", "torch.distributed"))


def _run(trace: Trace, values: Values, autocast: Any) -> None:
    try:
        # Each step knows whether it was recorded under autocast.
        for kind in autocast:
            torch.set_autocast_enabled(kind, False)
        trace.run(values)
    except (Stale, torch.OutOfMemoryError):
        raise
    except Exception as error:
        if trace.trains:  # Running statistics may have moved already.
            raise
        # The module's own code either raises its clear error or copes.
        raise _Eager(_cause(error), wholly=True) from None
    finally:
        for kind in autocast:
            torch.set_autocast_enabled(kind, True)


def _cause(error: Exception) -> str:
    line = str(error).strip().partition("\n")[0][:300]
    if isinstance(error, Refused | Stale):
        return line
    place = ""
    for frame, number in traceback.walk_tb(error.__traceback__):
        if runs_users_code(frame):
            place = f"{frame.f_code.co_filename}:{number}: "
    return f"{place}{_RAISED} {type(error).__name__}: {line}"


@contextlib.contextmanager
def _eagerly() -> Iterator[None]:
    token = _all_eager.set(True)
    try:
        yield
    finally:
        _all_eager.reset(token)
