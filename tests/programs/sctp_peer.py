"""Just enough SCTP in UDP to be a standard DDP peer that sends what a test chooses."""

import socket
import struct

from iwarp import crc32c

DATA, INIT, INIT_ACK, SACK, ABORT, COOKIE_ECHO, COOKIE_ACK = 0, 1, 2, 3, 6, 10, 11
SEGMENT, CONTROL = 16, 17
INITIATE, ACCEPT, TERMINATE = 1, 2, 4
COOKIE, ADAPTATION, UNORDERED_WHOLE = 7, 0xC006, 7


def item(head, value):
    """A chunk or a parameter, which have one form."""
    return struct.pack("!HH", head, 4 + len(value)) + value + bytes(-len(value) % 4)


def items(data):
    while data:
        head, length = struct.unpack_from("!HH", data)
        yield head, data[4:length]
        data = data[(length + 3) & ~3:]


class SctpPeer:
    def __init__(self, sockets, address, port, indication=1):
        self._socket = sockets.socket(kind=socket.SOCK_DGRAM)
        self._socket.connect((address, port))
        self._port, self._tag, self._tsn = port, 0, 1
        self._chunks, self._seen = [], set()
        adaptation = b"" if indication is None else item(ADAPTATION, struct.pack("!I", indication))
        self._send(INIT, 0, struct.pack("!IIHHI", 99, 1 << 20, 8, 8, self._tsn) + adaptation)
        answer = self.next(INIT_ACK)
        self._tag, = struct.unpack_from("!I", answer)
        self._send(COOKIE_ECHO, 0, dict(items(answer[16:]))[COOKIE])
        self.next(COOKIE_ACK)

    def _send(self, kind, flags, value):
        header, chunk = struct.pack("!HHI", 5000, self._port, self._tag), item(kind << 8 | flags, value)
        self._socket.send(header + crc32c(header + bytes(4) + chunk) + chunk)

    def next(self, kind):
        """The value of the next chunk of this type. Others are skipped."""
        while True:
            while not self._chunks:
                self._chunks = list(items(self._socket.recv(1 << 16)[12:]))
            head, value = self._chunks.pop(0)
            if head >> 8 == kind:
                return value

    def send(self, stream, protocol, number, body):
        self._send(DATA, UNORDERED_WHOLE,
                   struct.pack("!IHHIH", self._tsn, stream, 0, protocol, number) + body)
        self._tsn += 1

    def receive(self):
        """The stream, protocol, DDP sequence number and body of the next new DATA chunk."""
        while True:
            value = self.next(DATA)
            tsn, stream, _, protocol, number = struct.unpack_from("!IHHIH", value)
            self._send(SACK, 0, struct.pack("!IIHH", tsn, 1 << 20, 0, 0))
            if tsn not in self._seen:
                self._seen.add(tsn)
                return stream, protocol, number, value[14:]

    def close(self):
        self._socket.close()
