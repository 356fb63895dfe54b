"""A load of every operation, in both directions."""

import re
import signal

from hosts import rail_of

MIXED_PORT = 7472


class Load:
    """bench/mixed.c between two hosts. It checks all that it moves."""

    def __init__(self, stage, server, client, *options):
        program = stage.add("bench/mixed")
        self.server = server.serve(program, *options, port=MIXED_PORT, roi=False)
        self.client = client.start(program, *options, server.address, roi=False)
        self.client.wait_for_output("running")

    @property
    def moves(self):
        return re.findall(r"^migration \d+: (\S+)", self.client.output, re.MULTILINE)

    @property
    def rail(self):
        return rail_of(self.moves[-1]) if self.moves else 0

    def survive(self, cut):
        before = len(self.moves)
        with cut:
            self.client.wait_until(lambda: len(self.moves) > before, "migrate")

    def finish(self):
        self.client.signal(signal.SIGTERM)
        self.server.finish()
        return self.client.finish()
