"""The tiles of NVIDIA's other GPUs, and their kernels on a Hopper GPU."""

import pytest
import torch

from epilogues import check_epilogue
from helpers import DEVICE, check_layer, cloud
from oracle import cube
from other_gpus import acting_as, crowded
from spconv_gs.backends import vendors
from spconv_gs.backends.launcher import Binary

on_hopper = pytest.mark.skipif(not vendors.target_of(DEVICE).hopper, reason="needs a GPU of compute capability 9.0")


@on_hopper
@pytest.mark.parametrize("channels", [(4, 32), (32, 64), (64, 64), (96, 96), (256, 128), (256, 136)], ids=str)
@pytest.mark.parametrize("dtype", [torch.float16, torch.float32], ids=str)
@pytest.mark.parametrize("architecture", ["sm_75", "sm_80", "sm_86", "sm_100"])
def test_their_kernels_give_the_right_numbers(architecture, dtype, channels):
    with acting_as(architecture, checked=False):
        check_layer("SubMConv", cloud(3000, (20, 20, 12)), cube(5 if channels[0] == 4 else 3), channels, dtype)
        check_epilogue(cloud(3000, (20, 20, 12)), channels, dtype)


@pytest.mark.parametrize(("needed", "programs"), [(32 * 1024, 3), (33 * 1024, 2), (50 * 1024, 1), (99 * 1024, 1)])
def test_hopper_holds_as_many_programs_as_a_smaller_processor(needed, programs):
    asked = crowded(Binary(b"", "kernel", 128, needed, ""), 100 * 1024).shared
    assert asked >= needed and 228 * 1024 // (asked + 1024) == programs


def test_a_kernel_that_the_other_gpu_could_not_hold_is_refused():
    with pytest.raises(RuntimeError, match="needs 101377 bytes of shared memory"):
        crowded(Binary(b"", "kernel", 128, 99 * 1024 + 1, ""), 100 * 1024)
