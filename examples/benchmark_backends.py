"""Time the kernels of Triton and CUTLASS on a Hopper GPU, by channels and by level."""

import argparse
import statistics
import sys
from collections.abc import Callable
from pathlib import Path

import torch
from torch import Tensor

import spconv_gs as sg
from benchmark_network import read_points, voxels
from benchmarks import measure
from benchmarks.measure import DEVICE, DTYPE

BACKENDS = ("triton", "cutlass")
PASSES = ("forward", "input gradient", "weight gradient")
_CALLS, _REPLAYS = 10, 5


def gpu_us(call: Callable[[], Tensor]) -> float:
    """From a graph of several calls on the current stream, so that the host does not count."""
    graph, times = torch.cuda.CUDAGraph(), []
    graph.capture_begin()
    for _ in range(_CALLS):
        call()
    graph.capture_end()
    for _ in range(_REPLAYS):
        start, end = (torch.cuda.Event(enable_timing=True) for _ in range(2))
        start.record()
        graph.replay()
        end.record()
        end.synchronize()
        times.append(start.elapsed_time(end) * 1e3 / _CALLS)
    return statistics.median(times)


def passes_of(layer: torch.nn.Module, x: sg.SparseTensor, backend: str) -> list[Callable[[], Tensor]]:
    def forward(features: Tensor = x.features, learning: bool = False) -> Tensor:
        with sg.use_backend(backend, "fused"):
            return layer.requires_grad_(learning)(x.with_features(features)).features

    leaf = x.features.detach().requires_grad_()
    of_features, of_weight = forward(leaf), forward(learning=True)
    upstream = of_weight.detach()

    def gradient(y: Tensor, source: Tensor) -> Callable[[], Tensor]:
        return lambda: torch.autograd.grad(y, source.requires_grad_(), upstream, retain_graph=True)[0]

    return [forward, gradient(of_features, leaf), gradient(of_weight, *layer.parameters())]


def compare(x: sg.SparseTensor, channels: int) -> list[str]:
    x = x.with_features(torch.randn(len(x.coords), channels, device=DEVICE, dtype=DTYPE))
    layer, cells = sg.nn.SubMConv3d(channels, channels, 3, bias=False).to(DEVICE, DTYPE), []
    for name, first, second in zip(PASSES, *(passes_of(layer, x, backend) for backend in BACKENDS), strict=True):
        measure.check_equal(first().detach(), second().detach(), 2e-3, f"the back ends' results for the {name}")
        cells.append(f"{gpu_us(first):.0f} / {gpu_us(second):.0f}")
    return cells


def main(argv: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.ArgumentDefaultsHelpFormatter)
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


if __name__ == "__main__":
    main()
