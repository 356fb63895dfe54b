"""Hosts made of network namespaces, and the processes that run on them.

The namespaces have no names and no route to the outside. Each is held by a process that ends with
this one, so any number of runs can go at once and a crash leaves nothing behind.
"""

from __future__ import annotations

import contextlib
import functools
import os
import re
import select
import shlex
import shutil
import signal
import subprocess
import tempfile
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import Path

TIMEOUT = 60.0
NOBODY = 65534
IS_ROOT = os.geteuid() == 0
SEARCH_PATH = os.environ.get("PATH", "/usr/bin:/bin") + ":/usr/sbin:/sbin"
TCP_LISTEN = "0A"

Word = str | int | Path


class ProcessError(AssertionError):
    """A process did not do what was expected. The message holds its output."""


def environment(extra: Mapping[str, str] | None = None) -> dict[str, str]:
    """This process's environment without its roi settings."""
    kept = {name: value for name, value in os.environ.items() if not name.startswith("ROI_")}
    return kept | {"PATH": SEARCH_PATH, "LC_ALL": "C"} | dict(extra or {})


def has_ended(pidfd: int, within: float) -> bool:
    poller = select.poll()
    poller.register(pidfd, select.POLLIN)
    return bool(poller.poll(within * 1000))


class Process:
    """A running program, with its standard output and error captured together."""

    def __init__(self, command: Sequence[Word], launcher: Sequence[Word] = (),
                 env: Mapping[str, str] | None = None, cwd: Path | None = None) -> None:
        self.name = shlex.join(map(str, command))
        self._log = tempfile.TemporaryFile("ab+")
        self._popen = subprocess.Popen(
            [str(word) for word in (*launcher, *command)], env=environment(env), cwd=cwd,
            stdin=subprocess.DEVNULL, stdout=self._log, stderr=self._log, start_new_session=True)
        self.pid = self._popen.pid
        self._exited = os.pidfd_open(self.pid)

    @property
    def output(self) -> str:
        fd = self._log.fileno()
        return os.pread(fd, os.fstat(fd).st_size, 0).decode(errors="replace")

    @property
    def cpu_seconds(self) -> float:
        """What all its threads have used, even once it has ended."""
        return time.clock_gettime(~self.pid << 3 | 2)  # clock_getcpuclockid(), which Python lacks

    def has_ended(self, within: float = 0) -> bool:
        return has_ended(self._exited, within)

    def error(self, what: str) -> ProcessError:
        return ProcessError(f"`{self.name}` {what}. It printed:\n{self.output[-4000:]}")

    def wait(self, timeout: float = TIMEOUT) -> int:
        """Its exit status, or minus the signal that ended it."""
        if not self.has_ended(timeout):
            raise self.error(f"is still running after {timeout:g} s")
        # Left unreaped until close(), so that its id cannot pass to another process.
        end = os.waitid(os.P_PID, self.pid, os.WEXITED | os.WNOWAIT)
        assert end
        return end.si_status if end.si_code == os.CLD_EXITED else -end.si_status

    def finish(self, timeout: float = TIMEOUT) -> str:
        """Waits for it to succeed and returns its output."""
        if status := self.wait(timeout):
            raise self.error(f"ended with status {status}")
        return self.output

    def wait_until(self, condition: Callable[[], bool], what: str, timeout: float = TIMEOUT) -> None:
        deadline = time.monotonic() + timeout
        while not condition():
            if self.has_ended(within=0.005) and not condition():
                raise self.error(f"ended with status {self.wait()} and did not {what}")
            if time.monotonic() > deadline:
                raise self.error(f"did not {what} within {timeout:g} s")

    def wait_for_output(self, text: str, timeout: float = TIMEOUT) -> None:
        self.wait_until(lambda: text in self.output, f"print {text!r}", timeout)

    def signal(self, number: int) -> None:
        os.kill(self.pid, number)

    def stop(self) -> None:
        """Returns once every thread has stopped, which may be well after the signal is sent."""
        self.signal(signal.SIGSTOP)
        os.waitid(os.P_PID, self.pid, os.WSTOPPED | os.WEXITED | os.WNOWAIT)

    def close(self) -> None:
        """Kills it and its process group."""
        if self._log.closed:
            return
        with contextlib.suppress(ProcessLookupError):
            os.killpg(self.pid, signal.SIGKILL)
        self._popen.wait()
        os.close(self._exited)
        self._log.close()


class Namespace:
    """A network namespace. Without root it belongs to a user namespace, which `sibling` shares."""

    def __init__(self, sibling: Namespace | None = None) -> None:
        if sibling:
            create = [*sibling.enter, "unshare", "--net"]
        else:
            create = ["unshare", "--net"] + ([] if IS_ROOT else ["--map-root-user"])
        self._holder = subprocess.Popen(
            [*create, "sh", "-c", "echo; read _"], env=environment(), stdin=subprocess.PIPE,
            stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True)
        assert self._holder.stdout
        if (answer := self._holder.stdout.readline()) != "\n":
            self.close()
            raise OSError(answer.strip())
        self.pid = self._holder.pid
        self.enter: list[str] = ["nsenter", f"--target={self.pid}", "--net"]
        if not IS_ROOT:
            self.enter += ["--user", "--preserve-credentials"]

    def admin(self, *command: Word, stdin: str = "") -> str:
        """Runs a command with the privilege to change this namespace, and returns its output."""
        done = subprocess.run([*self.enter, *map(str, command)], input=stdin, env=environment(),
                              capture_output=True, text=True, timeout=TIMEOUT)
        if done.returncode:
            raise OSError(f"{shlex.join(map(str, command))}: {done.stderr.strip()}")
        return done.stdout

    def ip(self, *lines: str) -> str:
        return self.admin("ip", "-batch", "-", stdin="\n".join(lines) + "\n")

    def end_strays(self) -> None:
        """Kills what is left inside, such as an MPI's daemon, which has a process group of its own."""
        own = os.readlink(f"/proc/{self.pid}/ns/net")
        for entry in Path("/proc").glob("[0-9]*"):
            with contextlib.suppress(OSError), open(os.pidfd_open(int(entry.name))) as process:
                if int(entry.name) != self.pid and os.readlink(entry / "ns/net") == own:
                    signal.pidfd_send_signal(process.fileno(), signal.SIGKILL)
                    has_ended(process.fileno(), TIMEOUT)

    def close(self) -> None:
        self._holder.communicate()


def as_user(user: int | None) -> list[str]:
    """A launcher that drops every privilege, unless `user` is None. Its program dies with us."""
    command = ["setpriv", "--pdeathsig=KILL"]
    if user is None:
        return command
    command += ["--inh-caps=-all", "--bounding-set=-all"]
    if IS_ROOT:
        return [*command, f"--reuid={user}", f"--regid={user}", "--clear-groups"]
    return [*command, "--securebits=+noroot"]


class Machine:
    """Somewhere to run programs: by default, in our own network namespace."""

    def __init__(self, roi: Path, namespace: Namespace | None = None) -> None:
        self.env: dict[str, str] = {}
        self.user: int | None = NOBODY
        self.processes: list[Process] = []
        self.directory = Path(tempfile.mkdtemp(prefix="roi-host-"))
        self.directory.chmod(0o1777 if IS_ROOT else 0o700)
        self._roi = roi
        self._enter = namespace.enter if namespace else []
        self._tables = Path(f"/proc/{namespace.pid if namespace else 'self'}/net")

    def start(self, *command: Word, roi: bool = True, env: Mapping[str, str] | None = None,
              user: int | None = None) -> Process:
        """Starts an unprivileged program. Under `roi run`, settings may come before its name."""
        launcher: list[Word] = [*self._enter, *as_user(self.user if user is None else user)]
        if roi:
            launcher += [self._roi, "run"]
        variables = {"HOME": str(self.directory)} | self.env | dict(env or {})
        self.processes.append(Process(command, launcher, variables, self.directory))
        return self.processes[-1]

    def run(self, *command: Word, roi: bool = True, env: Mapping[str, str] | None = None,
            timeout: float = TIMEOUT) -> str:
        """Runs a program that must succeed, and returns its output."""
        return self.start(*command, roi=roi, env=env).finish(timeout)

    def serve(self, *command: Word, port: int, roi: bool = True,
              env: Mapping[str, str] | None = None) -> Process:
        """Starts a program and waits until it listens on a TCP or rdma_cm port."""
        server = self.start(*command, roi=roi, env=env)
        server.wait_until(lambda: port in self.listening_ports() | self.sctp_ports(),
                          f"listen on port {port}")
        return server

    def sctp_ports(self) -> set[int]:
        """Those bound in the kernel's SCTP, or in UDP for usrsctp."""
        def rows(pattern: str) -> list[list[str]]:
            tables = [table for table in self._tables.glob(pattern) if "lite" not in table.name]
            return [line.split() for table in tables for line in table.read_text().splitlines()[1:]]
        return ({int(row[1].split(":")[1], 16) for row in rows("udp*")}
                | {int(row[5]) for row in rows("sctp/eps")})

    def listening_ports(self) -> set[int]:
        tables = self._tables.glob("tcp*")
        rows = [line.split() for table in tables for line in table.read_text().splitlines()[1:]]
        return {int(row[1].split(":")[1], 16) for row in rows if row[3] == TCP_LISTEN}

    def end_processes(self) -> None:
        while self.processes:
            self.processes.pop().close()

    def close(self) -> None:
        self.end_processes()
        shutil.rmtree(self.directory)


class Host(Machine, Namespace):
    """A namespace with loopback up, and an IPv4 and an IPv6 address for its eth0."""

    def __init__(self, number: int, roi: Path, sibling: Namespace | None = None) -> None:
        Namespace.__init__(self, sibling)
        Machine.__init__(self, roi, self)
        self.address = f"192.0.2.{number}"
        self.address6 = f"2001:db8::{number}"
        self.ip("link set lo up")

    def raise_interface(self) -> None:
        self.ip(f"address add {self.address}/24 dev eth0",
                f"address add {self.address6}/64 dev eth0 nodad",
                "link set eth0 addrgenmode none", "link set eth0 up")

    def close(self) -> None:
        self.end_processes()
        self.end_strays()
        Machine.close(self)
        Namespace.close(self)


class Network:
    """Hosts on one bridge."""

    def __init__(self, roi: Path) -> None:
        self.hosts: list[Host] = []
        self.switch = Namespace()
        self._roi = roi
        try:
            self.switch.ip("link add name switch up type bridge mcast_snooping 0")
        except OSError:
            self.close()
            raise

    def add_host(self, mtu: int = 1500) -> Host:
        number = len(self.hosts) + 1
        host = Host(number, self._roi, self.switch)
        self.hosts.append(host)
        self.switch.ip(f"link add name port{number} mtu {mtu} master switch up type veth "
                       f"peer name eth0 mtu {mtu} netns {host.pid}")
        host.raise_interface()
        wait_for_carrier(host, "eth0")
        wait_for_carrier(self.switch, f"port{number}")
        return host

    def add_cabled_hosts(self, mtu: int = 1500) -> tuple[Host, Host]:
        """Two hosts on the ends of one veth pair, and not on the bridge."""
        ends = [Host(len(self.hosts) + number, self._roi, self.switch) for number in (1, 2)]
        self.hosts += ends
        ends[0].ip(f"link add name eth0 mtu {mtu} type veth "
                   f"peer name eth0 mtu {mtu} netns {ends[1].pid}")
        for host in ends:
            host.raise_interface()
        for host in ends:
            wait_for_carrier(host, "eth0")
        return ends[0], ends[1]

    def close(self) -> None:
        for namespace in (*self.hosts, self.switch):
            namespace.close()


def wait_for_carrier(namespace: Namespace, interface: str) -> None:
    deadline = time.monotonic() + TIMEOUT
    while "state UP" not in namespace.ip(f"link show dev {interface}"):
        if time.monotonic() > deadline:
            raise TimeoutError(f"{interface} did not come up")


CUTS = ("reset", "black-hole", "link-down")
SUBNETS = ("192.0.2.", "198.51.100.")


def rail_of(address: str) -> int:
    return int(SUBNETS[1] in address)


def number_of(host: Host) -> str:
    return host.address.removeprefix(SUBNETS[0])


def address_on(host: Host, rail: int) -> str:
    return SUBNETS[rail] + number_of(host)


class Rails:
    """Rail 0 is the network's own bridge and each host's eth0. Rail 1 is another, and eth1."""

    def __init__(self, network: Network) -> None:
        self.network = network
        network.switch.ip("link add name switch1 up type bridge mcast_snooping 0")

    def add_host(self) -> Host:
        return self.join(self.network.add_host())

    def join(self, host: Host) -> Host:
        port = f"spare{number_of(host)}"
        self.network.switch.ip(f"link add name {port} master switch1 up type veth "
                               f"peer name eth1 netns {host.pid}")
        host.ip(f"address del {host.address6}/64 dev eth0", "link set eth1 addrgenmode none",
                f"address add {address_on(host, 1)}/24 dev eth1", "link set eth1 up")
        wait_for_carrier(host, "eth1")
        wait_for_carrier(self.network.switch, port)
        return host

    @contextlib.contextmanager
    def cut(self, how: str, host: Host, rail: int) -> Iterator[None]:
        """Cuts a host off a rail for the time being. A reset leaves the rail working."""
        switch = self.network.switch
        port = ("port", "spare")[rail] + number_of(host)
        if how == "reset":
            host.admin("ss", "--kill", "--tcp", "state", "established", "src", address_on(host, rail))
            yield
        elif how == "black-hole":
            switch.ip(f"link set {port} nomaster")
            yield
            switch.ip(f"link set {port} master {('switch', 'switch1')[rail]}")
        else:
            host.ip(f"link set eth{rail} down")
            yield
            host.ip(f"link set eth{rail} up")
            wait_for_carrier(host, f"eth{rail}")
            wait_for_carrier(switch, port)


def enable_mptcp(host: Host) -> None:
    """Each namespace has its own setting, and some kernels start it at 0."""
    host.admin("sh", "-c", "echo 1 >/proc/sys/net/mptcp/enabled")


def allow_multipath(host: Host) -> None:
    """The set-up that docs/failover.md gives, for the end that listens or that dials."""
    enable_mptcp(host)
    host.admin("ip", "mptcp", "limits", "set", "subflows", 4, "add_addr_accepted", 4)
    host.admin("ip", "mptcp", "endpoint", "add", address_on(host, 1), "dev", "eth1", "signal")


def shape(host: Host, rate: str) -> None:
    for interface in "eth0", "eth1":
        host.admin("tc", "qdisc", "add", "dev", interface, "root", "tbf", "rate", rate,
                   "burst", "512k", "latency", "10ms")


def cap_flows(host: Host, rate: str, classes: int = 1024) -> None:
    """Caps each TCP flow that leaves eth0, as clouds do. Two flows may now and then share a cap."""
    host.admin("tc", "-batch", "-", stdin="qdisc replace dev eth0 root handle 1: htb\n" + "".join(
        f"class add dev eth0 parent 1: classid 1:{number + 1:x} htb rate {rate} burst 256k cburst 256k "
        "quantum 65536\n" for number in range(classes)))
    host.admin("nft", "-f", "-", stdin=f"""table inet cap_flows {{
        chain out {{
            type filter hook postrouting priority 0
            oifname eth0 meta priority set jhash tcp sport . tcp dport mod {classes} offset 0x10001
        }}
    }}\n""")


def unshape(host: Host) -> None:
    for interface in "eth0", "eth1":
        host.admin("tc", "qdisc", "del", "dev", interface, "root")


@functools.cache
def why_no_network() -> str | None:
    """The reason why this user cannot make hosts, if there is one."""
    try:
        with contextlib.closing(Network(Path())) as network:
            network.add_host().run("true", roi=False)
    except (OSError, ProcessError) as error:
        return f"network namespaces need root or user namespaces, with iproute2: {error}"
    return None


class Stage:
    """A copy of the build that every user can read, wherever the checkout is."""

    def __init__(self, build: Path) -> None:
        self.build = build.resolve()
        self.directory = Path(tempfile.mkdtemp(prefix="roi-stage-")).resolve()
        self.directory.chmod(0o755)
        for library in (*self.build.glob("lib/**/*.so*"), *self.build.glob("lib/roi/*.supp")):
            self.add(library)
        self.roi = self._with_sanitizer(self.add("bin/roi"))

    def _with_sanitizer(self, roi: Path) -> Path:
        """A stock program must load AddressSanitizer first, if roi was built with it."""
        libraries = subprocess.run(["ldd", roi], capture_output=True, text=True).stdout
        if not (runtime := re.search(r"libasan\S* => (\S+)", libraries)):
            return roi
        wrapper = roi.with_name("sanitized-roi")
        wrapper.write_text(f'#!/bin/sh\nLD_PRELOAD={runtime[1]} ASAN_OPTIONS=detect_leaks=0 '
                           f'exec {shlex.quote(str(roi))} "$@"\n')
        wrapper.chmod(0o755)
        return wrapper

    def add(self, path: str | Path) -> Path:
        """Copies a file, given by absolute path or within the build. Returns the copy's path."""
        source = self.build / path
        inside = source.is_relative_to(self.build)
        relative = source.relative_to(self.build) if inside else Path("files", source.name)
        copy = self.directory / relative
        if not copy.exists():
            copy.parent.mkdir(parents=True, exist_ok=True)
            shutil.copyfile(source, copy)
            for part in (relative, *relative.parents):
                (self.directory / part).chmod(0o755)
        return copy

    def close(self) -> None:
        shutil.rmtree(self.directory)
