"""Kernels that will soon be launched. They compile side by side, with the next one that a launch waits for.

That launch waits for them all, so nothing runs in the background and no kernel ever takes another's place.
"""

import contextlib
import logging
from collections import deque
from collections.abc import Callable, Hashable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextvars import ContextVar
from typing import NamedTuple

from spconv_gs.backends.jit import host
from spconv_gs.backends.jit.worker import Worker

# Each may take some hundred megabytes, in every rank.
_MOST_AT_ONCE = 12


class Job(NamedTuple):
    run: Callable[[Worker], object]
    # Roughly. The longest go first, so that all processors end together.
    seconds: float


# Each is asked, when a kernel is missing, to `add` those that will follow it.
predictors: list[Callable[[], None]] = []
_jobs: dict[Hashable, Job] = {}
_predicted: ContextVar[bool] = ContextVar("spconv_gs_predicted", default=False)
_logger = logging.getLogger("spconv_gs")


def add(name: Hashable, job: Job) -> None:
    _jobs[name] = job


@contextlib.contextmanager
def predicted() -> Iterator[None]:
    """Asks the predictors now, and not again inside."""
    asked, token = _predicted.get(), _predicted.set(True)
    try:
        for predict in [] if asked else predictors:
            predict()
        yield
    finally:
        _predicted.reset(token)


def compile_all() -> None:
    """The caller has added the kernel that it waits for, and compiles that itself if it is still missing afterwards.

    So a job's error is only logged: the kernel's own launch raises it again, if one ever comes.
    """
    with predicted():
        jobs = [job for name in list(_jobs) if (job := _jobs.pop(name, None))]
    if len(jobs) < 2:
        return
    queue = deque(sorted(jobs, key=lambda job: -job.seconds))
    lanes = min(host.processors(), len(jobs), _MOST_AT_ONCE)
    _logger.info("compiling %d kernels, %d at a time", len(jobs), lanes)
    with ThreadPoolExecutor(lanes) as pool:
        try:
            list(pool.map(_work_through, [queue] * lanes))
        finally:
            queue.clear()  # After an interrupt, only the jobs in hand are finished.


def _work_through(queue: deque[Job]) -> None:
    with contextlib.closing(Worker()) as worker, contextlib.suppress(IndexError):
        while job := queue.popleft():
            try:
                job.run(worker)
            except Exception as error:
                _logger.info("a kernel did not compile ahead of its launch: %s", error)
