"""Captures a CUDA graph while other threads go on using the GPU, which `torch.cuda.graph` would not let them."""

import contextlib
import functools
import gc
import threading
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import torch

from spconv_gs import _torch

_TABLE_STREAMS = 4
# All models share the streams that they are captured on.
_capturing = threading.Lock()
_freed_later: list[dict[str, Any]] = []


class CaptureFailed(Exception):
    pass


class Streams(NamedTuple):
    """Maps depend on coordinates alone, so in a graph they run ahead of the layers, and beside each other."""

    levels: torch.cuda.Stream
    tables: list[torch.cuda.Stream]
    # Recorded when the host may read the counts. Torch has such events since 2.8, and ROCm has none.
    counted: torch.cuda.Event | None


def captured(
    run: Callable[[Streams], None], device: torch.device, beside: torch.cuda.CUDAGraph | None = None
) -> tuple[torch.cuda.CUDAGraph, Streams]:
    """It shares the memory that the graph `beside` has freed, so the two must never run at once."""
    main, levels, *tables = streams_of(device)
    external = torch.__version__ >= "2.8" and torch.version.hip is None
    streams = Streams(levels, tables, torch.cuda.Event(external=True) if external else None)
    graph, pool = torch.cuda.CUDAGraph(), torch.cuda.graph_pool_handle() if beside is None else beside.pool()
    try:
        with _alone(), torch.cuda.device(device), torch.cuda.stream(main):
            if beside is None:  # Only now does torch free the memory of graphs that have gone.
                torch.cuda.empty_cache()
            with _spare_generator(device):
                graph.capture_begin(pool, capture_error_mode="thread_local")
            try:
                run(streams)
            finally:
                _end(graph, pool, device)
    except torch.OutOfMemoryError:
        raise
    except RuntimeError as error:
        raise CaptureFailed(str(error.__context__ or error).strip().partition("\n")[0]) from error
    return graph, streams


def reserve(size: int, device: torch.device) -> None:
    """One segment for the current stream's next tensors. Torch joins freed blocks only within a segment."""
    native = torch.cuda.get_allocator_backend() == "native"
    if native and not 0 < torch.cuda.memory_stats(device)["max_split_size"] <= size:
        torch.empty(size, dtype=torch.uint8, device=device)


def free(attributes: dict[str, Any]) -> None:
    """Freeing a graph, or pinned memory that one has copied, would end a capture that is under way."""
    if _capturing.acquire(blocking=False):
        attributes.clear()
        _capturing.release()
    else:
        _freed_later.append(dict(attributes))
        attributes.clear()


def _end(graph: torch.cuda.CUDAGraph, pool: Any, device: torch.device) -> None:
    try:
        graph.capture_end()
    except RuntimeError:
        _torch.abandon_capture_pool(device.index, pool)
        raise


@contextlib.contextmanager
def _alone() -> Iterator[None]:
    """With no other capture, and no collector that could destroy a graph of the user's."""
    with _capturing:
        collects = gc.isenabled()
        gc.disable()
        try:
            yield
        finally:
            if collects:
                gc.enable()
            _freed_later.clear()


@contextlib.contextmanager
def _spare_generator(device: torch.device) -> Iterator[None]:
    """No other thread may draw from the generator that a capture begins with. Our graphs draw nothing."""
    generator = torch.cuda.default_generators[device.index]
    shared = generator.graphsafe_get_state()
    generator.graphsafe_set_state(generator.clone_state())
    try:
        yield
    finally:
        generator.graphsafe_set_state(shared)


@functools.cache
def streams_of(device: torch.device) -> list[torch.cuda.Stream]:
    """For the layers, the levels and the tables. Always the same, as cuBLAS keeps a workspace for each that it sees."""
    return [torch.cuda.Stream(device, priority) for priority in (0, -1, *[-1] * _TABLE_STREAMS)]
