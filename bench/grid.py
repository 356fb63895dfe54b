"""The grid: lines of cells that differ in one respect, so that a weak spot shows beside the others."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial

from bench.lab import SHM, TCP, VETH, Place
from bench.probes import Cell, Floor, RoiBench, RoundTrip, Sized, Ucx, Unit
from bench.rows import BANDWIDTH, LATENCY, RATE, Row, Target

# Most are no power of two, so that they do not sit on a threshold that was tuned for.
SIZES = {"8 B": 8, "300 B": 300, "5 kB": 5000, "70 kB": 70_000, "1.5 MB": 1_500_000, "64 MiB": 64 << 20}
DATAGRAM_SIZES = {"8 B": 8, "300 B": 300, "1 kB": 1000}
PAIRS = 1, 7, 64, 1024
CROWDS = 1, 2, 5
TWO_SIDED = "send", "write-imm", "datagram"
ONE_SIDED = "write", "read", "fetch-add", "compare-swap"
PLACES = [replace(place, name=f"grid/{place.name}", rounds=3, length=1 / 3)
          for place in (TCP, VETH, SHM)]


@dataclass(frozen=True)
class Line:
    measure: str
    cells: Mapping[str, Sized]
    peer_of: Callable[[Sized], Sized] | None = None

    @property
    def place(self) -> Place:
        return next(iter(self.cells.values())).place

    @property
    def name(self) -> str:
        return f"{self.place.name}/{self.measure}"

    @property
    def rows(self) -> list[Row]:
        return [Row(f"{self.measure} {title}", cell, [Target(self.peer_of and self.peer_of(cell))])
                for title, cell in self.cells.items()]


def ucx_like(cell: Sized) -> Sized:
    if cell.unit is Unit.ROUND_TRIP:
        return RoundTrip.of(Ucx(cell.place, LATENCY, cell.size, "tag_lat", with_p99=False))
    return Ucx(cell.place, cell.unit, cell.size, "tag_bw")


def sleeping_socket(cell: Sized) -> Sized:
    return RoundTrip.of(Floor(cell.place, LATENCY, cell.size, "tcp-sleep-lat"))


def varying(name: str, values: Sequence[int | str], cell: Cell) -> dict[str, Sized]:
    return {str(value): replace(cell, choices=f"{cell.choices} {name}={value}") for value in values}


def by_size(cell: Cell, sizes: Mapping[str, int] = SIZES) -> dict[str, Sized]:
    return {title: replace(cell, size=size) for title, size in sizes.items()}


def lines_at(at: Place) -> Iterator[Line]:
    trip, rate, flow = (partial(Cell, at, unit) for unit in (Unit.ROUND_TRIP, RATE, BANDWIDTH))

    for op in "send", "read":
        yield Line(f"{op}-trip", by_size(trip(8, f"op={op}")), ucx_like)
    for op in "send", "write", "write-imm", "read":
        yield Line(f"{op}-bw", by_size(flow(8, f"op={op}")), ucx_like)
    yield Line("datagram-bw", by_size(flow(8, "op=datagram"), DATAGRAM_SIZES), ucx_like)
    yield Line("trips", {op: trip(8, f"op={op}") for op in TWO_SIDED + ONE_SIDED}, ucx_like)
    yield Line("trips-to-busy", varying("op", ONE_SIDED, trip(8, "target=busy")), ucx_like)
    yield Line("rates", {op: rate(8, f"op={op}") for op in TWO_SIDED + ONE_SIDED}, ucx_like)
    yield Line("rates-to-busy", varying("op", ONE_SIDED, rate(8, "target=busy")), ucx_like)
    for name, counts in ("pairs", PAIRS), ("threads", CROWDS), ("processes", CROWDS):
        yield Line(f"send-rate-by-{name}", varying(name, counts, rate(300, "op=send")))
        yield Line(f"write-bw-by-{name}", varying(name, counts, flow(70_000, "op=write")))
    yield Line("read-rate-by-pairs", varying("pairs", PAIRS, rate(300, "op=read")))
    yield Line("sleeping-trips-by-processes", varying("processes", CROWDS, Cell(
        at, RATE, 300, "flow=round-trip wait=epoll")))
    yield Line("trip-by-wait", varying("wait", ["blocking", "poll", "epoll"], trip(300, "op=send")),
               sleeping_socket)
    yield Line("rate-by-wait", varying("wait", ["polling", "blocking", "epoll"], rate(300, "op=send")))
    posts = ["ibv_post_send", "ibv_wr"]
    yield Line("trip-by-interface", varying("post", posts, trip(8, "op=send"))
               | {"native": RoundTrip.of(RoiBench(at, LATENCY, 8, "send"))})
    yield Line("rate-by-interface", varying("post", posts, rate(8, "op=write target=busy"))
               | {"native": RoiBench(at, RATE, 8, "write")})


LINES = [line for place in PLACES for line in lines_at(place)]
