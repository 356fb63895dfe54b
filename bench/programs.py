"""Real programs, each measured on roi and on its own TCP."""

import csv
import subprocess
from dataclasses import dataclass
from functools import cache
from pathlib import Path

from bench.lab import Exchange, Lab, Unavailable, from_conda
from bench.probes import Probe, Sample, Timing, Traffic, figures_in, this_round
from hosts import Word
from mpi import linking_with
from stacks import COUNTING, bytes_moved

VALKEY_PORT = 6379
MPI_PACKAGES = {"Open MPI": "openmpi", "MPICH": "mpich"}


@dataclass(frozen=True)
class Valkey(Traffic):
    """valkey-benchmark's SET. `test` is the transport."""

    clients: int

    @property
    def label(self) -> str:
        return f"valkey-benchmark -t set -c {self.clients}, {self.test}"

    def exchange(self, lab: Lab, messages: int) -> Exchange:
        if not lab.valkey:
            raise Unavailable("--valkey was not given")
        serve: list[Word] = [lab.valkey / "valkey-server", "--protected-mode", "no", "--save", ""]
        call: list[Word] = [lab.valkey / "valkey-benchmark", "-t", "set", "-d", self.size, "-c",
                            self.clients, "-n", messages, "--csv"]
        launcher: list[Word] = []
        if self.test == "RDMA":
            launcher = [lab.roi, "run", "--link", self.place.link]
            address = lab.ends(self.place).address
            serve += ["--port", 0, "--rdma-port", VALKEY_PORT, "--rdma-bind", address]
            call += ["--rdma"]
        return Exchange([], VALKEY_PORT, {}, launcher, serve, [*call, "-h"], server_ends=False)

    def parse(self, output: str) -> Timing:
        return Timing(1 / float(list(csv.reader(output.splitlines()))[-1][1]))


@cache
def mpi_work(lab: Lab, prefix: Path) -> Path:
    program = lab.programs / f"mpi_work-{prefix.name}"
    subprocess.run(["cc", "-O2", "-o", program, Path(__file__).with_name("mpi_work.c"),
                    *linking_with(prefix)], check=True)
    return program


@dataclass(frozen=True)
class Job:
    """mpi_work.c with the library's defaults, which take TCP where they find no device."""

    library: str
    ranks: int
    counts: str
    on_roi: bool = True

    def run(self, lab: Lab) -> dict[str, float]:
        prefix, cluster = from_conda(MPI_PACKAGES[self.library], "ucx"), lab.cluster
        launcher = (cluster.mpich(prefix / "bin/mpiexec", self.ranks) if self.library == "MPICH"
                    else cluster.open_mpi(prefix / "bin/mpiexec", self.ranks))
        roi: list[Word] = [lab.roi, "run"] if self.on_roi else []
        try:
            job = cluster.start(launcher, *roi, mpi_work(lab, prefix), *self.counts.split(),
                                env=COUNTING)
            output = job.finish(timeout=120)
            if self.on_roi and max(bytes_moved(output), default=0) < 65536:
                raise job.error("did not use roi")
            return figures_in(output)
        finally:
            cluster.head.end_processes()


@dataclass(frozen=True)
class Mpi(Probe):
    job: Job
    phase: str

    @property
    def label(self) -> str:
        return (f"{self.job.library}, {self.job.ranks} ranks, {self.phase}"
                + ("" if self.job.on_roi else ", TCP"))

    def sample(self, lab: Lab) -> Sample:
        return Sample(this_round(Job.run, self.job, lab)[f"{self.phase}_s"] * 1e3)
