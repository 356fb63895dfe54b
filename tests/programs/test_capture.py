"""The pcap setting, read back by Wireshark's dissectors."""

import os
from collections import Counter
from contextlib import closing
from fcntl import ioctl
from termios import FIONREAD

import pytest

from hosts import Process
from target import Target, connect, exchange
from test_tshark import TSHARK

WRITE, READ_REQUEST, READ_RESPONSE, SEND = 0, 1, 2, 3


@pytest.fixture
def messages(need):
    """Counts a capture's whole messages by opcode, having checked that nothing in it is amiss."""
    def read(path):
        need("tshark")
        fields = ["iwarp_rdma.opcode", "iwarp_ddp.last_flag", "_ws.malformed", "tcp.analysis.flags"]
        command = [*TSHARK, "-r", path, "-T", "fields", *(f"-e{field}" for field in fields)]
        with closing(Process(command)) as tshark:
            rows = [line.split("\t") for line in tshark.finish().splitlines() if "\t" in line]
        assert not any(row[2] or row[3] for row in rows)
        return Counter(int(row[0], 16) for row in rows if row[1] == "1")
    return read


@pytest.mark.parametrize("family", ["address", "address6"])
def test_both_ends_capture_every_message(pair, messages, family):
    common = ["rping", "-C", 5, "-S", 65000, "-V", "-a", getattr(pair.server, family)]
    server = pair.server.serve("--pcap", "server.pcap", *common, "-s", port=7174)
    pair.client.run("--pcap", "client.pcap", *common, "-c")
    server.finish()
    for path in pair.server.directory / "server.pcap", pair.client.directory / "client.pcap":
        assert messages(path) == {SEND: 20, READ_REQUEST: 5, READ_RESPONSE: 5, WRITE: 5}
        assert path.read_bytes().count(b"rdma-ping-4: EFGH") == 2
        assert path.stat().st_mode & 0o077 == 0


def test_queue_pairs_that_share_an_association_are_kept_apart(host, stage, messages):
    path = host.directory / "sctp.pcap"
    with closing(Target.start(host, stage.add("tests/target"), link="sctp", pcap=path)) as target:
        port = target.listen(host.address)
        for ends in [connect(target, target, host.address, port) for _ in range(3)]:
            exchange(*ends, 5000)
    assert messages(path) == {SEND: 3, READ_REQUEST: 3, READ_RESPONSE: 3, WRITE: 3}


def test_a_stream_of_short_writes_is_shown_one_by_one(pair, messages):
    common = ["ib_write_bw", "-F", "-s", 8, "-n", 2000]
    server = pair.server.serve("--pcap", "server.pcap", *common, port=18515)
    pair.client.run("--pcap", "client.pcap", *common, pair.server.address)
    server.finish()
    assert messages(pair.client.directory / "client.pcap") == {WRITE: 2000}


def test_a_second_process_adds_its_pid_and_a_new_run_starts_afresh(host, messages):
    common = ["--pcap", "run.pcap", "ibv_ud_pingpong", "-g", 0, "-s", 100]
    for count in 9, 4:
        server = host.serve(*common, "-n", count, port=18515)
        client = host.start(*common, "-n", count, host.address)
        for end in client, server:
            end.finish()
        for name in "run.pcap", f"run.{client.pid}.pcap":
            assert messages(host.directory / name) == {SEND: 2 * count}


def test_a_file_that_cannot_be_written_is_reported_at_once(host):
    run = host.start("--pcap", "/nowhere/run.pcap", "true")
    assert run.wait() == 1
    assert "cannot write the capture /nowhere/run.pcap: No such file" in run.output


def test_a_file_that_is_no_capture_is_left_alone(host):
    host.run("sh", "-c", "echo precious > program", roi=False)
    run = host.start("--pcap", "program", "true")
    assert run.wait() == 2
    assert "would overwrite program, which is not a capture" in run.output
    assert (host.directory / "program").read_text() == "precious\n"


def test_a_file_that_was_public_becomes_private(host):
    host.run("sh", "-c", "touch run.pcap; chmod 644 run.pcap", roi=False)
    host.run("--pcap", "run.pcap", "ibv_devinfo")
    assert (host.directory / "run.pcap").stat().st_mode & 0o077 == 0


def test_a_program_outlives_the_reader_of_its_pipe(host):
    host.run("mkfifo", "live.pcap", roi=False)
    command = ["rping", "-C", 200, "-S", 65000, "-a", host.address]
    server = host.serve(*command, "-s", port=7174)
    reader = os.open(host.directory / "live.pcap", os.O_RDONLY | os.O_NONBLOCK)
    client = host.start(*command, "-c", env={"ROI_PCAP": "live.pcap"})
    client.wait_until(lambda: int.from_bytes(ioctl(reader, FIONREAD, bytes(4)), "little") > 1000,
                      "nothing was captured")
    os.close(reader)
    assert "the capture stops here: Broken pipe" in client.finish()
    server.finish()
