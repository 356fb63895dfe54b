"""Every RDMAP message, to and from a standard peer."""

import socket
import sys
from dataclasses import replace

import pytest

from iwarp import (ALL_ONES, ATOMIC_BODY, ATOMIC_REQUEST, ATOMIC_RESPONSE, ATOMIC_RESULT, COMPARE_SWAP,
                   CRC, ENHANCED, FETCH_ADD, IMMEDIATE, IMMEDIATE_SOLICITED, MARKERS, READ_BODY,
                   READ_REQUEST, READ_RESPONSE, SEND, SEND_INVALIDATE, SEND_SOLICITED,
                   SEND_SOLICITED_INVALIDATE, WRITE, Peer, Segment, Start, flip)
from target import NOTHING, Arrived, Done, Op, Post, Status, noise

SIZES = [0, 1, 2, 3, 4, 474, 490, 494, 498, 1000, 8193, 40000]
SENDS = [
    (SEND, 0, 0),
    (SEND_SOLICITED, Post.SOLICITED, Arrived.SOLICITED),
    (SEND_INVALIDATE, Post.INVALIDATE, Arrived.INVALIDATED),
    (SEND_SOLICITED_INVALIDATE, Post.SOLICITED | Post.INVALIDATE,
     Arrived.SOLICITED | Arrived.INVALIDATED),
]


def cut(message, size):
    """The message as segments of at most this size."""
    starts = range(0, len(message.payload) or 1, size)
    return [replace(message, offset=message.offset + at, payload=message.payload[at:at + size],
                    last=at == starts[-1]) for at in starts]


@pytest.fixture(params=["plain", "crc", "markers", "crc and markers"])
def framed(request, lab):
    """A connection with each framing, in both directions."""
    crc, markers = "crc" in request.param, "markers" in request.param
    target = lab.target(crc="on" if crc else "off", markers="on" if markers else "off")
    peer, end = lab.connect(target, Start(ENHANCED | CRC * crc | MARKERS * markers))
    assert (peer.crc, peer.sends_markers) == (crc, markers)
    return target, peer, end


def test_the_peer_writes_reads_and_sends(framed):
    target, peer, end = framed
    for size in SIZES:
        data, region, inbox = noise(size), target.region(size + 1), end.receive(size)
        peer.send(*cut(Segment(WRITE, data, region.key, region.address + 1), 9001),
                  peer.read_request(region.key, region.address + 1, size),
                  *cut(peer.untagged(SEND, data), 9001))
        assert peer.receive_message() == Segment(READ_RESPONSE, data, 0x51, 0x1000)
        arrived = end.poll()
        assert (arrived.id, arrived.status, arrived.length) == (inbox.offset, Done.OK, size)
        target.expect(region, data, at=1)
        target.expect(inbox, data)


def test_the_target_writes_reads_and_sends(framed):
    target, peer, end = framed
    for msn, size in enumerate(SIZES, 1):
        data = noise(size)
        source, sink = target.buffer(data), target.buffer(size)
        end.post(Op.WRITE, source, 0x1234, 2**40)
        assert peer.receive_message() == Segment(WRITE, data, 0x1234, 2**40)
        end.post(Op.SEND, source)
        assert peer.receive_message() == Segment(SEND, data, queue=0, msn=msn)
        end.post(Op.READ, sink, 0x4321, 2**41)
        request = peer.receive()
        *place, length, stag, offset = READ_BODY.unpack(request.payload)
        assert (request.opcode, request.queue, request.msn) == (READ_REQUEST, 1, msn)
        assert (length, stag, offset) == (size, 0x4321, 2**41)
        peer.send(*cut(Segment(READ_RESPONSE, data, *place), 9001))
        done = [end.poll() for _ in range(3)]
        assert [(each.opcode, each.status) for each in done] == [
            (Op.WRITE, Done.OK), (Op.SEND, Done.OK), (Op.READ, Done.OK)]
        target.expect(sink, data)


def test_a_marker_may_fall_anywhere_in_a_frame(lab):
    """Frames of 36 bytes put one before the length, the CRC, and each word between them."""
    target = lab.target(markers="on")
    peer, end = lab.connect(target, Start(ENHANCED | CRC | MARKERS))
    region, source = target.region(16 * 128), target.buffer(noise(16))
    for at in range(0, region.length, 16):
        peer.send(Segment(WRITE, noise(16), region.key, region.address + at))
        target.expect(region, noise(16), at)
        assert end.run(Op.WRITE, source, 1, at) == Done.OK
        assert peer.receive() == Segment(WRITE, noise(16), 1, at)
    peer.synchronise()


def test_frames_may_come_a_byte_at_a_time(framed):
    target, peer, end = framed
    inbox = end.receive(601)
    for byte in peer.frame(peer.untagged(SEND, noise(601))):
        assert end.is_idle()
        peer.socket.send(bytes([byte]))
    assert end.poll().length == 601
    target.expect(inbox, noise(601))


@pytest.mark.parametrize("markers", [0, MARKERS])
def test_frames_fit_the_tcp_segment(lab, markers):
    target = lab.target()
    connection = lab.sockets.socket()
    connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_MAXSEG, 1000)
    connection.connect(("127.0.0.1", target.port))
    peer = lab.keep(Peer(connection))
    peer.request(Start(ENHANCED | CRC | markers))
    target.next_request().accept()
    peer.read_reply()
    region = target.region(noise(20000))
    peer.send(peer.read_request(region.key, region.address, region.length))
    while not peer.receive().last:
        assert 900 < peer.frame_size <= 1000


def test_the_largest_frame_is_taken(lab):
    target = lab.target()
    peer, _ = lab.connect(target)
    region = target.region(2**16 - 1 - 14)
    peer.send(Segment(WRITE, noise(region.length), region.key, region.address))
    peer.synchronise()
    target.expect(region, noise(region.length))


def test_reserved_bits_and_the_pad_are_ignored(lab):
    target = lab.target(crc="off")
    peer, end = lab.connect(target, Start(ENHANCED))
    inbox = end.receive(1)
    message = bytes(peer.untagged(SEND, b"x", stag=0xDEAD))
    frame = peer.frame(flip(flip(message, 0, 0x3C), 1, 0x30))
    peer.socket.sendall(frame[:-7] + b"\xff" * 7)
    arrived = end.poll()
    assert (arrived.status, arrived.flags) == (Done.OK, 0)
    target.expect(inbox, b"x")


def test_an_empty_write_or_read_has_no_key_to_check(lab):
    peer, _ = lab.connect(lab.target())
    peer.send(Segment(WRITE, b"", 0xBAD, ALL_ONES), peer.read_request(0xBAD, ALL_ONES, 0, (7, 8)))
    assert peer.receive() == Segment(READ_RESPONSE, b"", 7, 8)


def test_a_tagged_and_an_untagged_message_may_interleave(lab):
    target = lab.target()
    peer, end = lab.connect(target)
    region, inbox = target.region(300), end.receive(300)
    pairs = zip(cut(Segment(WRITE, noise(300, 1), region.key, region.address), 100),
                cut(peer.untagged(SEND, noise(300, 2)), 100))
    peer.send(*(segment for pair in pairs for segment in pair))
    assert end.poll().length == 300
    target.expect(region, noise(300, 1))
    target.expect(inbox, noise(300, 2))


def test_a_send_waits_for_a_receive(lab):
    target = lab.target()
    peer, end = lab.connect(target)
    peer.send(peer.untagged(SEND, b"early"))
    assert peer.is_silent()
    target.expect(end.receive(5), b"early")
    assert end.poll().status == Done.OK


@pytest.mark.parametrize("opcode, _, flags", SENDS)
def test_each_kind_of_send_arrives(lab, opcode, _, flags):
    target = lab.target()
    peer, end = lab.connect(target)
    window, inbox = end.window(8), end.receive(4)
    write = Segment(WRITE, b"before", window.key, window.address)
    peer.send(write, peer.untagged(opcode, b"data", stag=window.key))
    arrived = end.poll()
    assert (arrived.status, arrived.flags) == (Done.OK, flags)
    target.expect(window, b"before")
    target.expect(inbox, b"data")
    if flags & Arrived.INVALIDATED:
        assert arrived.invalidated == window.key
        write.payload = b"after"
        peer.send(write)
        peer.expect_terminate(0x1100, write)


@pytest.mark.parametrize("opcode, flags, _", SENDS)
def test_each_kind_of_send_leaves(lab, opcode, flags, _):
    target = lab.target()
    peer, end = lab.be_dialled(target)
    assert end.run(Op.SEND, target.buffer(b"data"), key=0x777, flags=flags) == Done.OK
    stag = 0x777 if flags & Post.INVALIDATE else 0
    assert peer.receive() == Segment(opcode, b"data", stag, queue=0, msn=1)


@pytest.mark.parametrize("opcode, flags", [(IMMEDIATE, 0), (IMMEDIATE_SOLICITED, Arrived.SOLICITED)])
def test_immediate_data_arrives(lab, opcode, flags):
    target = lab.target()
    peer, end = lab.connect(target)
    region = target.region(4)
    end.receive(0)
    peer.send(Segment(WRITE, b"data", region.key, region.address),
              peer.untagged(opcode, bytes.fromhex("0102030405060708")))
    arrived = end.poll()
    assert (arrived.status, arrived.flags) == (Done.OK, Arrived.IMMEDIATE | flags)
    assert arrived.immediate == 0x0102030405060708
    target.expect(region, b"data")


@pytest.mark.parametrize("opcode, flags", [(IMMEDIATE, 0), (IMMEDIATE_SOLICITED, Post.SOLICITED)])
def test_immediate_data_follows_its_write(lab, opcode, flags):
    target = lab.target()
    peer, end = lab.be_dialled(target)
    assert end.run(Op.WRITE, target.buffer(b"data"), 5, 6, Post.IMMEDIATE | flags,
                   0x0102030405060708) == Done.OK
    assert peer.receive() == Segment(WRITE, b"data", 5, 6)
    assert peer.receive() == Segment(opcode, bytes.fromhex("0102030405060708"), queue=0, msn=1)


def test_a_send_with_immediate_data_is_refused_with_the_reason(lab):
    """The RFCs have no such message."""
    target = lab.target()
    peer, end = lab.be_dialled(target)
    result = end.try_post(Op.SEND, target.buffer(b"data"), flags=Post.IMMEDIATE)
    if result.status == Status.OK:
        assert end.poll().status == Done.LOCAL_OP
        end.wait_ended()
        assert "immediate" in end.describe().cause
    else:
        assert result.status == Status.NOT_SUPPORTED and b"immediate" in result.cause


# The operation, the old value, the request's data, mask, compare and compare mask, and the new value.
ATOMICS = [
    (FETCH_ADD, ALL_ONES, (2, 0), 1),
    (FETCH_ADD, 0x00FF_FFFF_0001_00FF, (0x0001_0001_0001_0001, 0x8000_8000_8000_8080),
     0x0100_0000_0002_0000),
    (COMPARE_SWAP, 5, (9, ALL_ONES, 5, ALL_ONES), 9),
    (COMPARE_SWAP, 5, (9, ALL_ONES, 4, ALL_ONES), 5),
    (COMPARE_SWAP, 0x1122_3344, (0xAABB_CCDD, 0xFF00, 0x9922_9999, 0xFF_0000), 0x1122_CC44),
    (COMPARE_SWAP, 0x1122_3344, (0xAABB_CCDD, 0xFF00, 0x1123_3344, 0xFF_0000), 0x1122_3344),
]


def test_atomics_arrive(lab):
    target = lab.target()
    peer, _ = lab.connect(target)
    for msn, (operation, old, operands, new) in enumerate(ATOMICS, 1):
        region = target.region(old.to_bytes(8, sys.byteorder))
        peer.send(peer.atomic_request(operation, region.key, region.address, *operands))
        assert peer.receive() == Segment(ATOMIC_RESPONSE, ATOMIC_RESULT.pack(77, old), queue=3, msn=msn)
        target.expect(region, new.to_bytes(8, sys.byteorder))


@pytest.mark.parametrize("opcode, flags, on_the_wire", [
    (Op.FETCH_ADD, 0, (FETCH_ADD, 1, 0, 0, ALL_ONES)),
    (Op.FETCH_ADD, Post.MASKED, (FETCH_ADD, 1, 3, 0, ALL_ONES)),
    (Op.COMPARE_SWAP, 0, (COMPARE_SWAP, 1, ALL_ONES, 2, ALL_ONES)),
    (Op.COMPARE_SWAP, Post.MASKED, (COMPARE_SWAP, 1, 3, 2, 4)),
])
def test_atomics_leave(lab, opcode, flags, on_the_wire):
    target = lab.target()
    peer, end = lab.be_dialled(target)
    result = target.buffer(8)
    end.post(opcode, result, 5, 64, flags, atomic=(1, 2, 3, 4))
    request = peer.receive()
    operation, identity, stag, offset, *operands = ATOMIC_BODY.unpack(request.payload)
    assert (request.opcode, request.queue, request.msn, stag, offset) == (ATOMIC_REQUEST, 1, 1, 5, 64)
    assert (operation, *operands) == on_the_wire
    peer.send(peer.untagged(ATOMIC_RESPONSE, ATOMIC_RESULT.pack(identity, 0x1122334455667788)))
    assert end.poll().status == Done.OK
    target.expect(result, 0x1122334455667788.to_bytes(8, sys.byteorder))


def test_responses_leave_in_the_order_of_their_requests(lab):
    target = lab.target()
    peer, _ = lab.connect(target)
    large, counter = target.region(noise(50000)), target.region(bytes(8))
    peer.send(peer.read_request(large.key, large.address, large.length),
              peer.atomic_request(FETCH_ADD, counter.key, counter.address, ALL_ONES, 0),
              peer.read_request(counter.key, counter.address, 8))
    assert [peer.receive_message().payload for _ in range(3)] == [
        noise(50000), ATOMIC_RESULT.pack(77, 0), b"\xff" * 8]
    target.expect(counter, b"\xff" * 8)


def answer(peer, request):
    peer.send(Segment(READ_RESPONSE, b"", *READ_BODY.unpack(request.payload)[:2]))


def test_no_more_reads_are_in_flight_than_the_peer_takes(lab):
    peer, end = lab.connect(lab.target(), Start(ird=2))
    for _ in range(3):
        end.post(Op.READ, NOTHING)
    first, _ = peer.receive(), peer.receive()
    assert peer.is_silent()
    answer(peer, first)
    assert peer.receive().msn == 3


def test_a_fence_waits_for_the_read_before_it(lab):
    peer, end = lab.connect(lab.target())
    end.post(Op.READ, NOTHING)
    end.post(Op.SEND, NOTHING, flags=Post.FENCE)
    request = peer.receive()
    assert peer.is_silent()
    answer(peer, request)
    assert peer.receive().opcode == SEND


def test_what_the_peer_sent_before_closing_is_delivered(lab):
    target = lab.target()
    peer, end = lab.connect(target)
    inbox, _ = end.receive(4), end.receive(4)
    peer.send(peer.untagged(SEND, b"last"))
    peer.socket.shutdown(socket.SHUT_WR)
    assert end.wait_ended() == Status.OK
    assert [end.poll().status for _ in range(2)] == [Done.OK, Done.FLUSHED]
    target.expect(inbox, b"last")
    peer.expect_end()


@pytest.mark.parametrize("ending", ["disconnect", "destroy"])
def test_what_the_target_completed_before_closing_arrives(lab, ending):
    target = lab.target()
    peer, end = lab.connect(target)
    assert end.run(Op.SEND, target.buffer(noise(50000))) == Done.OK
    getattr(end, ending)()
    peer.send(Segment(WRITE))
    assert peer.receive_message().payload == noise(50000)
    peer.expect_end()
