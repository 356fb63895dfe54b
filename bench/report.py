"""The results, as Markdown tables."""

import math
from collections.abc import Iterable, Iterator, Mapping, Sequence
from statistics import median

from bench.grid import Line
from bench.probes import Probe, Sample, Sized
from bench.rows import Row, Target

# A probe's samples, one for each round. A probe that failed is absent.
Results = Mapping[Probe, Sequence[Sample]]

HEADINGS = ["Row", "Measure", "roi", "Against", "Peer", "Ratio", "Range", "Target", ""]
MUCH_WORSE = 1.5


def digits(value: float) -> str:
    if 0 < value < 0.1:
        return f"{value:.2g}"
    return f"{value:.0f}" if value >= 100 else f"{value:.1f}" if value >= 10 else f"{value:.2f}"


def figure(probe: Probe, results: Results, briefly: bool = False) -> str:
    if not (samples := results.get(probe)):
        return "no result"
    text = f"{digits(median(sample.value for sample in samples))} {probe.unit.value}"
    if briefly:
        return text
    if tails := [sample.p99 for sample in samples if sample.p99 is not None]:
        text += f", p99 {digits(median(tails))}"
    if costs := [sample.cpu_per_gb for sample in samples if sample.cpu_per_gb is not None]:
        text += f", {digits(median(costs))} CPU s/GB"
    return text


def scores(row: Row, target: Target, results: Results) -> list[float]:
    """For each round, the number that the target bounds."""
    ours = results.get(row.roi, [])
    if not target.peer:
        return [sample.value for sample in ours]
    return [mine.value / theirs.value for mine, theirs in zip(ours, results.get(target.peer, []))]


def verdict(target: Target, rounds: Sequence[float]) -> list[str]:
    least, most = target.at_least or -math.inf, target.at_most or math.inf
    if not target.at_least and not target.at_most:
        return ["", ""]
    bound = ", ".join(f"{sign} {limit:g}" for sign, limit in [("≥", least), ("≤", most)]
                      if math.isfinite(limit))
    met = rounds and least <= median(rounds) <= most
    return [bound, "pass" if met else "MISS" if rounds else ""]


def lines_of(row: Row, results: Results) -> Iterator[list[str]]:
    ours = [row.measure, row.roi.label, figure(row.roi, results)]
    for target in row.targets:
        rounds = scores(row, target, results)
        peer = [target.peer.label, figure(target.peer, results)] if target.peer else ["", ""]
        ratio = ["", ""]
        if target.peer and rounds:
            spread = f"{digits(min(rounds))} to {digits(max(rounds))}"
            ratio = [digits(median(rounds)), spread if len(set(rounds)) > 1 else ""]
        yield [*ours, *peer, *ratio, *verdict(target, rounds)]
        ours = ["", "", ""]


def comparison(row: Row, ours: Sequence[Sample], baseline: Sequence[Sample]) -> str:
    """A table's line for one row on two builds."""
    ratios = [mine.value / theirs.value for mine, theirs in zip(ours, baseline) if theirs.value] or [1]
    figures = [figure(row.roi, {row.roi: samples}) for samples in (ours, baseline)]
    spread = f"{digits(min(ratios))} to {digits(max(ratios))}"
    return "| " + " | ".join([row.name, *figures, digits(median(ratios)), spread]) + " |"


def table(rows: Iterable[Row], results: Results) -> str:
    return markdown([HEADINGS, *(line for row in rows for line in lines_of(row, results))])


def times_worse(cell: Sized, other: Sized, results: Results) -> float:
    """A longer message may take longer, in proportion to its size, and a shorter one may not."""
    rounds = [cell.cost(mine) / other.cost(theirs)
              for mine, theirs in zip(results.get(cell, []), results.get(other, []))]
    return median(rounds) / max(1, cell.size / other.size) if rounds else 0


def grid_lines(line: Line, results: Results) -> Iterator[list[str]]:
    cells = list(line.cells.items())
    for index, (title, cell) in enumerate(cells):
        others = dict(cells[max(0, index - 1):index + 2])
        against = ["", ""]
        if peer := line.peer_of and line.peer_of(cell):
            others["its peer"] = peer
            against = [peer.label, figure(peer, results, briefly=True)]
        flags = [f"{digits(factor)}x {name}" for name, other in others.items()
                 if (factor := times_worse(cell, other, results)) > MUCH_WORSE]
        yield ["" if index else line.measure, title, figure(cell, results, briefly=True), *against,
               "WORSE: " + ", ".join(flags) if flags else ""]


def grid(lines: Iterable[Line], results: Results) -> str:
    return markdown([["Line", "Cell", "roi", "Against", "Peer", ""],
                     *(text for line in lines for text in grid_lines(line, results))])


def markdown(lines: list[list[str]]) -> str:
    widths = [max(3, *map(len, column)) for column in zip(*lines)]
    lines.insert(1, ["-" * width for width in widths])
    return "\n".join("| " + " | ".join(map(str.ljust, line, widths)) + " |" for line in lines)
