"""What the kernels compile to for AMD's GPUs and NVIDIA's others, and the numbers that their tiles give."""

import pytest
import torch
from gpu_limits import GPUS, faults_of, launches_for, products_for

import spconv_gs as sg
from compile_ahead import compile_for, recording, target_named
from epilogues import check_epilogue
from hardware import pretending
from helpers import check_layer, cloud, make_layer, skip_if_slow_on_a_cpu, sparse
from oracle import cube
from spconv_gs.backends import vendors


@pytest.mark.parametrize("architecture", GPUS)
def test_minkunet_compiles_within_the_limits(architecture):
    # The others differ from these in their products alone, or not at all.
    skip_if_slow_on_a_cpu(architecture not in ("gfx942", "gfx1100", "sm_86"))
    vendor = target_named(architecture).vendor
    launches = launches_for(target_named(architecture))
    assert {"search", "fused_conv", "narrow_conv", "offset_conv", "_partial_sums", "normalise"} < {
        launch.name for launch in launches
    }
    assert {launch.pointers[-1] for launch in launches if launch.name == "row_gradients"} == {None, "int64"}
    assert vendor.lanes == GPUS[architecture][1]
    assert list(faults_of(architecture, launches)) == []


@pytest.mark.parametrize("architecture", ["sm_75", "sm_80", "sm_100", "sm_120"])
def test_the_products_compile_within_the_limits(architecture):
    products = products_for(target_named(architecture))
    assert len(products) > 20 and list(faults_of(architecture, products)) == []


def test_a_tile_beyond_blackwells_tensor_memory_is_refused():
    ((launch, call),) = one_layer(vendors.HOPPER).items()
    wide = dict(launch.constants) | {"OUT_CHANNELS": 1024, "BM": 128, "BN": 1024, "BK": 16}
    with pytest.raises(AssertionError, match="needs 1024 columns of Blackwell's tensor memory"):
        compile_for("sm_100", {launch._replace(constants=tuple(wide.items()), options=(8, 1)): call})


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


@pytest.mark.parametrize("architecture", ["gfx942", "gfx1100", "sm_75", "sm_86"])
@pytest.mark.parametrize("dataflow", ["fused", "per_offset"])
@pytest.mark.parametrize(("kind", "window"), [("SubMConv", cube(3, ndim=2)), ("InverseConv", cube(2, 2, ndim=2))])
def test_each_vendors_tiles_give_the_right_numbers(architecture, dataflow, kind, window):
    with pretending(target_named(architecture)._replace(processors=4)), sg.use_backend("triton", dataflow):
        check_layer(kind, cloud(150, (12, 12)), window, (72, 80), torch.float16)


@pytest.mark.parametrize("architecture", ["sm_86", "sm_100"])
@pytest.mark.parametrize("channels", [(16, 80), (16, 250)], ids=str)
def test_an_epilogue_in_pieces_gives_the_right_numbers(architecture, channels):
    with pretending(target_named(architecture)._replace(processors=4)), sg.use_backend("triton"):
        check_epilogue(cloud(150, (12, 12)), channels, torch.float16)
