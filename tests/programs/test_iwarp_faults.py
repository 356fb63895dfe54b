"""A standard peer that breaks the rules gets the right Terminate, byte for byte, and places nothing.

The `lab` fixture checks all of the target's memory, guards included, as each test ends.
"""

from dataclasses import replace

import pytest

from iwarp import (ATOMIC_RESPONSE, ATOMIC_RESULT, COMPARE_SWAP, FETCH_ADD, IMMEDIATE, READ_BODY,
                   READ_REQUEST, READ_RESPONSE, SEND, SEND_INVALIDATE, TERMINATE, WRITE, Segment, Start,
                   crc32c, flip, terminate)
from target import (ANY_ACCESS, LOCAL_WRITE, REMOTE_ATOMIC, REMOTE_READ, REMOTE_WRITE, Buffer, Done,
                    Event, Op, Status, noise)

SIZE = 1000


def test_the_scripted_peer_matches_the_published_crc():
    assert crc32c(b"123456789") == (0xE3069283).to_bytes(4, "little")


def unknown_key(lab, target, right):
    region = target.region(SIZE)
    return region.key ^ 0x40000000, region.address


def wrong_key_tag(lab, target, right):
    region = target.region(SIZE)
    return region.key ^ 1, region.address


def zero_key(lab, target, right):
    return 0, target.region(SIZE).address


def revoked_key(lab, target, right):
    region = target.region(SIZE)
    target.deregister(region)
    return region.key, region.address


def before_the_region(lab, target, right):
    region = target.region(SIZE)
    return region.key, region.address - (8 if right == REMOTE_ATOMIC else 1)


def one_byte_too_far(lab, target, right):
    region = target.region(SIZE - 1)
    return region.key, region.address + SIZE - 8


def four_gigabytes_further(lab, target, right):
    region = target.region(SIZE)
    return region.key, region.address + 2**32


def missing_right(lab, target, right):
    region = target.region(SIZE, ANY_ACCESS & ~right)
    return region.key, region.address


def another_domain(lab, target, right):
    region = target.region(SIZE, domain=1)
    return region.key, region.address


def another_stream(lab, target, right):
    window = lab.connect(target)[1].window(SIZE, right)
    return window.key, window.address


def wrapping_offset(lab, target, right):
    return target.region(SIZE, iova=2**64 - SIZE - 8).key, 2**64 - 4


# How to name memory wrongly, the error for a Write, and that for a Read or an atomic.
BAD_PLACES = [
    (unknown_key, 0x1100, 0x0100),
    (wrong_key_tag, 0x1100, 0x0100),
    (zero_key, 0x1100, 0x0100),
    (revoked_key, 0x1100, 0x0100),
    (before_the_region, 0x1101, 0x0101),
    (one_byte_too_far, 0x1101, 0x0101),
    (four_gigabytes_further, 0x1101, 0x0101),
    (missing_right, 0x0102, 0x0102),
    (another_domain, 0x1102, 0x0103),
    (another_stream, 0x1102, 0x0103),
    (wrapping_offset, 0x1103, 0x0104),
]


def cases(column, table=BAD_PLACES):
    return [pytest.param(row[0], row[column], id=row[0].__name__) for row in table]


def expect_refusal(peer, end, segment, code, **parts):
    peer.send(segment)
    peer.expect_terminate(code, segment, **parts)
    assert end.wait_ended() != Status.OK
    assert end.describe().cause


@pytest.mark.parametrize("place, code", cases(1))
def test_write_to_a_bad_place(lab, place, code):
    target = lab.target()
    peer, end = lab.connect(target)
    expect_refusal(peer, end, Segment(WRITE, noise(8), *place(lab, target, REMOTE_WRITE)), code)
    end.event(Event.ACCESS_ERROR)


@pytest.mark.parametrize("place, code", cases(2))
def test_read_from_a_bad_place(lab, place, code):
    target = lab.target()
    peer, end = lab.connect(target)
    request = peer.read_request(*place(lab, target, REMOTE_READ), 8)
    expect_refusal(peer, end, request, code, with_request=True)


@pytest.mark.parametrize("place, code", cases(2, BAD_PLACES[:-1]))
def test_atomic_on_a_bad_place(lab, place, code):
    target = lab.target()
    peer, end = lab.connect(target)
    request = peer.atomic_request(FETCH_ADD, *place(lab, target, REMOTE_ATOMIC), 1, 0)
    expect_refusal(peer, end, request, code)


def write(region, **fields):
    return replace(Segment(WRITE, noise(8), region.key, region.address), **fields)


MALFORMED = {
    "tagged DDP version 0": (0x1104, lambda peer, region: write(region, ddp_version=0)),
    "tagged DDP version 2": (0x1104, lambda peer, region: write(region, ddp_version=2)),
    "untagged DDP version": (0x1206, lambda peer, _: peer.untagged(SEND, b"x", ddp_version=2)),
    "tagged RDMAP version": (0x0205, lambda peer, region: write(region, rdmap_version=2)),
    "untagged RDMAP version": (0x0205, lambda peer, _: peer.untagged(SEND, b"x", rdmap_version=0)),
    "unassigned opcode": (0x0206, lambda peer, _: peer.untagged(0xC, b"x")),
    "extension with no agreement": (0x0206, lambda peer, _: peer.untagged(0xF, b"x")),
    "tagged Send": (0x0206, lambda peer, region: write(region, opcode=SEND)),
    "untagged Write": (0x0206, lambda peer, _: peer.untagged(WRITE, b"x")),
    "Send on the Read queue": (0x0206, lambda peer, _: peer.untagged(SEND, bytes(28), queue=1)),
    "unknown atomic": (0x0206, lambda peer, region: peer.atomic_request(
        1, region.key, region.address, 1, 0)),
    "unaligned atomic": (0x0207, lambda peer, region: peer.atomic_request(
        COMPARE_SWAP, region.key, region.address + 4, 1, 1)),
    "queue 4": (0x1201, lambda peer, _: peer.untagged(SEND, b"x", queue=4)),
    "queue 256": (0x1201, lambda peer, _: peer.untagged(SEND, b"x", queue=256)),
    "MSN 0": (0x1203, lambda peer, _: peer.untagged(SEND, b"x", msn=0)),
    "MSN far ahead": (0x1203, lambda peer, _: peer.untagged(SEND, b"x", msn=1000)),
    "MSN of a Read": (0x1203, lambda peer, region: replace(
        peer.read_request(region.key, region.address, 8), msn=1000)),
    "offset past the buffer": (0x1204, lambda peer, _: peer.untagged(SEND, b"x", offset=SIZE + 1)),
    "offset that wraps": (0x1204, lambda peer, _: peer.untagged(SEND, b"xy", offset=2**32 - 1)),
    "Send one byte too long": (0x1205, lambda peer, _: peer.untagged(SEND, noise(SIZE + 1))),
    "Read Request too long": (0x1205, lambda peer, _: peer.untagged(READ_REQUEST, bytes(29))),
    "Read Request too short": (0x02FF, lambda peer, _: peer.untagged(READ_REQUEST, bytes(27))),
    "Immediate Data too short": (0x02FF, lambda peer, _: peer.untagged(IMMEDIATE, bytes(7))),
    "invalidating an unknown key": (0x0109, lambda peer, _: peer.untagged(SEND_INVALIDATE, stag=77)),
    "invalidating a shared key": (0x0109, lambda peer, region: peer.untagged(
        SEND_INVALIDATE, stag=region.key)),
    "Read Response unasked": (0x0206, lambda peer, region: write(region, opcode=READ_RESPONSE)),
    "Atomic Response unasked": (0x0206, lambda peer, _: peer.untagged(ATOMIC_RESPONSE, bytes(12))),
}


@pytest.mark.parametrize("name", MALFORMED)
def test_malformed_message(lab, name):
    code, make = MALFORMED[name]
    target = lab.target()
    peer, end = lab.connect(target)
    end.receive(SIZE)
    expect_refusal(peer, end, make(peer, target.region(SIZE)), code)
    assert end.poll().status != Done.OK


@pytest.mark.parametrize("length", [0, 1, 13])
def test_frame_shorter_than_a_header(lab, length):
    target = lab.target()
    peer, end = lab.connect(target)
    peer.send(bytes(write(target.region(SIZE)))[:length])
    peer.expect_terminate(0x1000)
    assert end.wait_ended() == Status.PROTOCOL_ERROR


def test_send_that_never_finds_a_receive(lab):
    peer, end = lab.connect(lab.target(receive_timeout_ms=20))
    expect_refusal(peer, end, peer.untagged(SEND, b"x"), 0x1202)


def test_later_segment_that_overruns_the_receive(lab):
    target = lab.target()
    peer, end = lab.connect(target)
    inbox = end.receive(SIZE)
    first = peer.untagged(SEND, noise(600), last=False)
    peer.send(first)
    target.expect(inbox, first.payload)
    expect_refusal(peer, end, replace(first, offset=600, payload=noise(401), last=True), 0x1205)
    assert end.poll().status == Done.LOCAL_LENGTH


@pytest.mark.parametrize("offset", [0, 9, 11, SIZE - 1])
def test_a_send_with_a_hole_is_not_delivered(lab, offset):
    """The program would take what the buffer held before for the peer's words, and might echo it."""
    target = lab.target()
    peer, end = lab.connect(target)
    inbox = end.receive(SIZE)
    first = peer.untagged(SEND, noise(10), last=False)
    peer.send(first)
    target.expect(inbox, first.payload)
    expect_refusal(peer, end, replace(first, offset=offset, payload=b"x", last=True), 0x1204)
    assert end.poll().status != Done.OK


def test_another_streams_key_cannot_be_invalidated(lab):
    target = lab.target()
    owner, owners_end = lab.connect(target)
    window = owners_end.window(SIZE)
    peer, end = lab.connect(target)
    end.receive(0)
    expect_refusal(peer, end, peer.untagged(SEND_INVALIDATE, stag=window.key), 0x0109)
    owner.send(write(window))
    owner.synchronise()
    target.expect(window, noise(8))


def test_key_revoked_between_two_segments_places_no_more(lab):
    target = lab.target()
    peer, end = lab.connect(target)
    region = target.region(SIZE)
    peer.send(write(region, last=False))
    target.expect(region, noise(8))
    while target.content(region)[:8] != noise(8):
        assert end.is_idle()
    target.deregister(region)
    expect_refusal(peer, end, write(region, offset=region.address + 8), 0x1100)


def test_nothing_after_the_first_error_is_placed_or_answered(lab):
    target = lab.target()
    peer, end = lab.connect(target)
    region = target.region(SIZE)
    bad = write(region, stag=region.key ^ 1)
    peer.send(bad, write(region), peer.read_request(region.key, region.address, 8), bad)
    peer.expect_terminate(0x1100, bad)


def test_terminate_arrives_although_the_peer_keeps_sending(lab):
    """Closing with unread input would reset the connection, and lose the Terminate."""
    target = lab.target(crc="off")
    peer, _ = lab.connect(target, Start(flags=0, revision=1))
    bad = Segment(WRITE, noise(60000), 0, 0)
    peer.send(*[bad] * 200)
    peer.expect_terminate(0x1100, bad)


def test_an_error_harms_only_its_own_connection(lab):
    target = lab.target()
    region = target.region(SIZE)
    good, _ = lab.connect(target)
    expect_refusal(*lab.connect(target), write(region, offset=0), 0x1101)
    good.send(write(region))
    good.synchronise()
    target.expect(region, noise(8))


@pytest.mark.parametrize("opcode", [WRITE, SEND])
@pytest.mark.parametrize("size", [9, 30001])
def test_any_corrupted_byte_places_nothing(lab, opcode, size):
    target = lab.target(log="off")
    region = target.region(2 * size)
    inbox = target.buffer(size)
    # Every byte of the header, both ends of the payload, the pad and the CRC.
    for index in [*range(2, 21), *range(-6, 0)]:
        peer, end = lab.connect(target)
        end.receive(inbox)
        message = write(region, payload=noise(size)) if opcode == WRITE else peer.untagged(
            SEND, noise(size))
        peer.socket.sendall(flip(peer.frame(message), index))
        peer.expect_terminate(0x2002)
        assert end.poll().status == Done.FLUSHED
        assert end.wait_ended() == Status.PROTOCOL_ERROR
        assert "CRC" in end.describe().cause


@pytest.mark.parametrize("index, bits", [(0, 0x01), (1, 0x04), (1, 0x20)])
def test_corrupted_length_places_nothing(lab, index, bits):
    target = lab.target()
    peer, _ = lab.connect(target)
    frame = peer.frame(write(target.region(SIZE), payload=noise(22)))
    peer.socket.sendall(flip(frame, index, bits) + bytes(300))
    peer.expect_terminate(0x2002)


def test_marker_that_disagrees_with_the_length(lab):
    target = lab.target(markers="on")
    peer, _ = lab.connect(target)
    peer.socket.sendall(peer.frame(write(target.region(SIZE), payload=noise(SIZE)), marker_error=4))
    peer.expect_terminate(0x2003)


@pytest.mark.parametrize("kept", [1, 10, 500, -1])
def test_stream_cut_inside_a_frame(lab, kept):
    target = lab.target()
    peer, end = lab.connect(target)
    end.receive(SIZE)
    peer.socket.sendall(peer.frame(peer.untagged(SEND, noise(SIZE)))[:kept])
    peer.close()
    assert end.wait_ended() == Status.CONNECTION_LOST
    assert end.poll().status == Done.FLUSHED


BAD_RESPONSES = {
    "another key": (0x1100, lambda right, region: replace(right, stag=region.key,
                                                          offset=region.address)),
    "one byte too many": (0x1101, lambda right, _: replace(right, payload=noise(SIZE + 1))),
    "one byte early": (0x1101, lambda right, _: replace(right, offset=(right.offset - 1) % 2**64)),
    "one byte too few": (0x1101, lambda right, _: replace(right, payload=noise(SIZE - 1))),
}


@pytest.mark.parametrize("name", BAD_RESPONSES)
def test_read_response_reaches_only_its_own_sink(lab, name):
    code, spoil = BAD_RESPONSES[name]
    target = lab.target()
    peer, end = lab.connect(target)
    end.post(Op.READ, target.buffer(SIZE), 5, 0)
    sink = READ_BODY.unpack(peer.receive().payload)[:2]
    expect_refusal(peer, end, spoil(Segment(READ_RESPONSE, noise(SIZE), *sink), target.region(SIZE)),
                   code)
    assert end.poll().status == Done.BAD_RESPONSE


@pytest.mark.parametrize("answered", [False, True])
def test_a_reads_sink_cannot_be_written(lab, answered):
    target = lab.target()
    peer, end = lab.connect(target)
    buffer = target.buffer(SIZE)
    end.post(Op.READ, buffer, 5, 0)
    sink = READ_BODY.unpack(peer.receive().payload)[:2]
    if answered:
        peer.send(Segment(READ_RESPONSE, noise(SIZE), *sink))
        assert end.poll().status == Done.OK
        target.expect(buffer, noise(SIZE))
    expect_refusal(peer, end, Segment(WRITE, b"x", *sink), 0x1100)


def test_atomic_response_with_another_id(lab):
    target = lab.target()
    peer, end = lab.connect(target)
    end.post(Op.FETCH_ADD, target.buffer(8), 5, 0)
    identity = int.from_bytes(peer.receive().payload[4:8], "big")
    expect_refusal(peer, end, peer.untagged(ATOMIC_RESPONSE, ATOMIC_RESULT.pack(identity ^ 1, 9)),
                   0x0206)
    assert end.poll().status == Done.BAD_RESPONSE


def test_local_failure_is_reported_to_the_peer(lab):
    peer, end = lab.connect(lab.target())
    assert end.run(Op.SEND, Buffer(0, 2**20)) == Done.LOCAL_PROTECTION
    peer.expect_terminate(0x0000)


@pytest.mark.parametrize("swapped", [False, True], ids=["standard", "as siw sends it"])
def test_the_peers_terminate_fails_the_request_that_it_quotes(lab, swapped):
    target = lab.target()
    peer, end = lab.connect(target)
    end.post(Op.READ, target.buffer(8), 5, 0)
    end.post(Op.READ, target.buffer(8), 6, 0)
    message = terminate(0x0100, peer.receive(), with_request=True)
    if swapped:
        message.payload = b"\x10\x00\x07\x00" + message.payload[4:]
    peer.send(message)
    assert [end.poll().status for _ in range(2)] == [Done.REMOTE_ACCESS, Done.FLUSHED]
    assert end.wait_ended() != Status.OK
    assert "STag" in end.describe().cause
    peer.receive()
    peer.expect_end()


@pytest.mark.parametrize("body", [b"", b"\x11", b"\x11\x00\xe0\x00\x00", b"\xff" * 52])
def test_malformed_terminate_is_not_answered(lab, body):
    peer, end = lab.connect(lab.target())
    peer.send(peer.untagged(TERMINATE, body))
    assert end.wait_ended() != Status.OK
    peer.expect_end()


def test_keys_are_hard_to_guess(lab):
    """Neither the last key nor another run gives the next one away, and every bit varies."""
    runs = [[target.region(1, LOCAL_WRITE | REMOTE_WRITE).key for _ in range(100)]
            for target in (lab.target(), lab.target())]
    assert len(set(runs[0]) & set(runs[1])) < 3
    assert len({(after - before) % 2**32 for before, after in zip(runs[0], runs[0][1:])}) > 95
    assert all(10 < sum(key >> bit & 1 for key in runs[0]) < 90 for bit in range(32))
