"""A relay that cuts a resuming connection at an exact byte."""

import contextlib
import select
import socket
import struct
import threading

CALL_SIZE, SWITCH_SIZE = 40, 20


def reset(end):
    end.setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, struct.pack("ii", 1, 0))
    end.close()


class Cutter:
    """Passes on every connection to its listeners. `routes` gives each one's destination.

    After arm(), it lets so many more bytes through from the sender and then resets both ends. With
    `late` it resets only the sender, and gives the receiver the rest once the next path is in use.
    """

    def __init__(self, sockets, routes):
        self.cuts = self.late_bytes = 0
        self._sockets, self._routes = sockets, routes
        self._other, self._address, self._passed = {}, {}, {}
        self._sender = self._held = None
        self._allowances, self._late = [], False
        self._lock = threading.Lock()
        self._stopping = False
        self._thread = threading.Thread(target=self._serve, daemon=True)
        self._thread.start()

    def arm(self, sender, *allowances, late=False):
        """Each allowance counts from the cut before it."""
        with self._lock:
            self._sender, self._allowances, self._late = sender, list(allowances), late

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
        self._passed |= {near: 0, far: 0}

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
            self._release_late_bytes(source)
            if self._allowances and self._address[source] == self._sender:
                if len(data) > self._allowances[0]:
                    return self._cut(source, data, self._allowances.pop(0))
                self._allowances[0] -= len(data)
            self._other[source].sendall(data)
            self._passed[source] += len(data)
        except OSError:
            if source in self._other:
                reset(self._part(source))

    def _cut(self, source, data, allowance):
        sink = self._part(source)
        self.cuts += 1
        with contextlib.suppress(OSError):
            sink.sendall(data[:allowance])
        if self._late:
            self._held = sink, data[allowance:]
        else:
            reset(sink)

    def _release_late_bytes(self, source):
        """The receiver's answer to the call shows that it has said where to go on from."""
        if self._held and self._address[source] != self._sender and not self._passed[source]:
            (sink, rest), self._held = self._held, None
            self.late_bytes += len(rest)
            with contextlib.suppress(OSError), sink:
                sink.sendall(rest)

    def close(self):
        self._stopping = True
        self._thread.join()
        for end in *self._routes, *self._other:
            end.close()
