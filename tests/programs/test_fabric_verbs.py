"""What unchanged verbs programs see of a fabric manager."""

import signal

from managers import NO_GRACE, Manager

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
    assert "partition key 0x7fff does not match 0x7fff" in client.output
    assert "ping data" not in client.output


def test_programs_run_while_no_manager_answers(host):
    output = host.run("--manager", "127.0.0.1", "ibv_devinfo")
    assert "PORT_ACTIVE" in output
    assert "no fabric manager answers" in output and "127.0.0.1:7470" in output


def test_a_malformed_address_is_refused(host):
    program = host.start("env", "ROI_MANAGER=127.0.0.1:port", "ibv_devinfo")
    assert program.wait() != 0
    assert '"127.0.0.1:port" is not HOST:PORT' in program.output
