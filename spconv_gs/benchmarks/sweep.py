"""Time a layer's three passes on a GPU over precisions, widths and windows, and mark those that are out of line."""

import itertools
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

import torch

import spconv_gs as sg
from spconv_gs.benchmarks import measure
from spconv_gs.benchmarks.inputs import parser_for, read_points, voxels
from spconv_gs.benchmarks.measure import DEVICE
from spconv_gs.benchmarks.passes import PASSES, gpu_us, passes_of

CHANNELS = [4, 7, 16, 24, 32, 48, 64, 80, 96, 99, 128, 160, 192, 256, 384, 512, 1024]
# Beside the 3x3x3 submanifold layer of equal widths: (layer, size, stride, groups, inputs, outputs).
OTHERS = [
    *(("SubMConv3d", 3, 1, 1, *pair) for pair in [(4, 32), (32, 4), (16, 128), (128, 16), (32, 64), (128, 96)]),
    *(("SubMConv3d", size, 1, 1, 64, 64) for size in (1, 2, 5, 7)),
    *(("SubMConv3d", 3, 1, groups, 64, 64) for groups in (4, 64)),
    *((layer, size, 2, 1, 64, 64) for layer in ("Conv3d", "InverseConv3d", "ConvTranspose3d") for size in (2, 3)),
    ("Conv3d", 3, 1, 1, 64, 64),
    ("Conv3d", 4, 4, 1, 64, 64),
]
# The passes do the same arithmetic. Launches alone account for some microseconds.
_MOST_RATIO, _SLACK_US = 2.5, 15


class Layer(NamedTuple):
    kind: str
    size: int
    stride: int
    groups: int
    inputs: int
    outputs: int

    def __str__(self) -> str:
        groups = f", {self.groups} groups" if self.groups > 1 else ""
        return f"{self.kind}({self.inputs}, {self.outputs}, {self.size}, {self.stride}{groups})"

    def times(self, coords: torch.Tensor, dtype: torch.dtype, backend: str) -> list[float]:
        x = sg.SparseTensor(torch.randn(len(coords), self.inputs, device=DEVICE, dtype=dtype), coords)
        if self.kind == "InverseConv3d":
            x = sg.nn.MaxPool3d(self.size, self.stride)(x)
        shape = (self.inputs, self.outputs, self.size, self.stride)
        layer = getattr(sg.nn, self.kind)(*shape, groups=self.groups, bias=False).to(DEVICE, dtype)
        passes = passes_of(layer, x, backend)
        for name, call, right in zip(PASSES, passes, passes_of(layer, x, "reference"), strict=True):
            measure.check_equal(call().detach(), right().detach(), 2e-2, f"{self}: the {name} and the reference's")
        return [gpu_us(call) for call in passes]


def marks_of(times: list[float], wider: list[float] | None) -> Iterator[str]:
    for place, (name, us) in enumerate(zip(PASSES, times, strict=True)):
        if us > _MOST_RATIO * min(times) + _SLACK_US:
            yield f"{name} {us / min(times):.1f}x the fastest pass"
        elif wider and us > 1.5 * wider[place] + _SLACK_US:
            yield f"{name} {us / wider[place]:.1f}x the wider layer's"


def main(argv: list[str] | None = None) -> None:
    parser = parser_for("sweep", __doc__)
    parser.add_argument("scan", nargs="?", type=Path, help="a point cloud in any format; else one is generated")
    parser.add_argument("--voxel-size", type=float, default=0.5, help="0.05 suits a driving scan")
    parser.add_argument("--channels", type=int, nargs="*", default=CHANNELS, help="in and out, of a 3x3x3 layer")
    parser.add_argument("--only-widths", action="store_true", help="leave out the other windows and unequal widths")
    parser.add_argument("--precisions", nargs="+", choices=measure.PRECISIONS, default=list(measure.PRECISIONS))
    parser.add_argument("--backend", choices=["auto", "triton", "cutlass"], default="auto")
    args = parser.parse_args(argv)
    if min(args.channels, default=1) < 1:
        parser.error("--channels must be positive")
    if not measure.ON_GPU:
        sys.exit("error: it needs a GPU")
    torch.manual_seed(0)
    widths = [Layer("SubMConv3d", 3, 1, 1, width, width) for width in sorted(args.channels, reverse=True)]
    others = [] if args.only_widths else list(itertools.starmap(Layer, OTHERS))
    try:
        coords = voxels(read_points(args.scan), args.voxel_size, 1)
        for precision in args.precisions:
            print(f"{len(coords)} voxels; {measure.describe(precision)}; GPU time in µs")
            print(f"{'(in, out, size, stride)':<38}" + "".join(f"{name:>17}" for name in PASSES))
            wider = None
            with measure.computing_in(precision) as dtype, torch.cuda.stream(torch.cuda.Stream()):
                for layer in widths + others:
                    times = layer.times(coords, dtype, args.backend)
                    marks = "; ".join(marks_of(times, wider if layer in widths else None))
                    print(f"{layer!s:<38}" + "".join(f"{us:>17.0f}" for us in times), f"  {marks}", flush=True)
                    wider = times
    except (ValueError, OSError) as error:
        sys.exit(f"error: {error}")
