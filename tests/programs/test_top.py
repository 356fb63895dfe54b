"""`roi top`, on programs that know nothing of it."""

import json
import signal
import time

import pytest

from hosts import IS_ROOT, TIMEOUT

OTHER_USER = 65533
PYTHON = "/usr/bin/python3"
QP_MEMBERS = """number type state link peer peer_number stuck waiting_for explanation sends_pending
    receives_posted shared_receives_posted completions_waiting messages_sent messages_received
    bytes_sent bytes_received errors dropped bytes_sent_per_second bytes_received_per_second
    messages_per_second""".split()
CALL = """
import re, socket, sys, time
name = re.search(r"@(roi-top-\\w+)", open("/proc/net/unix").read())[1]
def call():
    caller = socket.socket(socket.AF_UNIX, socket.SOCK_SEQPACKET)
    caller.connect("\\0" + name)
    return caller
"""


def hang(host, stage, *arguments):
    program = host.start(stage.add("tests/hung"), *arguments)
    program.wait_for_output("hung\n")
    return program


def survey(host, stage, user=None):
    printed = host.start(stage.roi, "top", "--once", "--json", roi=False, user=user).finish()
    return {process["pid"]: process for process in json.loads(printed)}


def by_role(program, process):
    qps = {qp["number"]: qp for qp in process["queue_pairs"]}
    lines = [line.split() for line in program.output.splitlines()]
    return {words[0]: qps[int(words[1])] for words in lines if len(words) == 2}


def eventually(look, is_settled):
    deadline = time.monotonic() + TIMEOUT
    while not is_settled(seen := look()):
        assert time.monotonic() < deadline, seen
    return seen


def need_root():
    if not IS_ROOT:
        pytest.skip("this needs root")


@pytest.mark.links("tcp", "shm")
def test_explains_a_hung_program(host, stage, link):
    host.env["ROI_LINK"] = link
    program = hang(host, stage)
    waits = {"sender": "peer-receive", "receiver": "local-receive", "early": "connection",
             "late": "state", "unsignalled": "signalled-request"}
    qps = eventually(
        lambda: by_role(program, survey(host, stage)[program.pid]),
        lambda qps: qps["bad-key"]["state"] == "ERROR"
        and waits == {role: qp["waiting_for"] for role, qp in qps.items() if qp["stuck"]})
    sender = qps["sender"]
    assert sender["explanation"] == "1 request waits for the peer to post a receive"
    assert (sender["type"], sender["state"], sender["link"]) == ("RC", "RTS", link)
    assert (sender["peer"], sender["peer_number"]) == (host.address, qps["receiver"]["number"])
    assert qps["bad-key"]["errors"] and "key" in qps["bad-key"]["explanation"].lower()
    assert qps["target"]["bytes_received"] == 4 * 8
    assert qps["target"]["waiting_for"] is None and qps["late"]["link"] is None
    assert all(list(qp) == QP_MEMBERS for qp in qps.values())


def test_a_busy_program_has_rates(host, stage, need):
    need("rping")
    server = host.serve("rping", "-s", "-a", "127.0.0.1", port=7174)
    host.start("rping", "-c", "-a", "127.0.0.1")
    rates = "messages_per_second", "bytes_sent_per_second", "bytes_received_per_second"
    eventually(lambda: survey(host, stage)[server.pid]["queue_pairs"],
               lambda qps: len(qps) == 1 and not qps[0]["stuck"] and all(qps[0][r] > 0 for r in rates))


@pytest.mark.links("tcp", "shm")
def test_shows_trunks(host, stage, link, need):
    need("rping")
    host.env["ROI_LINK"] = link
    server = host.serve("rping", "-s", "-P", "-a", "127.0.0.1", port=7174)
    clients = [host.start("rping", "-c", "-a", "127.0.0.1") for _ in range(2)]
    trunk = {"link": link, "local": "127.0.0.1", "peer": "127.0.0.1", "channels": 1,
             "lanes": [{"state": "up", "channels": 1}]}
    wanted = {server.pid: [trunk, trunk]} | {client.pid: [trunk] for client in clients}
    eventually(lambda: survey(host, stage),
               lambda seen: all(seen.get(pid, {}).get("trunks") == wanted[pid] for pid in wanted))
    table = host.run(stage.roi, "top", server.pid, roi=False)
    assert table.count(f"{link} trunk to 127.0.0.1: 1 channel, 1 lane up\n") == 2


def test_a_pid_or_name_picks_processes(host, stage):
    name = f"{host.pid}-has-a-long-name"
    named, other = hang(host, stage, 0, name), hang(host, stage)

    def picked(word):
        printed = host.run(stage.roi, "top", word, "--json", roi=False)
        return [process["pid"] for process in json.loads(printed)]

    assert picked(f"./{name}") == [named.pid]
    assert picked(other.pid) == [other.pid]
    nobody = host.start(stage.roi, "top", name[:9], roi=False)
    assert nobody.wait() == 1 and "no process of yours" in nobody.output


def test_shared_receives_are_counted(host, stage):
    program = hang(host, stage, 0, "hung", "sharing")
    qps = by_role(program, survey(host, stage)[program.pid])
    assert [qps[role]["shared_receives_posted"] for role in ("sharer", "xrc", "late")] == [3, 6, None]
    assert "with 3 shared receives posted" in qps["sharer"]["explanation"]


def test_a_stopped_process_does_not_answer(host, stage):
    stopped, running = hang(host, stage), hang(host, stage)
    stopped.signal(signal.SIGSTOP)
    seen = eventually(lambda: survey(host, stage),
                      lambda seen: seen[stopped.pid]["status"] == "stopped")
    assert seen[running.pid]["status"] == "answering"
    stopped.signal(signal.SIGCONT)
    assert survey(host, stage)[stopped.pid]["queue_pairs"]


def test_a_silent_listener_and_a_babbling_one_hold_nothing_up(host, stage):
    listen = ("import os, socket, time\n"
              "listener = socket.socket(socket.AF_UNIX, socket.SOCK_SEQPACKET)\n"
              "listener.bind(f'\\0roi-top-{os.getpid()}')\nlistener.listen()\n"
              "print('up', flush=True)\n")
    silent = host.start(PYTHON, "-c", listen + "time.sleep(100)", roi=False)
    babbling = host.start(PYTHON, "-c", listen + "while True: listener.accept()[0].send(b'x' * 50000)",
                          roi=False)
    for impostor in silent, babbling:
        impostor.wait_for_output("up")
    seen = survey(host, stage)
    assert (seen[silent.pid]["status"], seen[babbling.pid]["status"]) == ("silent", "other-version")


def test_thousands_are_listed_past_readers_that_never_read(host, stage):
    program = hang(host, stage, 3000)
    idlers = host.start(PYTHON, "-c", CALL + "held = [call() for _ in range(40)]\n"
                        "print('holding', flush=True)\ntime.sleep(100)", roi=False)
    idlers.wait_for_output("holding")
    numbers = [qp["number"] for qp in survey(host, stage)[program.pid]["queue_pairs"]]
    assert len(set(numbers)) == len(numbers) == 3008


def test_another_user_sees_nothing(host, stage):
    need_root()
    program = hang(host, stage)
    assert program.pid not in survey(host, stage, user=OTHER_USER)
    ask = CALL + "print(len(call().recv(1 << 16)))"
    assert host.start(PYTHON, "-c", ask, roi=False, user=OTHER_USER).finish() == "0\n"
    assert int(host.run(PYTHON, "-c", ask, roi=False)) > 0


def test_another_namespace_is_named_without_privilege(network, stage):
    here, there = network.add_host(), network.add_host()
    program = hang(there, stage)
    assert survey(here, stage)[program.pid]["status"] == "other-namespace"


def test_another_namespace_is_entered_with_privilege(host, stage):
    host.user = None
    script = ("unshare --net sh -c 'ip link set lo up; exec \"$0\" run --log off \"$1\"' \"$0\" \"$1\""
              " | (grep -q hung; \"$0\" top --json; echo done)")
    # With process ids of its own, it finds no other test's programs.
    shell = host.start("unshare", "--pid", "--kill-child", "--mount-proc", "sh", "-c", script,
                       stage.roi, stage.add("tests/hung"), roi=False)
    shell.wait_for_output("done\n")
    (process,) = json.loads(shell.output.removesuffix("done\n"))
    assert (process["status"], len(process["queue_pairs"])) == ("answering", 8)


def test_a_name_stays_text(host, stage):
    name = "a) T \x1b[2J\n\"%n"
    program = hang(host, stage, 0, name)
    process = survey(host, stage)[program.pid]
    assert (process["program"], process["status"]) == (name, "answering")
    assert list(process) == ["pid", "program", "status", "queue_pairs", "host", "trunks"]
    table = host.run(stage.roi, "top", roi=False)
    assert "a) T \\x1b[2J" in table and "\x1b" not in table


def test_the_screen_at_80_columns(host, stage, need):
    need("tmux")
    hang(host, stage, 100, "on-screen")
    tmux = "tmux", "-S", host.directory / "tmux", "-f", "/dev/null"
    host.env["SHELL"] = "/bin/sh"
    # In the foreground, so that it ends with the test.
    host.start(*tmux, "-D", roi=False).wait_until((host.directory / "tmux").exists, "listen")

    def screen():
        return host.run(*tmux, "capture-pane", "-p", roi=False)

    host.run(*tmux, "new", "-d", "-x", 80, "-y", 100, f"{stage.roi} top; echo left $?; sleep 100",
             roi=False)
    shown = eventually(screen, lambda shown: "waits for the peer to post a receive" in shown)
    assert shown.splitlines()[1].split()[-1] == "ERR"
    assert shown.splitlines()[3].lstrip().startswith("stuck: ")
    host.run(*tmux, "send-keys", "End", roi=False)
    eventually(screen, lambda shown: " 1-" not in shown.splitlines()[-1])
    host.run(*tmux, "send-keys", "q", roi=False)
    eventually(screen, lambda shown: "left 0" in shown)
