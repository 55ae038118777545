"""Python in other processes, on this checkout."""

import contextlib
import os
import subprocess
import sys
from pathlib import Path

ROOT = Path(__file__).parents[2]


@contextlib.contextmanager
def started(*arguments, log, **variables):
    """It is stopped on leaving, if it has not ended by then."""
    path = os.pathsep.join(filter(None, [str(ROOT), os.environ.get("PYTHONPATH")]))
    env = os.environ | {"PYTHONPATH": path, "OMP_NUM_THREADS": "1", "GLOO_SOCKET_IFNAME": "lo"} | variables
    with log.open("w") as file:
        process = subprocess.Popen([sys.executable, *map(str, arguments)], env=env, stdout=file, stderr=file)
        try:
            yield process
        finally:
            process.terminate()
            process.wait()


def finish(*arguments, log, **variables):
    with started(*arguments, log=log, **variables) as process:
        assert process.wait(300) == 0, log.read_text()[-4000:]
    return log.read_text()
