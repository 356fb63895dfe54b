"""A roi that was built without its optional modules works, and names each when it is asked for."""

import shutil
import subprocess
from pathlib import Path

import pytest

from test_doctor import examine, failed

SOURCE = Path(__file__).parents[2]
OPTIONAL = {"check": "libdw", "manager": "libcurl and inih", "link-sctp": "usrsctp", "tls": "OpenSSL"}
TLS = "--tls-ca", "ca.pem", "--tls-cert", "cert.pem", "--tls-key", "key.pem"


@pytest.mark.parametrize("module, words", [
    ("check", ["run", "--check", "true"]),
    ("check", ["devices", "--check"]),
    ("manager", ["manager"]),
    ("link-sctp", ["run", "--link", "sctp", "true"]),
    ("link-sctp", ["bench", "--link", "sctp"]),
    ("tls", ["run", *TLS, "true"]),
    ("tls", ["bench", *TLS]),
])
def test_a_missing_module_is_named(host, core, module, words):
    process = host.start(core, *words, roi=False)
    assert process.wait() != 0
    assert f"(libroi-{module}.so); build it again with {OPTIONAL[module]}" in process.output


def test_the_doctor_notes_them(host, stage, core):
    findings = examine(host, stage, roi=core)
    assert not failed(findings)
    assert {check for check in findings if check.startswith("module-")} == {
        "module-check", "module-manager", "module-sctp", "module-tls"}


def test_the_build_leaves_out_what_it_cannot_make(tmp_path):
    lacking = [f"-DROI_{name}_INCLUDE=" for name in ("curl", "dw", "inih", "usrsctp", "ncurses")]
    lacking += [f"-DCMAKE_DISABLE_FIND_PACKAGE_{name}=ON" for name in ("OpenSSL", "PkgConfig")]
    configure = ["cmake", "-S", SOURCE, "-B", tmp_path, *lacking]
    done = subprocess.run(configure, check=True, capture_output=True, text=True)
    assert done.stderr.count("Building without") == 5
    assert subprocess.run([*configure, "-DROI_ALL_MODULES=ON"], capture_output=True).returncode


@pytest.mark.parametrize("manager, command", [
    ("dnf", "dnf install"), ("apk", "apk add"), ("zypper", "zypper install"), ("pacman", "pacman -S")])
def test_other_systems_are_told_their_command(tmp_path, manager, command):
    (tmp_path / "sort").symlink_to(shutil.which("sort"))
    (tmp_path / manager).symlink_to(shutil.which("false"))
    advice = subprocess.check_output([SOURCE / "scripts/install-deps", "demo"], env={"PATH": tmp_path},
                                     text=True)
    assert command in advice and "rdma-core" in advice and "curl" not in advice
