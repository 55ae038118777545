"""Keeps the tracer's complaints off the terminal. A failed trace is ordinary here, and the report gives its cause."""

import contextlib
import logging
import sys
import threading
import warnings
from collections.abc import Iterator
from typing import Any

_LOGGERS = (
    "torch._subclasses.fake_tensor",
    "torch.fx._symbolic_trace",
    "torch.fx.experimental.recording",
    "torch.fx.experimental.symbolic_shapes",
)


class _OtherThreadsOnly:
    """A stream and a logging filter."""

    def __init__(self) -> None:
        self._stream, self._muted = sys.stderr, threading.get_ident()

    def write(self, text: str) -> int:
        return len(text) if threading.get_ident() == self._muted else self._stream.write(text)

    def filter(self, record: logging.LogRecord) -> bool:
        return record.thread != self._muted

    def __getattr__(self, name: str) -> Any:
        return getattr(self._stream, name)


@contextlib.contextmanager
def quietly() -> Iterator[None]:
    gate: Any = _OtherThreadsOnly()
    with contextlib.ExitStack() as stack, contextlib.redirect_stderr(gate), warnings.catch_warnings():
        warnings.filterwarnings("ignore", ".*LeafSpec", FutureWarning)  # torch.export warns of its own code.
        for logger in map(logging.getLogger, _LOGGERS):
            logger.addFilter(gate)
            stack.callback(logger.removeFilter, gate)
        yield
