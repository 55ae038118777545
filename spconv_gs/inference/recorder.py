"""Runs a model's operations for real, and writes each down as a `Call`."""

import contextlib
import gc
import math
import operator
import sys
import threading
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode
from torch.utils.weak import WeakIdKeyDictionary

from spconv_gs import _torch, compiling
from spconv_gs.inference import padding
from spconv_gs.inference.calls import CASTS, Call, Check, name_of
from spconv_gs.inference.eager_functions import Function, running_functions
from spconv_gs.inference.sizes import Integer, Number, Real, is_number
from spconv_gs.inference.steps import Step
from spconv_gs.inference.values import CONSTANTS, Rows, Untraceable, Value, Values, leaves, mapped, values_in
from spconv_gs.inference.watcher import called_by_user, may_be_caught, place_of

# The same for every call that a trace is used for.
_CONSTANT = set(
    """dtype device layout ndim dim ndimension element_size itemsize get_device requires_grad is_leaf is_inference
    is_cuda is_cpu is_meta is_sparse is_nested is_quantized is_floating_point is_complex _version _base hash
    result_type""".split()  # noqa: SIM905
)
# Whether these act on a tensor depends on its dtype, device and axes alone.
_BY_KIND = {*CASTS, "double", "long", "int", "short", "byte", "bool", "cpu", "cuda", "as_tensor", "flatten"}
_HISTORY = {"is_leaf", "is_inference", "grad_fn", "_base", "_version"}
_SIZES = {"shape", "size", "len", "numel", "nelement"}
# Python takes nothing but a true number from these.
_TO_NUMBER = (Tensor.__int__, Tensor.__float__, Tensor.__index__)
_REFUSED = set(
    """numpy array dlpack cuda_array_interface data_ptr const_data_ptr untyped_storage storage repr format deepcopy
    reduce_ex backward grad register_hook retain_grad requires_grad_ torch.batch_norm
    native_batch_norm""".split()  # noqa: SIM905
)
_MOST_NUMBERS = 256
_COUNTS = "it counts its calls in a tensor, as SyncBatchNorm does: only a plain batch norm with a momentum is fused"


class Recorder(TorchFunctionMode):
    def __init__(self, is_models: Callable[[Tensor], bool], keeps_identities: bool) -> None:
        """If it `keeps_identities`, `contiguous` may give the tensor itself, and the steps hold for no other layout."""
        super().__init__()
        self._keeps_identities, self.made_contiguous = keeps_identities, False
        self.steps: list[Step] = []
        # The model's own tensors, and views of them. Steps read them as they are at each call.
        self.weights: Values = {}
        # The model may catch the error. Only its text is kept, as its traceback holds the model's tensors.
        self.refusal: str | None = None
        self.asked_for_flags = False
        # The plain functions in which weights were read. Those may hold layers, and so must be recorded.
        self.reading_weights: set[Function] = set()
        self._is_models = is_models
        # Weak, so that recording takes no more memory than a call. The last two go by a tensor's memory.
        self._values, self._sharing, self._protected = (WeakIdKeyDictionary() for _ in range(3))
        self._computed: dict[Any, Any] = {}
        self._actuals: Values = {}
        # What steps read and NumPy can write to, each with its contents at that time.
        self._arrays: list[tuple[Any, bytes]] = []
        self._counter: Value | None = None
        self._grad = torch.is_grad_enabled()

    @contextlib.contextmanager
    def recording(self, watcher: Any) -> Iterator[None]:
        compiling.recording.add(threading.get_ident())
        # The collector runs callbacks and finalisers, which the watcher would take for the model's code.
        collects = gc.isenabled()
        gc.disable()
        try:
            with self:
                sys.setprofile(watcher)
                yield
        finally:
            sys.setprofile(None)
            compiling.recording.discard(threading.get_ident())
            if collects:
                gc.enable()

    @contextlib.contextmanager
    def _paused(self) -> Iterator[None]:
        watcher, thread = sys.getprofile(), threading.get_ident()
        if thread not in compiling.recording:
            yield
            return
        sys.setprofile(None)
        compiling.recording.discard(thread)
        try:
            yield
        except Untraceable as refusal:
            self.refusal = f"{place_of()}{refusal}"
            # A new error would leave this one, and the model's frames, in a cycle on Python 3.12.
            refusal.args = (self.refusal,)
            raise
        except Exception as error:
            self.refusal = f"{place_of()}it catches a {type(error).__name__} of torch: test for its cause"
            raise
        finally:
            compiling.recording.add(thread)
            sys.setprofile(watcher)

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if threading.get_ident() not in compiling.recording:  # It is paused.
            return function(*args, **(kwargs or {}))
        with self._paused():
            return self._record(function, args, kwargs or {})

    def close(self) -> None:
        """Torch refuses to swap a tensor that has a weak reference, as `to` and `load_state_dict` may do."""
        self._values.clear()

    def contents_of(self, values: list[Value]) -> Values:
        """In the recorded call, for numbers and for tensors that are still alive."""
        known = self._actuals | {value: tensor for tensor, value in self._values.items()}
        return {value: known[value] for value in values if value in known}

    def unfinished(self) -> str | None:
        if not all(_bytes_of(held) == contents for held, contents in self._arrays):
            return "it changes a NumPy array that torch has read: give torch a copy"
        return None if self._counter is None else _COUNTS

    def argument(self, given: Tensor) -> tuple[Tensor, Value]:
        with self._paused():
            stand_in = given.detach().clone().requires_grad_(given.requires_grad)
            if type(given) is torch.nn.Parameter:
                stand_in = torch.nn.Parameter(stand_in, stand_in.requires_grad)
            self._protected[_memory_of(stand_in)] = "an argument"
            return stand_in, self._enter(stand_in)

    def unrecorded(self, function: Callable[[Tensor], Any], given: Tensor) -> Any:
        """Of the caller's own tensor, which would otherwise count as one of the model's."""
        with self._paused():
            return function(given)

    def value_of(self, tensor: Tensor) -> Value:
        if tensor not in self._values:
            with self._paused():
                memory, is_models = _memory_of(tensor), self._is_models(tensor)
                if not is_models and (memory in self._sharing or memory in self._protected):
                    raise Untraceable("it wraps a tensor anew, as `Variable` and `Parameter` do: use the tensor itself")
                if not is_models and tensor.layout is not torch.strided:
                    raise Untraceable("it makes a tensor as `torch.sparse.FloatTensor` does: use `sparse_coo_tensor`")
                self._protected[memory], value = "one of its own tensors", self._weight(tensor)
                # Made where torch shows nothing, as by `from_numpy`. Each call gets a copy.
                if not is_models:
                    self._arrays.append((tensor, _bytes_of(tensor)))
                    self.steps.append(Call([self._enter(tensor)], Tensor.clone, (value,), {}))
        return self._values[tensor]

    def number(self, value: Value, actual: Any) -> Number:
        self._actuals[value] = actual
        return (Integer if isinstance(actual, int) else Real)(self, value, actual)

    def compute(self, function: Callable[..., Any], *operands: Any) -> Any:
        traced = mapped(self._traced, operands)
        key = function, traced, *map(type, traced)
        if key not in self._computed:
            try:
                result = function(*mapped(_actual, operands))
            except Exception:  # The model may catch it, and other numbers may raise none.
                mapped(self.pin, list(filter(is_number, operands)))
                raise
            # An integer compared with itself. A float may be NaN.
            if type(result) is bool and len(set(traced)) == 1 and isinstance(operands[0], int):
                return result
            with self._paused():
                self.steps.append(Call([out := Value()], function, traced, {}, may_be_caught=may_be_caught()))
            self._computed[key] = self._expect(out, result) if type(result) is bool else self.number(out, result)
        return self._computed[key]

    def pin(self, number: Number) -> Any:
        return self._expect(number.value, number.actual)

    def pinned(self, number: Any) -> Any:
        return self._expect(number, self._actuals[number]) if type(number) is Value else number

    def same_rows(self, first: Value, second: Value) -> None:
        mine, theirs = padding.rows_of(first), padding.rows_of(second)
        if mine is not theirs:
            self.compute(
                operator.eq, self.number(mine.count, first.shape[0]), self.number(theirs.count, second.shape[0])
            )
            mine.join(theirs)

    def fix(self, value: Value, rows_too: bool = False) -> None:
        """From here on, its sizes are taken as constants."""
        if not value.fixed and len(value.shape) > 1:
            self.steps.append(Call([out := Value()], _width, (value,), {}, whole=True))
            self._expect(out, value.shape[1:])
        value.fixed = True
        if rows_too and value.rows is not None:
            value.rows_fixed = True
            self._expect(value.rows.count, value.shape[0])

    def _expect(self, value: Value, expected: Any) -> Any:
        if value not in self._computed:
            self._computed[value] = expected
            self.steps.append(Check(value, expected, running_functions(), place=place_of()))
        return expected

    def _traced(self, leaf: Any) -> Any:
        if type(leaf) is torch.Generator:
            raise Untraceable("it draws from a generator of its own, which a trace would not repeat: draw outside it")
        if type(leaf) is np.ndarray:
            self._arrays.append((leaf, _bytes_of(leaf)))
        return leaf.value if is_number(leaf) else self.value_of(leaf) if isinstance(leaf, Tensor) else leaf

    def _enter(self, tensor: Tensor) -> Value:
        value = Value(tensor)
        value.rows = Rows() if tensor.ndim else None
        self._values[tensor] = value
        return value

    def _weight(self, tensor: Tensor) -> Value:
        value = self._enter(tensor)
        value.rows, value.fixed, value.of_weights, self.weights[value] = None, True, True, tensor
        return value

    def _record(self, function: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        name = name_of(function)
        # The rows of the other tensor play no part.
        if name in ("to", "type_as") and len(args) > 1 and isinstance(other := args[1], Tensor):
            return self._record(Tensor.to, (args[0], self.value_of(other).device, other.dtype, *args[2:]), kwargs)
        real_args, real_kwargs = mapped(_actual, (args, kwargs))
        if name in _HISTORY and self.value_of(args[0]) not in self.weights and called_by_user():
            raise Untraceable(f"it asks for a tensor's `{name}`, which is another in a recording: ask outside it")
        if name == "_version" and self.value_of(args[0]) in self.weights:
            return self.compute(function, args[0])
        if name in _CONSTANT or (name == "type" and len(args) + len(kwargs) == 1):
            self._traced(args[0])
            self.asked_for_flags |= name == "requires_grad"
            return function(*real_args, **real_kwargs)
        if name in _REFUSED or name == "set":
            raise Untraceable(f"it uses a tensor's `{name}`, which a trace cannot follow: move that out of it")
        if name in _SIZES:
            return self._size(name, args[0], *args[1:], **kwargs)
        if name == "contiguous" and not self.value_of(args[0]).paddable and called_by_user():
            self.made_contiguous = True
            if self._keeps_identities and self._record(Tensor.is_contiguous, args, kwargs):
                return args[0]
        if name == "tolist" and args[0].ndim > 1:  # The number of results does not tell how they are nested.
            self.fix(self.value_of(args[0]))
        call = Call([], function, *mapped(self._traced, (args, kwargs)), place=place_of())
        call.functions = running_functions()
        if not self.weights.keys().isdisjoint(call.reads):
            self.reading_weights |= call.functions
        operands = [leaf for leaf in leaves((args, kwargs)) if isinstance(leaf, Tensor)]
        call.note_modes(operands[0].device.type if operands else "cpu", self._grad)
        if name == "add_" and self._is_batch_count(call):
            self._counter = call.args[0]
            return args[0]
        if name == "batch_norm" and call.argument(5, "training") and self._grad and torch.is_grad_enabled():
            call.counter, self._counter = self._counter, None
            real_args = (
                real_args[0],
                *mapped(lambda held: held if held is None else held.clone(), real_args[1:3]),
                *real_args[3:],
            )
        elif name == "batch_norm" and call.argument(5, "training") and args[1] is not None:
            raise Untraceable("it updates a batch norm's statistics without gradients: for inference, call eval()")
        if self._counter is not None:
            raise Untraceable(_COUNTS)
        self._refuse_writes(targets := _targets(name, real_args, real_kwargs))
        versions = list(map(_torch.version, operands))
        result = function(*real_args, **real_kwargs)
        written = [
            each
            for each, was in zip(operands, versions, strict=True)
            if _torch.version(each) != was or any(each is target for target in targets)
        ]
        self._refuse_writes(written)
        if not operands and not any(isinstance(leaf, Tensor) for leaf in leaves(result)):
            mapped(self.pinned, call.reads)
            return result
        result = self._write_down(call, operands, written, result)
        return self.pin(result) if function in _TO_NUMBER else result

    def _size(self, name: str, tensor: Tensor, dim: Any = None) -> Any:
        value = self.value_of(tensor)

        def size(axis: int) -> Any:
            if axis == 0 and value.rows is not None:
                return self.number(padding.rows_of(value).count, value.shape[0])
            return value.shape[axis] if value.fixed else self.compute(Tensor.size, tensor, axis)

        if name == "len" or dim is not None:
            return size(range(tensor.ndim)[dim or 0])
        sizes = [size(axis) for axis in range(tensor.ndim)]
        return torch.Size(sizes) if name in ("shape", "size") else math.prod(sizes)

    def _is_batch_count(self, call: Call) -> bool:
        """A batch norm counts its batches right before it runs, and its step will do so."""
        count = call.args[0]
        return count in self.weights and (count.shape, count.dtype, call.args[1:]) == ((), torch.int64, (1,))

    def _refuse_writes(self, tensors: list[Tensor]) -> None:
        for tensor in tensors:
            if what := self._protected.get(_memory_of(tensor)):
                raise Untraceable(f"it changes {what} in place: have it work on a copy")

    def _write_down(self, call: Call, operands: list[Tensor], written: list[Tensor], result: Any) -> Any:
        results, reads = leaves(result), values_in((call.args, call.kwargs))
        if len(results) > _MOST_NUMBERS:
            raise Untraceable(f"it reads {len(results)} values of a tensor into Python: compute with the tensor")
        if isinstance(result, Tensor) and not written and operands:
            if result is operands[0] and len(reads) == 1 and _never_acts(call):
                return result
            is_constant = all(each in self.weights for each in reads) and not call.may_index_by_a_tensor
            # With gradients, a view must be taken in every call.
            if is_constant and not self._grad and _memory_of(result) in self._protected:
                self._weight(result)
                return result
        call.outs = [Value(leaf if isinstance(leaf, Tensor) else None) for leaf in results]
        sharing = [each for tensor in written for each in self._sharing.get(_memory_of(tensor), ())]
        alone = len(written) == len(sharing) == 1 and result is written[0] is operands[0] and "out" not in call.kwargs
        if call.grad and not any(out.requires_grad for out in call.outs):
            call.grad = None
            # It may need them once a weight is thawed.
            self.asked_for_flags |= any(out.is_tensor and out.dtype.is_floating_point for out in call.outs)
        if call.grad:
            call.reason = "it turns gradients on"
        else:
            call.reason = padding.classify(call, self) if alone or not written else "it changes a tensor in place"
        if call.reason is not None:
            call.may_be_caught = may_be_caught()
            is_foreign = "." in call.name and not call.name.startswith("spconv_gs.")
            call.varies = type(result) in (tuple, list) or is_foreign or call.name.startswith("squeeze")
            for out in call.outs:
                out.rows, out.paddable, out.fixed = Rows() if out.shape else None, False, False
        if written and call.reason is None:
            call.on_a_copy = True
            self._sharing[_memory_of(result)].clear()
        elif written:
            call.mutates = sharing
        self.steps.append(call)
        outs = iter(call.outs)
        return mapped(lambda leaf: self._result(leaf, next(outs), bool(written)), result)

    def _result(self, leaf: Any, value: Value, in_place: bool) -> Any:
        if isinstance(leaf, Tensor):
            # Another call may get a new tensor where this one got its operand back.
            leaf = leaf if in_place or leaf not in self._values else leaf.view_as(leaf)
            self._values[leaf] = value
            value.sharing = self._sharing.setdefault(_memory_of(leaf), [])
            value.sharing.append(value)
            return leaf
        if type(leaf) in (int, float):
            return self.number(value, leaf)
        if not isinstance(leaf, CONSTANTS):
            raise Untraceable(f"it gets a {type(leaf).__name__} from torch, which a trace cannot follow")
        return leaf if leaf is None else self._expect(value, leaf)


def _actual(leaf: Any) -> Any:
    return leaf.actual if is_number(leaf) else leaf


def _never_acts(call: Call) -> bool:
    """For one that has given its only operand back: whether it does so for any rows and values."""
    (operand,) = call.reads
    if call.name == "contiguous" or "memory_format" in call.kwargs:
        return operand.paddable
    return call.name in _BY_KIND or ("dropout" in call.name and all(operand.shape))


def _targets(name: str, args: Any, kwargs: dict[str, Any]) -> list[Tensor]:
    """What a function will write to, as far as that can be told before it runs."""
    targets = kwargs.get("out")
    if name.endswith("_") or name == "setitem" or kwargs.get("inplace"):
        targets = args[0]
    elif name == "instance_norm" and kwargs.get("use_input_stats"):
        targets = kwargs.get("running_mean")
    return [leaf for leaf in leaves(targets) if isinstance(leaf, Tensor)]


def _bytes_of(held: Any) -> bytes:
    """Empty for a tensor whose memory no array can share."""
    if not isinstance(held, Tensor):
        return held.tobytes()
    if not (held.is_cpu and held.layout is torch.strided):
        return b""
    return held.detach().flatten().clone().view(torch.uint8).numpy().tobytes()


def _width(tensor: Tensor) -> tuple[int, ...]:
    return tuple(tensor.shape[1:])


def _memory_of(tensor: Tensor) -> Any:
    return tensor.untyped_storage() if tensor.layout is torch.strided else tensor
