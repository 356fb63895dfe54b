"""QEMU's live migration over RDMA, with its own defaults and roi's."""

import json
import socket
import struct

import pytest

from hosts import TIMEOUT
from stacks import compile_program

PORT = 4444
MEMORY = 64 << 20
FIRST_DIRTIED, LAST_DIRTIED = 0x200000, 0x21ff000


class Qemu:
    def __init__(self, host, guest, *options):
        self.host = host
        path = host.directory / f"qmp{len(host.processes)}"
        self.process = host.start(
            "qemu-system-x86_64", "-nodefaults", "-display", "none", "-accel", "tcg", "-m",
            f"{MEMORY}B", "-kernel", guest, "-qmp", f"unix:{path},server=on,wait=off", *options)
        monitor = socket.socket(socket.AF_UNIX)
        self.process.wait_until(lambda: not monitor.connect_ex(str(path)), "open its monitor")
        monitor.settimeout(TIMEOUT)
        self.monitor = monitor.makefile("rw")
        self.ask("qmp_capabilities")

    def ask(self, command, **arguments):
        arguments = {name.replace("_", "-"): value for name, value in arguments.items()}
        print(json.dumps({"execute": command, "arguments": arguments}), file=self.monitor, flush=True)
        for answer in map(json.loads, self.monitor):
            assert "error" not in answer
            if "return" in answer:
                return answer["return"]
        raise self.process.error("closed its monitor")

    def memory(self, start=0, size=MEMORY):
        path = self.host.directory / "memory"
        self.ask("pmemsave", val=start, size=size, filename=str(path))
        return path.read_bytes()

    def wait_for_migration(self, what, condition):
        def reached():
            state = self.ask("query-migrate")
            assert state.get("status") != "failed", self.process.output
            return condition(state)
        self.process.wait_until(reached, what)


@pytest.mark.program
@pytest.mark.links("tcp", pytest.param("shm", marks=pytest.mark.slow))
@pytest.mark.parametrize("pin_all", [True, False], ids=["pin-all", "dynamic"])
def test_guest_that_dirties_its_memory_migrates(pair, stage, need, pin_all):
    need("qemu-system-x86_64")
    guest = compile_program(stage, "dirtying_guest.S", "dirtying_guest", "-m32", "-nostdlib", "-static",
                            "-Wl,-Ttext=0x100000,--build-id=none,-z,noseparate-code,-z,noexecstack")
    source = Qemu(pair.client, guest)
    target = Qemu(pair.server, guest, "-S", "-incoming", "defer")
    uri = f"rdma:{target.host.address}:{PORT}"
    source.process.wait_until(lambda: any(source.memory(LAST_DIRTIED, 4)), "start its guest")
    for end in source, target:
        end.ask("migrate-set-capabilities",
                capabilities=[{"capability": "rdma-pin-all", "state": pin_all}])
    target.ask("migrate-incoming", uri=uri)

    # With so little time to stop in, pages go again and again while they change.
    source.ask("migrate-set-parameters", downtime_limit=1, max_bandwidth=1 << 40)
    source.ask("migrate", uri=uri)
    source.wait_for_migration("send the pages thrice", lambda state: state.get("status") == "completed"
                              or state.get("ram", {}).get("dirty-sync-count", 0) > 3)
    source.ask("migrate-set-parameters", downtime_limit=100_000)
    for end in source, target:
        end.wait_for_migration("finish", lambda state: state.get("status") == "completed")

    arrived = target.memory()
    assert struct.unpack_from("<I", arrived, FIRST_DIRTIED)[0] > 1
    are_equal = arrived == source.memory()
    assert are_equal
