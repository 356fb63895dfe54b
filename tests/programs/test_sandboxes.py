"""What a sandbox or an old kernel lacks costs a feature, and never the device."""

import json
import re

import pytest

from hosts import IS_ROOT
from stacks import compile_program
from test_doctor import examine, failed

OLD_KERNEL = "populate,pwait2,rtomax"
STRICT_CONTAINER = "vm,membarrier,memfd"

# A sandbox has a network of its own, so both ends run in it. Each client waits for its server's port.
STOCK_PROGRAMS = """
converse() {
    server=$1 client=$2 port=$(printf ':%04X 0*:0000 0A' "$3")
    $server & until grep -qs "$port" /proc/net/tcp /proc/net/tcp6; do kill -0 $!; sleep 0.01; done
    $client
    wait $!
}
# The second listener meets the first one's old connection.
for _ in 1 2; do
    converse "rping -s -a 127.0.0.1 -C 3 -V" "rping -c -a 127.0.0.1 -C 3 -V -v" 7174
done
converse "ib_write_bw -F -n 20" "ib_write_bw -F -n 20 127.0.0.1" 18515
"""


@pytest.fixture
def gvisor(host, need):
    """A launcher. runsc needs privilege for itself, and gets no network but its own loopback."""
    need("runsc")
    if not IS_ROOT:
        pytest.skip("runsc needs root")
    host.user = None
    return ["runsc", f"--root={host.directory}", "--network=none", "--ignore-cgroups", "do"]


@pytest.fixture
def older(stage):
    return compile_program(stage, "older.c", "older")


def run_in(launcher, host, *command):
    """By a pipe, since gVisor keeps an offset of its own in a file."""
    piped = "bash", "-c", 'set -o pipefail; "$@" 2>&1 | cat', "bash"
    return host.run(*piped, *launcher, *command, roi=False)


def run_stock_programs(launcher, host, stage, *settings):
    output = run_in(launcher, host, stage.roi, "run", *settings, "sh", "-ec", STOCK_PROGRAMS)
    assert re.findall(r"rdma-ping-(\d+):", output) == ["0", "1", "2"] * 2
    assert re.search(r"^ 65536 +20 ", output, re.MULTILINE)


def notes(findings):
    return {check for check, finding in findings.items() if finding["status"] == "note"}


@pytest.mark.parametrize("settings", ["--link=tcp", "--link=shm"])
def test_stock_programs_under_gvisor(host, stage, need, gvisor, settings):
    need("rping", "ib_write_bw")
    run_stock_programs(gvisor, host, stage, settings)


def test_on_demand_memory_under_gvisor(host, stage, gvisor):
    output = run_in(gvisor, host, stage.roi, "run", stage.add("tests/verbs-regions"), "on_demand_*")
    assert "[       OK ] on_demand_region_follows_what_is_mapped" in output


def test_a_late_peer_is_reached_under_gvisor(host, stage, gvisor):
    case = "peer_that_is_about_to_listen_is_not_dead"
    output = run_in(gvisor, host, stage.roi, "run", stage.add("tests/verbs-processes"), case)
    assert f"[       OK ] {case}" in output


def test_the_doctor_names_what_gvisor_lacks(host, core, gvisor):
    report = json.loads(run_in(gvisor, host, core, "doctor", "--json"))
    findings = {finding["check"]: finding for finding in report}
    assert notes(findings) >= {"addresses", "port-reuse", "tcp-info", "populate"}


@pytest.mark.parametrize("lacking, choice", [
    (OLD_KERNEL, "shm"), (f"{OLD_KERNEL},{STRICT_CONTAINER}", "auto")])
def test_stock_programs_with_older_answers(host, stage, need, older, lacking, choice):
    need("rping", "ib_write_bw")
    run_stock_programs([older, lacking], host, stage, "--link", choice)


def test_the_doctor_names_each_older_answer(host, stage, older):
    findings = examine(host, stage, launcher=(older, f"{OLD_KERNEL},{STRICT_CONTAINER}"))
    assert not failed(findings)
    assert notes(findings) >= {"populate", "timers", "tcp-retries", "direct-copy", "membarrier",
                               "memfd"}


def test_registration_on_an_old_kernel_does_not_list_the_mappings(host, stage, need, older):
    need("strace")
    output = host.run("strace", "-f", "-e", "trace=openat", older, "populate", stage.roi, "run",
                      "--interface=lo", stage.add("tests/verbs-regions"), "bounds_*", roi=False)
    assert "[       OK ] bounds" in output and output.count('/maps"') == 1
