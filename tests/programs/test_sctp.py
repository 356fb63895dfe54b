"""The sctp link, on usrsctp. tests/interop has the kernel's SCTP."""

import random
import re
import select
import socket
import struct
import threading

import pytest

from hosts import Process, wait_for_carrier
from paths import Tap
from sctp_peer import ABORT, ACCEPT, CONTROL, INITIATE, SEGMENT, TERMINATE, SctpPeer
from sockets import Sockets
from target import Done, Op, Status, Target, connect, eventually, exchange, noise

PORT, PERFTEST_PORT = 7174, 18515
SETTINGS = {"link": "sctp", "sctp_stack": "usrsctp"}


@pytest.fixture
def start(keep, stage):
    return lambda host, **more: keep(Target.start(host, stage.add("tests/target"), **SETTINGS, **more))


@pytest.fixture
def hosts(network):
    made = network.add_host(), network.add_host()
    for host in made:
        host.env.update({f"ROI_{name.upper()}": value for name, value in SETTINGS.items()})
    return made


@pytest.mark.parametrize("family", ["address", "address6"])
def test_rping(hosts, need, profile, family):
    need("rping")
    client, server = hosts
    rping = ["--profile", profile, "--log", "info", "rping", "-a", getattr(server, family), "-C", 20,
             "-S", 9000, "-V", "-v"]
    serving = server.serve(*rping, "-s", port=PORT)
    output = client.run(*rping, "-c")
    assert output.count("rdma-ping-") == 20
    assert "the sctp link uses usrsctp over UDP" in output
    assert ("in standard iWARP" in output) == (profile == "iwarp")
    serving.finish()


@pytest.mark.parametrize("way", ["by-hand", "by-hand-ipv6", "rdma_cm"])
@pytest.mark.parametrize("program", ["ib_send_bw", "ib_write_bw", "ib_read_bw", "ib_write_lat"])
def test_perftest(hosts, need, program, way):
    need(program, "ibv_devinfo")
    client, server = hosts

    def command(host):
        options = ["-R"] if way == "rdma_cm" else []
        if way == "by-hand-ipv6":
            gids = host.run("ibv_devinfo", "-v")
            options = ["-x", re.search(rf"GID\[ *(\d+)\]:\s+{host.address6},", gids)[1]]
        return [program, "-F", "-n", 100, "-s", 16384, *options]

    serving = server.serve(*command(server), port=PERFTEST_PORT)
    assert re.search(r"^ 16384 +100 ", client.run(*command(client), server.address), re.MULTILINE)
    serving.finish()


def test_datagrams_larger_than_the_path(hosts, need):
    need("ibv_ud_pingpong")
    client, server = hosts
    command = ["ibv_ud_pingpong", "-g", 0, "-c", "-s", 4096, "-n", 50]
    serving = server.serve(*command, port=PERFTEST_PORT)
    assert "50 iters in" in client.run(*command, server.address)
    assert "invalid data" not in serving.finish()


def test_tshark_reads_one_association_with_a_stream_for_each(hosts, keep, start, need, tmp_path):
    need("tshark")
    tap = keep(Tap(keep(Sockets(hosts[0])), "eth0"))
    client, server = (start(host, profile="iwarp") for host in hosts)
    server.listen(hosts[1].address, PORT)
    for _ in range(3):
        exchange(*connect(client, server, hosts[1].address, PORT), 5000)
    tap.save(tmp_path / "sctp.pcap")
    text = keep(Process(["tshark", "-n", "-r", tmp_path / "sctp.pcap", "-d", f"udp.port=={PORT},sctp",
                         "-o", "sctp.checksum:CRC-32C", "-V"])).finish()

    def values(field):
        return set(re.findall(rf"{field}: (.*)", text))

    assert len(values("Initiate tag")) == 2
    assert {int(value, 0) for value in values("  Indication")} == {1}
    assert {value[-4:] for value in values("Payload protocol identifier")} == {"(16)", "(17)"}
    assert values("U-Bit") == {"Unordered delivery"}
    assert values("B-Bit") == {"First segment"} and values("E-Bit") == {"Last segment"}
    assert {int(value, 0) for value in values("Stream identifier")} == {0, 1, 2}
    assert values("More fragments") == {"Not set"}
    assert "[correct]" in text and "incorrect" not in text


def test_refusal_rejection_and_a_new_listener(hosts, start):
    client, server = map(start, hosts)
    address = hosts[1].address
    nobody = client.dial(address, PORT)
    nobody.wait_ended()
    assert "nothing listens there" in nobody.describe().cause

    listener = server.call("listen", PORT, address).end
    rejected = client.dial(address, PORT, b"may I")
    request = server.next_request()
    assert request.describe().private_data == b"may I"
    request.reject(b"no")
    assert rejected.wait_ended() == Status.REJECTED
    assert rejected.describe().private_data == b"no"

    first = connect(client, server, address, PORT)
    server.call("destroy", listener)
    server.listen(address, PORT)
    second = connect(client, server, address, PORT)
    for ends in first, second:
        assert ends[0].describe().peer_is_roi
        exchange(*ends, 3000)


@pytest.mark.parametrize("profiles", [("roce", "iwarp"), ("iwarp", "roce")], ids="-to-".join)
def test_a_strict_peer_is_spoken_to_in_standard_ddp(hosts, start, profiles):
    client, server = (start(host, profile=profile) for host, profile in zip(hosts, profiles))
    ends = connect(client, server, hosts[1].address, server.listen(hosts[1].address))
    assert not any(end.describe().peer_is_roi for end in ends)
    exchange(*ends, 9000)
    exchange(*reversed(ends), 9000)


@pytest.mark.parametrize("indication", [None, 2])
def test_a_peer_without_the_indication_is_refused(hosts, keep, start, indication, capfd):
    server = start(hosts[1])
    peer = keep(SctpPeer(keep(Sockets(hosts[0])), hosts[1].address, server.listen(hosts[1].address),
                         indication))
    peer.next(ABORT)
    assert server.call("event", 0) is None
    assert "gave no adaptation indication" in capfd.readouterr().err


def send_segment(msn, offset, data, last):
    return struct.pack("!BBIIII", 0x41 if last else 0x01, 0x43, 0, 0, msn, offset) + data


@pytest.mark.parametrize("protocol, number, body, cause", [
    (SEGMENT, 40000, send_segment(1, 0, b"x", True), "too far ahead"),
    (SEGMENT, 0, send_segment(1, 0, b"x", True), "twice"),
    (SEGMENT, 1, b"\x41\x43", "malformed DDP segment"),
    (CONTROL, 1, struct.pack("!H", ACCEPT), "out of turn"),
    (CONTROL, 1, b"", "shorter than its header"),
    (99, 1, b"text", "not DDP's"),
], ids=["far", "repeated", "short", "control", "short-control", "protocol"])
def test_a_bad_chunk_ends_only_its_own_stream(hosts, keep, start, protocol, number, body, cause):
    server = start(hosts[1])
    peer = keep(SctpPeer(keep(Sockets(hosts[0])), hosts[1].address, server.listen(hosts[1].address)))
    ends = []
    for stream in 0, 1:
        peer.send(stream, CONTROL, 0, struct.pack("!H", INITIATE))
        ends.append(server.next_request())
        ends[-1].accept(b"yes")
        assert peer.receive() == (stream, CONTROL, 0, struct.pack("!H", ACCEPT) + b"yes")
        ends[-1].wait_connected()
    peer.send(0, protocol, number, body)
    while peer.receive()[1::2] != (CONTROL, struct.pack("!H", TERMINATE)):
        pass
    ends[0].wait_ended()
    assert cause in ends[0].describe().cause

    # The neighbour's Terminate and second segment overtake its first.
    inbox = ends[1].receive(8)
    peer.send(1, CONTROL, 3, struct.pack("!H", TERMINATE))
    peer.send(1, SEGMENT, 2, send_segment(1, 4, b"5678", True))
    peer.send(1, SEGMENT, 1, send_segment(1, 0, b"1234", False))
    assert ends[1].poll().status == Done.OK
    assert ends[1].wait_ended() == Status.OK
    server.expect(inbox, b"12345678")
    server.check_memory()


def test_a_stream_that_is_used_again_too_soon_ends_its_old_connection(hosts, keep, start):
    server = start(hosts[1])
    peer = keep(SctpPeer(keep(Sockets(hosts[0])), hosts[1].address, server.listen(hosts[1].address)))
    peer.send(0, CONTROL, 0, struct.pack("!H", INITIATE))
    old = server.next_request()
    old.accept()
    old.wait_connected()
    peer.send(0, CONTROL, 2, struct.pack("!H", TERMINATE))  # number 1 never comes
    peer.send(0, CONTROL, 0, struct.pack("!H", INITIATE) + b"again")
    assert server.next_request().describe().private_data == b"again"
    assert old.wait_ended() == Status.CONNECTION_LOST
    assert "new session" in old.describe().cause


class Shuffler:
    """Passes UDP on between one client and a server, dropping some and letting some be overtaken."""

    def __init__(self, sockets, address, server):
        self.dropped = self.overtaken = 0
        self.is_fair = False
        self._near, self._far = (sockets.socket(kind=socket.SOCK_DGRAM) for _ in range(2))
        self._near.bind((address, PORT))
        self._far.connect((server, PORT))
        for end in self._near, self._far:
            end.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, 4 << 20)
        self._stopping = False
        self._thread = threading.Thread(target=self._carry, daemon=True)
        self._thread.start()

    def _carry(self):
        chance, late = random.Random(1), []
        while not self._stopping:
            ready = select.select([self._near, self._far], [], [], 0.002)[0]
            due, late = late, []
            for end in ready:
                packet, sender = end.recvfrom(1 << 16)
                if end is self._near:
                    self._near.connect(sender)
                passage = self._far if end is self._near else self._near, packet
                luck = 1 if self.is_fair else chance.random()
                self.dropped += luck < 0.01
                self.overtaken += 0.01 <= luck < 0.1
                if luck >= 0.01:
                    (late.append(passage) if luck < 0.1 else due.insert(0, passage))
            for end, packet in due:
                end.send(packet)

    def close(self):
        self._stopping = True
        self._thread.join()
        self._near.close()
        self._far.close()


def transfer_and_check(near, far, rounds, fillers=0):
    client, server, size = near.target, far.target, 61000
    data = noise(size + rounds)
    source, sink = client.buffer(data), client.buffer(size)
    region, inbox = server.region(size), server.buffer(size)
    for turn in range(rounds):
        # Each round's bytes differ from the last's everywhere, so a segment that is left out shows.
        part = type(source)(source.offset + turn, size)
        far.receive(inbox)
        for _ in range(fillers):
            near.post(Op.WRITE, type(source)(source.offset + rounds, size), region.key, region.address)
        near.post(Op.WRITE, part, region.key, region.address)
        near.post(Op.READ, sink, region.key, region.address)
        near.post(Op.SEND, part)
        for opcode in [Op.WRITE] * (fillers + 1) + [Op.READ, Op.SEND]:
            done = near.poll()
            assert (done.opcode, done.status) == (opcode, Done.OK)
        assert far.poll().length == size
        for target, buffer in (client, sink), (server, region), (server, inbox):
            target.expect(buffer, data[turn:turn + size])
        client.check_memory()
        server.check_memory()


def drop(host, condition=None):
    """From now on the host drops only the long packets that meet nft's condition."""
    rule = f"meta length > 500 {condition} drop;" if condition else ""
    host.admin("nft", "-f", "-", stdin=f"""flush ruleset; table ip loss {{ chain input {{
        type filter hook input priority 0; {rule} }}; }}""")


def check_early_placement(hosts, near, far, mtu):
    """A Write's second segment, and then a Read Response's, is lost until later ones are placed.

    After a single loss SCTP may fill the gap before the queue pair's thread gets to look."""
    data = noise(9000)
    source, sink, region = near.target.buffer(data), near.target.buffer(9000), far.target.region(9000)
    tagged_offset = f"@th,{8 * (8 + 12 + 16 + 2 + 6)},64"  # past UDP, SCTP, DATA, the number and STag
    for host, end, opcode, buffer, base in ((hosts[1], far, Op.WRITE, source, region.address),
                                            (hosts[0], near, Op.READ, sink, 0)):
        before = end.inspect().placed_early
        drop(host, f"{tagged_offset} {base + 1}-{base + mtu}")
        near.post(opcode, buffer, region.key, region.address)
        eventually(lambda: end.inspect().placed_early > before, "nothing was placed early")
        assert near.is_idle()
        drop(host)
        assert near.poll().status == Done.OK
    for target, buffer in (near.target, sink), (far.target, region):
        target.expect(buffer, data)
        target.check_memory()


@pytest.mark.parametrize("relaxed", [True, False], ids=["relaxed", "ordinary"])
def test_only_relaxed_memory_is_placed_out_of_order(network, hosts, keep, start, need, relaxed):
    need("nft")
    middle = network.add_host()
    client, server = (start(host, peer_timeout_ms=60000) for host in hosts)
    line = keep(Shuffler(keep(Sockets(middle)), middle.address, hosts[1].address))
    for target in (client, server) * relaxed:
        target.call("relax")
    server.listen(hosts[1].address, PORT)
    ends = connect(client, server, middle.address, PORT)
    transfer_and_check(*ends, rounds=4)
    assert line.dropped and line.overtaken
    if relaxed:
        line.is_fair = True
        check_early_placement(hosts, *ends, mtu=1500)
    else:
        assert not any(end.inspect().placed_early for end in ends)


@pytest.mark.parametrize("mtus", [(9000, 1500), (1500, 9000)])
def test_hosts_may_disagree_on_the_mtu(network, start, mtus):
    hosts = [network.add_host(mtu) for mtu in mtus]
    client, server = map(start, hosts)
    ends = connect(client, server, hosts[1].address, server.listen(hosts[1].address))
    transfer_and_check(*ends, rounds=2)


def test_loss_past_the_sequence_wrap(hosts, start, need):
    """At this MTU a message has over 125 segments, and 16 rounds of 35 have over 2^16."""
    need("nft")
    for host, other, period in (*hosts, 299), (*hosts[::-1], 2999):
        host.ip(f"route add {other.address} dev eth0 mtu 576")
        drop(host, f"numgen inc mod {period} == 100")
    client, server = (start(host, peer_timeout_ms=60000) for host in hosts)
    for target in client, server:
        target.call("relax")
    ends = connect(client, server, hosts[1].address, server.listen(hosts[1].address))
    transfer_and_check(*ends, rounds=16, fillers=33)
    check_early_placement(hosts, *ends, mtu=576)


def test_a_stalled_stream_does_not_stall_its_neighbour(hosts, start, profile):
    """The stalled one is sent more than the association's window and buffers together."""
    client, server = (start(host, profile=profile, receive_timeout_ms=60000) for host in hosts)
    port = server.listen(hosts[1].address)
    stalled, neighbour = (connect(client, server, hosts[1].address, port) for _ in range(2))
    source, inbox = client.buffer(noise(200000)), server.buffer(200000)
    for _ in range(60):
        stalled[0].post(Op.SEND, source)
    if profile == "iwarp":  # where a Send is complete once SCTP has it
        assert {stalled[0].poll().status for _ in range(60)} == {Done.OK}
    exchange(*neighbour, 9000)
    assert stalled[1].is_idle()
    for _ in range(60):
        stalled[1].receive(inbox)
    assert {stalled[1].poll().length for _ in range(60)} == {200000}
    server.expect(inbox, noise(200000))
    server.check_memory()


def test_losing_one_of_two_addresses_loses_nothing(network, hosts, start):
    hosts[0].ip(f"link add name eth1 type veth peer name eth1 netns {hosts[1].pid}")
    for number, host in enumerate(hosts, 1):
        host.ip(f"address add 203.0.113.{number}/24 dev eth1", "link set eth1 up")
    for host in hosts:
        wait_for_carrier(host, "eth1")
    client, server = (start(host, failover="on") for host in hosts)
    near, far = connect(client, server, hosts[1].address, server.listen("0.0.0.0"))
    source, inbox = client.buffer(noise(100000)), server.buffer(100000)
    for count in range(40):
        far.receive(inbox)
        near.post(Op.SEND, source)
        if count == 20:
            network.switch.ip("link set port2 nomaster")
    assert {near.poll().status for _ in range(40)} == {Done.OK}
    assert {far.poll().length for _ in range(40)} == {100000}
    assert far.is_idle()
    server.expect(inbox, noise(100000))
    exchange(far, near, 9000)


def test_a_silent_host_ends_the_connection(network, hosts, start):
    client, server = (start(host, peer_timeout_ms=500) for host in hosts)
    near, _ = connect(client, server, hosts[1].address, server.listen(hosts[1].address))
    network.switch.ip("link set port2 nomaster")
    near.wait_ended()
    assert "stopped answering" in near.describe().cause


def test_interface_lo_closes_the_port_to_other_hosts(hosts, start):
    client, server = start(hosts[0]), start(hosts[1], interface="lo")
    port = server.listen("0.0.0.0")
    outsider = client.dial(hosts[1].address, port)
    outsider.wait_ended()
    assert "nothing listens there" in outsider.describe().cause
    exchange(*connect(server, server, "127.0.0.1", port), 100)


def test_tls_is_refused_with_the_reason(host):
    process = host.start("--link", "sctp", "--tls-ca", "a", "--tls-cert", "b", "--tls-key", "c",
                         "ibv_devinfo")
    assert process.wait() != 0
    assert "the sctp link cannot go with TLS" in process.output


def test_other_links_do_not_load_it(host, stage, keep):
    target = keep(Target.start(host, stage.add("tests/target")))
    target.listen(host.address)
    assert "sctp" not in target.mappings()
