"""The roi command: help, settings, and how it starts programs."""

import json
import os
import re
import shutil
import signal
import subprocess
from pathlib import Path

import pytest

from hosts import environment

ROOT = Path(__file__).parents[2]
COUNT_DEVICES = """
#include <infiniband/verbs.h>
int main(void)
{
    struct ibv_device **list = ibv_get_device_list(0);
    int status = !list || !list[0] || strcmp(ibv_get_device_name(list[0]), "roi0");
    ibv_free_device_list(list);
    return status;
}
"""


def call(*command, **variables):
    return subprocess.run(command, env=environment(variables), capture_output=True, text=True,
                          timeout=60)


@pytest.fixture
def roi(stage):
    return lambda *arguments, **variables: call(stage.roi, *arguments, **variables)


@pytest.fixture
def compile_c(tmp_path, need):
    def build(source, *flags):
        need("cc")
        subprocess.run(["cc", "-x", "c", "-", "-o", tmp_path / "program", *flags], input=source,
                       text=True, check=True)
        return tmp_path / "program"
    return build


def values(result):
    return {setting["name"]: setting["value"] for setting in json.loads(result.stdout)}


def assert_refused(result, *words, status=2):
    assert (result.returncode, result.stdout) == (status, "")
    for word in words:
        assert word in result.stderr


def test_version(roi):
    assert re.fullmatch(r"roi \d+\.\d+\.\d+\n", roi("--version").stdout)


OPTIONS = {
    "run": [], "cluster": ["rails"],
    "bench": ["port", "listen", "test", "operation", "size", "time-ms", "json"],
    "top": ["once", "json"], "doctor": ["json", "port"], "devices": ["json"], "settings": ["json"],
    "manager": ["listen", "etcd", "policy"], "fabric": ["json"],
}


def test_every_command_has_help(roi):
    commands = re.findall(r"^  (\w+)  +[A-Z]", roi("--help").stdout, re.MULTILINE)
    assert commands == list(OPTIONS)
    for command in commands:
        text = roi(command, "--help").stdout
        assert text.startswith(f"Usage: roi {command} ")
        assert text == roi("help", command).stdout
        assert re.findall(r"^  --(\S+)", text.split("\nSettings")[0], re.MULTILINE) == OPTIONS[command]
        assert max(map(len, text.splitlines())) <= 80


@pytest.mark.parametrize("arguments, advice", [
    ([], "Usage: roi COMMAND"),
    (["rping"], "roi run rping"),
    (["--link", "tcp", "run", "true"], "options follow the command"),
    (["run"], "name a program"),
    (["run", "--link"], "--link needs a value: auto, tcp"),
    (["run", "--lnik", "tcp", "true"], "did you mean --link?"),
    (["run", "--peer-timeout", "5", "true"], "did you mean --peer-timeout-ms?"),
    (["run", "--colour", "true"], "takes --help, --link, "),
    (["run", "--json", "true"], "unknown option --json"),
    (["devices", "--json=yes"], "--json takes no value"),
    (["settings", "link"], 'unexpected "link"'),
    (["run", "--pcap", "-", "true"], "--pcap needs a file"),
    (["run", "--pcap", "--check", "true"], "--pcap needs a value"),
    (["run", "--manager", "a,127.0.0.1:99999", "true"], "the port of 127.0.0.1 must be"),
    (["top", "--colour"], "roi top takes --help, --once, --json\n"),
])
def test_a_wrong_command_line_gets_advice(roi, arguments, advice):
    assert_refused(roi(*arguments), advice)


@pytest.mark.parametrize("name, value, accepted", [
    ("link", "udp", "auto, tcp"),
    ("link", "tcp|shm", "auto, tcp"),
    ("direct-copy", "1", "on or off"),
    ("mpa-revision", "3", "from 1 to 2"),
    ("port-offset", "12x", "from -65535 to 65535"),
    ("port-offset", "-", "from -65535 to 65535"),
    ("peer-timeout-ms", "18446744073709551617", "whole number"),
    ("port-range", "2000-1000", "A <= B"),
    ("port-range", "1000-65536", "A <= B"),
    ("port-range", "1000", "A-B"),
    ("interface", "eth0,", "NAME[,NAME]"),
])
def test_a_bad_value_is_refused_with_what_is_accepted(roi, name, value, accepted):
    variable = "ROI_" + name.upper().replace("-", "_")
    assert_refused(roi("run", f"--{name}", value, "echo"), f"--{name}", value, accepted)
    assert_refused(roi("run", "echo", **{variable: value}), variable, value, accepted)


def test_an_option_overrides_a_variable_which_overrides_the_default(roi):
    shown = values(roi("settings", "--json", "--link=shm", "--port-offset", "-7",
                       ROI_LINK="nonsense", ROI_CRC="on", ROI_PROFILE=""))
    assert [shown[name] for name in ("link", "port-offset", "crc", "profile")] == [
        "shm", "-7", "on", "roce"]


def test_check_takes_a_value_or_none(roi):
    for words, value in (["--check"], "on"), (["--check", "on"], "on"), (["--check", "off"], "off"):
        assert roi("run", *words, "printenv", "ROI_CHECK").stdout == value + "\n"


def test_the_members_of_a_setting(roi):
    shown = {setting["name"]: setting for setting in json.loads(roi("settings", "--json").stdout)}
    assert shown["pcap"].pop("help")
    assert shown["pcap"] == {
        "name": "pcap", "variable": "ROI_PCAP", "value": None, "default": None, "accepts": "FILE"}


def test_every_setting_accepts_its_default(roi):
    for setting in json.loads(roi("settings", "--json").stdout):
        name, default = setting["name"], setting["default"] or ""
        if not name.startswith("tls-"):
            result = roi("run", f"--{name}={default}", "printenv", setting["variable"])
            assert result.stdout == default + "\n"


def test_the_page_of_settings_is_current(stage):
    page = subprocess.check_output([ROOT / "scripts/settings-page", stage.roi], text=True)
    assert (ROOT / "docs/settings.md").read_text() == page, "run: make interface"


@pytest.mark.parametrize("slip, meant", [
    ("ROI_LNIK", "ROI_LINK"), ("ROI_link", "ROI_LINK"), ("ROI_INTERFACES", "ROI_INTERFACE"),
    ("ROI_CONNECT_TIMEOUT", "ROI_CONNECT_TIMEOUT_MS")])
def test_a_misspelt_variable_is_refused(roi, slip, meant):
    assert_refused(roi("run", "echo", **{slip: "1"}), slip, f"did you mean {meant}?")


def test_the_library_checks_the_settings_too(roi, need):
    need("ibv_devinfo")
    result = roi("run", "env", "ROI_LINK=udp", "ibv_devinfo")
    assert result.returncode != 0
    assert "ROI_LINK must be auto, tcp" in result.stderr


def test_another_programs_variables_reach_it(roi):
    result = roi("run", "printenv", "ROI_DIR", ROI_DIR="x")
    assert result.stdout == "x\n"
    assert "ROI_DIR is not one of roi's settings" in result.stderr

    result = roi("run", "--ignore-env", "ROI_DIR,ROI_SRC", "printenv", "ROI_SRC",
                 ROI_DIR="x", ROI_SRC="y")
    assert (result.stdout, result.stderr) == ("y\n", "")


def test_text_from_the_user_stays_text(roi):
    assert r'"é\x1b[2J\x0a\xc2\x9b\xff"' in roi("run", "--link", "é\x1b[2J\n\x9b\udcff", "true").stderr
    assert "\x1b" not in roi("settings", "--interface", "\x1b[2J").stdout
    assert values(roi("settings", "--json", "--interface", 'a"\\'))["interface"] == 'a"\\'
    assert values(roi("settings", "--json", "--interface", "\udcff"))["interface"] == r"\xff"


def test_lost_output_is_an_error(stage):
    assert_refused(call("sh", "-c", '"$0" settings >/dev/full', stage.roi), "No space", status=1)


def test_run_becomes_the_program(roi):
    assert roi("run", "sh", "-c", "echo $PPID").stdout == f"{os.getpid()}\n"
    assert roi("run", "sh", "-c", "exit 42").returncode == 42
    assert roi("run", "sh", "-c", "kill -TERM $$").returncode == -signal.SIGTERM
    result = roi("run", "--", "printf", "[%s]", "--link", "", "a b", "--")
    assert (result.stdout, result.stderr) == ("[--link][][a b][--]", "")


def test_run_fails_like_a_shell(roi, tmp_path):
    (tmp_path / "data").touch()
    assert_refused(roi("run", "no-such-program"), "no-such-program: command not found", status=127)
    assert_refused(roi("run", tmp_path / "absent"), "No such file", status=127)
    assert_refused(roi("run", tmp_path / "data"), "Permission denied", status=126)
    assert_refused(roi("run", tmp_path), "Permission denied", status=126)


def test_a_closed_directory_in_the_path_does_not_hide_that_a_program_is_missing(host):
    (host.directory / "closed").mkdir(mode=0)
    assert host.start("no-such-program", env={"PATH": "closed:/usr/bin:/bin"}).wait() == 127


def test_run_keeps_other_preloads_and_adds_its_own_once(roi, stage):
    result = roi("run", stage.roi, "run", "printenv", "LD_PRELOAD", LD_PRELOAD="libm.so.6")
    assert result.stdout == f"libm.so.6:{stage.directory}/lib/roi/libroi-verbs.so\n"


def test_a_static_program_is_named_as_out_of_reach(roi, compile_c):
    program = compile_c("int main(void) { return 3; }", "-static")
    result = roi("run", program.name, PATH=f"/nowhere:{program.parent}")
    assert result.returncode == 3
    assert "program is statically linked" in result.stderr


def test_a_setuid_program_is_named_as_out_of_reach(host, need):
    need("mount")
    assert "mount is set-user-ID" in host.run("mount", "--version")


def test_a_program_built_with_address_sanitizer_runs(roi, compile_c):
    result = roi("run", compile_c(COUNT_DEVICES, "-fsanitize=address", "-libverbs"))
    assert (result.returncode, result.stderr) == (0, "")


@pytest.mark.parametrize("directory", ["moved", "with space"])
def test_a_moved_tree_works_through_a_symbolic_link(stage, tmp_path, compile_c, directory):
    shutil.copytree(stage.directory, tmp_path / directory)
    (tmp_path / "link").symlink_to(tmp_path / directory / "bin/roi")
    program = compile_c(COUNT_DEVICES, "-libverbs")
    result = call(tmp_path / "link", "run", "sh", "-c", 'cd / && "$0"', program)
    assert (result.returncode, result.stderr) == (0, "")


def test_an_unusable_tree_is_explained(stage, tmp_path):
    shutil.copytree(stage.directory, tmp_path / "a:b")
    assert_refused(call(tmp_path / "a:b/bin/roi", "run", "true"), "splits paths at ':'", status=1)

    shutil.copytree(stage.directory, tmp_path / "partial", ignore=lambda *_: ["libroi-verbs.so"])
    assert_refused(call(tmp_path / "partial/bin/roi", "run", "true"), "libroi-verbs.so", status=1)


def test_devices_lists_the_hosts_addresses(host, stage):
    device, = json.loads(host.run(stage.roi, "devices", "--json", roi=False))
    assert (device["name"], device["state"], device["profile"]) == ("roi0", "active", "roce")
    assert list(device) == ["name", "driver", "profile", "guid", "state", "mtu", "lid", "sm_lid",
                            "gids"]
    assert device["gids"][:4] == [
        {"index": index, "address": host.address, "interface": "eth0"} for index in range(4)]
    assert "lo" not in [gid["interface"] for gid in device["gids"]]
    assert host.address6 in [gid["address"] for gid in device["gids"]]

    text = host.run(stage.roi, "devices", roi=False)
    assert text.startswith("roi0: active")
    assert re.search(rf"^  0 +eth0 +{host.address}$", text, re.MULTILINE)


def test_devices_follows_the_settings(host, stage):
    output = host.run(stage.roi, "devices", "--json", "--interface=lo", "--profile=iwarp", roi=False)
    device, = json.loads(output)
    assert device["profile"] == "iwarp"
    assert {gid["interface"] for gid in device["gids"]} == {"lo"}


def test_devices_names_an_interface_that_does_not_exist(host, stage):
    devices = host.start(stage.roi, "devices", "--interface=eth9", roi=False)
    devices.wait()
    assert "eth9" in devices.output
    assert 'warning: --interface names "eth9"' in host.run("--interface", "lo,eth9", "true")
