"""Sockets and TUN devices inside a namespace, for the test's own use.

Run as a script in the namespace, this file makes them and passes them out.
"""

import fcntl
import os
import socket
import struct
import subprocess
import sys

TUNSETIFF = 0x400454CA
IFF_TUN_NO_PI = 0x1001
TIMEOUT = 20.0


class Sockets:
    def __init__(self, namespace):
        self._line, theirs = socket.socketpair(type=socket.SOCK_SEQPACKET)
        with theirs:
            self._maker = subprocess.Popen([*namespace.enter, sys.executable, "-IS", __file__],
                                           stdin=theirs)

    def _ask(self, *words):
        self._line.send(" ".join(map(str, words)).encode())
        answer, descriptors, _, _ = socket.recv_fds(self._line, 256, 1)
        if not descriptors:
            raise OSError(answer.decode())
        os.set_inheritable(descriptors[0], False)
        return descriptors[0]

    def socket(self, family=socket.AF_INET, kind=socket.SOCK_STREAM):
        made = socket.socket(family, kind, fileno=self._ask("socket", int(family), int(kind)))
        made.settimeout(TIMEOUT)
        if kind == socket.SOCK_STREAM:
            made.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        return made

    def connect(self, address, port):
        made = self.socket()
        made.connect((address, port))
        return made

    def listen(self, address, port=0):
        made = self.socket()
        made.bind((address, port))
        made.listen()
        return made

    def tun(self, name):
        """The descriptor of a new TUN device, which lasts until that is closed."""
        return self._ask("tun", name)

    def close(self):
        self._line.close()
        self._maker.wait()


def accept(listener):
    made, _ = listener.accept()
    made.settimeout(TIMEOUT)
    return made


def make(kind, *arguments):
    if kind == "socket":
        return socket.socket(*map(int, arguments)).detach()
    descriptor = os.open("/dev/net/tun", os.O_RDWR)
    fcntl.ioctl(descriptor, TUNSETIFF, struct.pack("16sH22x", arguments[0].encode(), IFF_TUN_NO_PI))
    return descriptor


def serve(line):
    while request := line.recv(256):
        try:
            descriptor = make(*request.decode().split())
        except OSError as error:
            line.send(str(error).encode())
        else:
            socket.send_fds(line, [b"made"], [descriptor])
            os.close(descriptor)


if __name__ == "__main__":
    serve(socket.socket(fileno=0))
