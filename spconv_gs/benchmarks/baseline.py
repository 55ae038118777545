"""GFLOP/s of a 3x3x3 submanifold layer on the tiled kernels, beside a GEMM with one thread for each output."""

import sys
from pathlib import Path

import torch
from torch import Tensor

import kernel_maps
import spconv_gs as sg
from spconv_gs.benchmarks import measure, naive
from spconv_gs.benchmarks.inputs import parser_for, read_points, voxels
from spconv_gs.benchmarks.measure import DEVICE

COLUMNS = ("naive dense", "naive sparse", "tiled fp32", "speed-up", "tiled fp16", "speed-up")


@torch.no_grad()
def compare(baseline: naive.NaiveConv, coords: Tensor, channels: int, runs: int) -> list[float]:
    """A figure for each column, once every result is known to be right."""
    pairs, rows = naive.Pairs.of(kernel_maps.build(coords, 3, submanifold=True)), len(coords)
    layer = sg.nn.SubMConv3d(channels, channels, 3, bias=False).to(DEVICE)
    x = sg.SparseTensor(torch.randn(rows, channels, device=DEVICE), coords)
    features, weight, matrix = x.features, layer.weight.clone(), torch.randn(channels, channels, device=DEVICE)
    dense = naive.Pairs(None, None, [0, rows])
    measure.check_equal(baseline(features, matrix, dense), features @ matrix.T, 1e-5, "the baseline and torch")
    wanted = baseline(features, weight, pairs)

    def rate(products: int, ms: float) -> float:
        return 2 * products * channels**2 / ms / 1e6

    def tiled(dtype: torch.dtype, tolerance: float) -> float:
        rounded = x.to(dtype)
        measure.check_equal(layer.to(dtype)(rounded).features, wanted, tolerance, "the tiled kernels and the baseline")
        return rate(pairs.starts[-1], measure.wall_ms(lambda: layer(rounded), runs))

    plain = rate(rows, measure.wall_ms(lambda: baseline(features, matrix, dense), runs))
    sparse = rate(pairs.starts[-1], measure.wall_ms(lambda: baseline(features, weight, pairs), runs))
    single, half = tiled(torch.float32, 1e-5), tiled(torch.float16, 2e-3)
    return [plain, sparse, single, single / sparse, half, half / sparse]


def main(argv: list[str] | None = None) -> None:
    parser = parser_for("baseline", __doc__)
    parser.add_argument("scan", nargs="?", type=Path, help="a point cloud in any format; else one is generated")
    parser.add_argument("--voxel-size", type=float, default=0.5, help="0.05 suits a driving scan")
    parser.add_argument("--channels", type=int, nargs="+", default=[32, 64, 128, 256], help="in and out")
    parser.add_argument("--runs", type=int, default=21, help="timed calls, of which the median counts")
    args = parser.parse_args(argv)
    if min(args.runs, *args.channels) < 1:
        parser.error("--channels and --runs must be positive")
    if DEVICE.type != "cuda" or sys.platform != "linux":
        sys.exit("error: the baseline needs Linux, and an AMD or NVIDIA GPU")
    torch.manual_seed(0)
    try:
        coords = voxels(read_points(args.scan), args.voxel_size, 1)
        baseline = naive.NaiveConv(naive.compiler_for(naive.architecture()))
    except (ValueError, OSError) as error:
        sys.exit(f"error: {error}")
    print(f"{args.scan or 'A synthetic scene'}: {len(coords)} voxels; {torch.cuda.get_device_name()}")
    print("GFLOP/s over existing pairs, in wall time with the map cached. The baseline computes in fp32.")
    print(f"{'channels':>8}" + "".join(f"{name:>14}" for name in COLUMNS))
    for channels in args.channels:
        figures = compare(baseline, coords, channels, args.runs)
        print(f"{channels:>8}" + "".join(f"{figure:>14.1f}" for figure in figures), flush=True)
    print("Results were checked equal.")
