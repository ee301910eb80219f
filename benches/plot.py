"""Draws what `benches/run yardstick` measured, as join.svg and speed-up.svg."""

import argparse
import json
from pathlib import Path
from typing import Any

import matplotlib
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import EngFormatter, StrMethodFormatter

Rows = dict[str, dict[str, Any]]
Series = dict[str, dict[str, float]]

REPOSITORY = Path(__file__).resolve().parent.parent
LIBRARIES = {"nccl-nospin": "NCCL, without its spinning", "rankwire": "rankwire", "star": "bare TCP star"}


def draw_bars(series: Series, title: str, machine: str) -> tuple[Figure, Axes]:
    """A bar of each series in each group, on a logarithmic scale."""
    figure = Figure(figsize=(9, 4), layout="constrained")
    figure.suptitle(title, fontweight="bold")
    axes = figure.add_subplot(yscale="log", axisbelow=True)
    axes.set_title(f"on one machine: {machine}", fontsize="small")
    groups = list(dict.fromkeys(group for values in series.values() for group in values))
    width = 0.8 / len(series)
    for index, (label, values) in enumerate(series.items()):
        places = [groups.index(group) - 0.4 + (index + 0.5) * width for group in values]
        axes.bar(places, list(values.values()), width, label=label)
    axes.set_xticks(range(len(groups)), [group.replace(":", "\n") for group in groups])
    axes.grid(axis="y", alpha=0.3)
    axes.spines[["top", "right"]].set_visible(False)
    figure.legend(loc="outside lower center", ncols=5, frameon=False)
    return figure, axes


def draw_join(layouts: dict[str, Rows], machine: str) -> Figure:
    series = {
        label: {name: rows["init"][lib] for name, rows in layouts.items() if isinstance(rows["init"].get(lib), float)}
        for lib, label in LIBRARIES.items()
    }
    figure, axes = draw_bars({label: times for label, times in series.items() if times}, "Time to join", machine)
    axes.set_xlabel("hosts × ranks a host")
    axes.yaxis.set_major_formatter(EngFormatter(unit="s"))
    return figure


def draw_speed_up(layouts: dict[str, Rows], machine: str) -> Figure:
    series = {
        name: {operation: row["speed-up"]["ratio"] for operation, row in rows.items() if row.get("speed-up")}
        for name, rows in layouts.items()
    }
    figure, axes = draw_bars(series, "Times faster than NCCL's bootstrap without its spinning", machine)
    axes.axhline(1, color="black", linewidth=0.8)
    axes.set_xlabel("operation and bytes, for hosts × ranks a host")
    axes.yaxis.set_major_formatter(StrMethodFormatter("{x:g}×"))
    return figure


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--report", type=Path, default=REPOSITORY / "target/bench/yardstick.json")
    parser.add_argument("--into", type=Path, default=REPOSITORY / "docs")
    options = parser.parse_args()
    report = json.loads(options.report.read_text())
    layouts = {table["title"]: {row["operation"]: row for row in table["rows"]} for table in report["tables"]}
    if not any(rows["init"].get("speed-up") for rows in layouts.values()):
        parser.error(f"{options.report} does not compare rankwire with nccl-nospin")
    # Text stays text, and the same figures give the same file.
    matplotlib.rcParams.update({"svg.fonttype": "none", "svg.hashsalt": "rankwire"})
    for name, draw in ("join", draw_join), ("speed-up", draw_speed_up):
        draw(layouts, report["machine"]).savefig(options.into / f"{name}.svg", metadata={"Date": None})


if __name__ == "__main__":
    main()
