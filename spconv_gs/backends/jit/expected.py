"""Kernels that will soon be launched. They compile side by side, with the next one that a launch waits for."""

import contextlib
import warnings
from collections import deque
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor

from spconv_gs.backends.jit import host

_jobs: deque[Callable[[], object]] = deque()


def add(job: Callable[[], object]) -> None:
    _jobs.append(job)


def compile_all(awaited: Callable[[], object]) -> None:
    """A job's error is dropped: the kernel's own launch raises it again, if one ever comes."""
    if not _jobs:
        return
    _jobs.appendleft(awaited)
    # Triton's front end swaps the warning filters, which threads leave in disorder. So none outlives this call.
    with (
        warnings.catch_warnings(),
        ThreadPoolExecutor(host.processors()) as pool,
        contextlib.suppress(IndexError),
    ):
        while True:
            pool.submit(_jobs.popleft())
