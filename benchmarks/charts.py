"""Measurements as small SVG charts of the speed-up over the fastest peer."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from pathlib import Path

import matplotlib
from matplotlib.figure import Figure
from matplotlib.ticker import FuncFormatter, LogLocator, NullLocator
from results import Row, select
from rivals import PEERS_OF, RIVALS

# Text stays text, and the same figures give the same file.
_STYLE = {
    "svg.fonttype": "none",
    "svg.hashsalt": "latebind",
    "font.size": 9,
    "font.sans-serif": ["DejaVu Sans"],
    "axes.spines.top": False,
    "axes.spines.right": False,
    "axes.prop_cycle": matplotlib.cycler(color=[*matplotlib.color_sequences["tab10"], "black"]),
    "legend.frameon": False,
}
_AXIS_TITLES = {"selectivity": "Rows kept", "size": "Size"}


def draw(rows: Sequence[Row], folder: Path) -> Iterator[Path]:
    compared = [row for row in rows if row.speedup]
    groups = [(route, _rivals_chart, select(compared, "inference", route)) for route in PEERS_OF]
    groups += [(suite, _sweep_chart, select(compared, suite)) for suite in _AXIS_TITLES]
    for name, chart, chosen in groups:
        if chosen:
            folder.mkdir(parents=True, exist_ok=True)
            with matplotlib.rc_context(_STYLE):
                chart(chosen).savefig(folder / f"{name}.svg", metadata={"Date": None, "Creator": None})
            yield folder / f"{name}.svg"


def _rivals_chart(rows: Sequence[Row]) -> Figure:
    """A bar for our speed and a dot for each peer's, in units of the fastest peer's."""
    rows = sorted(rows, key=lambda row: row.speedup)
    figure = Figure((7, 1 + 0.24 * len(rows)), layout="constrained")
    axes, route = figure.subplots(), rows[0].route
    bars = axes.barh([row.workload for row in rows], [row.speedup - 1 for row in rows], 0.6, left=1)
    bars.set_label("latebind")
    axes.bar_label(bars, [f"{row.speedup:.1f}x" for row in rows], padding=3)
    for peer, marker, colour in zip(PEERS_OF[route], "osD^v", ("C1", "C2", "C7", "C3", "C4"), strict=False):
        ran = [row for row in rows if peer in row.seconds]
        speeds = [row.speedup * row.seconds[route] / row.seconds[peer] for row in ran]
        if ran:
            names = [row.workload for row in ran]
            axes.plot(speeds, names, marker, color=colour, markersize=4, label=RIVALS[peer].title)
    axes.set(xscale="log", xlabel="Speed, as a multiple of the fastest peer's")
    axes.use_sticky_edges = False
    axes.margins(x=0.1)
    _mark_factors(axes.xaxis)
    figure.legend(loc="outside upper center", ncols=5)
    return figure


def _sweep_chart(rows: Sequence[Row]) -> Figure:
    routes = list(dict.fromkeys(row.route for row in rows))
    workloads = sorted({row.workload for row in rows})
    figure = Figure((7, 3), layout="constrained")
    panels = figure.subplots(1, len(routes), sharey=True, squeeze=False)[0]
    for route, axes in zip(routes, panels, strict=True):
        for workload in workloads:
            line = [row for row in rows if (row.route, row.workload) == (route, workload)]
            axes.plot([row.label for row in line], [row.speedup for row in line], ".-", label=workload)
        axes.axhline(1, color="grey", linewidth=0.8, linestyle="--")
        axes.set(yscale="log", title=route, xlabel=_AXIS_TITLES[rows[0].suite])
        _mark_factors(axes.yaxis)
    panels[0].set_ylabel("Speed-up over the fastest peer")
    figure.legend(*panels[0].get_legend_handles_labels(), loc="outside right center")
    return figure


def _mark_factors(axis: matplotlib.axis.Axis) -> None:
    axis.set_major_locator(LogLocator(subs=(1, 2, 5)))
    axis.set_major_formatter(FuncFormatter(lambda value, _: f"{value:g}x"))
    axis.set_minor_locator(NullLocator())
