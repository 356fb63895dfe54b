"""librdmacm's own programs, rsocket, and what only separate hosts can show."""

import random
import re
import signal
import socket
import sysconfig
import time
from contextlib import closing
from pathlib import Path

import pytest

from hosts import Network
from sockets import Sockets
from stacks import COUNTING, bytes_moved, compile_program

EXAMPLES_PORT = 7471
UDADDY_PORT = RPING_PORT = 7174
RCOPY_PORT = 7427
DEBIAN_LIBRARIES = Path("/usr/lib", sysconfig.get_config_var("MULTIARCH") or "")

two_links = pytest.mark.links("tcp", "shm")


@two_links
@pytest.mark.parametrize("family", ["address", "address6"])
@pytest.mark.program
def test_udaddy(pair, need, family):
    need("udaddy")
    address = getattr(pair.server, family)
    server = pair.server.serve("udaddy", "-b", address, "-c", 2, port=UDADDY_PORT)
    for output in pair.client.run("udaddy", "-s", address, "-c", 2), server.finish():
        assert "data transfers complete" in output
        assert "return status 0" in output


@pytest.mark.parametrize("setting", ["tcp", "shm"])
def test_loopback_serves_though_it_has_no_gid(host, stage, setting):
    env = {"SUITE_EVERY_INTERFACE": "1", "ROI_LINK": setting}
    assert "[  PASSED  ] 2 test" in host.run(stage.add("tests/cm-suite"), "loopback_*", env=env)


@pytest.mark.parametrize("address", ["127.0.0.1", "::1"])
def test_udaddy_on_loopback(host, need, address):
    need("udaddy")
    server = host.serve("udaddy", "-b", address, "-c", 2, port=UDADDY_PORT)
    for output in host.run("udaddy", "-s", address, "-c", 2), server.finish():
        assert "data transfers complete" in output


def test_multicast_from_loopback_does_not_leave_the_host(host, need):
    need("mckey")
    sender = host.start("mckey", "-m", "239.1.2.3", "-b", "127.0.0.1", "-s")
    sender.wait_for_output("multicast on loopback needs")


@pytest.mark.program
def test_mckey(network, need):
    """Both families run at once, since mckey sleeps for three seconds before it sends."""
    need("mckey")
    sender, other = network.add_host(), network.add_host()
    groups = {"address": "239.1.2.3", "address6": "ff0e::1:2"}

    def start(host, *flags):
        return [host.start("stdbuf", "-oL", "mckey", "-m", group, "-b", getattr(host, family), *flags)
                for family, group in groups.items()]

    receivers = start(other) + start(sender)
    for receiver in receivers:
        receiver.wait_for_output("joined dgid")
    for program in start(sender, "-s") + receivers:
        assert "data transfers complete" in program.finish()


def test_lost_multicast_is_reported(host, need):
    """The receiver's socket holds 8 MiB at most."""
    need("mckey")
    receiver = host.start("stdbuf", "-oL", "mckey", "-m", "239.1.2.3", "-b", host.address)
    receiver.wait_for_output("joined dgid")
    with closing(Sockets(host)) as sockets, sockets.socket(kind=socket.SOCK_DGRAM) as sender:
        sender.bind((host.address, 0))
        sender.setsockopt(socket.IPPROTO_IP, socket.IP_MULTICAST_TTL, 0)
        receiver.stop()
        for _ in range(400):
            sender.sendto(bytes(60000), ("239.1.2.3", 14791))
    receiver.signal(signal.SIGCONT)
    receiver.wait_for_output("came faster than they were taken", timeout=10)


@two_links
@pytest.mark.parametrize("transport", ["r", "x"])
@pytest.mark.program
def test_rdma_xclient(pair, need, transport):
    """It sends inline without having asked for room, over RC or XRC, with ids that have no channel."""
    need("rdma_xclient")
    server = pair.server.serve("rdma_xserver", "-c", transport, port=EXAMPLES_PORT)
    client = pair.client.run("rdma_xclient", "-c", transport, "-s", pair.server.address)
    assert "end 0" in client and "end 0" in server.finish()


@two_links
@pytest.mark.program
def test_cmtime(pair, need):
    need("cmtime")
    pair.server.serve("cmtime", port=EXAMPLES_PORT)
    output = pair.client.run("cmtime", "-s", pair.server.address, "-c", 200)
    assert re.search(r"^disconnect\s*:", output, re.MULTILINE)
    assert not re.search("error|fail", output, re.IGNORECASE)


@two_links
# With `-T async` rstream takes a hang-up for an error even while data waits, and so races with itself.
@pytest.mark.parametrize("program, waiting", [
    ("rstream", "blocking"), ("rstream", "nonblocking"), ("riostream", "blocking"),
    ("riostream", "async")])
@pytest.mark.program
def test_rsocket_streams(pair, need, program, waiting):
    need(program)
    command = [program, "-T", "verify", "-T", waiting, "-S", 100_000, "-C", 4, "-I", 5]
    server = pair.server.serve(*command, port=EXAMPLES_PORT)
    for output in pair.client.run(*command, "-s", pair.server.address), server.finish():
        assert re.search(r"^custom\s+97k\s+4\s+5\s", output, re.MULTILINE)
        assert "fail" not in output


@two_links
@pytest.mark.program
def test_rcopy(pair, need):
    need("rcopy")
    content = random.Random(1).randbytes(3_000_000)
    (pair.client.directory / "original").write_bytes(content)
    (pair.client.directory / "original").chmod(0o644)
    pair.server.serve("rcopy", port=RCOPY_PORT)
    pair.client.run("rcopy", "original", f"{pair.server.address}:copy")
    assert (pair.server.directory / "copy").read_bytes() == content


@two_links
@pytest.mark.parametrize("origin", ["debian", "conda"])
@pytest.mark.program
def test_a_socket_program_under_librspreload(pair, stage, conda, origin):
    libraries = DEBIAN_LIBRARIES if origin == "debian" else conda("rdma-core") / "lib"
    env = COUNTING | {"LD_PRELOAD": str(libraries / "rsocket/librspreload.so")}
    program = compile_program(stage, "socket_echo.c", "socket_echo")
    server = pair.server.serve(program, 5001, port=5001, env=env)
    client_output = pair.client.run(program, 5001, pair.server.address, env=env)
    assert "4194304 bytes came back" in client_output
    for output in client_output, server.finish():
        assert max(bytes_moved(output)) >= 4194304


@two_links
@pytest.mark.parametrize("program, port", [("ucmatose", EXAMPLES_PORT), ("udaddy", UDADDY_PORT)])
def test_the_newest_librdmacm(pair, conda, program, port):
    path = conda("rdma-core") / "bin" / program
    server = pair.server.serve(path, port=port)
    for output in pair.client.run(path, "-s", pair.server.address), server.finish():
        assert "return status 0" in output


def test_unconnected_hosts_with_one_address_do_not_meet(host, stage, need):
    need("rping")
    host.serve("rping", "-s", "-a", host.address, port=RPING_PORT)
    with closing(Network(stage.roi)) as elsewhere:
        twin = elsewhere.add_host()
        assert twin.address == host.address
        client = twin.start("rping", "-c", "-C", 1, "-a", twin.address)
        assert client.wait() != 0
        assert "RDMA_CM_EVENT_REJECTED, error 8" in client.output


def test_short_connections_may_outnumber_the_local_ports(host, stage):
    host.admin("sh", "-c", "echo 40000 40063 >/proc/sys/net/ipv4/ip_local_port_range")
    program = compile_program(stage, "short_connections.c", "short_connections", "-lrdmacm")
    assert host.run("--link", "tcp", program, 200) == ""


def test_an_address_with_no_route_is_an_address_error(host, need):
    need("rping")
    client = host.start("rping", "-c", "-a", "198.51.100.1")
    assert client.wait() != 0
    assert "RDMA_CM_EVENT_ADDR_ERROR, error -101" in client.output


@pytest.mark.parametrize("address, route", [
    ("192.0.2.200", None), ("2001:db8::200", None), ("198.51.100.1", "default via 192.0.2.200")])
def test_an_absent_next_hop_is_an_address_error(host, need, address, route):
    need("rping")
    if route:
        host.ip(f"route add {route}")
    client = host.start("rping", "-c", "-a", address)
    assert client.wait() != 0
    assert "RDMA_CM_EVENT_ADDR_ERROR, error -110" in client.output


def test_resolving_waits_for_a_next_hop_that_answers_late(network, need):
    need("rping")
    server, client = network.add_host(), network.add_host()
    client.admin("sh", "-c", "echo 20 >/proc/sys/net/ipv4/neigh/eth0/retrans_time_ms")
    server.serve("rping", "-s", port=RPING_PORT)
    caller = client.start("rping", "-c", "-v", "-C", 1, "-a", "192.0.2.200")
    caller.wait_until(lambda: "192.0.2.200" in client.ip("neighbour show"), "seek its peer")
    server.ip("address add 192.0.2.200/24 dev eth0")
    assert "ping data" in caller.finish()


def test_resolving_routes_by_the_source_address(network, need):
    need("rping")
    server, client = network.add_host(), network.add_host()
    server.ip("address add 198.51.100.1/32 dev lo")
    client.ip("address add 192.0.2.100/24 dev eth0", "rule add from 192.0.2.100 table 7",
              f"route add 198.51.100.1 via {server.address} table 7")
    server.serve("rping", "-s", port=RPING_PORT)
    command = ["rping", "-c", "-v", "-C", 1, "-a", "198.51.100.1", "-I"]
    complaints = {client.address: "ADDR_ERROR, error -101", "192.0.2.101": "Cannot assign"}
    for source, complaint in complaints.items():
        caller = client.start(*command, source)
        assert caller.wait() != 0 and complaint in caller.output
    assert "ping data" in client.run(*command, "192.0.2.100")


@pytest.mark.links("tcp")
@pytest.mark.parametrize("family, field", [("address", "tos"), ("address6", "tclass")])
def test_the_callers_traffic_class_marks_both_directions(pair, need, family, field):
    need("ucmatose", "ss")
    address = getattr(pair.server, family)
    server = pair.server.serve("ucmatose", "-b", address, "-c", 2, port=EXAMPLES_PORT)
    pair.client.start("ucmatose", "-s", address, "-t", 0x68)
    for end in pair:  # the server waits for a second connection, and so keeps the first
        server.wait_until(lambda: f"{field}:0x68" in end.admin("ss", "--tcp", "--tos"), "mark it", 10)


@pytest.mark.links("tcp")
def test_callers_outnumber_the_handshakes_of_a_listener(pair, need):
    need("cmtime")
    pair.server.serve("--max-handshakes", 100, "cmtime", port=EXAMPLES_PORT)
    output = pair.client.run("cmtime", "-s", pair.server.address, "-c", 300)
    assert not re.search("error|fail", output, re.IGNORECASE)


def test_a_silent_host_is_unreachable(host, need):
    need("rping")
    host.ip("neighbour add 192.0.2.200 lladdr 02:00:00:00:02:00 dev eth0")
    client = host.start("--connect-timeout-ms", 200, "rping", "-c", "-a", "192.0.2.200")
    assert client.wait() != 0
    assert "RDMA_CM_EVENT_UNREACHABLE, error -110" in client.output


@pytest.mark.links("tcp")
def test_a_path_that_goes_silent_disconnects_both_ends(pair, network, need):
    """An end with no request outstanding hears last: after the retry time of 4.3 s and a search of 6 s,
    which with the reviews' whole seconds is 13 s. With the default peer timeout it would be 40 s."""
    need("rping")
    command = ["--peer-timeout-ms", 2000, "stdbuf", "-oL", "rping", "-v", "-a", pair.server.address]
    server = pair.server.serve(*command, "-s", port=RPING_PORT)
    client = pair.client.start(*command, "-c")
    client.wait_for_output("rdma-ping-10:")
    network.switch.ip("link set port1 nomaster")
    deadline = time.monotonic() + 20
    for end in server, client:
        end.wait_until(lambda: re.search("DISCONNECT EVENT|cq completion failed status 12", end.output),
                       "notice", timeout=deadline - time.monotonic())


def test_shell_tools_and_python_read_the_device_files(host):
    script = "cat /sys/class/infiniband/*/ports/1/gid_attrs/ndevs/0; test -c /dev/infiniband/rdma_cm"
    assert host.run("bash", "-ec", script) == "eth0\n"
    assert host.run("sh", "-ec", script) == "eth0\n"
    assert host.run("ls", "/sys/class/infiniband/roi0/device/net") == "eth0\n"
    assert re.fullmatch(r"total 0\nc.* rdma_cm\nc.* uverbs0\n", host.run("ls", "-l", "/dev/infiniband"))

    found = host.run("find", "/sys/class/infiniband/roi0/", "-type", "f").split()
    walk = "import os\nfor top, _, names in os.walk('/sys/class/infiniband/roi0'):\n" \
           "    for name in names: print(f'{top}/{name}')"
    assert "/sys/class/infiniband/roi0/ports/1/rate" in found
    assert sorted(host.run("/usr/bin/python3", "-c", walk).split()) == sorted(found)


def test_a_program_that_makes_no_rdma_call_gains_nothing(host):
    script = "test -d /sys/class/infiniband; ls /proc/$$/fd; grep Threads /proc/$$/status; true"
    assert host.run("bash", "-c", script) == host.run("bash", "-c", script, roi=False)
