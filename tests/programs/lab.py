"""The `lab` fixture: the scripted peer and the target on one private host, in each profile."""

from contextlib import ExitStack, closing

import pytest

from hosts import Host, why_no_network
from iwarp import READ_BODY, READ_REQUEST, READ_RESPONSE, REQUEST, WRITE, Peer, Segment, Start
from sockets import Sockets, accept
from target import Target

LOOPBACK = "127.0.0.1"


class Lab(ExitStack):
    def __init__(self, host, sockets, program, profile):
        super().__init__()
        self.sockets = sockets
        self._host, self._program, self._profile = host, program, profile
        self._peers = ExitStack()

    def passer_by(self, **settings):
        """A target for a `with` block."""
        settings = {"profile": self._profile, "link": "tcp", "crc": "on"} | settings
        return closing(Target.start(self._host, self._program, **settings))

    def target(self, **settings):
        """Starts a target that listens on its `port`. Its memory is checked when the test ends."""
        target = self.enter_context(self.passer_by(**settings))
        target.port = target.listen(LOOPBACK)
        self.callback(target.check_memory)
        return target

    def keep(self, thing):
        return self._peers.enter_context(closing(thing))

    def peer(self, port):
        """A peer that has connected, and said nothing yet."""
        return self.keep(Peer(self.sockets.connect(LOOPBACK, port)))

    def listener(self):
        """A socket for the target to dial, and its address and port."""
        listener = self.keep(self.sockets.listen(LOOPBACK))
        return listener, listener.getsockname()

    def answer(self, listener):
        """A peer that has taken the next connection, and that connection's Request."""
        peer = self.keep(Peer(accept(listener)))
        return peer, peer.read_start(REQUEST)

    def ask(self, target, request, **acceptance):
        """The peer asks, and the target accepts. Gives the peer, the target's end and the Reply."""
        peer = self.peer(target.port)
        peer.request(request)
        end = target.next_request()
        end.accept(**acceptance)
        return peer, end, peer.read_reply()

    def connect(self, target, request=None, **acceptance):
        """A connection from the peer, on which either end may send."""
        peer, end, _ = self.ask(target, request or Start(), **acceptance)
        peer.send(Segment(WRITE))
        end.wait_connected()
        return peer, end

    def be_dialled(self, target, reply=None):
        """A connection from the target, on which either end may send."""
        listener, place = self.listener()
        end = target.dial(*place)
        peer, request = self.answer(listener)
        peer.reply(reply or Start(peer_to_peer=True, rtr={WRITE}), request)
        first = peer.receive()
        if first.opcode == READ_REQUEST:
            peer.send(Segment(READ_RESPONSE, b"", *READ_BODY.unpack(first.payload)[:2]))
        end.wait_connected()
        return peer, end

    def close(self):
        self._peers.close()
        super().close()


@pytest.fixture(scope="module")
def lab_host(stage):
    if reason := why_no_network():
        pytest.skip(reason)
    with closing(Host(1, stage.roi)) as host, closing(Sockets(host)) as sockets:
        yield host, sockets


@pytest.fixture(params=["roce", "iwarp"])
def profile(request):
    return request.param


@pytest.fixture
def lab(lab_host, stage, profile):
    with closing(Lab(*lab_host, stage.add("tests/target"), profile)) as made:
        yield made
