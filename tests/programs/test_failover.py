"""Connections that outlive their path. `--cuts 1000` runs all cuts, where CI runs a sample."""

import itertools
import random
import re
import signal
import struct
import time
from pathlib import Path

import pytest

from cutter import Cutter
from hosts import CUTS, Rails, address_on, allow_multipath, shape, unshape
from iwarp import Peer
from mixed_load import MIXED_PORT, Load
from sockets import Sockets
from target import Buffer, Done, Op, Status, Target, connect, exchange, noise
from trunk_wire import HEADER_SIZE, Lane, Terms, Word

PORT, CLIENT_PORT, SERVER_PORT = 7174, 40000, 41000
SEEDS, ALL_CUTS, PEER_TIMEOUT_MS = 4, 1000, 10000
# A caller's Request, RTR and hello. The answer is shorter.
START_UP_SIZE = 24 + 20 + 112
# At this rate a stock program needs over 15 s, and so is still running when its path is cut.
CRAWL = "1mbit"


@pytest.fixture
def start(keep, stage):
    return lambda host, **settings: keep(
        Target.start(host, stage.add("tests/target"), **settings))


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

    def post_round(self):
        near, far, data = self.near, self.far, noise(24, self.rounds)
        near.target.call("store", self.source.offset, data)
        far.receive(self.inbox)
        first, second = (Buffer(self.fetched.offset + at, 8) for at in (0, 8))
        near.post(Op.WRITE, self.source, self.region.key, self.region.address)
        near.post(Op.FETCH_ADD, first, self.counter.key, self.counter.address, atomic=[1])
        near.post(Op.READ, self.sink, self.region.key, self.region.address)
        near.post(Op.SEND, self.source)
        near.post(Op.FETCH_ADD, second, self.counter.key, self.counter.address, atomic=[1])

    def check_round(self):
        near, far, data = self.near, self.far, noise(24, self.rounds)
        assert [near.poll().status for _ in range(5)] == [Done.OK] * 5
        arrived = far.poll()
        assert (arrived.status, arrived.length) == (Done.OK, len(data))

        total = 2 * (self.rounds + 1)
        near.target.expect(self.fetched, struct.pack("=QQ", total - 2, total - 1))
        far.target.expect(self.counter, struct.pack("=Q", total))
        for end, buffers in (near, [self.source, self.sink]), (far, [self.region, self.inbox]):
            for buffer in buffers:
                end.target.expect(buffer, data)
        assert near.is_idle() and far.is_idle()
        self.rounds += 1


def run_round(works):
    for work in works:
        work.post_round()
    for work in works:
        work.check_round()
    for end in works[0].near, works[0].far:
        end.target.check_memory(512 * len(works))


@pytest.fixture
def relayed(network, keep, start):
    """Workloads between two ends that can reach each other only through a Cutter."""
    near_host, middle, far_host = (network.add_host() for _ in range(3))
    for host, other in (near_host, far_host), (far_host, near_host):
        host.ip(f"route add unreachable {other.address}", f"route add unreachable {other.address6}")
    sockets = keep(Sockets(middle))
    cutter = keep(Cutter(sockets, {
        sockets.listen(middle.address, port): (host.address, port)
        for host, port in [(far_host, PORT), (far_host, SERVER_PORT), (near_host, CLIENT_PORT)]}))

    def join(direction, channels=1, **settings):
        client = start(near_host, port_range=f"{CLIENT_PORT}-{CLIENT_PORT}", **settings)
        server = start(far_host, port_range=f"{SERVER_PORT}-{SERVER_PORT}", **settings)
        server.listen(far_host.address, PORT)
        works = [Workload(*connect(client, server, middle.address, PORT)) for _ in range(channels)]
        assert cutter.connections == settings.get("lanes", channels)
        return works, cutter, (near_host if direction == "requests" else far_host).address
    return join


@pytest.fixture
def stride(pytestconfig):
    """Between the offsets of a sample. It has no factor in common with a header's size."""
    return 1 if pytestconfig.getoption("cuts") >= ALL_CUTS else 23


def harm_each_offset(works, cutter, sender, stride=1, **how):
    for offset in itertools.count(0, stride):
        before = cutter.cuts
        cutter.arm(sender, offset, **how)
        run_round(works)
        if cutter.cuts == before:  # the round is shorter than that
            break
    cutter.arm(None)
    assert offset > 3 * HEADER_SIZE * len(works)


DIRECTIONS = pytest.mark.parametrize("direction", ["requests", "responses"])


@DIRECTIONS
def test_a_cut_at_every_byte(relayed, direction):
    harm_each_offset(*relayed(direction))


@pytest.mark.parametrize("settings", [{"lanes": 1}, {}], ids=["one lane", "a lane each"])
@DIRECTIONS
def test_cuts_among_several_channels(relayed, stride, direction, settings):
    harm_each_offset(*relayed(direction, channels=2, **settings), stride)


@DIRECTIONS
def test_late_bytes_on_the_old_path_change_nothing(relayed, stride, direction):
    works, cutter, sender = relayed(direction, failover="on")
    harm_each_offset(works, cutter, sender, stride, late=True)
    assert cutter.late_bytes


@pytest.mark.parametrize("failover", ["off", "on"])
@DIRECTIONS
def test_a_second_cut_while_the_lane_resumes(relayed, stride, direction, failover):
    works, cutter, sender = relayed(direction, failover=failover)
    offsets = range(0, START_UP_SIZE + HEADER_SIZE + 16, stride)
    for offset in offsets:
        cutter.arm(sender, 30, offset)
        run_round(works)
    cutter.arm(None)
    assert cutter.cuts == 2 * len(offsets)


@DIRECTIONS
def test_a_flipped_bit_is_repaired(relayed, stride, direction):
    harm_each_offset(*relayed(direction, channels=2, lanes=1), stride, flips=True)


def test_a_path_that_damages_every_header_ends_the_connection(relayed):
    # A relay that is held up for this long is a silent host, which is another cause.
    (work,), cutter, sender = relayed("requests", peer_timeout_ms=2000)
    cutter.spoil(sender, START_UP_SIZE)
    assert work.near.run(Op.WRITE) == Done.RETRY_EXCEEDED
    assert work.near.wait_ended() == Status.CONNECTION_LOST
    assert "keeps breaking" in work.near.describe().cause


@pytest.mark.parametrize("seed", range(SEEDS))
def test_random_cuts_under_load(rails, stage, pytestconfig, seed):
    hosts = rails.add_host(), rails.add_host()
    load, chance = Load(stage, *hosts), random.Random(seed)
    for _ in range(pytestconfig.getoption("cuts") // SEEDS):
        time.sleep(chance.uniform(0, 0.03))
        load.survive(rails.cut(chance.choice(CUTS), chance.choice(hosts), load.rail))
    # `make bench` holds each kind to its own time. Without failover a black hole would take this long.
    assert float(re.search(r"pause_ms (.*)", load.finish())[1]) < PEER_TIMEOUT_MS


def test_random_resets_under_load_with_default_settings(rails, stage, pytestconfig):
    server, client = hosts = rails.add_host(), rails.add_host()
    client.env["ROI_LOG"] = "info"
    load, chance = Load(stage, server, client, "--no-failover"), random.Random(1)
    for count in range(pytestconfig.getoption("cuts")):
        time.sleep(chance.uniform(0, 0.03))
        with rails.cut("reset", chance.choice(hosts), 0):
            load.client.wait_until(lambda: load.client.output.count("goes on with") > count, "resume")
    assert "migration" not in load.finish()


@pytest.mark.parametrize("seconds", [0, 2.5])
def test_an_idle_queue_pair_notices_no_outage(rails, start, seconds):
    """Both hosts forget the connection. After two seconds, the end that was called forgets the lane."""
    hosts = rails.add_host(), rails.add_host()
    near, far = (start(host).queue_pair() for host in hosts)
    near.ready(hosts[1].address, far.number)
    far.ready(hosts[0].address, near.number)
    exchange(near, far, 100)
    with rails.cut("black-hole", hosts[1], 0):
        with rails.cut("reset", hosts[0], 0), rails.cut("reset", hosts[1], 0):
            time.sleep(seconds)
    for ends in (near, far), (far, near):
        exchange(*ends, 100)
        assert ends[0].target.call("event", 0) is None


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
        assert "goes on with" in pinging.finish()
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
        assert "goes on with" in pinging.finish()
        serving.finish()


def connected(start, server_host, client_host, **settings):
    client, server = (start(host, failover="on", **settings) for host in (client_host, server_host))
    return connect(client, server, server_host.address, server.listen(server_host.address))


def test_with_every_path_gone_requests_fail_and_flush(rails, start):
    server, client = rails.add_host(), rails.add_host()
    near, _ = connected(start, server, client, failover_timeout_ms=700)
    near.receive(8)
    began = time.monotonic()  # the lane may be lost at the first cut
    with rails.cut("black-hole", server, 0), rails.cut("black-hole", server, 1):
        near.post(Op.SEND)
        near.post(Op.SEND)
        statuses = sorted(near.poll().status for _ in range(3))
        assert time.monotonic() - began > 0.7
    assert statuses[:2] == [Done.FLUSHED] * 2 and statuses[2] not in (Done.OK, Done.FLUSHED)
    assert near.wait_ended() == Status.CONNECTION_LOST
    assert "no path to its host was found" in near.describe().cause


def test_a_dead_peer_is_not_waited_for(rails, stage):
    load = Load(stage, rails.add_host(), rails.add_host())
    load.server.signal(signal.SIGKILL)
    assert load.client.wait() == 1
    assert "the peer's process has ended" in load.client.output


def test_a_wrong_name_is_refused(rails, keep, start):
    server, client = rails.add_host(), rails.add_host()
    ends = connected(start, server, client, port_range=f"{SERVER_PORT}-{SERVER_PORT}")
    sockets = keep(Sockets(client))
    for terms in Terms(Word.RESUME, epoch=1), Terms(Word.RESUME, epoch=1, name=0, proof=bytes(16)):
        caller = Lane(keep(Peer(sockets.connect(server.address, SERVER_PORT))), terms)
        assert caller.answer.word == Word.UNKNOWN
        caller.peer.expect_end()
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
def multipath(rails, need_mptcp):
    hosts = rails.add_host(), rails.add_host()
    for host in hosts:
        host.env |= {"ROI_MULTIPATH": "on", "ROI_LOG": "info"}
        allow_multipath(host)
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
