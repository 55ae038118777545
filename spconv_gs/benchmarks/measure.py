"""Time, memory, and the ceilings of the device."""

import contextlib
import itertools
import os
import statistics
import time
from collections.abc import Callable, Iterator
from typing import NamedTuple

import torch
from torch import Tensor

_HAS_NPU = hasattr(torch, "npu") and torch.npu.is_available()
DEVICE = torch.device("cuda" if torch.cuda.is_available() else "npu" if _HAS_NPU else "cpu")
ON_GPU = DEVICE.type != "cpu"
_RUNTIME = torch.get_device_module(DEVICE)
DTYPE = torch.float16 if ON_GPU else torch.float32
PRECISIONS = {
    "fp32": torch.float32,
    "fp32-full": torch.float32,
    "tf32": torch.float32,
    "fp16": torch.float16,
    "bf16": torch.bfloat16,
}


@contextlib.contextmanager
def computing_in(precision: str) -> Iterator[torch.dtype]:
    """Sets torch's switches, which "fp32" leaves at their defaults."""
    convolutions, products = torch.backends.cudnn, torch.backends.cuda.matmul
    before = convolutions.allow_tf32, products.allow_tf32
    convolutions.allow_tf32, products.allow_tf32 = precision != "fp32-full", precision == "tf32"
    try:
        yield PRECISIONS[precision]
    finally:
        convolutions.allow_tf32, products.allow_tf32 = before


def describe(precision: str = "fp16" if ON_GPU else "fp32") -> str:
    device = _RUNTIME.get_device_name() if ON_GPU else f"CPU, {torch.get_num_threads()} thread(s)"
    return f"{device}, {precision}, torch {torch.__version__}"


def wall_ms(call: Callable[[], object], runs: int) -> float:
    """The median of calls that each wait for the device, after a warm-up."""
    times = []
    for _ in range(runs + 2):
        start = time.perf_counter()
        call()
        if ON_GPU:
            _RUNTIME.synchronize()
        times.append((time.perf_counter() - start) * 1e3)
    return statistics.median(times[2:])


def peak_mb(call: Callable[[], object]) -> float:
    """The most memory that a call holds, beyond what was there before it."""
    if ON_GPU:
        _RUNTIME.reset_peak_memory_stats()
        before = _RUNTIME.memory_allocated()
        call()
        return (_RUNTIME.max_memory_allocated() - before) / 2**20
    os.environ.setdefault("KINETO_LOG_LEVEL", "6")  # or it prints at every start and stop
    with torch.autograd.profiler.profile(profile_memory=True) as profile:
        call()
    assert profile.kineto_results is not None
    changes = sorted((event.start_ns(), event.nbytes()) for event in profile.kineto_results.events())
    return max(itertools.accumulate(change for _, change in changes)) / 2**20


def check_equal(got: Tensor, want: Tensor, tolerance: float, what: str) -> None:
    error = float((got.float() - want.float()).norm() / want.float().norm())
    if not error < tolerance:
        raise SystemExit(f"error: {what} differ by {error:.2g} in relative norm, so their times would mean nothing")


class Ceilings(NamedTuple):
    flops: float
    bytes_per_second: float

    @classmethod
    def measure(cls) -> "Ceilings":
        """From a large matrix product and a large copy. On a GPU the product is in fp16, which no precision exceeds."""
        side = 8192 if ON_GPU else 1024
        matrix = torch.randn(side, side, device=DEVICE, dtype=DTYPE)
        source = torch.ones(2**30 if ON_GPU else 2**25, device=DEVICE, dtype=DTYPE)
        target = torch.empty_like(source)
        product, copy = wall_ms(lambda: matrix @ matrix, 5), wall_ms(lambda: target.copy_(source), 5)
        return cls(2 * side**3 / product * 1e3, 2 * source.nbytes / copy * 1e3)

    def floor_ms(self, flop: float, least_bytes: float) -> float:
        return max(flop / self.flops, least_bytes / self.bytes_per_second) * 1e3
