"""Latency and bandwidth against message size, for roi and its peers, as SVG."""

from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path
from typing import Any

from matplotlib import figure, rc_context, ticker

from bench.lab import SHM, TCP, Lab, Place
from bench.probes import GIGA, Floor, Libfabric, Perftest, Traffic, Ucx, Unit

SIZES = {8: "8 B", 256: "256 B", 4096: "4 KiB", 65536: "64 KiB", 1 << 20: "1 MiB"}
STYLES = {
    Perftest: {"color": "#0072b2", "marker": "o", "linewidth": 2.5, "zorder": 3},
    Ucx: {"color": "#d55e00", "marker": "s"},
    Libfabric: {"color": "#009e73", "marker": "^"},
    Floor: {"color": "#777777", "linestyle": "--"},
}
AXIS_TITLES = {
    Unit.LATENCY: "One-way latency in µs (lower is better)",
    Unit.BANDWIDTH: "Bandwidth in GB/s (higher is better)",
}

Curves = dict[Traffic, list[float]]


def curves_at(place: Place) -> Iterator[Traffic]:
    yield Perftest(place, Unit.LATENCY, 0, "ib_send_lat")
    yield Ucx(place, Unit.LATENCY, 0, "tag_lat", with_p99=False)
    yield Libfabric(place, Unit.LATENCY, 0, place.link)
    yield Perftest(place, Unit.BANDWIDTH, 0, "ib_write_bw")
    yield Ucx(place, Unit.BANDWIDTH, 0, "tag_bw")
    if place.link == "tcp":
        yield Floor(place, Unit.LATENCY, 0, "tcp-lat")
        yield Floor(place, Unit.BANDWIDTH, 0, "tcp-bw")


CURVES = [*curves_at(TCP), *curves_at(SHM)]


def sweep(curve: Traffic, lab: Lab) -> list[float]:
    """One short run at each size, its length guessed from the size before."""
    values, each = [], 1e-6
    for size in SIZES:
        probe = replace(curve, size=size)
        timing = probe.run(lab, probe.messages_within(lab.seconds / 4, each + size / (8 * GIGA))).timing
        values.append(probe.value(timing))
        each = timing.seconds
    return values


def draw_panel(axes: Any, place: Place, unit: Unit, curves: Curves) -> None:
    for curve, values in curves.items():
        if (curve.place, curve.unit) == (place, unit):
            label = f"roi {curve.test}" if isinstance(curve, Perftest) else curve.label
            axes.plot(list(SIZES), values, label=label, **STYLES[type(curve)])
    axes.set(title=place.title, ylabel=AXIS_TITLES[unit], xscale="log")
    if unit is Unit.LATENCY:
        axes.set_yscale("log")
        axes.yaxis.set_major_formatter(ticker.StrMethodFormatter("{x:g}"))
    else:
        axes.set_ylim(bottom=0)
    axes.set_xticks(list(SIZES), list(SIZES.values()))
    axes.minorticks_off()
    axes.grid(alpha=0.3)
    axes.spines[["top", "right"]].set_visible(False)
    axes.legend(frameon=False, loc="upper left")


def draw(curves: Curves, path: Path) -> None:
    page = figure.Figure(figsize=(10, 7), layout="constrained")
    for panels, unit in zip(page.subplots(2, 2), AXIS_TITLES):
        for axes, place in zip(panels, (TCP, SHM)):
            draw_panel(axes, place, unit, curves)
    page.supxlabel("Message size", fontsize="medium")
    page.get_layout_engine().set(w_pad=0.12, h_pad=0.08)
    with rc_context({"svg.fonttype": "none", "svg.hashsalt": "roi"}):
        page.savefig(path, format="svg", metadata={"Date": None})
