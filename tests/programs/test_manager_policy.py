"""The manager's policy: what it means, how it may be written, and reloading it."""

from contextlib import closing

import pytest

from certificates import Certificates
from fabric_wire import GROUP_DELETED, MAGIC, VERSION, Client, Result, refused
from managers import NO_GRACE, PORT, VERSION_1

SERVER, GUEST, OTHER_GUEST, STRANGER = "198.51.100.1", "198.51.100.130", "2001:db8:1::3", "203.0.113.9"
GROUP = "239.1.2.3"


def shares(site):
    nodes = [site.node(address) for address in (SERVER, GUEST, OTHER_GUEST, STRANGER)]
    assert {(node.share.dscp, node.share.timeout_ms) for node in nodes} == {(48, 2000)}
    return [(node.share.pkeys, node.share.barred, node.share.reregister) for node in nodes]


def test_every_spelling_means_the_same(site):
    manager = site.manager()
    for policy in (VERSION_1, VERSION_1.replace("\n", "\r\n"), VERSION_1.replace("\n", "\r"),
                   "\ufeff" + VERSION_1, "\ufeff" + VERSION_1.split("\n", 1)[1], VERSION_1.upper(),
                   VERSION_1.replace(" = ", "=").rstrip(), VERSION_1.replace(" ", "\u00a0"),
                   VERSION_1.replace("\n", " \t\n\n   ").replace("[", "[ ").replace("]", " ] # a"),
                   VERSION_1.replace("The first", "long " * 100)):
        assert "loaded" in manager.reload(NO_GRACE) and "loaded" in manager.reload(policy)
        assert shares(site) == [([0xFFFF, 0x801A], False, False), ([0x001A], True, True),
                                ([0x001A], False, False), ([0xFFFF], False, False)]


def test_partitions_decide_paths_services_and_groups(site):
    manager = site.manager(VERSION_1)
    assert "names identities, which match no node" in manager.process.output
    server, guest, other, stranger = map(site.node, (SERVER, GUEST, OTHER_GUEST, STRANGER))
    path, = guest.find_path(gid=SERVER)
    assert (path.pkey, path.peer_pkey, path.id) == (0x001A, 0x801A, server.id)
    assert server.find_path(gid=STRANGER)[0].pkey == 0xFFFF
    for node, peer, pkey in (guest, OTHER_GUEST, 0), (guest, STRANGER, 0), (server, STRANGER, 0x1A):
        with refused(Result.DENIED):
            node.find_path(gid=peer, pkey=pkey)

    server.offer_service(name="disk", pkey=0x1A)
    assert other.find_services(name="disk")
    with refused(Result.NOT_FOUND):
        stranger.find_services(name="disk")
    with refused(Result.DENIED):
        stranger.offer_service(name="disk", pkey=0x1A)
    assert guest.join(mgid=GROUP)[0].pkey == 0x801A
    with refused(Result.DENIED):
        stranger.join(mgid=GROUP)


@pytest.mark.parametrize("hang_up", [True, False])
def test_a_change_reaches_the_nodes_that_it_concerns(site, hang_up):
    manager = site.manager(VERSION_1)
    server, guest = site.node(SERVER), site.node(GUEST)
    guest.join(mgid=GROUP)
    server.subscribe(topics=GROUP_DELETED)
    manager.reload(VERSION_1.replace("limited = 198.51.100.128/25", ""), hang_up)
    assert guest.next_push().pkeys == []
    assert server.next_push().topic == GROUP_DELETED
    assert server.heartbeat() == server.pushed == []


def test_a_node_is_in_its_first_64_partitions(site):
    manager = site.manager(NO_GRACE + "".join(f"[partition p]\nkey = {key}\nlimited = all\n"
                                              for key in range(1, 65)))
    assert site.node(host="crowded").share.pkeys == [0xFFFF, *range(1, 64)]
    manager.process.wait_for_output("crowded is left out of partition 0x0040")


FAULTS = [
    ("", 1, "needs [fabric]"),
    ("dscp = 1\n", 1, "before any section"),
    ("\n[fabric]\ndscp = 1\n", 2, "lacks"),
    ("[fabric]\nversion = 2\nnovelty = 1\n", 2, "reads version 1"),
    (NO_GRACE.encode("utf-16"), 1, "UTF-8"),
    *((NO_GRACE + rest, line, cause) for rest, line, cause in [
        ("dscp = 64\n", 4, "from 0 to 63"),
        ("dscp = -1\n", 4, "from 0 to 63"),
        ("timeout-ms = 5s\n", 4, '"5s" is not'),
        ("grace-ms = 1\n", 4, "given twice"),
        ("dcsp = 1\n", 4, "takes version, dscp"),
        ("nonsense\ndscp = 99\n", 4, "neither [SECTION] nor"),
        ("[fabric]\nversion = 1\n", 4, "given twice"),
        ("[partition a\nkey = 1\n", 4, "title"),
        ("[partitions a]\nkey = 1\n", 4, "a section is"),
        ("[partiton a]\n", 4, "a section is"),
        ("[partition a]\nkey = 1\nfull = 192.0.2.7/2\n", 6, "bits set past"),
        ("[partition a]\n[partition b]\nkey = 1\n", 4, "empty"),
        ("[partition a]\nfull = all\n", 4, "no key"),
        ("[partition a]\nkey = 0x8001\n", 5, "0x7fff"),
        ("[partition a]\nkey = 1\n[partition b]\nkey = 0x1\n", 7, "earlier partition"),
        ("[partition a]\nkey = 1\nfull = all, 10.0.0.0/33\n", 6, '"10.0.0.0/33" is not'),
        ("[partition a]\nkey = 1\nfull = identity:\n", 6, "1 to 63"),
        ("[partition a]\nkey = 1\nfull = " + "10.0.0.1, " * 30, 6, "repeat the key"),
        ("[nodes a]\nmanager = no\n", 4, "matches no nodes"),
        ("[nodes a]\nmatch = all\nmanager = maybe\n", 6, "neither yes nor no"),
        ("[nodes a]\nmatch = all\n" * 1025, 2052, "at most 1024"),
        ("[nodes a]\n" + "match = all\n" * 8193, 8197, "at most 8192"),
    ]),
]


def test_a_faulty_policy_is_refused_and_the_last_good_one_stays(site):
    manager = site.manager(VERSION_1)
    node = site.node(SERVER)
    for policy, line, cause in FAULTS:
        verdict = manager.reload(policy)
        assert f"{manager.file}, line {line}: " in verdict and cause in verdict
    assert "at most 256 KiB" in manager.reload(NO_GRACE + "\n" * 256 * 1024)
    manager.file.unlink()
    manager.process.wait_for_output("No such file or directory; the last good policy stays")
    assert node.heartbeat() == node.pushed == []
    assert site.node(SERVER).share.pkeys == [0xFFFF, 0x801A]


def test_a_faulty_policy_keeps_a_manager_from_starting(host, stage):
    (host.directory / "bad.ini").write_text("[fabric]\nversion = 1\ndscp = high\n")
    (host.directory / "bad.ini").chmod(0o644)
    manager = host.start(stage.roi, "manager", "--policy", "bad.ini", roi=False)
    assert manager.wait() == 1 and "bad.ini, line 3: " in manager.output


def test_a_barred_manager_steps_down_until_that_is_lifted(site):
    manager = site.manager()
    node = site.node("127.0.0.1")
    manager.reload(NO_GRACE + "[nodes here]\nmatch = 127.0.0.1\nmanager = no\n")
    assert node.wait_closed().barred
    manager.wait_for_role("standby: the policy bars")
    with refused(Result.NOT_MASTER, "the policy bars"):
        site.observer()
    manager.reload(NO_GRACE)
    manager.wait_for_role("master")
    assert site.observer().welcome.master != node.welcome.master


def test_the_managers_traffic_carries_the_dscp(site):
    manager = site.manager()
    node = site.node(SERVER)
    manager.reload(NO_GRACE + "dscp = 48\n")
    assert node.next_push().dscp == 48
    assert "tos:0xc0" in site.host.admin("ss", "-tn", "--tos", "sport", f"= :{PORT}")


def test_under_tls_etcd_is_in_the_clear_only_on_loopback(site, stage, need):
    need("openssl")
    site.host.env.update(site.enter_context(closing(Certificates())).env("a"))
    manager = site.host.start(stage.roi, "manager", "--etcd", f"http://{site.host.address}:1",
                              roi=False)
    assert manager.wait() == 2 and "by https" in manager.output
    site.manager(etcd="http://127.0.0.1:1,http://[::1]:1").wait_for_role("standby: cannot reach")


def test_an_identity_comes_only_from_tls(site, need):
    need("openssl")
    certificates = site.enter_context(closing(Certificates()))
    site.host.env.update(certificates.env("a"))
    site.manager(NO_GRACE + "[partition a]\nkey = 1\nfull = identity:A.example.com\n")

    def register(certificate, number):
        secured = certificates.wrap(site.sockets.connect("127.0.0.1", PORT), certificate)
        client = site.enter_context(closing(Client(secured)))
        client.hello(magic=MAGIC, version=VERSION)
        return client.register(id=number, gids=[SERVER], identity="a.example.com")[0].pkeys

    assert register("a", 1) == [0xFFFF, 0x8001]
    assert register("twin", 2) == [0xFFFF]
    with refused(Result.DENIED, "another identity"):
        register("twin", 1)


def test_the_first_releases_policy_still_holds(site, first_release):
    site.manager((first_release / "docs/fabric.md").read_text().split("```ini\n")[1].split("```")[0])
    assert 0x8010 in site.node("192.0.2.10").share.pkeys
    assert 0x0010 in site.node("192.0.2.200").share.pkeys
