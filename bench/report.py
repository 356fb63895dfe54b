"""The results, as Markdown tables."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from statistics import median

from bench.probes import Probe, Sample
from bench.rows import Row, Target

# A probe's samples, one for each round. A probe that failed is absent.
Results = Mapping[Probe, Sequence[Sample]]

HEADINGS = ["Measure", "roi", "Against", "Peer", "Ratio", "Range", "Target", ""]


def digits(value: float) -> str:
    return f"{value:.0f}" if value >= 100 else f"{value:.1f}" if value >= 10 else f"{value:.2f}"


def figure(probe: Probe, results: Results) -> str:
    if not (samples := results.get(probe)):
        return "no result"
    text = f"{digits(median(sample.value for sample in samples))} {probe.unit.value}"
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
    if target.at_most is not None:
        bound, met = f"≤ {target.at_most:g}", rounds and median(rounds) <= target.at_most
    elif target.at_least is not None:
        bound, met = f"≥ {target.at_least:g}", rounds and median(rounds) >= target.at_least
    else:
        return ["", ""]
    return [bound, "pass" if met else "MISS" if rounds else ""]


def lines_of(row: Row, results: Results) -> Iterator[list[str]]:
    ours = [row.roi.label, figure(row.roi, results)]
    for target in row.targets:
        rounds = scores(row, target, results)
        peer = [target.peer.label, figure(target.peer, results)] if target.peer else ["", ""]
        ratio = ["", ""]
        if target.peer and rounds:
            spread = f"{digits(min(rounds))} to {digits(max(rounds))}"
            ratio = [digits(median(rounds)), spread if len(set(rounds)) > 1 else ""]
        yield [*ours, *peer, *ratio, *verdict(target, rounds)]
        ours = ["", ""]


def comparison(row: Row, ours: Sequence[Sample], baseline: Sequence[Sample]) -> str:
    """A table's line for one row on two builds."""
    ratios = [mine.value / theirs.value for mine, theirs in zip(ours, baseline) if theirs.value] or [1]
    figures = [figure(row.roi, {row.roi: samples}) for samples in (ours, baseline)]
    spread = f"{digits(min(ratios))} to {digits(max(ratios))}"
    return "| " + " | ".join([row.name, *figures, digits(median(ratios)), spread]) + " |"


def table(rows: Iterable[Row], results: Results) -> str:
    lines = [HEADINGS, *(line for row in rows for line in lines_of(row, results))]
    widths = [max(3, *map(len, column)) for column in zip(*lines)]
    lines.insert(1, ["-" * width for width in widths])
    return "\n".join("| " + " | ".join(map(str.ljust, line, widths)) + " |" for line in lines)
