"""Verified transfers across a relay that re-cuts the stream, NAT, and a bad line."""

import pytest

from paths import BadLine, Relay
from sockets import Sockets
from target import Target, connect, exchange

PORT = 7174


@pytest.fixture
def start(keep, stage):
    return lambda host, **settings: keep(Target.start(host, stage.add("tests/target"), **settings))


@pytest.mark.parametrize("settings", [
    {"crc": "on"},
    {"crc": "off"},
    {"profile": "iwarp"},
    {"profile": "iwarp", "markers": "on"},
    {"profile": "iwarp", "mpa_revision": 1, "crc": "off"},
], ids=lambda settings: "-".join(f"{name}={value}" for name, value in settings.items()))
def test_a_relay_that_cuts_the_stream_anywhere(network, keep, start, settings):
    near_host, middle, far_host = (network.add_host() for _ in range(3))
    sockets = keep(Sockets(middle))
    relay = keep(Relay(sockets.listen(middle.address, PORT),
                       lambda: sockets.connect(far_host.address, PORT)))
    client, server = start(near_host, **settings), start(far_host, **settings)
    server.listen(far_host.address, PORT)
    ends = connect(client, server, middle.address, PORT)
    for size in 1, 509, 8193, 50000:
        exchange(*ends, size)
        exchange(*reversed(ends), size // 20)
    assert relay.pieces > 50


def test_nat(network, need, profile):
    """The client is masqueraded, and knows the server only by a forwarded address and port."""
    need("nft", "rping")
    client, router, server = (network.add_host() for _ in range(3))
    inside, gateway = "198.51.100.2", "198.51.100.1"
    client.ip("address flush dev eth0", f"address add {inside}/24 dev eth0")
    router.ip(f"address add {gateway}/24 dev eth0")
    router.admin("sh", "-c", "echo 1 >/proc/sys/net/ipv4/ip_forward")
    router.admin("nft", "-f", "-", stdin=f"""table ip nat {{
        chain inward {{ type nat hook prerouting priority -100;
                        tcp dport 9999 dnat to {server.address}:{PORT}; }}
        chain outward {{ type nat hook postrouting priority 100; masquerade random; }}
    }}""")
    rping = ["--profile", profile, "rping", "-C", 10, "-S", 30000, "-V", "-v"]
    serving = server.serve(*rping, "-s", "-a", server.address, port=PORT)
    assert client.run(*rping, "-c", "-a", gateway, "-p", 9999).count("rdma-ping-") == 10
    serving.finish()


def test_loss_delay_and_a_small_mtu(network, keep, start, profile):
    hosts = network.add_host(), network.add_host()
    try:
        devices = [keep(Sockets(host)).tun("bad0") for host in hosts]
    except OSError as error:
        pytest.skip(f"cannot make a TUN device: {error}")
    line = keep(BadLine(devices, delay=0.05, loss=0.02))
    for number, host in enumerate(hosts, 1):
        host.ip("link set bad0 mtu 576 up", f"address add 203.0.113.{number}/24 dev bad0")
    client, server = (start(host, profile=profile) for host in hosts)
    ends = connect(client, server, "203.0.113.2", server.listen("203.0.113.2"))
    exchange(*ends, 50000)
    exchange(*reversed(ends), 3000)
    assert line.dropped and line.largest == 576
