"""Check every kernel and graph replay on an NVIDIA GPU. Further arguments go to pytest."""

import argparse
import os
import re
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from processes import ROOT

TESTS = [
    *(f"tests/backends/test_{name}.py" for name in ("cutlass", "gpu", "expected_kernels", "other_gpus", "tiles")),
    "tests/backends/test_copies.py",
    "tests/inference",
    "tests/runtime/test_on_a_gpu.py",
    "tests/runtime/test_runtime_builds.py::test_many_runs_on_a_gpu",
    *(f"tests/engine/test_{name}.py" for name in ("models", "conv", "layers", "fused", "maps", "gs_gemm")),
    "tests/engine/test_extremes.py::test_large_pools_take_memory_in_proportion_to_their_pairs",
    "tests/engine/test_precision.py::test_every_pass_is_within_the_bound",
    "tests/engine/test_edits.py",
    "tests/engine/test_autograd.py::test_zero_derivatives_need_no_memory",
]
# These launch none of our kernels, or draw windows at random and compile for each. `make test` has them.
LEFT_OUT = "[reference or test_any_geometry"
DESCRIBE = """
import torch
from spconv_gs.backends.cutlass import toolchain
if not (torch.cuda.is_available() and torch.version.hip is None and toolchain.is_wanted()):
    raise SystemExit("error: this needs an NVIDIA GPU and the extra `cutlass`; on other hardware, run `make report`")
print(torch.cuda.get_device_name(), "with torch", torch.__version__)
"""


def never_compiled(cache):
    sources = "".join(path.read_text() for path in (ROOT / "spconv_gs/backends").rglob("*.py"))
    compiled = {path.name.partition("-")[0] for path in Path(cache).glob("kernels/*.cubin")}
    return sorted(set(re.findall(r"^@kernel\ndef (\w+)", sources, re.MULTILINE)) - compiled)


def main():
    _, options = argparse.ArgumentParser(description=__doc__).parse_known_args()
    workers, start = min(len(os.sched_getaffinity(0)), 16), time.monotonic()
    suite = ["-m", "pytest", "-q", "-rfE", f"-n{workers}", "--dist=worksteal", "-k", f"not ({LEFT_OUT})", *TESTS]
    with tempfile.TemporaryDirectory() as scratch:
        environment = {"SPCONV_GS_CACHE": scratch, "OMP_NUM_THREADS": "1"} | os.environ
        for arguments in (["-c", DESCRIBE], ["-m", "spconv_gs", "build"], [*suite, *options]):
            status = subprocess.call([sys.executable, *arguments], cwd=ROOT, env=environment)
            print(f"{time.monotonic() - start:.0f} s", flush=True)
            if status:
                return status
        if missing := never_compiled(environment["SPCONV_GS_CACHE"]):
            return f"no test compiled these kernels: {', '.join(missing)}"
    return 0


if __name__ == "__main__":
    sys.exit(main())
