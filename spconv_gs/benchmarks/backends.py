"""Time the kernels of Triton and CUTLASS on a Hopper GPU, by channels and by level."""

import sys
from pathlib import Path

import torch

import spconv_gs as sg
from spconv_gs.benchmarks import measure
from spconv_gs.benchmarks.inputs import parser_for, read_points, voxels
from spconv_gs.benchmarks.measure import DEVICE, DTYPE
from spconv_gs.benchmarks.passes import PASSES, gpu_us, passes_of

BACKENDS = ("triton", "cutlass")


def compare(x: sg.SparseTensor, channels: int) -> list[str]:
    x = x.with_features(torch.randn(len(x.coords), channels, device=DEVICE, dtype=DTYPE))
    layer, cells = sg.nn.SubMConv3d(channels, channels, 3, bias=False).to(DEVICE, DTYPE), []
    for name, first, second in zip(PASSES, *(passes_of(layer, x, backend) for backend in BACKENDS), strict=True):
        measure.check_equal(first().detach(), second().detach(), 2e-3, f"the back ends' results for the {name}")
        cells.append(f"{gpu_us(first):.0f} / {gpu_us(second):.0f}")
    return cells


def main(argv: list[str] | None = None) -> None:
    parser = parser_for("backends", __doc__)
    parser.add_argument("scan", nargs="?", type=Path, help="a point cloud in any format; else one is generated")
    parser.add_argument("--voxel-size", type=float, default=0.5, help="0.05 suits a driving scan")
    parser.add_argument("--batch", type=int, default=1, help="copies of the scan")
    parser.add_argument("--channels", type=int, nargs="+", default=[32, 64, 96, 128, 192, 256], help="in and out")
    parser.add_argument("--levels", type=int, nargs="+", default=[0, 2, 4], help="how often the voxel size is doubled")
    args = parser.parse_args(argv)
    if min(args.batch, *args.channels) < 1 or min(args.levels) < 0:
        parser.error("--batch and --channels must be positive, and --levels must not be negative")
    if not measure.ON_GPU:
        sys.exit("error: it needs a Hopper GPU")
    torch.manual_seed(0)
    print(f"{measure.describe()}; a 3x3x3 layer's GPU time in µs, {' / '.join(BACKENDS)}")
    print(f"{'voxels':>9}{'channels':>10}" + "".join(f"{name:>18}" for name in PASSES))
    try:
        points = read_points(args.scan)
        with torch.cuda.stream(torch.cuda.Stream()):
            for level in args.levels:
                coords = voxels(points, args.voxel_size * 2**level, args.batch)
                x = sg.SparseTensor(torch.empty(len(coords), 1, device=DEVICE, dtype=DTYPE), coords)
                for channels in args.channels:
                    cells = "".join(f"{cell:>18}" for cell in compare(x, channels))
                    print(f"{len(coords):>9}{channels:>10}{cells}", flush=True)
    except (ValueError, OSError, RuntimeError) as error:
        sys.exit(f"error: {error}")
