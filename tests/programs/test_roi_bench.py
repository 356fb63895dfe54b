"""`roi bench`. Its speed is for `make bench` to judge."""

import json
import signal

import pytest

PORT = 7480


def test_every_test_runs_and_the_server_goes_on(pair, stage, link):
    server = pair.server.serve(stage.roi, "bench", port=PORT, roi=False)
    client = [stage.roi, "bench", "--time-ms", 10]
    rows = json.loads(pair.client.run(*client, "--json", pair.server.address, roi=False))
    assert [(row["test"], row["size"], row["operation"]) for row in rows] == [
        (*test, operation) for test in [("latency", 8), ("bandwidth", 8), ("bandwidth", 1 << 20)]
        for operation in ("send", "write", "read")]
    assert all(row["messages"] > 0 and row["link"] == link[:3] for row in rows)
    assert all(0 < row["min_us"] <= row["median_us"] <= row["p99_us"] for row in rows[:3])

    table = pair.client.run(*client, "--size", 1, "--operation", "write", pair.server.address6,
                            roi=False)
    assert "one way" in table and "GB/s" in table and "\033" not in table
    assert len(server.output.splitlines()) == 1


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
    (["127.0.0.1", "--json"], 2, "after any options"),
])
def test_mistakes_are_explained(host, stage, arguments, status, named):
    process = host.start(stage.roi, "bench", *arguments, roi=False)
    assert process.wait() == status and named in process.output
