"""The things that can be measured: roi under stock programs, its peers, and the bare machine."""

import json
import math
import re
import signal
import time
from abc import ABC, abstractmethod
from collections.abc import Callable, Hashable
from dataclasses import dataclass, replace
from enum import Enum
from functools import cache
from statistics import median

from bench.lab import MANY_TLS, Exchange, Lab, Place, installed
from hosts import Word

GIGA = 1e9
PILOT_BYTES = 150 << 20
PERFTEST_PORT = 18515
FABRIC_PORT = 17592  # fi_pingpong's own lies among the ports that the kernel hands out


class Unit(Enum):
    LATENCY = "µs"
    ROUND_TRIP = "µs there and back"
    RATE = "M/s"
    REQUESTS = "k/s"
    BANDWIDTH = "GB/s"
    TIME = "µs each"
    BRIEF_TIME = "ns each"
    MEMORY = "KiB each"
    DURATION = "s"
    PAUSE = "ms"
    LOAD = "% of a core"


@dataclass(frozen=True)
class Sample:
    value: float
    p99: float | None = None
    cpu_per_gb: float | None = None


@dataclass(frozen=True)
class Probe(ABC):
    """One figure from one program. Equal probes are run once a round, however many rows name them."""

    place: Place
    unit: Unit

    @property
    @abstractmethod
    def label(self) -> str:
        ...

    @abstractmethod
    def sample(self, lab: Lab) -> Sample:
        ...


@dataclass(frozen=True)
class Sized(Probe):
    """A figure for messages of one size."""

    size: int

    def per_second(self, messages: float) -> float:
        scales = {Unit.RATE: 1e-6, Unit.REQUESTS: 1e-3, Unit.BANDWIDTH: self.size / GIGA}
        return messages * scales[self.unit]

    def cost(self, sample: Sample) -> float:
        """In proportion to the time that a message takes."""
        if self.unit in (Unit.LATENCY, Unit.ROUND_TRIP):
            return sample.value
        return self.per_second(1) / sample.value


@dataclass(frozen=True)
class RoundTrip(Sized):
    """Twice what a program reports as one way."""

    one_way: Sized

    @staticmethod
    def of(one_way: Sized) -> "RoundTrip":
        return RoundTrip(one_way.place, Unit.ROUND_TRIP, one_way.size, one_way)

    @property
    def label(self) -> str:
        return self.one_way.label

    def sample(self, lab: Lab) -> Sample:
        half = self.one_way.sample(lab)
        return Sample(2 * half.value, half.p99 and 2 * half.p99)


@dataclass(frozen=True)
class Timing:
    """What a program reported: the time of a message one way, or between messages in a stream."""

    seconds: float
    p99: float | None = None


@dataclass(frozen=True)
class Run:
    timing: Timing
    messages: int
    cpu_seconds: float


# The short first run of each probe, and the latest.
pilots: dict[Probe, Run] = {}
latest: dict[Probe, Run] = {}


@dataclass(frozen=True)
class Traffic(Sized):
    """A program that moves a given number of messages and reports how long they took."""

    test: str

    @abstractmethod
    def exchange(self, lab: Lab, messages: int) -> Exchange:
        ...

    @abstractmethod
    def parse(self, output: str) -> Timing:
        ...

    def run(self, lab: Lab, messages: int) -> Run:
        exchange = self.exchange(lab, messages)
        with lab.started(self.place, exchange) as (server, client):
            output = client.finish()
            if exchange.server_ends:
                server.finish()
            try:
                timing = self.parse(output)
            except (ValueError, IndexError, ZeroDivisionError):
                raise client.error("gave no figure") from None
            if not 0 < timing.seconds < math.inf:
                raise client.error("gave an impossible figure")
            return Run(timing, messages, server.cpu_seconds + client.cpu_seconds)

    def messages_within(self, seconds: float, each: float) -> int:
        if self.unit is Unit.LATENCY:
            return max(5, min(int(seconds / each / 2), 1_000_000))
        return max(2 * pilots[self].messages, int(seconds / each))

    def value(self, timing: Timing) -> float:
        if self.unit is Unit.LATENCY:
            return timing.seconds * 1e6
        return self.per_second(1 / timing.seconds)

    def sample(self, lab: Lab) -> Sample:
        """A pilot run sets the length of the real one. Its CPU time stands for the start-up's."""
        if self not in pilots:
            few = min(5000, int(PILOT_BYTES / max(1, self.place.length) / self.size))
            pilots[self] = latest[self] = self.run(lab, few)
        pilot = pilots[self]
        messages = self.messages_within(lab.seconds * self.place.length, latest[self].timing.seconds)
        run = latest[self] = self.run(lab, messages)
        sample = Sample(self.value(run.timing), run.timing.p99 and run.timing.p99 * 1e6)
        if self.unit is not Unit.BANDWIDTH:
            return sample
        gigabytes = (run.messages - pilot.messages) * self.size / GIGA
        return replace(sample, cpu_per_gb=(run.cpu_seconds - pilot.cpu_seconds) / gigabytes)


def numbers(line: str) -> list[float]:
    return [float(word) for word in line.replace(",", " ").split()]


@dataclass(frozen=True)
class Perftest(Traffic):
    """roi, under a stock perftest program."""

    settings: str = ""
    options: str = ""
    pairs: int = 1

    @property
    def arguments(self) -> str:
        size = "" if "atomic" in self.test else f"-s {self.size}"
        inline = self.size <= 64 and not self.options and not re.search("read|atomic", self.test)
        words = self.test, size, "-I 64" * inline, self.options, f"-q {self.pairs}" * (self.pairs > 1)
        return " ".join(filter(None, words))

    @property
    def label(self) -> str:
        return f"{self.settings} {self.arguments}".strip()

    def exchange(self, lab: Lab, messages: int) -> Exchange:
        installed(self.test)
        # Finding the peak takes quadratic time, which would count as roi's CPU time.
        no_peak = [] if self.unit is Unit.LATENCY else ["--noPeak"]
        each = max(5, messages // self.pairs)
        return Exchange([*self.arguments.split(), "-F", "-n", each, *no_peak], PERFTEST_PORT, {},
                        [lab.roi, "run", "--link", self.place.link, *self.settings.split()])

    def parse(self, output: str) -> Timing:
        columns = numbers(re.findall(rf"^ {self.size} .*", output, re.MULTILINE)[-1])
        if self.unit is Unit.LATENCY:
            return Timing(columns[4] / 1e6, columns[7] / 1e6)
        return Timing(1e-6 / columns[4])


@dataclass(frozen=True)
class PerftestUnderTls(Perftest):
    def exchange(self, lab: Lab, messages: int) -> Exchange:
        return replace(super().exchange(lab, messages), env=lab.tls_settings)


@dataclass(frozen=True)
class Cell(Sized):
    """roi, under traffic.c. As Unit.LATENCY, the figure is the 99th percentile of the round trips."""

    choices: str

    @property
    def label(self) -> str:
        return f"traffic size={self.size} {self.choices}" + ", p99" * (self.unit is Unit.LATENCY)

    def sample(self, lab: Lab) -> Sample:
        streams = self.unit in (Unit.RATE, Unit.BANDWIDTH)
        command: list[Word] = [lab.programs / "traffic", *["flow=stream"] * streams,
                               f"size={self.size}", f"ms={lab.milliseconds(self.place)}"]
        exchange = Exchange([*command, *self.choices.split()], 18516, {},
                            [lab.roi, "run", "--link", self.place.link],
                            pinned=not re.search("threads|processes", self.choices))
        with lab.started(self.place, exchange) as (server, client):
            lines = re.findall("^figures (.*)", client.finish(), re.MULTILINE)
            server.finish()
            rates, medians, tails = zip(*map(numbers, lines))
            if not sum(rates):
                raise client.error("moved nothing")
        if streams:
            return Sample(self.per_second(sum(rates)))
        return Sample(max(tails)) if self.unit is Unit.LATENCY else Sample(median(medians), max(tails))


@dataclass(frozen=True)
class RoiBench(Sized):
    """`roi bench`, on the native interface."""

    operation: str

    @property
    def label(self) -> str:
        return f"roi bench, {self.operation} of {self.size} bytes"

    def sample(self, lab: Lab) -> Sample:
        test = "latency" if self.unit is Unit.LATENCY else "bandwidth"
        calling: list[Word] = ["--json", "--test", test, "--operation", self.operation, "--size",
                               self.size, "--time-ms", lab.milliseconds(self.place)]
        exchange = Exchange([lab.roi, "bench", "--link", self.place.link], 7480, {}, calling=calling)
        with lab.started(self.place, exchange) as (_, client):
            figures = json.loads(client.finish())[0]
        if self.unit is Unit.LATENCY:
            return Sample(figures["median_us"], figures["p99_us"])
        return Sample(self.per_second(figures["messages_per_second"]))


@dataclass(frozen=True)
class Ucx(Traffic):
    with_p99: bool = True
    options: str = ""

    @property
    def label(self) -> str:
        return f"UCX {self.test} {self.options}".strip()

    def exchange(self, lab: Lab, messages: int) -> Exchange:
        # A test reports one percentile, so a batch of two gets the median and the 99th.
        ranks = [50, 99] if self.unit is Unit.LATENCY and self.with_p99 else [50]
        batch = lab.ends(self.place).server.directory / "ucx-batch"
        batch.write_text("".join(f"p{rank} -t {self.test} -s {self.size} -n {messages} -R {rank} "
                                 f"-w {min(100, messages // 10 + 1)} {self.options}\n"
                                 for rank in ranks))
        env = {"UCX_TLS": "sm"}
        if self.place.link == "tcp":
            env = {"UCX_TLS": "tcp", "UCX_NET_DEVICES": self.place.interface}
        return Exchange([lab.ucx, "-b", batch, "-f", "-v"], 13337, env)

    def parse(self, output: str) -> Timing:
        lines = [numbers(line) for line in re.findall(r"^p\d+,(.*)", output, re.MULTILINE)]
        if self.unit is Unit.LATENCY:
            return Timing(lines[0][1] / 1e6, lines[1][1] / 1e6 if self.with_p99 else None)
        return Timing(1 / lines[0][7])


@dataclass(frozen=True)
class Libfabric(Traffic):
    """fi_pingpong with the provider `test`. It reports a mean, and no percentile."""

    @property
    def label(self) -> str:
        return f"libfabric {self.test}"

    def exchange(self, lab: Lab, messages: int) -> Exchange:
        endpoint = "rdm" if self.test == "shm" else "msg"
        return Exchange([installed("fi_pingpong"), "-p", self.test, "-e", endpoint, "-S", self.size,
                         "-I", messages], FABRIC_PORT, {"FI_TCP_IFACE": self.place.interface},
                        serving=["-B", FABRIC_PORT], calling=["-P", FABRIC_PORT])

    def parse(self, output: str) -> Timing:
        return Timing(float(output.split()[-2]) / 1e6)


@dataclass(frozen=True)
class Floor(Traffic):
    """floor.c: no protocol at all."""

    @property
    def label(self) -> str:
        return f"bare {self.test}"

    def exchange(self, lab: Lab, messages: int) -> Exchange:
        return Exchange([lab.programs / "floor", self.test, self.size, messages], 18516, {})

    def parse(self, output: str) -> Timing:
        if self.unit is Unit.LATENCY:
            middle, p99 = numbers(output)
            return Timing(middle / 1e6, p99 / 1e6)
        return Timing(1 / float(output))


@dataclass(frozen=True)
class BareTls(Floor):
    """bare_tls.c: OpenSSL alone."""

    def exchange(self, lab: Lab, messages: int) -> Exchange:
        program = installed(str(lab.programs / "bare_tls"))
        return Exchange([program, lab.certificate, self.size, messages], 18516, {})


@dataclass(frozen=True)
class BareSctp(Floor):
    """bare_sctp.c: usrsctp alone."""

    def exchange(self, lab: Lab, messages: int) -> Exchange:
        return Exchange([lab.programs / "bare_sctp", self.size, messages], 18516, {})


@dataclass(frozen=True)
class Idle(Probe):
    """The CPU use of a connected process that waits for an event while its peer is stopped."""

    @property
    def label(self) -> str:
        return "ibv_rc_pingpong -e, idle"

    def sample(self, lab: Lab) -> Sample:
        command = [installed("ibv_rc_pingpong"), "-g", "0", "-e", "-n", "100000000"]
        launcher = [str(lab.roi), "run", "--link", self.place.link, "stdbuf", "-oL"]
        with lab.started(self.place, Exchange(command, PERFTEST_PORT, {}, launcher)) as ends:
            server, client = ends
            client.wait_for_output("remote address")
            connected = server.cpu_seconds
            server.wait_until(lambda: server.cpu_seconds > connected + 0.05, "carry traffic")
            client.signal(signal.SIGSTOP)
            time.sleep(0.1)
            before = server.cpu_seconds
            if server.has_ended(within=lab.seconds):
                raise server.error("ended while its peer was stopped")
            return Sample(100 * (server.cpu_seconds - before) / lab.seconds)


@dataclass(frozen=True)
class Pause(Probe):
    """mixed.c's longest wait for a completion, in a run with one cut."""

    how: str

    @property
    def label(self) -> str:
        return self.how

    def sample(self, lab: Lab) -> Sample:
        hosts = lab.rails.add_host(), lab.rails.add_host()
        hosts[0].user = hosts[1].user = None
        program = lab.programs / "mixed"
        hosts[0].serve(program, port=7472, roi=False)
        client = hosts[1].start(program, hosts[0].address, roi=False)
        client.wait_for_output("running")
        with lab.rails.cut(self.how, hosts[0], 0):
            client.wait_for_output("migration")
            client.signal(signal.SIGTERM)
            return Sample(float(client.finish().split("pause_ms")[1]))


@cache
def this_round(run: Callable[..., dict[str, float]], *arguments: Hashable) -> dict[str, float]:
    """A program that gives several figures runs once for all of them, until the cache is cleared."""
    return run(*arguments)


def figures_in(output: str) -> dict[str, float]:
    lines = re.findall(r"^(\w+) ([\d.-]+)$", output, re.MULTILINE)
    return {name: float(value) for name, value in lines}


def printed_figures(lab: Lab, place: Place, command: str) -> dict[str, float]:
    program, *arguments = command.split()
    host = lab.ends(place).server
    try:
        env = lab.tls_settings if place == MANY_TLS else {}
        return figures_in(host.run(lab.roi, "run", "--link", place.link, lab.programs / program,
                                   *arguments, roi=False, env=env, timeout=180))
    finally:
        host.end_processes()


@dataclass(frozen=True)
class Printed(Probe):
    """A "name value" line from a program in this directory."""

    command: str
    name: str
    title: str

    @property
    def label(self) -> str:
        return self.title

    def sample(self, lab: Lab) -> Sample:
        return Sample(this_round(printed_figures, lab, self.place, self.command)[self.name])
