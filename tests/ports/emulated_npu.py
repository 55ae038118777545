"""A torch device `npu` whose memory is the host's, each buffer between pages that cannot be touched.

As a pytest plugin it loads before the suite chooses its device, so any engine test can run on it.
"""

import contextlib
import ctypes
import functools
import mmap
import types

import torch
from torch.utils import _pytree
from torch.utils.backend_registration import _setup_privateuseone_for_python_backend

aten = torch.ops.aten
GUARD_BYTES = 1 << 20
# A buffer can touch only one of its guards: "start" or "end".
guarded_side = "end"

_CPU_KERNELS = torch._C.DispatchKeySet(torch._C.DispatchKey.CPU)
_mprotect = ctypes.CDLL(None).mprotect
_mprotect.argtypes = ctypes.c_void_p, ctypes.c_size_t, ctypes.c_int


def _storage(size):
    """Filled with ones, which read as NaN or -1."""
    pages = -(-size // mmap.PAGESIZE) * mmap.PAGESIZE
    memory = mmap.mmap(-1, pages + 2 * GUARD_BYTES, mmap.MAP_PRIVATE)
    start = ctypes.addressof(ctypes.c_char.from_buffer(memory)) + GUARD_BYTES
    ctypes.memset(start, 0xFF, pages)
    assert _mprotect(start - GUARD_BYTES, GUARD_BYTES, 0) == _mprotect(start + pages, GUARD_BYTES, 0) == 0
    start += (pages - size) // 16 * 16 if guarded_side == "end" else 0
    storage = torch._C._construct_storage_from_data_pointer(start, torch.device("npu:0"), size)
    storage.memory = memory
    return storage


def _allocate(like, tensor=None):
    tensor = torch._C._acc.create_empty_tensor((0,), like.dtype) if tensor is None else tensor
    storage = _storage(like.untyped_storage().nbytes())
    return aten.set_.source_Storage_storage_offset.redispatch(
        _CPU_KERNELS, tensor, storage, like.storage_offset(), like.shape, like.stride()
    )


def _on_host(tensor):
    if tensor.device.type != "npu":
        return tensor
    storage = tensor.untyped_storage()
    alias = torch._C._construct_storage_from_data_pointer(storage.data_ptr(), torch.device("cpu"), storage.nbytes())
    host = torch.empty(0, dtype=tensor.dtype, device="cpu")
    return host.set_(alias, tensor.storage_offset(), tensor.shape, tensor.stride())


def _on_device(host, tensor=None):
    tensor = _allocate(host, tensor)
    _on_host(tensor).copy_(host)
    return tensor


def _run_on_host(op, *args, **kwargs):
    if op.is_view or op.overloadpacket in (aten.set_, aten._reshape_alias, aten.is_set_to):
        return op.redispatch(_CPU_KERNELS, *args, **kwargs)
    originals = {}

    def alias(tensor):
        if tensor.device.type == "cpu" and tensor.ndim and not op.__name__.startswith(("copy_", "index", "_index")):
            raise RuntimeError(f"{op} got tensors on both the CPU and the NPU")
        # An empty output is about to be resized, which an alias cannot be.
        host = _on_host(tensor) if tensor.numel() else torch.empty(tensor.shape, dtype=tensor.dtype, device="cpu")
        originals[id(host)] = tensor
        return host

    def restore(host):
        tensor = originals.get(id(host))
        return tensor if tensor is not None and tensor.shape == host.shape else _on_device(host, tensor)

    args, kwargs = _pytree.tree_map_only(torch.Tensor, alias, (list(args), kwargs))
    for at, (value, parameter) in enumerate(zip(args, op._schema.arguments, strict=False)):
        if isinstance(value, int | float) and str(parameter.type) == "Tensor":
            args[at] = torch.tensor(value, dtype=type(value), device="cpu")
    if "device" in kwargs:
        kwargs["device"] = torch.device("cpu")
    return _pytree.tree_map_only(torch.Tensor, restore, op(*args, **kwargs))


def _factory(op):
    return lambda *args, **kwargs: _allocate(op(*args, **kwargs | {"device": "meta", "pin_memory": False}))


def _resize(tensor, size, memory_format=None):
    if tensor.shape == tuple(size):
        return tensor
    assert not tensor.numel(), "only an empty tensor can be resized"
    return _allocate(torch.empty(size, dtype=tensor.dtype, device="meta", memory_format=memory_format), tensor)


def _autocast_linear(*operands):
    """The one operator of torch's that MinkUNet needs cast."""
    dtype = torch.get_autocast_dtype("npu")
    with torch.autocast("npu", enabled=False):
        return aten.linear(*(None if operand is None else operand.to(dtype) for operand in operands))


def _clone_storage(storage, clone=torch.UntypedStorage.clone):
    """For `copy.deepcopy`, which would ask for an allocator in C++."""
    if storage.device.type != "npu":
        return clone(storage)
    copy = _storage(storage.nbytes())
    ctypes.memmove(copy.data_ptr(), storage.data_ptr(), storage.nbytes())
    return copy


torch.UntypedStorage.clone = _clone_storage
_module = types.ModuleType("npu")
vars(_module).update(
    is_available=lambda: True,
    is_initialized=lambda: True,
    _is_in_bad_fork=lambda: False,
    device_count=lambda: 1,
    current_device=lambda: 0,
    device=lambda device: contextlib.nullcontext(),
    synchronize=lambda device=None: None,
    manual_seed_all=lambda seed: None,
    get_device_name=lambda device=None: "an emulated NPU",
    get_amp_supported_dtype=lambda: [torch.float16, torch.bfloat16],
)
_setup_privateuseone_for_python_backend("npu", _module)

_kernels, _fallbacks = torch.library.Library("aten", "IMPL"), torch.library.Library("_", "IMPL")
for _op in (aten.empty.memory_format, aten.empty_strided.default):
    _kernels.impl(_op, _factory(_op), "PrivateUse1")
_kernels.impl("resize_", _resize, "PrivateUse1")
_kernels.impl("copy_", functools.partial(_run_on_host, aten.copy_.default), "PrivateUse1")
_kernels.impl("convolution_overrideable", functools.partial(_run_on_host, aten.convolution.default), "PrivateUse1")
_kernels.impl("linear", _autocast_linear, "AutocastPrivateUse1")
_fallbacks.fallback(_run_on_host, "PrivateUse1")
_fallbacks.fallback(torch.library.fallthrough_kernel, "AutocastPrivateUse1")
