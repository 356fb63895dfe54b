"""A scripted peer that claims to be roi, and then sends bad hellos and bad wide frames."""

import contextlib
import random
import socket
import struct

import pytest

from iwarp import READ_RESPONSE, SEND, WRITE, Segment, crc32c, flip, terminate
from target import GUARD, Done, Event, Op, Status, noise
from trunk_wire import (HEADER, HEADER_SIZE, HELLO, Control, Flag, Lane, Option, Terms, Word, greet,
                        option)

SMALL, LARGE = 100, 100000


@pytest.fixture
def profile():
    return "roce"


def connect(lab, target, hello=HELLO):
    channel, end = Lane(lab.peer(target.port), hello=hello).connect(target)
    assert end.describe().peer_is_roi
    return channel, end


def test_sound_frames_are_placed_and_acknowledged(lab):
    target = lab.target()
    peer, end = connect(lab, target)
    region, inbox = target.region(LARGE), end.receive(SMALL)
    peer.send(Segment(WRITE, noise(LARGE), region.key, region.address),
              peer.untagged(SEND, noise(SMALL)))
    peer.wait_for_ack(2)
    assert end.poll().length == SMALL
    target.expect(region, noise(LARGE))
    target.expect(inbox, noise(SMALL))


def test_a_later_release_with_unknown_options_is_served(lab):
    connect(lab, lab.target(), b"roi!" + struct.pack(">HHI", 9, 0, 2**32 - 1) + option(999, b"new"))


SOUND = HELLO + bytes(Terms())
BAD_HELLOS = {"empty": b"", "wrong magic": b"roi?" + SOUND[4:], "no terms": HELLO,
              "option cut short": SOUND + b"\0\1\0\2x", "too long": SOUND + bytes(2000),
              "terms cut short": HELLO + option(Option.LANE, bytes([Word.FIRST]) + bytes(62))}


@pytest.mark.parametrize("name", BAD_HELLOS)
def test_a_bad_hello_ends_the_start_up(lab, name):
    target = lab.target()
    greet(lab.peer(target.port), BAD_HELLOS[name]).expect_terminate(0x0206)
    assert not target.event(Event.REQUEST, wait_ms=0)


@pytest.mark.parametrize("name", ["empty", "wrong magic", "option cut short", "too long"])
def test_a_bad_hello_for_a_channel_ends_the_lane(lab, name):
    target = lab.target()
    peer, end = connect(lab, target)
    opening = peer.lane.opening()
    opening.segment.payload = BAD_HELLOS[name]
    peer.lane.send(opening)
    assert end.wait_ended() == Status.PROTOCOL_ERROR and "no valid hello" in end.describe().cause
    assert not target.event(Event.REQUEST, wait_ms=0)


def test_an_invitation_that_has_ended_draws_no_warning(lab, capfd):
    target = lab.target(link="shm")
    invitation = option(Option.SHM, bytes([3, 8]) + noise(30))
    peer = greet(lab.peer(target.port), SOUND + invitation)
    assert b"the caller has left" in peer.receive().payload
    peer.expect_end()
    assert "warning" not in capfd.readouterr().err


def test_a_peers_words_stay_text(lab, capfd):
    target = lab.target(log="info")
    greet(lab.peer(target.port), HELLO + option(Option.REFUSAL, b"\x1b[2J\n%s\xff")).expect_end()
    line, = (line for line in capfd.readouterr().err.splitlines() if "[2J" in line)
    assert "%s" in line and line.isprintable()


@pytest.mark.parametrize("size", [SMALL, LARGE])
def test_a_corrupted_header_places_nothing(lab, size):
    """Nobody can say whose frame it was, so the lane's connection is reset, to be resumed."""
    target = lab.target(log="off")
    region, frame = target.region(size + 256), None
    for index in range(HEADER_SIZE):
        peer, _ = connect(lab, target)
        frame = frame or peer.frame(Segment(WRITE, noise(size), region.key, region.address))
        with pytest.raises(ConnectionError):
            peer.socket.sendall(flip(frame, index))
            while peer.socket.recv(256):
                pass


def start_message(peer, end, opcode, size):
    """Gives the message's one segment, the `ack` that goes with it, and the memory that it fills."""
    region = end.target.region(size)
    if opcode == READ_RESPONSE:
        end.post(Op.READ, region, 5, 0)
        sink = struct.unpack_from(">IQ", peer.receive().segment.payload)
        return Segment(opcode, noise(size), *sink), 1, region
    if opcode == SEND:
        end.receive(region)
        return peer.untagged(SEND, noise(size)), 0, region
    return Segment(WRITE, noise(size), region.key, region.address), 0, region


OPCODES = pytest.mark.parametrize("opcode", [WRITE, SEND, READ_RESPONSE],
                                  ids=["Write", "Send", "Read Response"])


@pytest.mark.parametrize("index", [HEADER_SIZE, -5, -1], ids=["first byte", "last byte", "CRC"])
@pytest.mark.parametrize("size", [SMALL, LARGE])
@OPCODES
def test_a_corrupted_payload_is_never_delivered(lab, opcode, size, index):
    """A large one is placed as it comes, all but the last byte, on which programs spin."""
    target = lab.target()
    peer, end = connect(lab, target)
    segment, ack, region = start_message(peer, end, opcode, size)
    sound = peer.frame(segment, ack=ack)
    frame = flip(sound, index)
    peer.socket.sendall(frame[:-1])
    assert end.is_idle()
    peer.socket.sendall(frame[-1:])
    word = peer.expect(Control.RESUME)
    assert (word.ack, word.segment.offset, word.segment.msn, word.segment.stag) == (0, 0, 0, 0)
    assert word.immediate == 1 and end.is_idle()
    assert target.content(region).endswith(GUARD * (size if size == SMALL else 1))

    peer.say(Control.RESUME, ack=ack)
    peer.socket.sendall(sound)
    if opcode == WRITE:
        peer.wait_for_ack(1)
    else:
        assert end.poll().status == Done.OK
    target.expect(region, noise(size))


@OPCODES
def test_a_payload_that_is_corrupted_each_time_ends_its_connection_alone(lab, opcode):
    target = lab.target()
    peer, end = connect(lab, target)
    neighbour, _ = peer.lane.connect(target)
    segment, ack, _ = start_message(peer, end, opcode, SMALL)
    frame = flip(peer.frame(segment, ack=ack), HEADER_SIZE)
    peer.say(Control.ACK, ack=ack)  # which would count as progress, if it came later
    for _ in range(7):
        peer.socket.sendall(frame)
        peer.expect(Control.RESUME)
        peer.say(Control.RESUME, ack=ack)
    peer.socket.sendall(frame)
    peer.expect_terminate(0x2002)
    assert end.wait_ended() != Status.OK and "CRC is wrong each time" in end.describe().cause
    assert opcode == WRITE or end.poll().status != Done.OK
    neighbour.send(Segment(WRITE))
    neighbour.wait_for_ack(1)


def test_lost_connections_do_not_count_as_corruption(lab):
    target = lab.target()
    peer, end = connect(lab, target)
    end.post(Op.SEND, target.buffer(noise(SMALL)))
    peer.receive()
    first = peer.lane
    for epoch in range(1, 9):
        peer.lane = Lane(lab.peer(target.port), first.terms_to(Word.RESUME, epoch=epoch))
        peer.socket = peer.lane.socket
        peer.expect(Control.RESUME)
    peer.say(Control.RESUME)
    peer.receive()
    segment, _, _ = start_message(peer, end, WRITE, SMALL)
    peer.socket.sendall(flip(peer.frame(segment), -1))
    assert peer.expect(Control.RESUME).immediate == 1


def test_a_lost_response_is_not_blamed_for_a_later_refusal(lab):
    target = lab.target()
    peer, end = connect(lab, target)
    segment, ack, _ = start_message(peer, end, READ_RESPONSE, SMALL)
    end.post(Op.WRITE, target.buffer(8), 5, 0)
    peer.receive()
    peer.socket.sendall(flip(peer.frame(segment, ack=ack), -1))
    peer.send(terminate(0x1100), ack=ack, flags=Flag.NOTICE)
    assert [end.poll().status for _ in range(2)] == [Done.RETRY_EXCEEDED, Done.FLUSHED]


def test_a_copied_payload_is_proven_before_any_is_placed(lab):
    peer, end = connect(lab, lab.target())
    segment, _, _ = start_message(peer, end, WRITE, LARGE)
    peer.socket.sendall(flip(peer.frame(segment, flags=Flag.COPIED), -1))
    peer.expect(Control.RESUME)


def test_what_the_peer_found_corrupted_is_sent_again_from_a_copy(lab):
    peer, end = connect(lab, lab.target())
    end.post(Op.SEND, end.target.buffer(noise(SMALL)))
    first = peer.receive()
    peer.say(Control.RESUME, immediate=1)
    peer.expect(Control.RESUME)
    second = peer.receive()
    assert second.segment == first.segment and second.flags & ~first.flags & Flag.COPIED
    peer.say(Control.ACK, ack=1)
    assert end.poll().status == Done.OK


@pytest.mark.parametrize("claim", [{"offset": SMALL}, {"ack": 1, "offset": 1}, {"ack": 2}, {"msn": 1},
                                   {"stag": 1}], ids=str)
def test_resuming_from_a_place_that_was_not_reached_ends_the_connection(lab, claim):
    peer, end = connect(lab, lab.target())
    end.post(Op.SEND, end.target.buffer(noise(SMALL)))
    peer.receive()
    peer.say(Control.RESUME, **claim)
    assert end.wait_ended() == Status.PROTOCOL_ERROR


def test_a_message_is_checked_whole_before_any_is_placed(lab):
    target = lab.target()
    peer, _ = connect(lab, target)
    region = target.region(2 * SMALL - 1)
    first = Segment(WRITE, noise(SMALL), region.key, region.address, last=False)
    peer.send(first, message_length=2 * SMALL)
    peer.expect_terminate(0x1101, first)


@pytest.mark.parametrize("opcode", [WRITE, SEND], ids=["Write", "Send"])
def test_a_message_length_that_lies_does_not_lift_the_bounds(lab, opcode):
    target = lab.target()
    peer, end = connect(lab, target)
    region = end.receive(target.region(SMALL))
    segment = peer.untagged(SEND, noise(SMALL + 1)) if opcode == SEND else Segment(
        WRITE, noise(SMALL + 1), region.key, region.address)
    peer.send(segment, message_length=1)
    assert end.wait_ended() != Status.OK


@pytest.mark.parametrize("flags, most", [(0, 1 << 20), (Flag.COPIED, 120 << 10),
                                         (Flag.NOTICE, 120 << 10)])
def test_a_frame_past_the_limit_is_refused_by_its_header(lab, flags, most):
    peer, end = connect(lab, lab.target())
    peer.send(Segment(WRITE), flags=flags, length=most + 1)
    assert end.wait_ended() == Status.PROTOCOL_ERROR and "bad frame" in end.describe().cause
    peer.lane.wait_for_reset()


@pytest.mark.parametrize("what", ["key", "queue pair"])
def test_what_is_destroyed_in_the_middle_of_a_frame_takes_no_more(lab, what):
    target = lab.target()
    peer, end = connect(lab, target)
    neighbour, _ = peer.lane.connect(target)
    region, beside = target.region(LARGE), target.region(SMALL)
    frame = peer.frame(Segment(WRITE, bytes(LARGE), region.key, region.address))
    peer.socket.sendall(frame[:HEADER_SIZE + 1000])
    while target.content(region)[999:1000] == GUARD:
        assert end.is_idle()
    if what == "key":
        target.deregister(region)
    else:
        end.destroy()
    peer.socket.sendall(frame[HEADER_SIZE + 1000:])
    neighbour.send(Segment(WRITE, noise(SMALL), beside.key, beside.address))
    neighbour.wait_for_ack(1)
    assert what != "key" or end.wait_ended() != Status.OK
    target.expect(region, bytes(1000))
    target.expect(beside, noise(SMALL))


def test_an_acknowledgement_of_what_was_never_sent_completes_nothing(lab):
    peer, end = connect(lab, lab.target())
    end.post(Op.SEND)
    peer.receive()
    peer.say(Control.ACK, ack=2)
    assert end.poll().status != Done.OK


def test_an_acknowledgement_does_not_stand_in_for_a_read_response(lab):
    target = lab.target()
    peer, end = connect(lab, target)
    end.post(Op.READ, target.buffer(8), 5, 0)
    peer.receive()
    peer.say(Control.ACK, ack=1)
    peer.say(Control.CLOSE)
    assert end.poll().status != Done.OK


def test_random_headers_with_good_crcs_stay_inside_what_was_granted(lab):
    target = lab.target(log="off")
    region, inbox = target.region(SMALL), target.buffer(SMALL)
    chance = random.Random(1)
    for _ in range(200):
        peer, end = connect(lab, target)
        end.receive(inbox)
        sound = peer.frame(chance.choice([Segment(WRITE, noise(SMALL), region.key, region.address),
                                          peer.untagged(SEND, noise(SMALL)),
                                          peer.read_request(region.key, region.address, SMALL)]))
        header = sound[:HEADER.size]
        for _ in range(chance.randint(1, 3)):
            header = flip(header, chance.randrange(HEADER.size), 1 << chance.randrange(8))
        peer.socket.sendall(header + crc32c(header) + sound[HEADER_SIZE:])
        with contextlib.suppress(OSError):  # it may have been reset
            peer.socket.shutdown(socket.SHUT_WR)
        end.wait_ended()
        end.destroy()
        peer.socket.close()
    for buffer in region, inbox:
        target.expect(buffer, target.content(buffer))
