"""MPI jobs on four hosts, with one more for the launcher and a stand-in for ssh between them."""

import shlex
from collections.abc import Mapping
from pathlib import Path

from hosts import NOBODY, Host, Network, Process, Word, as_user

HOSTS = 4


def linking_with(prefix: Path) -> list[str]:
    """The compiler's flags for an MPI from conda-forge."""
    return [f"-I{prefix}/include", f"-L{prefix}/lib", f"-Wl,-rpath,{prefix}/lib", "-lmpi"]


def login(host: Host, user: int | None) -> str:
    """With an IPC namespace of its own, UCX does not take another host for this one."""
    name = "host" + host.address.split(".")[-1]
    return shlex.join([
        "nsenter", f"--target={host.pid}", "--net", "unshare", "--uts", "--ipc",
        "sh", "-c", f'hostname {name} && exec "$@"', "-", *as_user(user),
        "env", f"HOME={host.directory}", f"TMPDIR={host.directory}", "sh", "-c"])


class Cluster:
    def __init__(self, network: Network, user: int | None = NOBODY) -> None:
        self.hosts = [network.add_host() for _ in range(HOSTS)]
        self.head = network.add_host()
        self.shell = self.head.directory / "remote-shell"
        cases = "".join(f'{host.address}) shift; exec {login(host, user)} "$*";;\n'
                        for host in self.hosts)
        self.shell.write_text(f"#!/bin/sh\ncase $1 in\n{cases}esac\nexit 255\n")
        self.shell.chmod(0o755)

    def _slots(self, ranks: int) -> str:
        return ",".join(f"{host.address}:{ranks // HOSTS}" for host in self.hosts)

    def open_mpi(self, mpirun: Word, ranks: int, mca: Mapping[str, str] | None = None) -> list[Word]:
        """The hosts share their cores, which Open MPI cannot know, so its ranks are told to yield."""
        options = {"mpi_yield_when_idle": "1", "plm_rsh_agent": str(self.shell),
                   "plm_rsh_no_tree_spawn": "1", **(mca or {})}
        return [mpirun, "--allow-run-as-root", "--host", self._slots(ranks), "-n", ranks,
                "--leave-session-attached", "--bind-to", "none",
                *(word for name, value in options.items() for word in ("--mca", name, value))]

    def mpich(self, mpiexec: Word, ranks: int) -> list[Word]:
        return [mpiexec, "-launcher", "rsh", "-launcher-exec", self.shell, "-localhost",
                self.head.address, "-hosts", self._slots(ranks), "-n", ranks]

    def start(self, launcher: list[Word], *program: Word, env: Mapping[str, str]) -> Process:
        """`env` is for the launcher and every rank."""
        settings = [f"{name}={value}" for name, value in env.items()]
        job = Process([*launcher, *as_user(None), "env", *settings, *program],
                      [*self.head.enter, *as_user(None)], {"TMPDIR": str(self.head.directory), **env},
                      Path("/"))
        self.head.processes.append(job)
        return job
