"""Programs on the two ends of kernel-peer's link."""

import itertools
import re
from contextlib import ExitStack, closing
from pathlib import Path

from hosts import NOBODY, Process, as_user
from paths import Tap
from sockets import Sockets, accept
from target import Target

KERNEL_PEER = Path(__file__).with_name("kernel-peer")
HOST, SIW, RXE = "198.18.0.1", "198.18.0.2", "198.18.2.2"
TIMEOUT = 40

# Every run has its own port, since a killed server's may linger.
ports = itertools.count(20000)

# Runs a server, and says when its port listens. Each new process is slow here, so it starts none.
SERVE = """printf -v bound ':%04X 0+:0000' "$0"; "$@" & pid=$!
has() { [[ -e /proc/net/$1 ]] && { read -rd '' <"/proc/net/$1"; [[ $REPLY =~ $2 ]]; }; }
listens() {
    has tcp "$bound 0A" || has tcp6 "$bound 0A" || has sctp/eps " 10 +[0-9]+ +$0 " ||
        { [[ $IN_UDP ]] && { has udp "$bound" || has udp6 "$bound"; }; }
}
until listens || ! kill -0 $pid; do read -rt 0.05 <> <(:); done
echo is listening; wait $pid"""


class Machines(ExitStack):
    def __init__(self, name, stage):
        super().__init__()
        self.enter = ["ip", "netns", "exec", name]
        self.stage = stage
        self._name = name
        self.sockets = self.keep(Sockets(self))

    def keep(self, thing):
        return self.enter_context(closing(thing))

    def _watch(self, process):
        self.keep(process)
        # pytest shows this when the test has failed.
        self.callback(lambda: print(f"--- {process.name}\n{process.output[-4000:]}"))
        return process

    def on_host(self, *command):
        """Under `roi run`, without privilege."""
        return self._watch(Process(command, [*self.enter, *as_user(NOBODY), self.stage.roi,
                                             "run"]))

    def serve_on_host(self, *command, port):
        server = self.on_host(*command)
        tables = [Path(f"/proc/{server.pid}/net/{table}") for table in ("tcp", "tcp6", "udp", "udp6")]
        server.wait_until(lambda: any(re.search(f":{port:04X} 0+:0000 0[A7]", table.read_text())
                                      for table in tables), "listen")
        return server

    def in_guest(self, *command, through=(), timeout=TIMEOUT):
        return self._watch(Process(command, [KERNEL_PEER, "exec", *through, "timeout", timeout],
                                   {"PEER_NAME": self._name}))

    def serve_in_guest(self, *command, port, through=(), in_udp=False):
        script = "IN_UDP=1\n" * in_udp + SERVE
        server = self.in_guest(*command, through=[*through, "bash", "-c", script, port])
        server.wait_for_output("is listening")
        return server

    def target_on_host(self, **settings):
        return self.keep(Target.start(self, self.stage.add("tests/target"), **settings))

    def target_in_guest(self, device, *launcher, drivers="kernel"):
        """It calls back for its commands."""
        with self.sockets.listen(HOST) as listener:
            script = f'exec "$@" <>/dev/tcp/{HOST}/{listener.getsockname()[1]} >&0'
            process = self.in_guest("bash", "-c", script, "-", "env", f"ROI_DRIVERS={drivers}",
                                    *launcher, self.stage.add("tests/target"), device)
            self.callback(process.finish)
            return self.keep(Target(accept(listener)))

    def tap(self):
        return self.keep(Tap(self.sockets, "tap0"))
