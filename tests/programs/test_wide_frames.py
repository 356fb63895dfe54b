"""A scripted peer that claims to be roi, and then sends bad hellos and bad wide frames."""

import random
import struct

import pytest

from iwarp import (CRC, ENHANCED, READ_RESPONSE, ROI_CONSENT, ROI_OFFER, SEND, TERMINATE, WRITE,
                   Segment, Start, crc32c, flip, terminate)
from target import GUARD, Done, Op, Status, noise

EXTENSION, CONTROL_QUEUE, ACK = 0xF, 4, 1
HELLO = b"roi!" + struct.pack(">HHI", 1, 0, 0)
# The DDP header, flags, control message, length, ack, message length, immediate data and target.
HEADER = struct.Struct(">18sBBIIIQI")
HEADER_SIZE = HEADER.size + 4
SMALL, LARGE = 100, 100000


@pytest.fixture
def profile():
    return "roce"


def greet(lab, target, hello=HELLO):
    request = Start(ENHANCED | CRC | ROI_OFFER, peer_to_peer=True, rtr={WRITE})
    peer, end, reply = lab.ask(target, request)
    assert reply.flags == ENHANCED | CRC | ROI_CONSENT
    peer.send(Segment(WRITE), Segment(EXTENSION, hello, queue=CONTROL_QUEUE, msn=1))
    return peer, end


def connect(lab, target, hello=HELLO):
    peer, end = greet(lab, target, hello)
    assert peer.receive().payload.startswith(HELLO)
    end.wait_connected()
    assert end.describe().peer_is_roi
    return peer, end


def wide(segment, control=0, ack=0, length=None, message_length=None):
    payload = segment.payload
    header = HEADER.pack(segment.header, 0, control, len(payload) if length is None else length, ack,
                         len(payload) if message_length is None else message_length, 0, 0)
    return header + crc32c(header) + (payload + crc32c(payload) if payload else b"")


def receive(peer):
    """The next frame's segment, and its acknowledgement."""
    header = peer.read(HEADER.size)
    assert peer.read(4) == crc32c(header)
    ddp, _, _, length, ack, *_ = HEADER.unpack(header)
    segment = Segment.decode(ddp)
    segment.payload = peer.read(length)
    assert not length or peer.read(4) == crc32c(segment.payload)
    return segment, ack


def expect_terminate(peer, *error):
    while (segment := receive(peer)[0]).opcode == EXTENSION:
        pass
    assert segment.opcode == TERMINATE
    assert segment.payload.hex() == terminate(*error).payload.hex()
    peer.expect_end()


def test_sound_frames_are_placed_and_acknowledged(lab):
    target = lab.target()
    peer, end = connect(lab, target)
    region, inbox = target.region(LARGE), end.receive(SMALL)
    peer.socket.sendall(wide(Segment(WRITE, noise(LARGE), region.key, region.address)) +
                        wide(peer.untagged(SEND, noise(SMALL))))
    while receive(peer)[1] != 2:
        pass
    assert end.poll().length == SMALL
    target.expect(region, noise(LARGE))
    target.expect(inbox, noise(SMALL))


def test_a_later_release_with_unknown_options_is_served(lab):
    connect(lab, lab.target(), b"roi!" + struct.pack(">HHIHH3s", 9, 0, 2**32 - 1, 999, 3, b"new"))


@pytest.mark.parametrize("hello", [b"", b"roi?" + HELLO[4:], HELLO + b"\0\1\0\2x", HELLO + bytes(2000)],
                         ids=["empty", "wrong magic", "option cut short", "too long"])
def test_a_bad_hello_ends_the_start_up(lab, hello):
    peer, end = greet(lab, lab.target(), hello)
    peer.expect_terminate(0x0206)
    assert end.wait_ended() == Status.PROTOCOL_ERROR


def test_a_peers_words_stay_text(lab):
    _, end = greet(lab, lab.target(), HELLO + struct.pack(">HH", 3, 8) + b"\x1b[2J\n%s\xff")
    end.wait_ended()
    cause = end.describe().cause
    assert "[2J" in cause and "%s" in cause and cause.isprintable()


@pytest.mark.parametrize("size", [SMALL, LARGE])
def test_a_corrupted_header_places_nothing(lab, size):
    target = lab.target(log="off")
    region = target.region(size + 256)
    frame = wide(Segment(WRITE, noise(size), region.key, region.address))
    for index in range(HEADER_SIZE):
        peer, _ = connect(lab, target)
        peer.socket.sendall(flip(frame, index))
        expect_terminate(peer, 0x2002)


@pytest.mark.parametrize("index", [HEADER_SIZE, -5, -1], ids=["first byte", "last byte", "CRC"])
@pytest.mark.parametrize("size", [SMALL, LARGE])
@pytest.mark.parametrize("opcode", [WRITE, SEND, READ_RESPONSE], ids=["Write", "Send", "Read Response"])
def test_a_corrupted_payload_is_never_delivered(lab, opcode, size, index):
    """A large one is placed as it comes, all but the last byte, on which programs spin."""
    target = lab.target()
    peer, end = connect(lab, target)
    region = target.region(size)
    segment = Segment(WRITE, noise(size), region.key, region.address)
    if opcode == READ_RESPONSE:
        end.post(Op.READ, region, 5, 0)
        segment = Segment(opcode, noise(size), *struct.unpack_from(">IQ", receive(peer)[0].payload))
    else:
        end.receive(region)
    if opcode == SEND:
        segment = peer.untagged(SEND, noise(size))
    frame = flip(wide(segment, ack=int(opcode == READ_RESPONSE)), index)
    peer.socket.sendall(frame[:-1])
    assert end.is_idle()
    peer.socket.sendall(frame[-1:])
    expect_terminate(peer, 0x2002)
    assert end.poll().status != Done.OK
    if size == LARGE:
        target.expect(region, target.content(region)[:-1])


def test_a_message_is_checked_whole_before_any_is_placed(lab):
    target = lab.target()
    peer, _ = connect(lab, target)
    region = target.region(2 * SMALL - 1)
    first = Segment(WRITE, noise(SMALL), region.key, region.address, last=False)
    peer.socket.sendall(wide(first, message_length=2 * SMALL))
    expect_terminate(peer, 0x1101, first)


@pytest.mark.parametrize("opcode", [WRITE, SEND], ids=["Write", "Send"])
def test_a_message_length_that_lies_does_not_lift_the_bounds(lab, opcode):
    target = lab.target()
    peer, end = connect(lab, target)
    region = end.receive(target.region(SMALL))
    segment = peer.untagged(SEND, noise(SMALL + 1)) if opcode == SEND else Segment(
        WRITE, noise(SMALL + 1), region.key, region.address)
    peer.socket.sendall(wide(segment, message_length=1))
    assert end.wait_ended() != Status.OK


def test_a_frame_past_the_limit_is_refused_by_its_header(lab):
    target = lab.target()
    peer, end = connect(lab, target)
    peer.socket.sendall(wide(Segment(WRITE), length=2**20 + 1))
    assert receive(peer)[0].payload[:2] == b"\x10\x00"
    assert end.wait_ended() == Status.PROTOCOL_ERROR


def test_a_key_revoked_in_the_middle_of_a_frame_places_no_more(lab):
    target = lab.target()
    peer, end = connect(lab, target)
    region = target.region(LARGE)
    frame = wide(Segment(WRITE, bytes(LARGE), region.key, region.address))
    peer.socket.sendall(frame[:HEADER_SIZE + 1000])
    while target.content(region)[999:1000] == GUARD:
        assert end.is_idle()
    target.deregister(region)
    peer.socket.sendall(frame[HEADER_SIZE + 1000:])
    assert end.wait_ended() != Status.OK
    target.expect(region, bytes(1000))


def test_an_acknowledgement_of_what_was_never_sent_completes_nothing(lab):
    peer, end = connect(lab, lab.target())
    end.post(Op.SEND)
    receive(peer)
    peer.socket.sendall(wide(Segment(EXTENSION, queue=CONTROL_QUEUE), ACK, ack=2))
    assert end.poll().status != Done.OK


def test_an_acknowledgement_does_not_stand_in_for_a_read_response(lab):
    target = lab.target()
    peer, end = connect(lab, target)
    end.post(Op.READ, target.buffer(8), 5, 0)
    receive(peer)
    peer.socket.sendall(wide(Segment(EXTENSION, queue=CONTROL_QUEUE), ACK, ack=1))
    peer.close()
    assert end.poll().status != Done.OK


def test_random_headers_with_good_crcs_stay_inside_what_was_granted(lab):
    target = lab.target(log="off")
    region, inbox = target.region(SMALL), target.buffer(SMALL)
    chance = random.Random(1)
    for _ in range(200):
        peer, end = connect(lab, target)
        end.receive(inbox)
        sound = wide(chance.choice([Segment(WRITE, noise(SMALL), region.key, region.address),
                                    peer.untagged(SEND, noise(SMALL)),
                                    peer.read_request(region.key, region.address, SMALL)]))
        header = sound[:HEADER.size]
        for _ in range(chance.randint(1, 3)):
            header = flip(header, chance.randrange(HEADER.size), 1 << chance.randrange(8))
        peer.socket.sendall(header + crc32c(header) + sound[HEADER_SIZE:])
        peer.close()
        end.wait_ended()
        end.destroy()
    for buffer in region, inbox:
        target.expect(buffer, target.content(buffer))
