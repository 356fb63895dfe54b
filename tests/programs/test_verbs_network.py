"""The verbs tests that need a network namespace of their own."""

import re
import signal
from pathlib import Path

import pytest

from conftest import LINKS
from hosts import Host, wait_for_carrier

SOURCE = Path(__file__).parents[1] / "verbs/network.c"
SETTINGS = {
    "migration_that_misses_the_alternate_is_an_error_event": LINKS["tcp"],
    "heir_to_a_number_of_the_one_port_keeps_its_completions": {"ROI_PORT_RANGE": "40000-40000"},
}


def lone_host(network, stage):
    network.hosts.append(Host(len(network.hosts) + 1, stage.roi, network.switch))
    return network.hosts[-1]


@pytest.mark.parametrize("name", re.findall(r"^TEST\((\w+)\)", SOURCE.read_text(), re.MULTILINE))
def test_in_a_namespace(network, stage, name):
    host = lone_host(network, stage)
    host.ip("link add roi-near type veth peer name roi-far",
            "link set roi-near addrgenmode none", "link set roi-far addrgenmode none",
            "address add 10.7.0.1/24 dev roi-near", "address add fd07::1/64 dev roi-near nodad",
            "link set roi-near up", "link set roi-far up")
    wait_for_carrier(host, "roi-near")
    host.user = None  # it changes the namespace's links and addresses
    settings = {"ROI_PEER_TIMEOUT_MS": "1000"} | SETTINGS.get(name, {})
    output = host.run(stage.add("tests/verbs-network"), name, env=settings)
    assert "[  PASSED  ] 1 test" in output


def test_namespaces_with_the_same_address_and_ports_do_not_cross_talk(network, stage, link):
    settings = LINKS[link] | {"ROI_PORT_RANGE": "40000-40003"}
    program = stage.add("tests/verbs-random")
    runs = [lone_host(network, stage).start(program, seed, 1, env=settings) for seed in (1, 2)]
    for run in runs:
        run.finish()


def many_addresses(verb, count):
    return [f"address {verb} 10.8.{i // 250}.{i % 250 + 1}/32 dev eth0" for i in range(count)]


def test_the_device_opens_while_addresses_change(host, need):
    need("ibv_devinfo")
    host.ip(*many_addresses("add", 3000))
    host.user = None
    changes = "address add 10.9.0.1/32 dev eth0\naddress del 10.9.0.1/32 dev eth0"
    churn = host.start("sh", "-c", f"yes '{changes}' | head -n 2000000 | ip -batch -", roi=False)
    for _ in range(10):
        assert f"::ffff:{host.address}" in host.run("ibv_devinfo", "-v")
    assert not churn.has_ended()


def test_the_gid_table_catches_up_with_more_changes_than_the_kernel_queues(host):
    script = """if True:
        import ctypes, pathlib, time
        verbs = ctypes.CDLL(None)
        verbs.ibv_get_device_list.restype = ctypes.POINTER(ctypes.c_void_p)
        assert verbs.ibv_open_device(ctypes.c_void_p(verbs.ibv_get_device_list(None)[0]))
        print("open", flush=True)
        gids = pathlib.Path("/sys/class/infiniband/roi0/ports/1/gids")
        while not any("ffff:0a09:0001" in (gids / str(i)).read_text() for i in range(256)):
            time.sleep(0.01)
        assert not any("ffff:0a08" in (gids / str(i)).read_text() for i in range(256))"""
    program = host.start("/usr/bin/python3", "-c", script)
    program.wait_for_output("open")
    program.stop()
    host.ip(*many_addresses("add", 3000), *many_addresses("del", 3000))
    host.ip("address add 10.9.0.1/32 dev eth0")
    program.signal(signal.SIGCONT)
    program.finish()
