"""Records one call of a module, and keeps the steps together with all that they assume."""

import contextlib
import threading
from collections.abc import Callable, Iterator, Set
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn

from spconv_gs import _torch
from spconv_gs.inference.arguments import Arguments, Signature
from spconv_gs.inference.eager_functions import Function, as_one_step
from spconv_gs.inference.executor import Executor
from spconv_gs.inference.fusion import fused
from spconv_gs.inference.lowering import lowered, needed, updates_statistics
from spconv_gs.inference.recorder import Recorder
from spconv_gs.inference.results import OutputSpec
from spconv_gs.inference.state import State
from spconv_gs.inference.steps import Elementwise
from spconv_gs.inference.values import Stale, Untraceable, Values
from spconv_gs.inference.watcher import Watcher

# How far the first result may lie from that of the model's own code, by the coarsest dtype on its way.
_TOLERANCES = {torch.bfloat16: 0.2, torch.float16: 0.04, torch.float32: 5e-3}
# A recording edits the globals of the model's code and undoes random draws, and threads share both.
_one_at_a_time = threading.RLock()


class Changed(Stale):
    """The model is not the one that was recorded."""


class Refused(Exception):
    """`signature` tells the calls that would be refused too, if the recording got far enough to know."""

    def __init__(self, reason: str, signature: Signature | None) -> None:
        super().__init__(reason)
        self.signature = signature


class Allowances(NamedTuple):
    """What earlier traces of a module have shown to vary."""

    # Each becomes one eager step.
    functions: Set[Function] = frozenset()
    # Places among the arguments' integers.
    integers: Set[int] = frozenset()


class Trace:
    def __init__(
        self, module: nn.Module, forward: Callable[..., Any], given: Any, allowed: Allowances | None = None
    ) -> None:
        """Raises `Refused`, or whatever the module's code does. Either way it has changed nothing."""
        self._allowed = allowed or Allowances()
        self.trains, used = torch.is_grad_enabled(), set[int]()
        self._keeps_identities = False
        while True:
            known = len(used), self._keeps_identities
            try:
                recorder = self._record(module, forward, given, used)
            except Exception:
                if (len(used), self._keeps_identities) == known:
                    raise
            if (len(used), self._keeps_identities) == known:
                break
        self._prepare(recorder)

    def _record(self, module: nn.Module, forward: Callable[..., Any], given: Any, used: set[int]) -> Recorder:
        """It must be repeated if it adds to `used`, or finds that identities must be kept."""
        self._state = State(())
        recorder = Recorder(self._state.holds, self._keeps_identities)
        stand_ins = {id(each): as_one_step(each, recorder.__torch_function__) for each in self._allowed.functions}
        watcher = Watcher(self._state, self.trains, stand_ins)
        arguments, matches = Arguments(recorder, self._state, used, self._allowed.integers), None
        try:
            with (
                _one_at_a_time,
                _undoing_draws() as draws,
                torch.inference_mode(False),
                torch.set_grad_enabled(self.trains),
            ):
                self._state.add((module, forward, *_torch.global_module_hooks))
                with recorder.recording(None):
                    (args, kwargs), matches = arguments.take(given)
                    kwargs = dict(kwargs)
                try:
                    with _saving_nothing(), recorder.recording(watcher):
                        result = forward(*args, **kwargs)
                finally:
                    watcher.close()
                    change = self._state.restore()
                if refusal := recorder.refusal or watcher.refusal or recorder.unfinished():
                    raise Untraceable(refusal)
                if change:
                    raise Untraceable(f"it changes {change}, outside its arguments: have it return that")
                with recorder.recording(None):
                    arguments.refuse_changes()
                    arguments.refuse_held()
                    self.outputs = OutputSpec(result, arguments, recorder, self._state.holds)
                self._recorded = recorder.contents_of(self.outputs.reads) if self.trains else {}
            if "Python" in draws or (draws and not self.trains):
                raise Untraceable("it draws random numbers, which a trace would not repeat: draw them outside it")
        except Untraceable as reason:
            raise Refused(str(reason), matches and Signature(matches, arguments.distinct)) from None
        except Exception:
            # A function in C refuses a stand-in without a sign of which.
            used.update(number for _, number in arguments.unread)
            raise
        finally:
            recorder.close()
            arguments.close()
            self._keeps_identities |= recorder.made_contiguous and watcher.compares_identities
        self._state.finish(watcher.builtins)
        self.signature, self._draws = Signature(matches, arguments.distinct, self._state.ids), bool(draws)
        self.integers = arguments.integers
        # If so, a call with gradients on differs from one without, even where no weight needs them.
        self.sees_grad_mode = not self.trains and (
            watcher.asks_for_grad_mode or any(value.requires_grad for step in recorder.steps for value in step.writes)
        )
        return recorder

    def _prepare(self, recorder: Recorder) -> None:
        self.weights, self.reading_weights = recorder.weights, recorder.reading_weights
        steps = needed(lowered(recorder.steps), self.outputs.reads, self._draws)
        self.steps, self._folded = fused(steps, self.outputs.reads, self.trains)
        self.executor = Executor(self.steps, self.outputs.reads, self.weights, self.trains, self._draws)
        dtypes = {value.dtype for step in self.steps for value in step.writes}
        self.tolerance = max((_TOLERANCES.get(dtype, 1e-6) for dtype in dtypes), default=0)
        self._tensors = list(self.weights.values())
        self._addresses = list(map(Tensor.data_ptr, self._tensors))
        self._flags = [tensor.requires_grad for tensor in self._tensors] if recorder.asked_for_flags else None
        self._matrices = [tensor for tensor in self._tensors if tensor.ndim > 1]
        self._shapes = self._current_shapes()
        # So that no other tensor can come to lie at one of those addresses.
        self._memory = [tensor.detach() for tensor in self._tensors]
        # A check that fails must leave no trace of the steps before it.
        last_check = max((at for at, step in enumerate(self.steps) if step.checks), default=0)
        moved = [self.weights[value] for step in self.steps[:last_check] for value in updates_statistics(step)]
        # Mixed dtypes would make torch copy them one by one.
        by_dtype = [[each for each in moved if each.dtype is dtype] for dtype in {each.dtype for each in moved}]
        self._statistics = [([each.clone() for each in tensors], tensors) for tensors in by_dtype]
        self._draws = bool(self._draws and last_check)
        self.checks_late = any(isinstance(step, Elementwise) for step in self.steps[:last_check])
        self.reused = False

    def run(self, values: Values) -> None:
        """From the values of the arguments and the weights to those of the result."""
        if self._flags is not None and [tensor.requires_grad for tensor in self._tensors] != self._flags:
            raise Changed("it asks which tensors need gradients, and that keeps changing")
        generators = _generators() if self._draws else None
        if self._statistics:
            self._guard()
        for saved, tensors in self._statistics:
            _torch.foreach_copy_(saved, tensors)
        try:
            self.executor.run(values, self._guard, self._verify)
        except Stale:
            for saved, tensors in self._statistics:
                _torch.foreach_copy_([tensor.data for tensor in tensors], saved)
            if generators is not None:
                _restore(generators)
            raise

    def pop_recorded(self) -> Values:
        """In training, the values of the result that the recording itself computed."""
        recorded, self._recorded = self._recorded, {}
        return recorded

    @contextlib.contextmanager
    def without_effects(self) -> Iterator[None]:
        """For a run of the module's own code in training, which must move no statistics and use up no draws."""
        statistics = [self.weights[value] for step in self.steps for value in updates_statistics(step)]
        statistics += [each for norm in self._state.found(_torch.AnyBatchNorm) for each in norm.buffers()]
        before = {tensor: tensor.detach().clone() for tensor in set(statistics)}
        try:
            with _one_at_a_time, _undoing_draws(), _saving_nothing():
                yield
        finally:
            for tensor, contents in before.items():
                tensor.data.copy_(contents)

    def _guard(self) -> None:
        if list(map(Tensor.data_ptr, self._tensors)) != self._addresses:
            raise Changed("its tensors keep moving to other memory: update them in place")

    def _verify(self) -> None:
        if not (snapshot := self._state.snapshot).is_unchanged():
            raise Changed(f"it uses {snapshot.what_changed()}, which keeps changing: pass what varies as a tensor")
        if self._current_shapes() != self._shapes:
            raise Changed("its tensors keep changing their shapes: use slices of them")

    def _current_shapes(self) -> list[Any]:
        """A slice or a transpose that is assigned to `.data` keeps the address. These show it in the least time."""
        return [*map(Tensor.numel, self._tensors), *map(Tensor.stride, self._matrices)]

    def report(self) -> list[str]:
        folded = self._folded
        counts = (
            f"{folded['norms']} norms or scales, {folded['residuals']} residuals, {folded['activations']} activations"
        )
        return [f"{folded['convolutions']} convolutions; folded in: {counts}", *self.executor.report()]


def _saving_nothing() -> Any:
    """Nothing is kept for a backward pass, and a checkpoint around the module sees nothing of what runs."""
    return torch.autograd.graph.saved_tensors_hooks(lambda _: None, lambda nothing: nothing)


def _generators() -> list[Tensor]:
    return [torch.get_rng_state(), *([torch.cuda.get_rng_state()] if torch.cuda.is_initialized() else [])]


def _restore(states: list[Tensor]) -> None:
    for restore, state in zip((torch.set_rng_state, torch.cuda.set_rng_state), states, strict=False):
        restore(state)


@contextlib.contextmanager
def _undoing_draws() -> Iterator[set[str]]:
    """Yields who drew random numbers, once the block has ended."""
    states, of_numpy, draws = _generators(), np.random.get_state(), set[str]()
    try:
        yield draws
    finally:
        if not all(map(torch.equal, states, _generators())):
            draws.add("torch")
            _restore(states)
        if not all(map(np.array_equal, of_numpy, np.random.get_state())):
            draws.add("Python")
            np.random.set_state(of_numpy)
