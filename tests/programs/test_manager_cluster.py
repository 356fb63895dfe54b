"""Losing a manager: a lone one, and one of three on a three-member etcd."""

import base64
import http.client
import json
import signal
import time
from contextlib import ExitStack, closing, suppress

import pytest

from fabric_wire import HELLO, Client, Refused, Site, frame
from managers import ETCD_CLIENTS, NO_GRACE, PORT, VERSION_1, Etcd, Manager
from target import Target, connect, exchange

HEALING_SECONDS = 10
MASTER_LEASE = 3
NEWCOMER, GID = 777, "198.51.100.1"
WITH_GRACE = "[fabric]\nversion = 1\n"


def is_master(site, address):
    """Asked from the manager's own host, which no cut separates from it."""
    try:
        with closing(Client(site.sockets.connect(address, PORT))) as client:
            client.send(HELLO)
            return client.receive().kind == "welcome"
    except (ConnectionError, EOFError):
        return False


def call_etcd(site, method, request):
    with closing(http.client.HTTPConnection(site.host.address)) as gateway:
        gateway.sock = site.sockets.connect(site.host.address, ETCD_CLIENTS)
        gateway.request("POST", f"/v3/{method}", json.dumps(request))
        answer = gateway.getresponse()
        assert answer.status == 200
        return json.load(answer)


class Cluster:
    """One manager and one etcd member on each site's host."""

    def __init__(self, network, stage, sites):
        self.network, self.sites = network, sites
        self.etcd = Etcd([site.host for site in sites])
        self.managers = [Manager(site.host, stage, WITH_GRACE, listen=site.host.address,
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

    def give_etcds_lead_to(self, number):
        statuses = [call_etcd(site, "maintenance/status", {}) for site in self.sites]
        members = [status["header"]["member_id"] for status in statuses]
        call_etcd(self.sites[members.index(statuses[0]["leader"])], "maintenance/transfer-leadership",
                  {"targetID": members[number]})

    def cut_off(self, number):
        self.network.switch.ip(f"link set port{number + 1} nomaster")

    def node(self, number):
        return self.sites[number].node(GID, id=NEWCOMER, at=self.managers[number].address)


@pytest.fixture(autouse=True)
def which_etcd(pytestconfig, conda, monkeypatch):
    if pytestconfig.getoption("conda_etcd"):
        monkeypatch.setattr(Etcd, "program", conda("etcd") / "bin/etcd")


@pytest.fixture
def cluster(network, stage, need):
    need("etcd")
    with Site(network.add_host(), stage) as a, Site(network.add_host(), stage) as b, \
            Site(network.add_host(), stage) as c:
        yield Cluster(network, stage, [a, b, c])


class Programs(ExitStack):
    """A service, a program that keeps looking it up, and a connection that carries verified traffic."""

    def __init__(self, host, stage, managers):
        super().__init__()
        member = stage.add("tests/member")
        env = {"ROI_MANAGER": managers}
        host.start(member, "offer", "disk", roi=False, env=env).wait_for_output("offered")
        self.seeker = host.start(member, "seek", "disk", roi=False, env=env)
        self.seeker.wait_for_output("found")
        client, server = (self.enter_context(closing(Target.start(
            host, stage.add("tests/target"), manager=managers, link="tcp"))) for _ in range(2))
        self.ends = connect(client, server, host.address, server.listen(host.address))

    def heal(self, master, newcomer, since, watch_for=0):
        """Waits until `master()` resolves the service and tells of a `newcomer(master())`."""
        def healed():
            time.sleep(0.05)
            exchange(*self.ends, 100)
            if (current := master()) is None or time.monotonic() < since + watch_for:
                return False
            with suppress(Refused, EOFError), closing(newcomer(current)) as node:
                return all(line in self.seeker.output.splitlines()
                           for line in (f"found by {node.welcome.master}", f"node {NEWCOMER} came"))
            return False  # it stepped down meanwhile

        self.seeker.wait_until(healed, "heal", since + HEALING_SECONDS - time.monotonic())
        assert "not found" not in self.seeker.output


@pytest.mark.parametrize("fault", ["master killed", "master cut off", "etcd member killed"])
def test_one_master_at_a_time_and_programs_heal(cluster, network, stage, fault):
    old = cluster.wait_for_master()
    # Cutting off etcd's leader too would be two faults: its successor starts every lease afresh.
    cluster.give_etcds_lead_to(old if fault == "etcd member killed" else old - 1)
    with Programs(network.add_host(), stage, cluster.addresses) as programs:
        since = time.monotonic()
        if fault == "master killed":
            cluster.managers[old].kill()
        elif fault == "master cut off":
            cluster.cut_off(old)
        else:
            cluster.etcd.members[old].signal(signal.SIGKILL)
        # The old master may rightly go on answering for most of its lease.
        programs.heal(cluster.master, cluster.node, since, watch_for=MASTER_LEASE)
        assert fault == "etcd member killed" or cluster.master() != old


def test_a_lease_that_etcd_ends_early_makes_no_second_master(cluster):
    """As etcd does before 3.4.31, when its leader stalls. The master cannot know."""
    old = cluster.wait_for_master()
    cluster.give_etcds_lead_to(old - 1)
    other = cluster.sites[old - 1]
    key = base64.b64encode(b"/roi/master").decode()
    lease = call_etcd(other, "kv/range", {"key": key})["kvs"][0]["lease"]
    cluster.cut_off(old)
    call_etcd(other, "lease/revoke", {"ID": lease})
    cluster.wait_for_master(other_than=old)


def test_a_lone_managers_restart_heals_the_same_way(site, stage):
    manager = site.manager(WITH_GRACE)
    with Programs(site.host, stage, manager.address) as programs:
        manager.kill()
        exchange(*programs.ends, 10000)
        manager.start()
        programs.heal(lambda: manager, lambda _: site.node(GID, id=NEWCOMER), time.monotonic())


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
    assert not any("may still be answering" in manager.process.output for manager in cluster.managers)


def test_a_manager_without_etcd_stands_by_and_says_why(site):
    manager = site.manager(etcd="http://127.0.0.1:1")
    manager.wait_for_role("standby: cannot reach etcd at http://127.0.0.1:1")
    assert not is_master(site, "127.0.0.1")


def test_a_full_etcd_delays_a_new_policy_and_keeps_the_master(site, need):
    need("etcd")
    manager = site.manager(etcd=Etcd([site.host]).urls[0])
    manager.wait_for_role("master")
    node = site.node(GID)
    alarm = {"alarm": "NOSPACE",
             "memberID": call_etcd(site, "maintenance/status", {})["header"]["member_id"]}
    call_etcd(site, "maintenance/alarm", {"action": "ACTIVATE", **alarm})
    manager.write(NO_GRACE + "dscp = 10\n")
    manager.process.signal(signal.SIGHUP)
    manager.process.wait_for_output("cannot store the policy")
    call_etcd(site, "maintenance/alarm", {"action": "DEACTIVATE", **alarm})
    assert node.next_push().dscp == 10


def test_a_faulty_stored_policy_does_not_open_the_fabric(site, need):
    need("etcd")
    etcd = Etcd([site.host])

    def store(policy):
        pair = {"key": "/roi/policy", "value": policy}
        call_etcd(site, "kv/put",
                  {name: base64.b64encode(text.encode()).decode() for name, text in pair.items()})

    store("[fabric]\nversion = 2\n")
    manager = site.manager(policy=None, etcd=f"http://127.0.0.1:1,{etcd.urls[0]}")
    manager.wait_for_role("standby: the stored policy is faulty")
    store(VERSION_1)
    manager.wait_for_role("master")
    store(NO_GRACE + "dscp = 100\n")
    manager.process.wait_for_output("line 4")
    assert site.node(GID).share.pkeys == [0xFFFF, 0x801A]
