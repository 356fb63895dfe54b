"""Where measurements run: the hosts, the two cores, and the peers' programs."""

import math
import os
import re
import shutil
import subprocess
import tempfile
from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack, closing, contextmanager, suppress
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

from conda_forge import CACHE, conda_prefix
from hosts import (Machine, Network, Process, Rails, Word, allow_multipath, cap_flows, shape,
                   why_no_network)
from mpi import Cluster


class Unavailable(Exception):
    """This machine lacks a tool or a privilege that a measurement needs."""


@dataclass(frozen=True)
class Place:
    name: str
    title: str
    link: str
    interface: str
    rounds: int = 5
    length: float = 1  # of its runs, against the usual


TCP = Place("tcp", "TCP on loopback", "tcp", "lo")
VETH = Place("veth", "TCP across a veth pair at MTU 1500", "tcp", "eth0")
TLS = Place("tls", "TLS on loopback", "tcp", "lo")
SCTP = Place("sctp", "usrsctp on loopback", "sctp", "lo")
FAILOVER = Place("failover", "Failover on against off, on loopback", "tcp", "lo")
CUT = Place("cut", "The pause when one of two links is cut under load", "tcp", "eth0")
SHAPED = Place("multipath", "Two links shaped to 1 Gb/s", "tcp", "eth0", 3)
CAPPED = Place("capped", "A veth pair that caps each flow at 500 Mb/s", "tcp", "eth0", 3, length=5)
SHM = Place("shm", "Shared memory", "shm", "lo")
NATIVE_TCP = Place("native-tcp", "The native interface against the verbs face, over TCP", "tcp", "lo")
NATIVE_SHM = Place("native-shm", "The native interface against the verbs face, in shared memory", "shm",
                   "lo")
MPI = Place("mpi", "MPI on four hosts, against the same MPI on TCP", "auto", "eth0", 3)
MANY_TCP = Place("many-tcp", "Many queue pairs over TCP", "tcp", "lo", 1)
MANY_TLS = Place("many-tls", "Many queue pairs under TLS", "tcp", "lo", 1)
MANY_SHM = Place("many-shm", "Many queue pairs in shared memory", "shm", "lo", 1)
FABRIC = Place("fabric", "One fabric manager and 5,000 nodes", "tcp", "lo", 1)
REGIONS = Place("regions", "A million memory regions", "auto", "lo", 1)


@dataclass(frozen=True)
class Ends:
    server: Machine
    client: Machine
    address: str


@dataclass(frozen=True)
class Exchange:
    """A server and its client. The server's address is added to the client's command."""

    command: Sequence[Word]
    port: int
    env: Mapping[str, str]
    launcher: Sequence[Word] = ()
    serving: Sequence[Word] = ()  # arguments for the server alone
    calling: Sequence[Word] = ()
    server_ends: bool = True
    pinned: bool = True


def installed(program: str) -> str:
    if path := shutil.which(program):
        return path
    raise Unavailable(f"{program} is not installed")


def from_conda(*packages: str) -> Path:
    if prefix := conda_prefix(*packages):
        return prefix
    raise Unavailable("micromamba is not installed")


def version_of(*command: str | Path) -> str:
    output = subprocess.run(command, capture_output=True, text=True).stdout
    match = re.search(r"\d+(\.\d+)+", output)
    return match[0] if match else "of unknown version"


class Lab(ExitStack):
    def __init__(self, build: Path, seconds: float, cpus: Sequence[int], valkey: Path | None) -> None:
        super().__init__()
        self.roi = build.resolve() / "bin/roi"
        self.programs = build.resolve() / "bench"
        self.seconds = seconds
        self.cpus = cpus
        self.valkey = valkey and valkey.resolve()

    def milliseconds(self, place: Place) -> int:
        return math.ceil(self.seconds * place.length * 1000)

    @cached_property
    def ucx(self) -> Path:
        prefix = conda_prefix("mpich", "ucx")
        return prefix / "bin/ucx_perftest" if prefix else Path(installed("ucx_perftest"))

    @cached_property
    def certificate(self) -> Path:
        """A key and a certificate for loopback, which is its own authority."""
        path = Path(self.enter_context(tempfile.TemporaryDirectory())) / "loopback.pem"
        subprocess.run([installed("openssl"), "req", "-x509", "-newkey", "ed25519", "-noenc", "-subj",
                        "/CN=bench", "-addext", "subjectAltName=IP:127.0.0.1", "-keyout", path,
                        "-out", path], check=True, capture_output=True)
        return path

    @property
    def tls_settings(self) -> dict[str, str]:
        return {f"ROI_TLS_{name}": str(self.certificate) for name in ("CA", "CERT", "KEY")}

    @cached_property
    def _network(self) -> Network:
        if reason := why_no_network():
            raise Unavailable(reason)
        return self.enter_context(closing(Network(self.roi)))

    @cached_property
    def _loopback(self) -> Ends:
        if why_no_network():
            host = self.enter_context(closing(Machine(self.roi)))
            host.env["ROI_INTERFACE"] = "lo"
        else:
            host = self._network.add_host()
        return Ends(host, host, "127.0.0.1")

    @cached_property
    def _cable(self) -> Ends:
        server, client = self._network.add_cabled_hosts(mtu=1500)
        return Ends(server, client, server.address)

    @cached_property
    def rails(self) -> Rails:
        return Rails(self._network)

    @cached_property
    def _shaped(self) -> Ends:
        server, client = self.rails.add_host(), self.rails.add_host()
        try:
            for host in server, client:
                allow_multipath(host)
                shape(host, "1gbit")
        except OSError as error:
            raise Unavailable(error) from None
        return Ends(server, client, server.address)

    @cached_property
    def _capped(self) -> Ends:
        server, client = self._network.add_cabled_hosts(mtu=1500)
        try:
            for host in server, client:
                cap_flows(host, "500mbit")
        except OSError as error:
            raise Unavailable(error) from None
        return Ends(server, client, server.address)

    @cached_property
    def cluster(self) -> Cluster:
        return Cluster(self._network, user=None)

    def ends(self, place: Place) -> Ends:
        if place in (SHAPED, CAPPED):
            ends = self._shaped if place == SHAPED else self._capped
        else:
            ends = self._loopback if place.interface == "lo" else self._cable
        ends.server.user = ends.client.user = None
        return ends

    @contextmanager
    def started(self, place: Place, exchange: Exchange) -> Iterator[tuple[Process, Process]]:
        """Starts a server and its client. Pinned, each has all its threads on one core of its own."""
        def command(cpu: int) -> list[Word]:
            pin: list[Word] = ["taskset", "-c", cpu] if exchange.pinned else []
            return [*pin, *exchange.launcher, *exchange.command]

        ends = self.ends(place)
        serve, call = map(command, self.cpus)
        try:
            server = ends.server.serve(*serve, *exchange.serving, port=exchange.port, roi=False,
                                       env=exchange.env)
            yield server, ends.client.start(*call, *exchange.calling, ends.address, roi=False,
                                            env=exchange.env)
        finally:
            ends.server.end_processes()
            ends.client.end_processes()

    def describe(self) -> Iterator[str]:
        model = re.search(r"^model name\s*: (.*)", Path("/proc/cpuinfo").read_text(), re.MULTILINE)
        yield (f"roi {version_of(self.roi, '--version')} on Linux {os.uname().release}, "
               f"{model[1] if model else os.uname().machine}, {os.cpu_count()} CPUs. "
               f"Servers run on CPU {self.cpus[0]} and clients on CPU {self.cpus[1]}.")
        with suppress(Unavailable):
            origin = "conda-forge" if self.ucx.is_relative_to(CACHE) else "the system's packages"
            yield f"UCX {version_of(self.ucx.with_name('ucx_info'), '-v')} is from {origin}."
        with suppress(Unavailable):
            yield f"libfabric is {version_of(installed('fi_info'), '--version')}."
