"""The tiles of NVIDIA's other GPUs, and their kernels on a Hopper GPU."""

import pytest
import torch

import spconv_gs as sg
from compile_ahead import recording, target_named
from epilogues import check_epilogue
from hardware import pretending
from helpers import DEVICE, check_layer, cloud, make_layer, sparse
from oracle import cube
from other_gpus import acting_as, crowded
from spconv_gs.backends import vendors
from spconv_gs.backends.launcher import Binary
from spconv_gs.backends.triton import targets

on_hopper = pytest.mark.skipif(not vendors.target_of(DEVICE).hopper, reason="needs a GPU of compute capability 9.0")


@on_hopper
@pytest.mark.parametrize("channels", [(4, 32), (32, 64), (64, 64), (96, 96), (256, 128), (256, 136)], ids=str)
@pytest.mark.parametrize("dtype", [torch.float16, torch.float32], ids=str)
@pytest.mark.parametrize("architecture", ["sm_75", "sm_80", "sm_86", "sm_100"])
def test_their_kernels_give_the_right_numbers(architecture, dtype, channels):
    with acting_as(architecture, checked=False):
        check_layer("SubMConv", cloud(3000, (20, 20, 12)), cube(5 if channels[0] == 4 else 3), channels, dtype)
        check_epilogue(cloud(3000, (20, 20, 12)), channels, dtype)


@on_hopper
@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16], ids=str)
@pytest.mark.parametrize("architecture", ["sm_80", "sm_86"])
def test_the_wide_tile_gives_the_bits_of_the_square_one(monkeypatch, architecture, dtype):
    coords, found = cloud(3000, (20, 20, 12)), []
    layer, x = make_layer("SubMConv", 256, 256, cube(3), dtype), sparse(coords, 256, dtype)
    for rounds in (8, 0):
        monkeypatch.setattr(targets, "_LEAST_ROUNDS", rounds)
        with acting_as(architecture, checked=False):
            y = layer(x).features
            found.append([y, *torch.autograd.grad(y, x.features, x.features)])
            check_epilogue(coords, (256, 256), dtype)
    assert all(map(torch.equal, *found))


@pytest.mark.skipif(DEVICE.type != "cpu", reason="a GPU could not launch another's kernels")
@pytest.mark.parametrize(("rows", "columns"), [(1024, 128), (1025, 256)])
def test_a_wide_tile_waits_for_a_cloud_that_fills_the_gpu(rows, columns):
    layer = make_layer("SubMConv", 64, 256, cube(3, ndim=2), torch.float16)
    x = sparse(torch.cartesian_prod(*map(torch.arange, (1, 33, 33)))[:rows].to(DEVICE), 64, torch.float16)
    with recording() as launches, pretending(target_named("sm_86")._replace(processors=1)), sg.use_backend("triton"):
        layer(x)
    assert [dict(launch.constants)["BN"] for launch in launches if launch.name == "fused_conv"] == [columns]


@pytest.mark.parametrize(("needed", "programs"), [(32 * 1024, 3), (33 * 1024, 2), (50 * 1024, 1), (99 * 1024, 1)])
def test_hopper_holds_as_many_programs_as_a_smaller_processor(needed, programs):
    asked = crowded(Binary(b"", "kernel", 128, needed, ""), 100 * 1024).shared
    assert asked >= needed and 228 * 1024 // (asked + 1024) == programs


def test_a_kernel_that_the_other_gpu_could_not_hold_is_refused():
    with pytest.raises(RuntimeError, match="needs 101377 bytes of shared memory"):
        crowded(Binary(b"", "kernel", 128, 99 * 1024 + 1, ""), 100 * 1024)
