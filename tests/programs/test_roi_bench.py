"""`roi bench`. Its speed is for `make bench` to judge."""

import json
import re
import signal

import pytest

PORT = 7480
MEMBERS = """test operation size link messages seconds min_us median_us p99_us messages_per_second
    bytes_per_second""".split()
# Passes one connection on, and spoils the echo of bytes from the middle of the first long message.
SPOILER = """
import select, socket
client = socket.create_server(("127.0.0.1", 7481)).accept()[0]
server = socket.create_connection(("127.0.0.1", 7480))
sample = b""
while data := (source := select.select([client, server], [], [])[0][0]).recv(1 << 16):
    if source is server:
        client.sendall(data.replace(sample, bytes(byte ^ 1 for byte in sample)))
    else:
        sample = sample or data[256:272]
        server.sendall(data)
"""


def test_every_test_runs_and_the_server_goes_on(pair, stage, link):
    server = pair.server.serve(stage.roi, "bench", port=PORT, roi=False)
    client = [stage.roi, "bench", "--time-ms", 10]
    rows = json.loads(pair.client.run(*client, "--json", pair.server.address, roi=False))
    assert [(row["test"], row["size"], row["operation"]) for row in rows] == [
        (*test, operation) for test in [("latency", 8), ("bandwidth", 8), ("bandwidth", 1 << 20)]
        for operation in ("send", "write", "read")]
    assert all(row["messages"] > 0 and row["link"] == link[:3] for row in rows)
    assert all(0 < row["min_us"] <= row["median_us"] <= row["p99_us"] for row in rows[:3])
    assert all(list(row) == MEMBERS for row in rows)
    assert rows[0]["bytes_per_second"] is None and rows[-1]["median_us"] is None

    table = pair.client.run(*client, "--size", 1, "--operation", "write", pair.server.address6,
                            roi=False)
    assert "one way" in table and "GB/s" in table and "\033" not in table
    assert len(server.output.splitlines()) == 1


def test_sizes_and_addresses_as_people_write_them(host, stage):
    host.serve(stage.roi, "bench", "--listen", "[::1]:7481", port=7481, roi=False)
    options = "--json", "--time-ms=1", "--test=latency", "--operation=send"
    for text, size in ("1M", 1 << 20), ("4kib", 4096):
        printed = host.run(stage.roi, "bench", "[::1]:7481", "--size", text, *options, roi=False)
        assert [row["size"] for row in json.loads(printed)] == [size]


@pytest.mark.parametrize("test, operation", [("latency", "send"), ("bandwidth", "read")])
def test_wrong_data_is_reported(host, stage, test, operation):
    host.env |= {"ROI_LINK": "tcp", "ROI_CRC": "off"}
    host.serve(stage.roi, "bench", port=PORT, roi=False)
    host.serve("/usr/bin/python3", "-c", SPOILER, port=7481, roi=False)
    client = host.start(stage.roi, "bench", "--test", test, "--operation", operation, "--size", 512,
                        "--time-ms", 1, "127.0.0.1:7481", roi=False)
    assert client.wait() == 1
    assert re.fullmatch(rf"roi: {operation} {test}: byte \d+ came back as .*\n", client.output)


def test_a_terminal_shows_progress(host, stage, need):
    need("script")
    host.serve(stage.roi, "bench", port=PORT, roi=False)
    command = f"{stage.roi} bench --time-ms 5 --test latency {host.address}"
    shown = host.run("script", "-qec", command, "/dev/null", roi=False, env={"SHELL": "/bin/sh"})
    assert "[2/3] write latency" in shown


def test_the_server_survives_a_stranger_and_a_killed_client(host, stage, need):
    need("rping")
    server = host.serve(stage.roi, "bench", port=PORT, roi=False)
    assert host.start("rping", "-c", "-a", host.address, "-p", PORT).wait() != 0
    server.wait_for_output("rejected")
    spent = server.cpu_seconds
    killed = host.start(stage.roi, "bench", "--time-ms", 60_000, host.address, roi=False)
    server.wait_until(lambda: server.cpu_seconds > spent + 0.1, "start the test")
    killed.signal(signal.SIGKILL)
    assert "one way" in host.run(stage.roi, "bench", "--time-ms", 5, "--test", "latency", host.address,
                                 roi=False)


@pytest.mark.parametrize("arguments, status, named", [
    (["127.0.0.1"], 1, "127.0.0.1 port 7480"),
    (["--size", "0", "127.0.0.1"], 2, "--size"),
    (["--port", "65536", "127.0.0.1"], 2, "--port"),
    (["--operation", "swap", "127.0.0.1"], 2, "--operation"),
    (["--json"], 2, "needs a host"),
    (["--time-ms", "5"], 2, "needs a host"),
    (["127.0.0.1", "::1"], 2, 'unexpected "::1"'),
    (["--size", "65M", "127.0.0.1"], 2, "from 1 byte to 64M"),
    (["--size", "1X", "127.0.0.1"], 2, "from 1 byte to 64M"),
    (["127.0.0.1:http"], 2, "the port of 127.0.0.1"),
    (["[::1"], 2, "is not HOST"),
    (["--listen", "7500"], 2, "is not HOST"),
    (["--port", "7", "127.0.0.1:7"], 2, "has a port already"),
])
def test_mistakes_are_explained(host, stage, arguments, status, named):
    process = host.start(stage.roi, "bench", *arguments, roi=False)
    assert process.wait() == status and named in process.output
