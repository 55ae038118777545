"""Draw the README's plot from the table of network times in docs/performance.md."""

import argparse
import itertools
from pathlib import Path

from matplotlib.figure import Figure

_DOCS = Path(__file__).parents[1] / "docs"


def read_times(page: str) -> dict[str, dict[str, float]]:
    """Each case's time for each engine, from the first table whose heading starts with Case and spconv."""
    lines = itertools.dropwhile(lambda line: not line.startswith("| Case | spconv"), page.splitlines())
    table = [line.replace("`", "").strip("| ").split("|") for line in itertools.takewhile(str.strip, lines)]
    if len(table) < 3:
        raise SystemExit("error: the page has no table that starts with `| Case | spconv`")
    (_, *engines), _, *rows = ([cell.strip() for cell in row] for row in table)
    return {
        case: {engine: float(cell.split()[0]) for engine, cell in zip(engines, cells, strict=False) if cell}
        for case, *cells in rows
    }


def draw(times: dict[str, dict[str, float]]) -> Figure:
    """A panel for each first word of the cases, such as Infer and Train."""
    engines = list(dict.fromkeys(engine for row in times.values() for engine in row))
    colours = dict(
        zip(engines, itertools.chain(["#999999"], (f"C{index}" for index in itertools.count())), strict=False)
    )
    groups = [list(cases) for _, cases in itertools.groupby(times, lambda case: case.split()[0])]
    figure, bars = Figure((9, 3.4), layout="constrained"), {}
    panels = figure.subplots(1, len(groups), squeeze=False, width_ratios=list(map(len, groups)))[0]
    for panel, cases in zip(panels, groups, strict=True):
        for place, case in enumerate(cases):
            width = 0.85 / len(times[case])
            for index, (engine, time) in enumerate(times[case].items()):
                bars[engine] = panel.bar(place - 0.425 + (index + 0.5) * width, time, width, color=colours[engine])
                panel.bar_label(bars[engine], fmt="%.1f", fontsize=8)
        panel.set_xticks(range(len(cases)), cases)
        panel.set(ylabel="ms")
        panel.spines[["top", "right"]].set_visible(False)
    figure.suptitle("MinkUNet34C on an H100 in fp16, with map building (lower is better)", fontsize=11)
    figure.legend(list(bars.values()), list(bars), loc="outside lower center", ncols=5, frameon=False)
    return figure


def main(argv: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--out", type=Path, default=_DOCS / "images/speed.png", help="default: docs/images/speed.png")
    args = parser.parse_args(argv)
    draw(read_times((_DOCS / "performance.md").read_text())).savefig(args.out, dpi=110)
    print(f"Saved {args.out}")


if __name__ == "__main__":
    main()
