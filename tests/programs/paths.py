"""What may stand between two hosts: a relay, a bad line, and a wire tap."""

import collections
import contextlib
import os
import random
import select
import socket
import struct
import threading
import time

from sockets import accept

ETH_P_ALL, SO_RCVBUFFORCE = 3, 33


class Relay:
    """Passes one TCP connection on, in pieces of random size."""

    def __init__(self, listener, dial):
        self.pieces = 0
        self._thread = threading.Thread(target=self._serve, args=(listener, dial), daemon=True)
        self._thread.start()

    def _serve(self, listener, dial):
        with listener, accept(listener) as near, dial() as far:
            back = threading.Thread(target=self._pump, args=(far, near, 1), daemon=True)
            back.start()
            self._pump(near, far, 2)
            back.join()

    def _pump(self, source, sink, seed):
        chance = random.Random(seed)
        with contextlib.suppress(OSError):
            while piece := source.recv(chance.randint(1, chance.choice([3, 60, 3000, 30000]))):
                sink.sendall(piece)
                self.pieces += 1
                # Lets the receiver see this cut before the next piece joins it.
                time.sleep(0.0001)
        with contextlib.suppress(OSError):
            sink.shutdown(socket.SHUT_WR)

    def close(self):
        self._thread.join()


class BadLine:
    """Joins two TUN devices, and delays and drops the packets between them."""

    def __init__(self, ends, delay, loss):
        self.dropped = self.largest = 0
        self._ends, self._delay, self._loss = ends, delay, loss
        self._stopping = False
        self._thread = threading.Thread(target=self._carry, daemon=True)
        self._thread.start()

    def _carry(self):
        chance = random.Random(1)
        in_flight = collections.deque()
        while not self._stopping:
            wait = max(0, in_flight[0][0] - time.monotonic()) if in_flight else 0.05
            for end in select.select(self._ends, [], [], wait)[0]:
                packet = os.read(end, 65536)
                self.largest = max(self.largest, len(packet))
                if chance.random() < self._loss:
                    self.dropped += 1
                else:
                    in_flight.append((time.monotonic() + self._delay, sum(self._ends) - end, packet))
            while in_flight and in_flight[0][0] <= time.monotonic():
                with contextlib.suppress(OSError):  # the device is not up yet
                    os.write(*in_flight.popleft()[1:])

    def close(self):
        self._stopping = True
        self._thread.join()
        for end in self._ends:
            os.close(end)


class Tap:
    """Holds the Ethernet frames that cross an interface, up to a few megabytes."""

    def __init__(self, sockets, interface):
        self._socket = sockets.socket(socket.AF_PACKET, socket.SOCK_RAW)
        self._socket.setblocking(False)
        option = SO_RCVBUFFORCE if os.geteuid() == 0 else socket.SO_RCVBUF
        self._socket.setsockopt(socket.SOL_SOCKET, option, 16 << 20)
        self._socket.bind((interface, ETH_P_ALL))

    def take(self):
        frames = []
        with contextlib.suppress(BlockingIOError):
            while True:
                frames.append(self._socket.recv(1 << 17))
        return frames

    def save(self, path):
        header = struct.pack("=IHHiIII", 0xA1B2C3D4, 2, 4, 0, 0, 1 << 18, 1)
        records = (struct.pack("=IIII", 0, number, len(frame), len(frame)) + frame
                   for number, frame in enumerate(self.take()))
        path.write_bytes(header + b"".join(records))

    def close(self):
        self._socket.close()
