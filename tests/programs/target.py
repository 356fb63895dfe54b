"""Drives the libroi program in tests/scripted_peer, and keeps a model of its memory."""

import contextlib
import os
import random
import signal
import socket
import subprocess
import time
from dataclasses import dataclass, replace
from pathlib import Path
from types import SimpleNamespace

from hosts import NOBODY, as_user, environment

ARENA_SIZE, GUARD, GUARD_SIZE = 256 << 10, b"\xa5", 64
WAIT_MS = 20000

# The values of include/roi.
LOCAL_WRITE, REMOTE_WRITE, REMOTE_READ, REMOTE_ATOMIC, BIND = 1, 2, 4, 8, 16
ANY_ACCESS = LOCAL_WRITE | REMOTE_WRITE | REMOTE_READ | REMOTE_ATOMIC
Op = SimpleNamespace(SEND=0, WRITE=1, READ=2, FETCH_ADD=3, COMPARE_SWAP=4, RECEIVE=128,
                     RECEIVE_WRITE=129)
Post = SimpleNamespace(FENCE=2, SOLICITED=4, IMMEDIATE=16, INVALIDATE=32, MASKED=64)
Arrived = SimpleNamespace(IMMEDIATE=1, INVALIDATED=2, SOLICITED=4)
Done = SimpleNamespace(OK=0, LOCAL_LENGTH=1, LOCAL_OP=2, LOCAL_PROTECTION=3, FLUSHED=4, BAD_RESPONSE=5,
                       REMOTE_INVALID=7, REMOTE_ACCESS=8, RETRY_EXCEEDED=10)
Event = SimpleNamespace(REQUEST_ERROR=33, ACCESS_ERROR=34, REQUEST=48, CONNECTED=49, FAILED=50,
                        DISCONNECTED=51)
Status = SimpleNamespace(OK=0, NOT_SUPPORTED=2, TIMEOUT=9, DENIED=13, REJECTED=23,
                         PROTOCOL_ERROR=24, CONNECTION_LOST=25)


def noise(length, seed=0):
    return random.Random(length + seed).randbytes(length)


@dataclass
class Buffer:
    """A part of the arena. Once registered it has a key, and the address that a peer names."""

    offset: int
    length: int
    index: int = 0
    key: int = 0
    address: int = 0


NOTHING = Buffer(0, 0)


class Target:
    def __init__(self, control, process=None):
        self._control = control
        self._file = control.makefile("rw")
        self._process = process
        self._free = GUARD_SIZE
        self._events = []
        self.model = bytearray(GUARD * ARENA_SIZE)

    @classmethod
    def start(cls, host, program, *arguments, **settings):
        """Runs it without privilege. Settings go by name: crc="off"."""
        variables = {f"ROI_{name.upper()}": str(value) for name, value in settings.items()}
        ours, theirs = socket.socketpair()
        with theirs:
            process = subprocess.Popen([*host.enter, *as_user(NOBODY), program, *arguments],
                                       stdin=theirs, stdout=theirs, env=environment(variables))
        ours.settimeout(2 * WAIT_MS / 1000)
        return cls(ours, process)

    def call(self, *words):
        print(*(word.hex() if isinstance(word, bytes) else word for word in words), file=self._file,
              flush=True)
        line = self._file.readline()
        assert line, f"the target ended during `{words[0]}`"
        fields = dict(field.split("=") for field in line.split())
        values = {name: bytes.fromhex(value[1:]) if value[0] == ":" else int(value)
                  for name, value in fields.items()}
        return SimpleNamespace(**values) if values else None

    def buffer(self, content):
        """Memory between guards, of a length or with the given bytes."""
        made = Buffer(self._free, content if isinstance(content, int) else len(content))
        self._free += (made.length + GUARD_SIZE + 7) & ~7
        assert self._free <= ARENA_SIZE
        if not isinstance(content, int):
            self.call("store", made.offset, content)
            self.expect(made, content)
        return made

    def region(self, content, access=ANY_ACCESS, domain=0, iova=0):
        made = self.buffer(content)
        return replace(made, **vars(self.call("register", made.offset, made.length, access, domain,
                                              iova)))

    def deregister(self, region):
        self.call("deregister", region.index)

    def expect(self, buffer, data, at=0):
        """Tells the model what should have been placed."""
        self.model[buffer.offset + at:buffer.offset + at + len(data)] = data

    def content(self, buffer):
        return self.call("dump").memory[buffer.offset:buffer.offset + buffer.length]

    def check_memory(self, length=ARENA_SIZE):
        """Every byte, guards included, must be as the model has it."""
        memory = self.call("dump", length).memory
        if memory != self.model[:length]:
            wrong = [at for at in range(length) if memory[at] != self.model[at]]
            raise AssertionError(f"{len(wrong)} bytes are wrong, from {wrong[0]} to {wrong[-1]}")

    def event(self, *codes, end=None, wait_ms=WAIT_MS):
        """The first event with one of these codes, or None. Others are kept for later."""
        while True:
            for event in self._events:
                if event.code in codes and end in (None, event.end):
                    self._events.remove(event)
                    return event
            if not (event := self.call("event", wait_ms)):
                return None
            self._events.append(SimpleNamespace(**{"end": None} | vars(event)))

    def listen(self, address, port=0):
        return self.call("listen", port, address).port

    def next_request(self):
        event = self.event(Event.REQUEST)
        assert event, "no request came"
        return End(self, event.end)

    def dial(self, address, port, private_data=b"", ird=0, ord=0):
        return End(self, self.call("dial", port, address, ird, ord, private_data).end)

    def queue_pair(self):
        """One to connect by hand."""
        made = self.call("create")
        return End(self, made.end, made.number)

    @contextlib.contextmanager
    def stopped(self):
        self._process.send_signal(signal.SIGSTOP)
        os.waitid(os.P_PID, self._process.pid, os.WSTOPPED | os.WNOWAIT)
        try:
            yield
        finally:
            if self._process:
                self._process.send_signal(signal.SIGCONT)

    def kill(self):
        self._process.kill()
        self._process.wait()
        self._process = None

    def descriptors(self):
        return len(list(Path(f"/proc/{self._process.pid}/fd").iterdir()))

    def mappings(self):
        return Path(f"/proc/{self._process.pid}/maps").read_text()

    def limit_descriptors(self, count):
        self.call("limit", count)

    def resident_bytes(self):
        status = Path(f"/proc/{self._process.pid}/status").read_text()
        return int(status.split("RssAnon:")[1].split()[0]) << 10

    def close(self):
        """It must be able to destroy all that it made, and exit."""
        self._file.close()
        self._control.close()
        if self._process:
            try:
                assert self._process.wait(WAIT_MS / 1000) == 0
            finally:
                self._process.kill()


@dataclass
class End:
    """The target's end of a connection."""

    target: Target
    index: int
    number: int = 0

    def _call(self, command, *words):
        return self.target.call(command, self.index, *words)

    def accept(self, private_data=b"", ird=0, ord=0):
        self._call("accept", ird, ord, private_data)

    def reject(self, private_data=b""):
        self._call("reject", private_data)

    def ready(self, address, number, timeout=15):
        self._call("ready", number, timeout, f"::ffff:{address}")

    def disconnect(self):
        self._call("disconnect")

    def destroy(self):
        self._call("destroy")

    def describe(self):
        info = self._call("describe")
        info.cause = info.cause.decode()
        return info

    def inspect(self):
        return self._call("inspect")

    def event(self, *codes):
        event = self.target.event(*codes, end=self.index)
        assert event, f"no event came with a code in {codes}"
        return event

    def wait_connected(self):
        assert self.event(Event.CONNECTED, Event.FAILED).code == Event.CONNECTED, self.describe().cause

    def wait_ended(self):
        """The status with which the attempt or the connection ended."""
        return self.event(Event.FAILED, Event.DISCONNECTED).status

    def window(self, length, access=REMOTE_WRITE | REMOTE_READ):
        """A key that is tied to this connection, and that the peer may invalidate."""
        region = self.target.region(length, LOCAL_WRITE | BIND)
        bound = self._call("bind", region.index, region.offset, length, access)
        assert self.poll().status == Done.OK
        return replace(region, **vars(bound))

    def receive(self, room):
        """Posts a buffer, or a new one of that length."""
        buffer = room if isinstance(room, Buffer) else self.target.buffer(room)
        self._call("receive", buffer.offset, buffer.length)
        return buffer

    def try_post(self, opcode, buffer=NOTHING, key=0, address=0, flags=0, immediate=0, atomic=()):
        """`atomic` is the operand, the value to compare, and their masks."""
        return self._call("post", buffer.offset, buffer.length, opcode, flags, key, address, immediate,
                          *atomic)

    def post(self, *request, **fields):
        result = self.try_post(*request, **fields)
        assert result.status == Status.OK, result.cause

    def poll(self):
        completion = self._call("poll", WAIT_MS)
        assert completion, "no completion came"
        return completion

    def is_idle(self):
        return self._call("poll", 0) is None

    def run(self, *request, **fields):
        """Posts a request, and gives its completion's status."""
        self.post(*request, **fields)
        return self.poll().status


def connect(client, server, address, port):
    """Connects two targets, of which `server` listens. Gives the client's end and the server's."""
    near = client.dial(address, port)
    far = server.next_request()
    far.accept()
    near.wait_connected()
    far.wait_connected()
    return near, far


def exchange(near, far, size):
    """Writes, Reads and Sends `size` bytes from one end, and checks all memory at both."""
    data = noise(size)
    source, sink = near.target.buffer(data), near.target.buffer(size)
    region, inbox = far.target.region(size), far.receive(size)
    near.post(Op.WRITE, source, region.key, region.address)
    near.post(Op.READ, sink, region.key, region.address)
    near.post(Op.SEND, source)
    assert [near.poll().status for _ in range(3)] == [Done.OK] * 3
    arrived = far.poll()
    assert (arrived.status, arrived.length) == (Done.OK, size)
    for target, buffer in (near.target, sink), (far.target, region), (far.target, inbox):
        target.expect(buffer, data)
    near.target.check_memory()
    far.target.check_memory()


def eventually(condition, what):
    deadline = time.monotonic() + WAIT_MS / 1000
    while not condition():
        assert time.monotonic() < deadline, what
        time.sleep(0.01)
