"""Time layers and MinkUNet on a scan, beside spconv where it is installed, and against the hardware's floor."""

import argparse
import copy
import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

import kernel_maps
import spconv_gs as sg
from spconv_gs.benchmarks import measure, peer
from spconv_gs.benchmarks.inputs import parser_for, read_points, voxels
from spconv_gs.benchmarks.measure import DEVICE, ON_GPU, Ceilings

_NETWORK_STRIDE = 16


class Work(NamedTuple):
    """Operations on pairs that exist, and the least time that they or their bytes allow."""

    flop: float
    floor_ms: float


@torch.no_grad()
def work_of(model: nn.Module, x: sg.SparseTensor, ceilings: Ceilings) -> Work:
    parts = []

    def count(conv: Any, inputs: tuple[sg.SparseTensor], y: sg.SparseTensor) -> None:
        features = inputs[0].features
        pairs = max(len(features), len(y.features))  # size 2, stride 2: one for each fine voxel
        if isinstance(conv, sg.nn.SubMConv3d):
            pairs = kernel_maps.build(y.coords, conv.kernel_size, submanifold=True).to_scipy().nnz
        flop = 2 * pairs * conv.in_channels * conv.out_channels
        parts.append(Work(flop, ceilings.floor_ms(flop, features.nbytes + y.features.nbytes + conv.weight.nbytes)))

    kinds = (sg.nn.SubMConv3d, sg.nn.Conv3d, sg.nn.InverseConv3d)
    hooks = [module.register_forward_hook(count) for module in model.modules() if isinstance(module, kinds)]
    model(x)
    for hook in hooks:
        hook.remove()
    return Work(*map(sum, zip(*parts, strict=True)))


def time_model(model: nn.Module, make_input: Callable[[], Any], training: bool, runs: int) -> float:
    model.train(training)

    def call() -> None:
        x = make_input()
        with torch.set_grad_enabled(training):
            out = model(x).features
        if training:
            leaves = [leaf for leaf in (x.features, *model.parameters()) if leaf.requires_grad]
            torch.autograd.grad(out, leaves, out.detach())

    return measure.wall_ms(call, runs)


def report(
    name: str, ours: nn.Module, theirs: nn.Module | None, x: sg.SparseTensor, ceilings: Ceilings, runs: int
) -> None:
    """A layer keeps its map from call to call, and a network builds its own."""
    features, coords, cached = x.features, x.coords, not isinstance(ours, sg.models.MinkUNet)
    work = work_of(ours.eval(), x, ceilings)
    engines = [(ours, lambda: x if cached else sg.SparseTensor(features, coords))]
    if theirs is not None:
        make = peer.tensor_maker(coords)
        with torch.no_grad():
            y = theirs.eval()(make(features))
            measure.check_equal(ours(x).features, y.features, 2e-2, f"{name}: our results and spconv's")
        # spconv builds the map for the backward pass only in training mode.
        mapped: Any = theirs.train()(make(features)).replace_feature(features) if cached else None
        engines.append((theirs, lambda: mapped if cached else make(features)))
    for training, passes, label in ((False, 1, "forward"), (True, 3, "forward + backward")):
        # spconv's CPU build has no backward.
        ms, *peer_ms = (time_model(*engine, training, runs) for engine in engines[: 2 if ON_GPU or not training else 1])
        floor, rate = passes * work.floor_ms, passes * work.flop / ms / 1e9
        versus = f"{peer_ms[0]:>11.3f}{peer_ms[0] / ms:>9.1f}x" if peer_ms else ""
        print(
            f"{name + ', ' + label:<46}{ms:>10.3f}{rate:>10.3g}{floor:>10.3f}{ms / floor:>10.1f}x{versus}", flush=True
        )


def table(
    network: sg.models.MinkUNet, coords: Tensor, dtype: torch.dtype, args: argparse.Namespace, ceilings: Ceilings
) -> None:
    print(f"{'wall time':<46}{'ms':>10}{'TFLOP/s':>10}{'floor ms':>10}{'over floor':>11}", end="")
    print(f"{'spconv ms':>11}{'speed-up':>10}" if peer.INSTALLED else "")

    def random_input(channels: int, needs_gradient: bool) -> sg.SparseTensor:
        features = torch.randn(len(coords), channels, device=DEVICE, dtype=dtype, requires_grad=needs_gradient)
        return sg.SparseTensor(features, coords)

    for channels in args.channels:
        conv = sg.nn.SubMConv3d(channels, channels, 3, bias=False).to(DEVICE, dtype)
        twin = peer.layer(conv, "subm") if peer.INSTALLED else None
        report(f"3x3x3, {channels} channels", conv, twin, random_input(channels, True), ceilings, args.runs)
    twin = peer.MinkUNet(network) if peer.INSTALLED else None
    report(f"MinkUNet{args.variant} with maps", network, twin, random_input(4, False), ceilings, args.runs)


def main(argv: list[str] | None = None) -> None:
    parser = parser_for("network", __doc__)
    parser.add_argument("scan", nargs="?", type=Path, help="a point cloud in any format; else one is generated")
    parser.add_argument("--voxel-size", type=float, default=0.5, help="0.05 suits a driving scan")
    parser.add_argument("--batch", type=int, default=1, help="copies of the scan")
    parser.add_argument("--channels", type=int, nargs="+", default=[32, 64, 128], help="widths of the single layers")
    parser.add_argument("--variant", default="34C", help="of MinkUNet")
    parser.add_argument("--runs", type=int, default=21 if ON_GPU else 3, help="timed calls, of which the median counts")
    precisions = ["fp32", "fp16"] if ON_GPU else ["fp32"]
    parser.add_argument("--precisions", nargs="+", choices=measure.PRECISIONS, default=precisions)
    args = parser.parse_args(argv)
    if min(args.batch, args.runs, *args.channels) < 1:
        parser.error("--batch, --channels and --runs must be positive")
    torch.manual_seed(0)
    try:
        coords = voxels(read_points(args.scan), args.voxel_size, args.batch)
        if len(torch.cat([coords[:, :1], coords[:, 1:] // _NETWORK_STRIDE], 1).unique(dim=0)) < 2:
            raise ValueError("the network's last level has one voxel, too few for its norms: lower --voxel-size")
        network = sg.models.MinkUNet(4, 20, args.variant).to(DEVICE)
    except (ValueError, OSError) as error:
        sys.exit(f"error: {error}")
    if peer.INSTALLED and not ON_GPU:
        torch.set_num_threads(1)  # spconv's CPU build is wrong on more
    ceilings = Ceilings.measure()
    print(f"Ceilings here: {ceilings.flops / 1e12:.3g} TFLOP/s and {ceilings.bytes_per_second / 1e9:.0f} GB/s")
    print("TFLOP/s count existing pairs only." + ("" if peer.INSTALLED else " spconv is not installed."))
    for precision in args.precisions:
        print(f"{args.scan or 'A synthetic scene'}: {len(coords)} voxels; {measure.describe(precision)}")
        with measure.computing_in(precision) as dtype, peer.computing_in(precision):
            table(copy.deepcopy(network).to(dtype), coords, dtype, args, ceilings)
