"""The fault setting, under stock programs."""

import re
import time

import pytest

from target import Done, Op, Target

PORT = 18515


def pingpong(pair, spec, *options, program="ibv_rc_pingpong"):
    """Starts a server, and a client with the faults."""
    pair.server.end_processes()
    common = [program, "-g", 0, "-s", 512, "-n", 100, *options]
    pair.server.serve(*common, port=PORT)
    return pair.client.start("--fault", spec, *common, pair.server.address)


def faults_of(output):
    return re.findall(r"fault: (.*)", output)


@pytest.mark.parametrize("spec, number, status", [
    ("request:nth=7,status=rem_access_err", 7, "remote access error"),
    ("Request : NTH=1 , op=send, status=LOC_LEN_ERR;", 1, "local length error"),
    ("request:every=40", 40, "transport retry counter exceeded"),
    ("break:nth=9", 9, "transport retry counter exceeded"),
])
def test_the_chosen_request_fails(pair, spec, number, status):
    client = pingpong(pair, spec)
    assert client.wait() == 1
    assert f"Failed status {status}" in client.output
    [fault] = faults_of(client.output)
    assert f"request {number} " in fault


def test_a_rule_for_another_operation_does_nothing(pair):
    assert not faults_of(pingpong(pair, "request:op=read").finish())


def test_a_seed_gives_the_same_faults_twice(pair):
    def run(seed):
        return faults_of(pingpong(pair, f"delay:share=30%,for=1us;seed={seed}").finish())

    first = run(5)
    assert 10 < len(first) < 50
    assert run(5) == first
    assert run(6) != first


def test_a_delay_holds_the_request_back(pair):
    output = pingpong(pair, "delay:nth=50,for=0.3s").finish()
    assert float(re.search(r"iters in ([\d.]+) seconds", output)[1]) >= 0.3


@pytest.mark.parametrize("program", ["ibv_ud_pingpong", "ibv_uc_pingpong"])
def test_a_dropped_message_completes_and_never_arrives(pair, program):
    client = pingpong(pair, "drop:nth=100", program=program)
    client.wait_for_output("request 100 (Send 0x2) is dropped")
    assert not client.has_ended(within=0.3)
    assert "Failed" not in client.output


@pytest.mark.parametrize("verb, complaint", [
    ("open_device", "Failed to get IB devices"), ("alloc_pd", "Couldn't allocate PD"),
    ("reg_mr", "Couldn't register MR"), ("create_cq", "Couldn't create CQ"),
    ("create_qp", "Couldn't create QP"), ("modify_qp", "Failed to modify QP"),
    ("post_recv", "Couldn't post receive"), ("req_notify_cq", "Couldn't request CQ notification"),
])
def test_the_chosen_verb_fails(host, verb, complaint):
    server = host.start("--fault", f"verb:name={verb}", "ibv_rc_pingpong", "-g", 0, "-e")
    assert server.wait() == 1
    assert complaint in server.output


def test_a_refused_connection(pair):
    pair.server.serve("rping", "-s", port=7174)
    client = pair.client.start("--fault", "refuse", "rping", "-c", "-C", 1, "-a", pair.server.address)
    assert client.wait() != 0
    assert "RDMA_CM_EVENT_REJECTED" in client.output


def test_a_peer_that_dials_ahead_does_not_save_a_refused_dial(pair, keep, stage):
    program = stage.add("tests/target")
    near = keep(Target.start(pair.client, program, fault="refuse", connect_timeout_ms=300)).queue_pair()
    far = keep(Target.start(pair.server, program)).queue_pair()
    near.ready(pair.server.address, far.number, timeout=12)
    far.ready(pair.client.address, near.number, timeout=12)
    time.sleep(0.3)  # for the peer's call
    assert near.run(Op.WRITE) == Done.RETRY_EXCEEDED


def test_a_timed_break_disconnects_both_ends(pair):
    server = pair.server.serve("rping", "-s", port=7174)
    client = pair.client.start("--fault", "break:after=1s", "rping", "-c", "-a", pair.server.address)
    # If the break catches a request in flight, rping may exit on that before it reads the event.
    for end in client, server:
        end.wait_until(lambda: "DISCONNECT EVENT" in end.output or "failed status 12" in end.output,
                       "learn of the break")


@pytest.mark.links("tcp")
def test_failover_rides_out_breaks(pair):
    for end in pair:
        end.env["ROI_FAILOVER"] = "on"
    assert len(faults_of(pingpong(pair, "break:every=10", "-c").finish())) == 10


@pytest.mark.parametrize("nth", [1, 3], ids=["before_dialling", "connected"])
def test_a_short_outage_loses_nothing(pair, nth):
    client = pingpong(pair, f"port-down:nth={nth},for=50ms")
    assert faults_of(client.finish())[-1] == "the port of roi0 comes up"


def test_a_long_outage_fails_the_request_after_its_retries(pair):
    start = time.monotonic()
    client = pingpong(pair, "port-down:nth=3")
    assert client.wait() == 1
    assert "transport retry counter exceeded" in client.output
    assert time.monotonic() - start > 4.096e-6 * 2**14 * 8


def test_the_port_and_the_device_raise_their_events(host):
    """In two programs, since timers that are both overdue fire together."""
    port, device = (host.start("--fault", spec, "stdbuf", "-oL", "ibv_asyncwatch")
                    for spec in ("port-down:after=0.5s,for=0.2s", "kill:after=0.5s"))
    for watcher, events in (port, ["PORT_ERR", "PORT_ACTIVE"]), (device, ["DEVICE_FATAL"]):
        watcher.wait_for_output(events[-1])
        assert re.findall(r"IBV_EVENT_(\w+)", watcher.output)[:len(events)] == events


@pytest.mark.parametrize("options", [[], ["-e"]], ids=["polling", "events"])
def test_a_dead_device_flushes(pair, options):
    client = pingpong(pair, "kill:nth=5", *options)
    assert client.wait() == 1
    assert "Work Request Flushed Error" in client.output


@pytest.mark.parametrize("spec, complaint", [
    ("reqest", 'at character 1, "reqest" is not one of: request verb delay'),
    ("drop;request:nth=0", 'at character 18, "0" is not a whole number from 1'),
    ("drop:share=101%", '"101%" is not a share above 0, such as 5% or 0.05'),
    ("delay:for=5", '"5" is not a time of up to an hour, such as 500us'),
    ("delay:share=5%", "the delay rule needs for="),
    ("verb:name=", "at its end, one of: open_device"),
    ("request:nth=1,every=2", '"every" is not allowed here: a rule has one trigger'),
    ("seed=99999999999999999999", "is not a whole number"),
    ("drop;" * 17, "more than 16 rules"),
])
def test_a_bad_spec_is_refused_with_the_place(host, spec, complaint):
    for run in host.start("--fault", spec, "true"), host.start("ibv_devinfo", env={"ROI_FAULT": spec}):
        assert run.wait() != 0
        assert complaint in run.output
