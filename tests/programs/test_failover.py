"""Connections that outlive their path. `--cuts 1000` runs the random cuts at full length."""

import itertools
import os
import random
import re
import signal
import struct
import time
from pathlib import Path

import pytest

from cutter import CALL_SIZE, SWITCH_SIZE, Cutter
from hosts import CUTS, Rails, address_on, allow_multipath, rail_of, shape, unshape
from sockets import Sockets
from target import Buffer, Done, Op, Status, Target, connect, exchange, noise

PORT, MIXED_PORT, CLIENT_PORT, SERVER_PORT = 7174, 7472, 40000, 41000
SEEDS = 4
# At this rate a stock program needs over 15 s, and so is still running when its path is cut.
CRAWL = "1mbit"


@pytest.fixture
def start(keep, stage):
    return lambda host, **settings: keep(
        Target.start(host, stage.add("tests/target"), **{"failover": "on"} | settings))


@pytest.fixture
def rails(network):
    return Rails(network)


class Workload:
    """Rounds of every operation. Each round's data is its own, and each fetch-and-add counts."""

    def __init__(self, near, far):
        self.near, self.far, self.rounds = near, far, 0
        self.source, self.sink, self.fetched = (near.target.buffer(size) for size in (24, 24, 16))
        self.region, self.counter = far.target.region(24), far.target.region(bytes(8))
        self.inbox = far.target.buffer(24)

    def run_round(self):
        near, far, data = self.near, self.far, noise(24, self.rounds)
        near.target.call("store", self.source.offset, data)
        far.receive(self.inbox)
        first, second = (Buffer(self.fetched.offset + at, 8) for at in (0, 8))
        near.post(Op.WRITE, self.source, self.region.key, self.region.address)
        near.post(Op.FETCH_ADD, first, self.counter.key, self.counter.address, atomic=[1])
        near.post(Op.READ, self.sink, self.region.key, self.region.address)
        near.post(Op.SEND, self.source)
        near.post(Op.FETCH_ADD, second, self.counter.key, self.counter.address, atomic=[1])
        assert [near.poll().status for _ in range(5)] == [Done.OK] * 5
        arrived = far.poll()
        assert (arrived.status, arrived.length) == (Done.OK, len(data))

        total = 2 * (self.rounds + 1)
        near.target.expect(self.fetched, struct.pack("=QQ", total - 2, total - 1))
        far.target.expect(self.counter, struct.pack("=Q", total))
        for end, buffers in (near, [self.source, self.sink]), (far, [self.region, self.inbox]):
            for buffer in buffers:
                end.target.expect(buffer, data)
        for end in near, far:
            end.target.check_memory(512)
            assert end.is_idle()
        self.rounds += 1


@pytest.fixture
def relayed(network, keep, start):
    """Two ends that can reach each other only through a Cutter."""
    near_host, middle, far_host = (network.add_host() for _ in range(3))
    for host, other in (near_host, far_host), (far_host, near_host):
        host.ip(f"route add unreachable {other.address}", f"route add unreachable {other.address6}")
    sockets = keep(Sockets(middle))
    cutter = keep(Cutter(sockets, {
        sockets.listen(middle.address, port): (host.address, port)
        for host, port in [(far_host, PORT), (far_host, SERVER_PORT), (near_host, CLIENT_PORT)]}))
    client = start(near_host, port_range=f"{CLIENT_PORT}-{CLIENT_PORT}")
    server = start(far_host, port_range=f"{SERVER_PORT}-{SERVER_PORT}")
    server.listen(far_host.address, PORT)
    work = Workload(*connect(client, server, middle.address, PORT))
    return work, cutter, {"requests": near_host.address, "responses": far_host.address}


@pytest.mark.parametrize("late", [False, True], ids=["reset", "late-bytes"])
@pytest.mark.parametrize("direction", ["requests", "responses"])
def test_a_cut_at_every_byte(relayed, direction, late):
    work, cutter, senders = relayed
    for offset in itertools.count():
        cutter.arm(senders[direction], offset, late=late)
        work.run_round()
        if cutter.cuts == offset:  # the round is shorter than that
            break
    cutter.arm(None)
    assert offset > 100 and bool(cutter.late_bytes) == late


@pytest.mark.parametrize("direction", ["requests", "responses"])
def test_a_second_cut_at_every_byte_of_the_switch(relayed, direction):
    work, cutter, senders = relayed
    offsets = range(CALL_SIZE + SWITCH_SIZE + 16)
    for offset in offsets:
        cutter.arm(senders[direction], 30, offset)
        work.run_round()
    cutter.arm(None)
    assert cutter.cuts == 2 * len(offsets)


class Load:
    """bench/mixed.c between two hosts. It checks all that it moves."""

    def __init__(self, stage, server, client, name=None):
        program = stage.add("bench/mixed")
        self.server = server.serve(program, port=MIXED_PORT, roi=False)
        self.client = client.start(program, name or server.address, roi=False)
        self.client.wait_for_output("running")

    @property
    def moves(self):
        return re.findall(r"^migration \d+: (\S+)", self.client.output, re.MULTILINE)

    @property
    def rail(self):
        return rail_of(self.moves[-1]) if self.moves else 0

    def survive(self, cut):
        before = len(self.moves)
        with cut:
            self.client.wait_until(lambda: len(self.moves) > before, "migrate")

    def finish(self):
        self.client.signal(signal.SIGTERM)
        self.server.finish()
        return self.client.finish()


@pytest.mark.parametrize("seed", range(SEEDS))
def test_random_cuts_under_load(rails, stage, pytestconfig, seed):
    hosts = rails.add_host(), rails.add_host()
    load, chance = Load(stage, *hosts), random.Random(seed)
    for _ in range(pytestconfig.getoption("cuts") // SEEDS):
        time.sleep(chance.uniform(0, 0.03))
        load.survive(rails.cut(chance.choice(CUTS), chance.choice(hosts), load.rail))
    load.finish()


def test_a_reset_keeps_the_path_and_a_dead_link_changes_it(rails, stage):
    server, client = rails.add_host(), rails.add_host()
    load = Load(stage, server, client)
    with rails.cut("black-hole", server, 1):
        load.survive(rails.cut("reset", client, 0))
    assert load.rail == 0
    load.survive(rails.cut("link-down", server, 0))
    output = load.finish()
    assert re.search(rf"paths 1: {address_on(client, 1)}:\d+ to {address_on(server, 1)}:", output)


def test_a_slow_receiver_is_not_a_dead_path(rails, stage):
    load = Load(stage, rails.add_host(), rails.add_host())
    load.server.signal(signal.SIGSTOP)
    time.sleep(2)
    load.server.signal(signal.SIGCONT)
    assert "migration" not in load.finish()


def resets_sent(host):
    rows = [line.split() for line in Path(f"/proc/{host.pid}/net/snmp").read_text().splitlines()]
    names, counts = (row for row in rows if row[0] == "Tcp:")
    return int(counts[names.index("OutRsts")])


def test_an_only_path_may_come_back(rails, stage):
    """Meanwhile the peer's other address leads to a stranger, whose refusals prove nothing."""
    server, client, stranger = rails.add_host(), rails.add_host(), rails.add_host()
    stranger.ip(f"address add {address_on(server, 1)}/24 dev eth1")
    load = Load(stage, server, client)
    with rails.cut("black-hole", server, 1):
        with rails.cut("link-down", client, 0):
            # Three from the peer itself would mean that it has ended.
            load.client.wait_until(lambda: resets_sent(stranger) >= 6, "go on calling the stranger")
        load.client.wait_until(lambda: load.moves, "migrate")
        load.finish()


@pytest.mark.parametrize("how", CUTS)
def test_rping_across_a_cut(rails, need, how):
    need("rping")
    server, client = rails.add_host(), rails.add_host()
    rping = ["--failover", "on", "--log", "info", "rping", "-C", 2000, "-S", 1000, "-V"]
    shape(client, CRAWL)
    serving = server.serve(*rping, "-s", port=PORT)
    pinging = client.start(*rping, "-c", "-a", server.address)
    pinging.wait_for_output("is connected")
    with rails.cut(how, client, 0):
        unshape(client)
        assert "the connection goes on" in pinging.finish()
        serving.finish()


def test_datagrams_across_a_cut(rails, need):
    """The program would wait for ever for a datagram that was lost."""
    need("ibv_ud_pingpong")
    server, client = rails.add_host(), rails.add_host()
    command = ["--failover", "on", "--log", "info", "ibv_ud_pingpong", "-g", 0, "-e", "-n", 20000]
    shape(client, CRAWL)
    serving = server.serve(*command, port=18515)
    pinging = client.start(*command, server.address)
    pinging.wait_until(lambda: re.search(r"data_segs_in:\d{3}", client.admin("ss", "-ti")), "start")
    with rails.cut("link-down", client, 0):
        unshape(client)
        assert "the connection goes on" in pinging.finish()
        serving.finish()


def connected(start, server_host, client_host, **settings):
    client, server = start(client_host, **settings), start(server_host, **settings)
    return connect(client, server, server_host.address, server.listen(server_host.address))


def test_with_every_path_gone_requests_fail_and_flush(rails, start):
    server, client = rails.add_host(), rails.add_host()
    near, _ = connected(start, server, client, failover_timeout_ms=700)
    near.receive(8)
    with rails.cut("black-hole", server, 0), rails.cut("black-hole", server, 1):
        began = time.monotonic()
        near.post(Op.SEND)
        near.post(Op.SEND)
        statuses = sorted(near.poll().status for _ in range(3))
        assert time.monotonic() - began > 0.7
    assert statuses[:2] == [Done.FLUSHED] * 2 and statuses[2] not in (Done.OK, Done.FLUSHED)
    assert near.wait_ended() == Status.CONNECTION_LOST
    assert "no path to the peer was found within 700 ms" in near.describe().cause


def test_a_dead_peer_is_not_waited_for(rails, stage):
    load = Load(stage, rails.add_host(), rails.add_host())
    load.server.signal(signal.SIGKILL)
    assert load.client.wait() == 1
    assert "the peer's process has ended" in load.client.output


def test_a_wrong_token_is_refused(rails, keep, start):
    server, client = rails.add_host(), rails.add_host()
    ends = connected(start, server, client, port_range=f"{SERVER_PORT}-{SERVER_PORT}")
    sockets = keep(Sockets(client))
    for call in bytes(20), os.urandom(20), b"short":
        with sockets.connect(server.address, SERVER_PORT) as caller:
            caller.sendall(b"MPA ID Req Frame" + struct.pack("!BBH", 0x05, 1, len(call)) + call)
            reply = caller.makefile("rb").read()
        assert reply[:16] == b"MPA ID Rep Frame" and reply[16] & 0x20 and len(reply) == 20
    exchange(*ends, 5000)


def test_one_end_alone_is_warned(rails, need):
    need("rping")
    server, client = rails.add_host(), rails.add_host()
    server.serve("rping", "-s", "-C", 1, port=PORT)
    output = client.run("--failover", "on", "rping", "-c", "-C", 1, "-a", server.address)
    assert "the peer has not asked for failover" in output


@pytest.mark.parametrize("first", ["::1", "2001:db8::99"], ids=["refusing", "silent"])
def test_a_name_falls_back_to_its_next_address(host, stage, first):
    names, program = host.directory / "hosts", stage.add("bench/mixed")
    names.write_text(f"{first} twofold\n{host.address} twofold\n")
    host.user = None  # it mounts that file, for itself alone
    server = host.serve(program, port=MIXED_PORT, roi=False)
    client = host.start("unshare", "--mount", "sh", "-c",
                        f"mount --bind {names} /etc/hosts && exec {program} twofold", roi=False,
                        env={"ROI_LOG": "info", "ROI_CONNECT_TIMEOUT_MS": "5000"})
    client.wait_for_output("running")
    client.signal(signal.SIGTERM)
    server.finish()
    assert re.search(rf"info: .*\[{first}\]:{MIXED_PORT}", client.finish())
    assert "error:" not in client.output


@pytest.fixture
def multipath(rails):
    hosts = rails.add_host(), rails.add_host()
    for host in hosts:
        host.env |= {"ROI_MULTIPATH": "on", "ROI_LOG": "info"}
        try:
            allow_multipath(host)
        except OSError as error:
            pytest.skip(f"this kernel has no MPTCP: {error}")
    return hosts


def test_multipath_uses_and_names_both_paths(rails, multipath, stage):
    server, client = multipath
    load = Load(stage, server, client)
    load.client.wait_for_output("uses 2 paths")
    paths = re.search(r"^paths 2: (.*)", load.finish(), re.MULTILINE)[1]
    assert sorted(re.sub(r":\d+", "", paths).split(", ")) == [
        f"{address_on(client, rail)} to {address_on(server, rail)}" for rail in (0, 1)]


def test_multipath_outlives_its_first_path(rails, multipath, stage):
    """It outlasts the peer timeout and the review that enforces it, which comes once a second."""
    for host in multipath:
        host.env["ROI_PEER_TIMEOUT_MS"] = "2500"
    load = Load(stage, *multipath)
    load.client.wait_for_output("uses 2 paths")
    with rails.cut("black-hole", multipath[0], 0):
        time.sleep(4.5)
        load.finish()


def test_multipath_says_why_it_has_one_path(multipath, stage):
    server, client = multipath
    server.admin("sh", "-c", "echo 0 >/proc/sys/net/mptcp/enabled")
    load = Load(stage, server, client)
    assert "paths 1:" in load.finish()
    assert "the peer did not agree to MPTCP" in load.client.output
    assert load.server.output.count("net.mptcp.enabled is 0") == 1
