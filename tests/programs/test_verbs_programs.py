"""rdma-core's pingpongs and perftest, through every transport and mode of the verbs interface."""

import re
from pathlib import Path

import pytest

from stacks import compile_program

PORT = 18515

# With both -e and -t, ibv_rc_pingpong takes a wake-up with no completion for an error.
PINGPONGS = [
    "rc -c -N", "rc -c -t", "rc -c -o", "rc -c -O", "rc -c -o -P", "rc -c -j", "rc -c -N -t -o",
    "uc -c", "uc -c -e", "ud -c -s 1024", "ud -c -s 1024 -e", "srq -c", "srq -c -e", "srq -c -o",
    "xsrq", "xsrq -e", "xsrq -o",
]
PLAIN_PINGPONGS = ["rc -c", "uc -c", "ud -c -s 1024", "srq -c", "xsrq"]

PERFTESTS = [
    "atomic_lat", "atomic_lat -A CMP_AND_SWAP", "atomic_bw", "atomic_bw -A CMP_AND_SWAP",
    "send_lat -c UC", "send_bw -c UC", "write_lat -c UC", "write_bw -c UC",
    "send_lat -c UD", "send_bw -c UD -s 1024",
    "send_lat --use-srq", "send_bw --use-srq -q 4",
    "send_lat -c XRC", "send_bw -c XRC", "write_bw -c XRC", "read_bw -c XRC", "atomic_bw -c XRC",
    "send_lat -e", "send_bw -e", "read_lat -e", "read_bw -e",
    "send_bw -b", "write_bw -b", "read_bw -b", "atomic_bw -b",
    "send_lat -I 64", "write_bw -s 64 -l 16 -Q 16", "write_bw --odp", "send_bw --use_old_post_send",
]


def converse(pair, command):
    server = pair.server.serve(*command, port=PORT)
    client = pair.client.run(*command, pair.server.address)
    outputs = server.finish(), client
    for output in outputs:
        assert "roi[" not in output
    return outputs


def play(pair, mode, prefix="", gid=("-g", 0)):
    transport, *options = mode.split()
    if transport != "xsrq":
        options += ["-r", 32]  # so that the receives are refilled
    command = [f"{prefix}ibv_{transport}_pingpong", *gid, "-n", 60, *options]
    for output in converse(pair, command):
        assert "60 iters in" in output or transport == "xsrq" and "success" in output
        assert "invalid data" not in output


@pytest.mark.parametrize("mode", PINGPONGS)
def test_pingpong(pair, need, mode):
    need("ibv_rc_pingpong")
    play(pair, mode)


@pytest.mark.links("shm")
@pytest.mark.parametrize("mode", PLAIN_PINGPONGS)
def test_pingpong_with_no_gid_on_one_host(pair, need, mode):
    need("ibv_rc_pingpong")
    play(pair, mode, gid=())


@pytest.mark.parametrize("mode", [*PLAIN_PINGPONGS, "rc -c -N -t -o"])
def test_newest_pingpong(pair, conda, mode):
    play(pair, mode, prefix=f"{conda('rdma-core')}/bin/")


def test_newest_devinfo(host, conda):
    output = host.run(conda("rdma-core") / "bin/ibv_devinfo", "-v")
    assert re.search(r"state:\s+PORT_ACTIVE", output)
    assert f"::ffff:{host.address}, RoCE v2" in output
    assert "roi[" not in output


@pytest.mark.links("tcp", "shm")
def test_newest_rping(pair, conda):
    """Its event thread polls and then reads, in a race with the main thread's teardown."""
    command = [conda("rdma-core") / "bin/rping", "-a", pair.server.address, "-C", 5, "-V", "-v"]
    for port in range(7174, 7184):
        server = pair.server.serve(*command, "-p", port, "-s", port=port)
        assert "rdma-ping-4:" in pair.client.run(*command, "-p", port, "-c")
        server.finish()


@pytest.mark.parametrize("mode", PERFTESTS)
def test_perftest(pair, need, mode):
    program, *options = f"ib_{mode}".split()
    need(program)
    # perftest names its XRC domains by fixed files, which only the user who first ran it can open.
    domain = Path("/tmp/xrc_domain_client")
    if "XRC" in options and domain.exists():
        pair.server.user = pair.client.user = domain.stat().st_uid
    count = 32 if program.endswith("lat") else 256
    _, client = converse(pair, [program, "-F", "-n", count, *options])
    assert re.search(rf"^ \d+ +({count}|{4 * count}) +\d", client, re.MULTILINE), client


@pytest.mark.parametrize("opened", ["early", "late"])
def test_a_process_ends_with_the_programs_last_thread(host, stage, opened):
    program = compile_program(stage, "last_thread.c", "last_thread", "-libverbs")
    assert host.run(program, opened) == "finished\n"
