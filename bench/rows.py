"""What is measured, against what, and the targets. A new comparison is a new row here."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

from bench.lab import (CAPPED, CUT, FABRIC, FAILOVER, MANY_SHM, MANY_TCP, MANY_TLS, MPI, NATIVE_SHM,
                       NATIVE_TCP, REGIONS, SCTP, SHAPED, SHM, TCP, TLS, VETH, Place)
from bench.probes import (BareSctp, BareTls, Cell, Floor, Idle, Libfabric, Pause, Perftest,
                          PerftestUnderTls, Printed, Probe, RoiBench, RoundTrip, Ucx, Unit)
from bench.programs import Job, Mpi, Valkey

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


# A limit that roi beats twofold is no limit, so those targets have two bounds.
def tcp_rows(at: Place) -> list[Row]:
    stream = Floor(at, BANDWIDTH, MIB, "tcp-bw")
    return [
        Row("send-lat", Perftest(at, LATENCY, 8, "ib_send_lat"), [
            Target(Ucx(at, LATENCY, 8, "tag_lat"), at_most=0.95),
            Target(Floor(at, LATENCY, 8, "tcp-lat"), at_most=1.3, at_least=0.5),
            Target(Libfabric(at, LATENCY, 8, "tcp"))]),
        Row("write-lat", Perftest(at, LATENCY, 8, "ib_write_lat"), [
            Target(Floor(at, LATENCY, 8, "tcp-thread-lat"), at_most=2),
            Target(Floor(at, LATENCY, 8, "tcp-lat"), at_least=0.5)]),
        Row("write-rate", Perftest(at, RATE, 8, "ib_write_bw"), [
            Target(Ucx(at, RATE, 8, "tag_bw"), at_least=10)]),
        *(Row(f"{operation}-bw", Perftest(at, BANDWIDTH, MIB, f"ib_{operation}_bw"), [
            Target(Ucx(at, BANDWIDTH, MIB, "ucp_put_bw"), at_least=1),
            Target(stream, at_most=2, at_least=0.85)]) for operation in OPERATIONS),
    ]


def crc_rows() -> list[Row]:
    """The CRC is on by default only between hosts."""
    between = Perftest(VETH, BANDWIDTH, MIB, "ib_write_bw")
    return [
        Row("write-crc-bw", replace(between, place=TCP, settings="--crc on"), [
            Target(Floor(TCP, BANDWIDTH, MIB, "tcp-bw"), at_least=0.65)]),
        Row("write-crc-bw", between, [
            Target(Ucx(VETH, BANDWIDTH, MIB, "ucp_put_bw"), at_least=1.1),
            Target(replace(between, settings="--crc off"), at_least=0.95)]),
    ]


def usage_rows(at: Place, sleeping: float, passive: float) -> list[Row]:
    """The ways in which real programs use RDMA."""
    small = Perftest(at, RATE, 8, "ib_write_bw", options="-Q 1 -t 2")
    return [
        Row("event-trip", Cell(at, Unit.ROUND_TRIP, 64, "wait=poll"), [
            Target(RoundTrip.of(Floor(at, LATENCY, 64, "tcp-sleep-lat")), at_most=sleeping)]),
        Row("event-lat", Perftest(at, LATENCY, 8, "ib_send_lat", options="-e"), [
            Target(Ucx(at, LATENCY, 8, "tag_lat", with_p99=False, options="-E sleep"), at_most=0.5)]),
        *(Row(f"{operation}-lat", Perftest(at, LATENCY, 8, f"ib_{operation}_lat"), [
            Target(RoundTrip.of(Perftest(at, LATENCY, 8, "ib_send_lat")), at_most=passive)])
          for operation in ("read", "atomic")),
        *(Row(f"pairs-{pairs}", replace(small, pairs=pairs), [
            Target(replace(small, options="-Q 1 -t 128"), at_least=0.5)]) for pairs in (64, 1024)),
        Row("beside-stream", Cell(at, LATENCY, 8, f"beside={1 << 30}"), [Target(None, at_most=1000)]),
    ]


def capped_row(at: Place) -> Row:
    return Row("write-bw", Perftest(at, BANDWIDTH, MIB, "ib_write_bw"), [
        Target(Ucx(at, BANDWIDTH, MIB, "ucp_put_bw"), at_least=6)])


def valkey_rows(at: Place, least: dict[int, float]) -> list[Row]:
    return [Row(f"valkey-{clients}", Valkey(at, Unit.REQUESTS, 3, "RDMA", clients), [
        Target(Valkey(at, Unit.REQUESTS, 3, "TCP", clients), at_least=bound)])
        for clients, bound in least.items()]


def mpi_rows(at: Place) -> list[Row]:
    def row(name: str, job: Job, phase: str, most: float) -> Row:
        return Row(f"{name}-{job.ranks}-{phase}", Mpi(at, Unit.PAUSE, job, phase), [
            Target(Mpi(at, Unit.PAUSE, replace(job, on_roi=False), phase), at_most=most)])

    return [
        *(row("openmpi", Job("Open MPI", ranks, "200 21 21"), phase, most)
          for ranks in (4, 16) for phase, most in [("job", 1.5), ("exchange", 1)]),
        *(row("mpich", Job("MPICH", ranks, "0 21 0"), "exchange", 1) for ranks in (4, 16)),
    ]


def tls_rows(at: Place) -> list[Row]:
    return [
        Row("send-lat", PerftestUnderTls(at, LATENCY, 8, "ib_send_lat"), [
            Target(Floor(at, LATENCY, 8, "tcp-lat"))]),
        *(Row(f"{operation}-bw", PerftestUnderTls(at, BANDWIDTH, MIB, f"ib_{operation}_bw"), [
            Target(BareTls(at, BANDWIDTH, MIB, "OpenSSL"), at_most=2, at_least=0.8)])
          for operation in OPERATIONS),
    ]


def sctp_row(at: Place) -> Row:
    return Row("write-bw", Perftest(at, BANDWIDTH, MIB, "ib_write_bw", "--sctp-stack usrsctp"), [
        Target(BareSctp(at, BANDWIDTH, MIB, "usrsctp"), at_most=2, at_least=0.8)])


def shm_rows(at: Place) -> list[Row]:
    return [
        Row("send-lat", Perftest(at, LATENCY, 8, "ib_send_lat"), [
            Target(Ucx(at, LATENCY, 8, "tag_lat"), at_most=2),
            Target(Libfabric(at, LATENCY, 8, "shm"), at_most=1),
            Target(Floor(at, LATENCY, 8, "memory-lat"), at_least=0.5)]),
        Row("write-lat", Perftest(at, LATENCY, 8, "ib_write_lat"), [
            Target(Floor(at, LATENCY, 8, "cma-lat"), at_most=2),
            Target(Floor(at, LATENCY, 8, "memory-lat"), at_least=0.5)]),
        Row("write-rate", Perftest(at, RATE, 8, "ib_write_bw"), [
            Target(Ucx(at, RATE, 8, "tag_bw"), at_least=1)]),
        *(Row(f"{operation}-bw", Perftest(at, BANDWIDTH, MIB, f"ib_{operation}_bw"), [
            Target(Ucx(at, BANDWIDTH, MIB, "tag_bw"), at_least=1.1)]) for operation in OPERATIONS),
        *(Row(f"send-bw-{size}", Perftest(at, BANDWIDTH, size, "ib_send_bw"), [
            Target(Ucx(at, BANDWIDTH, size, "tag_bw"), at_least=1)])
          for size in (256, 1024, 4096, 16384)),
    ]


def failover_rows() -> list[Row]:
    def on_and_off(measure: str, off: Perftest, setting: str, **bound: float) -> Row:
        return Row(measure, replace(off, settings=f"--{setting} on"), [Target(off, **bound)])

    return [
        on_and_off("send-lat", Perftest(FAILOVER, LATENCY, 8, "ib_send_lat"), "failover", at_most=1.2),
        *(on_and_off(f"{operation}-bw", Perftest(FAILOVER, BANDWIDTH, MIB, f"ib_{operation}_bw"),
                     "failover", at_least=0.97) for operation in OPERATIONS),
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
        Row("latency", figure(LATENCY, "latency_among_idle_us", "one busy pair among 10,000"), [
            Target(figure(LATENCY, "latency_alone_us", "one pair alone"), at_most=1.2)]),
        Row("memory-after-bulk", figure(Unit.MEMORY, "memory_after_bulk_kib", "after 64 KiB on each"), [
            Target(None, at_most=16)]),
    ]


def setup_rows(at: Place) -> list[Row]:
    """The memory includes queues of two entries."""
    def rows(how: str, name: str, unit: Unit, most: float) -> list[Row]:
        what = name.split("_")[0]
        few, many = (Printed(at, unit, f"setup {how} {count}", name, f"setup {how} {count}, {what}")
                     for count in (6000, 60000))
        return [Row(f"{how}-{what}-6000", few, [Target(None, at_most=most)]),
                Row(f"{how}-{what}-60000", many, [Target(None, at_most=most),
                                                  Target(few, at_most=1.2)])]

    # The memory is 2 KiB, and 320 bytes for queues of depth 2.
    return [*rows("hand", "cpu_us", Unit.TIME, 25), *rows("hand", "memory_kib", Unit.MEMORY, 2.31),
            *rows("cm", "cpu_us", Unit.TIME, 100)]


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
    *usage_rows(TCP, sleeping=1.2, passive=1.3),
    idle_row(TCP),
    *map(without_bounds, tcp_rows(VETH)),
    *crc_rows(),
    *valkey_rows(VETH, {1: 0.85, 50: 1}),
    capped_row(CAPPED),
    *tls_rows(TLS),
    sctp_row(SCTP),
    *failover_rows(),
    *shm_rows(SHM),
    *usage_rows(SHM, sleeping=1, passive=2),
    *valkey_rows(SHM, {1: 1, 50: 1.5}),
    idle_row(SHM),
    *mpi_rows(MPI),
    *native_rows(NATIVE_TCP),
    *native_rows(NATIVE_SHM),
    *scale_rows(MANY_TCP),
    *setup_rows(MANY_TCP),
    *setup_rows(MANY_TLS),
    *scale_rows(MANY_SHM),
    *setup_rows(MANY_SHM),
    regions_row(REGIONS),
    *fabric_rows(FABRIC),
]
