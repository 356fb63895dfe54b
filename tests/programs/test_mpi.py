"""MPI jobs of eight ranks on four hosts. The ranks of one host meet over the shm link."""

import re
from contextlib import contextmanager, nullcontext

import pytest

from hosts import Rails
from mpi import HOSTS, Cluster, linking_with
from stacks import COUNTING, bytes_moved, compile_program

RANKS = 8
# Each rank sends its largest message, of 1 MiB, to every rank on another host.
LEAST_BYTES = (RANKS - RANKS // HOSTS) << 20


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


def run_open_mpi(cluster, stage, need, library, *settings, mca=None, arguments=(), meanwhile=None):
    need("mpicc.openmpi", "mpirun.openmpi")
    program = compile_program(stage, "mpi_check.c", "open_mpi_check", compiler="mpicc.openmpi")
    launcher = cluster.open_mpi("mpirun.openmpi", RANKS,
                                OPEN_MPI[library] | {"btl": "self"} | (mca or {}))
    run(cluster, launcher, stage.roi, "run", *settings, program, *arguments,
        env={"UCX_TLS": "rc_v,ud_v,self"}, meanwhile=meanwhile)


@pytest.mark.parametrize("library", OPEN_MPI)
def test_open_mpi(cluster, stage, need, library):
    run_open_mpi(cluster, stage, need, library)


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
}


@pytest.mark.parametrize("library", MPICH)
def test_the_newest_mpich(cluster, stage, conda, library):
    prefix = conda("mpich", "ucx")
    program = compile_program(stage, "mpi_check.c", "mpich_check", *linking_with(prefix))
    run(cluster, cluster.mpich(prefix / "bin/mpiexec", RANKS), stage.roi, "run", program,
        env=MPICH[library])
