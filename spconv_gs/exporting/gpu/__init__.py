"""A network's records for an NVIDIA GPU: the launches of one padded pass of the engine.

They are recorded in a process of its own, which takes the CPU for the target. So it needs no GPU, and the caller's
process keeps its plans, streams and memory as they are.
"""

import importlib.util
import os
import pickle
import re
import subprocess
import sys
from pathlib import Path
from typing import NamedTuple

import torch

from spconv_gs import backends, planning
from spconv_gs.backends import vendors
from spconv_gs.backends.base import Precision
from spconv_gs.exporting.network import Network, Unexportable

RECORDER = [sys.executable, "-m", f"{__name__}.recorder"]
# The recorder's exit code for a `ValueError`, whose message is then all of its output.
REFUSED = 3
_ARCHITECTURES = (70, 75, 80, 86, 87, 89, 90, 100, 103, 110, 120, 121)
# An H100's. Only Hopper's kernels are sized by it, and they are right with any.
_PROCESSORS = 132


class Job(NamedTuple):
    network: Network
    target: vendors.Target
    path: Path
    precision: Precision
    backend: str


def target_named(name: str) -> vendors.Target | None:
    """None for the CPU."""
    if name == "cpu":
        return None
    if re.fullmatch(r"cuda(:\d+)?", name):
        if not torch.cuda.is_available() or torch.version.hip is not None:
            raise ValueError(f'target "{name}" needs an NVIDIA GPU at hand: without one, name its architecture')
        target = vendors.target_of(torch.device(name))
    else:
        target = vendors.Target(vendors.gpu_vendor(name), name, _PROCESSORS)
    if target.architecture not in (known := [f"sm_{number}" for number in _ARCHITECTURES]):
        raise ValueError(f"target must be cpu, cuda or one of {', '.join(known)}, got {target.architecture!r}")
    if importlib.util.find_spec("triton") is None:
        raise ValueError(f"a file for a GPU needs Triton to compile it: {vendors.how_to_install(torch.device('cpu'))}")
    return target


def write(network: Network, target: vendors.Target, path: Path) -> None:
    job = Job(network, target, path, planning.fp32_precision(), backends.requested())
    if job.backend not in ("auto", *backends.ON_TRITON):
        raise ValueError(f"a GPU's file holds the fused kernels of triton or cutlass, and {job.backend} is forced")
    dtypes = {value.dtype for step in network.steps for value in (*step.reads, *step.writes)}
    if torch.bfloat16 in dtypes and not target.has_bfloat16:
        raise Unexportable(f"cannot export for {target.architecture}: it has no bfloat16; use float16")
    environment = os.environ | {"PYTHONPATH": os.pathsep.join(sys.path), "CUDA_VISIBLE_DEVICES": ""}
    environment.pop("TRITON_INTERPRET", None)
    done = subprocess.run(RECORDER, input=pickle.dumps(job), capture_output=True, env=environment, check=False)
    if done.returncode == REFUSED:
        raise Unexportable(f"cannot export for {target.architecture}: {done.stdout.decode().strip()}")
    if done.returncode:
        failure = done.stderr.decode(errors="replace").strip()[-4000:]
        raise RuntimeError(f"recording the kernels for {target.architecture} ended with {done.returncode}:\n{failure}")
