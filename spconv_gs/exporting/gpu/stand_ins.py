"""Has this process take the CPU for a GPU on which nothing runs. It cannot be undone, so only the recorder calls it."""

import functools
import struct
import sys
from collections.abc import Callable
from typing import Any

import torch

from spconv_gs import backends, planning
from spconv_gs.backends.base import Backend, Kernel, Pass, Problem
from spconv_gs.backends.cutlass import libraries, toolchain
from spconv_gs.backends.cutlass.backend import Cutlass
from spconv_gs.backends.jit.binaries import Variant
from spconv_gs.backends.jit.launch import Launcher
from spconv_gs.backends.launcher import ABSENT
from spconv_gs.backends.triton.backend import Triton
from spconv_gs.exporting.gpu import Job
from spconv_gs.exporting.gpu.commands import Event, Launch, Recording
from spconv_gs.exporting.gpu.cutlass import Libraries, unbuilt
from spconv_gs.exporting.gpu.tensors import Tensors

# On constants, these need to run only once.
_REARRANGING = ("_prepare_weight", "_resize_lines", "_resize_weight")


class _Cutlass(Cutlass):
    def kernel(self, problem: Problem, which: Pass) -> Kernel:
        """Its libraries take a device's number."""
        return super().kernel(problem._replace(device=torch.device("cpu", 0)), which)


def install(job: Job, recording: Recording, tensors: Tensors) -> None:
    @functools.cache
    def choose(device: torch.device, dtype: torch.dtype) -> Backend:
        wanted = job.backend == "cutlass" or (job.backend == "auto" and toolchain.is_wanted())
        if not (wanted and job.target.hopper):
            return Triton()
        if reason := (backend := _Cutlass("fused", dtype, Triton(), job.backend == "auto")).refusal(device):
            raise unbuilt(reason)
        return backend

    def on_gpu(launcher: Launcher, device: torch.device, dtypes: Any) -> Callable[..., None]:
        return functools.partial(_launch, recording, launcher.variant(job.target, dtypes))

    _replace(backends, choose=choose)
    _replace(planning, fp32_precision=lambda: job.precision)
    _replace(libraries, library=functools.cache(Libraries(recording, tensors).library))
    _replace(libraries, architecture_of=lambda device: libraries.HOPPER)
    _replace(Launcher, _on_gpu=on_gpu)
    _replace(torch.cuda, current_stream=lambda device=None: recording.current, stream=recording.on)
    _replace(torch.cuda, Stream=recording.new_stream, Event=functools.partial(Event, recording))
    imported = {
        "target_of": lambda device: job.target,
        "current_stream": lambda index: recording.current.cuda_stream,
        "is_capturing": lambda: True,
        # It equals no other, so the engine never trades memory for work. Buffers end at their last use anyway.
        "stream_of": lambda index: object(),
    }
    for module in [module for name, module in sys.modules.items() if name.startswith("spconv_gs.")]:
        vars(module).update({name: new for name, new in imported.items() if name in vars(module)})


def _replace(holder: Any, **attributes: Any) -> None:
    for name, new in attributes.items():
        getattr(holder, name)  # It must be there.
        setattr(holder, name, new)


def _launch(recording: Recording, variant: Variant, programs: int, stream: Any, *arguments: Any) -> None:
    def made() -> Launch:
        binary = variant.binary()
        given = [(code, value) for code, value in zip(binary.arguments, arguments, strict=True) if code != ABSENT]
        parameters = b"".join(struct.pack(code, value).ljust(8, b"\0") for code, value in given)
        addresses = {8 * at: value for at, (code, value) in enumerate(given) if code == "P" and value}
        sizes, starts = [programs, 1, 1, binary.threads, 1, 1, binary.shared], [*range(0, len(parameters), 8)]
        return Launch(binary.cubin, binary.name, sizes, [], parameters, starts, addresses, {})

    if programs:
        variant.expect()
        addresses = [address for address in arguments[: len(variant.dtypes)] if address]
        recording.launch(stream, made, addresses, variant.function.__name__ in _REARRANGING)
