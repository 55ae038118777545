"""A process that compiles Triton kernels. In threads, a third of that work would wait for the GIL, or all of it."""

import contextlib
import os
import pickle
import subprocess
import sys
from pathlib import Path
from typing import Any

# The two packages stand empty, since importing them would import torch.
_PROGRAM = """
import gc, pickle, sys, types
gc.set_threshold(100_000)
sys.path[:], packages = pickle.load(sys.stdin.buffer)
for name, folder in packages.items():
    sys.modules[name] = types.ModuleType(name)
    sys.modules[name].__path__ = [folder]
from spconv_gs.backends.jit.compiler import serve
serve()
"""


class Worker:
    """It starts with its first kernel. Should this program be killed, it ends with the kernel in hand."""

    def __init__(self) -> None:
        self._process: Any = None

    def compile(self, source: bytes, scratch: Path) -> Any:
        """`compiler.code_of` for a pickled source. Triton's files go into `scratch`."""
        try:
            if self._process is None:
                self._start()
            self._send((source, str(scratch)))
            answer = pickle.load(self._process.stdout)
        except (OSError, EOFError, pickle.UnpicklingError) as error:
            self.close()
            answer = repr(error)
        if isinstance(answer, str):
            raise RuntimeError(f"a worker could not compile a kernel: {answer}")
        return answer

    def close(self) -> None:
        if (process := self._process) is not None:
            self._process = None
            # A process that was forked meanwhile holds its input open.
            with contextlib.suppress(OSError), process:
                process.kill()

    def _start(self) -> None:
        if getattr(sys, "frozen", False) or not sys.executable:
            raise OSError("this program has no Python to start")
        # Its keys are for a scratch folder, and must not reach a cache that the user has chosen.
        environment = {name: value for name, value in os.environ.items() if name != "TRITON_CACHE_MANAGER"}
        environment |= {"TRITON_STORE_BINARY_ONLY": "1", "OMP_NUM_THREADS": "1"}
        pipes: dict[str, Any] = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "stderr": subprocess.DEVNULL}
        # Isolated from the current folder, and without the site's hooks, which may import anything.
        self._process = subprocess.Popen([sys.executable, "-I", "-S", "-c", _PROGRAM], env=environment, **pipes)
        backends = Path(__file__).parents[1]
        self._send((sys.path, {"spconv_gs": str(backends.parent), "spconv_gs.backends": str(backends)}))

    def _send(self, message: object) -> None:
        pickle.dump(message, self._process.stdin)
        self._process.stdin.flush()
