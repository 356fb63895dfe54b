"""The grid's main lines, as SVG: a column for each place."""

from collections.abc import Sequence
from pathlib import Path
from statistics import median
from typing import Any

from matplotlib import figure, rc_context, ticker

from bench.grid import LINES, PLACES, Line
from bench.lab import Place
from bench.probes import Probe
from bench.report import Results

# For each row of panels: the titles of its axes, and its lines.
PANELS = [
    ("Message size", "Round trip in µs (lower is better)", ["send-trip", "read-trip"]),
    ("Message size", "GB/s (higher is better)", ["send-bw", "write-bw", "read-bw"]),
    ("Queue pairs", "Million 300 B messages a second", ["send-rate-by-pairs", "read-rate-by-pairs"]),
]
STYLES = {
    "send": {"color": "#0072b2", "marker": "o"},
    "write": {"color": "#009e73", "marker": "^"},
    "read": {"color": "#cc79a7", "marker": "D"},
    "peer": {"color": "#d55e00", "marker": "s", "linestyle": "--"},
}
DRAWN = [line for line in LINES if any(line.measure in measures for _, _, measures in PANELS)]


def draw_panel(axes: Any, lines: Sequence[Line], results: Results) -> None:
    def plot(probes: Sequence[Probe], label: str, style: str) -> None:
        values = [median(sample.value for sample in results[probe]) if probe in results else None
                  for probe in probes]
        axes.plot(list(lines[0].cells), values, label=label, **STYLES[style])

    for line in lines:
        operation = line.measure.split("-")[0]
        plot(list(line.cells.values()), f"roi {operation.title()}", operation)
    if peer_of := lines[0].peer_of:
        peers = [peer_of(cell) for cell in lines[0].cells.values()]
        plot(peers, peers[0].label, "peer")
    if lines[0].peer_of:  # those by size, which span several powers of ten
        axes.set_yscale("log")
        axes.yaxis.set_major_formatter(ticker.StrMethodFormatter("{x:g}"))
    else:
        axes.axhline(0, linewidth=0)
    axes.minorticks_off()
    axes.tick_params(labelsize="small")
    axes.grid(alpha=0.3)
    axes.spines[["top", "right"]].set_visible(False)


def lines_of(place: Place, measures: Sequence[str]) -> list[Line]:
    return [line for line in DRAWN if line.place == place and line.measure in measures]


def draw(results: Results, path: Path) -> None:
    page = figure.Figure(figsize=(12, 9), layout="constrained")
    grid = page.subplots(len(PANELS), len(PLACES), sharey="row")
    for panels, (across, up, measures) in zip(grid, PANELS):
        for axes, place in zip(panels, PLACES):
            draw_panel(axes, lines_of(place, measures), results)
            axes.set_xlabel(across)
        panels[0].set_ylabel(up)
        panels[0].legend(frameon=False)
    for axes, place in zip(grid[0], PLACES):
        axes.set_title(place.title)
    with rc_context({"svg.fonttype": "none", "svg.hashsalt": "roi"}):
        page.savefig(path, metadata={"Date": None})
