"""A node that has not yet heard the policy holds its traffic with other processes."""

from contextlib import ExitStack, closing

import pytest

from managers import NO_GRACE, Manager
from target import Done, Event, Op, Status, Target, connect, exchange, noise

GLANCE = 0.4  # seconds, for what must not happen
RPING_PORT, PINGPONG_PORT = 7174, 18515
DEFAULT = NO_GRACE + "[partition default]\nkey = 0x7fff\n"
OVERDUE = "no fabric manager has given this node its partitions"

both_links = pytest.mark.links("tcp", "shm")
either_end = pytest.mark.parametrize("waiter", ["client", "server"])


@pytest.fixture
def start(pair, stage, link):
    """A native program on the client's or the server's host. A waiter's manager is not yet running."""
    with ExitStack() as stack:
        def make(side, waiter, **settings):
            if side == waiter:
                settings["manager"] = pair.server.address
            target = Target.start(getattr(pair, side), stage.add("tests/target"), link=link, **settings)
            return stack.enter_context(closing(target))
        yield make


def start_manager(pair, stage, policy=NO_GRACE):
    Manager(pair.server, stage, policy, listen=pair.server.address)


def by_hand(pair, client, server):
    """Gives the client's end, which has posted a Write, and the region that it aims at."""
    near, far = client.queue_pair(), server.queue_pair()
    near.ready(pair.server.address, far.number)
    far.ready(pair.client.address, near.number)
    region = server.region(100)
    near.post(Op.WRITE, client.buffer(noise(100)), region.key, region.address)
    return near, region


@both_links
@either_end
def test_connections_wait_and_then_follow_the_policy(pair, stage, start, waiter):
    """A limited member may reach a full one, which a node with no manager is."""
    client, server = start("client", waiter), start("server", waiter)
    near = client.dial(pair.server.address, server.listen(pair.server.address), b"mine")
    writer, region = by_hand(pair, client, server)
    assert not server.event(Event.REQUEST, wait_ms=int(GLANCE * 1000))
    assert writer.is_idle()
    server.check_memory()

    start_manager(pair, stage, DEFAULT + "limited = all\n")
    far = server.next_request()
    far.accept()
    near.wait_connected()
    far.wait_connected()
    assert writer.poll().status == Done.OK
    server.expect(region, noise(100))
    exchange(near, far, 1000)


@both_links
@either_end
def test_what_the_policy_forbids_never_moves(pair, stage, start, waiter):
    client, server = start("client", waiter), start("server", waiter)
    near = client.dial(pair.server.address, server.listen(pair.server.address))
    writer, _ = by_hand(pair, client, server)
    start_manager(pair, stage, DEFAULT + "[partition blue]\nkey = 0x10\nfull = all\n")
    server.next_request().accept()
    assert near.wait_ended() == Status.DENIED
    assert writer.poll().status != Done.OK
    server.check_memory()


@both_links
@either_end
def test_the_wait_ends_at_the_connect_timeout(pair, start, waiter):
    client, server = (start(side, waiter, connect_timeout_ms=300 if side == waiter else 30000)
                      for side in ("client", "server"))
    near = client.dial(pair.server.address, server.listen(pair.server.address))
    status = near.wait_ended()
    if waiter == "client":
        assert status == Status.TIMEOUT and OVERDUE in near.describe().cause
        assert by_hand(pair, client, server)[0].poll().status != Done.OK
    else:
        assert status == Status.REJECTED
    assert not server.event(Event.REQUEST, wait_ms=0)
    server.check_memory()


@pytest.mark.links("shm")
def test_a_waiting_dial_can_be_given_up(pair, stage, start):
    client, server = start("client", "client"), start("server", "client")
    port = server.listen(pair.server.address)
    client.dial(pair.server.address, port, b"first").destroy()
    client.dial(pair.server.address, port, b"second")
    start_manager(pair, stage)
    server.next_request()
    assert not server.event(Event.REQUEST, wait_ms=int(GLANCE * 1000))


@both_links
def test_a_process_reaches_itself_meanwhile(pair, start):
    node, address = start("server", "server"), pair.server.address
    exchange(*connect(node, node, address, node.listen(address)), 1000)
    near, far = node.queue_pair(), node.queue_pair()
    near.ready(address, far.number)
    far.ready(address, near.number)
    exchange(near, far, 1000)


@both_links
@either_end
def test_nothing_waits_if_no_manager_is_required(pair, start, waiter):
    client, server = (start(side, waiter, manager_required="off") for side in ("client", "server"))
    exchange(*connect(client, server, pair.server.address, server.listen(pair.server.address)), 1000)


@both_links
@either_end
@pytest.mark.parametrize("program", ["rping", "ibv_ud_pingpong"])
def test_stock_programs_wait(pair, stage, need, waiter, program):
    need(program)
    serve, call, port = ((["-s", "-C1"], ["-c", "-C1", "-a"], RPING_PORT) if program == "rping" else
                         (["-g0", "-n5"], ["-g0", "-n5"], PINGPONG_PORT))
    env = {"client": {}, "server": {}, waiter: {"ROI_MANAGER": pair.server.address}}
    server = pair.server.serve(program, *serve, port=port, env=env["server"])
    client = pair.client.start(program, *call, pair.server.address, env=env["client"])
    (client if waiter == "client" else server).wait_for_output("holds traffic with other processes")
    assert not client.has_ended(within=GLANCE)
    start_manager(pair, stage)
    client.finish()
    server.finish()


@both_links
@either_end
def test_datagrams_are_dropped_at_the_connect_timeout(pair, stage, need, waiter):
    need("ibv_ud_pingpong")
    waits = {"ROI_MANAGER": pair.server.address, "ROI_CONNECT_TIMEOUT_MS": "1500", "ROI_LOG": "info"}
    env = {"client": {}, "server": {}, waiter: waits}
    server = pair.server.serve("ibv_ud_pingpong", "-g0", "-n5", port=PINGPONG_PORT, env=env["server"])
    client = pair.client.start("ibv_ud_pingpong", "-g0", "-n5", pair.server.address, env=env["client"])
    node = client if waiter == "client" else server
    node.wait_for_output(OVERDUE)
    start_manager(pair, stage)
    node.wait_for_output("registered with the fabric manager")
    assert not client.has_ended(within=GLANCE)


@pytest.mark.links("tcp")
def test_multicast_waits(pair, stage, need):
    need("mckey")

    def mckey(host, *options, env=None):
        return host.start("stdbuf", "-oL", "mckey", "-m", "239.1.2.3", "-b", host.address, *options,
                          env=env)

    waits = {"ROI_MANAGER": pair.server.address}
    waiting, listening = mckey(pair.server, env=waits), mckey(pair.server, "-C", 11)
    for receiver in waiting, listening:
        receiver.wait_for_output("joined")
    for sender in mckey(pair.client, "-s"), mckey(pair.client, "-s", env=waits):
        sender.finish()
    # Each sender had 10 datagrams.
    assert not waiting.has_ended(within=GLANCE) and not listening.has_ended()
    start_manager(pair, stage)
    waiting.finish()
