"""The ib profile: stock programs reach other hosts by LID alone."""

import json
import re
from pathlib import Path

import pytest

from conftest import Pair
from hosts import Rails, address_on
from managers import Manager
from test_fabric_libraries import run_ucx_perftest
from test_verbs_programs import PLAIN_PINGPONGS, PORT, converse, play

IB = {"ROI_PROFILE": "ib"}


@pytest.fixture
def fabric(network):
    pair = Pair(network.add_host(), network.add_host())
    for host in pair:
        host.env |= IB
    return pair


def field(output, name):
    return re.search(rf"\b{name}:\s+(.*)", output)[1]


def test_the_port_reports_its_lid_and_its_manager(fabric, stage):
    host = fabric.client
    output = host.run("ibv_devinfo", "-v")
    assert [field(output, name) for name in ("link_layer", "port_lid", "sm_lid")] == [
        "InfiniBand", "514", "0"]
    assert "RoCE" not in output

    manager = Manager(fabric.server, stage, listen=fabric.server.address)
    host.env |= {"ROI_MANAGER": manager.address, "ROI_MANAGER_REQUIRED": "on"}
    port = "/sys/class/infiniband/roi0/ports/1"
    files = host.run("cat", *(f"{port}/{name}" for name in ("link_layer", "lid", "sm_lid")))
    assert files.split() == ["InfiniBand", "0x202", "0x201"]
    [device] = json.loads(host.run(stage.roi, "devices", "--json"))
    assert (device["profile"], device["lid"], device["sm_lid"]) == ("ib", 514, 513)


def test_the_lid_follows_the_address(host):
    watcher = host.start("stdbuf", "-oL", "ibv_asyncwatch", env=IB)
    watcher.wait_for_output("async event FD")
    host.ip("address flush dev eth0", "address add 10.1.128.0/8 dev eth0")
    watcher.wait_for_output("IBV_EVENT_LID_CHANGE")
    assert field(host.run("ibv_devinfo", env=IB), "port_lid") == str(0x8000)


@pytest.mark.parametrize("mode", PLAIN_PINGPONGS)
def test_pingpong_with_no_gid(fabric, need, mode):
    need("ibv_rc_pingpong")
    play(fabric, mode, gid=())


@pytest.mark.parametrize("mode", ["rc -c", "ud -c -s 1024"])
def test_pingpong_with_a_gid(fabric, mode):
    play(fabric, mode)


def readdress(pair, *addresses):
    for host, address in zip(pair, addresses):
        host.address = address.split("/")[0]
        host.ip("address flush dev eth0", f"address add {address} dev eth0",
                "route add default dev eth0")


@pytest.mark.parametrize("addresses", [("172.17.0.2/16", "172.17.99.3/16"),
                                       ("10.128.0.2/32", "10.128.1.3/32")], ids=["wide", "host-route"])
def test_other_sizes_of_subnet(fabric, addresses):
    readdress(fabric, *addresses)
    play(fabric, "rc -c", gid=())


def test_a_lid_from_beyond_the_subnet_is_explained(fabric):
    readdress(fabric, "10.0.1.1/24", "10.0.2.2/24")
    server = fabric.server.serve("ibv_rc_pingpong", port=PORT)
    fabric.client.start("ibv_rc_pingpong", fabric.server.address)
    assert server.wait() != 0
    assert "no host in the subnet of roi0 (10.0.1.1) can have LID 0x202" in server.output
    fabric.client.end_processes()
    play(fabric, "rc -c")


@pytest.mark.parametrize("subnets", [("192.0.2", "198.51.100"), ("10.1.0", "10.2.0")])
def test_one_rail_reaches_another(network, subnets):
    """In the second case a host's two ports have one LID."""
    rails = Rails(network)
    server, client = rails.add_host(), rails.add_host()
    for host in server, client:
        host.env |= IB | {"ROI_NICS": "roi0=eth0,roi1=eth1"}
        number = address_on(host, 0).split(".")[-1]
        for rail, subnet in enumerate(subnets):
            host.ip(f"address flush dev eth{rail}", f"address add {subnet}.{number}/24 dev eth{rail}")
    serving = server.serve("ibv_rc_pingpong", "-n", 10, "-d", "roi0", port=PORT)
    client.run("ibv_rc_pingpong", "-n", 10, "-d", "roi1", f"{subnets[0]}.1")
    serving.finish()


@pytest.mark.parametrize("mode", ["write_bw", "read_lat", "atomic_bw", "send_bw -c UD -s 1024",
                                  "send_lat -c UC", "write_lat -R"])
def test_perftest(fabric, need, mode):
    program, *options = f"ib_{mode}".split()
    need(program)
    _, client = converse(fabric, [program, "-F", "-n", 32, *options])
    assert re.search(r"Link type\s+: IB", client) and "LID 0x201" in client
    assert re.search(r"^ \d+ +32 +\d", client, re.MULTILINE), client


@pytest.mark.parametrize("transports", ["rc_v,ud_v", "ud_v"])
@pytest.mark.parametrize("build", ["debian", "conda"])
def test_ucx(fabric, need, conda, build, transports):
    need("ucx_perftest")
    programs = conda("mpich", "ucx") / "bin" if build == "conda" else Path("/usr/bin")
    run_ucx_perftest(fabric, programs, "-t", "tag_bw", size=100_000, env={"UCX_TLS": transports})
