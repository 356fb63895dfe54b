"""Three managers on a three-member etcd, one of each on each host."""

import signal
import time
from contextlib import closing

import pytest

from fabric_wire import HELLO, Client, Site, frame
from managers import NO_GRACE, PORT, Etcd, Manager

HEALING_SECONDS = 10


def is_master(site, address):
    """Asked from the manager's own host, which no cut separates from it."""
    try:
        with closing(Client(site.sockets.connect(address, PORT))) as client:
            client.send(HELLO)
            return client.receive().kind == "welcome"
    except (ConnectionError, EOFError):
        return False


class Cluster:
    def __init__(self, network, stage, sites):
        self.network, self.sites = network, sites
        self.etcd = Etcd([site.host for site in sites])
        self.managers = [Manager(site.host, stage, listen=site.host.address,
                                 etcd=self.etcd.urls_from(number)) for number, site in enumerate(sites)]
        self.addresses = ",".join(manager.address for manager in self.managers)
        self.stopped = set()

    def masters(self):
        return [number for number, site in enumerate(self.sites)
                if number not in self.stopped and is_master(site, site.host.address)]

    def master(self):
        """The one that answers, or None. Two that answer both before and after each other overlap."""
        found = self.masters()
        assert len(found) < 2 or len(set(found) & set(self.masters())) < 2, "two masters answer"
        return found[0] if len(found) == 1 else None

    def wait_for_master(self, other_than=None):
        deadline = time.monotonic() + HEALING_SECONDS
        while (master := self.master()) in (None, other_than):
            assert time.monotonic() < deadline, "no master took over"
            time.sleep(0.01)
        return master

    def connect(self, number, state):
        self.network.switch.ip(f"link set port{number + 1} {'master switch' if state else 'nomaster'}")

    def node(self, number, gid="198.51.100.1"):
        return self.sites[number].node(gid, at=self.managers[number].address)


@pytest.fixture
def cluster(network, stage, need):
    need("etcd")
    with Site(network.add_host(), stage) as a, Site(network.add_host(), stage) as b, \
            Site(network.add_host(), stage) as c:
        yield Cluster(network, stage, [a, b, c])


def test_a_master_that_was_stopped_answers_nothing_on_waking(cluster):
    old = cluster.wait_for_master()
    node = cluster.node(old)
    cluster.managers[old].process.signal(signal.SIGSTOP)
    cluster.stopped.add(old)
    cluster.wait_for_master(other_than=old)
    node.send(frame("find_nodes"))
    cluster.managers[old].process.signal(signal.SIGCONT)
    assert node.wait_closed() is None
    cluster.managers[old].wait_for_role("standby: another")


def test_the_policy_is_shared_and_can_move_the_master(cluster):
    master = cluster.wait_for_master()
    standby = cluster.managers[master - 1]
    node = cluster.node(master)
    for manager in cluster.managers:
        manager.process.wait_for_output("policy loaded")
    standby.reload(NO_GRACE + "dscp = 10\n")
    assert node.next_push().dscp == 10
    assert "line 4" in standby.reload(NO_GRACE + "dscp = 100\n")

    barred = cluster.managers[master]
    standby.reload(NO_GRACE + f"dscp = 20\n[nodes old]\nmatch = {barred.address}\nmanager = no\n")
    successor = cluster.wait_for_master(other_than=master)
    assert cluster.node(successor).share.dscp == 20

    # Its own file is out of date, and must not undo the change.
    barred.kill()
    barred.start()
    barred.wait_for_role("standby: the policy bars")
    assert "SIGHUP stores the file" in barred.process.output

    cluster.managers[successor].process.signal(signal.SIGTERM)
    cluster.managers[successor].process.finish()
    assert cluster.node(cluster.wait_for_master()).share.dscp == 20


def test_a_manager_without_etcd_stands_by_and_says_why(site):
    manager = site.manager(etcd="http://127.0.0.1:1")
    manager.wait_for_role("standby: cannot reach etcd at http://127.0.0.1:1")
    assert not is_master(site, "127.0.0.1")
