"""Measurements as Markdown tables."""

from __future__ import annotations

import statistics
from collections.abc import Iterable, Sequence

from results import Row, select
from rivals import PEERS_OF, RIVALS

ROUTE_TITLES = {"compile": "`torch.compile`", "package": "Package", "mobile": "ExecuTorch `.pte`"}
_MEGABYTE = 2**20


def sections(rows: Sequence[Row]) -> dict[str, str]:
    """Each table that has a measurement, by the name of its marker in the manual."""
    found = {
        "machine": "; ".join(sorted({row.machine for row in rows})),
        "headline": _headline(rows),
        **{route: _times(select(rows, "inference", route)) for route in PEERS_OF},
        "applications": _times(select(rows, "applications")),
        "models": _models(select(rows, "applications")),
        "first": _first_results(select(rows, "first")),
        "memory": _memory(select(rows, "inference")),
        "overhead": _overhead(select(rows, "overhead")),
        "selectivity": _sweep(select(rows, "selectivity")),
        "size": _sweep(select(rows, "size")),
        "growth": _growth(select(rows, "size")),
        "training": _times(select(rows, "training")),
        "skew": _skew(select(rows, "skew")),
    }
    return {title: text for title, text in found.items() if text}


def _table(header: Sequence[str], body: Iterable[Sequence[str]], labels: int = 1) -> str:
    lines = [f"| {' | '.join(cells)} |" for cells in (header, *body)]
    rule = "|---" * labels + "|--:" * (len(header) - labels) + "|"
    return "\n".join([lines[0], rule, *lines[1:]]) if lines[1:] else ""


def _figure(value: float | None) -> str:
    """Three significant digits, and no exponent."""
    if value is None:
        return ""
    return f"{value:.0f}" if value >= 99.95 else f"{value:#.3g}"


def _time(row: Row, rival: str, unit: float) -> str:
    if rival in row.failures:
        return "fails"
    return _figure(row.seconds[rival] / unit) if rival in row.seconds else ""


def _ratio(row: Row) -> str:
    return "fails" if row.route in row.failures else _figure(row.speedup)


def _rivals(rows: Sequence[Row]) -> list[str]:
    return [rival for rival in RIVALS if any(rival in row.seconds or rival in row.failures for row in rows)]


def _title(rival: str) -> str:
    return f"latebind, {rival}" if rival in PEERS_OF else RIVALS[rival].title


def _headline(rows: Sequence[Row]) -> str:
    groups = {title: select(rows, "inference", route) for route, title in ROUTE_TITLES.items()}
    body = []
    for title, chosen in (groups | {"`torch.compile`, training": select(rows, "training")}).items():
        chosen = [row for row in chosen if row.speedup]
        rivals = _rivals(chosen)[1:]
        peers = ", ".join(RIVALS[r].title for r in rivals if not RIVALS[r].stands_in_for and r != "rewritten")
        if chosen:
            as_written = _summary(row.speedup_without("rewritten") for row in chosen)
            rewritten = _summary(row.speedup for row in chosen) if "rewritten" in rivals else ""
            body.append([title, peers, str(len(chosen)), as_written, rewritten])
    return _table(["Route", "Peers", "Workloads", "As written", "Against the best rewrite"], body, labels=2)


def _summary(speedups: Iterable[float | None]) -> str:
    ratios = [each for each in speedups if each]
    return f"{statistics.geometric_mean(ratios):.1f}x ({min(ratios):.1f} to {max(ratios):.1f})"


def _models(rows: Sequence[Row]) -> str:
    def cells(row: Row) -> list[str]:
        fastest = min((rival for rival in row.seconds if rival != row.route), key=row.seconds.__getitem__)
        return [f"`{row.workload}`", RIVALS[fastest].title, f"{row.speedup:.1f}x"]

    return _table(
        ["Model", "Fastest peer", "Speed-up"], (cells(row) for row in rows if row.speedup), labels=2
    )


def _times(rows: Sequence[Row]) -> str:
    rivals = _rivals(rows)
    body = [[f"`{row.workload}`", *(_time(row, r, 1e-3) for r in rivals), _ratio(row)] for row in rows]
    if ratios := [row.speedup for row in rows if row.speedup]:
        body.append(["Geometric mean", *[""] * len(rivals), f"**{statistics.geometric_mean(ratios):.2f}**"])
    return _table(["Workload", *(RIVALS[rival].title for rival in rivals), "Speed-up"], body)


def _side_by_side(cells: dict[tuple[str, str], str]) -> str:
    """A row for each workload and a column for each rival, whatever its route."""
    workloads = dict.fromkeys(workload for workload, _ in cells)
    rivals = [rival for rival in RIVALS if any(rival == other for _, other in cells)]
    body = ([f"`{name}`", *(cells.get((name, rival), "") for rival in rivals)] for name in workloads)
    return _table(["Workload", *map(_title, rivals)], body)


def _first_results(rows: Sequence[Row]) -> str:
    return _side_by_side({(row.workload, r): _time(row, r, 1) for row in rows for r in _rivals([row])})


def _memory(rows: Sequence[Row]) -> str:
    return _side_by_side(
        {(row.workload, r): f"{peak / _MEGABYTE:.1f}" for row in rows for r, peak in row.peak_bytes.items()}
    )


def _overhead(rows: Sequence[Row]) -> str:
    peers = [rival for rival in _rivals(rows) if rival not in PEERS_OF]
    body = ([ROUTE_TITLES[row.route], *(_time(row, r, 1e-6) for r in (row.route, *peers))] for row in rows)
    return _table(["Route", "latebind", *map(_title, peers)], body)


def _series(rows: Sequence[Row]) -> dict[tuple[str, str], dict[str, Row]]:
    series: dict[tuple[str, str], dict[str, Row]] = {}
    for row in sorted(rows, key=lambda row: (row.workload, row.route)):
        series.setdefault((f"`{row.workload}`", row.route), {})[row.label] = row
    return series


def _sweep(rows: Sequence[Row]) -> str:
    labels = list(dict.fromkeys(row.label for row in rows))
    body = (
        [*key, *(_ratio(points[label]) if label in points else "" for label in labels)]
        for key, points in _series(rows).items()
    )
    return _table(["Workload", "Route", *labels], body, labels=2)


def _growth(rows: Sequence[Row]) -> str:
    """Each figure at ten times the size, over the same figure at the usual size."""

    def factor(large: float | None, usual: float | None, resolution: float = 0) -> str:
        return f"{large / usual:.1f}" if large and usual and usual > resolution else ""

    body = []
    for key, points in _series(rows).items():
        if {"1x", "10x"} <= points.keys():
            pair = points["10x"], points["1x"]
            both = pair[0].route, "eager"
            times = (factor(*(row.seconds.get(r) for row in pair)) for r in both)
            peaks = (factor(*(row.peak_bytes.get(r) for row in pair), _MEGABYTE / 2) for r in both)
            body.append([*key, factor(*(row.input_bytes for row in pair)), *times, *peaks])
    header = ["Workload", "Route", "Input", "Our time", "Eager's time", "Our memory", "Eager's memory"]
    return _table(header, body, labels=2)


def _skew(rows: Sequence[Row]) -> str:
    body = (
        [row.label, _time(row, row.route, 1e-3), f"{row.peak_bytes.get(row.route, 0) / _MEGABYTE:.1f}"]
        for row in rows
    )
    return _table(["Segments", "Time (ms)", "Peak MB"], body)
