"""Debian's RDMA programs, unmodified and unprivileged. `make stress` runs each of them 50 times."""

import re

import pytest

PERFTEST_PORT = PINGPONG_PORT = 18515
RPING_PORT = 7174
CM_EXAMPLES_PORT = 7471

pytestmark = pytest.mark.program


@pytest.fixture
def converse(pair, rounds, need):
    """Runs a server and its client in every round, and yields the output of both."""
    def run(server_command, client_command, port):
        need(server_command[0], client_command[0])
        for _ in rounds:
            for end in pair:
                end.end_processes()
            server = pair.server.serve(*server_command, port=port)
            client_output = pair.client.run(*client_command)
            yield server.finish(), client_output
    return run


def field(output, name):
    return re.search(rf"^\s*{name}:\s+(.*)$", output, re.MULTILINE)[1]


def test_devinfo_shows_an_active_roce_device(host, rounds, need):
    need("ibv_devinfo")
    for _ in rounds:
        output = host.run("ibv_devinfo", "-v")
        assert field(output, "hca_id") == "roi0"
        assert field(output, "transport").startswith("InfiniBand")
        assert field(output, "state").startswith("PORT_ACTIVE")
        assert field(output, "link_layer") == "Ethernet"
        assert field(output, r"GID\[  0\]").startswith(f"::ffff:{host.address},")
        assert host.address6 in output


def test_devinfo_shows_iwarp_under_that_profile(host, need):
    need("ibv_devinfo")
    assert field(host.run("--profile", "iwarp", "ibv_devinfo"), "transport").startswith("iWARP")


@pytest.mark.parametrize("family", ["ipv4", "ipv6"])
def test_rping(pair, converse, family):
    address = pair.server.address if family == "ipv4" else pair.server.address6
    common = ["-a", address, "-C", 20, "-S", 4000, "-V", "-v"]
    for _, client in converse(["rping", "-s", *common], ["rping", "-c", *common], RPING_PORT):
        assert re.findall(r"rdma-ping-(\d+):", client) == [str(ping) for ping in range(20)]


@pytest.mark.parametrize("family", ["ipv4", "ipv6"])
def test_ucmatose(pair, converse, family):
    address = pair.server.address if family == "ipv4" else pair.server.address6
    common = ["ucmatose", "-c", 4]
    for outputs in converse([*common, "-b", address], [*common, "-s", address], CM_EXAMPLES_PORT):
        for output in outputs:
            assert "data transfers complete" in output
            assert "return status 0" in output


def test_rdma_server_and_client(pair, converse):
    call = ["rdma_client", "-s", pair.server.address]
    for server, client in converse(["rdma_server"], call, CM_EXAMPLES_PORT):
        assert "rdma_server: end 0" in server
        assert "rdma_client: end 0" in client


@pytest.mark.parametrize("waiting", [[], ["-e"]], ids=["polling", "events"])
def test_rc_pingpong(pair, converse, waiting):
    command = ["ibv_rc_pingpong", "-g", 0, "-c", "-n", 200, *waiting]
    for outputs in converse(command, [*command, pair.server.address], PINGPONG_PORT):
        for output in outputs:
            assert "200 iters in" in output
            assert "invalid data" not in output


def test_rc_pingpong_between_ipv6_gids(pair, need):
    need("ibv_rc_pingpong")

    def command(host):
        index = re.search(rf"GID\[ *(\d+)\]:\s+{host.address6},", host.run("ibv_devinfo", "-v"))[1]
        return ["ibv_rc_pingpong", "-g", index, "-n", 200]

    server = pair.server.serve(*command(pair.server), port=PINGPONG_PORT)
    output = pair.client.run(*command(pair.client), pair.server.address)
    assert f"GID {pair.server.address6}" in field(output, "remote address")
    assert "200 iters in" in output
    server.finish()


@pytest.mark.parametrize("connecting", [[], ["-R"]], ids=["by-hand", "rdma_cm"])
@pytest.mark.parametrize("measure, size", [("lat", 2), ("bw", 65536)], ids=["lat", "bw"])
@pytest.mark.parametrize("operation", ["send", "write", "read"])
def test_perftest(pair, converse, operation, measure, size, connecting):
    command = [f"ib_{operation}_{measure}", "-F", "-n", 200, *connecting]
    for _, client in converse(command, [*command, pair.server.address], PERFTEST_PORT):
        assert re.search(rf"^ {size} +200 ", client, re.MULTILINE), client
