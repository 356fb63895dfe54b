"""A scripted iWARP peer, written from RFC 5040, 5041, 5044, 6581 and 7306. It shares no code with roi.

It sends whatever it is told to, and checks the framing of all that it receives.
"""

import socket
import struct
from dataclasses import dataclass

REQUEST, REPLY = b"MPA ID Req Frame", b"MPA ID Rep Frame"
MARKERS, CRC, REJECTED, ENHANCED = 0x80, 0x40, 0x20, 0x10
ROI_OFFER, ROI_CONSENT, ROI_TRUNKS = 0x01, 0x02, 0x08
UNSTATED = 0x3FFF
MARKER_INTERVAL = 512

(WRITE, READ_REQUEST, READ_RESPONSE, SEND, SEND_INVALIDATE, SEND_SOLICITED, SEND_SOLICITED_INVALIDATE,
 TERMINATE, IMMEDIATE, IMMEDIATE_SOLICITED, ATOMIC_REQUEST, ATOMIC_RESPONSE) = range(12)
QUEUES = {READ_REQUEST: 1, ATOMIC_REQUEST: 1, TERMINATE: 2, ATOMIC_RESPONSE: 3}
FETCH_ADD, COMPARE_SWAP = 0, 2
ALL_ONES = 2**64 - 1

READ_BODY = struct.Struct(">IQIIQ")  # sink STag and offset, size, source STag and offset
ATOMIC_BODY = struct.Struct(">IIIQQQQQ")  # operation, id, STag, offset, data, mask, compare, mask
ATOMIC_RESULT = struct.Struct(">IQ")


def _crc_of_byte(value):
    for _ in range(8):
        value = value >> 1 ^ (0x82F63B78 if value & 1 else 0)
    return value


_CRC_TABLE = [_crc_of_byte(value) for value in range(256)]


def crc32c(data):
    """In the order of the wire."""
    value = 0xFFFFFFFF
    for byte in data:
        value = _CRC_TABLE[value & 0xFF ^ byte] ^ value >> 8
    return struct.pack("<I", value ^ 0xFFFFFFFF)


def flip(data, index, bits=0x01):
    changed = bytearray(data)
    changed[index] ^= bits
    return bytes(changed)


@dataclass
class Start:
    """An MPA Request or Reply."""

    flags: int = CRC | ENHANCED
    revision: int = 2
    ird: int = 8
    ord: int = 8
    peer_to_peer: bool = False
    rtr: frozenset = frozenset()  # of SEND, WRITE and READ_REQUEST
    private_data: bytes = b""

    def encode(self, key):
        data = self.private_data
        if self.flags & ENHANCED:
            first = self.peer_to_peer << 15 | (SEND in self.rtr) << 14 | self.ird
            second = (WRITE in self.rtr) << 15 | (READ_REQUEST in self.rtr) << 14 | self.ord
            data = struct.pack(">HH", first, second) + data
        return key + struct.pack(">BBH", self.flags, self.revision, len(data)) + data

    @classmethod
    def decode(cls, flags, revision, data):
        if not flags & ENHANCED:
            return cls(flags, revision, private_data=data)
        first, second = struct.unpack_from(">HH", data)
        forms = {SEND: first & 0x4000, WRITE: second & 0x8000, READ_REQUEST: second & 0x4000}
        return cls(flags, revision, first & 0x3FFF, second & 0x3FFF, bool(first & 0x8000),
                   frozenset(form for form in forms if forms[form]), data[4:])


@dataclass
class Segment:
    """A DDP segment, which is tagged if `queue` is None. `offset` is the TO or the MO."""

    opcode: int
    payload: bytes = b""
    stag: int = 0
    offset: int = 0
    queue: int | None = None
    msn: int = 0
    last: bool = True
    ddp_version: int = 1
    rdmap_version: int = 1

    @property
    def header(self):
        control = (self.queue is None) << 7 | self.last << 6 | self.ddp_version
        start = struct.pack(">BBI", control, self.rdmap_version << 6 | self.opcode, self.stag)
        if self.queue is None:
            return start + struct.pack(">Q", self.offset)
        return start + struct.pack(">III", self.queue, self.msn, self.offset)

    def __bytes__(self):
        return self.header + self.payload

    @classmethod
    def decode(cls, data):
        control, rdmap, stag = struct.unpack_from(">BBI", data)
        assert control & 0x3F == 1 and rdmap & 0xF0 == 0x40, "a version or reserved bit is wrong"
        opcode, last = rdmap & 0x0F, bool(control & 0x40)
        if control & 0x80:
            return cls(opcode, data[14:], stag, *struct.unpack_from(">Q", data, 6), last=last)
        queue, msn, offset = struct.unpack_from(">III", data, 6)
        return cls(opcode, data[18:], stag, offset, queue, msn, last)


def terminate(code, segment=None, with_request=False):
    """The Terminate for an error, given as layer, type and code in 0xLTCC."""
    flags, quoted = 0, b""
    if segment:
        flags, quoted = 0xC0, struct.pack(">H", len(bytes(segment))) + segment.header
    if with_request:
        flags, quoted = flags | 0x20, quoted + segment.payload
    return Segment(TERMINATE, struct.pack(">HBx", code, flags) + quoted, queue=2, msn=1)


class Peer:
    def __init__(self, connection):
        self.socket = connection
        self.crc = self.sends_markers = self.receives_markers = False
        self._sent = self._received = 0  # since the start-up frames
        self._msns = [0] * 4

    def read(self, count):
        data = b""
        while len(data) < count:
            part = self.socket.recv(count - len(data))
            assert part, f"the stream ended after {len(data)} of {count} bytes"
            data += part
        return data

    def read_start(self, key):
        found, flags, revision, length = struct.unpack(">16sBBH", self.read(20))
        assert found == key
        return Start.decode(flags, revision, self.read(length))

    def _agree(self, ours, theirs):
        self.crc = bool((ours.flags | theirs.flags) & CRC)
        self.sends_markers = bool(theirs.flags & MARKERS)
        self.receives_markers = bool(ours.flags & MARKERS)

    def request(self, start):
        self._request = start
        self.socket.sendall(start.encode(REQUEST))

    def read_reply(self):
        reply = self.read_start(REPLY)
        self._agree(self._request, reply)
        return reply

    def reply(self, start, request):
        self._agree(start, request)
        self.socket.sendall(start.encode(REPLY))

    def frame(self, segment, marker_error=0):
        """The next FPDU, which the caller must send."""
        data = bytes(segment)
        data = struct.pack(">H", len(data)) + data + bytes(-(len(data) + 2) % 4)
        if self.sends_markers:
            data = self._mark(data, marker_error)
        self._sent += len(data) + 4
        return data + (crc32c(data) if self.crc else bytes(4))

    def _mark(self, data, error):
        marked = bytearray(4 if self._sent % MARKER_INTERVAL == 0 else 0)
        length_at = len(marked)
        for at in range(0, len(data), 4):
            marked += data[at:at + 4]
            if (self._sent + len(marked)) % MARKER_INTERVAL == 0:
                marked += struct.pack(">HH", 0, len(marked) - length_at + error)
        return bytes(marked)

    def send(self, *segments):
        self.socket.sendall(b"".join(map(self.frame, segments)))

    def untagged(self, opcode, payload=b"", **fields):
        """A whole message in one segment, with its queue's next MSN."""
        queue = QUEUES.get(opcode, 0)
        self._msns[queue] += 1
        return Segment(opcode, payload, **{"queue": queue, "msn": self._msns[queue]} | fields)

    def read_request(self, stag, offset, size, sink=(0x51, 0x1000)):
        return self.untagged(READ_REQUEST, READ_BODY.pack(*sink, size, stag, offset))

    def atomic_request(self, operation, stag, offset, data, mask, compare=0, compare_mask=ALL_ONES):
        body = ATOMIC_BODY.pack(operation, 77, stag, offset, data, mask, compare, compare_mask)
        return self.untagged(ATOMIC_REQUEST, body)

    def _read_unmarked(self, count, wire):
        """Reads bytes of one FPDU, and adds them to `wire` with any markers before or among them."""
        data = b""
        while len(data) < count:
            room = count - len(data)
            if self.receives_markers:
                at = (self._received + len(wire)) % MARKER_INTERVAL
                if at == 0:
                    length_at = 4 if wire and self._received % MARKER_INTERVAL == 0 else 0
                    expected = struct.pack(">HH", 0, len(wire) - length_at)
                    assert self.read(4) == expected, "a marker is wrong"
                    wire += expected
                room = min(room, MARKER_INTERVAL - (at or 4))
            part = self.read(room)
            data += part
            wire += part
        return data

    def receive(self):
        wire = bytearray()
        length, = struct.unpack(">H", self._read_unmarked(2, wire))
        data = self._read_unmarked(length, wire)
        assert not any(self._read_unmarked(-(length + 2) % 4, wire)), "the pad is not zero"
        crc = self._read_unmarked(4, wire)
        assert not self.crc or crc == crc32c(wire[:-4]), "a CRC is wrong"
        self._received += len(wire)
        self.frame_size = len(wire)
        return Segment.decode(data)

    def receive_message(self):
        """The segments of one message, checked against each other and joined."""
        message = self.receive()
        while not message.last:
            part = self.receive()
            assert part.offset == message.offset + len(message.payload)
            assert (part.opcode, part.stag, part.queue, part.msn) == (
                message.opcode, message.stag, message.queue, message.msn)
            message.payload += part.payload
            message.last = part.last
        return message

    def synchronise(self):
        """Returns once all that was sent has been delivered, which an empty Read proves."""
        self.send(self.read_request(0, 0, 0))
        assert self.receive() == Segment(READ_RESPONSE, b"", 0x51, 0x1000)

    def is_silent(self, seconds=0.05):
        before = self.socket.gettimeout()
        self.socket.settimeout(seconds)
        try:
            self.socket.recv(1, socket.MSG_PEEK)
        except TimeoutError:
            return True
        finally:
            self.socket.settimeout(before)
        return False

    def expect_end(self):
        """The other end must close gracefully, with nothing more to say."""
        assert self.socket.recv(256) == b""

    def expect_terminate(self, *error, **parts):
        assert bytes(self.receive()).hex() == bytes(terminate(*error, **parts)).hex()
        self.expect_end()

    def close(self):
        self.socket.close()
