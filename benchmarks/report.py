"""Puts the tables and charts of a results file into the manual, between its markers.

python benchmarks/report.py [RESULTS]
"""

from __future__ import annotations

import argparse
import re
from collections.abc import Sequence
from pathlib import Path

import charts
import results
import tables
from results import Row

ROOT = Path(__file__).resolve().parents[1]
RESULTS = ROOT / "build" / "benchmarks" / "results.jsonl"
_MARKED = re.compile(r"(<!-- measured: ([\w ]+) -->\n).*?(<!-- end -->)", re.DOTALL)


def show(rows: Sequence[Row], folder: Path) -> None:
    for title, table in tables.sections(rows).items():
        print(f"## {title}\n\n{table}\n")
    for chart in charts.draw(rows, folder):
        print(f"Wrote {chart}")


def publish(path: Path, root: Path = ROOT) -> None:
    """A section with no measurement in the file stays as it is."""
    rows = results.read(path)
    sections = tables.sections(rows)
    for chart in charts.draw(rows, root / "docs" / "charts"):
        sections[chart.stem] += f"\n\n![Speed-up over the fastest peer: {chart.stem}](charts/{chart.name})"

    def filled(marked: re.Match[str]) -> str:
        opening, title, closing = marked.groups()
        return f"{opening}{sections[title]}\n{closing}" if title in sections else marked[0]

    for page in (root / "README.md", root / "docs" / "benchmarks.md"):
        page.write_text(_MARKED.sub(filled, page.read_text()))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("results", nargs="?", type=Path, default=RESULTS)
    path = parser.parse_args().results
    if not path.is_file():
        parser.error(f"there is no {path}: benchmarks/run.py writes it")
    publish(path)


if __name__ == "__main__":
    main()
