"""Fabric managers and etcd on test hosts."""

import json
import re
import signal

PORT = 7470
NO_GRACE = "[fabric]\nversion = 1\ngrace-ms = 0\n"
ETCD_CLIENTS, ETCD_PEERS = 2379, 2380

# Policies are stored, in files and in etcd, so every later release must read this one in the same way.
VERSION_1 = """\
# The first format.
[fabric]
version = 1
dscp = 48
timeout-ms = 2000
grace-ms = 0

[partition storage]
key = 0x001a
full = 198.51.100.1, identity:filer one
limited = 198.51.100.128/25   ; the guests
limited = 2001:db8:1::/48

[partition default]
key = 0x7fff
full = 198.51.100.1 203.0.113.0/24

[nodes everyone]
match = all
reregister = no

[nodes guests]
match = 198.51.100.128/25
manager = no
reregister = yes
"""


class Manager:
    """`roi manager`, listening by the time that this returns. Without a policy it has no file."""

    def __init__(self, host, stage, policy=NO_GRACE, listen="127.0.0.1", etcd=None):
        self.host, self.address = host, listen
        self.file = host.directory / f"policy-{listen}.ini"
        self._roi = stage.roi
        self._options = ["--listen", listen, *(["--etcd", etcd] if etcd else [])]
        if policy is not None:
            self.write(policy)
            self._options += ["--policy", self.file]
        self.start()

    def start(self):
        self.process = self.host.start(self._roi, "manager", *self._options, roi=False)
        self.process.wait_for_output("listening on")

    def kill(self):
        self.process.signal(signal.SIGKILL)
        self.process.wait()

    def write(self, policy):
        draft = self.file.with_suffix(".new")
        draft.write_bytes(policy if isinstance(policy, bytes) else policy.encode())
        draft.chmod(0o644)
        draft.rename(self.file)

    def reload(self, policy, hang_up=True):
        """Changes the file, and returns the line in which the manager takes or refuses it."""
        seen = len(self.process.output)

        def verdict():
            return re.search(r"^(policy loaded|.*policy stays).*\n", self.process.output[seen:], re.M)

        self.write(policy)
        if hang_up:
            self.process.signal(signal.SIGHUP)
        self.process.wait_until(verdict, "read the policy")
        return verdict()[0]

    @property
    def role(self):
        """What it last said that it is."""
        return ["", *re.findall(r"^(?:master|standby.*)$", self.process.output, re.M)][-1]

    def wait_for_role(self, role):
        self.process.wait_until(lambda: self.role.startswith(role), f"become {role}")

    def list(self, subject):
        return json.loads(self.host.run(self._roi, "fabric", subject, "--manager", self.address,
                                        "--json", roi=False))


class Etcd:
    """A cluster with one member on each host."""

    program = "etcd"

    def __init__(self, hosts):
        peers = ",".join(f"{host.address}=http://{host.address}:{ETCD_PEERS}" for host in hosts)
        self.urls = [f"http://{host.address}:{ETCD_CLIENTS}" for host in hosts]
        self.members = [
            host.start(self.program, "--name", host.address, "--initial-cluster", peers,
                       "--listen-peer-urls", f"http://{host.address}:{ETCD_PEERS}",
                       "--initial-advertise-peer-urls", f"http://{host.address}:{ETCD_PEERS}",
                       "--listen-client-urls", url, "--advertise-client-urls", url,
                       "--unsafe-no-fsync", roi=False, env={"ETCD_UNSUPPORTED_ARCH": "arm64"})
            for host, url in zip(hosts, self.urls)]
        for member in self.members:
            member.wait_for_output("ready to serve client requests")

    def urls_from(self, first):
        return ",".join(self.urls[first:] + self.urls[:first])
