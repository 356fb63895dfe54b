"""Thousands of useless connections, or one greedy one, keep nobody else from being served."""

import contextlib
import random
import resource
import select
import socket
import struct
import threading
import time

import pytest

from iwarp import ENHANCED, REJECTED, REQUEST, TERMINATE, WRITE, Segment, Start
from lab import LOOPBACK
from sockets import Sockets
from target import Done, Event, Op, Status, Target, connect, eventually, exchange, noise
from trunk_wire import Close, Control, Lane, Option, options_of

CONNECTIONS, WAVES = 5000, 5
MAX_HANDSHAKES = BACKLOG = 1024
MEGABYTE = 1 << 20
NOWHERE = 0x21  # a queue pair number that names no port, so nothing is dialled for it
NO_QUEUE_PAIR, WRONG_PEER, WRONG_PSN, BUSY = 1, 3, 4, 6


@pytest.fixture
def profile():
    return "roce"


@pytest.fixture
def descriptors():
    before = resource.getrlimit(resource.RLIMIT_NOFILE)
    if before[1] < CONNECTIONS + 200:
        pytest.skip(f"the hard limit of {before[1]} descriptors is too low")
    resource.setrlimit(resource.RLIMIT_NOFILE, (before[1], before[1]))
    yield
    resource.setrlimit(resource.RLIMIT_NOFILE, before)


class Crowd:
    """Connections that are silent, slow, cut off or garbled, in turn."""

    def __init__(self, lab, port):
        self._lab, self._port = lab, port
        self._chance = random.Random(1)
        self._open, self._slow = [], []
        self._request = Start(private_data=bytes(500)).encode(REQUEST)
        self._dripped = 0

    def grow(self, count):
        for number in range(count):
            connection = self._lab.sockets.connect(LOOPBACK, self._port)
            self._open.append(connection)
            part = self._request[:self._chance.randrange(len(self._request))]
            with contextlib.suppress(ConnectionError):
                if number % 4 == 1:
                    connection.send(self._request[:self._dripped])
                    self._slow.append(connection)
                elif number % 4 == 2:
                    connection.send(part)
                    connection.close()
                elif number % 4 == 3:
                    connection.send(part[:16] + self._chance.randbytes(600))

    def drip(self):
        for connection in self._slow:
            with contextlib.suppress(ConnectionError):
                connection.send(self._request[self._dripped:self._dripped + 1])
        self._dripped += 1

    def close(self):
        for connection in self._open:
            connection.close()


def besiege(lab, server, port, serve):
    """The crowd stays connected to the end: the listener has to shed it by itself."""
    def serve_a_good_client():
        with lab.passer_by() as client:  # an earlier one would have its trunk already
            serve(client)

    serve_a_good_client()
    descriptors, memory = server.descriptors(), server.resident_bytes()
    crowd = lab.keep(Crowd(lab, port))
    for _ in range(WAVES):
        crowd.grow(CONNECTIONS // WAVES)
        crowd.drip()
        serve_a_good_client()
        assert server.descriptors() <= descriptors + MAX_HANDSHAKES + 16
        assert server.resident_bytes() <= memory + 8 * MEGABYTE

    def is_shed():
        crowd.drip()
        return server.descriptors() <= descriptors

    eventually(is_shed, "descriptors did not come back")
    # The allocator may keep what was freed, but then another crowd needs no more.
    memory = server.resident_bytes()
    crowd.close()
    lab.keep(Crowd(lab, port)).grow(CONNECTIONS // WAVES)
    serve_a_good_client()
    assert server.resident_bytes() <= memory + 4 * MEGABYTE


def test_a_programs_listener(lab, descriptors):
    server = lab.target(handshake_timeout_ms=1500, vectors=1)

    def serve(client):
        ends = connect(client, server, LOOPBACK, server.port)
        exchange(*ends, 1000)
        for end in ends:
            end.destroy()

    besiege(lab, server, server.port, serve)


def connect_by_hand(client, server):
    near, far = client.queue_pair(), server.queue_pair()
    near.ready(LOOPBACK, far.number)
    far.ready(LOOPBACK, near.number)
    return near, far


def open_to_calls(server):
    """A queue pair that is not ready, in a process that listens since another is."""
    server.queue_pair().ready(LOOPBACK, NOWHERE)
    return server.queue_pair()


def test_queue_pairs_take_no_calls_until_one_names_a_peer(network, stage, keep):
    host = network.add_host()
    target = keep(Target.start(host, stage.add("tests/target")))
    port = target.listen(LOOPBACK)
    before = host.listening_ports()
    end = target.queue_pair()
    assert port in before and host.listening_ports() == before
    end.ready(LOOPBACK, 0x654321)
    assert host.listening_ports() == before | {end.number >> 8}


@pytest.mark.parametrize("hosts", [1, 2])
def test_a_request_waits_for_a_process_that_has_named_no_peer_yet(network, stage, keep, hosts):
    here = network.add_host()
    there = here if hosts == 1 else network.add_host()
    program = stage.add("tests/target")
    near, far = (keep(Target.start(host, program)).queue_pair() for host in (here, there))
    near.ready(there.address, far.number)
    far_ready = threading.Timer(1.2, far.ready, (here.address, near.number))  # after any retries
    far_ready.start()
    assert near.run(Op.WRITE) == Done.OK
    far_ready.join()


def test_the_listener_behind_queue_pair_numbers(lab, descriptors):
    server = lab.target(handshake_timeout_ms=1500, vectors=1)
    port = open_to_calls(server).number >> 8

    def serve(client):
        ends = connect_by_hand(client, server)
        assert ends[1].number >> 8 == port
        exchange(*ends, 1000)
        for end in ends:
            end.destroy()

    besiege(lab, server, port, serve)


def call(lane, target_number, source_number, psn):
    """A channel that asks for a queue pair, with the dial message of docs/wire.md."""
    return lane.open(struct.pack(">4sBBHIII", b"\x89roi", 1, 1, 0xFFFF, target_number, source_number,
                                 psn))


def refusal(channel):
    answer = channel.receive()
    if answer.control == Control.ACCEPT:
        return None
    assert (answer.control, answer.immediate) == (Control.CLOSE, Close.REJECTED)
    return options_of(answer.segment.payload)[Option.PRIVATE_DATA][-1]


def test_a_queue_pair_takes_only_the_peer_that_it_names(lab):
    server = lab.target()
    named, elsewhere = server.queue_pair(), server.queue_pair()
    named.ready(LOOPBACK, 0x123456)
    elsewhere.ready("192.0.2.99", 0x123456)
    lane = Lane(lab.peer(named.number >> 8))
    assert refusal(call(lane, named.number ^ 0x80, 0x123456, 0)) == NO_QUEUE_PAIR
    assert refusal(call(lane, elsewhere.number, 0x123456, 0)) == WRONG_PEER
    assert refusal(call(lane, named.number, 0x123457, 0)) == WRONG_PEER
    assert refusal(call(lane, named.number, 0x123456, 1)) == WRONG_PSN
    assert refusal(call(lane, named.number, 0x123456, 0)) is None


def test_calls_that_wait_for_a_queue_pair_are_bounded(lab):
    server = lab.target()
    number = open_to_calls(server).number
    lanes = [Lane(lab.peer(number >> 8)) for _ in range(2)]
    for lane in lanes:
        callers = [call(lane, number, 0x123456, 0) for _ in range(25)]
        assert [refusal(caller) for caller in callers[:-4]] == [BUSY] * 21


def test_a_stranger_is_not_given_a_queue_pair(lab):
    server, client = lab.target(), lab.target()
    near, far = connect_by_hand(client, server)
    lane = Lane(lab.peer(far.number >> 8))
    for private_data in b"", noise(16), noise(508):
        assert lane.open(private_data).expect(Control.CLOSE).immediate == Close.REJECTED
        stranger = lab.peer(far.number >> 8)
        stranger.request(Start(private_data=private_data))
        assert stranger.read_reply().flags & REJECTED
        stranger.expect_end()
    exchange(near, far, 1000)


def test_requests_that_the_program_does_not_answer_are_bounded(lab, descriptors):
    server = lab.target(log="off")
    before = server.descriptors()
    peers = [lab.peer(server.port) for _ in range(1500)]
    for peer in peers:
        with contextlib.suppress(ConnectionError):
            peer.request(Start())
    requests = 0
    while server.event(Event.REQUEST, wait_ms=200):
        requests += 1
    assert 0 < requests <= BACKLOG
    for peer in peers:
        peer.close()
    eventually(lambda: server.descriptors() <= before, "descriptors did not come back")


def test_a_listener_outlives_running_out_of_descriptors(lab):
    server, client = lab.target(log="off"), lab.target()
    server.limit_descriptors(server.descriptors() + 20)
    lab.keep(Crowd(lab, server.port)).grow(200)
    exchange(*connect(client, server, LOOPBACK, server.port), 1000)


@pytest.mark.parametrize("silent", range(12, 20))
def test_silent_callers_leave_the_program_descriptors_to_serve_with(lab, silent):
    server, client = lab.target(log="off"), lab.target()
    server.limit_descriptors(server.descriptors() + 20)
    for _ in range(silent):
        lab.peer(server.port)
    exchange(*connect(client, server, LOOPBACK, server.port), 1000)


def test_callers_that_have_asked_keep_the_last_descriptors(lab):
    server = lab.target()
    server.limit_descriptors(server.descriptors() + 20)
    with server.stopped():
        peers = [lab.peer(server.port) for _ in range(13)]
        for peer in peers:
            peer.request(Start())
    for _ in peers:
        server.next_request()


def test_a_call_to_a_process_with_no_descriptors_fails_soon(lab, capfd):
    server, client = lab.target(), lab.target()
    near, far = client.queue_pair(), open_to_calls(server)
    server.limit_descriptors(server.descriptors())
    far.ready(LOOPBACK, near.number)
    near.ready(LOOPBACK, far.number)
    began = time.monotonic()
    assert near.run(Op.WRITE) != Done.OK
    assert time.monotonic() - began < 10
    log = capfd.readouterr().err
    assert "Too many open files" in log and "it may be out of descriptors" in log


def test_the_last_descriptor_serves_a_caller(lab):
    server, client = lab.target(), lab.target()
    near, far = client.queue_pair(), open_to_calls(server)
    server.limit_descriptors(server.descriptors() + 1)
    far.ready(LOOPBACK, near.number)
    near.ready(LOOPBACK, far.number)
    exchange(near, far, 1000)


def test_a_lane_that_falls_idle_gives_its_descriptor_to_a_caller(lab):
    server = lab.target(log="off")
    channel, _ = Lane(lab.peer(server.port)).connect(server)
    server.limit_descriptors(server.descriptors())
    lab.peer(server.port).expect_end()
    channel.say(Control.CLOSE)
    channel.expect(Control.CLOSE)
    lab.peer(server.port).request(Start())
    server.next_request()


def test_requests_that_have_ended_unanswered_are_bounded(lab, descriptors):
    server = lab.target(log="off")
    for _ in range(BACKLOG):
        with contextlib.closing(lab.peer(server.port)) as peer:
            peer.request(Start())
            peer.socket.shutdown(socket.SHUT_WR)
            assert peer.socket.recv(1) == b""
    peer = lab.peer(server.port)
    peer.request(Start())
    for _ in range(BACKLOG):
        last = server.next_request()
    assert not server.event(Event.REQUEST, wait_ms=50)
    last.destroy()
    server.next_request().destroy()
    assert peer.read_reply().flags & REJECTED


def test_interface_lo_keeps_a_program_to_its_host(network, stage, capfd):
    a, b = network.add_host(), network.add_host()
    with contextlib.ExitStack() as stack:
        target = stack.enter_context(contextlib.closing(
            Target.start(a, stage.add("tests/target"), interface="lo", link="tcp")))
        here, there = (stack.enter_context(contextlib.closing(Sockets(host))) for host in (a, b))
        end = open_to_calls(target)
        for port in end.number >> 8, target.listen("0.0.0.0"):
            here.connect(LOOPBACK, port).close()
            with there.socket() as outsider, pytest.raises(ConnectionRefusedError):
                outsider.connect((a.address, port))

        listener = stack.enter_context(there.listen(b.address))
        end.ready(b.address, listener.getsockname()[1] << 8)
        assert end.run(Op.WRITE) != Done.OK
        assert f"the interface or nics setting excludes {a.address}" in capfd.readouterr().err
        assert not select.select([listener], [], [], 0)[0]


def test_a_port_that_does_not_answer_is_named(network, stage, capfd):
    a, b = network.add_host(), network.add_host()
    b.ip(f"route add blackhole {a.address}/32")
    target = Target.start(a, stage.add("tests/target"), connect_timeout_ms=100)
    with contextlib.closing(target):
        end = target.queue_pair()
        end.ready(b.address, 40000 << 8, timeout=10)
        assert end.run(Op.WRITE) != Done.OK
    assert f"{b.address}:40000 did not answer within 100 ms; a firewall" in capfd.readouterr().err


def flood(peer, region):
    """Sends Read Requests, and reads nothing, until the target stops taking them."""
    peer.socket.settimeout(1)
    with contextlib.suppress(TimeoutError, ConnectionError):
        for _ in range(50):
            peer.send(*(peer.read_request(region.key, region.address, region.length)
                        for _ in range(200)))


def test_a_read_flood_stalls_no_other_connection(lab):
    server, client = lab.target(vectors=1, crc="off"), lab.target()
    ends = connect(client, server, LOOPBACK, server.port)
    region = server.region(100000)
    memory = server.resident_bytes()
    peer, end = lab.connect(server, Start(ENHANCED, ord=128))
    flood(peer, region)
    exchange(*ends, 10000)
    assert server.resident_bytes() <= memory + 2 * MEGABYTE
    assert end.wait_ended() == Status.PROTOCOL_ERROR
    peer.socket.settimeout(20)
    while (segment := peer.receive()).opcode != TERMINATE:
        pass
    assert segment.payload[:2] == b"\x02\x07"


def test_reads_within_the_depth_that_are_never_taken_stall_no_other_connection(lab):
    server, client = lab.target(vectors=1, crc="off"), lab.target()
    region = server.region(noise(100000))
    memory = server.resident_bytes()
    greedy = [lab.connect(server, Start(ENHANCED, ord=128))[0] for _ in range(8)]
    for peer in greedy:
        peer.send(*(peer.read_request(region.key, region.address, region.length) for _ in range(128)))
    exchange(*connect(client, server, LOOPBACK, server.port), 10000)
    assert server.resident_bytes() <= memory + 4 * MEGABYTE
    assert all(greedy[0].receive_message().payload == noise(100000) for _ in range(128))


def test_a_peer_that_never_closes_after_a_terminate_is_dropped(lab):
    server = lab.target(peer_timeout_ms=300, vectors=1, log="off")
    lab.connect(server)
    before = server.descriptors()
    peer, end = lab.connect(server)
    peer.send(Segment(WRITE, b"x"))
    end.wait_ended()
    eventually(lambda: server.descriptors() <= before, "the connection was kept")
