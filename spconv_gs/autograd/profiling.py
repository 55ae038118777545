"""Shows kernels to torch's profiler and its FLOP counter, which see only what passes through the dispatcher."""

import contextlib
from collections.abc import Callable, Iterator

import torch

from kernel_maps.geometry import Geometry
from spconv_gs._torch import ProfilerRange, dispatch_mode_stack, no_dispatch_modes, profiled

_Product = Callable[[], tuple[int, int, int]]
_UNRECORDED = contextlib.nullcontext()
_LAYERS = {"submanifold": "SubMConv", "regular": "Conv", "transposed": "ConvTranspose"}


def convolution_name(geometry: Geometry, inverse: bool) -> str:
    return f"{'InverseConv' if inverse and geometry.kind == 'regular' else _LAYERS[geometry.kind]}{len(geometry.size)}d"


def recorded(name: str, product: _Product | None = None) -> contextlib.AbstractContextManager[None]:
    """Around a kernel. `product` gives the three sizes of a matrix product that does as much work."""
    return _recorded(name, product) if profiled() else _UNRECORDED


@contextlib.contextmanager
def _recorded(name: str, product: _Product | None) -> Iterator[None]:
    modes = {type(mode).__module__ for mode in dispatch_mode_stack()}
    if "torch.fx.experimental.proxy_tensor" in modes:
        raise RuntimeError(
            "make_fx and torch.func.linearize cannot record the kernels of sparse layers: "
            "use torch.export, or torch.func.jvp"
        )
    with ProfilerRange(f"spconv_gs::{name}"):
        if product is None or "torch.utils.flop_counter" not in modes:
            yield
            return
        # Registering a formula would import Triton with this package. A product on the meta device counts the same.
        with no_dispatch_modes():
            yield
            rows, in_channels, out_channels = product()
        torch.mm(torch.empty(rows, in_channels, device="meta"), torch.empty(in_channels, out_channels, device="meta"))
