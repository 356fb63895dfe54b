"""Wireshark's dissectors read the strict profile's traffic."""

import re
from contextlib import closing

import pytest

from hosts import Process
from paths import Tap
from sockets import Sockets
from target import Done, Op, Post, Target, connect, exchange

# Its guesses at what small Sends carry are not roi's affair.
TSHARK = ["tshark", "-n", "-o", "tcp.try_heuristic_first:TRUE", "--disable-protocol", "rpcordma",
          "--disable-protocol", "smb_direct"]


def use_every_opcode(near, far):
    for size in 0, 1, 1000, 20000:
        exchange(near, far, size)
    result, counter = near.target.buffer(8), far.target.region(8)
    for opcode in Op.FETCH_ADD, Op.COMPARE_SWAP:
        assert near.run(opcode, result, counter.key, counter.address) == Done.OK
    for solicited in 0, Post.SOLICITED:
        window = far.window(8)
        for opcode, flags in (Op.WRITE, Post.IMMEDIATE), (Op.SEND, 0), (Op.SEND, Post.INVALIDATE):
            far.receive(8)
            assert near.run(opcode, result, window.key, window.address, flags | solicited) == Done.OK
            assert far.poll().status == Done.OK
    assert near.run(Op.READ, result, window.key, window.address) == Done.REMOTE_ACCESS


@pytest.mark.parametrize("revision", [1, 2])
def test_every_frame_decodes_with_a_good_crc(network, stage, need, tmp_path, revision):
    need("tshark")
    hosts = network.add_host(), network.add_host()
    settings = {"profile": "iwarp", "mpa_revision": revision}
    with (closing(Sockets(hosts[0])) as sockets, closing(Tap(sockets, "eth0")) as tap,
          closing(Target.start(hosts[0], stage.add("tests/target"), **settings)) as client,
          closing(Target.start(hosts[1], stage.add("tests/target"), **settings)) as server):
        use_every_opcode(*connect(client, server, hosts[1].address, server.listen(hosts[1].address)))
        tap.save(tmp_path / "strict.pcap")

    with closing(Process([*TSHARK, "-r", tmp_path / "strict.pcap", "-V"])) as tshark:
        text = tshark.finish()
    lengths = [int(length) for length in re.findall(r"ULPDU length: (\d+)", text)]
    assert sum(lengths) > 3 * 21001
    assert text.count("(Good CRC32)") == len(lengths)
    assert not re.search("Bad CRC32|Malformed|Unreassembled", text)
    assert {int(code, 16) for code in re.findall(r"OpCode: .*\((0x\w)\)", text)} == set(range(12))
    assert set(re.findall(r"Reserved: (0x\w+)", text.split("Request frame header")[1])[:1]) <= {
        "0x00", "0x10"}
    assert "Error Code for RDMA layer: Invalid STag" in text
