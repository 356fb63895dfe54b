"""The tools that inspect a real host: rdma, ibstat, ibstatus and sysfs."""

import json
import re

import pytest

from hosts import IS_ROOT, Rails, address_on

NICS = {"mlx5_0": "eth0", "mlx5_1": "eth1"}
# How each tool heads a device's section.
DEVINFO, IBSTAT, IBSTATUS = r"^hca_id:\s+(\S+)", "^CA '(.*)'", "^Infiniband device '(.*)'"
PORT = "/sys/class/infiniband/{}/ports/1/"


@pytest.fixture
def rails(network):
    return Rails(network)


@pytest.fixture
def railed(rails):
    host = rails.add_host()
    host.env["ROI_NICS"] = ",".join(map("=".join, NICS.items()))
    return host


def rdma(host, *words):
    return json.loads(host.run("rdma", "-j", *words))


def fields(text, heading, field):
    """For each section of a tool's output, the first value of a field."""
    parts = re.split(heading, text, flags=re.MULTILINE)[1:]
    return {name: re.search(rf"{field}:\s+(.*)", body)[1]
            for name, body in zip(parts[::2], parts[1::2])}


def number(text):
    return int(text.replace(":", ""), 16)


def test_the_tools_agree_on_two_devices(railed, rails, need):
    need("rdma", "ibstat", "ibstatus", "ibv_devinfo", "ucx_info", "fi_info")
    devinfo, ibstat = railed.run("ibv_devinfo"), railed.run("ibstat")
    guids = {device["ifname"]: number(device["node_guid"]) for device in rdma(railed, "dev")}
    assert list(guids) == list(NICS) and len(set(guids.values())) == 2
    for seen in fields(devinfo, DEVINFO, "node_guid"), fields(ibstat, IBSTAT, "Node GUID"):
        assert {name: number(guid) for name, guid in seen.items()} == guids
    assert {link["ifname"]: link["netdev"] for link in rdma(railed, "link")} == NICS

    addresses = {name: address_on(railed, rail) for rail, name in enumerate(NICS)}
    gids = fields(railed.run("ibstatus"), IBSTATUS, "default gid")
    assert {name: ".".join(map(str, number(gid).to_bytes(16, "big")[12:]))
            for name, gid in gids.items()} == addresses
    fabric = railed.run("fi_info", "-p", "verbs", "-t", "FI_EP_MSG", "-v")
    domains = re.findall(r"src_addr: fi_sockaddr_in://([\d.]+):.*?fi_domain_attr:.*?name: (\S+)",
                         fabric, re.DOTALL)
    assert set(domains) >= {(address, name) for name, address in addresses.items()}

    def active():
        return [
            {link["ifname"] for link in rdma(railed, "link") if link["state"] == "ACTIVE"},
            set(re.findall(r"Transport: rc_verbs\s+#\s+Device: (\S+):1", railed.run("ucx_info", "-d"))),
            *({name for name, state in fields(railed.run(tool), heading, "[Ss]tate").items()
               if "ACTIVE" in state.upper()}
              for tool, heading in (("ibv_devinfo", DEVINFO), ("ibstat", IBSTAT),
                                    ("ibstatus", IBSTATUS)))]

    assert active() == [set(NICS)] * 5
    with rails.cut("link-down", railed, 1):
        assert active() == [{"mlx5_0"}] * 5


def test_links_lead_between_devices_and_interfaces(railed):
    script = """
        for path in /sys/class/infiniband/*; do
            cd $path/device/net
            echo $(ls) $(ls /sys/class/net/$(ls)/device/infiniband) $(cat ../vendor) $(realpath $path)
        done"""
    assert railed.run("sh", "-ec", script).splitlines() == [
        f"{interface} {name} 0x726f69 /sys/devices/virtual/roi/ff:{slot:02x}.0/infiniband/{name}"
        for slot, (name, interface) in enumerate(NICS.items())]


def test_a_monitor_sees_another_processs_traffic(railed, need):
    need("rping", "rdma")
    address = address_on(railed, 1)
    server = railed.serve("rping", "-s", "-a", address, "-S", 1000, port=7174)
    client = railed.start("rping", "-c", "-a", address, "-S", 1000, "-v")
    client.wait_for_output("ping data")
    # The server is now idle, and the stopped client must not hold a reader up.
    client.stop()

    idle, busy = rdma(railed, "statistic")
    assert (idle["bytes_sent"], idle["bytes_received"]) == (0, 0) and busy["bytes_received"] >= 1000
    words, total = railed.run("cat", PORT.format("mlx5_1") + "counters/port_rcv_data",
                              PORT.format("mlx5_1") + "hw_counters/bytes_received").split()
    assert busy["bytes_received"] // 4 <= int(words) <= int(total) // 4
    assert [(device["cq"], device["qp"]) for device in rdma(railed, "res")] == [(0, 0), (1, 1)]
    (qp,) = rdma(railed, "res", "show", "qp")
    assert (qp["ifname"], qp["type"], qp["state"], qp["pid"]) == ("mlx5_1", "RC", "RTS", server.pid)
    if IS_ROOT:
        assert railed.start("cat", PORT.format("mlx5_1") + "hw_counters/bytes_received",
                            user=65533).finish() == "0\n"


def test_rdma_lists_more_than_a_socket_holds(host, stage, need):
    need("rdma")
    host.start(stage.add("tests/hung"), 6000).wait_for_output("hung\n")
    assert len({qp["lqpn"] for qp in rdma(host, "res", "show", "qp")}) == 6008


def test_netlink_refuses_what_it_cannot_do(host):
    script = """if True:
        import errno, socket, struct
        rdma = socket.socket(socket.AF_NETLINK, socket.SOCK_RAW, 20)
        new_name = 2, b""
        absent_device, short_index = (1, struct.pack("HHI", 8, 1, 7)), (1, struct.pack("HH", 4, 1))
        for command, rest in new_name, absent_device, short_index:
            rdma.send(struct.pack("IHHII", 16 + len(rest), 5 << 10 | command, 1, 0, 0) + rest)
            print(errno.errorcode[-struct.unpack_from("i", rdma.recv(4096), 16)[0]])"""
    assert host.run("/usr/bin/python3", "-c", script).split() == ["ENOTSUP", "EINVAL", "EINVAL"]
