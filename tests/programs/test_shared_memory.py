"""Stock programs and the shared-memory link: who gets it, and what a bad peer can do."""

import random
import re
import signal
from pathlib import Path

import pytest

from hosts import IS_ROOT

PORT = 18515
OTHER_USER = 4321

pytestmark = pytest.mark.skipif(not IS_ROOT, reason="it needs root, to be two users and to look inside")


@pytest.fixture(autouse=True)
def tools(need):
    need("ibv_rc_pingpong", "ib_read_bw", "ib_write_lat", "ib_read_lat")


def mappings(process):
    lines = Path(f"/proc/{process.pid}/maps").read_text().splitlines()
    ranges = [line.split()[0].split("-") for line in lines if "/memfd:roi-shm" in line]
    return [range(int(start, 16), int(end, 16)) for start, end in ranges]


def start_streaming(host):
    """Reads without end, so that the client always has requests outstanding."""
    command = ["ib_read_bw", "-F", "--run_infinitely", "-D", 1000]
    server = host.serve(*command, port=PORT)
    client = host.start(*command, host.address)
    for end in server, client:
        end.wait_until(lambda: len(mappings(end)) == 1, "map shared memory")
    return server, client


def test_one_user_on_one_host_gets_it_unasked_and_leaves_no_file(host):
    server, client = start_streaming(host)
    for end in server, client:
        opened = [str(fd.resolve()) for fd in Path(f"/proc/{end.pid}/fd").iterdir()]
        assert not [name for name in opened if name.startswith("/dev/shm")]
    assert not list(host.directory.iterdir())


@pytest.mark.parametrize("setting", ["on", "off"])
def test_reads_do_not_wait_for_a_target_that_is_not_polling(host, setting):
    command = ["--log", "info", "--direct-copy", setting, "ib_read_lat", "-F", "-n", 200]
    server = host.serve(*command, port=PORT)
    output = host.run(*command, host.address)
    server.finish()
    is_allowed = setting == "on" and "no direct copies to process" not in output
    assert (int(re.search(r"(\d+) copied directly", output)[1]) > 0) == is_allowed


@pytest.fixture(params=["user", "namespace"])
def strangers(request, network):
    """Starts a server and a client that differ in one way."""
    near = network.add_host()
    far = network.add_host() if request.param == "namespace" else near
    user = OTHER_USER if request.param == "user" else None

    def start(link, rounds):
        command = ["--link", link, "ibv_rc_pingpong", "-g", 0, "-n", rounds]
        return near.serve(*command, port=PORT), far.start(*command, near.address, user=user)
    return start


def test_strangers_stay_on_tcp(strangers):
    for end in strangers("auto", 100):
        assert "100 iters" in end.finish()


def test_strangers_are_refused_when_it_is_required(strangers):
    _, client = strangers("shm", 100)
    assert client.wait() > 0
    assert re.search("shm link.*(another host|belongs to user)", client.output), client.output


@pytest.mark.parametrize("program", ["ib_write_lat", "ib_read_lat"])
def test_separate_pid_namespaces_use_the_ring(host, stage, program):
    host.user = None
    command = ["unshare", "--pid", "--fork", "--kill-child", stage.roi, "run", "--link", "shm",
               "--log", "info", program, "-F", "-n", 200]
    server = host.serve(*command, port=PORT, roi=False)
    output = host.run(*command, host.address, roi=False)
    for said in output, server.finish():
        assert "another pid namespace" in said and " 0 copied directly" in said


def test_a_killed_peer_fails_the_requests(host):
    server, client = start_streaming(host)
    server.signal(signal.SIGKILL)
    assert client.wait() > 0


@pytest.mark.parametrize("seed", range(3))
def test_a_scribbled_ring_fails_the_requests(host, seed):
    server, client = start_streaming(host)
    [shared] = mappings(server)
    with open(f"/proc/{server.pid}/mem", "r+b", buffering=0) as memory:
        def scribble(noise=random.Random(seed)):
            try:
                memory.seek(shared.start)
                memory.write(noise.randbytes(len(shared)))
            except OSError:
                pass  # the server has dropped the link already
            return client.has_ended()
        client.wait_until(scribble, "fail")
    assert client.wait() > 0
    assert not server.has_ended() or server.wait() >= 0
