"""Whether this thread is being traced by torch.compile or torch.export."""

from threading import get_ident

from torch import compiler
from torch.compiler import is_dynamo_compiling

from spconv_gs._torch import dispatch_modes

# The threads on which `optimize` is recording a model. Its tensors are real, and its sizes are SymInts.
recording: set[int] = set()


def is_recording() -> bool:
    return not is_dynamo_compiling() and get_ident() in recording


def is_compiling() -> bool:
    """Torch's own flag is raised for the whole process, but only the tracing thread has the tracer's modes."""
    if is_dynamo_compiling() or (recording and get_ident() in recording):
        return True
    return dispatch_modes() > 0 and compiler.is_compiling()
