"""What the kernels compile to for AMD's GPUs and NVIDIA's others, and the numbers that their tiles give."""

import functools

import pytest
import torch
import workloads

import spconv_gs as sg
from compile_ahead import compile_for, recording, target_named
from hardware import pretending
from helpers import check_layer, cloud, make_layer, skip_if_slow_on_a_cpu, sparse
from oracle import cube
from spconv_gs.backends import vendors
from spconv_gs.benchmarks.measure import computing_in

KB = 1024
# The shared memory that one program may have, the threads in a warp, and how a matrix instruction starts.
GPUS = {
    "gfx90a": (64 * KB, 64, "v_mfma"),
    "gfx942": (64 * KB, 64, "v_mfma"),
    "gfx950": (160 * KB, 64, "v_mfma"),
    "gfx1100": (64 * KB, 32, "v_wmma"),
    "gfx1201": (64 * KB, 32, "v_wmma"),
    "sm_80": (163 * KB, 32, "mma.sync"),
    "sm_86": (99 * KB, 32, "mma.sync"),
    "sm_89": (99 * KB, 32, "mma.sync"),
    "sm_100": (227 * KB, 32, ("tcgen05.mma", "mma.sync")),
    "sm_120": (99 * KB, 32, "mma.sync"),
}


@functools.cache
def launches_for(vendor):
    with recording() as launches, pretending(vendors.Target(vendor, "any", 100)):
        workloads.launch_all()
        with sg.use_backend("triton"):
            for dtype in workloads.DTYPES:
                sg.gs_gemm(*torch.ones(2, 8, 8, dtype=dtype))
            # Its norms can read their row count on the device.
            workloads.train(sg.optimize(workloads.other_layers()[:1], inplace=True), workloads.scan(), torch.float16)
        for precision in ("tf32", "fp32-full"):
            with computing_in(precision) as dtype:
                workloads.launch_all([dtype])
    kept = workloads.one_of_each_kind(launches, lambda launch: (launch.name, launch.pointers, dict(launch.constants)))
    return {launch: launches[launch] for launch in kept}


def faults_of(architecture, launches):
    shared, lanes, instruction = GPUS[architecture]
    for launch, kernel in compile_for(architecture, launches).items():
        precision, half = dict(launch.constants).get("PRECISION"), launch.pointers[0] != "float32"
        # Only CDNA multiplies whole fp32 in its matrix units.
        needs_matrix = precision is not None and (half or precision != "ieee" or instruction == "v_mfma")
        checks = {
            f"takes {kernel.shared} bytes of shared memory": kernel.shared > shared,
            "spills": kernel.spilled,
            f"has {kernel.lanes} lanes": kernel.lanes != lanes,
            "has no matrix instruction": needs_matrix and not any(op.startswith(instruction) for op in kernel.matrix),
            "rounds fp32": (kernel.matrix and not needs_matrix) or any("xf32" in op for op in kernel.matrix),
            "cannot address 2 GB": kernel.narrow_offsets,
        }
        yield from (f"{launch} {fault}" for fault, found in checks.items() if found)


@pytest.mark.parametrize("architecture", GPUS)
def test_minkunet_compiles_within_the_limits(architecture):
    # Each has the tiles of another here, and at least as much shared memory.
    skip_if_slow_on_a_cpu(architecture in ("gfx90a", "gfx950", "gfx1201", "sm_80", "sm_89"))
    vendor = target_named(architecture).vendor
    launches = launches_for(vendor)
    assert {"search", "fused_conv", "narrow_conv", "offset_conv", "_partial_sums", "normalise"} < {
        launch.name for launch in launches
    }
    assert {launch.pointers[-1] for launch in launches if launch.name == "row_gradients"} == {None, "int64"}
    assert vendor.lanes == GPUS[architecture][1]
    assert list(faults_of(architecture, launches)) == []


def one_layer(vendor):
    with recording() as launches, pretending(vendors.Target(vendor, "any", 100)), sg.use_backend("triton"):
        make_layer("SubMConv", 256, 256, cube(3), torch.float16)(sparse(cloud(9), 256, torch.float16))
    return {launch: call for launch, call in launches.items() if launch.name == "fused_conv"}


def test_an_oversized_tile_is_noticed():
    faults = list(faults_of("gfx1100", one_layer(vendors.RDNA._replace(conv=vendors.Tile(128, 256, 128, 4, 2)))))
    assert len(faults) == 2 and faults[0].endswith("shared memory") and faults[1].endswith("spills")


def test_a_launch_beyond_what_hip_takes_is_refused():
    ((launch, (_, numbers)),) = one_layer(vendors.CDNA).items()
    compile_for("gfx942", {launch: (2**24 - 1, numbers)})
    with pytest.raises(AssertionError, match="needs a launch of 4294967296 threads, and the GPU takes 4294967295"):
        compile_for("gfx942", {launch: (2**24, numbers)})


@pytest.mark.parametrize("architecture", ["gfx942", "gfx1100", "sm_86"])
@pytest.mark.parametrize("dataflow", ["fused", "per_offset"])
@pytest.mark.parametrize(("kind", "window"), [("SubMConv", cube(3, ndim=2)), ("InverseConv", cube(2, 2, ndim=2))])
def test_each_vendors_tiles_give_the_right_numbers(architecture, dataflow, kind, window):
    with pretending(target_named(architecture)._replace(processors=4)), sg.use_backend("triton", dataflow):
        check_layer(kind, cloud(150, (12, 12)), window, (72, 80), torch.float16)
