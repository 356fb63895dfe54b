"""Long payloads on several connections, under a load that checks all that it moves."""

import pytest

from hosts import cap_flows
from mixed_load import Load
from target import eventually


def connections(host):
    return len(host.admin("ss", "-Htn", "state", "established").splitlines())


def start_load(stage, hosts, **settings):
    for host in hosts:
        host.env |= {"ROI_LOG": "info"} | settings
    return Load(stage, *hosts, "--no-failover")


@pytest.fixture
def capped(network, need):
    need("nft")
    hosts = network.add_host(), network.add_host()
    for host in hosts:
        cap_flows(host, "100mbit", classes=256)
    return hosts


@pytest.mark.parametrize("crc", ["on", "off"])
def test_a_capped_flow_gets_strands_again_after_each_reset(capped, stage, crc):
    load = start_load(stage, capped, ROI_LANES="4", ROI_CRC=crc)
    for count, host in enumerate(capped):
        eventually(lambda: connections(host) == 4, "have four strands")
        host.admin("ss", "--kill", "--tcp", "state", "established")
        load.client.wait_until(lambda: load.client.output.count("goes on with") > count, "resume")
    eventually(lambda: connections(capped[0]) == 4, "have four strands")
    assert f"paths 1: {capped[1].address}:" in load.finish()


def test_strands_that_gain_nothing_are_closed(network, stage):
    hosts = network.add_host(), network.add_host()
    for host in hosts:
        host.admin("tc", "qdisc", "add", "dev", "eth0", "root", "tbf", "rate", "200mbit",
                   "burst", "64k", "latency", "5ms")
    load = start_load(stage, hosts, ROI_LANES="3")
    load.client.wait_for_output("tries 3 of its strands")
    load.client.wait_for_output("keeps 1 of its strands")
    eventually(lambda: connections(hosts[0]) == 1, "close them")
    assert "lost its path" not in load.finish()
