"""What unchanged verbs programs see of a fabric manager."""

import signal
import struct

import pytest

from fabric_wire import HEADER
from managers import NO_GRACE, PORT, Manager
from sockets import accept

PKEYS = "/sys/class/infiniband/roi0/ports/1/pkeys"
RPING_PORT = 7174


def test_events_and_the_partition_table(host, stage):
    manager = Manager(host, stage)
    host.env["ROI_MANAGER"] = manager.address
    watcher = host.start("stdbuf", "-oL", "ibv_asyncwatch")
    watcher.wait_until(lambda: manager.list("nodes") and "async event FD" in watcher.output, "register")
    assert manager.list("nodes")[0]["program"] == "ibv_asyncwatch"

    manager.reload(NO_GRACE + "[partition blue]\nkey = 0x10\nlimited = all\n")
    watcher.wait_for_output("IBV_EVENT_PKEY_CHANGE")
    table = host.run("cat", *(f"{PKEYS}/{index}" for index in (0, 1, 63)))
    assert table.split() == ["0xffff", "0x0010", "0x0000"]

    manager.reload(NO_GRACE + "[partition default]\nkey = 0x7fff\n")
    watcher.wait_for_output("policy puts this node in no partition")
    assert manager.list("nodes")[0]["pkeys"] == []

    manager.kill()
    manager.start()
    watcher.wait_for_output("IBV_EVENT_SM_CHANGE")
    watcher.wait_for_output("IBV_EVENT_CLIENT_REREGISTER")

    host.ip("address add 198.51.100.7/32 dev lo")
    watcher.wait_for_output("IBV_EVENT_GID_CHANGE")
    watcher.wait_until(lambda: "198.51.100.7" in manager.list("nodes")[0]["addresses"], "register it")


def test_rdma_cm_connections_follow_the_policy(pair, stage):
    def start_both(*options):
        server = pair.server.serve("rping", "-s", port=RPING_PORT)
        return server, pair.client.start("stdbuf", "-oL", "rping", "-c", "-v", *options,
                                         "-a", pair.server.address)

    def policy(membership):
        return NO_GRACE + f"[partition default]\nkey = 0x7fff\n{membership} = all\n"

    manager = Manager(pair.server, stage, policy("full"), listen=pair.server.address)
    pair.server.env["ROI_MANAGER"] = pair.client.env["ROI_MANAGER"] = manager.address
    server, client = start_both()
    client.wait_for_output("ping data")
    manager.reload(policy("limited"))
    client.wait_until(lambda: "no longer a full member" in client.output + server.output, "be cut off")
    for process in (server, client):
        if not process.has_ended():
            process.signal(signal.SIGKILL)
        process.wait()

    server, client = start_both("-C1")
    assert client.wait() != 0
    assert "both limited members of partition 0x7fff" in client.output
    assert "ping data" not in client.output


def test_a_multicast_join_is_listed(host, stage):
    manager = Manager(host, stage)
    host.start("--manager", manager.address, "mckey", "-m", "239.1.2.3", "-b", host.address)
    manager.process.wait_until(lambda: manager.list("groups"), "hear of the group")
    group, = manager.list("groups")
    assert (group["address"], group["qkey"], group["members"]) == ("239.1.2.3", "0x01234567", 1)


def test_programs_run_while_no_manager_answers(host):
    output = host.run("--manager", "127.0.0.1", "ibv_devinfo")
    assert "PORT_ACTIVE" in output
    assert "no fabric manager answers" in output and "127.0.0.1:7470" in output
    assert "holds traffic with other processes" in output
    output = host.run("--manager", "127.0.0.1", "--manager-required", "off", "ibv_devinfo")
    assert "full member of the default partition" in output


def test_a_required_manager_is_waited_for(host, stage):
    required = ("--manager", "127.0.0.1", "--manager-required", "on")
    program = host.start(*required, "--connect-timeout-ms", 100, "ibv_devinfo")
    assert program.wait() != 0 and "ROI_MANAGER_REQUIRED is on, and no manager" in program.output
    program = host.start(*required, "cat", f"{PKEYS}/0")
    program.wait_for_output("no fabric manager answers")
    Manager(host, stage, NO_GRACE + "[partition default]\nkey = 0x7fff\nlimited = all\n")
    assert program.finish().endswith("0x7fff\n")


@pytest.mark.parametrize("answer, cause", [
    (HEADER.pack(HEADER.size + 18, 65, 0, 1) + struct.pack(">HQII", 1, 1, 3000, 0), "speaks version 1"),
    (HEADER.pack(HEADER.size + 14, 64, 0, 1) + struct.pack(">BQ", 8, 0) + b"\4\x1b[2J", "\\x1b[2J"),
    (b"HTTP/1.1 400 Bad Request\r\n\r\n", "not the fabric protocol"),
], ids=["version", "escape", "garbage"])
def test_a_strange_manager_is_left_and_named(site, answer, cause):
    with site.sockets.listen("127.0.0.1", PORT) as listener:
        program = site.host.start("--manager", "127.0.0.1", "ibv_asyncwatch")
        with accept(listener) as node:
            node.sendall(answer)
            program.wait_for_output(cause)
    assert "\x1b" not in program.output


def test_a_malformed_address_is_refused(host):
    program = host.start("env", "ROI_MANAGER=127.0.0.1:port", "ibv_devinfo")
    assert program.wait() != 0
    assert '"127.0.0.1:port" is not HOST:PORT' in program.output
