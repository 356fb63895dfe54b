"""MPI jobs of eight ranks on four hosts. The ranks of one host meet over the shm link."""

import re
import sys
from contextlib import contextmanager, nullcontext

import pytest

from hosts import Rails
from mpi import HOSTS, Cluster, linking_with
from stacks import COUNTING, SOURCES, bytes_moved, compile_program

RANKS = 8
# Each rank sends its largest message, of 1 MiB, to every rank on another host.
LEAST_BYTES = (RANKS - RANKS // HOSTS) << 20

pytestmark = pytest.mark.program


@pytest.fixture
def cluster(network):
    return Cluster(network)


def run(cluster, launcher, *program, env, meanwhile=None):
    job = cluster.start(launcher, *program, env=COUNTING | env)
    with meanwhile(job) if meanwhile else nullcontext():
        output = job.finish(timeout=120)
    assert len(set(re.findall(rf"rank (\d+) of {RANKS} passed", output))) == RANKS
    assert len([moved for moved in bytes_moved(output) if moved >= LEAST_BYTES]) == RANKS


OPEN_MPI = {
    "ucx": {"pml": "ucx", "osc": "ucx", "pml_ucx_tls": "any", "pml_ucx_devices": "any"},
    "libfabric": {"pml": "cm", "mtl": "ofi", "mtl_ofi_provider_include": "verbs;ofi_rxm",
                  "osc": "pt2pt"},
}


def run_open_mpi(cluster, stage, need, library, *settings, mca=None, program=None, arguments=(),
                 meanwhile=None):
    need("mpicc.openmpi", "mpirun.openmpi")
    program = program or compile_program(stage, "mpi_check.c", "open_mpi_check",
                                         compiler="mpicc.openmpi")
    launcher = cluster.open_mpi("mpirun.openmpi", RANKS,
                                OPEN_MPI[library] | {"btl": "self"} | (mca or {}))
    run(cluster, launcher, stage.roi, "run", *settings, program, *arguments,
        env={"UCX_TLS": "rc_v,ud_v,self"}, meanwhile=meanwhile)


@pytest.mark.parametrize("library", OPEN_MPI)
def test_open_mpi(cluster, stage, need, library):
    run_open_mpi(cluster, stage, need, library)


@pytest.mark.slow
def test_mpi4py(cluster, stage, need):
    pytest.importorskip("mpi4py")
    run_open_mpi(cluster, stage, need, "ucx", program=sys.executable,
                 arguments=[stage.add(SOURCES / "mpi_check.py")])


@pytest.mark.slow
def test_the_newest_open_mpi(cluster, stage, conda):
    """Its ofi BTL picks libfabric's ofi_rxd, on which MPI_Win_lock hangs even over plain UDP."""
    prefix = conda("openmpi", "ucx")
    program = compile_program(stage, "mpi_check.c", "newest_open_mpi_check", *linking_with(prefix))
    run(cluster, cluster.open_mpi(prefix / "bin/mpiexec", RANKS, {"btl": "^ofi"}), stage.roi, "run",
        program, env={})


@pytest.mark.slow
def test_the_newest_open_mpi_with_its_defaults(cluster, stage, conda):
    prefix, exchanges = conda("openmpi", "ucx"), 5
    program = compile_program(stage, "../../../bench/mpi_work.c", "mpi_work", *linking_with(prefix))
    output = cluster.start(cluster.open_mpi(prefix / "bin/mpiexec", RANKS), stage.roi, "run", program,
                           20, exchanges, 5, env=COUNTING).finish(timeout=120)
    least = exchanges * (RANKS - RANKS // HOSTS) * 65536
    assert "job_s" in output and sum(moved >= least for moved in bytes_moved(output)) == RANKS


def test_open_mpi_across_a_cut_link(network, cluster, stage, need):
    """roi's link is cut. The launcher keeps its own connections on the other."""
    rails, gate = Rails(network), cluster.head.directory / "gate"
    for host in *cluster.hosts, cluster.head:
        rails.join(host)

    @contextmanager
    def cut(job):
        job.wait_for_output("waiting at the gate", timeout=120)
        with rails.cut("link-down", cluster.hosts[1], 0):
            gate.touch()
            yield
        assert "goes on with" in job.output

    run_open_mpi(cluster, stage, need, "ucx", "--failover", "on", mca={"oob_tcp_if_include": "eth1"},
                 arguments=[gate], meanwhile=cut)


MPICH = {
    "ucx": {"MPIR_CVAR_CH4_NETMOD": "ucx", "UCX_TLS": "rc_v,ud_v,self"},
    "libfabric": {"MPIR_CVAR_CH4_NETMOD": "ofi", "FI_PROVIDER": "verbs;ofi_rxm"},
    "defaults": {},
}


@pytest.mark.parametrize("library", ["ucx", "libfabric",
                                     pytest.param("defaults", marks=pytest.mark.slow)])
def test_the_newest_mpich(cluster, stage, conda, library):
    prefix = conda("mpich", "ucx")
    program = compile_program(stage, "mpi_check.c", "mpich_check", *linking_with(prefix))
    run(cluster, cluster.mpich(prefix / "bin/mpiexec", RANKS), stage.roi, "run", program,
        env=MPICH[library])
