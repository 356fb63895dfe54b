"""MPA's start-up with a standard peer, from both sides."""

import contextlib
import re
from dataclasses import replace

import pytest

from iwarp import (CRC, ENHANCED, MARKERS, READ_BODY, READ_REQUEST, READ_RESPONSE, REJECTED, REPLY,
                   REQUEST, ROI_CONSENT, ROI_OFFER, ROI_TRUNKS, SEND, UNSTATED, WRITE, Segment, Start)
from target import Done, Event, Op, Status, noise

RTR_FORMS = pytest.mark.parametrize("form", [SEND, WRITE, READ_REQUEST], ids=["Send", "Write", "Read"])


def check_traffic(peer, end, msn=1):
    """A Send goes each way, and the program sees nothing else."""
    target = end.target
    inbox = end.receive(4)
    peer.send(peer.untagged(SEND, b"ping"))
    arrived = end.poll()
    assert (arrived.status, arrived.length) == (Done.OK, 4)
    target.expect(inbox, b"ping")
    assert end.run(Op.SEND, target.buffer(b"pong")) == Done.OK
    assert peer.receive() == Segment(SEND, b"pong", queue=0, msn=msn)
    assert end.is_idle() and not end.describe().peer_is_roi


def dial(lab, target, **offer):
    listener, place = lab.listener()
    end = target.dial(*place, **offer)
    return (end, listener, *lab.answer(listener))


@pytest.mark.parametrize("revision, flags", [(1, 0), (2, 0), (2, ENHANCED)])
def test_the_reply_is_of_the_requests_kind(lab, revision, flags):
    peer, end, reply = lab.ask(lab.target(), Start(CRC | flags, revision))
    assert (reply.revision, reply.flags) == (revision, CRC | flags)
    assert not reply.peer_to_peer and not reply.rtr
    check_traffic(peer, end)


@pytest.mark.parametrize("setting, asked, used",
                         [("on", 0, True), ("off", CRC, True), ("off", 0, False)])
def test_either_end_turns_the_crc_on(lab, setting, asked, used):
    target = lab.target(crc=setting)
    peer, end, reply = lab.ask(target, Start(ENHANCED | asked))
    assert bool(reply.flags & CRC) == used  # siw goes by the Reply alone
    check_traffic(peer, end)
    peer, end = lab.be_dialled(target, Start(ENHANCED | asked, peer_to_peer=True, rtr={WRITE}))
    assert peer.crc == used
    check_traffic(peer, end)


@pytest.mark.parametrize("setting, asked", [("on", 0), ("off", MARKERS)])
def test_markers_are_chosen_for_each_direction(lab, setting, asked):
    target = lab.target(markers=setting)
    start = Start(ENHANCED | CRC | asked)
    for peer, end in (lab.connect(target, start),
                      lab.be_dialled(target, replace(start, peer_to_peer=True, rtr={WRITE}))):
        assert (peer.sends_markers, peer.receives_markers) == (setting == "on", bool(asked))
        check_traffic(peer, end)


def test_reserved_flags_are_ignored_and_not_echoed(lab):
    peer, end, reply = lab.ask(lab.target(), Start(ENHANCED | CRC | REJECTED | 0x0F))
    assert reply.flags == ENHANCED | CRC
    check_traffic(peer, end)


@pytest.mark.parametrize("request_", [Start(CRC, 1), Start(), Start(peer_to_peer=True, rtr={WRITE})],
                         ids=["revision 1", "client and server", "peer to peer"])
def test_the_responder_does_not_send_first(lab, request_):
    peer, end, _ = lab.ask(lab.target(), request_)
    end.post(Op.SEND)
    assert peer.is_silent()
    peer.send(Segment(WRITE))
    assert peer.receive() == Segment(SEND, queue=0, msn=1)


@RTR_FORMS
def test_the_responder_takes_each_form_of_rtr(lab, form):
    peer, end, reply = lab.ask(lab.target(), Start(peer_to_peer=True, rtr={form}))
    assert reply.peer_to_peer and form in reply.rtr
    if form == READ_REQUEST:
        peer.synchronise()
    else:
        peer.send(Segment(WRITE, stag=1) if form == WRITE else peer.untagged(SEND))
    end.wait_connected()
    check_traffic(peer, end)
    peer.synchronise()


def test_a_read_rtr_lifts_a_depth_of_zero(lab):
    peer, end, reply = lab.ask(lab.target(), Start(ord=0, peer_to_peer=True, rtr={READ_REQUEST}))
    assert reply.ird >= 1
    peer.synchronise()
    end.wait_connected()


def test_a_first_message_that_is_no_rtr_places_nothing(lab):
    target = lab.target()
    region = target.region(8)
    peer, end, _ = lab.ask(target, Start(peer_to_peer=True, rtr={READ_REQUEST}))
    peer.send(Segment(WRITE, b"x", region.key, region.address))
    peer.expect_terminate(0x2007)
    assert end.wait_ended() == Status.PROTOCOL_ERROR


@RTR_FORMS
def test_the_initiator_sends_each_form_of_rtr(lab, form):
    end, _, peer, request = dial(lab, lab.target())
    assert request.peer_to_peer and form in request.rtr
    peer.reply(Start(peer_to_peer=True, rtr={form}), request)
    rtr = peer.receive()
    assert rtr.opcode == form
    if form == READ_REQUEST:
        *sink, size, _, _ = READ_BODY.unpack(rtr.payload)
        assert (rtr.msn, size) == (1, 0)
        peer.send(Segment(READ_RESPONSE, b"", *sink))
    else:
        assert rtr.payload == b""
    end.wait_connected()
    check_traffic(peer, end, msn=2 if form == SEND else 1)
    end.post(Op.READ)
    assert peer.receive().msn == (2 if form == READ_REQUEST else 1)


@pytest.mark.parametrize("reply, code", [
    (Start(peer_to_peer=True), 0x2007),
    (Start(ord=129, peer_to_peer=True, rtr={WRITE}), 0x2006),
], ids=["no common RTR", "more Reads than can be taken"])
def test_the_initiator_terminates_what_it_cannot_meet(lab, reply, code):
    end, _, peer, request = dial(lab, lab.target())
    peer.reply(reply, request)
    peer.expect_terminate(code)
    assert end.wait_ended() != Status.OK and end.describe().cause


def test_the_request_keeps_to_the_profile(lab, profile):
    _, _, _, request = dial(lab, lab.target(), ird=4, ord=2)
    assert request.flags == ENHANCED | CRC | (ROI_OFFER | ROI_TRUNKS if profile == "roce" else 0)
    assert (request.revision, request.ird, request.ord) == (2, 4, 2)


def test_the_strict_profile_does_not_take_up_rois_offer(lab):
    request = Start(ENHANCED | CRC | ROI_OFFER | ROI_TRUNKS)
    peer, end, reply = lab.ask(lab.target(profile="iwarp"), request)
    assert reply.flags == ENHANCED | CRC
    check_traffic(peer, end)


BOTH_VERSIONS = r"runs roi 0\.1\.0, with version 1 of the wire, .* with version 2: upgrade"


def test_a_caller_of_the_first_release_is_refused(lab, capfd):
    target = lab.target(profile="roce")
    peer = lab.peer(target.port)
    peer.request(Start(ENHANCED | CRC | ROI_OFFER))
    assert peer.read_reply().flags & REJECTED
    peer.expect_end()
    assert re.search(BOTH_VERSIONS, capfd.readouterr().err)
    assert not target.event(Event.REQUEST, wait_ms=0)


def test_a_listener_of_the_first_release_is_refused(lab):
    end, _, peer, request = dial(lab, lab.target(profile="roce"))
    peer.reply(Start(ENHANCED | CRC | ROI_CONSENT, peer_to_peer=True, rtr={WRITE}), request)
    assert end.wait_ended() == Status.PROTOCOL_ERROR
    assert re.search(BOTH_VERSIONS, end.describe().cause)


def test_echoed_flags_do_not_pass_for_consent(lab):
    """siw builds its Reply from the Request."""
    end, _, peer, request = dial(lab, lab.target())
    peer.reply(replace(request, ird=8, ord=8, rtr={WRITE}), request)
    assert peer.receive().opcode == WRITE
    end.wait_connected()
    check_traffic(peer, end)


def test_a_responder_that_closes_unanswered_is_tried_with_less(lab):
    end, listener, peer, request = dial(lab, lab.target(), private_data=b"hello")
    while request.revision > 1:
        peer.close()
        peer, request = lab.answer(listener)
    assert request == Start(CRC, 1, private_data=b"hello")
    peer.reply(Start(CRC, 1), request)
    end.wait_connected()
    end.post(Op.SEND)
    while (first := peer.receive()).opcode == WRITE:
        assert first.payload == b""
    assert first == Segment(SEND, queue=0, msn=1)


def test_the_revision_can_be_held_to_1(lab):
    _, _, _, request = dial(lab, lab.target(mpa_revision=1))
    assert (request.revision, request.flags & ENHANCED) == (1, 0)


def test_the_responder_keeps_within_the_offered_depths(lab):
    _, end, reply = lab.ask(lab.target(), Start(ird=4, ord=2), ird=16, ord=16)
    assert reply.ord == end.describe().ord == 4 and reply.ird >= 2


def test_the_initiator_adopts_the_answered_depths(lab):
    _, end = lab.be_dialled(lab.target(), Start(ird=2, ord=4, peer_to_peer=True, rtr={WRITE}))
    assert end.describe().ord == 2 and end.describe().ird >= 4


def test_unstated_depths_are_answered_in_kind(lab):
    peer, end, reply = lab.ask(lab.target(), Start(ird=UNSTATED, ord=UNSTATED))
    assert (reply.ird, reply.ord) == (UNSTATED, UNSTATED)
    check_traffic(peer, end)


@pytest.mark.parametrize("start, length", [(Start(), 0), (Start(), 508), (Start(CRC, 1), 512)])
def test_the_responder_exchanges_private_data(lab, start, length):
    request = replace(start, private_data=noise(length))
    _, end, reply = lab.ask(lab.target(), request, private_data=noise(508))
    assert (end.describe().private_data, reply.private_data) == (noise(length), noise(508))


def test_the_initiator_exchanges_private_data(lab):
    end, _, peer, request = dial(lab, lab.target(), private_data=noise(508, 1))
    peer.reply(Start(peer_to_peer=True, rtr={WRITE}, private_data=noise(508, 2)), request)
    end.wait_connected()
    assert (request.private_data, end.describe().private_data) == (noise(508, 1), noise(508, 2))


@pytest.mark.parametrize("start", [Start(), Start(CRC, 1)], ids=["enhanced", "revision 1"])
def test_the_target_rejects(lab, start):
    target = lab.target()
    peer = lab.peer(target.port)
    peer.request(start)
    target.next_request().reject(b"full")
    reply = peer.read_reply()
    assert reply.flags & REJECTED and reply.private_data == b"full"
    peer.expect_end()


def test_the_target_is_rejected(lab):
    end, _, peer, request = dial(lab, lab.target())
    peer.reply(Start(ENHANCED | CRC | REJECTED, private_data=b"full"), request)
    assert end.wait_ended() == Status.REJECTED
    assert end.describe().private_data == b"full"
    peer.expect_end()


def bad_frames(key, other):
    return {
        "the other key": Start().encode(other),
        "another protocol": b"GET / HTTP/1.1\r\n\r\n\r\n",
        "revision 3": Start(revision=3).encode(key),
        "too much private data": Start(private_data=bytes(509)).encode(key),
        "half an enhanced word": key + bytes([ENHANCED, 2, 0, 2, 0, 0]),
    }


@pytest.mark.parametrize("name", bad_frames(REQUEST, REPLY))
def test_a_bad_request_is_closed_and_never_reaches_the_program(lab, name):
    target = lab.target(handshake_timeout_ms=60000)
    peer = lab.peer(target.port)
    peer.socket.sendall(bad_frames(REQUEST, REPLY)[name])
    with contextlib.suppress(ConnectionResetError):  # the rest of it was left unread
        peer.expect_end()
    assert not target.event(Event.REQUEST, wait_ms=0)


@pytest.mark.parametrize("name", bad_frames(REPLY, REQUEST))
def test_a_bad_reply_fails_the_attempt(lab, name):
    end, _, peer, _ = dial(lab, lab.target())
    peer.socket.sendall(bad_frames(REPLY, REQUEST)[name])
    assert end.wait_ended() == Status.PROTOCOL_ERROR and "MPA" in end.describe().cause


def test_a_silent_responder_is_timed_out(lab):
    _, place = lab.listener()
    end = lab.target(connect_timeout_ms=100).dial(*place)
    assert end.wait_ended() == Status.TIMEOUT


def test_an_initiator_that_sends_no_rtr_is_timed_out(lab):
    target = lab.target(connect_timeout_ms=300)
    _, end, _ = lab.ask(target, Start(peer_to_peer=True, rtr={WRITE}))
    assert end.wait_ended() == Status.TIMEOUT
