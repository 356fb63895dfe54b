"""Measures roi in turn with UCX, libfabric and the bare machine, and prints the median ratios.

Everything takes about 18 minutes, and one row a few seconds. A missed target is marked,
and only a program that fails makes the exit status 1.
"""

import argparse
import os
import sys
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from fnmatch import fnmatch
from pathlib import Path

from bench import chart, report
from bench.grid import LINES
from bench.lab import Lab, Place, Unavailable
from bench.probes import Probe, Sample, this_round
from bench.rows import ROWS, Row
from hosts import ProcessError

NAMES = [*(row.name for row in ROWS), *(line.name for line in LINES), "chart"]
failures: list[Probe] = []


def matching(pattern: str) -> list[str]:
    names = [name for name in NAMES if fnmatch(name, pattern) or pattern in name.split("/")]
    if not names:
        raise argparse.ArgumentTypeError(f"{pattern!r} matches none of: {' '.join(NAMES)}")
    return names


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(prog="python3 -m bench", description=__doc__,
                                     epilog="The rows are: " + " ".join(NAMES))
    parser.add_argument("rows", nargs="*", type=matching, default=[NAMES], metavar="ROW",
                        help="a row, any part of its name, or a shell pattern (default: all)")
    parser.add_argument("--rounds", type=int, help="runs of each program (default: 5, or fewer)")
    parser.add_argument("--seconds", type=float, default=0.3, help="length of a run (default: 0.3)")
    parser.add_argument("--cpus", type=int, nargs=2, default=sorted(os.sched_getaffinity(0))[:2],
                        metavar=("SERVER", "CLIENT"), help="the cores to use (default: the first two)")
    parser.add_argument("--build", type=Path, default=Path("build"), help="the build directory")
    parser.add_argument("--baseline", type=Path, metavar="BUILD",
                        help="compare with another build of roi, and with nothing else")
    parser.add_argument("--valkey", type=Path, metavar="DIR",
                        help="where valkey-server and valkey-benchmark are, built with BUILD_RDMA=yes")
    parser.add_argument("--chart", type=Path, metavar="FILE", help="(default: BUILD/bench/sizes.svg)")
    arguments = parser.parse_args()
    if (arguments.rounds is not None and arguments.rounds < 1) or not arguments.seconds > 0:
        parser.error("--rounds and --seconds must be above 0")
    if len(set(arguments.cpus) & os.sched_getaffinity(0)) < 2:
        parser.error("two different cores are needed, because both ends spin")
    return arguments


@contextmanager
def attempt(probe: Probe, stage: str) -> Iterator[None]:
    """Shows progress, and lets the other measurements go on if this one fails."""
    name = f"{probe.place.name}: {probe.label}"
    clear = "\r\033[K" if sys.stderr.isatty() else ""
    if clear:
        print(f"{stage}, {name}", end="", file=sys.stderr, flush=True)
    try:
        yield
    except Unavailable as reason:
        print(f"{clear}Skipped {name}: {reason}", file=sys.stderr)
    except ProcessError as error:
        print(f"{clear}Failed {name}: {error}", file=sys.stderr)
        failures.append(probe)
    print(clear, end="", file=sys.stderr, flush=True)


def measure(rows: Sequence[Row], lab: Lab, rounds: int) -> report.Results:
    """Alternate rounds run backwards, so that a drift in the machine's speed favours nobody."""
    results: dict[Probe, list[Sample]] = {probe: [] for row in rows for probe in row.probes}
    for number in range(1, rounds + 1):
        this_round.cache_clear()
        for probe in list(results if number % 2 else reversed(results)):
            with attempt(probe, f"Round {number} of {rounds}"):
                results[probe].append(probe.sample(lab))
            if len(results[probe]) < number:
                del results[probe]
    return results


def compare(rows: Sequence[Row], labs: Sequence[Lab], rounds: int | None) -> None:
    """Runs roi's own probe of each row on two builds in turn."""
    print("\n| Row | This build | Baseline | Ratio | Range |\n|---|---|---|---|---|")
    for row in rows:
        samples: list[list[Sample]] = [[], []]
        with attempt(row.roi, row.name):
            for number in range(rounds or row.roi.place.rounds):
                this_round.cache_clear()
                for side in (0, 1) if number % 2 else (1, 0):
                    samples[side].append(row.roi.sample(labs[side]))
            print(report.comparison(row, *samples), flush=True)


def survey(rows: Sequence[Row], lab: Lab, rounds: int | None) -> Iterator[tuple[Place, report.Results]]:
    """Measures one place after another, and prints the heading of each."""
    for place in dict.fromkeys(row.roi.place for row in rows):
        count = rounds or place.rounds
        results = measure([row for row in rows if row.roi.place == place], lab, count)
        print(f"\n### {place.name}: {place.title}, in {count} round{'s' * (count > 1)}\n")
        yield place, results


def main() -> int:
    arguments = parse_arguments()
    chosen = {name for names in arguments.rows for name in names}
    chosen |= {line.name for line in chart.DRAWN if "chart" in chosen}
    rows = [row for row in ROWS if row.name in chosen]
    lines = [line for line in LINES if line.name in chosen]
    cells = [row for line in lines for row in line.rows]
    settings = arguments.seconds, arguments.cpus, arguments.valkey
    with Lab(arguments.build, *settings) as lab:
        if arguments.baseline:
            with Lab(arguments.baseline, *settings) as baseline:
                compare(rows + cells, [lab, baseline], arguments.rounds)
            return 1 if failures else 0
        print(*lab.describe(), sep="\n")
        print("Figures are medians of the rounds. A ratio is roi's over the peer's, round by round.",
              flush=True)
        for place, results in survey(rows, lab, arguments.rounds):
            print(report.table((row for row in rows if row.roi.place == place), results), flush=True)
        everything: dict[Probe, Sequence[Sample]] = {}
        for place, results in survey(cells, lab, arguments.rounds):
            print(report.grid((line for line in lines if line.place == place), results), flush=True)
            everything |= results
        if "chart" in chosen:
            chart.draw(everything, path := arguments.chart or arguments.build / "bench/sizes.svg")
            print(f"\nThe grid's main lines: {path}")
    return 1 if failures else 0


if __name__ == "__main__":
    sys.exit(main())
