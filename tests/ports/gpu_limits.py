"""What each GPU allows, and the kernels that must keep within that."""

import functools
from unittest import mock

import torch
import workloads

import spconv_gs as sg
from compile_ahead import compile_for, recording
from hardware import pretending
from spconv_gs.backends.jit.releases import RELEASE
from spconv_gs.benchmarks.measure import computing_in

KB = 1024
# The shared memory that one program may have, the threads in a warp, and how a matrix instruction starts.
GPUS = {
    "gfx90a": (64 * KB, 64, "v_mfma"),
    "gfx942": (64 * KB, 64, "v_mfma"),
    "gfx950": (160 * KB, 64, "v_mfma"),
    "gfx1100": (64 * KB, 32, "v_wmma"),
    "gfx1201": (64 * KB, 32, "v_wmma"),
    "sm_70": (96 * KB, 32, "mma.sync"),
    "sm_75": (64 * KB, 32, "mma.sync"),
    "sm_80": (163 * KB, 32, "mma.sync"),
    "sm_86": (99 * KB, 32, "mma.sync"),
    "sm_87": (163 * KB, 32, "mma.sync"),
    "sm_89": (99 * KB, 32, "mma.sync"),
    "sm_90": (227 * KB, 32, ("wgmma.mma_async", "mma.sync")),
    "sm_100": (227 * KB, 32, ("tcgen05.mma", "mma.sync")),
    "sm_120": (99 * KB, 32, "mma.sync"),
}


@functools.cache
def launches_for(target):
    dtypes = [dtype for dtype in workloads.DTYPES if dtype is not torch.bfloat16 or target.has_bfloat16]
    with recording() as launches, pretending(target):
        workloads.launch_all(dtypes)
        with sg.use_backend("triton"):
            for dtype in dtypes:
                sg.gs_gemm(*torch.ones(2, 8, 8, dtype=dtype))
            # Its norms can read their row count on the device. No kernel runs, so it has no first result to check.
            with mock.patch("spconv_gs.inference.runner.agree", return_value=True):
                fast = sg.optimize(workloads.other_layers()[:1], inplace=True)
                workloads.train(fast, workloads.scan(), torch.float16)
        workloads.launch_for_export()
        workloads.launch_after_cutlass()
        for precision in ("tf32", "fp32-full"):
            with computing_in(precision) as dtype:
                workloads.launch_all([dtype])
    kept = workloads.one_of_each_kind(launches, lambda launch: (launch.name, launch.pointers, dict(launch.constants)))
    return {launch: launches[launch] for launch in kept}


def products_for(target):
    with recording() as launches, pretending(target):
        workloads.launch_products([torch.float16, torch.float32])
    return {launch: call for launch, call in launches.items() if launch.name in ("fused_conv", "_partial_sums")}


def stated_spill(architecture, launch, release):
    """The bytes that docs/ports.md states for Hopper, and docs/installation.md for an older Triton."""
    constants = dict(launch.constants)
    if architecture == "sm_90" and launch.name == "offset_conv":
        return 3600
    if architecture == "sm_90" and launch.name == "fused_conv" and launch.pointers[5] and constants["BN"] == 128:
        return 424
    return 64 * (release < (3, 4) and constants.get("PRECISION") in ("tf32", "bf16x6"))


def faults_of(architecture, launches, triton_folder=None, release=RELEASE):
    shared, lanes, instruction = GPUS[architecture]
    for launch, kernel in compile_for(architecture, launches, triton_folder).items():
        precision, half = dict(launch.constants).get("PRECISION"), launch.pointers[0] != "float32"
        # Only CDNA multiplies whole fp32 in its matrix units.
        needs_matrix = precision not in (None, "widened") and (half or precision != "ieee" or instruction == "v_mfma")
        checks = {
            f"takes {kernel.shared} bytes of shared memory": kernel.shared > shared,
            "spills": kernel.spilled > stated_spill(architecture, launch, release),
            f"has {kernel.lanes} lanes": kernel.lanes != lanes,
            "has no matrix instruction": needs_matrix and not any(op.startswith(instruction) for op in kernel.matrix),
            "rounds fp32": (kernel.matrix and not needs_matrix) or any("xf32" in op for op in kernel.matrix),
            "cannot address 2 GB": kernel.narrow_offsets,
        }
        yield from (f"{launch} {fault}" for fault, found in checks.items() if found)
