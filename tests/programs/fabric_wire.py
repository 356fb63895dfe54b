"""A scripted client of the fabric manager, written from src/wire/fabric.h, and the `site` fixture."""

import io
import ipaddress
import itertools
import struct
import threading
from contextlib import ExitStack, closing, suppress
from enum import IntEnum
from types import SimpleNamespace

import pytest

from managers import NO_GRACE, PORT, Manager
from sockets import Sockets

MAGIC, VERSION = 0x726F6966, 2
REPLAY = 1
NODE_CAME, NODE_WENT, GROUP_CREATED, GROUP_DELETED = 1, 2, 4, 8
EVERYTHING = 15
LEASE = 3

Result = IntEnum("Result", "OK NOT_FOUND NOT_YET DENIED CONFLICT LIMIT INVALID UNSUPPORTED NOT_MASTER",
                 start=0)

# A body's members, as NAME:FORM. A form is a letter of `struct`, gid, text or [FORM].
NODE = "id:Q guid:Q pid:I host:text program:text identity:text gids:[gid]"
QUERY = "gid:gid pkey:H after:Q name:text"
SERVICE = "node:Q name:text id:Q gid:gid port:H pkey:H data:text"
GROUP = "mgid:gid qkey:I pkey:H traffic_class:B members:I"
CONTROLLER = ("node:Q gid:gid guid:Q vendor:I device:I io_class:H io_subclass:H protocol:H "
              "protocol_version:H name:text services:[Q,text]")
REQUESTS = {
    "hello": (1, "magic:I version:H"), "heartbeat": (2, ""), "register": (3, NODE),
    "subscribe": (4, "topics:I"), "find_path": (5, QUERY), "find_nodes": (6, QUERY),
    "find_services": (7, QUERY), "find_groups": (8, QUERY), "find_controllers": (9, QUERY),
    "offer_service": (10, SERVICE), "withdraw_service": (11, SERVICE), "join": (12, GROUP),
    "leave": (13, GROUP), "offer_controller": (14, CONTROLLER), "withdraw_controller": (15, CONTROLLER),
    "unknown": (63, "anything:Q"),
}
ANSWERS = {
    64: ("done", "result:B next:Q cause:text"),
    65: ("welcome", "version:H master:Q lease_ms:I grace_ms:I"),
    66: ("share", "dscp:B timeout_ms:I barred:? reregister:? pkeys:[H]"),
    67: ("path", "pkey:H peer_pkey:H " + NODE), 68: ("node", NODE + " pkeys:[H]"),
    69: ("service", SERVICE), 70: ("group", GROUP), 71: ("controller", CONTROLLER),
    72: ("notice", "topic:I node:Q gid:gid"),
}
HEADER = struct.Struct(">IBBxxI")
HEARTBEAT_ID = 0xFFFFFFFF


def pack(form, value):
    if form.startswith("["):
        return bytes([len(value or [])]) + b"".join(pack(form[1:-1], item) for item in value or [])
    if "," in form:
        return b"".join(map(pack, form.split(","), value))
    if form == "gid":
        return ipaddress.IPv6Address(f"::ffff:{value}" if "." in (value or "") else value or 0).packed
    if form == "text":
        text = (value or "").encode(errors="surrogateescape")
        return bytes([len(text)]) + text
    return struct.pack(">" + form, value or 0)


def unpack(form, body):
    if form.startswith("["):
        return [unpack(form[1:-1], body) for _ in range(body.read(1)[0])]
    if "," in form:
        return tuple(unpack(part, body) for part in form.split(","))
    if form == "gid":
        address = ipaddress.IPv6Address(body.read(16))
        return str(address.ipv4_mapped or address)
    if form == "text":
        return body.read(body.read(1)[0]).decode(errors="surrogateescape")
    return struct.unpack(">" + form, body.read(struct.calcsize(form)))[0]


def members(body):
    return [member.split(":") for member in body.split()]


def frame(request, number=1, flags=0, extra=b"", **values):
    kind, body = REQUESTS[request]
    packed = b"".join(pack(form, values.pop(name, None)) for name, form in members(body)) + extra
    assert not values
    return HEADER.pack(HEADER.size + len(packed), kind, flags, number) + packed


HELLO = frame("hello", magic=MAGIC, version=VERSION)


class Refused(Exception):
    def __init__(self, done):
        super().__init__(f"{Result(done.result).name}: {done.cause}")


def refused(result, cause=""):
    return pytest.raises(Refused, match=f"^{result.name}: .*{cause}")


class Client:
    """Each request is a method, which returns the answer's records or raises Refused."""

    def __init__(self, socket):
        self.socket = socket
        self.pushed = []
        self._input = socket.makefile("rb")
        self._numbers = itertools.count(2)
        self._sending = threading.Lock()
        self._closed = threading.Event()

    def send(self, data):
        with self._sending:
            self.socket.sendall(data)

    def keep_alive(self):
        def beat():
            with suppress(OSError):
                while not self._closed.wait(LEASE / 6):
                    self.send(frame("heartbeat", HEARTBEAT_ID))
        threading.Thread(target=beat, daemon=True).start()

    def receive(self):
        """The next message. EOFError once the manager has closed."""
        while True:
            try:
                header = self._input.read(HEADER.size)
            except ConnectionResetError:
                header = b""
            if not header:
                raise EOFError
            length, kind, _, number = HEADER.unpack(header)
            body = io.BytesIO(self._input.read(length - HEADER.size))
            name, layout = ANSWERS[kind]
            if number != HEARTBEAT_ID:
                return SimpleNamespace(kind=name, number=number,
                                       **{name: unpack(form, body) for name, form in members(layout)})

    def answer(self):
        records = []
        while (message := self.receive()).kind != "done" or not message.number:
            (records if message.number else self.pushed).append(message)
        if message.result:
            raise Refused(message)
        self.next = message.next
        return records

    def __getattr__(self, request):
        if request not in REQUESTS:
            raise AttributeError(request)

        def ask(**values):
            self.send(frame(request, next(self._numbers), **values))
            return self.answer()
        return ask

    def next_push(self):
        return self.pushed.pop(0) if self.pushed else self.receive()

    def notices(self):
        """All that the manager has raised so far, as (topic, address)."""
        self.heartbeat()
        notices = [(each.topic, each.gid) for each in self.pushed if each.kind == "notice"]
        self.pushed.clear()
        return notices

    def wait_closed(self):
        """The last thing that the manager said, if anything."""
        last = None
        with suppress(EOFError):
            while True:
                last = self.receive()
        return last

    def close(self):
        self._closed.set()
        with self._sending:
            self._input.close()
            self.socket.close()


class Site(ExitStack):
    """Managers and scripted clients on one host."""

    def __init__(self, host, stage):
        super().__init__()
        self.host, self._stage = host, stage
        self.sockets = self.enter_context(closing(Sockets(host)))
        self._ids = itertools.count(1)

    def manager(self, policy=NO_GRACE, **options):
        return Manager(self.host, self._stage, policy, **options)

    def connect(self, at="127.0.0.1"):
        return self.enter_context(closing(Client(self.sockets.connect(at, PORT))))

    def observer(self, at="127.0.0.1", lasting=True):
        client = self.connect(at)
        client.welcome, = client.hello(magic=MAGIC, version=VERSION)
        if lasting:
            client.keep_alive()
        return client

    def node(self, *gids, at="127.0.0.1", lasting=True, **record):
        client = self.observer(at, lasting)
        client.id = record.pop("id", None) or next(self._ids)
        client.share, = client.register(id=client.id, gids=gids, **record)
        return client


@pytest.fixture
def site(host, stage):
    with Site(host, stage) as made:
        yield made
