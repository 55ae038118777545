"""Draw the manual's picture of a kernel map, from a real one."""

import argparse
from pathlib import Path

import torch
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.patches import Rectangle

import kernel_maps

# Row and column of each voxel.
_SITES = [(0, 1), (0, 2), (1, 2), (1, 3), (2, 0), (2, 3), (3, 2), (3, 3)]
_SIDE = 4
_SHOWN = {2: "tab:green", 5: "tab:red", 7: "tab:blue"}


def _cells(panel: Axes, side: int, cells: dict[tuple[int, int], tuple[int, str]], title: str) -> None:
    for row, column in (divmod(index, side) for index in range(side**2)):
        number, colour = cells.get((row, column), ("", "white"))
        panel.add_patch(Rectangle((column - 0.5, row - 0.5), 1, 1, facecolor=colour, edgecolor="silver"))
        ink = "white" if colour.startswith("tab:") else "black"
        panel.text(column, row, str(number), ha="center", va="center", color=ink, fontsize=12)
    margin = (_SIDE - side) / 2 + 0.55
    panel.set(xlim=(-margin, side - 1 + margin), ylim=(side - 1 + margin, -margin), aspect="equal", title=title)
    panel.axis("off")


def draw() -> Figure:
    built = kernel_maps.build(torch.tensor([(0, *site) for site in _SITES]), 3, submanifold=True)
    figure = Figure((10, 3.3), layout="constrained")
    kernel, grid, table = figure.subplots(1, 3, width_ratios=[1, 1, 1.5])
    _cells(kernel, 3, {divmod(k, 3): (k, _SHOWN.get(k, "white")) for k in range(9)}, "Offsets of a 3x3 kernel")
    _cells(grid, _SIDE, {site: (row, "gainsboro") for row, site in enumerate(_SITES)}, "Voxels, by row")
    for k in range(built.num_offsets):
        pairs = list(zip(*(rows.tolist() for rows in built.pairs(k)), strict=True))
        listed = "each row \N{RIGHTWARDS ARROW} itself" if len(pairs) == len(_SITES) else None
        listed = listed or "   ".join(f"{source}\N{RIGHTWARDS ARROW}{target}" for source, target in pairs)
        table.text(0.1, k + 0.5, f"offset {k}:   {listed}", va="center", color=_SHOWN.get(k, "black"), fontsize=11)
        for source, target in pairs if k in _SHOWN else []:
            arrow = {"arrowstyle": "-|>", "color": _SHOWN[k], "linewidth": 2, "shrinkA": 8, "shrinkB": 8}
            grid.annotate("", _SITES[target][::-1], _SITES[source][::-1], arrowprops=arrow)
    table.set(ylim=(built.num_offsets, 0), title="The map: input row \N{RIGHTWARDS ARROW} output row")
    table.axis("off")
    return figure


def main(argv: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    default = Path(__file__).parents[1] / "docs/images/kernel_map.png"
    parser.add_argument("--out", type=Path, default=default, help="default: docs/images/kernel_map.png")
    args = parser.parse_args(argv)
    draw().savefig(args.out, dpi=100)
    print(f"Saved {args.out}")


if __name__ == "__main__":
    main()
