"""Shows kernels to torch's profiler and its FLOP counter, which see only what passes through the dispatcher."""

import contextlib
from collections.abc import Callable, Iterator

import torch
from torch._C._profiler import _RecordFunctionFast
from torch.autograd import profiler
from torch.utils import _python_dispatch

from kernel_maps.geometry import Geometry

_Product = Callable[[], tuple[int, int, int]]
_dispatch_modes = torch._C._len_torch_dispatch_stack
_LAYERS = {"submanifold": "SubMConv", "regular": "Conv", "transposed": "ConvTranspose"}


def profiled() -> bool:
    return profiler._is_profiler_enabled or _dispatch_modes() > 0


def convolution_name(geometry: Geometry, inverse: bool) -> str:
    return f"{'InverseConv' if inverse and geometry.kind == 'regular' else _LAYERS[geometry.kind]}{len(geometry.size)}d"


def recorded(name: str, product: _Product | None = None) -> contextlib.AbstractContextManager[None]:
    """Around a kernel. `product` gives the rows, depth and width of a matrix product that does as much work."""
    return _recorded(name, product) if profiled() else contextlib.nullcontext()


@contextlib.contextmanager
def _recorded(name: str, product: _Product | None) -> Iterator[None]:
    modes = {type(mode).__module__ for mode in _python_dispatch._get_current_dispatch_mode_stack()}
    if "torch.fx.experimental.proxy_tensor" in modes:
        raise RuntimeError(
            "make_fx and torch.func.linearize cannot record the kernels of sparse layers: "
            "use torch.export, or torch.func.jvp"
        )
    with _RecordFunctionFast(f"spconv_gs::{name}"):
        if product is None or "torch.utils.flop_counter" not in modes:
            yield
            return
        # Registering a formula would import Triton with this package. A product on the meta device counts the same.
        with _python_dispatch._disable_current_modes():
            yield
            rows, depth, width = product()
        torch.mm(torch.empty(rows, depth, device="meta"), torch.empty(depth, width, device="meta"))
