"""Every private name of torch that the package uses. A release that moves one needs a change here alone.

Those that a layer calls are the C functions themselves, as a wrapper would cost the host more than they do.
"""

import contextlib
import ctypes
import importlib
import sys
import traceback
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor, nn
from torch._C._profiler import _RecordFunctionFast as ProfilerRange
from torch._functorch.utils import unwrap_dead_wrappers
from torch._subclasses import FakeTensor
from torch._subclasses.functional_tensor import FunctionalTensor
from torch.autograd import forward_ad, profiler
from torch.fx._pytree import register_pytree_flatten_spec
from torch.nn.modules import module as _module
from torch.nn.modules.batchnorm import _BatchNorm as AnyBatchNorm
from torch.overrides import _get_current_function_mode_stack as function_modes
from torch.utils import _pytree as pytree
from torch.utils._device import DeviceContext
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._python_dispatch import _disable_current_modes as no_dispatch_modes
from torch.utils._python_dispatch import _get_current_dispatch_mode_stack as dispatch_mode_stack

from kernel_maps import streams

__all__ = [
    "AnyBatchNorm",
    "DeviceContext",
    "FakeTensor",
    "ProfilerRange",
    "dispatch_mode_stack",
    "function_modes",
    "no_dispatch_modes",
    "pytree",
    "register_pytree_flatten_spec",
    "unwrap_dead_wrappers",
]

_C: Any = torch._C

# A build without CUDA lacks these.
current_device: Any = getattr(_C, "_cuda_getDevice", None)
current_stream: Any = getattr(_C, "_cuda_getCurrentRawStream", None)
is_capturing: Any = getattr(_C, "_cuda_isCurrentStreamCapturing", None)
streams.current_handle = current_stream or streams.current_handle
# Came with torch 2.9. The public attributes cost the host ten times as much.
fp32_setting: Any = getattr(_C, "_get_fp32_precision_getter", None)

storage_at = _C._construct_storage_from_data_pointer
# `(sizes, strides, dtype)`, as Inductor's code allocates. It goes past the dispatcher.
empty_on_current_gpu = _C._dynamo.guards._empty_strided_cuda
is_copy_on_write = _C._is_cow_tensor
is_zero_tensor = Tensor._is_zerotensor
lazy_clone = torch._lazy_clone

dispatch_modes = _C._len_torch_dispatch_stack
jit_trace = _C._get_tracing_state
no_subclasses = _C.DisableTorchFunctionSubclass
not_compiled = torch._disable_dynamo
assert_on_device = torch._assert_async
foreach_copy_ = torch._foreach_copy_


def _graph_is_kept_in_library() -> Callable[[], bool]:
    """Before 2.5 it has no name in Python. Where torch does not tell, a backward pass frees and overwrites nothing."""
    function = getattr(ctypes.PyDLL(_C.__file__), "_ZN5torch8autograd33get_current_graph_task_keep_graphEv", None)
    if function is None:
        return lambda: True
    function.restype = ctypes.c_bool
    return function


graph_is_kept = getattr(_C._autograd, "_get_current_graph_task_keep_graph", None) or _graph_is_kept_in_library()
running_node = _C._current_autograd_node
tangents_enabled = forward_ad._set_fwd_grad_enabled
transforms_active = _C._are_functorch_transforms_active
no_transforms = _C._DisableFuncTorch
is_wrapped = _C._functorch.is_functorch_wrapped_tensor
is_batched = _C._functorch.is_batchedtensor
unwrapped = _C._functorch.get_unwrapped


global_module_hooks = (
    _module._global_forward_hooks,
    _module._global_forward_pre_hooks,
    _module._global_backward_hooks,
    _module._global_backward_pre_hooks,
)

# The method by which DataParallel copies a module, and the attribute that marks the copy.
REPLICATE, IS_REPLICA = "_replicate_for_data_parallel", "_is_replica"

_CHECKS_TAKE_NO_MESSAGE = torch.__version__ < "2.11"
_EXPORT_COUNTS_NO_EDITS = torch.__version__ < "2.6"
# The functions in C that change what later operations give.
SETTERS = set(
    """manual_seed set_state _set_default_dtype _set_default_tensor_type _set_cublas_allow_tf32 _set_cudnn_allow_tf32
    _set_float32_matmul_precision _set_fp32_precision_setter _set_deterministic_algorithms""".split()  # noqa: SIM905
)
# Those that tell a setting, beside all that torch.backends asks.
GETTERS = {"get_num_threads", "get_num_interop_threads", "is_anomaly_enabled", "is_anomaly_check_nan_enabled"}
# Those that tell whether a function mode is on.
TESTS_FOR_MODES = {"_has_torch_function", "_has_torch_function_unary", "_has_torch_function_variadic"}
# The child of FullyShardedDataParallel, of checkpoint_wrapper and of torch.compile.
_WRAPPED = ("_fsdp_wrapped_module", "_checkpoint_wrapped_module", "_orig_mod")


class DispatchMode(TorchDispatchMode):
    """For code that is never compiled. Torch's own would import Dynamo, which takes seconds."""

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        return False


def spare_import_of_dynamo(operator: Any, function: Callable[..., Any]) -> None:
    """Torch hides the `function` of a custom operator from Dynamo, and for that imports it, which takes seconds."""
    hidden = operator._backend_fns[None]
    operator._backend_fns[None] = lambda *args: (hidden if "torch._dynamo" in sys.modules else function)(*args)


def check(condition: Any, message: Callable[[], str] | None = None) -> None:
    """Of sizes that may be symbolic."""
    if _CHECKS_TAKE_NO_MESSAGE and torch.compiler.is_dynamo_compiling():
        torch._check(condition)
    else:
        torch._check(condition, message)


def has_tangents() -> bool:
    return forward_ad._current_level >= 0


def transformed() -> bool:
    """Whether tensors may carry tangents or be torch.func's wrappers. A kernel would see neither."""
    return forward_ad._current_level >= 0 or transforms_active()


def in_autograd_function() -> bool:
    """Its `forward` runs with tangents off. Since 2.14, `apply` has no Python frame to tell by."""
    return not (_C._is_fwd_grad_enabled() or torch.is_inference_mode_enabled())


def saves_through_hooks() -> bool:
    """As inside a checkpoint. Torch tells by refusing to forbid them."""
    try:
        with torch.autograd.graph.disable_saved_tensors_hooks("hooks"):
            return False
    except RuntimeError:
        return True


def profiled() -> bool:
    """Whether the profiler or a dispatch mode, such as the FLOP counter, is watching."""
    return profiler._is_profiler_enabled or dispatch_modes() > 0


def abandon_capture_pool(device: int, pool: Any) -> None:
    """After a capture that failed to end, the allocator would wait for it, and free nothing."""
    with contextlib.suppress(RuntimeError):  # Later releases have done so themselves.
        (getattr(_C, "_cuda_endAllocateToPool", None) or _C._cuda_endAllocateCurrentStreamToPool)(device, pool)
        _C._cuda_releasePool(device, pool)


def bare_apply(function: type[torch.autograd.Function]) -> Callable[..., Any]:
    """`function.apply` without its Python wrapper, which only torch.func needs."""
    return super(torch.autograd.Function, function).apply  # type: ignore[misc]


def version(tensor: Tensor) -> int | None:
    uncounted = tensor.is_inference() or (_EXPORT_COUNTS_NO_EDITS and type(tensor) is FunctionalTensor)
    return None if uncounted else tensor._version


def view_base(tensor: Any) -> Tensor | None:
    return getattr(tensor, "_base", None)


def children(module: nn.Module) -> dict[str, Any]:
    """By name. Unlike `Module.children`, it repeats a child that was added twice."""
    return module._modules


def buffers(module: nn.Module) -> dict[str, Any]:
    return module._buffers


def parameters(module: nn.Module) -> dict[str, Any]:
    """Its own, by name."""
    return module._parameters


def weight_and_bias(layer: nn.Module) -> tuple[Any, Any]:
    """Past the slow `Module.__getattr__`, unless something has made them plain attributes."""
    held = layer._parameters
    return (held["weight"], held["bias"]) if "weight" in held and "bias" in held else (layer.weight, layer.bias)


def state_notes(state_dict: Any) -> dict[str, Any]:
    return getattr(state_dict, "_metadata", {})


def running_modules() -> Iterator[tuple[nn.Module, list[Any]]]:
    """Those that this thread is in, innermost first, each with the arguments of its call."""
    for frame, _ in traceback.walk_stack(None):
        if frame.f_code is nn.Module._call_impl.__code__:
            held = frame.f_locals
            yield held["self"], [*held["args"], *held["kwargs"].values()]


def inner_module(module: nn.Module) -> nn.Module:
    """Sees through the modules in which torch's tools wrap a layer."""
    if len(module._modules) == 1:
        for name, child in module._modules.items():
            if name in _WRAPPED and child is not None:
                return inner_module(child)
    return module


def is_intercepted(module: Any, forwards: dict[Any, Any]) -> Any:
    """Whether a call to it would run anything but its class's entry in `forwards`, as Accelerate and FSDP arrange."""
    kind, state = type(module), module.__dict__
    return (
        state["_forward_hooks"]
        or state["_forward_pre_hooks"]
        or state["_backward_hooks"]
        or state["_backward_pre_hooks"]
        or kind.forward is not forwards[kind]
        or ("forward" in state and state["forward"] != kind.forward.__get__(module))
    )


def admit_to_compiled_graphs(subclass: type[Tensor]) -> bool:
    """On a graph's first run, torch checks its operators in a mode that fails on any subclass that it does not list."""
    runtime: Any = sys.modules.get("torch._functorch._aot_autograd.runtime_wrappers")
    if subclass not in getattr(runtime, "HANDLED_TYPES", [subclass]):
        runtime.HANDLED_TYPES += (subclass,)
    return True


# Dynamo calls it while it traces. The public decorator for that would import Dynamo, which takes seconds.
admit_to_compiled_graphs._dynamo_marked_constant = True  # type: ignore[attr-defined]


def let_dynamo_trace(subclass: type[Tensor]) -> None:
    """Later releases trace every subclass."""
    if torch.__version__ < "2.8":
        importlib.import_module("torch._dynamo").config.traceable_tensor_subclasses.add(subclass)


def _let_operators_take_builtin_lists() -> None:
    """Before 2.7, an operator's annotations may say `typing.List[int]`, and not `list[int]`."""
    schemas = importlib.import_module("torch._library.infer_schema")
    added = {list[int]: "SymInt[]", list[int] | None: "SymInt[]?", list[Tensor]: "Tensor[]"}
    schemas.SUPPORTED_PARAM_TYPES.update(added)


def _keep_out_of_dynamo() -> None:
    """Before 2.7 it cannot follow a sparse tensor. It then compiles the code between our layers, which run eagerly."""
    for package in ("spconv_gs", "kernel_maps"):
        importlib.import_module("torch._dynamo.trace_rules").add(package)


if torch.__version__ < "2.7":
    _let_operators_take_builtin_lists()
    _keep_out_of_dynamo()
