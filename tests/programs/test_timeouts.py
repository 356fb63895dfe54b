"""How long a request waits for a silent host, a stopped program and a peer that is not ready."""

import re
import time

import pytest

from hosts import Rails, enable_mptcp
from stacks import compile_program
from target import Done, End, Op, Target, connect, eventually, exchange

# With seven retries these come to 0.13 s, 2.1 s and 8.6 s.
SHORT, MIDDLE, LONG, FOR_EVER = 12, 16, 18, 0
HOURS = 28
MINUTE_MS = 60000


@pytest.fixture
def start(keep, stage, request):
    def run(host, launcher=(), **settings):
        if settings.get("multipath") == "on":
            request.getfixturevalue("need_mptcp")
            enable_mptcp(host)
        return keep(Target.start(host, *launcher, stage.add("tests/target"), **settings))
    return run


@pytest.fixture
def hosts(network):
    return network.add_host(), network.add_host()


@pytest.fixture
def outage(network, hosts):
    rails = Rails(network)
    return lambda: rails.cut("black-hole", hosts[1], 0)


@pytest.fixture
def by_hand(hosts, start):
    def join(timeout, ready=True, **settings):
        near, far = (start(host, **settings).queue_pair() for host in hosts)
        near.ready(hosts[1].address, far.number, timeout)
        # Some queue pair must name a peer before its process takes calls.
        (far if ready else far.target.queue_pair()).ready(hosts[0].address, near.number, timeout)
        return near, far
    return join


def test_only_connections_within_a_host_leave_its_congestion_control(hosts, start):
    near, far, neighbour = (start(host, link="tcp") for host in (*hosts, hosts[1]))
    port = far.listen("0.0.0.0")
    for client in near, neighbour:
        connect(client, far, hosts[1].address, port)
    usual = hosts[1].admin("cat", "/proc/sys/net/ipv4/tcp_congestion_control").strip()
    first, second = hosts
    for host, other in (first, second), (second, first), (second, second):
        wanted = ["reno", "reno"] if host is other else [usual]
        sockets = host.admin("ss", "-Htin", "state", "established", "dst", other.address)
        assert re.findall(rf"\b(reno|{usual}) ", sockets) == wanted


@pytest.mark.parametrize("timeout", [LONG, FOR_EVER])
def test_a_long_timeout_rides_out_an_outage(by_hand, outage, timeout):
    near, far = by_hand(timeout, peer_timeout_ms=1000)
    exchange(near, far, 8)
    with outage():
        near.post(Op.WRITE)
        time.sleep(4)
        assert near.is_idle()
    assert near.poll().status == Done.OK


@pytest.mark.parametrize("leave", [End.destroy, lambda far: far.target.close()], ids=["qp", "process"])
def test_a_peer_that_has_left_in_good_order_is_no_error(by_hand, leave, capfd):
    near, far = by_hand(SHORT)
    exchange(near, far, 8)
    leave(far)
    eventually(lambda: not near.inspect().link, "the link stayed")
    assert near.run(Op.WRITE) == Done.RETRY_EXCEEDED
    logged = capfd.readouterr().err
    assert "warning: queue pair" in logged and "error:" not in logged


def test_exact_timeouts_fail_at_the_adapters_time(by_hand, outage):
    near, far = by_hand(MIDDLE, timeouts="exact", peer_timeout_ms=MINUTE_MS)
    exchange(near, far, 8)
    with outage():
        began = time.monotonic()
        assert near.run(Op.WRITE) == Done.RETRY_EXCEEDED
        assert time.monotonic() - began > 2.1


def test_exact_timeouts_do_not_wait_for_a_host_to_connect(by_hand, outage):
    with outage():
        near, _ = by_hand(SHORT, timeouts="exact")
        assert near.run(Op.WRITE) == Done.RETRY_EXCEEDED


def test_exact_timeouts_do_not_wait_for_rtr(by_hand, capfd):
    near, _ = by_hand(MIDDLE, ready=False, timeouts="exact")
    assert near.run(Op.WRITE) == Done.RETRY_EXCEEDED
    assert "has not reached RTR" in capfd.readouterr().err


def test_a_long_timeout_outlasts_the_connect_timeout(hosts, by_hand):
    near, far = by_hand(FOR_EVER, ready=False, connect_timeout_ms=300)
    near.post(Op.WRITE)
    time.sleep(2)
    far.ready(hosts[0].address, near.number)
    assert near.poll().status == Done.OK


def test_a_peer_that_has_gone_is_tried_for_the_adapters_time(by_hand):
    near, far = by_hand(MIDDLE)
    far.destroy()
    began = time.monotonic()
    assert near.run(Op.WRITE) == Done.RETRY_EXCEEDED
    assert time.monotonic() - began > 2.1


def test_the_first_request_waits_for_a_stopped_peer(hosts, start):
    near, far = (start(host, connect_timeout_ms=1000).queue_pair() for host in hosts)
    far.ready(hosts[0].address, near.number, SHORT)
    with far.target.stopped():
        near.ready(hosts[1].address, far.number, SHORT)
        near.post(Op.WRITE)
        time.sleep(2)
        assert near.is_idle()
    assert near.poll().status == Done.OK


@pytest.mark.parametrize("timeout, least", [(FOR_EVER, 0), (MIDDLE, 2.1)])
def test_a_request_that_a_leaving_peer_never_took_fails(by_hand, timeout, least):
    near, far = by_hand(timeout)
    exchange(near, far, 8)
    near.post(Op.SEND)  # for which there is no receive
    assert far.is_idle()
    began = time.monotonic()
    far.destroy()
    assert near.poll().status == Done.RETRY_EXCEEDED
    assert time.monotonic() - began > least


@pytest.mark.parametrize("timeout", [HOURS, FOR_EVER])
def test_a_request_that_went_with_a_reset_does_not_wait_in_vain(hosts, by_hand, timeout):
    near, far = by_hand(timeout)
    exchange(near, far, 8)
    with far.target.stopped():
        near.post(Op.WRITE)
        eventually(lambda: any(row.split()[0] != "0" for row in
                               hosts[1].admin("ss", "-Htn", "state", "established").splitlines()),
                   "nothing arrived")
        far.target.kill()  # with input unread, so its host resets the connection
    assert near.poll().status == Done.RETRY_EXCEEDED


@pytest.mark.parametrize("timeouts, least", [("patient", 5), ("exact", 0.13)])
def test_a_refused_dial_does_not_wait_for_the_connect_timeout(hosts, start, timeouts, least):
    near = start(hosts[0], timeouts=timeouts, connect_timeout_ms=MINUTE_MS).queue_pair()
    near.ready(hosts[1].address, 0x654321, SHORT)
    began = time.monotonic()
    assert near.run(Op.WRITE) == Done.RETRY_EXCEEDED
    assert time.monotonic() - began > least


def test_the_checker_finds_a_late_peer(hosts, by_hand, capfd):
    near, far = by_hand(SHORT, ready=False, check="on")
    near.post(Op.WRITE)
    time.sleep(0.5)
    far.ready(hosts[0].address, near.number)
    assert near.poll().status == Done.OK
    assert re.search("warning: timeout: an adapter .* to reach RTR", capfd.readouterr().err)


def test_the_checker_finds_an_outage(by_hand, outage, capfd):
    near, far = by_hand(SHORT + 2, check="on")
    exchange(near, far, 8)
    with outage():
        near.post(Op.WRITE)
        time.sleep(2)
    assert near.poll().status == Done.OK
    assert re.search("warning: timeout: an adapter", capfd.readouterr().err)


def test_multipath_notices_a_silent_host_when_idle(hosts, start, outage):
    client, server = (start(host, multipath="on", peer_timeout_ms=1000) for host in hosts)
    ends = connect(client, server, hosts[1].address, server.listen(hosts[1].address))
    with outage():
        for end in ends:
            assert end.wait_ended()


@pytest.mark.parametrize("multipath", ["off", "on"])
def test_a_host_that_falls_silent_in_a_stall_is_noticed(stage, need, by_hand, outage, multipath):
    """After 14 s the kernel's next two probes of the window are 12 and 38 s away."""
    need("cc")
    older = compile_program(stage, "older.c", "older"), "rtomax"
    near, far = by_hand(SHORT, launcher=older, multipath=multipath, peer_timeout_ms=4000)
    exchange(near, far, 8)
    source, region = near.target.buffer(200000), far.target.region(200000)
    with far.target.stopped():
        for _ in range(40):
            near.post(Op.WRITE, source, region.key, region.address)
        time.sleep(14)
        assert near.is_idle()
        with outage():
            while (status := near.poll().status) == Done.OK:
                continue
            assert status == Done.RETRY_EXCEEDED
