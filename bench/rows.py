"""What is measured, against what, and the targets. A new comparison is a new row here."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

from bench.lab import (CUT, FABRIC, FAILOVER, MANY_SHM, MANY_TCP, NATIVE_SHM, NATIVE_TCP, REGIONS, SCTP,
                       SHAPED, SHM, TCP, TLS, VETH, Place)
from bench.probes import (BareSctp, BareTls, Floor, Idle, Libfabric, Pause, Perftest, PerftestUnderTls,
                          Printed, Probe, RoiBench, Ucx, Unit)

LATENCY, RATE, BANDWIDTH = Unit.LATENCY, Unit.RATE, Unit.BANDWIDTH
MIB = 1 << 20
OPERATIONS = ("write", "read", "send")


@dataclass(frozen=True)
class Target:
    """A bound on roi's figure divided by the peer's; with no peer, on the figure itself."""

    peer: Probe | None
    at_most: float | None = None
    at_least: float | None = None


@dataclass(frozen=True)
class Row:
    measure: str
    roi: Probe
    targets: Sequence[Target]

    @property
    def name(self) -> str:
        return f"{self.roi.place.name}/{self.measure}"

    @property
    def probes(self) -> list[Probe]:
        return [self.roi, *(target.peer for target in self.targets if target.peer)]


def tcp_rows(at: Place) -> list[Row]:
    stream = Floor(at, BANDWIDTH, MIB, "tcp-bw")
    return [
        Row("send-lat", Perftest(at, LATENCY, 8, "ib_send_lat"), [
            Target(Ucx(at, LATENCY, 8, "tag_lat"), at_most=0.95),
            Target(Floor(at, LATENCY, 8, "tcp-lat"), at_most=1.3),
            Target(Libfabric(at, LATENCY, 8, "tcp"))]),
        Row("write-lat", Perftest(at, LATENCY, 8, "ib_write_lat"), [
            Target(Floor(at, LATENCY, 8, "tcp-thread-lat"), at_most=2)]),
        Row("write-rate", Perftest(at, RATE, 8, "ib_write_bw"), [
            Target(Ucx(at, RATE, 8, "tag_bw"), at_least=10)]),
        *(Row(f"{operation}-bw", Perftest(at, BANDWIDTH, MIB, f"ib_{operation}_bw"), [
            Target(Ucx(at, BANDWIDTH, MIB, "ucp_put_bw"), at_least=1),
            Target(stream, at_least=0.85)]) for operation in OPERATIONS),
        Row("write-crc-bw", Perftest(at, BANDWIDTH, MIB, "ib_write_bw", "--crc on"), [
            Target(stream, at_least=0.65)]),
    ]


def tls_rows(at: Place) -> list[Row]:
    return [
        Row("send-lat", PerftestUnderTls(at, LATENCY, 8, "ib_send_lat"), [
            Target(Floor(at, LATENCY, 8, "tcp-lat"))]),
        *(Row(f"{operation}-bw", PerftestUnderTls(at, BANDWIDTH, MIB, f"ib_{operation}_bw"), [
            Target(BareTls(at, BANDWIDTH, MIB, "OpenSSL"), at_least=0.8)]) for operation in OPERATIONS),
    ]


def sctp_row(at: Place) -> Row:
    return Row("write-bw", Perftest(at, BANDWIDTH, MIB, "ib_write_bw", "--sctp-stack usrsctp"), [
        Target(BareSctp(at, BANDWIDTH, MIB, "usrsctp"), at_least=0.8)])


def shm_rows(at: Place) -> list[Row]:
    return [
        Row("send-lat", Perftest(at, LATENCY, 8, "ib_send_lat"), [
            Target(Ucx(at, LATENCY, 8, "tag_lat"), at_most=2),
            Target(Libfabric(at, LATENCY, 8, "shm"), at_most=1)]),
        Row("write-lat", Perftest(at, LATENCY, 8, "ib_write_lat"), [
            Target(Floor(at, LATENCY, 8, "cma-lat"), at_most=2)]),
        Row("write-rate", Perftest(at, RATE, 8, "ib_write_bw"), [
            Target(Ucx(at, RATE, 8, "tag_bw"), at_least=1)]),
        *(Row(f"{operation}-bw", Perftest(at, BANDWIDTH, MIB, f"ib_{operation}_bw"), [
            Target(Ucx(at, BANDWIDTH, MIB, "tag_bw"), at_least=1.1)]) for operation in OPERATIONS),
    ]


def failover_rows() -> list[Row]:
    def on_and_off(measure: str, off: Perftest, setting: str, **bound: float) -> Row:
        return Row(measure, replace(off, settings=f"--{setting} on"), [Target(off, **bound)])

    return [
        on_and_off("send-lat", Perftest(FAILOVER, LATENCY, 8, "ib_send_lat"), "failover", at_most=1.2),
        *(on_and_off(f"{operation}-bw", Perftest(FAILOVER, BANDWIDTH, MIB, f"ib_{operation}_bw"),
                     "failover", at_least=0.75) for operation in OPERATIONS),
        *(Row(how, Pause(CUT, Unit.PAUSE, how), [Target(None, at_most=most)])
          for how, most in [("reset", 100), ("link-down", 100), ("black-hole", 1500)]),
        on_and_off("write-bw", Perftest(SHAPED, BANDWIDTH, MIB, "ib_write_bw"), "multipath",
                   at_least=1.8),
    ]


def native_rows(at: Place) -> list[Row]:
    return [
        Row("send-lat", RoiBench(at, LATENCY, 8, "send"), [
            Target(Perftest(at, LATENCY, 8, "ib_send_lat"), at_most=1)]),
        Row("write-rate", RoiBench(at, RATE, 8, "write"), [
            Target(Perftest(at, RATE, 8, "ib_write_bw"), at_least=1)]),
        *(Row(f"{operation}-bw", RoiBench(at, BANDWIDTH, MIB, operation), [
            Target(Perftest(at, BANDWIDTH, MIB, f"ib_{operation}_bw"), at_least=1)])
          for operation in OPERATIONS),
    ]


def idle_row(at: Place) -> Row:
    return Row("idle", Idle(at, Unit.LOAD), [Target(None, at_most=0.1)])


def scale_rows(at: Place) -> list[Row]:
    def figure(unit: Unit, name: str, title: str) -> Probe:
        return Printed(at, unit, "scale pairs 10000", name, title)

    return [
        Row("latency", figure(LATENCY, "latency_among_idle_us", "one busy pair among them"), [
            Target(figure(LATENCY, "latency_alone_us", "one pair alone"), at_most=1.2)]),
        Row("setup", figure(Unit.TIME, "setup_us", "connecting"), [
            Target(figure(Unit.TIME, "setup_at_tenth_us", "1,000 pairs"))]),
        Row("memory", figure(Unit.MEMORY, "memory_kib", "resident memory"), [
            Target(None, at_most=16),
            Target(figure(Unit.MEMORY, "memory_at_tenth_kib", "1,000 pairs"))]),
        Row("memory-after-bulk", figure(Unit.MEMORY, "memory_after_bulk_kib", "after 64 KiB on each"), [
            Target(None, at_most=16)]),
    ]


def regions_row(at: Place) -> Row:
    command = "scale regions 1000000"
    return Row("cycle", Printed(at, Unit.BRIEF_TIME, command, "cycle_ns", "register and deregister"), [
        Target(Printed(at, Unit.BRIEF_TIME, command, "cycle_among_few_ns", "1,000 regions"))])


def fabric_rows(at: Place) -> list[Row]:
    def figure(unit: Unit, name: str, title: str) -> Probe:
        return Printed(at, unit, "manager_load 5000 5", name, title)

    return [
        Row("reregistration", figure(Unit.DURATION, "reregistration_s", "after a restart"), [
            Target(None, at_most=10),
            Target(figure(Unit.DURATION, "registration_s", "first arrival, with notices"))]),
        Row("load", figure(Unit.LOAD, "load_percent", "holding them"), [Target(None, at_most=25)]),
        Row("memory", figure(Unit.MEMORY, "memory_kib", "resident memory"), [Target(None, at_most=16)]),
    ]


def without_bounds(row: Row) -> Row:
    return Row(row.measure, row.roi, [Target(target.peer) for target in row.targets])


ROWS = [
    *tcp_rows(TCP),
    idle_row(TCP),
    *map(without_bounds, tcp_rows(VETH)),
    *tls_rows(TLS),
    sctp_row(SCTP),
    *failover_rows(),
    *shm_rows(SHM),
    idle_row(SHM),
    *native_rows(NATIVE_TCP),
    *native_rows(NATIVE_SHM),
    *scale_rows(MANY_TCP),
    *scale_rows(MANY_SHM),
    regions_row(REGIONS),
    *fabric_rows(FABRIC),
]
