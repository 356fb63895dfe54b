"""The check setting: each finding, its silent twin, and stock programs that raise no error."""

import re

import pytest

from stacks import SOURCES, compile_program

LINES = (SOURCES / "misuse.c").read_text().splitlines()
EXIT_FINDINGS = 66

# For each case of misuse.c, its findings: a pattern for the first line, then the marks of its stacks.
CASES = {
    "past_the_end": [
        ("error: access-denied: .* Write: 64 bytes at .* run 24 bytes past the end of key",
         "bounds registered"),
        ("error: request-failed: Write 0x7 of 64 bytes .* key 0x", "bounds posted")],
    "missing_right": [("error: access-denied: .* lacks the remote write right",),
                      ("error: request-failed: Write",)],
    "dead_remote_key": [("error: access-denied: .* is not registered", "remote deregistered"),
                        ("error: request-failed: Write",)],
    "dead_local_key": [
        ("error: request-failed: Send .* is not registered", "local posted", "local deregistered")],
    "short_receive": [("error: request-failed: receive 0x9 .* 16 bytes, .* has 64", "short posted"),
                      ("error: request-failed: Send",)],
    "changed_buffer": [("error: buffer-changed: .* Send 0x7 of 64 bytes", "changed posted")],
    "reused_buffer": [("warning: buffer-changed: .* safe only if",)],
    "changed_before_sending": [
        ("error: buffer-changed: .* between the post and its sending", "unsent posted")],
    "forwarded": [],
    "freed_in_flight": [("error: memory-in-use: .* freed while Send 0x7", "flight freed")],
    "freed_while_registered": [(r"warning: stale-region: .* freed .* \(256 bytes", "idle freed")],
    "grown_while_registered": [("warning: stale-region: .* freed", "grown freed")],
    "deregistered_in_flight": [("warning: memory-in-use: key .* deregistered before",)],
    "remapped": [("warning: stale-region: .* are unmapped", "page unmapped"),
                 ("error: stale-region: Send .* was unmapped", "page unmapped"),
                 ("error: request-failed: Send .* were unmapped",)],
    "never_signalled": [("error: unsignalled: .* its 8 requests", "full posted")],
    "small_cq": [("warning: cq-too-small: 3 posted .* 2 entries", "small created"),
                 ("error: cq-too-small: .* 2 entries has overflowed", "small created")],
    "missing_attribute": [("error: bad-modify: .* needs the port", "attribute called")],
    "illegal_state": [("error: bad-modify: .* cannot go from RTS to INIT",)],
    "post_too_early": [("error: bad-request: .* in state RESET",)],
    "busy_domain": [("warning: refused: ibv_dealloc_pd: .* in use",)],
    "leak": [("warning: leak: a memory region", "leak created")],
    "leak_at_close": [("warning: leak: ibv_close_device finds 1 object",)],
    "large_inline": [("warning: adapter-limit: 512 bytes of inline data",)],
    "many_entries": [("warning: adapter-limit: 20 scatter entries",)],
    "no_gid": [("warning: adapter-limit: the address has no GID",)],
    "no_read_depth": [("warning: adapter-limit: a Read .* max_rd_atomic",)],
    "wrong_port": [("error: bad-modify: ibv_modify_qp: there is no port 0",)],
    "used_after_destruction": [("error: destroyed: ibv_dereg_mr", "twice called"),
                               ("error: destroyed: ibv_post_recv",)],
    "busy_channel": [("warning: refused: .* the completion channel is still used by 1 completion",)],
    "missing_queue": [("warning: refused: ibv_create_qp: recv_cq is NULL",)],
}
HANGS = {
    "completion_event": [("error: unacknowledged: ibv_destroy_cq .* 1 event .* ibv_ack_cq_events",)],
    "async_event": [("error: unacknowledged: ibv_destroy_qp .* 1 event .* ibv_ack_async_event",)],
    "cm_event": [("error: unacknowledged: rdma_destroy_id .*_ADDR_RESOLVED", "event taken")],
    "no_receive": [("warning: no-receive: Send 0x7 .* over 1 s", "starved posted"),
                   ("warning: no-receive: a message from",)],
}


@pytest.fixture(scope="module")
def misuse(stage, need):
    need("cc")
    return compile_program(stage, "misuse.c", "misuse", "-g", "-O1", "-libverbs", "-lrdmacm")


def findings_of(output):
    return re.findall(r"check: ((?:error|warning): .*(?:\n  .*)*)", output)


def shows(finding, pattern, *marks):
    """Whether it matches, and the stack under each mark's last word has the marked line."""
    for mark in marks:
        [line] = [number for number, text in enumerate(LINES, 1) if f"/* {mark} */" in text]
        if not re.search(rf"\b{mark.split()[-1]} at:(\n    .*)*misuse\.c:{line}\b", finding):
            return False
    return bool(re.match(pattern, finding))


def has_all(output, expected):
    return all(any(shows(found, *wanted) for found in findings_of(output)) for wanted in expected)


@pytest.mark.links("tcp", "shm")
def test_each_fault_is_found_and_its_twin_is_silent(host, misuse, link):
    host.env["ROI_LINK"] = link
    hung = {case: host.start("--check", misuse, case, "faulty") for case in HANGS}
    for case, expected in CASES.items():
        output = host.run("--check", misuse, case, "faulty")
        assert has_all(output, expected), case
        assert case == "leak" or len(findings_of(output)) == len(expected), case
        assert "libroi" not in output and "src/" not in output.replace(str(SOURCES), "")
    for case in CASES | HANGS:
        assert host.run("--check-fail", "warning", misuse, case, "correct") == "done\n", case
    for case, process in hung.items():
        process.wait_until(lambda: has_all(process.output, HANGS[case]), "explain its hang")


@pytest.mark.parametrize("kind, finding", [
    ("roce", "warning: refused: rdma_connect: 200 bytes of private data"),
    ("iwarp", "warning: adapter-limit: 200 bytes of private data"),
])
def test_private_data(host, misuse, kind, finding):
    host.env["ROI_PROFILE"] = kind
    assert has_all(host.run("--check", misuse, "private_data", "faulty"), [(finding,)])
    assert "check:" not in host.run("--check", misuse, "private_data", "correct")


def test_repeats_are_printed_once_and_counted(host, misuse):
    output = host.run(misuse, "changed_buffer", "faulty", env={"ROI_CHECK": "on"})
    assert len(findings_of(output)) == 1
    assert "summary: 5 errors, 0 warnings\n  error: buffer-changed: 5 at 1 place\n" in output


@pytest.mark.parametrize("grade, case, status", [
    ("never", "illegal_state", 0),
    ("error", "illegal_state", EXIT_FINDINGS),
    ("error", "large_inline", 0),
    ("warning", "large_inline", EXIT_FINDINGS),
    ("warning", "illegal_state", EXIT_FINDINGS),
])
def test_findings_can_fail_the_program(host, misuse, grade, case, status):
    process = host.start("--check", "--check-fail", grade, misuse, case, "faulty")
    assert process.wait() == status
    assert "done\n" in process.output


def test_a_failing_status_is_kept(host, misuse):
    process = host.start("--check-fail=warning", "--fault=request:nth=1", misuse, "missing_right", "ok")
    assert process.wait() == 3
    assert has_all(process.output, [("warning: request-failed",)])


def test_nothing_is_loaded_when_off(host, misuse):
    def loaded(*settings):
        output = host.run(*settings, "env", "LD_DEBUG=files", misuse, "changed_buffer", "faulty")
        return set(re.findall(r"libroi-check[\w-]*|libdw|check:", output))

    assert loaded("--check") == {"libroi-check", "libroi-check-hooks", "libdw", "check:"}
    assert not loaded("--check=off")


def test_without_debug_information_frames_have_names(host, stage):
    program = compile_program(stage, "misuse.c", "plain_misuse", "-O0", "-libverbs", "-lrdmacm")
    assert re.search(r"#1 illegal_state \(plain_misuse\+0x\w+\)\n    #2 main ",
                     host.run("--check", program, "illegal_state", "faulty"))


def test_a_native_program_is_checked_too(host, stage):
    process = host.start(stage.add("tests/native_ddp"), roi=False, env={"ROI_CHECK_FAIL": "error"})
    assert process.wait() == EXIT_FINDINGS
    assert "error: bad-request" in process.output and "tests/native/ddp.c:" in process.output


PERFTEST = ["-F", "-n", 200]


@pytest.mark.links("tcp", "shm")
@pytest.mark.parametrize("command", [
    ["ibv_rc_pingpong", "-g", 0, "-c", "-e", "-n", 100],
    ["ibv_ud_pingpong", "-g", 0, "-c", "-n", 100],
    ["ibv_srq_pingpong", "-g", 0, "-c", "-n", 100],
    ["ib_send_bw", "-b", *PERFTEST],
    ["ib_write_lat", "-I", 0, *PERFTEST],
    ["ib_read_bw", "-R", *PERFTEST],
    ["ib_atomic_bw", *PERFTEST],
], ids=lambda command: command[0])
def test_stock_programs_raise_no_error(pair, need, command):
    need(command[0])
    checked = ["--check-fail", "error", "--log", "info", *command]
    server = pair.server.serve(*checked, port=18515)
    for output in pair.client.run(*checked, pair.server.address), server.finish():
        assert "check: summary: 0 errors" in output


def test_rping_is_silent(pair, need):
    need("rping")
    checked = ["--check-fail", "warning", "rping", "-a", pair.server.address, "-C", 20, "-V"]
    server = pair.server.serve(*checked, "-s", port=7174)
    assert "check:" not in pair.client.run(*checked, "-c") + server.finish()
