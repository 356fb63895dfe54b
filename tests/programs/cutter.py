"""A relay that cuts or damages a lane at an exact byte."""

import contextlib
import select
import socket
import struct
import threading

from iwarp import flip


def reset(end):
    end.setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, struct.pack("ii", 1, 0))
    end.close()


class Cutter:
    """Passes on every connection to its listeners. `routes` gives each one's destination.

    After arm(), it lets so many more bytes through from the sender and then resets both ends. With
    `late` it resets only the sender, and gives the receiver the rest once the next path is in use.
    With `flips` it changes one bit of the next byte instead.
    """

    def __init__(self, sockets, routes):
        self.cuts = self.late_bytes = 0
        self._sockets, self._routes = sockets, routes
        self._other, self._address = {}, {}
        self._sender = self._held = None
        self._allowances, self._late, self._flips = [], False, False
        self._intact, self._intact_of_new = {}, None
        self._lock = threading.Lock()
        self._stopping = False
        self._thread = threading.Thread(target=self._serve, daemon=True)
        self._thread.start()

    def arm(self, sender, *allowances, late=False, flips=False):
        """Each allowance counts from the cut before it."""
        with self._lock:
            self._sender, self._allowances = sender, list(allowances)
            self._late, self._flips = late, flips

    def spoil(self, sender, start_up_size):
        """Changes a bit of the sender's next byte, and of the first after each later start-up.

        Each connection has its own count, since a slow one gets a rival.
        """
        with self._lock:
            self._sender, self._intact_of_new = sender, start_up_size
            self._intact = {end: 0 for end in self._other if self._address[end] == sender}

    @property
    def connections(self):
        with self._lock:
            return len(self._other) // 2

    def _serve(self):
        while not self._stopping:
            for ready in select.select([*self._routes, *self._other], [], [], 0.05)[0]:
                with self._lock:
                    if ready in self._routes:
                        self._join(ready)
                    elif ready in self._other:
                        self._pass_on(ready)

    def _join(self, listener):
        near, (address, _) = listener.accept()
        try:
            far = self._sockets.connect(*self._routes[listener])
        except OSError:
            reset(near)
            return
        self._other |= {near: far, far: near}
        self._address |= {near: address, far: self._routes[listener][0]}
        if address == self._sender and self._intact_of_new is not None:
            self._intact[near] = self._intact_of_new

    def _part(self, source):
        sink = self._other.pop(source)
        del self._other[sink]
        reset(source)
        return sink

    def _pass_on(self, source):
        try:
            data = source.recv(65536)
            if not data:
                raise ConnectionError
            self._release_late_bytes(source, data)
            if source in self._intact:
                if len(data) <= self._intact[source]:
                    self._intact[source] -= len(data)
                else:
                    data = self._flip(data, self._intact.pop(source))
            elif self._allowances and self._address[source] == self._sender:
                if len(data) <= self._allowances[0]:
                    self._allowances[0] -= len(data)
                elif self._flips:
                    data = self._flip(data, self._allowances.pop(0))
                else:
                    return self._cut(source, data, self._allowances.pop(0))
            self._other[source].sendall(data)
        except OSError:
            if source in self._other:
                reset(self._part(source))

    def _flip(self, data, offset):
        self.cuts += 1
        return flip(data, offset, 1 << self.cuts % 8)

    def _cut(self, source, data, allowance):
        sink = self._part(source)
        self.cuts += 1
        with contextlib.suppress(OSError):
            sink.sendall(data[:allowance])
        if self._late:
            self._held = sink, data[allowance:]
        else:
            reset(sink)

    def _release_late_bytes(self, source, data):
        """The receiver's hello shows that it has turned to the next path."""
        if self._held and self._address[source] != self._sender and b"roi!" in data:
            (sink, rest), self._held = self._held, None
            self.late_bytes += len(rest)
            with contextlib.suppress(OSError), sink:
                sink.sendall(rest)

    def close(self):
        self._stopping = True
        self._thread.join()
        for end in *self._routes, *self._other:
            end.close()
