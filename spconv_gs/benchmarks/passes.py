"""A layer's three passes, each timed alone on a GPU."""

import statistics
from collections.abc import Callable

import torch
from torch import Tensor

import spconv_gs as sg

PASSES = ("forward", "input gradient", "weight gradient")
_CALLS, _REPLAYS = 10, 5


def gpu_us(call: Callable[[], Tensor]) -> float:
    """From a graph of several calls on the current stream, so that the host does not count."""
    graph, times = torch.cuda.CUDAGraph(), []
    call()  # Some maps are sorted at their second use.
    graph.capture_begin()
    for _ in range(_CALLS):
        call()
    graph.capture_end()
    for _ in range(_REPLAYS):
        start, end = (torch.cuda.Event(enable_timing=True) for _ in range(2))
        start.record()
        graph.replay()
        end.record()
        end.synchronize()
        times.append(start.elapsed_time(end) * 1e3 / _CALLS)
    return statistics.median(times)


def passes_of(layer: torch.nn.Module, x: sg.SparseTensor, backend: str) -> list[Callable[[], Tensor]]:
    def forward(features: Tensor = x.features, learning: bool = False) -> Tensor:
        with sg.use_backend(backend):
            return layer.requires_grad_(learning)(x.with_features(features)).features

    leaf = x.features.detach().requires_grad_()
    of_features, of_weight = forward(leaf), forward(learning=True)
    upstream = of_weight.detach()

    def gradient(y: Tensor, source: Tensor) -> Callable[[], Tensor]:
        return lambda: torch.autograd.grad(y, source.requires_grad_(), upstream, retain_graph=True)[0]

    return [forward, gradient(of_features, leaf), gradient(of_weight, *layer.parameters())]
