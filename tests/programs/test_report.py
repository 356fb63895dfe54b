"""--report: the line that each process appends as it ends."""

import json
import socket

import pytest

TOTALS = """bytes_sent bytes_received messages_sent messages_received errors dropped direct placed_early
    migrations""".split()
OPEN = "import ctypes, os\nverbs = ctypes.CDLL('libibverbs.so.1')\nverbs.ibv_get_device_list(None)\n"


def lines_in(path):
    return [json.loads(line) for line in path.read_text().splitlines()]


@pytest.mark.links("tcp", "shm")
def test_both_ends_report_what_moved(pair, need):
    need("ib_write_bw")
    report = pair.server.directory / "report"
    command = "--report", report, "ib_write_bw", "-F", "-n", 50, "-s", 1000
    server = pair.server.serve(*command, port=18515)
    client = pair.client.start(*command, pair.server.address)
    client.finish()
    server.finish()

    lines = {line["pid"]: line for line in lines_in(report)}
    assert len(lines) == 2
    assert lines[client.pid]["bytes_sent"] == lines[server.pid]["bytes_received"] == 50_000
    assert lines[client.pid]["messages_sent"] == 50
    for line in lines.values():
        assert list(line) == ["host", "pid", "program", *TOTALS, "devices"]
        assert (line["host"], line["program"]) == (socket.gethostname(), "ib_write_bw")
        assert line["devices"] == [{"name": "roi0"} | {name: line[name] for name in TOTALS}]


@pytest.mark.parametrize("ending", [
    "os.chdir('/')", "os._exit(0)", "os.execv('/bin/true', ['true'])",
    "os.wait() if os.fork() else None", "try: os.execv('/', ['/'])\nexcept OSError: pass"])
def test_one_line_however_it_ends(host, ending):
    program = host.start("--report", "report", "/usr/bin/python3", "-c", OPEN + ending)
    program.finish()
    assert [line["pid"] for line in lines_in(host.directory / "report")] == [program.pid]


def test_a_job_that_opens_no_device_leaves_an_empty_report(host):
    host.run("--report", "report", "true")
    assert lines_in(host.directory / "report") == []


def test_a_name_stays_text(host):
    host.run("--report", "report", "bash", "-c", r"""exec -a $'a"b\\c\n\xff' ibv_devices""")
    assert lines_in(host.directory / "report")[0]["program"] == r'a"b\c\x0a\xff'


def test_a_file_that_will_not_do_is_refused(host):
    script = host.directory / "script"
    script.write_text("#!/bin/sh\n")
    for path, status, words in (script, 2, "not a report"), ("absent/report", 1, "No such file"):
        program = host.start("--report", path, "true")
        assert program.wait() == status and words in program.output
    assert script.read_text() == "#!/bin/sh\n"
