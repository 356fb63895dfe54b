"""Channels that share a lane keep out of each other's way, and a peer gets only what it was given."""

import contextlib
import socket
from dataclasses import replace

import pytest

from iwarp import ENHANCED, READ_RESPONSE, ROI_CONSENT, ROI_TRUNKS, SEND, WRITE, Segment, Start, flip
from lab import LOOPBACK
from target import Done, Event, Op, Status, connect, exchange, noise
from test_listener_load import descriptors  # noqa: F401 (fixture)
from trunk_wire import (CONTROL_QUEUE, EXTENSION, HELLO, Channel, Close, Control, Lane, Terms, Word,
                        control, read_terms)

SIZE, LARGE = 100, 100000
MEGABYTE = 1 << 20
MAX_CHANNELS, MAX_LANES, BACKLOG, MAX_HANDSHAKES, READ_DEPTH = 1 << 17, 1024, 1024, 1024, 128


@pytest.fixture
def profile():
    return "roce"


def dial(lab, target, terms=None):
    """With no CRCs, which are slow to work out here."""
    return Lane(lab.peer(target.port), terms, crc=0)


@pytest.fixture
def target(lab):
    return lab.target(crc="off", vectors=1)


@pytest.fixture
def lane(lab, target):
    return dial(lab, target)


def write_to(region):
    return Segment(WRITE, noise(region.length), region.key, region.address)


def check_service(channel, end):
    """A channel's first Read is answered, and so all that came before it on the lane has been taken."""
    region = end.target.region(noise(SIZE))
    channel.send(channel.read_request(region.key, region.address, SIZE))
    assert channel.receive().segment == Segment(READ_RESPONSE, noise(SIZE), 0x51, 0x1000)


# Neighbours.

@pytest.fixture(params=["tcp", "shm"])
def neighbours(request, lab):
    """Two connections between two targets, on one lane."""
    client, server = (lab.target(link=request.param, lanes=1, log="off") for _ in range(2))
    first = connect(client, server, LOOPBACK, server.port)
    before = server.descriptors()
    second = connect(client, server, LOOPBACK, server.port)
    assert server.descriptors() <= before + 2  # its completion queue's
    return first, second


def test_a_channel_that_is_not_ready_holds_up_no_other(neighbours):
    (near, far), others = neighbours
    source = near.target.buffer(noise(50000))
    for _ in range(60):
        near.post(Op.SEND, source)
    exchange(*others, 10000)
    assert near.is_idle()
    inbox = far.receive(source.length)
    assert (near.poll().status, far.poll().status) == (Done.OK, Done.OK)
    far.target.expect(inbox, noise(50000))


def test_a_channel_in_error_harms_no_other(neighbours):
    (near, far), others = neighbours
    source, region = near.target.buffer(noise(50000)), far.target.region(50000)
    with far.target.stopped():
        for _ in range(60):
            near.post(Op.WRITE, source, region.key ^ 1, region.address)
    exchange(*others, 10000)
    assert [near.poll().status for _ in range(60)] == [Done.REMOTE_ACCESS] + [Done.FLUSHED] * 59


@pytest.mark.parametrize("leaver", ["sender", "receiver"])
def test_a_channel_destroyed_with_its_lane_full_harms_no_other(neighbours, leaver):
    (near, far), others = neighbours
    source, inbox = near.target.buffer(noise(LARGE)), far.target.buffer(LARGE)
    for _ in range(64):
        far.receive(inbox)
    with far.target.stopped():
        for _ in range(64):
            near.post(Op.SEND, source)
        if leaver == "sender":
            near.destroy()
    if leaver == "receiver":
        far.destroy()
    assert others[0].run(Op.WRITE) == Done.OK
    if leaver == "sender":
        far.wait_ended()
    far.target.expect(inbox, far.target.content(inbox))
    exchange(*others, 10000)


def test_a_channel_with_much_to_send_takes_turns(target, lane):
    (greedy, _), (modest, end) = lane.connect(target), lane.connect(target)
    region, memory = target.region(noise(2 * LARGE)), target.resident_bytes()
    greedy.send(*(greedy.read_request(region.key, region.address, region.length)
                  for _ in range(READ_DEPTH)))
    lane.socket.recv(1, socket.MSG_PEEK)
    end.post(Op.SEND)
    assert target.resident_bytes() <= memory + 4 * MEGABYTE
    ahead = 0
    while (frame := lane.read_frame()).channel != modest.number:
        ahead += frame.length
    assert frame.segment.opcode == SEND and ahead < READ_DEPTH * region.length // 2


def test_a_flood_of_reads_ends_its_channel_alone(target, lane):
    (flooder, end), neighbour = lane.connect(target), lane.connect(target)
    region, memory = target.region(LARGE), target.resident_bytes()
    flooder.send(*(flooder.read_request(region.key, region.address, LARGE) for _ in range(1000)))
    check_service(*neighbour)
    assert target.resident_bytes() <= memory + 4 * MEGABYTE
    while flooder.receive().control != Control.CLOSE:
        pass
    assert end.wait_ended() == Status.PROTOCOL_ERROR


def test_a_flood_that_finds_no_receive_is_not_kept(target, lane):
    (flooder, _), neighbour = lane.connect(target), lane.connect(target)
    memory = target.resident_bytes()
    for _ in range(200):
        flooder.send(flooder.untagged(SEND, bytes(LARGE)))
    check_service(*neighbour)
    flooder.expect(Control.NOT_READY)
    assert target.resident_bytes() <= memory + 4 * MEGABYTE


# Admission. The lab checks all memory when a test ends.

def test_a_channel_is_reached_only_on_its_own_lane(lab, target, lane):
    victim, region = lane.connect(target), target.region(SIZE)
    for other in dial(lab, target), dial(lab, target, lane.terms_to(Word.ADD, lane=2)):
        assert other.answer.word == Word.WELCOME
        intruder = Channel(other, victim[0].number)
        intruder.send(write_to(region))
        intruder.say(Control.ESTABLISHED)
        intruder.say(Control.CLOSE)
        assert other.open(door=1).expect(Control.CLOSE).immediate == Close.NO_DOOR
    check_service(*victim)


@pytest.mark.parametrize("state", ["unanswered", "rejected", "closed"])
def test_a_channel_that_is_not_open_places_nothing(target, lane, state):
    neighbour, region = lane.connect(target), target.region(SIZE)
    if state == "closed":
        channel, end = lane.connect(target)
        end.disconnect()
    else:
        channel, end = lane.open(), target.next_request()
    if state == "rejected":
        end.reject()
    channel.say(Control.ACCEPT)
    channel.say(Control.ESTABLISHED)
    channel.send(write_to(region))
    check_service(*neighbour)


def test_a_window_serves_one_channel_of_its_lane(target, lane):
    (owner, end), (other, other_end) = lane.connect(target), lane.connect(target)
    other.send(write_to(end.window(SIZE)))
    assert other_end.wait_ended() == Status.PROTOCOL_ERROR
    check_service(owner, end)


def test_a_listener_is_reached_only_by_its_own_door(lab, target, lane):
    second = Lane(lab.peer(target.listen(LOOPBACK)), Terms(token=lane.terms.token), crc=0).answer
    assert (second.word, second.name) == (Word.TWIN, lane.terms.name)
    assert second.door != lane.door and second.proof == bytes(16)
    for door in lane.door ^ 1, lane.door + 1, second.door ^ 1 << 63:
        assert lane.open(door=door).expect(Control.CLOSE).immediate == Close.NO_DOOR
    assert not target.event(Event.REQUEST, wait_ms=0)
    lane.open(door=second.door)
    target.next_request()


@pytest.mark.parametrize("first", ["calls", "is called"])
def test_a_peer_that_passes_on_terms_gets_no_channel_meant_for_another(lab, target, first):
    """It tells each of two processes what the other said, so that they seem to have a trunk."""
    client = lab.target(crc="off", lanes=1)
    if first == "calls":
        heard = dial(lab, client)
        heard.connect(client)
        told = dial(lab, target, replace(heard.answer, word=Word.FIRST, port=0))
    else:
        listener, place = lab.listener()
        client.dial(*place)
        peer, request = lab.answer(listener)
        peer.reply(Start(ENHANCED | ROI_CONSENT | ROI_TRUNKS, peer_to_peer=True, rtr={WRITE}), request)
        assert peer.receive().opcode == WRITE
        told = dial(lab, target, read_terms(peer))
        peer.send(Segment(EXTENSION, HELLO + bytes(told.answer), queue=CONTROL_QUEUE, msn=1))
        peer.read(1)
    told.connect(target)
    exchange(*connect(client, target, LOOPBACK, target.port), SIZE)


@pytest.mark.parametrize("word, number", [(Word.ADD, 2), (Word.RESUME, 0), (Word.POKE, 0)],
                         ids=["add", "resume", "poke"])
def test_nobody_joins_a_trunk_without_its_secret(lab, target, lane, word, number):
    victim, stranger = lane.connect(target), dial(lab, target)
    terms = lane.terms_to(word, lane=number)
    proofs = [flip(terms.proof, index) for index in range(16)]
    proofs += [bytes(16), lane.answer.proof, stranger.terms.proof]
    for forged in *(replace(terms, proof=proof) for proof in proofs), replace(terms, name=1):
        caller = dial(lab, target, forged)
        assert (caller.answer.word, caller.answer.proof) == (Word.UNKNOWN, bytes(16))
        assert not caller.answer.name and not caller.answer.door
        caller.peer.expect_end()
    check_service(*victim)


def test_a_call_that_was_overtaken_or_is_repeated_does_not_take_the_lane(lab, target, lane):
    channel, end = lane.connect(target)
    resumed = dial(lab, target, lane.terms_to(Word.RESUME, epoch=5))
    assert (resumed.answer.word, resumed.answer.received) == (Word.WELCOME, 2)
    lane.wait_for_reset()
    for epoch in 4, 5:
        assert dial(lab, target, lane.terms_to(Word.RESUME, epoch=epoch)).answer.word == Word.NOTED
    channel = Channel(resumed, channel.number)
    channel.expect(Control.RESUME)
    channel.say(Control.RESUME)
    check_service(channel, end)


def test_a_call_that_is_given_up_as_it_is_answered_does_not_end_the_lane(lab, target, lane):
    channel, end = lane.connect(target)
    abandoned = dial(lab, target, lane.terms_to(Word.RESUME, epoch=1))
    Channel(abandoned, channel.number).expect(Control.RESUME)
    abandoned.peer.socket.shutdown(socket.SHUT_WR)
    abandoned.wait_for_reset()
    resumed = dial(lab, target, lane.terms_to(Word.RESUME, epoch=2))
    assert resumed.answer.word == Word.WELCOME
    channel = Channel(resumed, channel.number)
    channel.expect(Control.RESUME)
    channel.say(Control.RESUME)
    check_service(channel, end)


def test_notices_that_were_not_counted_come_again(lab, target, lane):
    channel, _ = lane.connect(target)
    resumed = dial(lab, target, lane.terms_to(Word.RESUME, received=0))
    Channel(resumed, channel.number).expect(Control.ACCEPT)


@pytest.mark.parametrize("when", ["on the lane", "in a call"])
def test_counting_a_notice_that_was_not_sent_ends_the_lane(lab, target, lane, when):
    _, end = lane.connect(target)
    if when == "in a call":
        with contextlib.suppress(ConnectionResetError):
            dial(lab, target, lane.terms_to(Word.RESUME, received=2))
    else:
        lane.send(control(Control.ACK, 0, ack=2))
    assert end.wait_ended() == Status.PROTOCOL_ERROR and "was not sent" in end.describe().cause


# Limits.

@pytest.mark.parametrize("number", [0, 2, 3, 2 * MAX_CHANNELS, 2**32 - 2],
                         ids=["the lane's", "in use", "the other end's", "past the limit", "highest"])
def test_a_channel_number_that_is_not_the_peers_to_use_ends_the_lane(lab, target, lane, number):
    _, end = lane.connect(target)
    bystander = dial(lab, target).connect(target)
    lane.send(replace(lane.opening(), channel=number))
    assert end.wait_ended() == Status.PROTOCOL_ERROR and "cannot use" in end.describe().cause
    check_service(*bystander)


def test_channels_that_the_program_does_not_answer_are_bounded(target, lane):
    neighbour, memory = lane.connect(target), target.resident_bytes()
    count, held = 20000, BACKLOG + MAX_HANDSHAKES
    lane.send(*(lane.opening() for _ in range(count)))
    for _ in range(count - held):
        while (frame := lane.read_frame()).control == Control.ACK:
            pass
        assert (frame.control, frame.immediate) == (Control.CLOSE, Close.BUSY)
    assert target.resident_bytes() <= memory + 32 * MEGABYTE
    check_service(*neighbour)


def test_a_peer_that_never_counts_its_answers_loses_its_lane(target, lane):
    _, end = lane.connect(target)
    memory, opening = target.resident_bytes(), lane.opening(door=1)
    opens, closes = opening.encode(False), control(Control.CLOSE, opening.channel).encode(False)
    with pytest.raises(ConnectionError):
        for _ in range(2000):
            lane.socket.sendall((opens + closes) * 1000)
    assert end.wait_ended() == Status.PROTOCOL_ERROR
    assert "does not take the answers" in end.describe().cause
    assert target.resident_bytes() <= memory + 64 * MEGABYTE


def test_retiring_strands_that_never_were_ends_the_lane(target, lane):
    _, end = lane.connect(target)
    lane.send(replace(control(Control.RETIRE, 0), flags=0))
    assert end.wait_ended() == Status.PROTOCOL_ERROR and "never had" in end.describe().cause


def test_the_lanes_of_a_trunk_are_bounded(lab, descriptors, target, lane):  # noqa: F811
    """Each has a channel, since an idle one would close."""
    lane.connect(target)
    for number in range(1, MAX_LANES):
        added = dial(lab, target, lane.terms_to(Word.ADD, lane=2 * number))
        assert added.answer.word == Word.WELCOME
        added.open(door=lane.door)
    assert dial(lab, target, lane.terms_to(Word.ADD, lane=2 * MAX_LANES)).answer.word == Word.FULL
    assert dial(lab, target).answer.word == Word.WELCOME
