"""`roi doctor`, on sound hosts and on ones with something wrong."""

import json
from contextlib import closing

import pytest

from certificates import Certificates


def examine(host, stage, *arguments, launcher=(), roi=None):
    doctor = host.start(*launcher, roi or stage.roi, "doctor", *arguments, "--json", roi=False)
    status = doctor.wait()
    findings = {finding["check"]: finding for finding in json.loads(doctor.output)}
    assert status == any(finding["status"] == "failed" for finding in findings.values())
    assert all(list(found) == ["check", "status", "detail", "advice"] for found in findings.values())
    return findings


def failed(findings):
    return {check for check, finding in findings.items() if finding["status"] == "failed"}


def test_a_sound_host_reaches_another(network, stage):
    here, there = network.add_host(), network.add_host()
    there.serve(stage.roi, "bench", port=7480, roi=False)
    here.serve(stage.roi, "manager", port=7470, roi=False)
    findings = examine(here, stage, there.address, "--manager", "127.0.0.1")
    assert findings["manager"]["status"] == "ok"
    assert not failed(findings)
    for check, link in ("link-tcp", "tcp"), ("link-shm", "shm"), ("host", "tcp"):
        assert f"work on {link}" in findings[check]["detail"]
    assert "eth0 (MTU 1500)" in findings["interfaces"]["detail"]


def test_a_host_with_loopback_down_and_low_limits(host, stage):
    host.ip("link set lo down", "address flush dev lo", "link set eth0 mtu 1300")
    host.admin("sh", "-c", "echo 4096 16384 65536 >/proc/sys/net/ipv4/tcp_wmem")
    cramped = "prlimit", "--nofile=512", "taskset", "1"
    findings = examine(host, stage, "--port-range", "1-5", "--manager", host.address,
                       f"{host.address}:9", launcher=cramped)
    assert failed(findings) >= {"link-tcp", "link-shm", "ports", "manager", "host"}
    assert "roi bench --port 9" in findings["host"]["advice"]
    for check in "cpus", "descriptors", "tcp-buffers":
        assert findings[check]["status"] == "warning" and findings[check]["advice"]
    assert "MTU" in findings["interfaces"]["advice"]


def test_the_text_names_a_missing_interface(host, stage):
    host.ip("link set lo down", "address flush dev lo")
    doctor = host.start(stage.roi, "doctor", "--interface", "absent0", roi=False)
    assert doctor.wait() == 1
    assert 'failed   interfaces     this host has no interface "absent0"' in doctor.output
    assert doctor.output.endswith("checks failed.\n")


@pytest.mark.parametrize("arguments", [("127.0.0.1", "::1"), ("--port", "7"), ("--port=0", "::1")])
def test_bad_usage(host, stage, arguments):
    assert host.start(stage.roi, "doctor", *arguments, roi=False).wait() == 2


def test_tls_files_are_tried(host, stage, need):
    need("openssl")
    with closing(Certificates()) as certificates:
        host.env |= certificates.env("a")
        assert examine(host, stage)["tls"]["status"] == "ok"
        host.env |= certificates.env("expired")
        findings = examine(host, stage)
    assert failed(findings) == {"tls"} and "expired" in findings["tls"]["detail"]
