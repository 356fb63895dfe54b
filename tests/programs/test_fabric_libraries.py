"""UCX and libfabric, as Debian and conda-forge build them."""

import re
from pathlib import Path

import pytest

from stacks import COUNTING, bytes_moved

FI_PORT = 47592
UCX_PORT = 13337
ITERATIONS = 100

pytestmark = [pytest.mark.program, pytest.mark.links("tcp", "shm")]


@pytest.fixture(params=["debian", "conda"])
def programs(request, need, conda):
    if request.param == "conda":
        return conda("mpich", "ucx") / "bin"
    need("ucx_perftest")
    return Path("/usr/bin")


@pytest.mark.parametrize("provider, endpoint, size", [
    ("verbs", "msg", 100_000), ("verbs;ofi_rxm", "rdm", 300_000), ("verbs", "dgram", 900)])
def test_fi_pingpong(pair, need, provider, endpoint, size):
    need("fi_pingpong")
    command = ["fi_pingpong", "-p", provider, "-e", endpoint, "-c", "-I", ITERATIONS, "-S", size]
    server = pair.server.serve(*command, port=FI_PORT, env=COUNTING)
    for output in pair.client.run(*command, pair.server.address, env=COUNTING), server.finish():
        assert re.search(rf"\s{ITERATIONS}\s+={ITERATIONS}\s", output)
        assert max(bytes_moved(output)) >= ITERATIONS * size


def run_ucx_perftest(pair, programs, *options, size, env=None):
    command = [programs / "ucx_perftest", *options, "-s", size, "-n", ITERATIONS, "-w", 10]
    env = COUNTING | (env or {})
    server = pair.server.serve(*command, port=UCX_PORT, env=env)
    output = pair.client.run(*command, pair.server.address, env=env)
    assert re.search(rf"^Final:\s+{ITERATIONS}\s", output, re.MULTILINE)
    output += server.finish()
    assert not re.search(r"UCX\s+(WARN|ERROR)", output)
    assert max(bytes_moved(output)) >= ITERATIONS * size


@pytest.mark.parametrize("transport, test, layout, size", [
    ("rc_verbs", "am_lat", "short", 16), ("rc_verbs", "put_bw", "zcopy", 100_000),
    ("rc_verbs", "get", "zcopy", 100_000), ("ud_verbs", "am_bw", "bcopy", 900)])
def test_ucx_transports(pair, programs, transport, test, layout, size):
    run_ucx_perftest(pair, programs, "-d", "roi0:1", "-x", transport, "-t", test, "-D", layout,
                     size=size)


def test_ucx_with_its_own_allocator(pair, conda):
    """In this mode UCX replaces free() and most calls that allocate, but not aligned_alloc().
    Debian's 1.13 deadlocks in its own allocator."""
    run_ucx_perftest(pair, conda("mpich", "ucx") / "bin", "-t", "tag_bw", size=100_000,
                     env={"UCX_TLS": "rc_v,ud_v", "UCX_MEM_MMAP_HOOK_MODE": "reloc"})


@pytest.mark.parametrize("transports", ["rc_v,ud_v", "ud_v"])
def test_ucx_tagged_messages(pair, programs, transports):
    run_ucx_perftest(pair, programs, "-t", "tag_bw", size=100_000, env={"UCX_TLS": transports})
