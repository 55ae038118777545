"""Time and memory of a 3x3x3 submanifold layer beside torch.nn.Conv3d, as a grid fills at random."""

from pathlib import Path
from typing import NamedTuple

import torch
from matplotlib.figure import Figure

import spconv_gs as sg
from spconv_gs.benchmarks import measure
from spconv_gs.benchmarks.inputs import parser_for
from spconv_gs.benchmarks.measure import DEVICE, DTYPE, ON_GPU

OCCUPANCIES = (0.1, 0.3, 1, 3, 10, 20, 30, 50, 70, 100)
WAYS = ("dense", "sparse, map built", "sparse, map cached")


class Row(NamedTuple):
    occupancy: float
    voxels: int
    ms: list[float]
    mb: list[float]


@torch.no_grad()
def compare(side: int, channels: int, occupancy: float, runs: int) -> Row:
    cells = torch.randperm(side**3)[: max(round(side**3 * occupancy / 100), 1)].sort().values
    coords = torch.stack(torch.unravel_index(cells, (1, side, side, side)), 1).to(DEVICE, torch.int32)
    features = torch.randn(len(coords), channels, device=DEVICE, dtype=DTYPE)
    x = sg.SparseTensor(features, coords, shape=(side,) * 3)
    sparse = sg.nn.SubMConv3d(channels, channels, 3, bias=False).to(DEVICE, DTYPE)
    dense = torch.nn.Conv3d(channels, channels, 3, padding=1, bias=False).to(DEVICE, DTYPE)
    dense.weight.data = sparse.weight.data.movedim(-1, 1)  # our layout is channels-last already
    grid = x.dense().contiguous(memory_format=torch.channels_last_3d)
    measure.check_equal(sparse(x).features, dense(grid).movedim(1, -1)[coords.unbind(1)], 2e-3, "sparse and dense")

    calls = (lambda: dense(grid), lambda: sparse(sg.SparseTensor(features, coords)), lambda: sparse(x))
    inputs = (grid.nbytes, features.nbytes + coords.nbytes, features.nbytes + coords.nbytes)
    ms = [measure.wall_ms(call, runs) for call in calls]
    return Row(occupancy, len(coords), ms, [measure.peak_mb(c) + n / 2**20 for c, n in zip(calls, inputs, strict=True)])


def verdict(rows: list[Row], way: int) -> str:
    slower = [row.occupancy for row in rows if row.ms[way] > row.ms[0]]
    return f"{WAYS[way]}: " + (
        f"dense is faster at {', '.join(f'{o:g}%' for o in slower)}" if slower else "never slower"
    )


def plot(rows: list[Row], title: str, path: Path) -> None:
    figure = Figure((11, 4.4), layout="constrained")
    times, memory = figure.subplots(1, 2, squeeze=False)[0]
    occupancy = [row.occupancy for row in rows]
    for way, (name, colour) in enumerate(zip(WAYS, ("black", "tab:orange", "tab:blue"), strict=True)):
        times.loglog(occupancy, [row.ms[way] for row in rows], "o-", color=colour, label=name)
        memory.loglog(occupancy, [row.mb[way] for row in rows], "o-", color=colour, label=name)
    dense = {times: [row.ms[0] for row in rows], memory: [row.mb[0] for row in rows]}
    for panel, label in ((times, "wall time, ms"), (memory, "peak memory with the input, MiB")):
        limits = panel.get_ylim()
        panel.fill_between(occupancy, dense[panel], limits[1], color="0.9", label="dense wins")
        panel.set(xlabel="occupied voxels, %", ylabel=label, ylim=limits)
    times.legend()
    figure.suptitle(title)
    path.parent.mkdir(parents=True, exist_ok=True)
    figure.savefig(path, dpi=100)


def main(argv: list[str] | None = None) -> None:
    parser = parser_for("dense", __doc__)
    parser.add_argument("--size", type=int, default=128 if ON_GPU else 40, help="voxels along each side of the grid")
    parser.add_argument("--channels", type=int, default=64, help="in and out")
    parser.add_argument("--runs", type=int, default=21 if ON_GPU else 5, help="timed calls, of which the median counts")
    parser.add_argument("--out", type=Path, default=Path("runs/dense.png"), help="the plot")
    args = parser.parse_args(argv)
    if min(args.size, args.channels, args.runs) < 1:
        parser.error("--size, --channels and --runs must be positive")
    torch.manual_seed(0)
    torch.backends.cudnn.benchmark = True
    title = f"3x3x3, {args.channels} channels, {args.size}^3 grid; {measure.describe()}"
    print(f"{title}\n{'occupied':>8}{'voxels':>10}" + "".join(f"{way:>26}" for way in WAYS))
    rows = []
    for occupancy in OCCUPANCIES:
        rows.append(row := compare(args.size, args.channels, occupancy, args.runs))
        cells = "".join(f"{ms:>11.3f} ms{mb:>8.1f} MiB" for ms, mb in zip(row.ms, row.mb, strict=True))
        print(f"{occupancy:>7g}%{row.voxels:>10}{cells}", flush=True)
    plot(rows, title, args.out)
    print(f"{verdict(rows, 1)}\n{verdict(rows, 2)}\nResults were checked equal. Saved the plot to {args.out}")
