"""Whether this thread is being traced by torch.compile or torch.export."""

from torch import compiler
from torch._C import _len_torch_dispatch_stack
from torch.compiler import is_dynamo_compiling


def is_compiling() -> bool:
    """Torch's own flag is raised for the whole process, but only the tracing thread has the tracer's modes."""
    return is_dynamo_compiling() or (_len_torch_dispatch_stack() > 0 and compiler.is_compiling())
