"""Which kernels and tiles a layer gets, what its plan prints, and the cache and the log. None of this needs a GPU."""

import logging
import re
from unittest import mock

import pytest
import torch

import spconv_gs as sg
from hardware import forget_plans, nvidia_gpu
from helpers import DEVICE, cloud, sparse
from spconv_gs import planning
from spconv_gs.backends.base import Problem
from spconv_gs.backends.cutlass import libraries, toolchain

GPU, HALF = torch.device("cuda", 0), torch.float16
pytestmark = pytest.mark.skipif(DEVICE.type == "npu", reason="these need the Triton that GPUs use")


@pytest.fixture
def planned(monkeypatch):
    """Plans for an NVIDIA GPU with the extra `cutlass`. A mode is "fp16", or how fp32 is multiplied."""

    def plan(major, request, mode, *sizes):
        dtype, precision = (HALF, "ieee") if mode == "fp16" else (torch.float32, mode)
        with nvidia_gpu(major), sg.use_backend(*request.split(":")), torch.no_grad():
            return planning.plan(Problem.uniform(GPU, dtype, *sizes, precision))

    monkeypatch.setattr(torch, "empty", lambda *size, device, empty=torch.empty, **rest: empty(*size, **rest))
    monkeypatch.setattr(toolchain, "is_wanted", lambda: True)
    monkeypatch.setattr(libraries, "load_family", mock.MagicMock())
    monkeypatch.setattr(libraries, "library", mock.MagicMock())
    monkeypatch.setattr(toolchain, "find", mock.Mock())
    return plan


def in_short(kernel):
    """The start of its name, its tiles, its warps and its stages."""
    backend, name = re.match(r"(\w+) ([a-z]+)", kernel.description).groups()
    tiles = "|".join(re.findall(r"tile (\w+)", kernel.description))
    settings = "".join(re.findall(r"(\d+ [ws])(?:arp|tage)", kernel.description)).replace(" ", "")
    return " ".join(filter(None, [f"{backend[0]}.{name}", tiles, settings]))


# Compute capability, request, mode, offsets, groups, in, out: forward; input gradient; weight gradient.
PINNED = """
9 auto fp16 125 1 4 32: t.narrow 64x32x64 4w1s; t.fused 128x16x32 4w7s; t.partial 32x16x64 2w5s
9 auto fp16 27 1 4 32: t.fused 128x32x16 4w7s; t.fused 128x16x32 4w7s; t.partial 32x16x64 2w5s
9 auto fp16 27 1 32 32: t.fused 128x32x32 4w7s; t.fused 128x32x32 4w7s; t.partial 32x32x64 2w5s
9 auto fp16 27 1 64 64: t.fused 128x64x64 4w5s; t.fused 128x64x64 4w5s; t.partial 64x64x64 4w5s
9 auto fp16 27 1 64 128: t.fused 128x128x64 4w5s; c.fused 256x64; t.partial 128x64x64 4w5s
9 auto fp16 27 1 65 60: c.fused 256x64; t.fused 128x128x64 4w5s; t.partial 64x128x64 4w5s
9 auto fp16 27 1 96 96: c.fused 256x96; c.fused 256x96; c.fused 128x96
9 auto fp16 27 1 128 256: c.fused 128x256|128x128; c.fused 128x128; t.partial 128x128x64 4w5s
9 auto fp16 27 1 256 128: c.fused 128x128; c.fused 128x256|128x128; c.fused 128x256
9 auto fp16 8 3 129 96: c.fused 256x96; c.fused 128x192; c.fused 128x192
9 auto fp16 1 1 256 256: c.fused 128x256|128x128; c.fused 128x256|128x128; c.fused 128x256
9 auto bf16x3 27 1 96 64: t.fused 64x64x32 4w5s; t.fused 64x96x32 4w5s; t.partial 64x96x32 4w5s
9 auto bf16x3 27 1 96 256: c.fused 128x128; c.fused 128x96; t.partial 128x96x64 8w5s
9 auto bf16x6 27 1 96 96: t.fused 64x96x32 4w5s; t.fused 64x96x32 4w5s; t.partial 128x96x64 8w5s
9 auto tf32 27 1 128 128: t.fused 128x128x32 4w5s; t.fused 128x128x32 4w5s; t.partial 128x128x64 8w5s
9 auto fp16 27 3 1 1: t.weighted 128x16x1 4w1s; t.weighted 128x16x1 4w1s; t.depthwise 1x16x64 4w1s
9 triton fp16 27 1 256 256: t.fused 128x128x64 4w5s; t.fused 128x128x64 4w5s; t.partial 128x256x64 8w5s
9 cutlass fp16 1 1 3 16: c.fused 256x64; c.fused 256x64; c.fused 128x96
9 cutlass bf16x3 27 1 16 16: c.fused 128x96; c.fused 128x96; t.partial 16x16x32 1w5s
9 auto:per_offset bf16x3 27 1 96 96: t.offset 64x64x32 4w2s; t.offset 64x64x32 4w2s; t.partial 128x96x64 8w5s
8 auto fp16 27 1 256 256: t.fused 128x128x64 4w5s; t.fused 128x128x64 4w5s; t.partial 128x256x64 8w5s
8 auto fp16 27 1 64 64: t.fused 128x64x64 4w5s; t.fused 128x64x64 4w5s; t.partial 64x64x64 2w5s
8 auto bf16x6 27 1 96 96: t.fused 64x96x32 4w5s; t.fused 64x96x32 4w5s; t.partial 64x96x32 4w5s
8 cutlass fp16 27 1 96 96: c.offset; c.offset; c.offset
"""


@pytest.mark.parametrize("line", PINNED.strip().split("\n"), ids=lambda line: line.partition(": ")[0])
def test_each_layer_keeps_its_kernels_and_tiles(planned, line):
    layer, wanted = line.split(": ")
    major, request, mode, *sizes = layer.split()
    plan = planned(int(major), request, mode, *map(int, sizes))
    assert "; ".join(map(in_short, plan.kernels.values())) == wanted


def test_a_plan_prints_its_kernels_its_padding_and_who_declined(planned):
    assert str(planned(9, "auto", "bf16x3", 27, 1, 60, 100)).split("\n  ") == [
        "60 -> 100 channels, 1 group(s), 27 offset(s) on cuda:0; "
        "input float32, weight float32, output float32, math mode bf16x3",
        "forward: triton fused_conv in bf16x3, tile 64x128x32, 4 warp(s), 5 stage(s); padded to 64 -> 104 channels; "
        "cutlass declined: it is slower with these channels",
        "input gradient: triton fused_conv in bf16x3, tile 64x64x32, 4 warp(s), 5 stage(s); "
        "padded to 64 -> 104 channels; cutlass declined: it is slower with these channels",
        "weight gradient: triton partial_sums in bf16x3, tile 128x64x32, 4 warp(s), 5 stage(s); "
        "padded to 64 -> 104 channels; cutlass declined: it has no weight gradient in fp32",
    ]


@pytest.mark.parametrize(
    ("layer", "text"),
    [
        (
            (8, "auto", "fp16", 27, 1, 96, 96),
            "cutlass declined: its fused dataflow needs a GPU of compute capability 9",
        ),
        ((9, "auto:per_offset", "fp16", 27, 1, 96, 96), "cutlass declined: its per_offset dataflow runs only when"),
        ((9, "auto", "tf32", 27, 1, 96, 96), "cutlass declined: it has no math mode tf32"),
        ((9, "auto", "bf16x3", 1, 1, 96, 96), "cutlass declined: it is slower with one offset"),
        ((9, "cutlass", "fp16", 27, 96, 1, 1), "cutlass declined: it has no depthwise kernels"),
        ((9, "triton", "fp16", 27, 1, 96, 96), "no other back end was asked, as triton is forced"),
        ((9, "auto", "fp16", 27, 1, 3, 16), "padded to 4 -> 16 channels"),
        ((9, "cutlass", "bf16x6", 27, 1, 3, 16), "padded to 8 -> 16 channels"),
    ],
)
def test_a_plan_gives_reasons(planned, layer, text):
    assert text in str(planned(*layer))


@pytest.mark.parametrize(
    ("layer", "message"),
    [
        (("triton", "fp16", 8192, 1, 512, 512), "the triton back end takes up to 2147483647 weights"),
        (("cutlass", "fp16", 8192, 1, 512, 512), "the cutlass back end takes up to 2147483647 weights"),
        (("cutlass", "fp16", 3, 65536, 8, 8), "takes up to 65535 groups, got 65536"),
    ],
)
def test_limits(planned, layer, message):
    with pytest.raises(ValueError, match=message):
        planned(9, *layer)


def test_an_output_of_another_dtype_is_refused():
    with pytest.raises(ValueError, match=r"none can run .*input float16, weight float16, output float32"):
        planning.plan(Problem.uniform(DEVICE, HALF, 3, 1, 4, 4)._replace(output_dtype=torch.float32))


def test_all_that_decides_a_plan_is_in_its_key(monkeypatch):
    def plan(features=torch.float32, weight=torch.float32, size=(8, 3, 4), groups=1, device=DEVICE):
        return planning.plan_for(torch.empty(0, dtype=features, device=device), torch.empty(size, dtype=weight), groups)

    with sg.use_backend("reference"):
        plans = [plan(), plan(HALF), plan(HALF, HALF), plan(size=(8, 5, 4)), plan(groups=2), plan(device="meta")]
        assert plan() is plans[0] is plan(size=(8, 1, 3, 4)) is planning.plan(plans[0].problem)
        assert plans[1].problem == (DEVICE, HALF, torch.float32, HALF, 3, 1, 4, 8, "ieee")
        monkeypatch.setattr(planning, "tf32_requested", True)
        plans.append(plan())
    with sg.use_backend("reference", "fused"):
        plans.append(plan())
    assert len(set(plans)) == len(plans)


def test_each_choice_is_logged_once(caplog):
    forget_plans()
    layers = torch.nn.Sequential(*(sg.nn.SubMConv1d(4, channels, 3) for channels in (4, 4, 8))).to(DEVICE).double()
    with caplog.at_level(logging.INFO, "spconv_gs"):
        for rows in (5, 9):
            layers(sparse(cloud(rows, (30,)), 4, torch.float64)).features.sum().backward()
    choice, *plans = caplog.messages
    assert choice.startswith(f"layers in torch.float64 on {DEVICE}: the reference back end\n  cutlass declined: ")
    assert [plan[:15] for plan in plans] == ["4 -> 4 channels", "4 -> 8 channels"]
    assert "triton declined: it computes in float16, bfloat16 or float32, not torch.float64" in plans[0]
