"""rdma_cm's own ports: servers that use one number for TCP too, and finding them from other hosts."""

import random
import re
import select
import signal
import socket
import struct
import time
from contextlib import closing

import pytest

from sockets import Sockets, accept
from stacks import COUNTING, bytes_moved, compile_program

PORT = 7174
ISCSI_PORT = 3260
QUERY = struct.Struct(">6sBBH6s")
MAGIC, TOKEN = b"\x89roip\x01", b"abcdef"
QUESTION, NOBODY, SAME, OTHER = 1, 2, 3, 4
TCP_SPACE, UDP_SPACE = 0x06, 0x11

two_links = pytest.mark.links("tcp", "shm")


@pytest.fixture
def server(network, need):
    need("rping", "nft")
    return network.add_host()


@pytest.fixture
def client(network, server):
    return network.add_host()


def listen(host, *command, env=None):
    """Starts a program, and waits for the last of its listener's sockets, which is the UDP one."""
    program = host.start(*command, env=env)
    program.wait_until(lambda: PORT in host.sctp_ports(), "listen")
    return program


def rping(client, address, *settings, port=PORT):
    output = client.run(*settings, "rping", "-c", "-v", "-V", "-C", 3, "-a", address, "-p", port)
    assert "rdma-ping-2:" in output


def filter_input(host, *rules):
    host.admin("nft", "-f", "-", stdin="table inet t {\nchain c {\ntype filter hook input priority 0;\n"
               + "\n".join(rules) + "\n}\n}\n")


def take_tcp_port(keep, host):
    taken = keep(keep(Sockets(host)).socket(socket.AF_INET6))
    taken.bind(("::", PORT))
    taken.listen()
    return taken


def ask(asker, address, space=TCP_SPACE):
    question = QUERY.pack(MAGIC, QUESTION, space, 0, TOKEN)
    asker.sendto(question, (address, PORT))
    answer, source = asker.recvfrom(100)
    magic, kind, echoed_space, port, token = QUERY.unpack(answer)
    assert (magic, echoed_space, token, source) == (MAGIC, space, TOKEN, (address, PORT))
    return kind, port


@two_links
@pytest.mark.parametrize("port", [0, 13337])
def test_a_ucx_listener_serves_a_client(pair, stage, port):
    program = compile_program(stage, "ucx_listener.c", "ucx_listener", "-lucp")
    server = pair.server.start(program, port)
    server.wait_for_output("listens")
    chosen = int(re.search(r"port (\d+) listens", server.output)[1])
    assert chosen == port or not port
    # Only so is it certain that the client neither connects nor sends by UCX's own TCP.
    env = COUNTING | {"UCX_SOCKADDR_TLS_PRIORITY": "rdmacm", "UCX_TLS": "rc_v"}
    output = pair.client.run(program, chosen, pair.server.address, env=env)
    assert "200000 bytes came back" in output and max(bytes_moved(output)) >= 200000


@pytest.mark.program
@two_links
def test_tgtd_serves_iscsi_and_iser_on_one_port(pair, stage, need):
    need("tgtd", "tgtadm")
    program = compile_program(stage, "iscsi_copy.c", "iscsi_copy", "-liscsi")
    disk, original = pair.server.directory / "disk", pair.client.directory / "original"
    env = {"TGT_IPC_SOCKET": str(pair.server.directory / "control")}
    pair.server.run("truncate", "-s", "4M", disk, roi=False)
    tgtd = pair.server.serve("tgtd", "-f", port=ISCSI_PORT, env=env)
    tgtd.wait_until((pair.server.directory / "control.0").exists, "take commands")
    # For iSER, tgtd wants the initiator allowed both by address and by name.
    for number, driver in enumerate(["iscsi", "iser"], 1):
        for words in (["target", "-o", "new", "-T", f"iqn.2001-04.com.example:{driver}"],
                      ["logicalunit", "-o", "new", "-l", 1, "-b", disk],
                      ["target", "-o", "bind", "-I", "ALL"],
                      ["target", "-o", "bind", "-Q", "iqn.2001-04.com.example:client"]):
            pair.server.run("tgtadm", "-L", driver, "-t", number, "-m", *words, roi=False, env=env)

    def copy(driver, *words):
        url = f"{driver}://{pair.server.address}:{ISCSI_PORT}/iqn.2001-04.com.example:{driver}/1"
        output = pair.client.run(program, url, *words, env=COUNTING)
        assert (max(bytes_moved(output), default=0) >= 1 << 20) == (driver == "iser")

    for writer, reader in ("iser", "iscsi"), ("iscsi", "iser"):
        content = random.Random(writer).randbytes(1 << 20)
        original.write_bytes(content)
        original.chmod(0o644)
        copy(writer, "write", original)
        copy(reader, "read", "copy")
        assert (pair.client.directory / "copy").read_bytes() == content
        assert disk.read_bytes()[:len(content)] == content


@pytest.mark.parametrize("verdict", ["drop", "reject"])
def test_rping_through_a_firewall_that_passes_only_its_tcp_port(server, client, verdict):
    filter_input(server, f"tcp dport {PORT} accept", f"meta l4proto {{ tcp, udp }} {verdict}")
    program = listen(server, "rping", "-s", "-a", server.address)
    rping(client, server.address)
    program.finish()


@pytest.mark.parametrize("forwarded", ["tcp", "tcp, udp"])
def test_rping_through_nat(network, server, client, forwarded):
    """The gateway changes both addresses and both ports."""
    gateway = network.add_host()
    gateway.admin("sysctl", "-w", "net.ipv4.ip_forward=1")
    gateway.admin("nft", "-f", "-", stdin=f"""table ip t {{
        chain inward {{
            type nat hook prerouting priority -100;
            meta l4proto {{ {forwarded} }} th dport 9000 dnat to {server.address}:{PORT}
        }}
        chain outward {{
            type nat hook postrouting priority 100;
            masquerade random
        }}
    }}\n""")
    filter_input(server, f"ip saddr {client.address} drop")
    program = listen(server, "rping", "-s", "-a", server.address)
    rping(client, gateway.address, port=9000)
    program.finish()


@pytest.mark.parametrize("bound, family", [
    ("0.0.0.0", "address"), ("::", "address"), ("::", "address6")])
def test_a_listener_without_its_tcp_port_is_found(server, client, keep, bound, family):
    take_tcp_port(keep, server)
    filter_input(server, f"tcp dport != {{ {PORT}, 40000-40003 }} drop")
    program = listen(server, "--port-range", "40000-40003", "rping", "-s", "-a", bound)
    rping(client, getattr(server, family))
    program.finish()


def test_an_answer_that_comes_late_still_gets_the_connection(server, client, keep):
    taken = take_tcp_port(keep, server)
    program = listen(server, "rping", "-s", "-a", server.address)
    program.stop()
    began = time.monotonic()
    caller = client.start("rping", "-c", "-C", 1, "-a", server.address)
    with accept(taken) as stray:
        assert stray.recv(100).startswith(b"MPA ID Req")
        assert time.monotonic() - began >= 0.25, "the answer was not waited for"
        program.signal(signal.SIGCONT)
        caller.finish()


@two_links
def test_a_listener_that_comes_late_still_gets_the_connection(pair, keep, need):
    need("rping")
    taken = take_tcp_port(keep, pair.server)
    caller = pair.client.start("rping", "-c", "-C", 1, "-a", pair.server.address)
    with accept(taken):
        pair.server.start("rping", "-s", "-a", pair.server.address)
        caller.finish()


def test_one_socket_answers_for_every_port_space(server, client, keep, need):
    need("udaddy")
    asker = keep(keep(Sockets(client)).socket(kind=socket.SOCK_DGRAM))
    listen(server, "rping", "-s", "-a", "0.0.0.0")
    assert ask(asker, server.address) == (SAME, 0)
    assert ask(asker, server.address, UDP_SPACE) == (NOBODY, 0)
    second = server.start("udaddy")
    second.wait_until(lambda: ask(asker, server.address, UDP_SPACE)[0] == OTHER, "listen")
    assert ask(asker, server.address, UDP_SPACE)[1] in server.listening_ports()
    assert "data transfers complete" in client.run("udaddy", "-s", server.address)
    rping(client, server.address)


def test_a_listener_takes_over_the_udp_port_of_one_that_closes(server, client, need):
    need("udaddy")
    first = listen(server, "rping", "-s", "-a", "0.0.0.0")
    second = server.start("--log", "info", "udaddy")
    second.wait_for_output("answers no questions by UDP")
    first.signal(signal.SIGKILL)
    first.wait()
    second.wait_until(lambda: PORT in server.sctp_ports(), "take the UDP port")
    assert "data transfers complete" in client.run("udaddy", "-s", server.address)


@pytest.mark.parametrize("caller", ["server", "client"])
def test_wildcard_names_do_not_redirect_a_listeners_callers(server, client, keep, caller):
    listen(server, "rping", "-s", "-a", server.address)
    sockets = keep(Sockets(server))
    for rest in "", "/other/1", "/other/12", "/other/123", "/other/1234":
        name = keep(sockets.socket(socket.AF_UNIX, socket.SOCK_DGRAM))
        name.bind(f"\0roi-port/06/{PORT}/0.0.0.0{rest}")
    rping(server if caller == "server" else client, server.address)


@pytest.mark.parametrize("bound", ["0.0.0.0", "::"])
def test_only_a_whole_question_to_an_allowed_address_is_answered(server, client, keep, bound):
    server.ip("address add 192.0.2.77/24 dev eth0", "link add name eth1 up type veth peer name eth2",
              "address add 192.0.2.88/32 dev eth1")
    listen(server, "--interface", "eth0", "rping", "-s", "-a", bound)
    asker = keep(keep(Sockets(client)).socket(kind=socket.SOCK_DGRAM))
    asker.setsockopt(socket.SOL_SOCKET, socket.SO_BROADCAST, 1)
    question = QUERY.pack(MAGIC, QUESTION, TCP_SPACE, 0, bytes(6))
    for junk in b"", question[:-1], bytes(1000), QUERY.pack(MAGIC, SAME, TCP_SPACE, 0, bytes(6)):
        asker.sendto(junk, (server.address, PORT))
    for address in "192.0.2.88", "192.0.2.255":
        asker.sendto(question, (address, PORT))
    for address in server.address, "192.0.2.77":
        assert ask(asker, address) == (SAME, 0)
    assert not select.select([asker], [], [], 0)[0]


def test_a_port_is_unique_on_its_host_until_its_process_dies(server, keep):
    take_tcp_port(keep, server)
    first = listen(server, "rping", "-s", "-a", "0.0.0.0")
    second = server.start("rping", "-s", "-a", server.address)
    assert second.wait() != 0 and "Address already in use" in second.output
    first.signal(signal.SIGKILL)
    first.wait()
    listen(server, "rping", "-s", "-a", server.address)
    rping(server, server.address)


def test_the_iwarp_profile_uses_tcp_ports_alone(server, client, keep):
    with closing(take_tcp_port(keep, server)):
        refused = server.start("--profile", "iwarp", "rping", "-s")
        assert refused.wait() != 0 and "Address already in use" in refused.output
    server.serve("--profile", "iwarp", "rping", "-s", "-a", server.address, port=PORT)
    watcher = keep(keep(Sockets(server)).socket(kind=socket.SOCK_DGRAM))
    watcher.bind(("0.0.0.0", PORT))
    rping(client, server.address, "--profile", "iwarp")
    assert not select.select([watcher], [], [], 0)[0]
