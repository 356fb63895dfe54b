"""fio's rdma engine. Each end keeps its buffers in a file, so that they can be compared afterwards.

A Write or a Read picks the peer's buffer at random, so those have only one. fio has no flow control: it
pauses for half a second and hopes that its peer's receives are there, which a busy machine may belie.
"""

import random

import pytest

PORT = 8998
BLOCK, BLOCKS = 65536, 16

pytestmark = [pytest.mark.program, pytest.mark.slow, pytest.mark.links("tcp", "shm")]


def blocks_of(path, count):
    content = path.read_bytes()
    return {content[start:start + BLOCK] for start in range(0, BLOCK * count, BLOCK)}


@pytest.mark.parametrize("verb, depth", [("write", 1), ("read", 1), ("send", BLOCKS)])
def test_fio(pair, need, verb, depth):
    need("fio")
    served, called = pair.server.directory / "served", pair.client.directory / "called"
    for path in served, called:
        path.write_bytes(random.Random(path.name).randbytes(2 * BLOCK * BLOCKS))
        path.chmod(0o666)
    before = blocks_of(served, depth)
    command = ["fio", "--name=job", "--ioengine=rdma", f"--port={PORT}", f"--bs={BLOCK}",
               f"--size={BLOCK * BLOCKS}", f"--iodepth={depth}", "--scramble_buffers=0"]
    server = pair.server.serve(*command, "--rw=read", f"--iomem=mmapshared:{served}", port=PORT)
    pair.client.run(*command, "--rw=write", f"--iomem=mmapshared:{called}", f"--verb={verb}",
                    f"--hostname={pair.server.address}")
    server.finish()
    assert blocks_of(served, depth) == blocks_of(called, depth)
    assert (blocks_of(served, depth) == before) == (verb == "read")
