"""Several devices, each on a rail of its own or sharing them all."""

import json
import re
from pathlib import Path

import pytest

from hosts import Rails, address_on, wait_for_carrier

PORT, CM_PORT = 18515, 7174
NICS = {"ROI_NICS": "mlx5_0=eth0,mlx5_1=eth1"}
ROUNDS, SIZE = 50, 2048


@pytest.fixture
def rails(network):
    return Rails(network)


@pytest.fixture
def railed(rails):
    def add():
        host = rails.add_host()
        host.env |= NICS
        return host
    return add


def devices_of(host, *settings):
    listing = host.run(*settings, "--", host._roi, "devices", "--json")
    return {device["name"]: device for device in json.loads(listing)}


def addresses(device):
    return {gid["address"] for gid in device["gids"]}


def sent_by(host):
    """The bytes that eth0 and eth1 have sent."""
    rows = (line.split() for line in Path(f"/proc/{host.pid}/net/dev").read_text().splitlines())
    sent = {row[0]: int(row[9]) for row in rows if row[0].startswith("eth")}
    return sent["eth0:"], sent["eth1:"]


def assert_only_rail(host, rail, least):
    sent = sent_by(host)
    assert sent[rail] >= least and sent[1 - rail] < least / 10, sent


def pingpong(server, client, transport, devices, *settings):
    command = [f"ibv_{transport}_pingpong", "-g", 0, "-n", ROUNDS, "-s", SIZE, "-c", "-d"]
    serving = server.serve(*command, devices[0], port=PORT)
    return serving, client.start(*settings, *command, devices[1], server.address)


def test_each_device_has_its_own_name_guid_and_addresses(railed):
    host = railed()
    both = {address_on(host, 0), address_on(host, 1)}
    devices = devices_of(host, "--nics", " first = eth0, second=eth1 ,any,other\r")
    assert {name: addresses(device) for name, device in devices.items()} == {
        "first": {address_on(host, 0)}, "second": {address_on(host, 1)}, "any": both, "other": both}
    assert len({device["guid"] for device in devices.values()}) == 4

    listed = dict(re.findall(r"(mlx5_\d)\s+(\w{16})", host.run("ibv_devices")))
    assert list(listed) == ["mlx5_0", "mlx5_1"]
    for rail, (name, guid) in enumerate(listed.items()):
        files = host.run("cat", f"/sys/class/infiniband/{name}/node_guid",
                         f"/sys/class/infiniband/{name}/ports/1/gid_attrs/ndevs/0",
                         f"/sys/class/infiniband_verbs/uverbs{rail}/ibdev")
        assert files.replace(":", "").split() == [guid, f"eth{rail}", name]
    assert host.run("ibv_devinfo").count("0x726f69") == 2


@pytest.mark.parametrize("settings, complaint", [
    (["--nics", "a,a"], "it names a twice"),
    (["--nics", "a,"], "the name must be"),
    (["--nics", "../a"], "the name must be"),
    (["--nics", "a" * 64], "the name must be 1 to 63"),
    (["--nics", "a="], "one interface's name"),
    (["--nics", "a=eth0=eth1"], "one interface's name"),
    (["--nics", ",".join(f"a{i}" for i in range(33))], "more than 32 devices"),
    (["--nics", "a=eth9"], 'there is no interface "eth9"'),
    (["--nics", "a=eth0", "--interface", "lo"], "which ROI_INTERFACE leaves out"),
    (["--nics", "a", "--fault", "kill:device=b"], "names the device b, which is not among"),
])
def test_a_bad_setting_is_refused(host, settings, complaint):
    program = host.start(*settings, "ibv_devices")
    assert program.wait() != 0 and complaint in program.output


def test_the_most_devices(host):
    names = [f"rail{i}" for i in range(32)]
    assert re.findall(r"rail\d+", host.run("--nics", ",".join(names), "ibv_devices")) == names


@pytest.mark.parametrize("transport, rail", [("rc", 0), ("rc", 1), ("ud", 1)])
def test_traffic_takes_the_devices_interface(railed, transport, rail):
    server, client = railed(), railed()
    for end in pingpong(server, client, transport, [f"mlx5_{rail}"] * 2):
        end.finish()
    for host in server, client:
        assert_only_rail(host, rail, ROUNDS * SIZE)


def test_the_interface_is_used_where_the_routes_prefer_another(railed):
    server, client = railed(), railed()
    client.ip(f"route add {address_on(server, 1)}/32 via {server.address}")
    for end in pingpong(server, client, "rc", ["mlx5_1"] * 2):
        end.finish()
    assert_only_rail(client, 1, ROUNDS * SIZE)


def test_rails_in_one_subnet(network):
    """ARP may then bring either address's packets to either interface."""
    server, client = network.add_host(), network.add_host()
    for number, host in enumerate((server, client), 101):
        network.switch.ip(f"link add name port{number} master switch up type veth "
                          f"peer name eth1 netns {host.pid}")
        host.ip(f"address add 192.0.2.{number}/24 dev eth1", "link set eth1 up")
        wait_for_carrier(host, "eth1")
        host.env |= NICS
    for end in pingpong(server, client, "rc", ["mlx5_1"] * 2):
        end.finish()


def test_a_port_follows_its_own_link(rails, railed):
    host = railed()
    watchers = [host.start("stdbuf", "-oL", "ibv_asyncwatch", "-d", f"mlx5_{rail}") for rail in (0, 1)]
    for watcher in watchers:
        watcher.wait_for_output("async event FD")
    with rails.cut("link-down", host, 1):
        watchers[1].wait_for_output("IBV_EVENT_PORT_ERR")
        assert [device["state"] for device in devices_of(host).values()] == ["active", "down"]
    watchers[1].wait_for_output("IBV_EVENT_PORT_ACTIVE")
    host.ip("address add 203.0.113.1/24 dev eth0")
    watchers[0].wait_for_output("IBV_EVENT_GID_CHANGE")
    assert "IBV_EVENT_PORT" not in watchers[0].output


@pytest.mark.parametrize("rail", [0, 1])
def test_rdma_cm_picks_the_device_by_route(railed, rail):
    """Any request on the other device would fail."""
    server, client = railed(), railed()
    server.env["ROI_FAULT"] = client.env["ROI_FAULT"] = f"request:device=mlx5_{1 - rail}"
    command = ["rping", "-C", ROUNDS, "-S", SIZE, "-V"]
    serving = server.serve(*command, "-s", port=CM_PORT)
    assert "fault" not in client.run(*command, "-c", "-a", address_on(server, rail)) + serving.finish()
    assert_only_rail(client, rail, ROUNDS * SIZE)


def test_rdma_cm_on_loopback(railed):
    host = railed()
    serving = host.serve("rping", "-s", "-C1", port=CM_PORT)
    assert "ping data" in host.run("rping", "-c", "-v", "-C1", "-a", "127.0.0.1")
    serving.finish()


def test_rdma_cm_leaves_an_interface_with_no_device_alone(railed):
    server, client = railed(), railed()
    one = {"ROI_NICS": "only=eth0"}
    assert server.start("rping", "-s", "-a", address_on(server, 1), env=one).wait() != 0
    server.serve("rping", "-s", port=CM_PORT)
    caller = client.start("rping", "-c", "-C1", "-a", address_on(server, 1), env=one)
    assert caller.wait() != 0 and "RDMA_CM_EVENT_ADDR_ERROR, error -19" in caller.output


@pytest.mark.parametrize("rule", ["request:nth=3", "kill:nth=3", "verb:name=create_cq", "refuse"])
def test_a_fault_strikes_the_device_that_it_names(railed, rule):
    server, client = railed(), railed()
    fault = "--fault", rule + ("," if ":" in rule else ":") + "device=mlx5_1"
    for end in pingpong(server, client, "rc", ["mlx5_0"] * 2, *fault):
        assert "fault" not in end.finish()
    _, struck = pingpong(server, client, "rc", ["mlx5_1"] * 2, *fault)
    struck.wait_for_output("fault: ")


def test_failover_moves_to_another_devices_rail(rails, railed):
    server, client = railed(), railed()
    server.env["ROI_FAILOVER"] = client.env["ROI_FAILOVER"] = "on"
    command = ["stdbuf", "-oL", "rping", "-V", "-v"]
    server.serve(*command, "-s", port=CM_PORT)
    pinging = client.start(*command, "-c", "-a", address_on(server, 1), env={"ROI_LOG": "info"})
    pinging.wait_for_output("ping data")
    with rails.cut("link-down", client, 1):
        pinging.wait_for_output("goes on with")
        before = pinging.output.count("ping data")
        pinging.wait_until(lambda: pinging.output.count("ping data") > before + 10, "go on")


def test_ucx_uses_both_rails(railed, need):
    need("ucx_perftest")
    server, client = railed(), railed()
    count, size = 20, 1 << 20
    command = ["ucx_perftest", "-t", "tag_bw", "-s", size, "-n", count, "-w", 1]
    env = {"UCX_TLS": "rc_v,ud_v"}
    serving = server.serve(*command, port=13337, env=env)
    client.run(*command, server.address, env=env)
    serving.finish()
    assert min(sent_by(client)) > count * size / 4
