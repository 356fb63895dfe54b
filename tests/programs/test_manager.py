"""One fabric manager: its answers, its limits, bad clients, and `roi fabric`."""

import random
import signal
import subprocess
import time

import pytest

from fabric_wire import (EVERYTHING, GROUP_CREATED, GROUP_DELETED, HEADER, HELLO, LEASE, MAGIC,
                         NODE_CAME, NODE_WENT, REPLAY, Result, frame, refused)
from managers import PORT

A, B, C = "198.51.100.1", "198.51.100.2", "2001:db8:1::3"
GROUP = "239.1.2.3"


def roi(host, stage, *arguments):
    process = host.start(stage.roi, *arguments, roi=False)
    return process.wait(), process.output


def test_listens_on_loopback_and_ends_on_a_signal(host, stage):
    manager = host.serve(stage.roi, "manager", port=PORT, roi=False)
    status, output = roi(host, stage, "manager")
    assert status == 1 and f"127.0.0.1:{PORT}" in output and "in use" in output
    assert roi(host, stage, "fabric", "nodes", "--json", "--manager", "127.0.0.1") == (0, "[]\n")
    status, output = roi(host, stage, "fabric", "nodes", "--manager", host.address)
    assert status == 1 and "refused" in output
    manager.signal(signal.SIGTERM)
    assert manager.finish().startswith(f"listening on 127.0.0.1:{PORT}\nmaster\n")


def test_other_commands_do_not_load_libcurl(stage):
    assert "curl" not in subprocess.check_output(["ldd", stage.add("bin/roi")], text=True)


@pytest.mark.parametrize("arguments, status, cause", [
    ("manager --listen 127.0.0.1:65536", 2, "is not HOST:PORT"),
    ("manager --listen 7470", 2, "is not HOST:PORT"),
    ("manager --listen 127.0.0.1,127.0.0.2", 2, "one address"),
    ("manager --etcd 127.0.0.1:2379", 2, "URLs such as"),
    ("manager --policy absent.ini", 1, "absent.ini: No such file"),
    ("manager --policy .", 1, "Is a directory"),
    ("fabric", 2, "nodes, services or groups"),
    ("fabric nodes", 2, "--manager"),
    ("fabric nodes groups --manager 127.0.0.1", 2, "unexpected"),
    ("fabric nodes --manager [::1", 2, "is not HOST:PORT"),
    ("fabric nodes --manager " + ",".join(["127.0.0.1"] * 17), 2, "at most 16 addresses"),
    ("manager --etcd " + ",".join(["http://127.0.0.1:1"] * 17), 2, "at most 16 URLs"),
])
def test_mistakes_are_named(host, stage, arguments, status, cause):
    ended, output = roi(host, stage, *arguments.split())
    assert ended == status and cause in output


def test_nodes_companions_and_notices(site):
    site.manager()
    watcher = site.observer()
    watcher.subscribe(topics=EVERYTHING)
    node = site.node(A, C, A, host="ant", identity="claimed")
    found, = watcher.find_nodes(gid=C)
    assert (found.id, found.host, found.identity, found.gids) == (node.id, "ant", "", [A, C])
    node.register(id=node.id, gids=[B])
    with refused(Result.NOT_FOUND, A):
        watcher.find_nodes(gid=A)
    assert watcher.notices() == [(NODE_CAME, A)]
    node.close()
    gone = watcher.next_push()
    assert (gone.topic, gone.node, gone.gid) == (NODE_WENT, node.id, B)
    assert watcher.find_nodes() == []


def test_a_node_replaces_its_old_connection(site):
    site.manager()
    old = site.node(A, id=7)
    old.offer_service(name="disk")
    new = site.node(A, id=7)
    assert old.wait_closed().result == Result.CONFLICT
    assert len(new.find_nodes()) == 1 and new.find_services() == []


def test_updates_may_be_repeated(site):
    site.manager()
    first, second = site.node(A), site.node(B)
    first.subscribe(topics=EVERYTHING)
    for port in 1, 2:
        first.offer_service(name="disk", port=port, data="x")
        second.offer_service(name="disk", port=port)
        first.join(mgid=GROUP, qkey=5)
        first.offer_controller(guid=9, name="nvme", services=[(1, "ns1"), (port, "ns2")])
    offers = first.find_services(name="disk")
    assert [(each.gid, each.port, each.data) for each in offers] == [(A, 2, "x"), (B, 2, "")]
    controller, = second.find_controllers(gid=A)
    assert (controller.node, controller.services) == (first.id, [(1, "ns1"), (2, "ns2")])
    group, = second.join(mgid=GROUP)
    assert (group.qkey, group.pkey, group.members) == (5, 0xFFFF, 2)
    with refused(Result.CONFLICT, "Q_Key"):
        second.join(mgid=GROUP, qkey=6)
    for node in first, second, first:
        node.withdraw_service(name="disk")
        node.leave(mgid=GROUP)
        node.withdraw_controller(guid=9)
    assert first.notices() == [(GROUP_CREATED, GROUP), (GROUP_DELETED, GROUP)]
    assert first.find_services() == first.find_groups() == first.find_controllers() == []


def test_a_new_master_holds_back_not_found_and_old_news(site):
    site.manager("[fabric]\nversion = 1\ngrace-ms = 600000\n")
    asker = site.node(A)
    asker.subscribe(topics=EVERYTHING)
    assert asker.welcome.grace_ms > 0
    for find in (lambda: asker.find_services(name="disk"), lambda: asker.find_path(gid=B),
                 lambda: asker.find_groups(gid=GROUP), lambda: asker.find_controllers(gid=B)):
        with refused(Result.NOT_YET):
            find()
    site.node(B, flags=REPLAY).join(mgid=GROUP, flags=REPLAY)
    site.node(C)
    assert asker.find_path(gid=B) and asker.notices() == [(NODE_CAME, C)]


def test_limits_and_pages(site):
    manager = site.manager()
    node = site.node(A)
    for number in range(256):
        node.offer_service(name=f"s{number}")
        node.join(mgid=f"239.0.0.{number}")
        node.offer_controller(guid=number % 16)
    with refused(Result.LIMIT, "256 services"):
        node.offer_service(name="more")
    with refused(Result.LIMIT, "256 groups"):
        node.join(mgid=GROUP)
    with refused(Result.LIMIT, "16 I/O controllers"):
        node.offer_controller(guid=16)
    node.offer_service(name="s0", port=1)
    assert [row["name"] for row in manager.list("services")] == [f"s{n}" for n in range(256)]

    # A page goes on from the right place, even if the last record shown has gone.
    assert len(node.find_services()) == 64
    after = node.next
    node.withdraw_service(name="s63")
    assert node.find_services(after=after)[0].name == "s64"


def test_wrong_requests_are_refused_and_later_versions_served(site):
    site.manager()
    with refused(Result.INVALID, "not a hello"):
        site.connect().heartbeat()
    with refused(Result.UNSUPPORTED, "version 2"):
        site.connect().hello(magic=MAGIC, version=1)
    client = site.connect()
    assert client.hello(magic=MAGIC, version=9, extra=b"more")[0].version == 2
    with refused(Result.UNSUPPORTED):
        client.unknown()
    with refused(Result.INVALID, "registered"):
        client.join(mgid=GROUP)
    client.register(id=1, gids=[A])
    with refused(Result.INVALID, "one id"):
        client.register(id=2, gids=[A])
    with refused(Result.INVALID, "multicast"):
        client.join(mgid=A)
    with refused(Result.INVALID, "node's addresses"):
        client.offer_service(name="disk", gid=B)


def test_requests_may_arrive_in_any_pieces(site):
    site.manager()
    client = site.connect()
    for byte in HELLO + frame("register", id=1, gids=[A]):
        client.send(bytes([byte]))
    client.send(frame("find_nodes") * 1000)
    assert [len(client.answer()) for _ in range(1002)] == [1] * 1002


def test_garbled_clients_harm_no_other(site):
    site.manager()
    good = site.node(A)
    good.offer_service(name="disk")
    seeded = random.Random(7)
    for garbage in (b"GET / HTTP/1.1\r\n\r\n", bytes(4), HEADER.pack(2049, 2, 0, 1),
                    HEADER.pack(HEADER.size, 3, 0, 1), frame("heartbeat", number=0),
                    frame("register", id=9, gids=[B] * 33), frame("register", id=9, host="x" * 64),
                    frame("offer_service", name="a\0b"), *(seeded.randbytes(500) for _ in range(20))):
        for bad in site.connect(), site.node(B, lasting=False):
            bad.send(garbage)
            last = bad.wait_closed()
            assert not last or last.result == Result.INVALID
    assert len(good.find_nodes()) == len(good.find_services()) == 1


def test_slow_clients_lose_their_leases_and_harm_no_other(site):
    manager = site.manager()
    good = site.node(A)
    for number in range(64):
        good.offer_service(name=f"{number:063}", data="x" * 64)
    started = time.monotonic()
    mute, halting = site.connect(), site.connect()
    halting.send(HELLO[:-1])
    silent, deaf = site.node(B, lasting=False), site.node(C, lasting=False)
    good.subscribe(topics=NODE_WENT)
    deaf.send(frame("find_services") * 1500)  # 17 MB of answers
    assert len(good.find_services()) == 64
    assert {good.next_push().gid for _ in range(2)} == {B, C}
    assert time.monotonic() - started >= LEASE
    for client in mute, halting, silent:
        assert "lease has ended" in client.wait_closed().cause
    assert [node["addresses"] for node in manager.list("nodes")] == [[A]]


def test_silent_connections_cannot_use_up_the_descriptors(site, stage):
    site.host.serve("prlimit", "--nofile=64", stage.roi, "manager", port=PORT, roi=False)
    early = site.node(A)
    for _ in range(200):
        site.connect()
    late = site.node(B)
    assert len(early.find_nodes()) == len(late.find_nodes()) == 2


def test_a_client_past_the_limit_is_told_so(site, stage):
    manager = site.host.serve("prlimit", "--nofile=36", stage.roi, "manager", port=PORT, roi=False)
    nodes = [site.node(A) for _ in range(4)]
    assert "4 clients" in site.connect().wait_closed().cause
    manager.wait_for_output("limit on open files")
    nodes[1].subscribe(topics=NODE_WENT)
    nodes[0].close()
    nodes[1].next_push()
    assert len(site.node(B).find_nodes()) == 4


def test_a_group_takes_the_first_q_key_that_is_known(site):
    site.manager()
    assert site.node(A).join(mgid=GROUP)[0].qkey == 0
    group, = site.node(B).join(mgid=GROUP, qkey=5, traffic_class=8)
    assert (group.qkey, group.traffic_class, group.members) == (5, 8, 2)


def test_listings_keep_text_as_text(site, stage):
    manager = site.manager()
    nasty = '"\\\x1b[2J\n</a>é'
    node = site.node(A, C, host=nasty, program="bad\udcff", pid=42, guid=0x0102030405060708)
    node.offer_service(name=nasty, id=2**64 - 1, gid=C, port=4420, data="\1\2")
    node.join(mgid="ff12::1", qkey=0x1234)
    assert manager.list("nodes") == [{
        "node": "0x0000000000000001", "host": nasty, "pid": 42, "program": "bad\\xff",
        "guid": "0102:0304:0506:0708", "identity": None, "addresses": [A, C], "pkeys": ["0xffff"]}]
    assert manager.list("services") == [{
        "name": nasty, "id": "0xffffffffffffffff", "address": C, "port": 4420, "pkey": None,
        "node": "0x0000000000000001", "data": "0102"}]
    assert manager.list("groups") == [{
        "address": "ff12::1", "qkey": "0x00001234", "pkey": "0xffff", "traffic_class": 0, "members": 1}]
    for subject, shown in ("nodes", f"{A},{C}"), ("services", "4420"), ("groups", "ff12::1"):
        status, table = roi(site.host, stage, "fabric", "--manager", "127.0.0.2 , 127.0.0.1", subject)
        assert status == 0 and shown in table and "\x1b" not in table and table.count("\n") == 2


def test_a_crowd_registers_again_after_a_restart(host, stage):
    assert "nodes 300\n" in host.run(stage.add("bench/manager_load"), 300, 0, roi=False)
