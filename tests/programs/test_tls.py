"""Mutual TLS: stock programs, refusals, the wire, failover and the manager."""

import contextlib
import os
import re
import shlex
import socket
import ssl
import struct
import subprocess
import sys
import time
from contextlib import closing
from pathlib import Path

import pytest

from certificates import Certificates, commands_on_page
from cutter import Cutter
from iwarp import WRITE, Peer, flip
from managers import Manager
from paths import Relay, Tap
from sockets import Sockets
from target import Done, Event, Op, Status, Target, connect, eventually, exchange, noise
from test_capture import READ_REQUEST, READ_RESPONSE, SEND, messages  # noqa: F401 (fixture)
from trunk_wire import Lane, Word

PORT, PERFTEST_PORT = 7174, 18515
STDERR = 2
SOURCES = Path(__file__).with_name("sources")


@pytest.fixture(scope="module")
def certificates(need):
    need("openssl")
    with closing(Certificates()) as made:
        yield made


@pytest.fixture
def hosts(network, certificates):
    """a and b, whose programs have their certificates."""
    made = network.add_host(), network.add_host()
    for host, name in zip(made, "ab"):
        host.env |= certificates.env(name)
    return made


@pytest.fixture
def start(keep, stage, certificates):
    """A native program with the named certificate, or without TLS."""
    return lambda host, name, **settings: keep(Target.start(
        host, stage.add("tests/target"), **(certificates.settings(name) if name else {}) | settings))


@pytest.fixture
def logged(capfd):
    """Waits until a native program has logged this."""
    def has(text):
        # readouterr() would empty the file, and lose what is written meanwhile.
        return text.encode() in os.pread(STDERR, os.fstat(STDERR).st_size, 0)
    return lambda text: eventually(lambda: has(text), f"nobody logged {text!r}")


# Stock programs.

def test_the_manuals_commands(network, certificates, stage, need):
    need("rping")
    a, b = network.add_host(), network.add_host()
    for host in a, b:
        for file in certificates.directory.glob("[abc]*.[pk]e[my]"):
            (host.directory / file.name).symlink_to(file)
    serve, call = (shlex.split(line, comments=True)[2:] for line in commands_on_page(1).splitlines())
    server = a.serve(*serve, port=PORT)
    output = b.run(*call, env={"ROI_LOG": "info"})
    assert output.count("rdma-ping-") == 3 and "TLS has proved it to be a.example.com" in output
    server.finish()


@pytest.mark.parametrize("family", ["address", "address6"])
def test_rping_shows_nothing_on_the_wire_and_all_in_its_capture(hosts, keep, family, profile,
                                                                messages):  # noqa: F811
    a, b = hosts
    tap = keep(Tap(keep(Sockets(a)), "eth0"))
    rping = ["--profile", profile, "rping", "-C", 5, "-S", 65000, "-V", "-a", getattr(a, family)]
    server = a.serve(*rping, "-s", port=PORT)
    b.run("--pcap", "b.pcap", *rping, "-c")
    server.finish()
    wire = b"".join(tap.take())
    assert len(wire) > 10 * 65000 and not re.search(b"rdma-ping|EFGHIJKL|MPA ID|example.com", wire)
    assert (b.directory / "b.pcap").read_bytes().count(b"rdma-ping-4: EFGH") == 2
    assert messages(b.directory / "b.pcap") == {SEND: 20, READ_REQUEST: 5, READ_RESPONSE: 5, WRITE: 5}


@pytest.mark.parametrize("family", ["address", "address6"])
@pytest.mark.parametrize("test", ["write_bw -s 200000", "read_bw", "send_bw -c UD -s 1024", "send_lat"])
def test_perftest_by_hand(hosts, need, family, test):
    need("ib_write_bw")

    def command(host):
        gid = re.search(rf"GID\[ *(\d+)\]:.*{getattr(host, family)},", host.run("ibv_devinfo", "-v"))
        return [*f"ib_{test}".split(), "-F", "-n", 100, "-x", gid[1]]

    a, b = hosts
    server = a.serve(*command(a), port=PERFTEST_PORT)
    assert re.search(r"^ \d+ +100 ", b.run(*command(b), a.address), re.MULTILINE)
    server.finish()


def test_keys_are_renewed_under_traffic(hosts):
    """Each Write is a record or more, and a key lasts for 65,536."""
    a, b = hosts
    command = ["ib_write_bw", "-F", "-R", "-s", 16384, "-n", 70000, "--noPeak"]
    server = a.serve(*command, port=PERFTEST_PORT)
    assert re.search(r"^ 16384 +70000 ", b.run(*command, a.address), re.MULTILINE)
    server.finish()


def test_datagrams_are_hidden(hosts, keep):
    a, b = hosts
    tap = keep(Tap(keep(Sockets(a)), "eth0"))
    command = ["ibv_ud_pingpong", "-g", 0, "-s", 1000, "-n", 20]
    server = a.serve(*command, port=PERFTEST_PORT)
    assert "20 iters" in b.run(*command, a.address)
    server.finish()
    wire = b"".join(tap.take())
    assert len(wire) > 40 * 1000 and not re.search(rb"(.)\1{63}|MPA ID", wire, re.DOTALL)


def test_multicast_is_refused_and_not_advertised(hosts, need):
    need("mckey")
    a = hosts[0]
    assert re.search(r"max_mcast_grp:\s+0$", a.run("ibv_devinfo", "-v"), re.MULTILINE)
    joiner = a.start("--log", "info", "mckey", "-m", "239.1.2.3", "-b", a.address)
    assert joiner.wait() != 0 and "no multicast, as under TLS" in joiner.output


def test_a_datagram_sender_says_why_it_is_refused(hosts, certificates):
    a, b = hosts
    command = ["ibv_ud_pingpong", "-g", 0]
    a.serve(*command, port=PERFTEST_PORT)
    sender = b.start(*command, a.address, env=certificates.env("expired"))
    sender.wait_for_output("are dropped: ")
    assert re.search("are dropped: .*as expired", sender.output)


def test_a_program_that_exports_another_openssl(hosts, stage, certificates, tmp_path):
    program = tmp_path / "own_openssl"
    subprocess.check_call(["cc", "-rdynamic", SOURCES / "own_openssl.c", "-o", program, "-lrdmacm"])
    a = hosts[0]
    (a.directory / "relative.key").symlink_to(certificates.directory / "a.key")
    assert a.run("--tls-key", "relative.key", stage.add(program)) == "connected\n"


def test_a_program_that_uses_the_systems_openssl(hosts):
    """Python loads its OpenSSL first, and cleans it up at exit."""
    a, b = hosts
    script = ("import ssl; from pyverbs.cmid import *; from pyverbs.qp import *;"
              "ssl.create_default_context();"
              f"place = AddrInfo(dst='{a.address}', dst_service='7471', port_space=0x106);"
              "end = CMID(creator=place, qp_init_attr=QPInitAttr(cap=QPCap())); end.connect();"
              "ssl.create_default_context(); print('connected')")
    a.serve("rdma_server", port=7471)
    assert b.run(sys.executable, "-c", script) == "connected\n"


# Start-up.

@pytest.mark.parametrize("setting, value, cause", [
    ("CA", None, "tls-ca is not set"),
    ("KEY", None, "tls-key is not set"),
    ("NAMES", "", "ROI_TLS_NAMES is set but empty"),
    ("CA", "absent.pem", "tls-ca .*absent.pem: No such file"),
    ("CA", "a.key", "tls-ca .*a.key: it holds no certificate"),
    ("CERT", "a.key", "tls-cert .*a.key: it holds no certificate"),
    ("KEY", "closed.key", "tls-key .*closed.key: Permission denied"),
    ("KEY", "a.pem", "tls-key .*a.pem: it holds no private key"),
    ("KEY", "locked.key", "tls-key .*locked.key: it needs a passphrase"),
    ("KEY", "b.key", "b.key is not the key of tls-cert .*a.pem"),
])
def test_bad_files_are_reported_at_start_up(host, stage, certificates, setting, value, cause):
    host.env |= certificates.env("a")
    host.env[f"ROI_TLS_{setting}"] = value and str(certificates.directory / value)
    if value is None:
        del host.env[f"ROI_TLS_{setting}"]
    for program in host.start("true"), host.start(stage.add("tests/target"), roi=False):
        assert program.wait() != 0 and re.search(cause, program.output), program.output


@pytest.mark.parametrize("option, cause", [("--drivers=kernel", "a plug-in sends in the clear"),
                                           ("--tls-names=*.example.com", "takes no wildcard"),
                                           ("--tls-names=192.0.2.0/24", "neither a DNS name nor"),
                                           ("--tls-names=a,192.0.2.1:80", "neither a DNS name nor"),
                                           ("--tls-names=192.0.2", "neither a DNS name nor")])
def test_what_cannot_be_protected_is_refused(host, certificates, option, cause):
    program = host.start(option, "true", env=certificates.env("a"))
    assert program.wait() == 2 and cause in program.output


def test_empty_options_do_not_mean_no_tls(host):
    program = host.start("--tls-ca=", "--tls-cert", "", "--tls-key", "", "true")
    assert program.wait() == 2 and "--tls-ca needs a value" in program.output


@pytest.mark.parametrize("names", ["CA", "CERT", "KEY", "NAMES", "CA CERT KEY", "CA CERT KEY NAMES"])
def test_empty_variables_do_not_mean_no_tls(host, stage, names):
    empty = [f"ROI_TLS_{name}=" for name in names.split()]
    for program in (host.start("env", *empty, stage.roi, "run", "true", roi=False),
                    host.start("env", *empty, stage.roi, "manager", roi=False),
                    host.start("env", *empty, stage.add("tests/target"), roi=False),
                    host.start("env", *empty, "ibv_devinfo")):
        program.wait_for_output(f"{empty[0][:-1]} is set but empty")
        assert program.wait() != 0


@pytest.mark.parametrize("name, doubt", [("a", None), ("expired", "certificate has expired")])
def test_a_doubtful_certificate_of_ones_own_draws_a_warning(host, certificates, name, doubt):
    output = host.run("ibv_devices", env=certificates.env(name))
    assert re.findall("will refuse tls-cert .*: (.*)", output) == ([doubt] if doubt else [])


def test_the_module_is_loaded_only_when_asked_for(host, certificates):
    for env, is_loaded in ({}, False), (certificates.env("a"), True):
        output = host.run("ibv_devices", env=env | {"LD_DEBUG": "files"})
        assert ("libroi-tls" in output) == is_loaded and "libssl" not in output


# Who is let in.

@pytest.mark.links("tcp", "shm")
def test_identity_within_a_host(host, start, link):
    client, server = start(host, "a", link=link), start(host, "twin", link=link)
    near, far = connect(client, server, "127.0.0.1", server.listen("127.0.0.1"))
    exchange(near, far, 50000)
    assert (near.describe().identity, far.describe().identity) == (b"odd.example.com", b"a.example.com")


def test_names_stand_in_for_addresses(hosts, start, logged):
    a, b = hosts
    server = start(a, "a", tls_names="x.example.org,c.example.com")
    port = server.listen(a.address)
    near, far = connect(start(b, "c", tls_names=".example.com"), server, a.address, port)
    assert (near.describe().identity, far.describe().identity) == (b"a.example.com", b"c.example.com")
    assert start(b, "b").dial(a.address, port).wait_ended() == Status.DENIED
    logged("another host's (b.example.com): it has no name in tls-names")


@pytest.mark.parametrize("names, identity", [
    ("192.0.2.2", b"192.0.2.2"), ("x.example.org,2001:DB8:0::2", b"2001:db8::2"),
    ("[2001:db8::2]", b"2001:db8::2"), ("::ffff:192.0.2.2", b"192.0.2.2"),
    ("192.0.2.2,b.example.com", b"b.example.com")])
def test_names_may_be_addresses(hosts, start, names, identity):
    a, b = hosts
    server = start(a, "a", tls_names=names)
    port = server.listen(a.address)
    assert connect(start(b, "b"), server, a.address, port)[1].describe().identity == identity
    # It calls from the address, which its certificate lacks.
    assert start(b, "c").dial(a.address, port).wait_ended() == Status.DENIED


@pytest.mark.parametrize("authority, admitted, refused", [
    ("blue-ca", ["blue", "blue-alone", "blue-whole"], ["red", "twin"]),
    ("ca", ["blue", "blue-whole", "red"], ["blue-alone"])])
def test_trust_ends_at_the_authority_that_is_named(hosts, start, certificates, capfd, authority,
                                                   admitted, refused):
    a, b = hosts
    picky = start(a, "blue", tls_ca=certificates.directory / f"{authority}.pem")
    port = picky.listen(a.address)
    assert "will refuse" not in capfd.readouterr().err
    for name in admitted + refused:
        other = start(b, name)
        other_port = other.listen(b.address)
        if name in admitted:
            connect(other, picky, a.address, port)
            connect(picky, other, b.address, other_port)
        else:
            assert other.dial(a.address, port).wait_ended() == Status.DENIED
            assert picky.dial(b.address, other_port).wait_ended() == Status.DENIED


def test_a_wildcard_names_nobody(hosts, start):
    a, b = hosts
    server = start(a, "a", tls_names=".example.com")
    port = server.listen(a.address)
    assert start(b, "wild").dial(a.address, port).wait_ended() == Status.DENIED
    far = connect(start(b, "mixed"), server, a.address, port)[1]
    assert far.describe().identity == b"w.example.com"


@pytest.mark.parametrize("culprit", ["caller", "listener"])
@pytest.mark.parametrize("name, found, told", [
    ("expired", "certificate has expired", "certificate as expired"),
    ("foreign", "certificate is another authority's", "certificate as another authority's"),
    ("c", "certificate is another host's (c.example.com)", "certificate as another host's"),
    ("mail", "certificate is unfit", "certificate as unfit"),
])
def test_both_ends_say_why_a_certificate_is_refused(hosts, start, logged, culprit, name, found, told):
    a, b = hosts
    server = start(a, name if culprit == "listener" else "a")
    end = start(b, name if culprit == "caller" else "b").dial(a.address, server.listen(a.address))
    assert end.wait_ended() == Status.DENIED
    assert (told if culprit == "caller" else found) in end.describe().cause
    logged(found if culprit == "caller" else told)
    assert not server.event(Event.REQUEST, wait_ms=0)


@pytest.mark.parametrize("listener, caller, status, cause, log", [
    ("a", None, Status.DENIED, "speaks TLS, and this end has no certificate", "does not speak TLS"),
    (None, "b", Status.CONNECTION_LOST, "may not speak TLS", "speaks TLS, and this end has no"),
])
def test_one_end_without_tls(hosts, start, logged, listener, caller, status, cause, log):
    a, b = hosts
    server = start(a, listener)
    end = start(b, caller).dial(a.address, server.listen(a.address))
    assert end.wait_ended() == status and cause in end.describe().cause
    logged(log)
    assert not server.event(Event.REQUEST, wait_ms=0)


@pytest.mark.parametrize("name, version, alert, log", [
    (None, ssl.TLSVersion.TLSv1_3, "CERTIFICATE_REQUIRED", "the peer has no certificate"),
    ("b", ssl.TLSVersion.TLSv1_2, "PROTOCOL_VERSION", "does not speak TLS 1.3"),
])
def test_other_tls_callers(hosts, start, keep, certificates, logged, name, version, alert, log):
    a, b = hosts
    server = start(a, "a")
    connection = keep(keep(Sockets(b)).connect(a.address, server.listen(a.address)))
    with pytest.raises(ssl.SSLError, match=alert):
        keep(certificates.wrap(connection, name, version)).recv(1)
    logged(log)
    assert not server.event(Event.REQUEST, wait_ms=0)


def test_a_queue_pair_connected_by_hand_refuses_too(hosts, start, logged):
    a, b = hosts
    near, far = start(b, "c").queue_pair(), start(a, "a").queue_pair()
    near.ready(a.address, far.number)
    far.ready(b.address, near.number)
    region = far.target.region(100)
    assert near.run(Op.WRITE, near.target.buffer(noise(100)), region.key, region.address) != Done.OK
    logged("is another host's")
    logged("as another host's")
    far.target.check_memory()


def test_handshakes_are_limited_in_time_and_size(hosts, start, keep, logged):
    a, b = hosts
    sockets = keep(Sockets(b))
    port = start(a, "a", handshake_timeout_ms=100).listen(a.address)
    stalled = keep(sockets.connect(a.address, port))
    stalled.sendall(b"\x16\x03\x01\x01\x00\x01")
    assert stalled.recv(1) == b""

    endless = keep(sockets.connect(a.address, start(a, "a").listen(a.address)))
    hello = b"\x01" + (100000).to_bytes(3, "big") + bytes(80000 - 4)
    with contextlib.suppress(ConnectionError):
        for at in range(0, len(hello), 16000):
            endless.sendall(struct.pack(">BHH", 22, 0x301, 16000) + hello[at:at + 16000])
    logged("longer than 64 KiB")


# The path.

@pytest.fixture
def relayed(network, keep, start):
    """Two connected ends, with `between(listener, dial)` in the middle."""
    def make(between):
        far_host, middle, near_host = (network.add_host() for _ in range(3))
        sockets = keep(Sockets(middle))
        keep(between(sockets.listen(middle.address, PORT),
                     lambda: sockets.connect(far_host.address, PORT)))
        client = start(near_host, "b", tls_names="a.example.com")
        server = start(far_host, "a", tls_names="b.example.com")
        server.listen(far_host.address, PORT)
        return connect(client, server, middle.address, PORT)
    return make


def test_a_relay_that_cuts_records_anywhere(relayed):
    ends = relayed(Relay)
    for size in 1, 509, 16385, 50000:
        exchange(*ends, size)
        exchange(*reversed(ends), size // 20)


class Flipper(Relay):
    """Flips one bit, 4,000 bytes into the caller's direction."""

    def _pump(self, source, sink, seed):
        left = 4000 if seed == 2 else -1
        with contextlib.suppress(OSError):
            while piece := source.recv(65536):
                sink.sendall(flip(piece, left) if 0 <= left < len(piece) else piece)
                left -= len(piece)
        with contextlib.suppress(OSError):
            sink.shutdown(socket.SHUT_WR)


def test_a_flipped_bit_places_nothing(relayed):
    """This relay takes no second connection, so nothing can be sent again."""
    near, far = relayed(Flipper)
    region = far.target.region(8000)
    assert near.run(Op.WRITE, near.target.buffer(noise(8000)), region.key, region.address) != Done.OK
    for end in near, far:
        assert end.wait_ended() == Status.CONNECTION_LOST
        assert "changed on the way" in end.describe().cause
    far.target.check_memory()


def test_a_flipped_bit_is_repaired(network, keep, start):
    far_host, middle, near_host = (network.add_host() for _ in range(3))
    sockets = keep(Sockets(middle))
    cutter = keep(Cutter(sockets, {sockets.listen(middle.address, PORT): (far_host.address, PORT)}))
    client = start(near_host, "b", tls_names="a.example.com")
    server = start(far_host, "a", tls_names="b.example.com")
    ends = connect(client, server, middle.address, server.listen(far_host.address, PORT))
    for sender in near_host, far_host:
        cutter.arm(sender.address, 4000, flips=True)
        exchange(*ends, 8000)
    assert cutter.cuts == 2


def test_no_key_shows_on_the_wire(hosts, start, keep):
    a, b = hosts
    tap = keep(Tap(keep(Sockets(a)), "eth0"))
    server = start(a, "a")
    near, far = connect(start(b, "b"), server, a.address, server.listen(a.address))
    region = server.region(noise(100))
    assert near.run(Op.READ, near.target.buffer(100), region.key, region.address) == Done.OK
    wire = b"".join(tap.take())
    assert b"\x17\x03\x03" in wire
    for secret in noise(100)[:16], struct.pack(">I", region.key), struct.pack(">Q", region.address):
        assert secret not in wire


# Failover.

def test_failover_to_another_address(hosts, start, logged):
    a, b = hosts
    client, server = start(b, "b", failover="on"), start(a, "a", failover="on", log="info")
    near, far = connect(client, server, a.address, server.listen(a.address))
    exchange(near, far, 20000)
    a.ip(f"address delete {a.address}/24 dev eth0")
    exchange(near, far, 50000)
    logged(f"goes on with [{a.address6}]")
    assert near.describe().identity == b"a.example.com"


def test_failover_says_that_an_address_is_not_certified(hosts, start, logged):
    a, b = hosts
    client = start(b, "twin", failover="on", failover_timeout_ms=400)
    server = start(a, "twin", failover="on", failover_timeout_ms=400)
    connect(client, server, a.address, server.listen(a.address))
    logged(f"failover cannot use {a.address6}, which tls-cert does not hold")
    a.ip(f"address delete {a.address}/24 dev eth0")
    logged(f"failover cannot use the path to [{b.address6}]")
    logged("was found within 400 ms")


@pytest.mark.parametrize("word, lane", [(Word.RESUME, 0), (Word.ADD, 2)], ids=["resume", "add"])
def test_only_the_same_identity_joins_a_trunk(hosts, start, keep, certificates, word, lane):
    a, b = hosts
    sockets, server = keep(Sockets(b)), start(a, "a")
    port = server.listen(a.address)

    def call(name, terms=None):
        return Lane(keep(Peer(certificates.wrap(sockets.connect(a.address, port), name))), terms)

    first = call("b")
    first.connect(server)
    terms = first.terms_to(word, lane=lane)
    refused, admitted = call("twin", terms).answer, call("b", terms).answer
    assert (refused.word, refused.proof) == (Word.UNKNOWN, bytes(16))
    assert (admitted.word, admitted.proof) == (Word.WELCOME, first.answer.proof)


# The manager.

def test_the_manager(hosts, stage, certificates, start):
    a, b = hosts
    manager = Manager(a, stage, listen=a.address)
    ask = [stage.roi, "fabric", "nodes", "--json", "--manager", a.address]
    assert b.run(*ask, roi=False) == "[]\n"
    start(b, "b", manager=a.address)
    eventually(lambda: [node["identity"] for node in manager.list("nodes")] == ["b.example.com"],
               "the node did not register under its identity")
    b.env.clear()
    for env, told, log in ((certificates.env("c"), "as another host's", "is another host's"),
                           ({}, "speaks TLS", "does not speak TLS")):
        refused = b.start(*ask, roi=False, env=env)
        assert refused.wait() == 1 and told in refused.output
        manager.process.wait_for_output(log, timeout=5)


def test_the_first_request_waits_for_a_stopped_peer(hosts, start):
    near, far = (start(host, name, connect_timeout_ms=1000).queue_pair()
                 for host, name in zip(hosts, "ab"))
    far.ready(hosts[0].address, near.number, 12)
    with far.target.stopped():
        near.ready(hosts[1].address, far.number, 12)
        near.post(Op.WRITE)
        time.sleep(2)
        assert near.is_idle()
    assert near.poll().status == Done.OK
