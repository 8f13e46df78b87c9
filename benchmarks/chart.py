"""One bar for each comparison with a peer: how many times as fast headrace was."""

from collections.abc import Sequence
from itertools import groupby
from pathlib import Path
from statistics import median

import matplotlib
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from benchmarks.results import Result
from benchmarks.rounds import Comparison

_FASTER, _SLOWER, _INK, _FAINT = "#1f6fb2", "#d9822b", "#24292f", "#6e7781"
_INCHES_PER_LINE = 0.21
_TICKS = [0.01, 0.02, 0.05, 0.1, 0.2, 0.5, 1, 2, 5, 10, 20, 50, 100, 200, 500, 1000]
_FIRST = ("peers", "handlers", "jobs")


def draw(results: Sequence[Result], path: Path) -> None:
    """Write the chart, in the format that the name's ending gives."""
    ordered = sorted(results, key=lambda result: [not result.suite.startswith(s) for s in _FIRST])
    rows = [row for result in ordered for row in result.comparisons if row.peer and row.theirs]
    if not rows:
        raise SystemExit("there is nothing to chart: none of these suites has a peer")

    figure = Figure(layout="constrained")
    axes = figure.subplots()
    labels, line = {}, 0.0
    for scenario, group in groupby(rows, key=lambda row: row.scenario):
        _heading(axes, line, scenario)
        for row in group:
            line += 1
            labels[line] = f"vs {row.against}"
            _bar(axes, line, _speedups(row))
        line += 1.4
    axes.set_yticks(list(labels), list(labels.values()), fontsize=9, color=_INK)
    axes.set_ylim(line - 0.6, -0.8)
    _scale(axes, [speedup for row in rows for speedup in _speedups(row)])

    figure.set_size_inches(8.5, 1.4 + _INCHES_PER_LINE * line)
    figure.suptitle("How many times as fast headrace is", weight="bold", color=_INK)
    machines = "\n".join(dict.fromkeys(result.machine for result in results))
    note = f"Medians of paired rounds, with their range, on a logarithmic scale\n{machines}"
    figure.supxlabel(note, fontsize=8, color=_FAINT)
    # With no date and no random ids, the same results give the same file.
    with matplotlib.rc_context({"svg.hashsalt": "headrace"}):
        figure.savefig(path, dpi=120, metadata={"Date": None})


def _speedups(row: Comparison) -> list[float]:
    """More of a rate is faster, and less of a time."""
    return row.ratios if row.unit.endswith("/s") else [1 / ratio for ratio in row.ratios]


def _heading(axes: Axes, line: float, text: str) -> None:
    axes.annotate(
        text,
        (0.01, line),
        xycoords=("figure fraction", "data"),
        va="center",
        fontsize=9,
        weight="bold",
        color=_INK,
        bbox={"color": "white", "pad": 1},
    ).set_in_layout(False)


def _bar(axes: Axes, line: float, speedups: list[float]) -> None:
    middle, lowest, highest = median(speedups), min(speedups), max(speedups)
    axes.barh(line, middle - 1, left=1, height=0.72, color=_FASTER if middle >= 1 else _SLOWER)
    axes.hlines(line, lowest, highest, color=_INK, linewidth=0.8)
    label = f"{middle:.0f}" if middle >= 10 else f"{middle:.2g}"
    axes.text(1.06 * max(highest, 1), line, label, va="center", fontsize=9, color=_INK)


def _scale(axes: Axes, speedups: list[float]) -> None:
    axes.set_xscale("log")
    axes.set_xticks(_TICKS, [f"{tick:g}" for tick in _TICKS], fontsize=9, color=_FAINT)
    axes.set_xlim(min(*speedups, 1) / 1.3, max(*speedups, 1) * 1.5)
    axes.minorticks_off()
    axes.tick_params(length=0)
    axes.axvline(1, color=_INK, linewidth=0.8)
    axes.grid(axis="x", color="#e6e8eb")
    axes.set_axisbelow(True)
    axes.spines[:].set_visible(False)
