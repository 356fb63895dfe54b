"""The sctp link on the guest's kernel: with itself, with usrsctp on the host, and under IPsec."""

import itertools
import re
import subprocess
from contextlib import closing
from dataclasses import dataclass, replace
from pathlib import Path

import pytest

from guest import HOST, SIW, Machines, ports
from target import Done, Op, connect, exchange, noise

TESTS = Path(__file__).parents[1]
TOPICS = ("atomics bursts completion_queues connecting errors limits not_ready ordering processes "
          "regions shared_queues states transfer unreliable windows random").split()
# As in tests/verbs/CMakeLists.txt.
SHORT_WAITS = {"processes": ["--peer-timeout-ms", 1000]}
NOT_OVER_SCTP = {"bursts": ["!posts_travel_together"]}
# usrsctp stops with its process, which then looks like a dead host.
WITHOUT_STOPS = {"processes": ["!stopped_peer_is_not_dead"]}
LOOPBACK = {"ipv4": "127.0.0.1", "ipv6": "::1"}

# The kernel has one UDP port for all SCTP, where usrsctp gives each listener its own. The suite has
# several listeners, so these rules translate, for the stack that listens.
SUITE_PORTS = "7000-7099"
PORT_MAPPING = {
    "kernel": f"""table inet ports {{ chain out {{ type nat hook output priority -100;
        udp dport {SUITE_PORTS} dnat to :9899; }}; }}""",
    "usrsctp": """table inet ports { chain out { type filter hook output priority -300;
        udp sport 9899 udp dport 9899 udp dport set @th,80,16; }; }""",
}


def cases(*values, usual):
    """Every combination of the values. Those that are not usual are left to --thorough."""
    return [pytest.param(*case, marks=() if case in usual else pytest.mark.thorough)
            for case in itertools.product(*values)]


@dataclass(frozen=True)
class Site:
    """A network namespace of the guest, or else the host, and the SCTP that roi uses there."""

    ipv4: str
    ipv6: str
    namespace: str | None
    stack: str = "kernel"

    @property
    def enter(self):
        return ["nsenter", f"--net=/run/netns/{self.namespace}"]

    @property
    def settings(self):
        return ["--link", "sctp", "--sctp-stack", self.stack, "--log", "info"]

    def admin(self, machines, script):
        return machines.in_guest(*self.enter, "bash", "-ec", script).finish()

    def start(self, machines, *command, port=None):
        """With a port, it waits until the program listens there."""
        command = [*self.settings, *command]
        if not self.namespace:
            return machines.serve_on_host(*command, port=port) if port else machines.on_host(*command)
        command = [machines.stage.roi, "run", *command]
        if port:
            return machines.serve_in_guest(*command, port=port, through=self.enter,
                                           in_udp=self.stack == "usrsctp")
        return machines.in_guest(*command, through=self.enter)

    def target(self, machines, **more):
        """It is left to choose its SCTP."""
        settings = {"link": "sctp", **more}
        if not self.namespace:
            return machines.target_on_host(sctp_stack=self.stack, **settings)
        variables = [f"ROI_{name.upper()}={value}" for name, value in settings.items()]
        return machines.target_in_guest("roi0", *variables, *self.enter, drivers="")


def cabled_sites(name, stack="kernel"):
    return [Site(f"192.0.2.{end}", f"2001:db8::{end}", f"{name}{end}", stack) for end in (1, 2)]


KERNEL, USRSCTP = Site(SIW, "2001:db8:1::2", "root"), Site(HOST, "2001:db8:1::1", None, "usrsctp")
# The client's site and the server's.
PATHS = {
    "kernel": cabled_sites("plain"),
    "kernel-to-usrsctp": [KERNEL, USRSCTP],
    "usrsctp-to-kernel": [USRSCTP, KERNEL],
    "ipsec": cabled_sites("ipsec"),
    "ipsec-usrsctp": cabled_sites("tunnel", "usrsctp"),
}


def cable(sites, interface, subnet, subnet6=None):
    """The commands that join two namespaces."""
    near, far = (site.namespace for site in sites)
    script = f"ip -n {near} link add {interface} type veth peer name {interface} netns {far}\n"
    for end, site in enumerate(sites, 1):
        script += f"""ip -n {site.namespace} -batch - <<END
            link set lo up
            link set {interface} addrgenmode none
            address add {subnet}{end}/24 dev {interface}
            {f'address add {subnet6}{end}/64 dev {interface} nodad' if subnet6 else ''}
            link set {interface} up\nEND\n"""
    return script


def documented(page, command):
    """The lines that a page of the manual gives for a command."""
    lines = re.findall(f"^{command} .*\n", (TESTS.parent / "docs" / page).read_text(), re.MULTILINE)
    assert lines
    return "".join(lines)


def protect(machines, sites):
    for here, there in sites, sites[::-1]:
        commands = documented("security.md", "ip xfrm")
        if here.stack == "usrsctp":
            commands = commands.replace("proto sctp", "proto udp")
        keys = [f"0x{site.ipv4[-1] * 40}" for site in (here, there)]
        here.admin(machines, f"""out_key={keys[0]} in_key={keys[1]}
            here={here.ipv4} there={there.ipv4}\n{commands}
            here={here.ipv6} there={there.ipv6}\n{commands}""")


def protected_bytes(machines, site):
    states = site.admin(machines, "ip -s xfrm state")
    return sum(map(int, re.findall(r"lifetime current:\s+(\d+)\(bytes\)", states)))


@pytest.fixture(scope="module")
def prepared(booted, stage):
    """The namespaces that exist. Each is made when a test first needs it."""
    with closing(Machines(booted, stage)) as machines:
        machines.in_guest("bash", "-ec", f"""modprobe sctp; ip netns attach root 1
            ip address add {KERNEL.ipv6}/64 dev eth0 nodad""").finish()
        subprocess.run([*machines.enter, "ip", "address", "add", f"{USRSCTP.ipv6}/64", "dev", "tap0",
                        "nodad"], check=True)
    return {KERNEL.namespace, USRSCTP.namespace}


@pytest.fixture
def port():
    return next(ports)


@pytest.fixture
def sites(machines, prepared, path, port):
    """After the test, it checks that IPsec, if any, has carried the data."""
    sites = PATHS[path]
    names = [site.namespace for site in sites]
    if not prepared.issuperset(names):
        machines.in_guest("bash", "-ec", "".join(f"ip netns add {name}\n" for name in names)
                          + cable(sites, "eth0", "192.0.2.", "2001:db8::")).finish()
        if "ipsec" in path:
            protect(machines, sites)
        prepared.update(names)
    if KERNEL in sites:
        KERNEL.admin(machines, documented("links.md", "sysctl").replace("7174", str(port)))
    before = protected_bytes(machines, sites[0]) if "ipsec" in path else None
    yield sites
    assert before is None or protected_bytes(machines, sites[0]) - before > 20000


def check_stack(site, output):
    assert {"kernel": "uses the kernel's SCTP", "usrsctp": "uses usrsctp"}[site.stack] in output
    assert "in standard iWARP" not in output


@pytest.mark.parametrize("path, family", cases(PATHS, ["ipv4", "ipv6"], usual=[
    ("kernel", "ipv4"), ("usrsctp-to-kernel", "ipv6"), ("ipsec", "ipv6")]))
def test_rping(machines, sites, port, family):
    rping = ["rping", "-C", 5, "-S", 9000, "-V", "-v", "-p", port, "-a", getattr(sites[1], family)]
    server = sites[1].start(machines, *rping, "-s", port=port)
    client = sites[0].start(machines, *rping, "-c")
    for site, process in zip(sites, (client, server)):
        assert process.finish().count("rdma-ping-") == 5
        check_stack(site, process.output)


@pytest.mark.parametrize("path, program, way", cases(
    PATHS, ["ib_send_bw", "ib_write_bw", "ib_read_bw"], ["ipv4", "ipv6", "rdma_cm"],
    usual=[("kernel", "ib_write_bw", "ipv4")]))
def test_perftest(machines, sites, port, program, way):
    def command(site):
        common = [program, "-F", "-n", 20, "-s", 100000, "-p", port]
        if way == "rdma_cm":
            return [*common, "-R"]
        gids = site.start(machines, "ibv_devinfo", "-v").finish()
        index = re.search(rf"GID\[ *(\d+)\]:\s+(::ffff:)?{getattr(site, way)},", gids)[1]
        # A kernel that speaks UDP does so on one port.
        return ["--port-range", f"{port}-{port}", *common, "-x", index]

    server = sites[1].start(machines, *command(sites[1]), port=port)
    client = sites[0].start(machines, *command(sites[0]), sites[1].ipv4)
    assert re.search(r"^ 100000 +20 ", client.finish(), re.MULTILINE)
    for site, process in zip(sites, (client, server)):
        check_stack(site, process.finish())


@pytest.mark.parametrize(["path"], cases(list(PATHS)[:-1], usual=[("kernel-to-usrsctp",)]))
def test_queue_pairs_that_share_an_association(machines, sites, port):
    client, server = (site.target(machines) for site in sites)
    address = sites[1].ipv4
    server.listen(address, port)
    for near, far in [connect(client, server, address, port) for _ in range(2)]:
        exchange(near, far, 9000)
        exchange(far, near, 9000)
        near.disconnect()
        assert far.wait_ended() == 0


@pytest.fixture
def cut_first_cable(machines, sites):
    """The sites have a second cable meanwhile."""
    machines.in_guest("bash", "-ec", cable(sites, "eth1", "203.0.113.")).finish()
    yield lambda: sites[1].admin(machines, "ip link set eth0 down")
    sites[1].admin(machines, f"""ip link del eth1; ip link set eth0 up
        ip address replace {sites[1].ipv6}/64 dev eth0 nodad""")


@pytest.mark.parametrize("path", ["kernel"])
def test_losing_one_of_two_addresses_loses_nothing(machines, sites, port, cut_first_cable):
    client, server = (site.target(machines, failover="on") for site in sites)
    near, far = connect(client, server, sites[1].ipv4, server.listen("0.0.0.0", port))
    source, inbox = client.buffer(noise(30000)), server.buffer(30000)
    for count in range(20):
        far.receive(inbox)
        near.post(Op.SEND, source)
        if count == 10:
            cut_first_cable()
    assert {near.poll().status for _ in range(20)} == {Done.OK}
    assert {far.poll().length for _ in range(20)} == {30000}
    assert far.is_idle()
    server.expect(inbox, noise(30000))
    exchange(far, near, 9000)


@pytest.mark.parametrize("path", ["kernel"])
def test_without_failover_nothing_goes_to_a_second_address(machines, sites, port, cut_first_cable):
    client, server = (site.target(machines, peer_timeout_ms=1000) for site in sites)
    ends = connect(client, server, sites[1].ipv4, server.listen("0.0.0.0", port))
    exchange(*ends, 9000)
    cut_first_cable()
    for end in ends:
        end.wait_ended()
        assert "stopped answering" in end.describe().cause
    assert not sites[0].admin(machines, "ip neighbour show dev eth1")


def run_suite(machines, topic, family, *settings, before, after, arguments=()):
    """It runs on the loopback of a new namespace, between two scripts."""
    script = f"""ip link set lo up\n{before}
        SUITE_ADDRESS={LOOPBACK[family]} "$@"\n{after}"""
    suite = machines.in_guest(
        "unshare", "--net", "--mount", "bash", "-ec", script, "-", machines.stage.roi, "run", *settings,
        *SHORT_WAITS.get(topic, []), machines.stage.add(f"tests/verbs-{topic}"), *arguments,
        *NOT_OVER_SCTP.get(topic, []), timeout=600)
    assert suite.wait(600) == 0, re.sub(".*: info: .*\n", "", suite.output)
    assert "over sctp" in suite.output and "[  PASSED  ]" in suite.output
    return suite.output


@pytest.mark.parametrize("topic, protection, family", cases(
    TOPICS, ["plain", "ipsec"], LOOPBACK,
    usual=[("unreliable", "plain", "ipv4"), ("windows", "ipsec", "ipv6")]))
def test_the_verbs_suite(machines, prepared, topic, protection, family):
    """Loopback needs one security association for each IP version."""
    script = ""
    if protection == "ipsec":
        script += "sysctl -qw net.ipv4.conf.lo.disable_xfrm=0 net.ipv4.conf.lo.disable_policy=0\n"
        commands = documented("security.md", "ip xfrm").split("\n", 1)[1]
        script += f"for here in 127.0.0.1 ::1; do there=$here in_key=0x{'5a' * 20}\n{commands}done"
    output = run_suite(machines, topic, family, *KERNEL.settings, before=script,
                       after="ip -s xfrm state")
    assert bool(re.search(r"lifetime current:\s+[1-9]", output)) == (protection == "ipsec")


@pytest.mark.parametrize("topic, listener, family", cases(
    TOPICS, ["kernel", "usrsctp"], LOOPBACK,
    usual=[("atomics", "kernel", "ipv4"), ("errors", "usrsctp", "ipv6")]))
def test_the_verbs_suite_between_the_stacks(machines, prepared, topic, listener, family):
    """The dialling end of each connection is on the other stack: see two_stacks.c."""
    module = machines.stage.add("lib/roi/libroi-link-sctp.so")
    script = f"""export TWO_STACKS=$(mktemp -d)
        cp {module} $TWO_STACKS/listener.so; cp {module} $TWO_STACKS/dialler.so
        mount --bind {machines.stage.add("tests/two-stacks.so")} {module}
        sysctl -qw net.sctp.udp_port=9899 net.sctp.encap_port=9899
        nft '{PORT_MAPPING[listener]}'"""
    settings = [*replace(KERNEL, stack=listener).settings, "--port-range", SUITE_PORTS]
    output = run_suite(machines, topic, family, *settings, before=script,
                       after="cat /proc/net/sctp/snmp", arguments=WITHOUT_STOPS.get(topic, []))
    assert "uses the kernel's SCTP" in output and "uses usrsctp" in output
    dialled, accepted = (int(re.search(rf"Sctp{role}Estabs\s+(\d+)", output)[1])
                         for role in ("Active", "Passive"))
    assert (dialled > 0, accepted > 0) == (listener != "kernel", listener == "kernel")


@pytest.mark.thorough
@pytest.mark.parametrize("program", ["cm-suite", "native_connections", "native_datagrams", "native_ddp",
                                     "native_zones"])
def test_the_other_suites(machines, prepared, program):
    script = 'ip link set lo up; exec "$@"'
    output = machines.in_guest("unshare", "--net", "bash", "-c", script, "-", machines.stage.roi, "run",
                               *KERNEL.settings, machines.stage.add(f"tests/{program}")).finish()
    assert "uses the kernel's SCTP" in output and "[  PASSED  ]" in output
