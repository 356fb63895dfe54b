"""MPI jobs of eight ranks on four hosts. The ranks of one host meet over the shm link."""

import re
import shlex
from contextlib import contextmanager, nullcontext

import pytest

from hosts import NOBODY, Process, Rails, as_user
from stacks import COUNTING, bytes_moved, compile_program

HOSTS, RANKS = 4, 8
# Each rank sends its largest message, of 1 MiB, to every rank on another host.
LEAST_BYTES = (RANKS - RANKS // HOSTS) << 20


class Cluster:
    """Hosts for the ranks, one more for the launcher, and a stand-in for ssh between them."""

    def __init__(self, network):
        self.hosts = [network.add_host() for _ in range(HOSTS)]
        self.head = network.add_host()
        self.slots = ",".join(f"{host.address}:{RANKS // HOSTS}" for host in self.hosts)
        self.shell = self.head.directory / "remote-shell"
        cases = "".join(f'{host.address}) shift; exec {self.login(host)} "$*";;\n'
                        for host in self.hosts)
        self.shell.write_text(f"#!/bin/sh\ncase $1 in\n{cases}esac\nexit 255\n")
        self.shell.chmod(0o755)

    @staticmethod
    def login(host):
        name = "host" + host.address.split(".")[-1]
        return shlex.join([
            "nsenter", f"--target={host.pid}", "--net", "unshare", "--uts",
            "sh", "-c", f'hostname {name} && exec "$@"', "-", *as_user(NOBODY),
            "env", f"HOME={host.directory}", f"TMPDIR={host.directory}", "sh", "-c"])

    def run(self, *command, env, meanwhile=None):
        env = env | {"TMPDIR": str(self.head.directory)}
        job = Process(command, [*self.head.enter, *as_user(None)], env, "/")
        self.head.processes.append(job)
        with meanwhile(job) if meanwhile else nullcontext():
            output = job.finish(timeout=120)
        assert len(set(re.findall(rf"rank (\d+) of {RANKS} passed", output))) == RANKS
        assert len([moved for moved in bytes_moved(output) if moved >= LEAST_BYTES]) == RANKS
        return output


@pytest.fixture
def cluster(network):
    return Cluster(network)


OPEN_MPI = {
    "ucx": {"pml": "ucx", "osc": "ucx", "pml_ucx_tls": "any", "pml_ucx_devices": "any"},
    "libfabric": {"pml": "cm", "mtl": "ofi", "mtl_ofi_provider_include": "verbs;ofi_rxm",
                  "osc": "pt2pt"},
}


def run_open_mpi(cluster, stage, need, library, *settings, mca=None, arguments=(), meanwhile=None):
    need("mpicc.openmpi", "mpirun.openmpi")
    program = compile_program(stage, "mpi_check.c", "open_mpi_check", compiler="mpicc.openmpi")
    options = OPEN_MPI[library] | {"btl": "self", "mpi_yield_when_idle": "1",
                                   "plm_rsh_agent": cluster.shell, "plm_rsh_no_tree_spawn": "1"}
    options |= mca or {}
    return cluster.run(
        "mpirun.openmpi", "--allow-run-as-root", "--host", cluster.slots, "-n", RANKS,
        "--leave-session-attached", "--bind-to", "none", "-x", "UCX_TLS", "-x", "ROI_LOG",
        *(word for name, value in options.items() for word in ("--mca", name, value)),
        *as_user(None), stage.roi, "run", *settings, program, *arguments,
        env=COUNTING | {"UCX_TLS": "rc_v,ud_v,self"}, meanwhile=meanwhile)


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
    program = compile_program(stage, "mpi_check.c", "mpich_check", f"-I{prefix}/include",
                              f"-L{prefix}/lib", f"-Wl,-rpath,{prefix}/lib", "-lmpi")
    cluster.run(prefix / "bin/mpiexec", "-launcher", "rsh", "-launcher-exec", cluster.shell,
                "-localhost", cluster.head.address, "-hosts", cluster.slots, "-n", RANKS,
                *as_user(None), stage.roi, "run", program,
                env=COUNTING | MPICH[library])
