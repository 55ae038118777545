"""Run the suite and the benchmarks on this machine's accelerator, and write a report to send back."""

import argparse
import os
import platform
import subprocess
import sys
import time
from importlib import metadata
from pathlib import Path

import torch

ROOT = Path(__file__).parents[2]
sys.path.insert(0, str(ROOT))

import spconv_gs as sg  # noqa: E402
from helpers import DEVICE  # noqa: E402
from spconv_gs.backends import registry  # noqa: E402
from spconv_gs.backends.selfcheck import probes, verdicts  # noqa: E402

# The rest of the suite is about CUDA's streams and graphs, or about the CPU.
_ENGINE_TESTS = [f"tests/engine/test_{name}.py" for name in ("conv", "layers", "fused", "maps", "errors")]
NPU_TESTS = [*_ENGINE_TESTS, "-k", "triton or test_fused"]
MOST_LINES = 400


def steps():
    """Each is a process of its own, as a kernel that faults takes its process along."""
    found = {
        "Self-check": [__file__, "--self-check"],
        "Suite": ["-m", "pytest", "--quiet", "--tb=short", *(NPU_TESTS if DEVICE.type == "npu" else [])],
        "Layers and MinkUNet": ["-m", "spconv_gs", "benchmark", "network"],
    }
    baseline = {"Against the naive GEMM": ["-m", "spconv_gs", "benchmark", "baseline"]}
    return found | (baseline if DEVICE.type == "cuda" else {})


def self_check():
    failed = False
    for dtype in (torch.float16, torch.bfloat16, torch.float32):
        for family in probes.FAMILIES:
            triton = registry.load("triton", registry.Request(DEVICE, dtype))
            fault = verdicts.fault_of(family, probes.Probe(triton, DEVICE, dtype))
            print(f"{family}, {dtype}: {fault or 'passed'}", flush=True)
            failed |= fault is not None
    return int(failed)


def describe():
    stack = sorted({f"{each.name} {each.version}" for each in metadata.distributions() if _in_stack(each.name or "")})
    toolkit = f"ROCm {torch.version.hip}" if torch.version.hip else torch.version.cuda and f"CUDA {torch.version.cuda}"
    device = torch.get_device_module(DEVICE).get_device_name(DEVICE)
    system = f"Python {platform.python_version()} on {platform.platform()}"
    return "".join(f"- {line}\n" for line in (device, toolkit, *stack, f"spconv_gs {sg.__version__}", system) if line)


def _in_stack(name):
    return "triton" in name or name.replace("_", "-") in ("torch", "torch-npu")


def run(arguments, seconds):
    """Whether it passed, in words too, and what it printed."""
    environment = os.environ | {"PYTHONPATH": os.pathsep.join(filter(None, (str(ROOT), os.getenv("PYTHONPATH"))))}
    options = {"cwd": ROOT, "env": environment, "stdout": subprocess.PIPE, "stderr": subprocess.STDOUT}
    try:
        result = subprocess.run([sys.executable, *arguments], timeout=seconds, **options)
        outcome, output = f"FAILED with status {result.returncode}" if result.returncode else "passed", result.stdout
    except subprocess.TimeoutExpired as late:
        outcome, output = "FAILED to finish", late.stdout or b""
    lines = output.decode(errors="replace").splitlines()
    if len(lines) > MOST_LINES:
        lines[MOST_LINES // 2 : -MOST_LINES // 2] = [f"[{len(lines) - MOST_LINES} lines left out]"]
    return outcome, "\n".join(lines)


def main(argv=None):
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.ArgumentDefaultsHelpFormatter)
    parser.add_argument("--out", type=Path, default=Path("runs/report.md"), help="the report")
    parser.add_argument("--minutes", type=float, default=90, help="the most that each step may take")
    parser.add_argument("--self-check", action="store_true", help="only check each family of kernels, and print that")
    args = parser.parse_args(argv)
    if DEVICE.type == "cpu":
        sys.exit(
            f"error: torch {torch.__version__} finds no GPU or NPU; run this where your vendor's torch is installed"
        )
    if args.self_check:
        return self_check()
    text, passed = f"# spconv_gs on one machine\n\n{describe()}", True
    args.out.parent.mkdir(parents=True, exist_ok=True)
    args.out.write_text(text)
    for title, arguments in steps().items():
        print(f"{title}: ", end="", flush=True)
        start, (outcome, output) = time.monotonic(), run(arguments, 60 * args.minutes)
        print(summary := f"{outcome} after {time.monotonic() - start:.0f} s")
        text, passed = f"{text}\n## {title}: {summary}\n\n```\n{output}\n```\n", passed and outcome == "passed"
        args.out.write_text(text)
    print(f"Wrote {args.out}. Nothing was sent; its output may show paths on this machine.")
    return int(not passed)


if __name__ == "__main__":
    sys.exit(main())
