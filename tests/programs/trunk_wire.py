"""A scripted peer that claims to be roi, written from docs/wire.md: lanes, and channels on them."""

import collections
import os
import struct
from dataclasses import astuple, dataclass, field, replace
from types import SimpleNamespace

from iwarp import (CRC, ENHANCED, ROI_CONSENT, ROI_OFFER, ROI_TRUNKS, TERMINATE, WRITE, Peer, Segment,
                   Start, crc32c, terminate)

EXTENSION, CONTROL_QUEUE = 0xF, 4
Control = SimpleNamespace(ACK=1, NOT_READY=2, READY=3, RESUME=7, OPEN=8, ACCEPT=9, ESTABLISHED=10,
                          CLOSE=11, RETIRE=14)
Flag = SimpleNamespace(WANTS_ACK=0x10, REPLAY=0x20, COPIED=0x40, NOTICE=0x80)
Option = SimpleNamespace(SHM=2, REFUSAL=3, LANE=8, IRD=9, ORD=10, PRIVATE_DATA=12)
Word = SimpleNamespace(FIRST=1, FRESH=2, ADD=3, RESUME=4, POKE=5, WELCOME=16, TWIN=17, UNKNOWN=18,
                       NOTED=19, FULL=20)
Close = SimpleNamespace(ENDED=0, REJECTED=1, NO_DOOR=2, BUSY=3)

HELLO = b"roi!" + struct.pack(">HHI", 2, 0, 0)
TERMS = struct.Struct(">BBBxHxxIII4xQQQ16s")
HEADER = struct.Struct(">18sBBIIIQII4x")
HEADER_SIZE = HEADER.size + 4


def option(kind, value):
    return struct.pack(">HH", kind, len(value)) + value


def options_of(hello):
    assert hello.startswith(HELLO)
    found, rest = {}, hello[len(HELLO):]
    while rest:
        kind, length = struct.unpack_from(">HH", rest)
        found[kind], rest = rest[4:4 + length], rest[4 + length:]
    return found


def random_word():
    return int.from_bytes(os.urandom(8), "big")


@dataclass
class Terms:
    word: int = Word.FIRST
    flags: int = 0
    traffic_class: int = 0
    port: int = 0
    lane: int = 0
    epoch: int = 0
    received: int = 0
    token: int = field(default_factory=random_word)
    door: int = 0
    name: int = field(default_factory=random_word)
    proof: bytes = field(default_factory=lambda: os.urandom(16))

    def __bytes__(self):
        return option(Option.LANE, TERMS.pack(*astuple(self)))


@dataclass
class Frame:
    """The two lengths are the payload's, unless they are given."""

    segment: Segment
    channel: int
    flags: int = 0
    control: int = 0
    ack: int = 0
    immediate: int = 0
    length: int | None = None
    message_length: int | None = None

    def encode(self, crc=True):
        def summed(data):
            return data + (crc32c(data) if crc and data else b"")

        payload = self.segment.payload
        length, whole = (len(payload) if given is None else given
                         for given in (self.length, self.message_length))
        header = HEADER.pack(self.segment.header, self.flags, self.control, length, self.ack, whole,
                             self.immediate, 0, self.channel)
        return summed(header).ljust(HEADER_SIZE, b"\0") + summed(payload)


def control(kind, channel, payload=b"", stag=0, msn=0, offset=0, **fields):
    segment = Segment(EXTENSION, payload, stag, offset, CONTROL_QUEUE, msn)
    return Frame(segment, channel, Flag.NOTICE if kind >= Control.OPEN else 0, kind, **fields)


def greet(peer, hello, crc=CRC):
    """MPA's start-up, and this end's hello."""
    peer.request(Start(ENHANCED | crc | ROI_OFFER | ROI_TRUNKS, peer_to_peer=True, rtr={WRITE}))
    assert peer.read_reply().flags == ENHANCED | crc | ROI_CONSENT | ROI_TRUNKS
    peer.send(Segment(WRITE), Segment(EXTENSION, hello, queue=CONTROL_QUEUE, msn=1))
    return peer


def read_terms(peer):
    return Terms(*TERMS.unpack(options_of(peer.receive().payload)[Option.LANE]))


class Lane:
    """A call on `peer`'s connection, with its `answer`. After a welcome it is the lane's maker."""

    def __init__(self, peer, terms=None, hello=HELLO, crc=CRC):
        self.peer, self.socket, self.terms = peer, peer.socket, terms or Terms()
        greet(peer, hello + bytes(self.terms), crc)
        self.answer = read_terms(peer)
        self.door, self.notices, self._last_number = self.answer.door, 0, 0
        self._kept = collections.defaultdict(collections.deque)

    def terms_to(self, word, **changes):
        """For another call on the trunk that this one began."""
        terms = replace(self.terms, word=word, name=self.answer.name, epoch=1,
                        received=0 if word == Word.ADD else self.notices)
        return replace(terms, **changes)

    def send(self, *frames):
        self.socket.sendall(b"".join(frame.encode(self.peer.crc) for frame in frames))

    def read_frame(self):
        header, crc = self.peer.read(HEADER.size), self.peer.read(4)
        assert not self.peer.crc or crc == crc32c(header)
        ddp, flags, kind, length, ack, whole, immediate, _, channel = HEADER.unpack(header)
        segment = replace(Segment.decode(ddp), payload=self.peer.read(length))
        assert not (length and self.peer.crc) or self.peer.read(4) == crc32c(segment.payload)
        self.notices += bool(flags & Flag.NOTICE)
        return Frame(segment, channel, flags, kind, ack, immediate, length, whole)

    def receive(self, number):
        """The next frame of one channel. Those of others are kept."""
        while not self._kept[number]:
            frame = self.read_frame()
            self._kept[frame.channel].append(frame)
        return self._kept[number].popleft()

    def opening(self, private_data=b"", door=None):
        """The Open of the next channel, which the caller must send."""
        self._last_number += 2
        depth = struct.pack(">H", 128)
        hello = (HELLO + option(Option.IRD, depth) + option(Option.ORD, depth) +
                 option(Option.PRIVATE_DATA, private_data))
        return control(Control.OPEN, self._last_number, hello, immediate=door or self.door)

    def open(self, *offer, **choices):
        self.send(frame := self.opening(*offer, **choices))
        return Channel(self, frame.channel)

    def connect(self, target):
        """A channel on which either end may send, and the target's end of it."""
        channel = self.open()
        end = target.next_request()
        end.accept()
        channel.expect(Control.ACCEPT)
        self.send(control(Control.ESTABLISHED, channel.number))
        end.wait_connected()
        return channel, end

    def wait_for_reset(self):
        try:
            while self.socket.recv(1 << 16):
                pass
        except ConnectionResetError:
            return
        raise AssertionError("it closed in good order, which means that its process has ended")


class Channel:
    untagged, read_request = Peer.untagged, Peer.read_request

    def __init__(self, lane, number):
        self.lane, self.number, self.socket = lane, number, lane.socket
        self._msns = [0] * 4

    def frame(self, segment, **fields):
        return Frame(segment, self.number, **fields).encode(self.lane.peer.crc)

    def send(self, *segments, **fields):
        self.socket.sendall(b"".join(self.frame(segment, **fields) for segment in segments))

    def say(self, kind, **fields):
        self.lane.send(control(kind, self.number, **fields))

    def receive(self):
        """The next frame that is more than an acknowledgement."""
        while (frame := self.lane.receive(self.number)).control == Control.ACK:
            pass
        return frame

    def expect(self, kind):
        frame = self.receive()
        assert frame.control == kind, frame
        return frame

    def wait_for_ack(self, count):
        while self.lane.receive(self.number).ack != count:
            pass

    def expect_terminate(self, *error):
        segment = self.receive().segment
        assert (segment.opcode, segment.payload.hex()) == (TERMINATE, terminate(*error).payload.hex())
        self.expect(Control.CLOSE)
